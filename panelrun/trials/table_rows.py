"""Giving a stage the rows of its table, once the stages that the table reads are complete."""

from collections.abc import Callable, Iterable, Iterator

from panelrun.errors import InputError
from panelrun.readings import Reading
from panelrun.storage.journal import RowsComplete, TableRow
from panelrun.trials.collection import Collection
from panelrun.trials.stage_state import StageState


def ready_for_rows(collection: Collection) -> list[StageState]:
    return [
        state
        for state in collection.stages.values()
        if state.awaits_rows and state.trials.rows and not state.obstacle
        if all(name in collection.stages and collection.is_complete(name) for name in state.trials.stage.inputs)
    ]


def rows_for(
    collection: Collection, state: StageState, readings: Iterable[Reading]
) -> Iterator[TableRow | RowsComplete]:
    """The table is computed before the first is given. There are none if it fails, and `state.obstacle` says why."""
    from panelrun.analysis.design.real_rows import real_rows

    try:
        with real_rows(collection.study, state.trials.stage, readings) as found:
            for row, item_row, cells in found.rows:
                kept = None if found.kept is None else found.kept.get(row, ())
                yield TableRow(stage=state.name, row=row, item_row=item_row, cells=cells, kept=kept)
        yield RowsComplete(stage=state.name, rows=found.total, never_arose=found.never_arose)
    except InputError as error:
        if isinstance(error, OSError):  # storage, which may come back
            raise
        state.obstacle = str(error)


def take_ready_rows(
    collection: Collection, readings: Callable[[], Iterable[Reading]]
) -> Iterator[TableRow | RowsComplete]:
    for state in ready_for_rows(collection):
        yield from filter(state.take_row, rows_for(collection, state, readings()))
