"""`equal_over`: fixed levels that weigh equally, whatever each lost."""

import numpy as np
import pytest

from tests.estimators.tables import row

ARMS = [{"when": {"arm": 1}, "weight": 1}, {"when": {"arm": 0}, "weight": -1}]
POOLED = {"value": "v", "cluster": "item", "equal_over": "model"}
COMPARISONS = {"contrast": {"cells": ARMS}, "paired_difference": {"group": "arm", "levels": [1, 0]}}
METHODS = {"mean": {}, "proportion": {}, "kruskal_wallis": {"group": "arm"}, "mann_whitney": {"group": "arm"}}


def answers(models=3, samples=2, loss=0.0):
    generator = np.random.default_rng(0)
    item, model, arm, _ = np.indices((30, models, 2, samples)).reshape(4, -1)
    right = generator.random(len(item)) < np.linspace(0.2, 0.8, models)[model]
    return {"item": item, "model": model, "arm": arm, "v": np.where(generator.random(len(item)) < loss, np.nan, right)}


def each_model(table, statistic):
    return [statistic(table["v"][table["model"] == model]) for model in np.unique(table["model"])]


@pytest.mark.parametrize("method", ["mean", "proportion"])
def test_a_mean_is_that_of_the_levels_means_and_so_is_its_jackknife(method):
    table = answers(loss=0.3)
    found = row(table, method, **POOLED)
    without = [
        np.mean(each_model({name: column[table["item"] != item] for name, column in table.items()}, np.nanmean))
        for item in range(30)
    ]
    assert found.estimate == pytest.approx(np.mean(each_model(table, np.nanmean)))
    assert found.se**2 == pytest.approx(29 / 30 * ((np.array(without) - found.estimate) ** 2).sum())


@pytest.mark.parametrize("method", COMPARISONS)
def test_one_models_lost_cell_costs_only_that_models_pair(method):
    table = answers(models=10, samples=1, loss=0.05)
    found = row(table, method, **POOLED, **COMPARISONS[method], range=[0, 1])

    def effect(values, fill=(np.nan, np.nan)):
        return np.nanmean(np.diff(np.where(np.isnan(values.reshape(-1, 2)), fill, values.reshape(-1, 2))))

    assert (found.estimate, found.n) == (pytest.approx(np.mean(each_model(table, effect))), 30)
    assert found.extra["missing"] == np.isnan(table["v"]).sum()
    lowest = np.mean(each_model(table, lambda values: effect(values, fill=(1, 0))))
    assert found.extra["sensitivity_low"] == pytest.approx(lowest)


def test_complete_clusters_drops_the_whole_cluster():
    table = answers(models=10, samples=1, loss=0.05)
    complete = (~np.isnan(table["v"].reshape(30, -1))).all(axis=1).sum()
    assert row(table, "contrast", **POOLED, cells=ARMS, complete_clusters=True).n == complete < 20


@pytest.mark.parametrize("method", [*METHODS, *COMPARISONS])
def test_a_level_with_only_nulls_is_named_and_leaves_no_figure(method):
    table = answers()
    table["v"][table["model"] == 1] = np.nan
    found = row(table, method, **POOLED, **(METHODS | COMPARISONS)[method])
    assert (found.estimate, found.p, found.extra["missing"]) == (None, None, 120)
    assert found.reason.startswith("model = 1 has no")


@pytest.mark.parametrize("method", [*COMPARISONS, "mann_whitney", "kruskal_wallis"])
def test_a_level_that_one_side_lacks_leaves_no_figure(method):
    table = answers()
    kept = (table["model"] != 2) | (table["arm"] == 0)
    found = row(
        {name: column[kept] for name, column in table.items()}, method, **POOLED, **(METHODS | COMPARISONS)[method]
    )
    assert found.p is None and found.reason.startswith("model = 2 has no")


@pytest.mark.parametrize("method", COMPARISONS)
def test_sides_made_of_different_models_each_weigh_their_own_equally(method):
    table = answers(models=5, samples=6, loss=0.2)
    table["arm"] = (table["model"] >= 2) * 1
    means = each_model(table, lambda values: np.nanmean(values.reshape(30, -1), axis=1).mean())
    found = row(table, method, **POOLED, **COMPARISONS[method])
    assert found.estimate == pytest.approx(np.mean(means[2:]) - np.mean(means[:2]))
    assert 0 < found.low < found.estimate < found.high


def test_the_column_that_is_compared_is_not_also_averaged_over():
    keys = {"value": "v", "cluster": "item", "group": "model", "levels": [2, 0]}
    table = answers(loss=0.3)
    assert row(table, "paired_difference", **keys, equal_over="model") == row(table, "paired_difference", **keys)


def test_levels_that_are_also_clusters_are_resampled():
    table = answers(models=6, loss=0.3)
    found = row(table, "mean", value="v", cluster="model", equal_over="model")
    assert found.se == pytest.approx(np.std(each_model(table, np.nanmean), ddof=1) / np.sqrt(6))


def test_a_lopsided_loss_does_not_move_a_rank_test():
    table = answers(models=2, samples=4)
    table["v"] = table["model"] * 10.0 + table["item"] % 3
    table["v"][(table["model"] == 0) & (table["arm"] == 1) & (np.arange(480) % 4 > 0)] = np.nan
    assert row(table, "mann_whitney", **POOLED, group="arm").estimate == pytest.approx(0.5)
    assert row(table, "mann_whitney", value="v", cluster="item", group="arm").estimate < 0.4
