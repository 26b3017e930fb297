"""Putting a run under a changed parser or analysis, with no call."""

import tempfile
from pathlib import Path

import msgspec

from panelrun.api.opening import adopt, changes_to, is_current
from panelrun.api.planning import CheckedStudy, check_study
from panelrun.errors import InputError
from panelrun.registration.binding import refuse_departure
from panelrun.runs.history import history_of, primary_design
from panelrun.runs.inventory import INVENTORY_FILE
from panelrun.runs.journal import Journal
from panelrun.runs.recovery import new_collection, recover
from panelrun.runs.replay import StoredReplies
from panelrun.runs.routes import frozen_prices, load_bound_study
from panelrun.runs.stored import has_calls_to_send, stored_study
from panelrun.runs.trust import remember_code, require_trust
from panelrun.scheduler.floors.watch import FloorWatch
from panelrun.scheduler.reporter import Reporter
from panelrun.storage.folder import Folder
from panelrun.storage.run import StoredRun, write_document
from panelrun.storage.seal import SEAL_FILE, seal_segments
from panelrun.storage.store import Store
from panelrun.study.changes import MOST_LINES, refusal
from panelrun.study.design import describe_differences
from panelrun.study.load import load_study

_SENDING_NOTHING = ("title", "description", "prediction", "checks", "tables", "gates", "estimates", "decisions")


def revise(store: Store, study_path: Path, *, partial: bool, trust: bool) -> StoredRun:
    with store.lock():
        run = StoredRun.open(store.location)
        study, study_lock = load_bound_study(study_path, run, simulated=True)
        written = describe_differences(stored_study(run), study)
        _refuse_more_than_analysis(run, study_path, written)
        if written and study.migrated and history_of(run) is None:  # a new analysis takes today's defaults
            study = load_study(study_path, prices=frozen_prices(run.design), simulated=True)
        checked = check_study(study)
        refuse_departure(study, study_path, study_lock, checked.defaults)
        if is_current(run, checked, study_lock):
            return run
        changes = changes_to(run, checked)
        if history_of(run):
            require_trust(stored_study(run, primary_design(run)), store.location, trust=trust)
        remember_code(study)
        seal, has_calls = run.seal(), _leaves_calls_to_send(run, checked)
        if has_calls and not partial:
            raise InputError(
                f"{study_path} needs calls that {store.location} has not made, as when a parser feeds a later stage; "
                "add --partial to take it up all the same, and then finish with `panelrun run`"
            )
        store.delete(INVENTORY_FILE)
        if history_of(run) is None:
            more = f"; and {len(changes) - MOST_LINES} more" * (len(changes) > MOST_LINES)
            run.log_event("analysis_changed", "; ".join(changes[:MOST_LINES]) + more)
        must_reread = adopt(run, checked, study_path, study_lock)
        if not (must_reread or (seal and has_calls)):
            run.save()
            return run
        _read_afresh(run, checked, is_finished=bool(seal) and not has_calls)
        if seal and not has_calls:
            write_document(store, SEAL_FILE, msgspec.structs.replace(seal, segments=seal_segments(store)))
        return run


def _refuse_more_than_analysis(run: StoredRun, study_path: Path, changes: list[str]) -> None:
    def sends_nothing(change: str) -> bool:
        path = change.partition(":")[0].split(".")
        return path[0] in _SENDING_NOTHING or (path[0] == "stages" and path[2:3] in (["parse"], ["scores"]))

    if others := [change for change in changes if not sends_nothing(change)]:
        advice = "Use `panelrun run`." if history_of(run) else "Undo that, or start a new run."
        raise InputError(refusal(f"{study_path} changes more than the run's parsers and analysis", others, advice))


def _leaves_calls_to_send(run: StoredRun, checked: CheckedStudy) -> bool:
    """Tried on a scratch journal, so that a refusal leaves the run as it was."""
    collection = new_collection(run, checked.study, checked.trials)
    has_calls = has_calls_to_send(collection)
    with tempfile.TemporaryDirectory(prefix="panelrun-") as scratch, StoredReplies(run, keep_failures=True) as stored:
        stored.rosters.clear()
        journal = Journal(Folder(Path(scratch)), 1)
        for entry in stored.replay(collection, journal.readings):
            journal.add(entry)
    return has_calls()


def _read_afresh(run: StoredRun, checked: CheckedStudy, *, is_finished: bool) -> None:
    collection = new_collection(run, checked.study, checked.trials)
    floors = FloorWatch(collection, stop=True, pause=False)
    records = recover(run, lambda: collection, reread=True)
    records.ledger.abandon()
    floors.review()
    reporter = Reporter(run, records, floors, None)
    reasons = [] if is_finished else ["it has calls to send"]
    reporter.checkpoint(reporter.progress("stopped" if reasons else "finished", reasons))
