"""The lock: a registration and its amendments, each entry holding the hash of the one before."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import msgspec

from panelrun.errors import InputError
from panelrun.providers.wire import Price
from panelrun.study.defaults import Defaults
from panelrun.study.routes import Prices

LOCK_FORMAT = 2

Timing = Literal["before data", "during collection", "after results"]
TIMINGS: tuple[Timing, ...] = ("before data", "during collection", "after results")


class _Part(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Defaults are not hashed, so a field added later changes no earlier hash."""


class Change(_Part):
    path: str
    old: Any = None
    new: Any = None
    where: list[str] = msgspec.field(default_factory=list)  # the rows and columns of a changed table


class TableChecksums(_Part):
    """Enough to say where a table has changed, without publishing it."""

    rows: int
    columns: dict[str, str]
    rows_per_block: int
    blocks: str


class KnownRun(_Part):
    id: str
    created_at: str
    registered: bool  # under this very registration
    timing: Timing
    missing: bool = False  # it could not be read, so its results are taken as seen


class Parent(_Part):
    """The earlier registration that a study extends, as it stood when it was bound."""

    name: str
    lock_hash: str
    design: dict[str, Any]


class Account(_Part):
    """An amendment in its author's words."""

    trigger: str
    change: str
    rationale: str
    verification: str


class LockEntry(_Part, kw_only=True):
    format: int = 1  # one chain may hold entries of several
    hash: str = ""
    previous: str | None = None
    at: str
    panelrun_version: str
    account: Account | None = None  # None in the registration itself
    timing: Timing = "before data"
    changes: list[Change] = msgspec.field(default_factory=list)
    known_runs: list[KnownRun] = msgspec.field(default_factory=list)
    summary: list[str]
    design: dict[str, Any]
    defaults: Defaults = msgspec.field(default_factory=dict)  # none in format 1
    prices: dict[str, tuple[Price, str]] = msgspec.field(default_factory=dict)  # those that were looked up
    parent: Parent | None = None
    tables: dict[str, TableChecksums] = msgspec.field(default_factory=dict)


class StudyLock(_Part):
    format: int
    entries: list[LockEntry]

    @property
    def head(self) -> LockEntry:
        return self.entries[-1]

    @property
    def prices(self) -> Prices:
        return self.head.prices

    def extended(self, entry: LockEntry) -> "StudyLock":
        entry = msgspec.json.decode(msgspec.json.encode(entry), type=LockEntry)  # as it will be read back
        entry.previous = self.head.hash if self.entries else None
        entry.hash = entry_hash(entry)
        return StudyLock(format=LOCK_FORMAT, entries=[*self.entries, entry])

    def continues(self, lock_hash: str) -> bool:
        return any(entry.hash == lock_hash for entry in self.entries)


def entry_hash(entry: LockEntry) -> str:
    content = msgspec.to_builtins(msgspec.structs.replace(entry, hash=""))
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def entry_name(position: int) -> str:
    return f"amendment {position}" if position else "the registration"


def beside(study: Path, ending: str) -> Path:
    # Only `.yaml` is dropped, so that study.yaml and study.yml do not share a lock.
    return study.parent / (study.name.removesuffix(".yaml") + ending)


def lock_path(study: Path) -> Path:
    return beside(study, ".lock.json")


def read_lock(study: Path) -> StudyLock | None:
    path = lock_path(study)
    try:
        return decode_lock(path.read_bytes(), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def encode_lock(lock: StudyLock) -> bytes:
    return msgspec.json.format(msgspec.json.encode(lock), indent=1) + b"\n"


def decode_lock(content: bytes, name: str) -> StudyLock:
    """A lock whose chain holds."""
    advice = "a lock is never edited by hand, so restore it"
    try:
        if (written := msgspec.json.decode(content, type=dict[str, Any]).get("format")) not in (1, LOCK_FORMAT):
            raise InputError(
                f"{name}: this panelrun reads lock formats 1 to {LOCK_FORMAT}, not {written!r}; upgrade panelrun"
            )
        lock = msgspec.json.decode(content, type=StudyLock)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name}: {error}; {advice}") from None
    if not lock.entries:
        raise InputError(f"{name}: it holds no registration; {advice}")
    previous = None
    for position, entry in enumerate(lock.entries):
        if entry.hash != entry_hash(entry):
            raise InputError(f"{name}: {entry_name(position)} does not match its hash; {advice}")
        if entry.previous != previous:
            raise InputError(f"{name}: the chain is broken before {entry_name(position)}; {advice}")
        if not 1 <= entry.format <= lock.format:
            raise InputError(f"{name}: {entry_name(position)} is not in a format that the lock declares; {advice}")
        previous = entry.hash
    return lock
