"""With its released defaults written out, an estimate gives the figures that format 1 gave."""

import numpy as np
import pytest

from panelrun.analysis.estimators.compute import estimate_all
from panelrun.study.format1 import as_released, released_defaults
from tests.estimators.tables import ESTIMATE

ITEM, MODEL, ARM, SAMPLE = np.indices((12, 3, 2, 2)).reshape(4, -1)
ROW = np.arange(len(ITEM))
TABLE = {
    "item": ITEM,
    "model": MODEL,
    "arm": ARM,
    "sample": SAMPLE,
    "x": ROW * 5 % 13,
    "rating": np.ma.array((ROW**2 % 7 + ITEM + ARM) // 4, mask=(ROW % 17 < 2) & (ITEM < 5)),
    "right": (ROW % 5 > 0) | (ITEM > 2),
}
CELLS = [{"when": {"arm": 1}, "weight": 1}, {"when": {"arm": 0}, "weight": -1}]
CODED = {"unit": ["item", "model", "sample"], "coder": "arm", "value": "rating"}
BY_ITEM = {"bootstrap": {"cluster": "item"}}
WRITTEN = {
    "share": {"method": "mean", "value": "right"},
    "ceiling": {"method": "mean", "value": "right", "against": 0.9, **BY_ITEM},
    "combined": {"method": "mean", "value": "rating", "bootstrap": {"cluster": ["item", "model"]}},
    "wilson": {"method": "proportion", "value": "right"},
    "equal": {"method": "contrast", "value": "rating", "cells": CELLS, "equal_over": "model", **BY_ITEM},
    "paired": {
        "method": "paired_difference",
        "value": "rating",
        "pair": ["item", "model"],
        "group": "arm",
        "levels": [1, 0],
    },
    "ranks": {"method": "kruskal_wallis", "value": "rating", "group": "arm", "by": "sample", "correct": "holm"},
    "bare": {"method": "krippendorff_alpha", **CODED},
    "alpha": {"method": "krippendorff_alpha", **CODED, **BY_ITEM},
    "scaled": {"method": "mixed_model", "formula": "rating ~ scale(x) + (1|item)"},
    "own": {"method": "python", "python": "hooks.py:f", "columns": ["rating"]},
}
WRITTEN = {name: {"table": "t", **keys} for name, keys in WRITTEN.items()}
WRITTEN["gap"] = {"method": "difference", "of": "ceiling", "minus": "alpha"}
# The first row's estimate, low, high and p, as commit a0d85c4 gave them.
RELEASED = {
    "share": [0.94444444, 0.90658075, 0.98230814, None],
    "ceiling": [0.94444444, 0.69449867, 1.0, 0.7029977],
    "combined": [1.6838235, 1.3754859, 1.9921611, None],
    "wilson": [0.94444444, 0.89420893, 0.97158339, None],
    "equal": [0.23333333, 0.050840973, 0.43610262, 0.017815168],
    "paired": [0.20588235, 0.028188843, 0.38357586, 0.024493666],
    "ranks": [None, None, None, 0.36266611],
    "bare": [0.39759444, None, None, None],
    "alpha": [0.39759444, 0.18276084, 0.52003153, None],
    "scaled": [1.6291903, 1.0534903, 2.2048903, 6.4759208e-05],
    "own": [0.50735294, None, None, None],
    "gap": [0.54685, 0.41703156, 0.78771127, 1.5658082e-06],
}


def figures(specs):
    def hook(_):
        return lambda table: {"estimate": float((table["rating"] & 1).mean())}

    found = estimate_all(specs, lambda *_: TABLE, seed=1, hook=hook)
    return {
        name: [row.estimate, row.low, row.high, row.extra.get("p_unadjusted", row.p)]
        for name, (row, *_) in found.items()
    }


def test_the_released_figures_come_out():
    found = figures({name: as_released(ESTIMATE.validate_python(keys)) for name, keys in WRITTEN.items()})
    assert found == {name: pytest.approx(expected) for name, expected in RELEASED.items()}


@pytest.mark.parametrize("name", WRITTEN)
def test_the_released_defaults_are_ordinary_options_that_replace_nothing(name):
    estimate = ESTIMATE.validate_python(WRITTEN[name])
    options = released_defaults(estimate)
    assert not options.keys() & WRITTEN[name].keys()
    assert ESTIMATE.validate_python(WRITTEN[name] | options) == as_released(estimate)
    assert not released_defaults(as_released(estimate))
