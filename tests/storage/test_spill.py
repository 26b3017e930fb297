"""Parents and dialogues that wait cost an offset each, and come back as they were."""

import os
import tracemalloc

import pytest

from panelrun.providers.wire import Reply
from panelrun.storage import spill
from panelrun.storage.spill import SpillDict
from panelrun.study.load import open_study
from panelrun.trials.calls import CallMaker
from panelrun.trials.collection import Collection
from panelrun.trials.trials import number_trials

STUDY = b"""
format: 1
name: waiting
budget: {max_usd: 1}
endpoints: {lab: {api: openai-chat, base_url: "http://127.0.0.1:9"}}
models: {m: {endpoint: lab, id: m, price: {input: 1, output: 1}}}
settings: {max_tokens: 9}
stages:
  ask: {items: [{id: a}], samples: 100, prompt: {user: Write.}, protocol: "talk.py:step"}
  judge: {from: ask, prompt: {user: "{{ parent.text }}"}}
  second: {from: ask, prompt: {user: "{{ parent.text }}"}, models: {admitted_by: fine}}
gates: {fine: {stage: ask, min_ok_share: 1, by: model, else: exclude}}
"""
TALK = {"talk.py": b"def step(dialogue):\n    return 'More.' if len(dialogue.replies) < 2 else None\n"}
REPLY_BYTES = 50_000


def collect(backlog):
    """The memory held while dialogues wait and while parents do, and the judges' calls."""
    study = open_study(STUDY, TALK)
    collection = Collection(study, number_trials(study), CallMaker("run", {"m": study.route("m")}), backlog)
    held = []
    tracemalloc.start()
    for turn in "ab":
        for number in range(100):
            text = f'"é{number}\n'.ljust(REPLY_BYTES, turn)
            collection.count(collection.call_for("ask", number), Reply("complete", text), 0, None)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    collection.admit("second", ("m",), {})
    return held, [call.id for call in iter(lambda: collection.take("m"), None)]


def test_waiting_replies_leave_memory_and_make_the_same_calls(monkeypatch):
    monkeypatch.setattr(spill, "HELD_BYTES", 3 * REPLY_BYTES)
    (in_memory, expected), (spilled, calls) = collect(lambda _: {}), collect(SpillDict)
    assert min(in_memory) > 100 * REPLY_BYTES > 5 * max(spilled)
    assert (calls, len(set(calls))) == (expected, 200)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_loses_no_value(monkeypatch):
    monkeypatch.setattr(spill, "HELD_BYTES", 0)
    monkeypatch.setattr(spill.tempfile, "TemporaryFile", lambda **options: open("/dev/full", "r+b", **options))  # noqa: SIM115
    values = SpillDict(str)
    values[1] = "kept"
    assert dict(values) == {1: "kept"}
