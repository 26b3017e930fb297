"""The two reasons for which a planned call is never sent: a missed floor, and a sequential design's stop."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from panelrun.readings import Reading
from panelrun.scheduler.floors.watch import FloorWatch
from panelrun.trials.collection import Collection

if TYPE_CHECKING:
    from panelrun.scheduler.looks import LookWatch


class Stopping:
    """A collection's watches. Made before it has any reading."""

    def __init__(self, collection: Collection, *, on_floors: bool = True, pause: bool = False) -> None:
        self._collection = collection
        self.floors = FloorWatch(collection, stop=on_floors, pause=pause)
        self.looks: LookWatch | None = None
        if collection.study.spec.sequential:
            from panelrun.scheduler import looks

            self.looks = looks.LookWatch(collection)

    @property
    def reasons(self) -> list[str]:
        """Why a run that has drained has calls that were not sent."""
        return [*self.floors.stopped, *(self.looks.stopped if self.looks else ())]

    def review(self, readings: Callable[[], Iterable[Reading]]) -> bool:
        """One step of a scheduler. True if more calls may be held than before."""
        is_more_held = self.floors.review()
        return bool(self.looks and self.looks.work(readings, is_more_held=is_more_held)) or is_more_held

    def has_calls_to_send(self, readings: Callable[[], Iterable[Reading]]) -> bool:
        """After all that the readings of its finished trials allow."""
        collection = self._collection
        self.floors.review()
        if self.looks:
            self.looks.catch_up(readings)
        is_stuck = any(state.obstacle for state in collection.stages.values())
        return is_stuck or any(map(collection.has_calls_for, collection.study.spec.models))
