"""The re-run example, simulated from its first wave to the comparison."""

from collections import Counter, defaultdict

import pytest

import panelrun
from panelrun.providers.wire import Message
from panelrun.storage.attempts import Intent, read_raw
from panelrun.storage.run import StoredRun
from panelrun.study.load import load_study
from tests.lab import REPO

PANEL = ["alder", "birch", "damson", "elder", "fir", "ginkgo"]
SURVIVORS = ["alder", "damson", "fir", "ginkgo"]
FIRST_ORDER = ["coin", "two_thirds", "calibration", "serial_position", "wason", "anchoring"]
AMENDED_ORDER = ["anchoring", "wason", "serial_position", "calibration", "two_thirds", "coin"]


def intents(run):
    records = read_raw(StoredRun.open(run).store, {})
    return sorted((record for record in records if isinstance(record, Intent)), key=lambda intent: intent.at)


def first_reached(sent):
    """By model, the protocols in the order in which they were begun."""
    stages = defaultdict(dict)
    for intent in sent:
        if intent.stage != "roll_call":
            stages[intent.model].setdefault(intent.stage)
    return {model: list(begun) for model, begun in stages.items()}


@pytest.mark.slow
def test_a_panel_of_six_is_run_again_when_only_four_answer_and_the_planted_drift_is_found(lab):
    old, new = lab.folder / "first", lab.folder / "later"
    study = panelrun.init(lab.folder / "author", example="rerun")
    locked = panelrun.register(study)
    first = panelrun.run(study, old, simulate=True).results
    assert len(first.stages["roll_call"].models) == 10
    assert {stage: list(roster.models) for stage, roster in first.rosters.items()} == dict.fromkeys(FIRST_ORDER, PANEL)
    assert first_reached(intents(old)) == dict.fromkeys(PANEL, FIRST_ORDER)
    assert {found.verdict for found in first.decisions.values()} == {"CONFIRMED"}
    assert max(row["turns"] for row in lab.rows("wason", old)) > 3

    # Weeks later, from the run folder alone.
    study = panelrun.init(lab.folder / "reader", from_run=old)
    probed = panelrun.probe(study, out=lab.folder / "probe", attempts=6, every=0, simulate=True, scenario="later")
    assert probed.verdicts == dict.fromkeys(SURVIVORS, "answered") | {
        "birch": "listed_paid_only",
        "juniper": "listed_paid_only",
        "cedar": "listed_but_silent",
        "ivy": "listed_but_silent",
        "elder": "delisted",
        "hazel": "delisted",
    }
    assert probed.panel == SURVIVORS

    later = {"simulate": True, "scenario": "later"}
    assert not panelrun.run(study, new, max_usd=0.02, allow_partial=True, **later).finished
    early = intents(new)
    assert all(begun == FIRST_ORDER[: len(begun)] for begun in first_reached(early).values())
    assert "coin" in {intent.stage for intent in early} and "wason" not in {intent.stage for intent in early}
    with pytest.raises(panelrun.InputError, match="has not finished"):
        panelrun.compare(old, new)

    study.write_text(study.read_text().replace("priority: ", "priority: -"))
    with pytest.raises(panelrun.InputError, match="priority"):
        panelrun.run(study, new, **later)
    panelrun.amend(
        study,
        trigger="Few of the first wave's coin replies were usable.",
        change="The order of collection is reversed.",
        rationale="If the money runs out, the most usable protocols should be whole.",
        verification="No call that was answered is sent again.",
    )
    second = panelrun.run(study, new, max_usd=5, **later).results
    sent = intents(new)
    order = first_reached(sent[len(early) :])
    assert sorted(order) == SURVIVORS
    assert all(len(begun) >= 3 and begun == AMENDED_ORDER[: len(begun)] for begun in order.values())
    assert set(Counter(intent.call for intent in sent if intent.stage != "roll_call").values()) == {1}
    assert second.registration.status == "REGISTERED" and second.registration.lock_hash != locked.lock_hash
    assert second.registration.superseded == 0

    comparison = panelrun.compare(old, new)
    assert comparison.simulated and comparison.not_compared == {}
    assert sorted(line.partition(":")[0] for line in comparison.design_differences) == [
        f"stages.{stage}.priority" for stage in sorted(FIRST_ORDER)
    ]
    assert all(comparison.panels[stage].pooled == SURVIVORS for stage in FIRST_ORDER)
    rows = [(name, row) for name, estimate in comparison.estimates.items() for row in estimate.rows]
    assert [(name, row.model) for name, row in rows if row.conclusion == "changed"] == [
        ("anchoring", "damson"),
        ("anchoring", None),
    ]
    anchoring = {row.model: row for row in comparison.estimates["anchoring"].rows}
    assert anchoring["damson"].low < 0.35 < anchoring["damson"].high
    assert anchoring[None].pooled == SURVIVORS and anchoring["birch"].new is None
    assert [(change.model, change.new) for change in comparison.serving_changes] == [
        ("damson", ["moonshotai/kimi-k2-0905"])
    ]
    assert all(row.difference for name, row in rows if name == "two_thirds" and row.new)  # the draws were fresh

    # Each side is what its run published, and the pooled row is the plain mean of the four models' replies.
    for side, results, run in (("old", first, old), ("new", second, new)):
        for name, published in results.estimates.items():
            compared = [getattr(row, side) for row in comparison.estimates[name].rows if row.model]
            assert sorted(figure.value for figure in compared if figure and figure.value is not None) == sorted(
                row["estimate"] for row in published.rows if row["estimate"] is not None
            )
        solved = [row["solved"] for row in lab.rows("wason", run) if row["model"] in SURVIVORS]
        pooled = getattr(comparison.estimates["wason"].rows[-1], side)
        assert (pooled.value, pooled.n) == (pytest.approx(sum(solved) / 80), 80)


@pytest.mark.parametrize(
    ("replies", "ending"),
    [
        (["TEST: 1, 2, 3", "TEST: 3, 2, 1", "RULE: rising", "yes yes yes no no yes no"], (True, 2, 1)),
        ([*["TEST: 8, 10, 12"] * 8, "YES\nNO\nNO\nNO\nNO\nNO\nNO"], (False, 8, 0)),
        (["RULE: even numbers", "YES"], "incomplete_quiz"),
        (["TEST: 1, 2, 3", "Let me think."], "neither_test_nor_rule"),
    ],
)
def test_the_experimenter_answers_each_test_and_scores_the_quiz(replies, ending):
    stage = load_study(REPO / "examples/rerun/study.yaml", simulated=True).stages["wason"]
    messages, result = [], "Find the rule."
    for reply in replies:
        messages += [Message("user", result), Message("assistant", reply)]
        result = stage.step(panelrun.Dialogue({}, {}, tuple(messages)))
        if reply.startswith("TEST"):
            assert result.startswith("That does not fit" if reply == "TEST: 3, 2, 1" else "That fits")
    assert (tuple(result.values()) if isinstance(result, dict) else result.reason) == ending
    assert len(replies) <= stage.spec.max_turns
