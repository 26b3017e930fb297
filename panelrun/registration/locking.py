"""Writing a registration or an amendment: the lock's new entry, and the pre-registration that people read."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import msgspec

from panelrun.analysis.outline import planned_stages
from panelrun.errors import InputError
from panelrun.money import format_usd
from panelrun.providers.wire import Route
from panelrun.registration.binding import parent_of, refuse_stranding_batches
from panelrun.registration.document import HEADING, render_document
from panelrun.registration.known_runs import StudyHistory
from panelrun.storage.folder import Folder
from panelrun.storage.run import timestamp
from panelrun.study.changes import amended, change_lines, changes_since, deviations, located, table_checksums
from panelrun.study.defaults import Defaults
from panelrun.study.design import resolved_design
from panelrun.study.lock import (
    LOCK_FORMAT,
    TIMINGS,
    Account,
    KnownRun,
    LockEntry,
    StudyLock,
    Timing,
    beside,
    encode_lock,
    lock_path,
)
from panelrun.study.model import Study

MOST_ACCOUNT_CHARACTERS = 20_000


class Locked(msgspec.Struct, kw_only=True):
    """A registration or an amendment, as it was written."""

    name: str
    amendment: int  # 0 for the registration
    lock_hash: str
    lock_file: str
    document: str
    history: str
    timing: Timing
    changes: list[str]
    extends: str | None
    deviations: list[str]
    known_runs: list[KnownRun]


def write_registration(
    study: Study, path: Path, routes: Mapping[str, Route], defaults: Defaults, runs: Iterable[str | Path]
) -> Locked:
    history = StudyHistory(path)
    history.search(study.spec.name, None, runs)
    entry = _new_entry(study, path, routes, defaults, history.known(None), None)
    return _write(path, StudyLock(LOCK_FORMAT, []).extended(entry))


def write_amendment(
    study: Study,
    path: Path,
    routes: Mapping[str, Route],
    defaults: Defaults,
    runs: Iterable[str | Path],
    lock: StudyLock,
    account: Account,
) -> Locked:
    if lock.head.format == LOCK_FORMAT and not changes_since(lock.head, study, defaults):
        raise InputError(f"{path} matches its lock, so there is nothing to amend; edit the study first")
    history = StudyHistory(path)
    history.search(study.spec.name, lock, runs)
    entry = _new_entry(study, path, routes, defaults, history.known(lock), lock)
    # A pilot from before the registration is listed, but is not the registered study's data.
    registered = [each for each in entry.known_runs if each.registered]
    for each in registered:
        if run := history.runs.get(each.id):
            refuse_stranding_batches(run, routes)
    entry.account, entry.changes = account, located(amended(lock.head, entry), lock.head, study)
    entry.timing = max([TIMINGS[0], *(each.timing for each in registered)], key=TIMINGS.index)
    return _write(path, lock.extended(entry))


def checked_account(account: Account) -> Account:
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


def _new_entry(
    study: Study,
    path: Path,
    routes: Mapping[str, Route],
    defaults: Defaults,
    runs: list[KnownRun],
    earlier: StudyLock | None,
) -> LockEntry:
    return LockEntry(
        format=LOCK_FORMAT,
        at=timestamp(),
        panelrun_version=version("panelrun"),
        known_runs=runs,
        summary=list(_summary(study)),
        design=resolved_design(study),
        defaults=defaults,
        prices={m: (route.price, route.price_source) for m, route in routes.items() if route.price_source != "study"},
        parent=parent_of(study, path, earlier),
        tables=table_checksums(study),
    )


def _summary(study: Study) -> Iterator[str]:
    from panelrun.analysis.design.sentences import planned_defaults
    from panelrun.analysis.design.study_design import StudyDesign
    from panelrun.analysis.estimators.descriptions import EXPLANATIONS, describe_procedures, describe_target

    yield from planned_stages(study)
    design = StudyDesign.of(study)
    said = set[str]()
    for name, estimate in study.spec.estimates.items():
        gates = f" It must pass {', '.join(design.gates[name])}." if design.gates[name] else ""
        resolved = design.estimates[name].spec if name in design.estimates else estimate
        new = [each for each in describe_procedures(resolved) if not (each in said and each.startswith(EXPLANATIONS))]
        said.update(new)
        yield f"Estimate {name}: {' '.join([describe_target(resolved), *new])}{gates}"
    yield from planned_defaults(study, design)
    for name, rules in study.spec.decisions.items():
        yield f"Decision {name} takes the first rule that holds: {', '.join(rule.verdict for rule in rules)}."
    if budget := study.spec.budget:
        yield f"Spend is capped at {format_usd(budget.max_usd)}."


def _write(study: Path, lock: StudyLock) -> Locked:
    document, folder, head = beside(study, ".preregistration.md"), Folder(study.parent), lock.head
    try:
        if document.exists() and not document.read_bytes().startswith(HEADING.encode()):
            raise InputError(f"{document} is not panelrun's, and would be overwritten; rename it")
        folder.write(document.name, render_document(lock).encode())
        folder.write(lock_path(study).name, encode_lock(lock))
    except OSError as error:
        raise InputError(f"cannot write beside {study}: {error.strerror}") from None
    (history := StudyHistory(study)).add_lock(lock)
    return Locked(
        name=head.design["name"],
        amendment=len(lock.entries) - 1,
        lock_hash=head.hash,
        lock_file=str(lock_path(study)),
        document=str(document),
        history=str(history.folder),
        timing=head.made,
        changes=change_lines(head.changes),
        extends=head.parent.name if head.parent else None,
        deviations=change_lines(deviations(head.parent, head.design)),
        known_runs=head.known_runs,
    )
