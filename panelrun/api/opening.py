"""Starting a run in storage, or checking that a study may continue the one that is there."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from panelrun.api.options import RunOptions
from panelrun.api.planning import CheckedStudy, Plan
from panelrun.errors import InputError
from panelrun.money import format_usd, to_nano, to_usd
from panelrun.registration.binding import binding_lock, refuse_departure, refuse_stranding_batches
from panelrun.registration.known_runs import remember_run
from panelrun.runs.git import commit_holding
from panelrun.runs.history import History, history_of, primary_design, record_cap, record_lock, timing_in
from panelrun.runs.inventory import INVENTORY_FILE, refuse_edited_record
from panelrun.runs.published import keep_published
from panelrun.runs.stored import stored_study
from panelrun.runs.trust import require_trust
from panelrun.storage.run import Manifest, StoredRun, timestamp
from panelrun.storage.store import Lock, Store
from panelrun.study.changes import changed_defaults, refusal
from panelrun.study.defaults import resolved_defaults
from panelrun.study.design import collection_part, describe_differences, design_hash, resolved_design
from panelrun.study.lock import StudyLock, lock_path


class OpenedRun(NamedTuple):
    run: StoredRun
    lock: Lock
    is_amended: bool = False  # the manifest has a new design, not yet saved, under which to read the raw record
    stays_finished: bool = False  # if sealed in format 1, even where today's rules would not hold back the same calls


@contextmanager
def open_run(checked: CheckedStudy, study_path: Path, store: Store, options: RunOptions) -> Iterator[OpenedRun]:
    if StoredRun.find(store) is None:  # refused before the lock makes a folder
        refuse_foreign_folder(store)
        if not options.allow_partial:
            refuse_low_cap(checked.plan, _first_cap(checked.plan, options))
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


def refuse_low_cap(plan: Plan, cap_usd: float) -> None:
    if cap_usd < plan.expected_usd:
        raise InputError(
            f"the cap of {format_usd(cap_usd)} is below the expected cost of {format_usd(plan.expected_usd)}; "
            "raise it, or accept a partial run with --allow-partial"
        )


def refuse_foreign_folder(store: Store) -> None:
    # `designs` alone is what a start that was cut short leaves behind.
    if strangers := [name for name in store.children("") if name != "designs"]:
        raise InputError(
            f"{store.location} is not a run, and is not empty (it holds {strangers[0]}); name a new folder"
        )


def is_current(run: StoredRun, checked: CheckedStudy, study_lock: StudyLock | None) -> bool:
    if study_lock and (history := history_of(run)):
        return history.adoptions[-1].lock_hash == study_lock.head.hash
    is_as_written = design_hash(resolved_design(checked.study)) == run.design.hash
    return is_as_written and not changed_defaults(run.design.defaults, checked.defaults)


def changes_to(run: StoredRun, checked: CheckedStudy) -> list[str]:
    """From the study that the run is under, in what is written or else in what is not."""
    written = describe_differences(stored_study(run), checked.study)
    if any(not change.startswith("budget") for change in written):
        return written
    return [*written, *map(str, changed_defaults(run.design.defaults, checked.defaults))]


def adopt(run: StoredRun, checked: CheckedStudy, study_path: Path, study_lock: StudyLock | None) -> bool:
    """Put the run under a changed study, in memory. True if its raw record must be read afresh."""
    study, plan, history = checked.study, checked.plan, history_of(run)
    old, new = resolved_design(stored_study(run)), resolved_design(study)
    earlier = run.design
    _add_design(run, checked, study_lock if history else None)
    if history and study_lock:
        record_lock(run, history, study_lock, commit_holding(study_lock, lock_path(study_path)))
    if old.get("budget") != new.get("budget") and plan.cap_usd is not None:
        run.manifest.cap = to_nano(plan.cap_usd)  # the later decision wins, even over an earlier --max-usd
    # Other defaults may parse a reply or admit a model differently.
    has_other_defaults = earlier.format != run.design.format or changed_defaults(
        earlier.defaults, resolved_defaults(study)
    )
    return collection_part(old) != collection_part(new) or bool(has_other_defaults)


def _add_design(run: StoredRun, checked: CheckedStudy, study_lock: StudyLock | None) -> None:
    study = checked.study
    defaults = study_lock.head.defaults if study_lock else {} if study.migrated else checked.defaults
    run.add_design(design_hash(resolved_design(study)), study.source, study.files, checked.plan.routes, defaults)


def _first_cap(plan: Plan, options: RunOptions) -> float:
    return (plan.cap_usd or 0) if options.max_usd is None else options.max_usd


def _create(
    store: Store, checked: CheckedStudy, study_path: Path, study_lock: StudyLock | None, options: RunOptions
) -> StoredRun:
    study, plan = checked.study, checked.plan
    manifest = Manifest(
        id=secrets.token_hex(8),
        name=study.spec.name,
        created_at=timestamp(),
        panelrun_version=version("panelrun"),
        simulated=options.simulate,
        scenario=options.scenario,
        cap=to_nano(cap_usd := _first_cap(plan, options)),
        designs=[],
    )
    run = StoredRun(store, manifest)
    _add_design(run, checked, study_lock)
    if study_lock:
        record_lock(run, History(), study_lock, commit_holding(study_lock, lock_path(study_path)))
    if cap_usd != (plan.cap_usd or 0):
        record_cap(run, plan.cap_usd or 0, cap_usd)
        run.log_event("cap_changed", f"the study's cap was replaced by {format_usd(cap_usd)} from the start")
    run.save()
    return run


def _continue(
    run: StoredRun, checked: CheckedStudy, study_path: Path, study_lock: StudyLock | None, options: RunOptions
) -> bool:
    _refuse_other_mode(run, options)
    refuse_edited_record(run)
    is_registered, is_changed = history_of(run) is not None, not is_current(run, checked, study_lock)
    if is_changed and is_registered:
        refuse_stranding_batches(run, checked.plan.routes)
    elif is_changed:
        _refuse_mixing(run, checked)
    primary = primary_design(run)  # its analysis is run beside the amended one
    if primary is not run.design or (is_registered and timing_in(run) == "after results"):
        from panelrun.api.correcting import refuse_other_defaults

        require_trust(study := stored_study(run, primary), run.store.location, trust=False)
        refuse_other_defaults(run.as_under(primary), study)  # now, rather than after more calls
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


def _refuse_mixing(run: StoredRun, checked: CheckedStudy) -> None:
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
