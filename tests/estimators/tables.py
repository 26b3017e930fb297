"""Running estimates, written as in a study file, on tables made of lists."""

import numpy as np
from pydantic import TypeAdapter

from panelrun.analysis.estimators.compute import estimate_all
from panelrun.study.analysis_schema import WrittenEstimate

ESTIMATE = TypeAdapter(WrittenEstimate)


def as_columns(table):
    def column(values):
        if isinstance(values, np.ndarray):
            return values
        is_text = any(value is None or isinstance(value, str) for value in values)
        return np.array(values, dtype=object if is_text else None)

    return {name: column(values) for name, values in table.items()}


def run_all(estimates, tables, *, seed=1, hook=None, files=None):
    specs = {name: ESTIMATE.validate_python(spec) for name, spec in estimates.items()}
    return estimate_all(specs, lambda name, _: as_columns(tables[specs[name].table]), seed=seed, hook=hook, files=files)


def rows(table, method, *, seed=1, hook=None, sealed=None, **keys):
    estimates = {"e": {"method": method, "table": "t", **keys}}
    return run_all(estimates, {"t": table}, seed=seed, hook=hook, files=sealed)["e"]


def row(table, method, **keys):
    (only,) = rows(table, method, **keys)
    return only


def codings(matrix, cells=1):
    """A table from a coders × units matrix with NaN for missing. Each run of `cells` units is one trace."""
    coder, unit = np.indices(matrix.shape).reshape(2, -1)
    return {"coder": coder, "unit": unit, "trace": unit // cells, "value": matrix.ravel()}


CODED = {"unit": "unit", "coder": "coder", "value": "value"}
ANCHOR_CELLS = [
    {"when": {"anchor": anchor, "vocabulary": vocabulary}, "weight": 0.5 if anchor == "yes" else -0.5}
    for anchor in ("yes", "no")
    for vocabulary in ("yes", "no")
]


def quads(generator, count, effect=0.1, between_sd=0.335, samples=8):
    """Simulated framing data. Each quad's effect is uniform, so that shares stay between 0 and 1."""
    quad, anchor, vocabulary, _ = np.indices((count, 2, 2, samples)).reshape(4, -1)
    effects = effect + between_sd * np.sqrt(3) * generator.uniform(-1, 1, count)
    agree = generator.random(len(quad)) < 0.5 + (anchor - 0.5) * effects[quad]
    levels = np.array(["no", "yes"], dtype=object)
    names = np.array([f"q{number:02}" for number in range(count)], dtype=object)
    return {"quad": names[quad], "anchor": levels[anchor], "vocabulary": levels[vocabulary], "agree": agree * 1.0}
