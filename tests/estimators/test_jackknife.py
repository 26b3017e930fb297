"""The default interval: its variance, its ways of clustering, and the ends of a scale."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from panelrun.analysis.estimators.jackknife import degrees_of_freedom
from panelrun.errors import InputError
from tests.estimators.tables import CODED, codings, row, rows, run_all

ARMS = {"value": "v", "cells": [{"when": {"arm": 1}, "weight": 1}, {"when": {"arm": 0}, "weight": -1}]}
SIZES = np.array([1, 2, 2, 3, 5, 8, 13, 30])


def crossed(seed, items=15, models=6, samples=2):
    generator = np.random.default_rng(seed)
    item, model, arm, sample = np.indices((items, models, 2, samples)).reshape(4, -1)
    effect = generator.normal(size=(items, 2))[item, arm] + generator.normal(size=(models, 2))[model, arm]
    return {"item": item, "model": model, "arm": arm, "sample": sample, "v": effect + generator.normal(size=len(item))}


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_the_standard_error_is_clubsandwichs_jackknife(tmp_path):
    cluster = np.arange(len(SIZES)).repeat(SIZES)
    values = np.random.default_rng(0).normal(cluster % 3)
    np.savetxt(tmp_path / "d.csv", np.column_stack([cluster, values]), delimiter=",", header="c,v", comments="")
    script = """
        if (!requireNamespace("clubSandwich", quietly = TRUE)) quit()
        d <- read.csv("d.csv")
        cat(sprintf("%.15g", clubSandwich::vcovCR(lm(v ~ 1, d), d$c, type = "CR3")))
    """
    printed = subprocess.run(["Rscript", "-"], input=script, cwd=tmp_path, capture_output=True, text=True, check=True)
    if not printed.stdout:
        pytest.skip("clubSandwich is not installed")
    found = row({"c": cluster, "v": values}, "mean", value="v", cluster="c")
    assert found.se**2 == pytest.approx(float(printed.stdout) * 7 / 8)


def test_the_degrees_of_freedom_are_satterthwaites():
    share = SIZES / SIZES.sum()
    pulls = (share / (1 - share))[:, None] * (np.eye(len(share)) - share)
    eigenvalues = np.linalg.eigvalsh(pulls @ pulls.T)
    assert degrees_of_freedom(SIZES * 1.0) == pytest.approx(eigenvalues.sum() ** 2 / (eigenvalues**2).sum())
    assert degrees_of_freedom(np.full(9, 4.0)) == 8


def test_the_interval_is_never_narrower_than_students_on_the_cluster_means():
    table = crossed(0, items=40)
    found = row(table, "mean", value="v", cluster="item")
    low, high = stats.ttest_1samp(table["v"].reshape(40, -1).mean(axis=1), 0).confidence_interval()
    assert found.low <= low and high <= found.high
    assert found.high - found.low < 1.1 * (high - low)


@pytest.mark.parametrize("method", ["mean", "proportion"])
@pytest.mark.parametrize("clusters", [{}, {"cluster": "c"}, {"bootstrap": {"cluster": "c"}}])
def test_a_share_with_one_row_a_cluster_has_wilsons_interval(method, clusters):
    found = row({"c": np.arange(30), "v": np.arange(30) < 26}, method, value="v", **clusters)
    assert [found.low, found.high] == pytest.approx(stats.binomtest(26, 30).proportion_ci(method="wilson"))


def test_a_share_near_its_ceiling_is_skewed_away_from_it():
    right = np.ones((100, 2), dtype=bool)
    right[:9, 0] = False
    table = {"c": np.arange(100).repeat(2), "v": right.ravel()}
    for method in ("mean", "proportion"):
        found = row(table, method, value="v", cluster="c")
        assert [round(found.low, 2), found.estimate, round(found.high, 2)] == [0.92, 0.955, 0.98]


@pytest.mark.parametrize(
    ("values", "scale"), [(np.ones(60, bool), {}), (np.ones(60), {}), (np.full(60, 5), {"range": [4, 5]})]
)
def test_a_perfect_score_has_about_the_exact_interval_over_its_clusters(values, scale):
    found = row({"c": np.arange(12).repeat(5), "v": values}, "mean", value="v", cluster="c", **scale)
    assert found.high == values[0]
    assert found.high - found.low == pytest.approx(1 - stats.binomtest(12, 12).proportion_ci().low, abs=0.03)


def test_each_items_share_of_right_answers_is_known_to_have_a_ceiling():
    table = {"v": [1.0] * 8 + [0.9, 0.8]}
    found = row(table, "mean", value="v")
    assert found.low == row(table, "mean", value="v", range=[0, 1]).low
    assert found.low < 0.8 and found.high == 1


def test_a_group_of_ones_among_ratings_is_not_taken_for_a_share():
    table = {"g": [0] * 4 + [1] * 4, "v": [1, 1, 1, 1, 2, 3, 5, 4]}
    ones, _ = rows(table, "mean", value="v", by="g")
    assert (ones.estimate, ones.low) == (1, None)
    assert "`range`" in ones.reason


@pytest.mark.parametrize(("effect", "excludes_zero"), [(1, True), (0, False)])
def test_one_effect_in_every_cluster_still_has_an_interval(effect, excludes_zero):
    table = crossed(0, items=20)
    table["v"] = table["arm"] * effect
    paired = {"value": "v", "group": "arm", "levels": [1, 0]}
    for found in (
        row(table, "contrast", **ARMS, cluster="item"),
        row(table, "paired_difference", **paired, cluster="item"),
    ):
        assert found.low < effect - 0.15 and effect <= found.high <= 1
        assert (found.low > 0, found.p < 0.05) == (excludes_zero, excludes_zero)


def test_a_difference_of_two_perfect_scores_has_an_interval():
    table = {**crossed(0, items=20), "v": np.ones(480, bool)}
    sides = {key: {"estimate": "share", "by": {"arm": arm}} for key, arm in (("of", 1), ("minus", 0))}
    share = {"method": "proportion", "table": "t", "value": "v", "by": "arm", "cluster": "item"}
    (gap,) = run_all({"share": share, "gap": {"method": "difference", **sides}}, {"t": table})["gap"]
    assert gap.low < -0.15 and gap.high > 0.15 and gap.p == 1


@pytest.mark.parametrize("method", ["krippendorff_alpha", "cohen_kappa", "fleiss_kappa"])
def test_agreement_on_a_rare_label_is_left_open(method):
    marks = np.zeros((2, 50))
    marks[0, :2] = marks[1, 2] = 1
    found = row(codings(marks), method, **CODED)
    assert found.estimate < 0 and found.high > 0.5


@pytest.mark.parametrize("level", ["nominal", "ordinal", "interval", "ratio"])
def test_perfect_agreement_has_an_interval_that_narrows_with_more_units(level):
    few, many = (
        row(codings(np.tile(np.arange(units) % 3 + 1.0, (2, 1))), "krippendorff_alpha", **CODED, level=level)
        for units in (12, 120)
    )
    assert 0 < few.low < 0.8 < 0.9 < many.low < many.estimate == many.high == 1


def test_agreement_that_rests_on_one_unit_rules_nothing_out():
    found = row(codings(np.tile(np.arange(30) == 0, (2, 1)) * 1.0), "krippendorff_alpha", **CODED)
    assert (found.estimate, found.low, found.high) == (1, -1, 1)


def test_crossed_clusters_add_their_variances_less_what_they_share():
    table = crossed(1)
    both, items, models, cells = (
        row(table, "mean", value="v", **keys)
        for keys in (
            {"cluster": ["item", "model"]},
            {"cluster": "item"},
            {"cluster": "model"},
            {"cluster": ["item", "model"], "combine_clusters": True},
        )
    )
    assert both.se**2 == pytest.approx(items.se**2 + models.se**2 - cells.se**2)
    assert both.low < min(items.low, models.low) and both.extra["clusters"] == 6


def test_a_bootstrap_draws_crossed_clusters_both_ways():
    both, items, models = (
        row(crossed(1), "mean", value="v", cluster=cluster, interval="percentile")
        for cluster in (["item", "model"], "item", "model")
    )
    assert both.se == pytest.approx(np.hypot(items.se, models.se), rel=0.15)


@pytest.mark.parametrize("interval", ["jackknife", "studentised"])
def test_nested_and_constant_columns_give_way_to_the_coarsest(interval):
    table = crossed(2, items=24)
    table |= {"topic": table["item"] // 3, "run": table["item"] * 0}
    several, one = (
        row(table, "mean", value="v", cluster=cluster, interval=interval)
        for cluster in (["item", "run", "topic"], "topic")
    )
    assert [several.low, several.high, several.extra["clusters"]] == pytest.approx([one.low, one.high, 8])


def test_pairs_of_several_columns_are_clustered_on_each_but_the_sample():
    def paired(**keys):
        return row(crossed(3), "paired_difference", value="v", group="arm", levels=[1, 0], **keys)

    unsaid = paired(pair=["item", "model", "sample"])
    contrast = row(crossed(3), "contrast", **ARMS, cluster=["item", "model"])
    assert [unsaid.low, unsaid.high] == pytest.approx([contrast.low, contrast.high])
    assert paired(pair=["item", "model", "sample"], independent=True).se < unsaid.se / 3


@pytest.mark.parametrize(
    ("method", "keys", "fix"),
    [
        ("contrast", ARMS, "`cluster: item_id`"),
        ("paired_difference", {"value": "v", "group": "arm"}, "`pair: item_id`"),
    ],
)
def test_a_comparison_within_nothing_is_refused(method, keys, fix):
    with pytest.raises(InputError, match=fix):
        row(crossed(0), method, **keys)


@pytest.mark.parametrize("values", [lambda v: v, lambda v: v > -2])
def test_p_is_five_percent_at_the_ends_of_the_interval(values):
    table = crossed(4)
    table["v"] = values(table["v"])
    found = row(table, "mean", value="v", cluster="item")
    at_ends = [row(table, "mean", value="v", cluster="item", against=end).p for end in (found.low, found.high)]
    assert at_ends == pytest.approx([0.05, 0.05])


def test_a_large_offset_does_not_blur_the_standard_error():
    values = np.random.default_rng(5).normal(size=20_000)
    assert row({"v": values + 1e11}, "mean", value="v").estimate == pytest.approx(1e11, abs=1)
    assert row({"v": values + 1e9}, "mean", value="v").se == pytest.approx(stats.sem(values), rel=1e-6)
