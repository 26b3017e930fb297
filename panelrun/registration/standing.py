"""How a study stands to its lock, for `plan`."""

from pathlib import Path

import msgspec

from panelrun.registration.entries import parent_of
from panelrun.study.changes import change_lines, changes_since, deviations
from panelrun.study.defaults import Defaults
from panelrun.study.design import resolved_design
from panelrun.study.lock import StudyLock
from panelrun.study.model import Study


class Standing(msgspec.Struct, kw_only=True):
    lock_hash: str | None  # None if the study is not registered
    lock_format: int | None  # of its latest entry
    changes: list[str]  # since the lock; `run` refuses a study that has any
    extends: str | None
    deviations: list[str]


def standing(study: Study, path: Path, lock: StudyLock | None, defaults: Defaults) -> Standing:
    parent = parent_of(study, path, lock)
    return Standing(
        lock_hash=lock.head.hash if lock else None,
        lock_format=lock.head.format if lock else None,
        changes=change_lines(changes_since(lock.head, study, defaults)) if lock else [],
        extends=parent.name if parent else None,
        deviations=change_lines(deviations(parent, resolved_design(study))),
    )
