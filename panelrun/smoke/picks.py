"""Which trials a smoke sends. They are stored by name, so that they can be found again in a study that has grown."""

from collections.abc import Iterator
from heapq import nsmallest
from zlib import crc32

import msgspec
import numpy as np
from numpy.typing import NDArray

from panelrun.readings import ROW_ID
from panelrun.study.model import Study
from panelrun.trials.collection import Collection
from panelrun.trials.stage_state import StageState
from panelrun.trials.trials import StageTrials

CANDIDATES = 32  # the picks are spread over the prompt lengths of this many random trials
MOST_FOR_A_TABLE = 20  # of one model's trials for one item


class Step(msgspec.Struct, frozen=True):
    factors: dict[str, str]
    model: str
    sample: int


class Pick(msgspec.Struct, frozen=True, omit_defaults=True):
    stage: str
    item: str | int  # an item's id, or the row of an imported reply
    steps: list[Step]  # one for each stage that sends, from the first down to this one
    row_id: str | None = None  # if a table gives the first of those its rows


class Gap(msgspec.Struct, frozen=True):
    """A model's settings that could not be tried, since no parent's smoke reply leads to them."""

    stage: str
    model: str
    factors: dict[str, str]


def choose(collection: Collection, stage: str, each: int) -> Iterator[Pick | Gap]:
    """Up to `each` trials for every model and distinct settings, of those that have arisen.

    A row of a table may need all the replies to an item, so a stage that one draws on also gives `each` whole items.
    """
    state = collection.stages[stage]
    trials = state.trials
    for model in trials.possible_models:
        stack = np.frombuffer(state.stacks[model], np.int64).copy()
        if trials.parent:
            np.random.default_rng(trials.models.index(model)).shuffle(stack)  # they are in their parents' order
        conditions = trials.condition_of(stack)
        for alike in trials.conditions_by_settings(model):
            if numbers := stack[np.isin(conditions, alike)][:CANDIDATES].tolist():
                yield from (_pick(state, number) for number in _spread(collection, state, numbers, each))
            else:
                yield Gap(stage, model, trials.stage.conditions[alike[0]])
        if items := items_for_tables(collection.study, stage, each):
            yield from _whole_items(state, stack, items)


def items_for_tables(study: Study, stage: str, count: int) -> list[str]:
    """The same for all the stages that one table draws on. None for any other stage."""
    tables = (each for each in study.stages.values() if each.table and study.stages[stage] in study.upstream(each)[:-1])
    chosen = (item for each in tables for item in nsmallest(count, each.bank.columns["id"], key=_rank))
    return list(dict.fromkeys(chosen))


def _rank(item: str) -> int:
    return crc32(item.encode())


def _whole_items(state: StageState, stack: NDArray[np.int64], items: list[str]) -> Iterator[Pick]:
    trials, ids = state.trials, state.trials.items.columns["id"]
    if not trials.has_origins:  # then there may be millions
        stack = stack[np.isin(stack // trials.width, [row for row, item in enumerate(ids) if item in items])]
    planned = sorted(map(state.trial, stack.tolist()), key=lambda trial: (trial.sample, trial.number))
    for item in items:
        own = [trial.number for trial in planned if ids[trial.origin.item_row] == item]
        yield from (_pick(state, number) for number in own[:MOST_FOR_A_TABLE])


def locate(trials: StageTrials, item: str | int, steps: list[Step]) -> int | None:
    """The trial's number in the study as it is now; None if it no longer has one.

    If a table gives the rows, `item` is the number of the row.
    """
    if trials.is_imported:
        return item if isinstance(item, int) and not steps else None
    if not steps:
        return None
    *earlier, own = steps
    try:
        if trials.parent:
            row = locate(trials.parent, item, earlier)
        else:
            row = item if trials.rows and isinstance(item, int) else trials.items.columns["id"].index(item)
        condition = trials.stage.conditions.index(own.factors)
    except ValueError:
        return None
    if row is None or own.model not in trials.possible_models or own.sample > trials.stage.max_samples:
        return None
    return trials.number(row, condition, own.model, own.sample)


def _spread(collection: Collection, state: StageState, numbers: list[int], count: int) -> list[int]:
    """From the middles of equal slices by length, so that their mean stands for the stage's.

    If a parent's reply leaves some trials with no prompt, at least one of those is shown too.
    """
    calls = {number: collection.call_for(state.name, number) for number in numbers}
    by_length = sorted(filter(None, calls.values()), key=lambda call: (call.size, state.trial(call.trial).crossing))
    places = {(2 * slice_ + 1) * len(by_length) // (2 * count) for slice_ in range(count) if by_length}
    without_prompt = [number for number, call in calls.items() if call is None]
    return [*(by_length[place].trial for place in sorted(places)), *without_prompt[: max(count - len(places), 1)]]


def _pick(state: StageState, number: int) -> Pick:
    trials, origin = state.trials, state.trial(number).origin
    steps: list[Step] = []
    at: StageTrials | None = trials
    item: str | int = trials.item_id(origin.item_row)
    while at:
        if at.is_imported:
            item = number
        else:
            condition, model, sample = at.cell_of(number)
            steps.insert(0, Step(at.stage.conditions[condition], model, sample))
        number, at = at.row_of(number), at.parent
    return Pick(trials.name, item, steps, origin.cells[ROW_ID] if origin.cells else None)
