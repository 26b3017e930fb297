"""Starting a run in storage, or checking that a study may continue the one that is there."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from panelrun.errors import InputError
from panelrun.money import format_usd, to_nano, to_usd
from panelrun.registration.binding import binding_lock, refuse_departure, refuse_stranding_batches
from panelrun.registration.known_runs import remember_run
from panelrun.runs.git import commit_holding
from panelrun.runs.history import History, history_of, primary_design, record_cap, record_lock, timing_in
from panelrun.runs.inventory import INVENTORY_FILE, refuse_edited_record
from panelrun.runs.published import keep_published
from panelrun.runs.run import Run
from panelrun.scheduler.collecting import OpenedRun
from panelrun.scheduler.options import RunOptions
from panelrun.storage.run import Manifest, StoredRun, timestamp
from panelrun.storage.store import Store
from panelrun.study.changes import changed_defaults, refusal
from panelrun.study.defaults import Defaults, resolved_defaults
from panelrun.study.design import collection_part, describe_differences, design_hash, resolved_design
from panelrun.study.lock import StudyLock, lock_path
from panelrun.study.model import Study, routes_of


class Candidate(NamedTuple):
    """A checked study that a run may be put under."""

    study: Study
    defaults: Defaults
    expected_usd: float = 0

    @property
    def cap_usd(self) -> float | None:
        return self.study.spec.budget.max_usd if self.study.spec.budget else None


@contextmanager
def open_run(checked: Candidate, study_path: Path, store: Store, options: RunOptions) -> Iterator[OpenedRun]:
    if StoredRun.find(store) is None:  # refused before the lock makes a folder
        refuse_foreign_folder(store)
        if not options.allow_partial:
            refuse_low_cap(checked, _first_cap(checked, options))
    with store.lock() as lock:
        run, is_amended, stays_finished = StoredRun.find(store), False, False
        study_lock = binding_lock(study_path, run)
        refuse_departure(checked.study, study_path, study_lock, checked.defaults)
        if run is None:
            run = _create(store, checked, study_path, study_lock, options)
        else:
            is_same_study = history_of(run) is None or is_current(run, checked, study_lock)  # bar its cap
            asks_for_more = options.keep_going or options.retry_failed
            stays_finished = checked.study.migrated and is_same_study and not asks_for_more
            is_amended = _continue(run, checked, study_path, study_lock, options)
        remember_run(study_path, run)
        yield OpenedRun(run, lock, is_amended, stays_finished)


def refuse_low_cap(checked: Candidate, cap_usd: float) -> None:
    if cap_usd < checked.expected_usd:
        raise InputError(
            f"the cap of {format_usd(cap_usd)} is below the expected cost of {format_usd(checked.expected_usd)}; "
            "raise it, or accept a partial run with --allow-partial"
        )


def refuse_foreign_folder(store: Store) -> None:
    # `designs` alone is what a start that was cut short leaves behind.
    if strangers := [name for name in store.children("") if name != "designs"]:
        raise InputError(
            f"{store.location} is not a run, and is not empty (it holds {strangers[0]}); name a new folder"
        )


def is_current(run: StoredRun, checked: Candidate, study_lock: StudyLock | None) -> bool:
    if study_lock and (history := history_of(run)):
        return history.adoptions[-1].lock_hash == study_lock.head.hash
    is_as_written = design_hash(resolved_design(checked.study)) == run.design.hash
    return is_as_written and not changed_defaults(run.design.defaults, checked.defaults)


def changes_to(run: StoredRun, checked: Candidate) -> list[str]:
    """From the study that the run is under, in what is written or else in what is not."""
    written = describe_differences(Run(run).study_as_data, checked.study)
    if any(not change.startswith("budget") for change in written):
        return written
    return [*written, *map(str, changed_defaults(run.design.defaults, checked.defaults))]


def adopt(run: StoredRun, checked: Candidate, study_path: Path, study_lock: StudyLock | None) -> bool:
    """Put the run under a changed study, in memory. True if its raw record must be read afresh."""
    study, history = checked.study, history_of(run)
    old, new = resolved_design(Run(run).study_as_data), resolved_design(study)
    earlier = run.design
    _add_design(run, checked, study_lock if history else None)
    if history and study_lock:
        record_lock(run, history, study_lock, commit_holding(study_lock, lock_path(study_path)))
    if old.get("budget") != new.get("budget") and checked.cap_usd is not None:
        run.manifest.cap = to_nano(checked.cap_usd)  # the later decision wins, even over an earlier --max-usd
    # Other defaults may parse a reply or admit a model differently.
    has_other_defaults = earlier.format != run.design.format or changed_defaults(
        earlier.defaults, resolved_defaults(study)
    )
    return collection_part(old) != collection_part(new) or bool(has_other_defaults)


def _add_design(run: StoredRun, checked: Candidate, study_lock: StudyLock | None) -> None:
    study = checked.study
    defaults = study_lock.head.defaults if study_lock else {} if study.migrated else checked.defaults
    run.add_design(design_hash(resolved_design(study)), study.source, study.files, routes_of(checked.study), defaults)


def _first_cap(checked: Candidate, options: RunOptions) -> float:
    return (checked.cap_usd or 0) if options.max_usd is None else options.max_usd


def _create(
    store: Store, checked: Candidate, study_path: Path, study_lock: StudyLock | None, options: RunOptions
) -> StoredRun:
    manifest = Manifest(
        id=secrets.token_hex(8),
        name=checked.study.spec.name,
        created_at=timestamp(),
        panelrun_version=version("panelrun"),
        simulated=options.simulate,
        scenario=options.scenario,
        cap=to_nano(cap_usd := _first_cap(checked, options)),
        designs=[],
    )
    run = StoredRun(store, manifest)
    _add_design(run, checked, study_lock)
    if study_lock:
        record_lock(run, History(), study_lock, commit_holding(study_lock, lock_path(study_path)))
    if cap_usd != (checked.cap_usd or 0):
        record_cap(run, checked.cap_usd or 0, cap_usd)
        run.log_event("cap_changed", f"the study's cap was replaced by {format_usd(cap_usd)} from the start")
    run.save()
    return run


def _continue(
    run: StoredRun, checked: Candidate, study_path: Path, study_lock: StudyLock | None, options: RunOptions
) -> bool:
    _refuse_other_mode(run, options)
    refuse_edited_record(run)
    is_registered, is_changed = history_of(run) is not None, not is_current(run, checked, study_lock)
    if is_changed and is_registered:
        refuse_stranding_batches(run, routes_of(checked.study))
    elif is_changed:
        _refuse_mixing(run, checked)
    primary = primary_design(run)  # its analysis is run beside the amended one
    if primary is not run.design or (is_registered and timing_in(run) == "after results"):
        from panelrun.registration.corrections import refuse_other_defaults

        refuse_other_defaults(run.as_under(primary), Run(run).primary.study)  # now, rather than after more calls
    keep_published(run)
    run.store.delete(INVENTORY_FILE)
    cap_before = run.manifest.cap
    is_amended = is_changed and adopt(run, checked, study_path, study_lock)
    if options.max_usd is not None and to_nano(options.max_usd) != run.manifest.cap:
        record_cap(run, to_usd(run.manifest.cap), options.max_usd)
        run.manifest.cap = to_nano(options.max_usd)
        is_changed = True
    if (cap := run.manifest.cap) != cap_before:
        before, after = format_usd(to_usd(cap_before)), format_usd(to_usd(cap))
        verb = "raised" if cap > cap_before else "lowered"
        run.log_event("cap_changed", f"the cap was {verb} from {before} to {after}")
    if is_changed and not is_amended:
        run.save()
    return is_amended


def _refuse_other_mode(run: StoredRun, options: RunOptions) -> None:
    manifest = run.manifest
    if (manifest.simulated, manifest.scenario) != (options.simulate, options.scenario):
        how = "with --simulate" if manifest.simulated else "without --simulate"
        how += f" --scenario {manifest.scenario}" if manifest.scenario else " and no --scenario" * manifest.simulated
        raise InputError(f"{run.store.location} was started {how}; resume it the same way, or name a new folder")


def _refuse_mixing(run: StoredRun, checked: Candidate) -> None:
    """An exploratory run goes on under another cap, but no other change."""
    if changes := [change for change in changes_to(run, checked) if not change.startswith("budget")]:
        raise InputError(
            refusal(
                f"the study differs from the one that {run.store.location} was started with",
                changes,
                "Undo the change, or name a new folder. `panelrun analyze RUN --study FILE` takes up a changed "
                "parser or analysis.",
            )
        )
