"""A run's own record of its registration: when it took up each lock, and what it had seen by then."""

from typing import Any

import msgspec

from panelrun.errors import DamagedRunError, InputError
from panelrun.runs.git import Commit
from panelrun.storage.attempts import RAW
from panelrun.storage.run import MANIFEST_FILE, Design, StoredRun, timestamp
from panelrun.storage.store import read_if_present
from panelrun.study.lock import StudyLock, Timing, decode_lock, encode_lock

PARTIAL_LOOK = "partial_look"


class Adoption(msgspec.Struct, kw_only=True):
    lock_hash: str
    timing: Timing
    commit: str | None
    why_no_commit: str | None


class CapChange(msgspec.Struct, kw_only=True):
    """An automatic amendment. It binds this run alone, so it is kept here and not in the lock."""

    at: str
    design: int
    timing: Timing
    old_usd: float
    new_usd: float


class History(msgspec.Struct):
    adoptions: list[Adoption] = []  # one for each of the run's designs
    cap_changes: list[CapChange] = []


def history_of(run: StoredRun) -> History | None:
    """None for an exploratory run."""
    try:
        history: History | None = msgspec.convert(run.manifest.registration, History | None)
    except msgspec.ValidationError as error:
        raise DamagedRunError(f"{MANIFEST_FILE}: registration: {error}") from None
    if history and len(history.adoptions) != len(run.manifest.designs):
        raise DamagedRunError(f"{MANIFEST_FILE}: its registration does not cover each of its designs")
    return history


def timing_in(run: StoredRun) -> Timing:
    """What a change made now would be, for this run. A logged look at partial figures counts as results."""
    if run.manifest.first_results_at or run.seal() or any(event.kind == PARTIAL_LOOK for event in run.events()):
        return "after results"
    return "during collection" if run.store.children(RAW) else "before data"


def record_lock(run: StoredRun, history: History, lock: StudyLock, commit: Commit) -> None:
    """For the design just added. It takes effect with the run's next `save`."""
    run.store.write(stored_lock_name(run.design), encode_lock(lock))
    adoption = Adoption(
        lock_hash=lock.head.hash, timing=timing_in(run), commit=commit.id, why_no_commit=commit.why_none
    )
    run.manifest.registration = _plain(History([*history.adoptions, adoption], history.cap_changes))


def record_cap(run: StoredRun, old_usd: float, new_usd: float) -> None:
    if history := history_of(run):
        history.cap_changes.append(
            CapChange(at=timestamp(), design=run.design.number, timing=timing_in(run), old_usd=old_usd, new_usd=new_usd)
        )
        run.manifest.registration = _plain(history)


def primary_design(run: StoredRun) -> Design:
    """The design that was in force when results were first seen. Whatever came later is post hoc."""
    history, designs = history_of(run), run.manifest.designs
    later = history.adoptions[1:] if history else []
    primary = next((d for d, then in zip(designs, later, strict=False) if then.timing == "after results"), run.design)
    return run.design if (primary.hash, primary.defaults) == (run.design.hash, run.design.defaults) else primary


def stored_lock_name(design: Design) -> str:
    return f"designs/{design.number}/lock.json"


def stored_lock(run: StoredRun, design: Design) -> StudyLock:
    name = stored_lock_name(design)
    if (content := read_if_present(run.store, name)) is None:
        raise DamagedRunError(f"{name}: the run's copy of its lock is missing")
    try:
        return decode_lock(content, name)
    except InputError as error:
        raise DamagedRunError(str(error)) from None


def _plain(history: History) -> dict[str, Any]:
    return dict(msgspec.to_builtins(history))
