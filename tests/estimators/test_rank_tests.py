"""Rank tests with clusters. Those of independent rows are in test_classical.py."""

import numpy as np
import pytest
from scipy import stats

from tests.estimators.tables import row

GENERATOR = np.random.default_rng(0)
RANKED = {"value": "v", "group": "g", "cluster": "c"}


@pytest.mark.parametrize("method", ["kruskal_wallis", "mann_whitney"])
def test_one_row_a_cluster_gives_the_classical_test_and_counts_what_it_drops(method):
    table = {"c": range(7), "g": [0, 0, 0, 0, 1, 1, 1], "v": [1, 2, 3, None, 4, 5, 6]}
    found = row(table, method, **RANKED)
    test = (stats.kruskal if method == "kruskal_wallis" else stats.mannwhitneyu)([1, 2, 3], [4, 5, 6])
    assert [found.statistic, found.p, found.n, found.extra["missing"]] == pytest.approx([*test, 6, 1])


def test_copies_of_independent_rows_give_about_brunner_and_munzels_test():
    first, second = GENERATOR.normal(0.4, 1, 150), GENERATOR.normal(0, 3, 200)
    table = {"c": np.arange(350), "g": np.arange(350) >= 150, "v": np.append(first, second)}
    found = row({name: column.repeat(5) for name, column in table.items()}, "mann_whitney", **RANKED)
    assert found.estimate == pytest.approx(stats.mannwhitneyu(first, second).statistic / (150 * 200))
    assert (0.5 - found.estimate) / found.se == pytest.approx(stats.brunnermunzel(first, second).statistic, rel=0.005)


def test_two_groups_within_clusters_give_the_paired_t_test_of_mean_ranks():
    cluster, group, _ = np.indices((12, 2, 4)).reshape(3, -1)
    values = GENERATOR.normal(cluster % 4 + 0.3 * group)
    test = stats.ttest_rel(*stats.rankdata(values).reshape(12, 2, 4).mean(axis=2).T)
    found = row({"c": cluster, "g": group, "v": values}, "kruskal_wallis", **RANKED)
    assert [found.statistic, found.p, found.extra["denominator_df"]] == pytest.approx(
        [test.statistic**2, test.pvalue, 11]
    )


def test_two_groups_of_clusters_give_welchs_test_of_mean_ranks():
    cluster = np.arange(17).repeat(3)
    values = GENERATOR.normal(cluster % 5 + (cluster >= 7))
    ranks = stats.rankdata(values).reshape(17, 3).mean(axis=1)
    found = row({"c": cluster, "g": cluster >= 7, "v": values}, "kruskal_wallis", **RANKED)
    assert found.p == pytest.approx(stats.ttest_ind(ranks[:7], ranks[7:], equal_var=False).pvalue)


@pytest.mark.parametrize("method", ["kruskal_wallis", "mann_whitney"])
def test_groups_that_never_overlap_differ_if_there_are_enough_clusters(method):
    def p(clusters):
        cluster, group, _ = np.indices((clusters, 2, 5)).reshape(3, -1)
        return row({"c": cluster, "g": group, "v": group}, method, **RANKED).p

    assert p(20) < 0.001 and p(3) > 0.05


@pytest.mark.parametrize("method", ["kruskal_wallis", "mann_whitney"])
def test_a_group_with_one_cluster_has_no_test(method):
    found = row({"c": [0, 0, 1, 1, 2, 2], "g": [0, 0, 1, 1, 1, 1], "v": [1, 2, 3, 4, 5, 6]}, method, **RANKED)
    assert found.p is None and "two or more clusters" in found.reason
