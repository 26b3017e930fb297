"""Picking a run up from storage alone."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

import msgspec

from panelrun.errors import DamagedRunError
from panelrun.money import format_usd, to_usd
from panelrun.readings import Reading
from panelrun.runs.journal import Journal
from panelrun.runs.ledger import Books, Ledger
from panelrun.runs.progress import Checkpoint, read_checkpoint
from panelrun.runs.replay import StoredReplies
from panelrun.storage.attempts import RAW
from panelrun.storage.journal import journal_folder
from panelrun.storage.run import StoredRun
from panelrun.study.model import Study
from panelrun.trials.calls import CallMaker
from panelrun.trials.collection import Collection
from panelrun.trials.trials import StageTrials, number_trials


class Records(msgspec.Struct):
    """A run's state in memory, in step with its storage."""

    collection: Collection
    journal: Journal
    ledger: Ledger

    def readings(self) -> Iterator[Reading]:
        """One for each planned trial."""
        return chain(self.journal.readings(), self.collection.unsent())


def new_collection(run: StoredRun, study: Study, trials: dict[str, StageTrials] | None = None) -> Collection:
    calls = CallMaker(run.manifest.id, run.design.routes, simulated=run.manifest.simulated)
    return Collection(study, trials or number_trials(study), calls)


def recover(
    run: StoredRun, collection: Callable[[], Collection], *, reread: bool = False, retry_failed: bool = False
) -> Records:
    """Resume from the journal and checkpoint if they can be trusted, or else read the raw record afresh."""
    checkpoint = None
    with suppress(DamagedRunError):
        checkpoint = read_checkpoint(run)
    edition = run.manifest.edition
    if not (reread or retry_failed):
        is_usable = checkpoint and checkpoint.edition == edition and checkpoint.fits_raw_record(run)
        if is_usable or not run.store.children(RAW):
            restored = collection()
            journal = Journal.resume(run.store, edition, restored)
            if not checkpoint or (is_usable and journal.seq >= checkpoint.journal_seq):
                return Records(restored, journal, Ledger(run, checkpoint.books if checkpoint else Books()))
    return _reread(run, collection(), checkpoint, amended=reread, retry_failed=retry_failed)


def _reread(
    run: StoredRun, collection: Collection, checkpoint: Checkpoint | None, *, amended: bool, retry_failed: bool
) -> Records:
    run.reopen()
    edition = run.manifest.edition + 1
    for name in run.store.sizes(journal_folder(edition)):
        run.store.delete(name)  # left by a reread that was cut short, and never acted on
    journal = Journal(run.store, edition)
    with StoredReplies(run, keep_failures=not retry_failed) as stored:
        if amended:
            stored.rosters.clear()  # an amendment may add a candidate, or change a gate
        for entry in stored.replay(collection, journal.readings):
            journal.add(entry)
    journal.flush()
    run.manifest.edition = edition
    if checkpoint:
        _keep_vanished_spend(run, checkpoint, stored.ledger)
    run.save()
    return Records(collection, journal, stored.ledger)


def _keep_vanished_spend(run: StoredRun, checkpoint: Checkpoint, ledger: Ledger) -> None:
    """Deleting records does not give the money back."""
    known = checkpoint.books.lost + sum(totals.billed for totals in checkpoint.books.models.values())
    ledger.books.lost = max(0, known - ledger.billed - ledger.unconfirmed - ledger.reserved, checkpoint.books.lost)
    if (vanished := ledger.books.lost - checkpoint.books.lost) > 0:
        detail = f"records of {format_usd(to_usd(vanished))} of spend are missing; it stays charged as unconfirmed"
        run.log_event("records_missing", detail)
