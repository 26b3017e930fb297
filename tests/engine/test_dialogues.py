"""Multi-turn protocols: each turn is a call of its own, and a dialogue is one row."""

import csv
import json
import shutil
from collections import Counter

import pytest

import panelrun
from panelrun.runs.replay import new_collection, recover
from panelrun.runs.run import Run
from panelrun.simulator.config import FaultRule
from panelrun.storage.journal import read_journal
from panelrun.storage.run import StoredRun
from tests.lab import wait_for

TURN = 14e-6  # USD for 10 tokens in and 2 out
ENDINGS = """
from panelrun import Unparseable

def step(dialogue):
    ending, turn = dialogue.item["id"], len(dialogue.replies)
    if turn == 1 or ending == "endless":
        return f"go on {turn}"
    if ending in ("failed", "refused"):
        return f"now be {ending}"
    if ending == "raises":
        return 1 / 0
    if ending == "parsed":
        return None if turn == 3 else "7"
    return {
        "fields": {"said": dialogue.replies, "tone_seen": dialogue.factors["tone"], "score": 0.5},
        "reserved": {"Cost_USD": 0},
        "factor": {"tone": "x"},
        "transcript": {"transcript": "x"},
        "blank": " ",
        "number": 3,
        "surrogate": "\\ud800",
        "own": Unparseable("off_topic", "it wandered"),
    }[ending]
"""
EXPECTED = {
    "fields": ("ok", None, 2),
    "parsed": ("ok", None, 3),
    "endless": ("truncated", "max_turns", 4),
    "raises": ("unparseable", "protocol_raised", 2),
    "surrogate": ("unparseable", "protocol_raised", 2),
    "own": ("unparseable", "off_topic", 2),
    **dict.fromkeys(
        ("reserved", "factor", "transcript", "blank", "number"), ("unparseable", "invalid_protocol_result", 2)
    ),
}
COUNTING = """
def step(dialogue):
    turn = len(dialogue.replies)
    return {"replies": dialogue.replies} if turn == 6 else f"{dialogue.item['id']} turn {turn + 1}."
"""


def dialogue_study(lab, simulator, hooks, items=10, stage=None, **rest):
    (lab.folder / "hooks.py").write_text(hooks)
    return lab.study(simulator, items, stage={"protocol": "hooks.py:step", **(stage or {})}, **rest)


def journal_readings(run):
    entries = read_journal(run.store, run.manifest.edition)
    return sorted((entry.reading for entry in entries), key=lambda reading: (reading.trial, reading.turns))


def test_every_way_a_dialogue_can_end_gives_one_row_with_all_that_it_cost(lab):
    faults = (FaultRule("bad_request", contains="now be failed"), FaultRule("refused", contains="now be refused"))
    simulator = lab.simulator(reply="echo", input_tokens=10, output_tokens=2, faults=faults)
    stage = {
        "items": [{"id": ending, "text": f"Begin {ending}."} for ending in (*EXPECTED, "failed", "refused")],
        "factors": {"tone": ["warm"]},
        "max_turns": 4,
        "parse": {"number": {"type": "int"}},
    }
    estimates = {"score": {"method": "mean", "table": "ask", "value": "score"}}
    outcome = panelrun.run(dialogue_study(lab, simulator, ENDINGS, stage=stage, estimates=estimates), lab.out)

    rows = {row["item_id"]: row for row in lab.rows()}
    for ending, (status, reason, turns) in EXPECTED.items():
        row = rows[ending]
        assert (row["status"], row["reason"], row["turns"]) == (status, reason, turns), ending
        assert (row["cost_usd"], row["input_tokens"]) == (pytest.approx(turns * TURN), turns * 10)
    assert rows["fields"]["said"] == ["Begin fields.", "go on 1"] and rows["fields"]["tone_seen"] == "warm"
    assert rows["parsed"]["number"] == 7 and rows["raises"]["number"] is None
    assert "hooks.py, line 11: ZeroDivisionError" in rows["raises"]["detail"]
    assert outcome.results.estimates["score"].rows[0]["estimate"] == 0.5

    failed, refused = rows["failed"], rows["refused"]
    assert (failed["status"], failed["turns"], failed["text"]) == ("failed", 3, None)
    assert (failed["cost_usd"], failed["output_tokens"]) == (pytest.approx(2 * TURN), 4)
    assert json.loads(failed["transcript"])[-1] == {"role": "user", "content": "now be failed"}
    assert (refused["status"], refused["turns"], refused["score"]) == ("refused", 3, None)
    assert sum(row["cost_usd"] for row in rows.values()) == pytest.approx(simulator.ledger().billed / 1e9)

    panelrun.export(lab.out, lab.folder / "rows.csv")
    with (lab.folder / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        exported = {row["item_id"]: json.loads(row["transcript"]) for row in csv.DictReader(file)}
    assert [message["role"] for message in exported["parsed"]] == ["user", "assistant"] * 3
    assert [message["content"] for message in exported["parsed"]][1::2] == ["Begin parsed.", "go on 1", "7"]
    shown = lab.panelrun("show", lab.out, "--item", "fields")
    assert "  assistant:\n    Begin fields.\n  user:\n    go on 1\n  assistant:\n    go on 1\n" in shown

    # A failed turn is asked again on request, and the turns before it are not.
    simulator.configure(faults=[FaultRule("refused", contains="now be failed")])
    before = simulator.ledger().requests
    panelrun.run(lab.folder / "study.yaml", lab.out, retry_failed=True)
    assert simulator.ledger().requests == before + 1
    assert [(row["status"], row["turns"]) for row in lab.rows() if row["item_id"] == "failed"] == [("refused", 3)]


def test_a_step_that_cannot_be_called_is_refused_before_any_call(lab):
    simulator = lab.simulator()
    study = dialogue_study(lab, simulator, "def step(text, item): ...")
    with pytest.raises(panelrun.InputError, match=r"stages.ask.protocol: hooks.py:step must take \(dialogue\)"):
        panelrun.run(study, lab.out)
    assert simulator.ledger().requests == 0


def test_a_dialogue_killed_midway_resumes_at_its_turn_and_replays_from_storage(lab):
    # The provider counts, so a turn that was bought again would show in the replies as well as in its books.
    simulator = lab.simulator(reply="counter", log="bodies", faults=(FaultRule("stall", contains="turn 4."),))
    study = dialogue_study(lab, simulator, COUNTING, 5)
    process = lab.start("run", study, "--out", lab.out)
    wait_for(lambda: simulator.ledger().requests == 5 * 4)
    process.kill()
    wait_for(lambda: simulator.ledger().in_flight == 0)
    simulator.configure(faults=[])

    assert panelrun.run(study, lab.out).finished
    requests = simulator.requests()
    turns = [(len(json.loads(request.body)["messages"]) + 1) // 2 for request in requests]
    assert Counter(turns[:20]) == {1: 5, 2: 5, 3: 5, 4: 5}
    assert Counter(turns[20:]) == {4: 5, 5: 5, 6: 5}  # only the turn that never got its reply is sent again
    assert {request.digest for request in requests if request.fault} <= {request.digest for request in requests[20:]}
    rows = lab.rows()
    assert {(row["status"], row["turns"]) for row in rows} == {("ok", 6)}
    assert len({reply for row in rows for reply in row["replies"]}) == 30
    spend = lab.results()["spend"]
    assert spend["billed_usd"] == pytest.approx(sum(each.billed for each in requests if not each.fault) / 1e9)
    assert spend["billed_usd"] + spend["unconfirmed_usd"] >= simulator.ledger().billed / 1e9

    run = StoredRun.open(shutil.copytree(lab.out, lab.folder / "copy"))
    lived = journal_readings(run)
    records = recover(run, lambda: new_collection(run, Run(run).study), reread=True)
    assert records.collection.is_complete("ask") and run.manifest.edition > 1
    assert journal_readings(run) == lived and len(lived) == 30
    assert simulator.ledger().requests == 35


def test_dialogues_killed_at_any_moment_never_buy_a_stored_turn_again(lab):
    simulator = lab.simulator(reply="counter", log="digests", latency=0.02, jitter=0.05)
    study = dialogue_study(lab, simulator, COUNTING, 60, endpoint={"limits": {"concurrency": 10}})
    process = lab.start("run", study, "--out", lab.out)
    wait_for(lambda: simulator.ledger().requests >= 100)
    process.kill()
    wait_for(lambda: simulator.ledger().in_flight == 0)
    assert simulator.ledger().requests < 360

    assert panelrun.run(study, lab.out).finished
    assert {(row["status"], row["turns"]) for row in lab.rows()} == {("ok", 6)}
    assert len({request.digest for request in simulator.requests()}) == 360
    assert panelrun.status(lab.out).models["small"].attempts["reply"] == 360  # one stored reply for each turn
    assert simulator.ledger().requests <= 360 + 2 * 10  # in flight, or landed and not yet stored
