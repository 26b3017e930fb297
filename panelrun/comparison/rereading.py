"""A run's raw replies, read afresh under the first study and kept on disk, so that any set of models can be taken."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO

import msgspec

from panelrun.comparison.blend import blend, obstacle
from panelrun.comparison.results import Counts
from panelrun.readings import Reading
from panelrun.runs.replay import StoredReplies
from panelrun.runs.run import Run
from panelrun.study.model import Study
from panelrun.trials.collection import Collection
from panelrun.trials.trials import StageTrials, Trial

SERVING = {"served_model": "served model", "served_by": "host", "fingerprint": "fingerprint"}
Line = tuple[tuple[str, str], ...]  # the stage and model of a trial's ancestors, and then its own
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Reading).decode


class Rereading:
    """One side of a comparison. Nothing is written to the run."""

    def __init__(self, first: Study, run: Run, file: IO[bytes]) -> None:
        self.own = own = run.study
        self.counts: defaultdict[str, defaultdict[str, Counts]] = defaultdict(lambda: defaultdict(Counts))
        self.servings: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # by model and one of SERVING
        self.obstacles: dict[str, str] = {}  # by stage: why it cannot be compared
        self._file = file
        self._places: defaultdict[Line, array[int]] = defaultdict(lambda: array("q"))
        with run.replies() as stored:
            rosters = self._rosters(first, stored)
            self.study = blend(first, own, rosters)
            trials: dict[str, StageTrials] = {}
            for name in rosters:
                stage = self.study.stages[name]
                trials[name] = StageTrials(self.study, stage, trials[stage.parent] if stage.parent else None)
            collection = run.new_collection(self.study, trials)
            collection.observers.append(self._keep)
            for _ in stored.replay(collection, tuple):
                pass
        for reading in collection.unsent():
            self._keep(collection.stages[reading.stage].trial(reading.trial), reading)
        if any(state.unfinished for state in collection.stages.values()):
            self._find_unasked(run, collection)

    def readings(self, wanted: Callable[[Line], bool]) -> Iterator[Reading]:
        for line, places in self._places.items():
            for start, length in zip(places[::2], places[1::2], strict=True) if wanted(line) else ():
                self._file.seek(start)
                yield _decode(self._file.read(length))

    def _rosters(self, first: Study, stored: StoredReplies) -> dict[str, tuple[str, ...]]:
        rosters = {}
        for name, stage in first.stages.items():
            if why := obstacle(stage, self.own.stages.get(name)):
                self.obstacles[name] = why
            elif stage.parent is None or stage.parent in rosters:
                own, admitted = self.own.stages[name], stored.rosters.get(name)
                if models := admitted.models if admitted else () if own.admitted_by else own.models[: own.first]:
                    rosters[name] = models
        return rosters

    def _keep(self, trial: Trial, reading: Reading) -> None:
        line, stage = [(reading.stage, reading.model)], self.study.stages[reading.stage]
        for model in reversed(trial.origin.models):
            stage = stage.source or stage
            line.insert(0, (stage.name, model))
        self._places[tuple(line)].extend((self._file.tell(), self._file.write(_encode(reading))))
        counts = self.counts[reading.stage][reading.model]
        counts.planned += 1
        counts.answered += bool(reading.text and not reading.text.isspace())
        counts.usable += reading.status == "ok"
        for field in SERVING:
            if value := getattr(reading, field):
                self.servings[reading.model, field].add(value)

    def _find_unasked(self, run: Run, collection: Collection) -> None:
        """A finished run may hold back calls that could no longer count. Any other gap means that the run
        asked something else, or was looked at and amended before this design was complete."""
        is_whole = run.design is run.stored.design
        own = run.records().collection if is_whole else None
        for name, state in collection.stages.items():
            held = {c.id for number in own.open_trials(name) if (c := own.call_for(name, number))} if own else set()
            calls = (collection.call_for(name, number) for number in collection.open_trials(name))
            if unasked := sorted(call.trial for call in calls if call and call.id not in held):
                item, model = state.trials.item_id(unasked[0]), state.trial(unasked[0]).model
                self.obstacles[name] = (
                    f"{run.location} never sent {len(unasked):,} of the requests that the first study makes "
                    f"here, such as item {item!r} to {model}"
                )
