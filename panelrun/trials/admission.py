"""Opening a stage once the stages that its admitting gates read are complete."""

from collections.abc import Callable, Iterable, Iterator

from panelrun.readings import Reading
from panelrun.storage.journal import Admitted
from panelrun.trials.collection import Collection


class Admissions:
    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._needs: dict[str, set[str]] = {}
        for name, stage in collection.study.stages.items():
            if stage.admitted_by:
                from panelrun.analysis.gates.admission import stages_needed

                self._needs[name] = stages_needed(collection.study, stage)

    def decide(self, readings: Callable[[], Iterable[Reading]]) -> Iterator[Admitted]:
        """A roster is decided once and never again, whatever is retried later."""
        collection = self._collection
        for name, needed in self._needs.items():
            if collection.stages[name].roster is None and all(map(collection.is_complete, needed)):
                from panelrun.analysis.pipeline import admit

                roster = admit(collection.study, collection.study.stages[name], readings())
                yield collection.admit(name, roster.models, roster.left_out)
