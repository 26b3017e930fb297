"""The runs made from a study file, listed beside it. The list holds local paths, so it is no part of the lock."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from panelrun.errors import InputError, PanelrunError
from panelrun.runs.history import history_of, timing_in
from panelrun.storage.run import StoredRun
from panelrun.study.lock import KnownRun, StudyLock, beside


class _Listed(msgspec.Struct, frozen=True):
    id: str
    created_at: str
    lock_hash: str | None  # of the lock that it began under
    location: str  # relative to the study, so that the two can be moved together


class FoundRun(NamedTuple):
    known: KnownRun
    run: StoredRun | None


def remember_run(study: Path, run: StoredRun) -> None:
    """A simulated run holds no data, so it is not listed."""
    if not run.manifest.simulated and (listed := _listed(study, run)) not in _read(study):
        # A study in a read-only folder cannot be amended there either, and each run labels amendments for itself.
        with suppress(OSError), _list_path(study).open("ab") as file:
            file.write(msgspec.json.encode(listed) + b"\n")


def find_runs(study: Path, lock: StudyLock | None, others: Iterable[str | Path]) -> list[FoundRun]:
    """As they stand now. `others` were moved, or made on another machine."""
    for location in others:
        if (run := StoredRun.open(location)).manifest.simulated:
            raise InputError(f"{location} is simulated, so it holds no data; leave it out")
        remember_run(study, run)
    found: dict[str, FoundRun] = {}
    for listed in _read(study):
        if listed.id not in found or found[listed.id].run is None:
            is_registered = bool(lock and listed.lock_hash and lock.continues(listed.lock_hash))
            found[listed.id] = _look_for(study, listed, is_registered)
    return list(found.values())


def _look_for(study: Path, listed: _Listed, is_registered: bool) -> FoundRun:
    with suppress(PanelrunError, OSError):
        run = StoredRun.open(listed.location if "://" in listed.location else _folder(study) / listed.location)
        if run.manifest.id == listed.id:
            return FoundRun(KnownRun(listed.id, listed.created_at, is_registered, timing_in(run)), run)
    return FoundRun(KnownRun(listed.id, listed.created_at, is_registered, "after results", missing=True), None)


def _listed(study: Path, run: StoredRun) -> _Listed:
    location, history = run.store.location, history_of(run)
    if "://" not in location:
        location = os.path.relpath(Path(location).resolve(), _folder(study))
    lock_hash = history.adoptions[0].lock_hash if history else None
    return _Listed(run.manifest.id, run.manifest.created_at, lock_hash, location)


def _read(study: Path) -> list[_Listed]:
    try:
        return msgspec.json.Decoder(_Listed).decode_lines(_list_path(study).read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{_list_path(study)}: {error}; mend or remove this list of the study's runs") from None


def _folder(study: Path) -> Path:
    return study.parent.resolve()


def _list_path(study: Path) -> Path:
    return study.parent / f".{beside(study, '.runs.jsonl').name}"
