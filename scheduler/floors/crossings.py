"""How many trials each crossing of each stage has had, and can still have."""

from array import array

import numpy as np
from numpy.typing import NDArray

from panelrun.trials.collection import Collection
from panelrun.trials.trials import StageTrials

Counts = NDArray[np.int64]  # by flat crossing


class CrossingCounts:
    def __init__(self, collection: Collection) -> None:
        self._stages = collection.stages
        sizes = {name: state.trials.samples_by_crossing.size for name, state in self._stages.items()}
        self.finished = {name: array("i", bytes(4 * size)) for name, size in sizes.items()}
        self.usable = {name: array("i", bytes(4 * size)) for name, size in sizes.items()}

    def at_most(self, stage: str) -> Counts:
        """The stage's trials, if every ancestor that is still open turns out usable and every candidate is admitted."""
        parent = self._stages[stage].trials.parent
        if parent is None:
            return self._arising(stage, None)
        lost = np.asarray(self.finished[parent.name]) - np.asarray(self.usable[parent.name])
        return self._arising(stage, self.at_most(parent.name) - lost)

    def open(self, stage: str) -> Counts:
        """The trials that have arisen and are not finished."""
        state = self._stages[stage]
        parents = np.asarray(self.usable[state.trials.parent.name]) if state.trials.parent else None
        arisen = self._arising(stage, parents) * (state.roster is not None)
        return arisen - np.asarray(self.finished[stage], np.int64)

    def _arising(self, stage: str, parents: Counts | None) -> Counts:
        state = self._stages[stage]
        counts = state.trials.samples_by_crossing
        if state.trials.parent and parents is not None:
            most_parents = np.maximum(state.trials.parent.samples_by_crossing.reshape(-1, 1, 1), 1)
            counts = counts // most_parents * parents.reshape(-1, 1, 1)
        if state.roster is not None and not state.trials.is_imported:
            counts = counts * np.isin(state.trials.models, state.roster)
        return counts.reshape(-1)


def model_lines(trials: StageTrials) -> Counts:
    """A number for each crossing that is the same where its model and all its ancestors' models are."""
    origins, conditions, models = trials.samples_by_crossing.shape
    above = model_lines(trials.parent) if trials.parent else np.zeros(origins, np.int64)
    own = np.tile(np.arange(models, dtype=np.int64), origins * conditions)
    lines: Counts = np.repeat(above * models, conditions * models) + own
    return lines
