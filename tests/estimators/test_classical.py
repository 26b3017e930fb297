"""Rank tests, proportions and corrections, against SciPy and R."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from panelrun.errors import InputError
from tests.estimators.tables import row, rows

GENERATOR = np.random.default_rng(0)
GROUP = np.arange(180) % 3
SCORES = {"g": GROUP, "block": np.arange(180) // 36, "v": np.round(GENERATOR.normal(GROUP * 0.4, 1), 1)}


def test_kruskal_wallis_matches_scipy_and_skips_nulls():
    table = {"g": [*SCORES["g"], 7, None], "v": [*SCORES["v"], None, 100]}
    found = row(table, "kruskal_wallis", value="v", group="g")
    assert [found.statistic, found.p] == pytest.approx(stats.kruskal(*(SCORES["v"][n::3] for n in range(3))))
    assert (found.n, found.extra["df"]) == (180, 2)


def test_mann_whitney_compares_the_named_levels_in_order():
    found = row(SCORES, "mann_whitney", value="v", group="g", levels=[2, 0])
    first, second = SCORES["v"][2::3], SCORES["v"][::3]
    assert [found.statistic, found.p] == pytest.approx(stats.mannwhitneyu(first, second))
    assert found.estimate == pytest.approx(np.mean(np.sign(first[:, None] - second)) / 2 + 0.5)
    assert found.extra["mean_difference"] == pytest.approx(first.mean() - second.mean())


def test_mann_whitney_of_a_tiny_group_against_a_huge_one_uses_the_normal_law():
    values = np.random.default_rng(1).normal(size=50_000)
    found = row({"g": np.arange(50_000) >= 8, "v": values}, "mann_whitney", value="v", group="g")
    assert found.p == pytest.approx(stats.mannwhitneyu(values[:8], values[8:], method="asymptotic").pvalue)


def test_mann_whitney_does_not_pick_two_of_three_groups():
    with pytest.raises(InputError, match="name the two"):
        row(SCORES, "mann_whitney", value="v", group="g")


@pytest.mark.parametrize("method", ["kruskal_wallis", "mann_whitney"])
@pytest.mark.parametrize(("groups", "values"), [([1, 1, 2, 2], [3, 3, 3, 3]), ([1, 1], [2, 3])])
def test_a_rank_test_with_nothing_to_compare_has_no_p(method, groups, values):
    found = row({"g": groups, "v": values}, method, value="v", group="g")
    assert (found.statistic, found.p) == (None, None)
    assert found.reason


@pytest.mark.parametrize(("successes", "n"), [(0, 10), (3, 10), (10, 10), (1, 1), (554, 1280)])
def test_wilson_interval_matches_scipy(successes, n):
    found = row({"v": np.arange(n) < successes}, "proportion", interval="wilson", value="v")
    assert [found.low, found.high] == pytest.approx(stats.binomtest(successes, n).proportion_ci(method="wilson"))


def test_a_proportion_of_other_numbers_is_refused():
    with pytest.raises(InputError, match="has 2"):
        row({"v": [0, 1, 2]}, "proportion", value="v")


def test_holm_steps_down_and_leaves_out_rows_with_no_p():
    given = [{"p": 0.04}, {"p": 0.01}, {"estimate": 1}, {"p": 0.03}, {"p": 0.6}]
    found = rows({"v": [1]}, "python", python="hooks.py:f", hook=lambda _: lambda columns: given, correct="holm")
    assert [each.extra["p_adjusted"] for each in found] == pytest.approx([0.09, 0.04, None, 0.09, 0.6])


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_tests_and_corrections_match_r(tmp_path):
    np.savetxt(
        tmp_path / "d.csv", np.column_stack(list(SCORES.values())), delimiter=",", header="g,block,v", comments=""
    )
    script = """
        d <- read.csv("d.csv")
        p <- sapply(split(d, d$block), function(part) kruskal.test(v ~ g, part)$p.value)
        u <- wilcox.test(d$v[d$g == 1], d$v[d$g == 0])
        share <- prop.test(sum(d$v > 0), nrow(d), correct = FALSE)
        cat(sprintf("%.15g", c(p.adjust(p, "holm"), p.adjust(p, "BH"), u$statistic, u$p.value, share$conf.int)))
    """
    printed = subprocess.run(["Rscript", "-"], input=script, cwd=tmp_path, capture_output=True, text=True, check=True)
    adjusted = [
        each.extra["p_adjusted"]
        for correct in ("holm", "bh")
        for each in rows(SCORES, "kruskal_wallis", value="v", group="g", by="block", correct=correct)
    ]
    u = row(SCORES, "mann_whitney", value="v", group="g", levels=[1, 0])
    share = row({"v": SCORES["v"] > 0}, "proportion", value="v")
    assert [*adjusted, u.statistic, u.p, share.low, share.high] == pytest.approx(
        list(map(float, printed.stdout.split()))
    )


@pytest.mark.parametrize(("n", "share"), [(20, 0.95), (50, 0.99), (50, 0.98), (100, 0.995), (30, 0.005)])
def test_a_share_of_independent_rows_is_covered_where_about_one_miss_is_expected(n, share):
    rows = [row({"y": np.arange(n) < hits}, "mean", value="y", against=share) for hits in range(n + 1)]
    covered = np.array([each.low <= share <= each.high for each in rows])
    assert stats.binom.pmf(np.arange(n + 1), n, share) @ covered >= 0.95
    assert [each.p >= 0.05 for each in rows] == covered.tolist()
