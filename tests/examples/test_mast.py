"""The real replies of a published agreement study, imported and analysed by a study file alone."""

import json
import shutil
from pathlib import Path

import pytest

import panelrun
from panelrun.study.load import load_study
from tests.lab import REPO

REPLIES = REPO / ".." / "shared" / "reference" / "mast_replies.jsonl"
MONTE_CARLO = 0.008  # the published bounds come from 2,000 draws of another generator

pytestmark = pytest.mark.skipif(not REPLIES.exists(), reason="the published replies are not beside the repository")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mast")
    shutil.copyfile(REPLIES, folder / REPLIES.name)
    return shutil.copyfile(Path(__file__).with_name("mast_study.yaml"), folder / "study.yaml")


@pytest.fixture(scope="module")
def results(study):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(study.with_name("state")))
        return panelrun.run(study, study.with_name("run")).results


def figures(results, name, key="term", digits=6):
    return {row[key]: round(row["estimate"], digits) for row in results.estimates[name].rows}


def bounds(row):
    return row["low"], row["high"]


def test_each_tiers_alpha_is_the_published_one(results):
    assert figures(results, "alpha", "tier") == {"T1": 0.172878, "T2": 0.360000, "T3": 0.597778}
    small, _, frontier = results.estimates["alpha"].rows
    assert bounds(small) == pytest.approx((0.126577, 0.207158), abs=MONTE_CARLO)
    assert bounds(frontier) == pytest.approx((0.498672, 0.670043), abs=MONTE_CARLO)
    assert {name: decision.verdict for name, decision in results.decisions.items()} == {
        "D1": "CONFIRMED",
        "D2": "CONFIRMED",
    }


def test_the_agreement_example_reads_every_reply_as_the_parser_that_gives_those_alphas(study):
    published = load_study(study).stages["replies"].parse
    example = load_study(REPO / "examples/agreement/study.yaml", simulated=True).stages["coding"].parse
    texts = [text for line in REPLIES.read_text("utf-8").splitlines() if (text := json.loads(line).get("response"))]
    assert len(texts) >= 663
    assert [example(text, {}) for text in texts] == [published(text, {}) for text in texts]


def test_the_published_d2_holds_the_small_models_fixed_and_shared_draws_widen_it(results):
    names = "d2_as_published", "d2_on_shared_draws", "d2_by_default"
    fixed, shared, default = rows = [results.estimates[name].rows[0] for name in names]
    assert [round(row["estimate"], 6) for row in rows] == [0.424900] * 3
    assert bounds(fixed) == pytest.approx((0.325795, 0.497165), abs=MONTE_CARLO)
    assert fixed["high"] - fixed["low"] < shared["high"] - shared["low"] < default["high"] - default["low"]
    assert [round(bound, 3) for row in rows for bound in bounds(row)] == [0.323, 0.5, 0.322, 0.509, 0.318, 0.543]


def test_the_family_and_pair_figures_are_the_published_ones(results):
    families = figures(results, "families")
    assert (families["within"], families["between"]) == (0.641591, 0.428159)
    assert [row["pairs"] for row in results.estimates["families"].rows[1:3]] == [2, 13]
    frontier = figures(results, "frontier_families")
    pairs = sorted(alpha for term, alpha in frontier.items() if "&" in term)
    assert pairs == [0.548148, 0.548148, 0.556579, 0.587544, 0.617272, 0.735035]
    assert round(frontier["between"], 3) == 0.577
    assert figures(results, "tiers")["between"] == 0.362065
    assert figures(results, "b2") == {"difference": 0.127479}
    rates = figures(results, "marking_rate", "model", 4)
    assert list(rates.values()) == [0.2173, 0.1458, 0.2292, 0.1637, 0.2083, 0.1637]


def test_the_gates_leave_out_exactly_the_coders_that_the_study_left_out(results):
    assert [group.by["model"] for group in results.gates["available"].failed] == ["F8"]
    assert results.gates["steady_under_framing"].passed
    too_alike = {
        (group.by["model"], group.by["frame"]): group.observed["count(DISTINCT labels)"]
        for group in results.gates["distinct_answers"].failed
    }
    assert too_alike == {("F2", "neutral"): 1, ("C4", "neutral"): 2, ("C5", "neutral"): 1, ("C5", "failure"): 1}


def test_the_replies_are_marked_as_imported_and_cost_nothing(results):
    assert results.stages["replies"].imported
    assert results.stages["replies"].statuses == {"ok": 663, "failed": 18}
    assert (results.simulated, results.spend.billed_usd) == (False, 0)
