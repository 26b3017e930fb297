"""Putting a run under a changed parser or analysis, with no call."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from panelrun.errors import InputError
from panelrun.registration.binding import load_bound_study, refuse_departure
from panelrun.registration.opening import Candidate, adopt, changes_to, is_current
from panelrun.runs.history import history_of
from panelrun.runs.inventory import INVENTORY_FILE
from panelrun.runs.published import keep_published
from panelrun.runs.recovery import new_collection, recover
from panelrun.runs.run import Run, frozen_prices
from panelrun.runs.trust import remember_code
from panelrun.scheduler.floors.watch import FloorWatch, has_calls_to_send
from panelrun.scheduler.reporter import Reporter
from panelrun.storage.run import StoredRun, write_document
from panelrun.storage.seal import SEAL_FILE, seal_segments
from panelrun.study.changes import MOST_LINES, refusal
from panelrun.study.defaults import Defaults
from panelrun.study.design import describe_differences
from panelrun.study.load import load_study
from panelrun.study.model import Study

_SENDING_NOTHING = ("title", "description", "prediction", "checks", "tables", "gates", "estimates", "decisions")


def revise(opened: Run, study_path: Path, check: Callable[[Study], Defaults], *, partial: bool) -> None:
    """The caller holds the run's lock. `check` checks a study as `plan` does, and gives its defaults."""
    run = opened.stored
    opened.check_seal()
    study, study_lock = load_bound_study(study_path, run, simulated=True)
    written = describe_differences(opened.study_as_data, study)
    _refuse_more_than_analysis(run, study_path, written)
    if written and study.migrated and history_of(run) is None:  # a new analysis takes today's defaults
        study = load_study(study_path, prices=frozen_prices(run.design), simulated=True)
    checked = Candidate(study, check(study))
    refuse_departure(study, study_path, study_lock, checked.defaults)
    if is_current(run, checked, study_lock):
        return
    changes = changes_to(run, checked)
    if history_of(run):
        opened.primary.require_trust()
    remember_code(study)
    seal, has_calls = run.seal(), _leaves_calls_to_send(opened, study)
    if has_calls and not partial:
        raise InputError(
            f"{study_path} needs calls that {opened.location} has not made, as when a parser feeds a later stage; "
            "add --partial to take it up all the same, and then finish with `panelrun run`"
        )
    keep_published(run)
    run.store.delete(INVENTORY_FILE)
    if history_of(run) is None:
        more = f"; and {len(changes) - MOST_LINES} more" * (len(changes) > MOST_LINES)
        run.log_event("analysis_changed", "; ".join(changes[:MOST_LINES]) + more)
    if adopt(run, checked, study_path, study_lock) or (seal and has_calls):
        _read_afresh(run, study, is_finished=bool(seal) and not has_calls)
        if seal and not has_calls:
            write_document(run.store, SEAL_FILE, msgspec.structs.replace(seal, segments=seal_segments(run.store)))
    else:
        run.save()


def _refuse_more_than_analysis(run: StoredRun, study_path: Path, changes: list[str]) -> None:
    def sends_nothing(change: str) -> bool:
        path = change.partition(":")[0].split(".")
        return path[0] in _SENDING_NOTHING or (path[0] == "stages" and path[2:3] in (["parse"], ["scores"]))

    if others := [change for change in changes if not sends_nothing(change)]:
        advice = "Use `panelrun run`." if history_of(run) else "Undo that, or start a new run."
        raise InputError(refusal(f"{study_path} changes more than the run's parsers and analysis", others, advice))


def _leaves_calls_to_send(run: Run, study: Study) -> bool:
    """Tried aside, so that a refusal leaves the run as it was."""
    collection = run.new_collection(study)
    has_calls = has_calls_to_send(collection)
    with run.replies(is_look=False) as replies:
        replies.rosters.clear()
        replies.replay_aside(collection)
    return has_calls()


def _read_afresh(run: StoredRun, study: Study, *, is_finished: bool) -> None:
    collection = new_collection(run, study)
    floors = FloorWatch(collection, stop=True, pause=False)
    records = recover(run, lambda: collection, reread=True)
    records.ledger.abandon()
    floors.review()
    reporter = Reporter(run, records, floors, None)
    reasons = [] if is_finished else ["it has calls to send"]
    reporter.checkpoint(reporter.progress("stopped" if reasons else "finished", reasons))
