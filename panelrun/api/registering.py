"""`register` and `amend`: lock a study's design, and log each change to it."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from panelrun.errors import InputError
from panelrun.planning.plan import check_study
from panelrun.registration.binding import refuse_stranding_batches
from panelrun.registration.document import HEADING, render_document
from panelrun.registration.entries import load_with_lock, new_entry
from panelrun.registration.known_runs import find_runs
from panelrun.storage.folder import Folder
from panelrun.study.changes import amended, change_lines, changes_since, deviations, located
from panelrun.study.load import load_study
from panelrun.study.lock import (
    LOCK_FORMAT,
    TIMINGS,
    Account,
    KnownRun,
    StudyLock,
    Timing,
    beside,
    encode_lock,
    lock_path,
    read_lock,
)

MOST_ACCOUNT_CHARACTERS = 20_000


class Locked(msgspec.Struct, kw_only=True):
    """A registration or an amendment, as it was written."""

    name: str
    amendment: int  # 0 for the registration
    lock_hash: str
    lock_file: str
    document: str
    timing: Timing
    changes: list[str]
    extends: str | None
    deviations: list[str]
    known_runs: list[KnownRun]


def register(study: str | Path, *, runs: Iterable[str | Path] = ()) -> Locked:
    """Check a study as `plan` does, then write its lock and its pre-registration beside it. `runs` are earlier runs
    of it that were moved, or made on another machine."""
    path = Path(study)
    loaded = load_study(path, simulated=True)
    if read_lock(path):
        raise InputError(f"{path} is already registered, in {lock_path(path)}; log a change with `panelrun amend`")
    checked = check_study(loaded)
    known_runs = [found.known for found in find_runs(path, None, runs)]
    entry = new_entry(loaded, path, checked.plan.routes, checked.defaults, known_runs, None)
    return _write(path, StudyLock(LOCK_FORMAT, []).extended(entry))


def amend(
    study: str | Path, *, trigger: str, change: str, rationale: str, verification: str, runs: Iterable[str | Path] = ()
) -> Locked:
    """Add the study as it now stands to its lock, with the differences and how far its runs had come."""
    path, account = Path(study), _checked(Account(trigger, change, rationale, verification))
    loaded, lock = load_with_lock(path, amending=True)
    if lock is None:
        raise InputError(f"{path} is not registered (there is no {lock_path(path)}); use `panelrun register`")
    checked = check_study(loaded)
    if lock.head.format == LOCK_FORMAT and not changes_since(lock.head, loaded, checked.defaults):
        raise InputError(f"{path} matches its lock, so there is nothing to amend; edit the study first")
    routes, found = checked.plan.routes, find_runs(path, lock, runs)
    for known, run in found:
        if known.registered and run:
            refuse_stranding_batches(run, routes)
    entry = new_entry(loaded, path, routes, checked.defaults, [known for known, _ in found], lock)
    entry.account, entry.changes = account, located(amended(lock.head, entry), lock.head, loaded)
    # A pilot from before the registration is listed, but is not the registered study's data.
    timings = [known.timing for known in entry.known_runs if known.registered]
    entry.timing = max([TIMINGS[0], *timings], key=TIMINGS.index)
    return _write(path, lock.extended(entry))


def _checked(account: Account) -> Account:
    for name, text in msgspec.structs.asdict(account).items():
        if not text.strip():
            raise InputError(f"--{name} is empty; an amendment needs its trigger, change, rationale and verification")
        if len(text) > MOST_ACCOUNT_CHARACTERS:
            raise InputError(f"--{name} is longer than the limit of {MOST_ACCOUNT_CHARACTERS:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"--{name} is not valid UTF-8") from None
    return account


def _write(study: Path, lock: StudyLock) -> Locked:
    document, folder, head = beside(study, ".preregistration.md"), Folder(study.parent), lock.head
    try:
        if document.exists() and not document.read_bytes().startswith(HEADING.encode()):
            raise InputError(f"{document} is not panelrun's, and would be overwritten; rename it")
        folder.write(document.name, render_document(lock).encode())
        folder.write(lock_path(study).name, encode_lock(lock))
    except OSError as error:
        raise InputError(f"cannot write beside {study}: {error.strerror}") from None
    return Locked(
        name=head.design["name"],
        amendment=len(lock.entries) - 1,
        lock_hash=head.hash,
        lock_file=str(lock_path(study)),
        document=str(document),
        timing=head.timing,
        changes=change_lines(head.changes),
        extends=head.parent.name if head.parent else None,
        deviations=change_lines(deviations(head.parent, head.design)),
        known_runs=head.known_runs,
    )
