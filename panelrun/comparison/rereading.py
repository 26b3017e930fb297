"""A run's raw replies, read afresh under the first study and kept on disk, so that any set of models can be taken.

What was asked and how it is read come from the first study. Who was asked, how often and with what settings come from
the run's own. A call's id hashes its request, so a stored reply is found only if it answers the first study's prompt.
"""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeVar

import msgspec
from pydantic import BaseModel

from panelrun.comparison.results import Counts
from panelrun.readings import Reading
from panelrun.runs.replay import StoredReplies
from panelrun.runs.run import Run
from panelrun.study.base import NamedFile
from panelrun.study.file_schema import FileSource
from panelrun.study.model import Stage, Study
from panelrun.study.model_schema import ModelSpec
from panelrun.study.stage_schema import HOW_REPLIES_ARE_READ, ModelChoice, Override, SamplesBy, StageSpec
from panelrun.study.table import column_name
from panelrun.trials.collection import Collection
from panelrun.trials.trials import StageTrials, Trial

SERVING = {"served_model": "served model", "served_by": "host", "fingerprint": "fingerprint"}
Lineage = tuple[tuple[str, str], ...]  # the stage and model of a trial's ancestors, and then its own
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Reading).decode
_OWN_FILES = "(compared run)/"  # the two studies may use one name for different files
T = TypeVar("T")


class Rereading:
    """One side of a comparison. Nothing is written to the run."""

    def __init__(
        self, first: Study, run: Run, file: IO[bytes], mark: Callable[[Trial, Reading], bool] | None = None
    ) -> None:
        """`mark` picks out the readings that may later be taken alone."""
        self._mark = mark
        self.own = own = run.study
        self.counts: defaultdict[str, defaultdict[str, Counts]] = defaultdict(lambda: defaultdict(Counts))
        self.servings: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # by model and one of SERVING
        self.obstacles: dict[str, str] = {}  # by stage: why it cannot be compared
        self._file = file
        self._places: defaultdict[tuple[Lineage, bool], array[int]] = defaultdict(lambda: array("q"))
        with run.replies() as stored:
            rosters = self._rosters(first, stored)
            self.study = _study_to_read_by(first, own, rosters)
            trials: dict[str, StageTrials] = {}
            for name in rosters:
                stage = self.study.stages[name]
                trials[name] = StageTrials(self.study, stage, trials[stage.parent] if stage.parent else None)
            collection = run.new_collection(self.study, trials)
            collection.observers.append(self._keep)
            for _ in stored.replay(collection, lambda: self.readings(lambda _: True)):
                pass
        for reading in collection.unsent():
            self._keep(collection.stages[reading.stage].trial(reading.trial), reading)
        self.obstacles |= {name: state.obstacle for name, state in collection.stages.items() if state.obstacle}
        if any(state.unfinished for state in collection.stages.values()):
            self._find_unasked(run, collection)

    def readings(self, wanted: Callable[[Lineage], bool], *, only_marked: bool = False) -> Iterator[Reading]:
        for (lineage, is_marked), places in self._places.items():
            is_taken = wanted(lineage) and (is_marked or not only_marked)
            for start, length in zip(places[::2], places[1::2], strict=True) if is_taken else ():
                self._file.seek(start)
                yield _decode(self._file.read(length))

    def _rosters(self, first: Study, stored: StoredReplies) -> dict[str, tuple[str, ...]]:
        rosters = {}
        for name, stage in first.stages.items():
            if why := _obstacle(stage, self.own.stages.get(name)):
                self.obstacles[name] = why
            elif all(each in rosters for each in stage.inputs):
                own, admitted = self.own.stages[name], stored.rosters.get(name)
                if models := admitted.models if admitted else () if own.admitted_by else own.models[: own.first]:
                    rosters[name] = models
        return rosters

    def _keep(self, trial: Trial, reading: Reading) -> None:
        lineage, stage = [(reading.stage, reading.model)], self.study.stages[reading.stage]
        for model in reversed(trial.origin.models):
            stage = stage.source or stage
            lineage.insert(0, (stage.name, model))
        places = self._places[tuple(lineage), bool(self._mark and self._mark(trial, reading))]
        places.extend((self._file.seek(0, os.SEEK_END), self._file.write(_encode(reading))))
        counts = self.counts[reading.stage][reading.model]
        counts.planned += 1
        counts.answered += bool(reading.tool_calls or (reading.text and not reading.text.isspace()))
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
                trial = state.trial(unasked[0])
                item, model = state.trials.item_id(trial.origin.item_row), trial.model
                self.obstacles[name] = (
                    f"{run.location} never sent {len(unasked):,} of the requests that the first study makes "
                    f"here, such as item {item!r} to {model}"
                )
                if self.own.spec.sequential and not is_whole:
                    self.obstacles[name] += (
                        ", as happens when a sequential design stops; to compare two prompts under one, make them "
                        "two levels of a factor"
                    )


def _obstacle(first: Stage, own: Stage | None) -> str | None:
    """Why the run's stage cannot stand for the first study's, as far as the two designs show."""
    if own is None:
        return "the second run has no such stage"
    if own.inputs != first.inputs or bool(own.table) != bool(first.table):
        return "it is not fed by the same stage in both runs"
    if first.replies or own.replies:
        if first.step or own.step:
            return "a dialogue cannot be matched with imported replies"
        if unshared := sorted(set(first.bank.columns["id"]) ^ set(own.bank.columns["id"])):
            return f"only one of the runs has the item {unshared[0]!r}"
    elif isinstance(samples := own.spec.samples, SamplesBy):
        strata = first.bank.columns.get(column_name(samples.by))
        if strata is None or not set(strata) <= samples.counts.keys():
            return f"the second run samples by {samples.by!r}, which does not fit the first run's items"
    return None


def _study_to_read_by(first: Study, own: Study, rosters: Mapping[str, tuple[str, ...]]) -> Study:
    """`rosters` has the stages to be read, and the models that the run put to each."""
    stages = {
        name: _stage(own, stage, own.stages[name]) if name in rosters else stage.spec
        for name, stage in first.stages.items()
    }
    for name, written in stages.items():
        names = rosters.get(name) or first.stages[name].models
        stages[name] = written.model_copy(update={"models": ModelChoice(names=list(names))})
    models = first.spec.models | {name: _model(first, name, model) for name, model in own.spec.models.items()}
    spec = first.spec.model_copy(update={"stages": stages, "models": models, "settings": own.spec.settings})
    files = first.files | {_OWN_FILES + name: content for name, content in own.files.items()}
    # Templates name attachments, so those keep their names. They are needed where the run's own prompt is used.
    attached = {name: own.files[name] for stage in own.stages.values() for name in own.attachments.hashes(stage)}
    return first.variant(spec, attached | files)


def _stage(study: Study, first: Stage, own: Stage) -> StageSpec:
    if first.replies or own.replies:  # imported replies come with no prompt to hold them to
        how_to_read = {key: getattr(first.spec, key) for key in HOW_REPLIES_ARE_READ}
        written = _with_own_files(own.spec).model_copy(update=how_to_read)
        return written.model_copy(update={"overrides": [_by_model(study, each) for each in written.overrides]})
    overrides = [each.model_copy(update={"settings": None}) for each in first.spec.overrides]
    overrides += [
        _by_model(study, each).model_copy(update={"prompt": None, "tools": None}) for each in own.spec.overrides
    ]
    return first.spec.model_copy(
        update={"samples": own.spec.samples, "settings": own.spec.settings, "overrides": overrides}
        | ({"max_rows": own.spec.max_rows} if own.spec.max_rows else {})
    )


def _model(first: Study, name: str, model: ModelSpec) -> ModelSpec:
    """Tags are columns of the first study's tables, so they are the first study's too."""
    if name in first.spec.models:
        return model.model_copy(update={"tags": first.spec.models[name].tags})
    known = {tag for each in first.spec.models.values() for tag in each.tags}
    return model.model_copy(update={"tags": {tag: value for tag, value in model.tags.items() if tag in known}})


def _by_model(study: Study, override: Override) -> Override:
    """The same override with no tag in its `when`, since the study's own tags are not kept."""
    about_models = {"model", *(tag for model in study.spec.models.values() for tag in model.tags)}
    asked = {key: values for key, values in override.when.items() if key in about_models}
    names = [
        name
        for name, model in study.spec.models.items()
        if all({**model.tags, "model": name}.get(key) in values for key, values in asked.items())
    ]
    levels = {key: values for key, values in override.when.items() if key not in asked}
    return override.model_copy(update={"when": {**levels, "model": names}})


def _with_own_files(part: T) -> T:
    changed: Any = part
    if isinstance(part, NamedFile):
        changed = part.model_copy(update={"file": _OWN_FILES + part.file})
    elif isinstance(part, FileSource):
        changed = part.model_copy(update={"file": [_OWN_FILES + name for name in part.file]})
    elif isinstance(part, BaseModel):
        changed = part.model_copy(update={name: _with_own_files(getattr(part, name)) for name in part.model_fields_set})
    elif isinstance(part, list):
        changed = [_with_own_files(entry) for entry in part]
    return changed  # type: ignore[no-any-return]
