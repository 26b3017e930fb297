import asyncio
import json
import shutil
import signal
from itertools import pairwise

import pytest

import panelrun
from panelrun.errors import InputError
from panelrun.money import to_nano
from tests.lab import PRICE, wait_for

FREE = {"input": 0, "output": 0}


def study_of(lab, simulator, ids, *, price=FREE, choice=None, **rest):
    models = {name.partition(":")[0]: {"endpoint": "lab", "id": name, "price": price} for name in ids}
    return lab.study(simulator, models=models, stage={"models": choice} if choice else None, **rest)


def failing(fault, **rule):
    return {"faults": [{"fault": fault, **rule}]}


def stored_bytes(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_candidate_gets_its_verdict_and_the_log_alone_gives_it_again(lab):
    free, gone = {"price": FREE}, {"listed": False}
    listing = {
        "steady:free": free,
        "once:free": free | failing("server_error", first=5),
        "silent:free": free | failing("rate_limited", retry_after=3000),
        "mute:free": free | failing("empty"),
        "paid:free": gone,
        "paid": {},
        "gone:free": gone,
        "priced": failing("server_error"),
        "renamed:free": gone,
        "renamed": free,
        "alias": gone,
        "alias-20260101": {},
        "fussy:free": free | failing("rejected_setting"),
        "forbidden:free": free | failing("bad_key"),
        "last:free": free,
    }
    simulator = lab.simulator(models=listing, log="bodies")
    ids = [name for name in listing if name not in ("paid", "renamed", "alias-20260101")]
    names = [name.partition(":")[0] for name in reversed(ids)]
    report = panelrun.probe(study_of(lab, simulator, ids, choice={"names": names, "first": 2}), every=0)

    assert report.verdicts == {
        **dict.fromkeys(["steady", "once", "last"], "answered"),
        **dict.fromkeys(["silent", "mute"], "listed_but_silent"),
        "paid": "listed_paid_only",
        "gone": "delisted",
        **dict.fromkeys(["priced", "renamed", "alias", "fussy", "forbidden"], "unclassified"),
    }
    assert report.panel == ["last", "once"]
    assert [attempt.answered for attempt in report.evidence["once"].attempts] == [False] * 5 + [True]
    assert simulator.ledger().requests == 6 * len(ids)
    body = json.loads(simulator.requests()[0].body)
    assert (body["temperature"], body["messages"][0]["content"]) == (0, "Reply with exactly the word: ready")

    moved = shutil.move(report.location, lab.folder / "elsewhere")
    again = panelrun.read_probe(moved)
    assert (again.evidence, again.panel) == (report.evidence, report.panel)
    assert b"alias-20260101" in (moved / "catalogues" / "0001.json").read_bytes()
    assert simulator.ledger().requests == 6 * len(ids)


def test_silence_counts_only_when_another_answered_through_the_same_endpoint_in_the_same_round(lab):
    listing = {"witness": failing("server_error", first=1), "gone": {"listed": False}, "alone": {"listed": False}}
    simulator = lab.simulator(models=listing)
    endpoints = {name: {"api": "openai-chat", "base_url": simulator.base_url()} for name in ("lab", "other")}
    models = {name: {"endpoint": "other" if name == "alone" else "lab", "id": name, "price": FREE} for name in listing}
    report = panelrun.probe(lab.study(simulator, endpoints=endpoints, models=models), attempts=3, every=0)
    assert report.verdicts == {"witness": "answered", "gone": "unclassified", "alone": "unclassified"}
    assert [attempt.counts_as_silence for attempt in report.evidence["gone"].attempts] == [False, True, True]
    assert not any(attempt.counts_as_silence for attempt in report.evidence["alone"].attempts)


def test_a_later_probe_is_a_new_record_and_a_finished_one_is_never_added_to(lab):
    simulator = lab.simulator(models={"a": {}, "b": {}})
    study = study_of(lab, simulator, "ab", price=PRICE)
    first = panelrun.probe(study, attempts=2, every=0)
    kept = stored_bytes(lab.folder / "probes")
    assert to_nano(first.spend.billed_usd) == simulator.ledger().billed > 0

    simulator.configure(models={"a": {"listed": False}})

    async def in_a_notebook():
        return panelrun.probe(study, attempts=2, every=0)

    second = asyncio.run(in_a_notebook())
    assert (first.panel, second.panel, second.verdicts["a"]) == (["a", "b"], ["b"], "delisted")
    assert panelrun.probe(study, first.location, attempts=2, every=0).panel == ["a", "b"]
    with pytest.raises(InputError, match="differs in its --attempts"):
        panelrun.probe(study, first.location, attempts=3, every=0)
    assert simulator.ledger().requests == 8
    assert kept.items() <= stored_bytes(lab.folder / "probes").items()


def test_a_killed_probe_resumes_at_its_round_and_rounds_stay_apart(lab):
    simulator = lab.simulator(models={"a": {}, "b": {}}, log="digests")
    study = study_of(lab, simulator, "ab")
    process = lab.start("probe", study, "--attempts", 2, "--every", 2)
    wait_for(lambda: "Round 1 of 2" in process.output)
    process.signal(signal.SIGKILL)
    process.wait()
    assert f"No key goes to {simulator.url}" in process.output
    report = panelrun.probe(study, attempts=2, every=2)
    assert report.panel == ["a", "b"]
    assert len(list((lab.folder / "probes").iterdir())) == 1
    arrivals = [request.at for request in simulator.requests()]
    assert len(arrivals) == 4
    assert arrivals[2] - arrivals[0] > 1


def test_a_probe_keeps_its_cap_and_has_no_panel_until_it_is_finished(lab):
    simulator = lab.simulator(models={"a": {}, "b": {}}, output_tokens=300)
    study = study_of(lab, simulator, "ab", price=PRICE, cap=0.003)
    stopped = panelrun.probe(study, every=0)
    assert "has no room" in stopped.stopped
    assert stopped.panel == []
    assert 0 < simulator.ledger().billed <= to_nano(0.003)
    finished = panelrun.probe(study, every=0, max_usd=1)
    assert (finished.location, finished.panel) == (stopped.location, ["a", "b"])
    assert to_nano(finished.spend.billed_usd) == simulator.ledger().billed


def test_a_rejected_key_stops_the_probe_and_is_stored_nowhere(lab, monkeypatch):
    simulator = lab.simulator(models={"a": {}, "b": {}}, key="the-right-key")
    study = study_of(lab, simulator, "ab", endpoint={"key_env": "LAB_KEY"})
    monkeypatch.setenv("LAB_KEY", "made-up-key-51f0c2")
    stopped = panelrun.probe(study, attempts=2, every=0)
    assert "the key was rejected" in stopped.stopped
    stored = b"".join(stored_bytes(lab.folder).values()) + repr(stopped).encode()
    assert b"[REDACTED]" in stored
    assert b"made-up-key" not in stored
    monkeypatch.setenv("LAB_KEY", "the-right-key")
    assert panelrun.probe(study, attempts=2, every=0).rounds == 2
    assert simulator.ledger().by_status == {401: 2, 200: 4}


def test_a_probe_keeps_to_the_declared_limits(lab):
    simulator = lab.simulator(latency=0.02, log="digests")
    study = study_of(lab, simulator, "abc", endpoint={"limits": {"rpm": 300, "concurrency": 1}})
    panelrun.probe(study, attempts=2, every=0)
    arrivals = [request.at for request in simulator.requests()]
    assert sum(later - earlier for earlier, later in pairwise(arrivals)) > 4 * 0.2
    assert (len(arrivals), simulator.ledger().peak_concurrency) == (6, 1)


def test_a_simulated_probe_follows_the_scenario_and_says_that_it_is_simulated(lab):
    simulator = lab.simulator()
    absent = {"b": "silent", "c": "paid_only", "d": "delisted"}
    ids, choice = [f"{name}:free" for name in "abcde"], {"names": list("abcde"), "first": 3}
    study = study_of(lab, simulator, ids, choice=choice, simulate={"scenarios": {"later": {"models": absent}}})
    output = lab.panelrun("probe", study, "--simulate", "--scenario", "later", "--out", "later")
    assert "[SIMULATED] Panel (2 of the 3 wanted): a, e" in output
    verdicts = panelrun.read_probe(lab.folder / "later").verdicts
    assert [verdicts[name] for name in absent] == ["listed_but_silent", "listed_paid_only", "delisted"]
    assert simulator.ledger().requests == 0


def test_bad_input_is_refused_before_any_call_or_folder(lab):
    simulator = lab.simulator()
    study = study_of(lab, simulator, "a", price=PRICE, endpoint={"key_env": "UNSET_LAB_KEY"})
    for options, message in [
        ({"attempts": 0}, "--attempts"),
        ({"every": float("nan")}, "--every"),
        ({"panel": 0}, "--panel"),
        ({"stage": "asc"}, "did you mean 'ask'"),
        ({"scenario": "later"}, "needs --simulate"),
        ({"max_usd": 0}, "has no room"),
        ({"out": lab.folder}, "is not a probe"),
        ({}, "UNSET_LAB_KEY"),
    ]:
        with pytest.raises(InputError, match=message):
            panelrun.probe(study, **options)
    assert simulator.ledger().requests == 0
    assert not (lab.folder / "probes").exists()
