"""A study's SQL that runs before any call: checks on the items, a stage's `where`, and the strata of a floor.

A crossing is an item with a condition and a model for each stage from the root down. Arrays have that shape.
An imported reply brings its own model, so an `import` stage counts as having one.
"""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from panelrun.counts import plural

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from panelrun.analysis.tables.catalog import Catalog
    from panelrun.study.analysis_schema import Gate
    from panelrun.study.base import KeyPath
    from panelrun.study.model import Stage, Study

SHOWN_ROWS = 5
_INDEX = '"panelrun: crossing"'


def run_checks(study: "Study") -> None:
    """Each check selects what is wrong, so any row fails it."""
    if not study.spec.checks:
        return
    with _catalog(study) as catalog:
        for name, sql in study.spec.checks.items():
            _check(catalog, name, sql)


def _check(catalog: "Catalog", name: str, sql: str) -> None:
    database = catalog.database
    query = database.syntax.query
    rows = catalog.attempt(
        ("checks", name),
        lambda: query(sql).tables,
        lambda _: database.records(f"SELECT *, count(*) OVER () FROM ({query(sql).sql}) LIMIT {SHOWN_ROWS}"),
    )
    if not rows:
        return
    count = [row.popitem()[1] for row in rows][-1]
    lines = ["  " + ", ".join(f"{column} = {value!r:.80}" for column, value in row.items()) for row in rows]
    if count > len(rows):
        lines.append(f"  and {count - len(rows):,} more")
    found = f"found {plural(count, 'wrong row')}; mend the items, or the check (it selects what is wrong):"
    raise catalog.study.fail(("checks", name), "\n".join([found, *lines]))


def kept_crossings(study: "Study", stage: "Stage") -> "NDArray[Any]":
    """True where the stage's `where` holds, or may once a table has given the rows that it reads."""
    import numpy as np

    kept = np.zeros(crossing_shape(study, stage), dtype=bool)
    with _catalog(study) as catalog:
        database, where = catalog.database, stage.spec.where or "true"
        condition = database.syntax.expression
        read = catalog.attempt(("stages", stage.name, "where"), list, lambda _: condition(where).columns)
        if stage.table and not read <= set(map(str.lower, catalog.stage_tables.columns(stage)[1].design)):
            return ~kept
        found = catalog.attempt(
            ("stages", stage.name, "where"),
            lambda: condition(where).tables,
            lambda _: database.arrays(
                f"SELECT {_INDEX} FROM {_crossings(catalog, stage)} WHERE {condition(where).sql}"
            ),
        )
    kept.flat[found[0]] = True
    return kept


def floor_strata(study: "Study", gate_name: str, gate: "Gate") -> "tuple[NDArray[Any], list[dict[str, Any]]] | None":
    """Each crossing's stratum (-1 outside the gate's `where`) and the strata's labels; None if replies decide them."""
    import numpy as np

    stage = study.stages[gate.source]
    if not gate.by and gate.where is None:
        return np.zeros(crossing_shape(study, stage), dtype=np.int32), [{}]

    with _catalog(study) as catalog:
        database = catalog.database
        where = catalog.attempt(("gates", gate_name), list, lambda _: database.syntax.expression(gate.where or "true"))
        design = {name.lower() for name in catalog.stage_tables.columns(stage)[1].design}
        if where.tables or not where.columns | {name.lower() for name in gate.by} <= design:
            return None
        return crossing_groups(catalog, stage, gate.by, ("gates", gate_name), where.sql)


def crossing_groups(
    catalog: "Catalog", stage: "Stage", columns: Sequence[str], path: "KeyPath", where: str = "true"
) -> "tuple[NDArray[Any], list[dict[str, Any]]]":
    """Each crossing's group by these design columns (-1 outside `where`), and the groups' labels."""
    import numpy as np

    from panelrun.analysis.tables.sql import quote_all

    database, by = catalog.database, ", ".join(quote_all(columns))
    rows = f"{_crossings(catalog, stage)} WHERE {where}"
    group = f"dense_rank() OVER (ORDER BY {by}) - 1" if by else "0"
    found = catalog.attempt(path, list, lambda _: database.arrays(f"SELECT {_INDEX}, {group} FROM {rows}"))
    labels = database.rows(f"SELECT DISTINCT {by} FROM {rows} ORDER BY {by}") if by else [()]
    groups = np.full(crossing_shape(catalog.study, stage), -1, dtype=np.int32)
    groups.flat[found[0]] = found[1]
    return groups, [dict(zip(columns, label, strict=True)) for label in labels]


def crossing_sql(study: "Study", stage: "Stage") -> str:
    """For the flat crossing of a real trial, in a line of stages that begins with items."""
    terms, trials, crossings = [], 1, 1
    for each in reversed(study.lineage(stage)):
        trials *= 1 if each.replies else each.max_samples
        width = prod(crossing_shape(study, each)[-2:])
        terms.append(f"trial // {trials} % {width} * {crossings}")
        trials, crossings = trials * width, crossings * width
    return " + ".join([*terms, f"trial // {trials} * {crossings}"])


def crossing_shape(study: "Study", stage: "Stage") -> tuple[int, ...]:
    above = (len(stage.bank),) if stage.parent is None else crossing_shape(study, study.stages[stage.parent])
    return (*above, len(stage.conditions), 1 if stage.spec.import_ else len(stage.models))


def _crossings(catalog: "Catalog", stage: "Stage") -> str:
    """Every crossing with its design columns, under the stage's name."""
    from panelrun.analysis.tables.sql import literal, quote
    from panelrun.analysis.tables.stage_columns import IMPORTED_MODEL

    shape = crossing_shape(catalog.study, stage)
    along = [f"range // {prod(shape[axis + 1 :])} % {size}" for axis, size in enumerate(shape)]
    bank, columns = catalog.stage_tables.columns(stage)
    place = [f"range AS {_INDEX}", f"{along[0]} AS item_row"]
    source = f"range({prod(shape)})"
    for level, each in enumerate(catalog.study.lineage(stage)):
        model = f"[{', '.join(map(literal, each.models))}][{along[2 * level + 2]} + 1]"
        if each.spec.import_:
            model = bank.typed[IMPORTED_MODEL]
            source += f" LEFT JOIN {quote(bank.name)} ON position = {along[0]}"
        place += [f"{along[2 * level + 1]} AS condition{level}", f"{model} AS model{level}"]
    design = ", ".join(f"{sql} AS {quote(name)}" for name, sql in columns.design.items())
    return (
        f"(SELECT {_INDEX}, {design} FROM (SELECT {', '.join(place)} FROM {source}) AS place "
        f"LEFT JOIN {quote(bank.name)} AS item ON item.position = place.item_row) AS {quote(stage.name)}"
    )


def _catalog(study: "Study") -> "Catalog":
    # DuckDB takes a tenth of a second to load, which a study with no SQL here should not wait for.
    from panelrun.analysis.tables.catalog import Catalog

    return Catalog(study)
