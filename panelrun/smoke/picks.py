"""Which trials a smoke sends. They are stored by name, so that they can be found again in a study that has grown."""

from collections.abc import Iterator

import msgspec
import numpy as np

from panelrun.trials.collection import Collection, StageState
from panelrun.trials.trials import StageTrials

CANDIDATES = 32  # the picks are spread over the prompt lengths of this many random trials


class Step(msgspec.Struct, frozen=True):
    factors: dict[str, str]
    model: str
    sample: int


class Pick(msgspec.Struct, frozen=True):
    stage: str
    item: str | int  # an item's id, or the row of an imported reply
    steps: list[Step]  # one for each stage that sends, from the first down to this one


class Gap(msgspec.Struct, frozen=True):
    """A model's settings that could not be tried, since no parent's smoke reply leads to them."""

    stage: str
    model: str
    factors: dict[str, str]


def choose(collection: Collection, stage: str, each: int) -> Iterator[Pick | Gap]:
    """Up to `each` trials for every model and distinct settings, of those that have arisen."""
    state = collection.stages[stage]
    trials = state.trials
    for model in trials.possible_models:
        stack = np.frombuffer(state.stacks[model], np.int64).copy()
        if trials.parent:
            np.random.default_rng(trials.models.index(model)).shuffle(stack)  # they are in their parents' order
        conditions = trials.condition_of(stack)
        for alike in trials.conditions_by_settings(model):
            if numbers := stack[np.isin(conditions, alike)][:CANDIDATES].tolist():
                yield from (_pick(trials, number) for number in _spread(collection, state, numbers, each))
            else:
                yield Gap(stage, model, trials.stage.conditions[alike[0]])


def locate(trials: StageTrials, item: str | int, steps: list[Step]) -> int | None:
    """The trial's number in the study as it is now; None if it no longer has one."""
    if trials.is_imported:
        return item if isinstance(item, int) and not steps else None
    if not steps:
        return None
    *earlier, own = steps
    try:
        row = locate(trials.parent, item, earlier) if trials.parent else trials.items.columns["id"].index(item)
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


def _pick(trials: StageTrials, number: int) -> Pick:
    steps: list[Step] = []
    at: StageTrials | None = trials
    item: str | int = trials.item_id(number)
    while at:
        if at.is_imported:
            item = number
        else:
            condition, model, sample = at.cell_of(number)
            steps.insert(0, Step(at.stage.conditions[condition], model, sample))
        number, at = at.row_of(number), at.parent
    return Pick(trials.name, item, steps)
