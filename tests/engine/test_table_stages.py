"""A stage from a table, end to end: what is bought once stays bought, and the scheduler keeps its lease."""

import json
import signal

import pytest

import panelrun
from panelrun.simulator.config import FaultRule
from tests.engine.test_stages import ASK, models, run
from tests.lab import served, wait_for

slow = pytest.mark.slow
PAIRS = (
    "SELECT item_id, a.model AS first, b.model AS second, a.text || ' | ' || b.text AS shown "
    "FROM ask a JOIN ask b USING (item_id) WHERE a.model <> b.model"
)
SEVERAL = "SELECT item_id, list(text ORDER BY model) AS shown FROM ask GROUP BY item_id"
SAYING = {name: {"text": f"By {name}."} for name in "abc"}
REJECTS_ONE = {**SAYING, "b": {"text": "By b.", "faults": [FaultRule("bad_request", contains="Question 1.", first=1)]}}


def arena(lab, provider, authors="ab", table=PAIRS, items=3, judge=None, **keys):
    compare = {"from": "pairs", "models": ["j"], "prompt": {"user": "{{ item.text }} {{ row.shown }}"}, **keys}
    stages = {"ask": {**ASK, "models": list(authors)}, "compare": {**compare, "scores": {"ok": "text = 'OK'"}}}
    named = models(authors + "j")
    named["j"] |= judge or {}
    estimates = {"share": {"method": "mean", "table": "compare", "value": "ok"}}
    return lab.study(provider, items, models=named, stages=stages, tables={"pairs": table}, estimates=estimates)


def test_a_retry_buys_only_the_rows_that_it_adds(lab):
    provider = lab.simulator(log="digests", models=REJECTS_ONE)
    study = arena(lab, provider)
    assert run(lab, study).never_arose == {"compare": 2}
    assert run(lab, study, retry_failed=True).never_arose == {"compare": 0}
    assert list(served(provider).values()) == [1] * 12
    assert [call.item_id for call in panelrun.show(lab.out, stage="compare", item="i1")] == ["i1", "i1"]
    assert {(row["first"], row["shown"]) for row in lab.rows("compare")} == {
        ("a", "By a. | By b."),
        ("b", "By b. | By a."),
    }


@slow
def test_a_row_that_a_retry_changed_is_asked_again_and_the_run_still_verifies(lab):
    provider = lab.simulator(log="digests", models=REJECTS_ONE)
    study = arena(lab, provider, table=SEVERAL)
    run(lab, study)
    run(lab, study, retry_failed=True)
    assert list(served(provider).values()) == [1] * 10
    assert all(row["shown"] == ["By a.", "By b."] for row in lab.rows("compare"))
    lab.panelrun("verify", lab.out)


@slow
def test_an_amendment_that_adds_a_model_buys_only_its_pairs_even_in_batches(lab):
    provider = lab.simulator(log="digests", models=SAYING)
    for authors in ("bc", "abc"):
        study = arena(lab, provider, authors, items=10, judge={"batch": True})
        if "a" in authors:
            panelrun.amend(study, **dict.fromkeys(("trigger", "change", "rationale", "verification"), "A third model."))
        else:
            panelrun.register(study)
        results = run(lab, study)
    assert list(served(provider).values()) == [1] * 90
    assert (results.estimates["share"].rows[0]["n"], results.post_hoc.estimates["share"].rows[0]["n"]) == (20, 60)
    lab.panelrun("verify", lab.out)


@slow
def test_a_run_stops_at_its_bound_and_goes_on_once_that_is_raised(lab):
    provider = lab.simulator(log="digests", models=SAYING)
    table = f"{PAIRS} AND a.text LIKE 'By%'"
    stopped = lab.panelrun("run", arena(lab, provider, table=table, max_rows=5), "--out", lab.out, expect=3)
    assert "pairs has 6 rows, and the plan allowed for 5" in stopped and len(served(provider)) == 6
    run(lab, arena(lab, provider, table=table, max_rows=6))
    assert list(served(provider).values()) == [1] * 12
    lab.panelrun("verify", lab.out)


@slow
def test_a_table_that_outlasts_the_lease_holds_nothing_up_and_a_killed_run_resumes(lab):
    (lab.folder / "hooks.py").write_text(
        "import pathlib, time\n"
        "def pairs(tables):\n"
        "    rows = [{'item_id': row['item_id'], 'shown': row['text']} for row in tables['ask']]\n"
        f"    while rows[:1] and 'By' in rows[0]['shown'] and pathlib.Path({str(lab.folder / 'wait')!r}).exists():\n"
        "        time.sleep(0.05)\n"
        "    return rows\n"
    )
    (lab.folder / "wait").touch()
    provider = lab.simulator(log="digests", models={**SAYING, "j": {"latency": 0.1, "limits": {"concurrency": 1}}})
    study = arena(lab, provider, table={"python": "hooks.py:pairs"}, items=10, judge={"limits": {"concurrency": 1}})
    process = lab.start("run", study, "--out", lab.out, "--lease", 1)

    def updated_at():
        return json.loads((lab.out / "state.json").read_bytes())["progress"]["updated_at"]

    wait_for(lambda: len(served(provider)) == 20)
    since = updated_at()
    wait_for(lambda: updated_at() > since + 3)
    (lab.folder / "wait").unlink()
    wait_for(lambda: len(served(provider)) > 22)
    process.signal(signal.SIGINT)
    assert process.wait() == 3, process.output
    run(lab, study)
    assert list(served(provider).values()) == [1] * 40
    lab.panelrun("verify", lab.out)


@slow
def test_a_run_that_died_among_its_rows_takes_each_once(lab):
    provider = lab.simulator(log="digests", models=SAYING)
    study = arena(lab, provider, judge={"price": {"input": 1e5, "output": 1e5}})
    lab.panelrun("run", study, "--out", lab.out, "--max-usd", 5, "--allow-partial", expect=3)
    (segment,) = (lab.out / "journal").glob("*/*.jsonl")
    lines = segment.read_bytes().splitlines(keepends=True)
    assert b'"kind":"rows"' in lines[-1]
    segment.write_bytes(b"".join(lines[:-4]))
    state = json.loads((lab.out / "state.json").read_bytes())
    (lab.out / "state.json").write_text(json.dumps(state | {"journal_seq": len(lines) - 4}))
    run(lab, study, max_usd=1000)
    assert list(served(provider).values()) == [1] * 12
    lab.panelrun("verify", lab.out)


@slow
def test_a_smoke_judges_real_pairs_and_the_plan_uses_it(lab):
    provider = lab.simulator(log="bodies", models=SAYING)
    study = arena(lab, provider, items=50)
    judged = [trial for trial in panelrun.smoke(study).trials if trial.stage == "compare"]
    assert len(judged) == 2 and all("By a." in trial.prompt[0].content for trial in judged)
    forecast = panelrun.plan(study).forecasts[-1]
    assert (forecast.calls, forecast.smoke_calls, forecast.is_measured) == (100, 2, True)


@slow
def test_compare_pools_only_the_pairs_of_models_that_both_runs_had(lab):
    judge = {"faults": [FaultRule("scripted", contains="By c.", body=b"{}", status=400)]}
    provider = lab.simulator(models={**SAYING, "j": judge})
    for authors in ("ab", "abc"):
        assert panelrun.run(arena(lab, provider, authors), lab.folder / authors).finished
    for runs in (("ab", "abc"), ("abc", "ab")):
        (row,) = panelrun.compare(*(lab.folder / each for each in runs)).estimates["share"].rows
        assert (row.old.n, row.new.n) == (6, 6)
