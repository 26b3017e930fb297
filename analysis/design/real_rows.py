"""The rows that a stage takes from its table, once the stages that the table reads are complete."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from panelrun.analysis.design.made_up import planned_rows
from panelrun.analysis.design.replies import UNUSABLE, Replies
from panelrun.analysis.design.row_survey import survey
from panelrun.analysis.tables.catalog import Catalog
from panelrun.analysis.tables.stage_rows import StageRows
from panelrun.errors import InputError
from panelrun.readings import Reading
from panelrun.study.model import Stage, Study


class RealRows(NamedTuple):
    rows: Iterator[tuple[int, int, dict[str, Any]]]  # as `StageRows.read` gives them
    total: int
    kept: dict[int, tuple[int, ...]] | None  # by row, the conditions × models that meet the stage's `where`
    never_arose: dict[str, int]  # by model, the further trials that there would be if every reply had been usable


@contextmanager
def real_rows(study: Study, stage: Stage, readings: Iterable[Reading]) -> Iterator[RealRows]:
    """Raises InputError if the table fails or has more rows than were planned for."""
    planned, earlier = survey(study, stage), [each.name for each in study.upstream(stage)[:-1]]
    with Catalog(study) as catalog:
        catalog.load(readings, earlier)
        rows = catalog.stage_rows(stage)
        if (count := sum(rows.by_item().values())) > planned.most_rows:
            raise study.fail(
                ("stages", stage.name, "from"),
                f"{stage.table} has {count:,} rows, and the plan allowed for {planned.most_rows:,}, so none was sent; "
                f"to go on, give the stage `max_rows: {count}`, or narrow the table",
            )
        catalog.stage_tables.cell_types[stage.name] = rows.types
        kept = _kept_cells(catalog, stage, rows) if stage.spec.where else None
        never_arose: dict[str, int] = {}
        if planned.rows_by_item is not None and Replies.of(catalog).has(UNUSABLE, earlier):
            never_arose = _never_arose(catalog, stage, rows)
        yield RealRows(rows.read(), count, kept, never_arose)


def _trials(catalog: Catalog, stage: Stage, rows: StageRows) -> str:
    return planned_rows(catalog, stage, rows.origins, "", stage.models, {}, ordered=False)


def _kept_cells(catalog: Catalog, stage: Stage, rows: StageRows) -> dict[int, tuple[int, ...]]:
    """The stage's `where` may read the row's own columns."""
    width, samples = len(stage.conditions) * len(stage.models), stage.max_samples

    def fetch(_: object) -> dict[int, tuple[int, ...]]:
        cells = f"SELECT DISTINCT trial // {samples} AS cell FROM ({_trials(catalog, stage, rows)})"
        found = catalog.database.rows(f"SELECT cell // {width}, list(cell % {width}) FROM ({cells}) GROUP BY 1")
        return {row: tuple(sorted(own)) for row, own in found}

    return catalog.attempt(("stages", stage.name, "where"), list, fetch)


def _never_arose(catalog: Catalog, stage: Stage, rows: StageRows) -> dict[str, int]:
    def trials(of: StageRows) -> dict[str, int]:
        return dict(catalog.database.rows(f"SELECT model, count(*) FROM ({_trials(catalog, stage, of)}) GROUP BY 1"))

    try:
        whole, arisen = trials(catalog.stage_rows(stage, Replies.complete(catalog).rows)), trials(rows)
    except InputError:  # it fails on answers that were borrowed to fill the gaps
        return {}
    return {model: count - arisen.get(model, 0) for model, count in sorted(whole.items())}
