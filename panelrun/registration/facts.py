"""What a run's results say of its registration."""

from collections.abc import Iterator

from panelrun.analysis import results
from panelrun.money import format_usd
from panelrun.runs.history import Adoption, CapChange, History, history_of, stored_lock
from panelrun.storage.run import StoredRun
from panelrun.study.changes import change_lines, deviations
from panelrun.study.lock import Change, KnownRun, LockEntry, StudyLock

_RUN_STATES = {"before data": "had no data", "during collection": "was collecting", "after results": "had results"}


def registration_facts(run: StoredRun) -> results.Registration:
    if (history := history_of(run)) is None:
        return results.Registration()
    lock, latest = stored_lock(run, run.design), history.adoptions[-1]
    amendments, taken = [], 1
    positions = {entry.hash: position for position, entry in enumerate(lock.entries)}
    for number, adoption in enumerate(history.adoptions, 1):
        entries = lock.entries[taken : (taken := positions[adoption.lock_hash] + 1)]
        amendments += [_amendment(entry, adoption if number > 1 else None) for entry in entries]
        amendments += [_automatic(change) for change in history.cap_changes if change.design == number]
    return results.Registration(
        status="REGISTERED",
        lock_hash=lock.head.hash,
        registered_at=lock.entries[0].at,
        commit=latest.commit,
        amendments=amendments,
        deviations=change_lines(deviations(lock.head.parent, lock.head.design)),
        notes=list(_notes(lock, history)),
    )


def describe_known_run(run: KnownRun) -> str:
    state = "could not be found, so its results are taken as seen" if run.missing else _RUN_STATES[run.timing]
    return f"{'run' if run.registered else 'unregistered run'} {run.id}, begun {run.created_at[:10]}, {state}"


def _notes(lock: StudyLock, history: History) -> Iterator[str]:
    first, latest = history.adoptions[0], history.adoptions[-1]
    if parent := lock.head.parent:
        yield f"It extends {parent.name} (lock {parent.lock_hash[:12]}); deviations are from that registration."
    for run in lock.entries[0].known_runs:
        yield f"At registration, {describe_known_run(run)}."
    if first is not latest:
        held = f"commit {first.commit}" if first.commit else first.why_no_commit
        yield f"The run began under lock {first.lock_hash[:12]} ({held})."
    if latest.commit is None:
        yield f"No commit is recorded: {latest.why_no_commit}."
    yield "These times are the researcher's own. Only an outside timestamp, such as a pushed commit, proves when."


def _amendment(entry: LockEntry, adoption: Adoption | None) -> results.Amendment:
    assert entry.account
    account = entry.account
    timing = adoption.timing if adoption else "before data"
    taken_up = f"this run took it up {timing}" if adoption else "this run began under it"
    return results.Amendment(
        at=entry.at,
        reason=account.rationale,
        changes=[_change(change) for change in entry.changes],
        note=f"made {entry.timing}" + f"; {taken_up}" * (entry.timing != timing),
        timing=timing,
        trigger=account.trigger,
        change=account.change,
        verification=account.verification,
    )


def _automatic(change: CapChange) -> results.Amendment:
    return results.Amendment(
        at=change.at,
        reason=f"--max-usd changed this run's cap from {format_usd(change.old_usd)} to {format_usd(change.new_usd)}",
        changes=[results.Change("budget.max_usd", change.old_usd, change.new_usd)],
        note=f"automatic, made {change.timing}",
        timing=change.timing,
        automatic=True,
    )


def _change(change: Change) -> results.Change:
    return results.Change(change.path, change.old, "; ".join(change.where) or change.new)
