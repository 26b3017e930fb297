"""Checking a run against its lock and its own raw bytes."""

import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec

from panelrun.analysis.results import Correction
from panelrun.errors import DamagedRunError, InputError
from panelrun.money import to_usd
from panelrun.readings import Reading
from panelrun.registration.checks.designs import check_design, check_terms
from panelrun.registration.checks.outputs import check_results, check_tables
from panelrun.registration.checks.published import check_published
from panelrun.registration.checks.records import Reread, check_records, journal_readings
from panelrun.registration.checks.segments import check_open_segments, check_segments
from panelrun.registration.corrections import REGISTERED_TABLES
from panelrun.registration.results import compute_results
from panelrun.runs.history import history_of, stored_lock
from panelrun.runs.inventory import (
    INVENTORY_FILE,
    Inventory,
    check_derived,
    check_record,
    is_as_published,
    read_inventory,
    wording,
)
from panelrun.runs.progress import CHECKPOINT_FILE, read_checkpoint
from panelrun.runs.published import read_published
from panelrun.runs.run import Run
from panelrun.storage.journal import journal_folder, read_journal
from panelrun.storage.run import MANIFEST_FILE, RESULTS_FILE, TABLES, StoredRun, read_document
from panelrun.storage.seal import SEAL_FILE, Seal
from panelrun.storage.store import open_store, read_if_present
from panelrun.study.model import routes_of


class Verification(msgspec.Struct, kw_only=True):
    """What was found to match."""

    name: str
    run_id: str
    simulated: bool
    finished: bool  # an unfinished run has no seal, results or fingerprint to check
    fingerprint: str | None = None
    lock_hash: str | None  # None for an exploratory run
    amendments: int
    commit: str | None
    designs: int
    requests: int
    readings: int
    billed_usd: float
    tables: int = 0
    reports_redrawn: bool = False  # else another version drew them, and they match only their hashes
    # For a design in format 1: today's verdicts and figures, beside those that it published or registered.
    correction: Correction | None = None
    post_hoc_correction: Correction | None = None
    is_corrected_in_run: bool = False  # else its results.json and reports are still the published ones


def open_to_verify(location: str | Path) -> StoredRun:
    store = open_store(location)
    if read_if_present(store, MANIFEST_FILE) is None and read_if_present(store, SEAL_FILE) is not None:
        raise DamagedRunError(f"{MANIFEST_FILE}: this file is missing")
    run = StoredRun.open(location)
    numbers = [design.number for design in run.manifest.designs]
    if not numbers or numbers != list(range(1, len(numbers) + 1)):
        raise DamagedRunError(f"{MANIFEST_FILE}: its list of designs is incomplete")
    return run


def verify_run(opened: Run) -> Verification:
    run = opened.stored
    seal, inventory = _ending(run)
    designs = [opened.as_under(design) for design in run.manifest.designs]
    _check_designs(designs)
    if seal and inventory:
        check_record(run, inventory)
        check_segments(run.store, seal)
    else:
        check_open_segments(run.store)
    for each in designs:
        each.require_trust()
    reread = check_records(designs)
    history = history_of(run)
    verification = Verification(
        name=run.manifest.name,
        run_id=run.manifest.id,
        simulated=run.manifest.simulated,
        finished=seal is not None,
        lock_hash=history.adoptions[-1].lock_hash if history else None,
        amendments=len(stored_lock(run, run.design).entries) - 1 + len(history.cap_changes) if history else 0,
        commit=history.adoptions[-1].commit if history else None,
        designs=len(designs),
        requests=reread.requests,
        readings=reread.decisions,
        billed_usd=to_usd(reread.ledger.billed),
    )
    if seal and inventory:
        verification.fingerprint = inventory.fingerprint
        _check_outputs(opened, reread, verification, same_wording=inventory.wording == wording())
        check_derived(run, inventory)
    return verification


def _ending(run: StoredRun) -> tuple[Seal | None, Inventory | None]:
    """Both or neither: a finished run must not pass as an unfinished one."""
    seal, inventory = run.seal(), read_inventory(run)
    if seal and not inventory:
        raise DamagedRunError(
            f"{INVENTORY_FILE}: this file is missing; if the run was cut short while it was analysed, resume it"
        )
    if not seal:
        results = read_document(run.store, RESULTS_FILE, dict[str, object])
        if inventory or run.store.sizes(TABLES) or (results is not None and results.get("partial") is not True):
            raise DamagedRunError(f"{SEAL_FILE}: this file is missing, though the run has results")
        checkpoint = read_checkpoint(run)
        if checkpoint and not checkpoint.fits_raw_record(run):
            raise DamagedRunError(f"raw: it is shorter than {CHECKPOINT_FILE} says that it was")
        if checkpoint and sum(1 for _ in read_journal(run.store, checkpoint.edition)) < checkpoint.journal_seq:
            journal = journal_folder(checkpoint.edition)
            raise DamagedRunError(f"{journal}: it is shorter than {CHECKPOINT_FILE} says that it was")
    return seal, inventory


def _check_designs(designs: list[Run]) -> None:
    for run in designs:
        try:
            routes = routes_of(run.study_as_data)
        except InputError as error:
            raise DamagedRunError(str(error)) from None
        check_design(run.stored, run.design, run.study_as_data, routes)
    check_terms(designs[-1].stored, designs[-1].study_as_data)


def _check_outputs(opened: Run, reread: Reread, found: Verification, *, same_wording: bool) -> None:
    checkpoint = read_checkpoint(run := opened.stored)
    reread.ledger.books.lost = checkpoint.books.lost if checkpoint else 0  # by its nature, in no raw record

    def readings() -> Iterator[Reading]:
        return chain(journal_readings(run), reread.collection.unsent())

    with tempfile.TemporaryDirectory(prefix="panelrun-") as scratch:
        tables = Path(scratch) / "recomputed"
        results = compute_results(opened, reread.collection, readings, reread.ledger, tables)
        published = read_published(run)
        is_analysed_again = published is None or bool(published.prefix)
        if published and (not is_analysed_again or is_as_published(run)):
            check_published(published, results)
            found.tables = check_tables(run.store, tables / REGISTERED_TABLES, Path(scratch), published.prefix)
        if is_analysed_again:
            check_results(run.store, results, same_wording=same_wording)
            found.tables, found.reports_redrawn = check_tables(run.store, tables, Path(scratch)), same_wording
    found.correction, found.post_hoc_correction = results.correction, results.post_hoc_correction
    found.is_corrected_in_run = is_analysed_again and results.correction is not None
