"""Looking into a run while it collects or after: its progress, and its raw attempts."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from panelrun.errors import InputError, suggest
from panelrun.money import to_usd
from panelrun.readings import STATUSES, Reading
from panelrun.runs.progress import Progress, offline_ledger, read_checkpoint
from panelrun.storage.attempts import AttemptIndex, Intent, Outcome
from panelrun.storage.journal import Counted, read_journal
from panelrun.storage.run import StoredRun

SILENT_FOR_S = 15.0


class Attempt(msgspec.Struct):
    intent: Intent
    outcome: Outcome | None  # None while it is in flight, or if its worker died
    is_counted: bool


class ShownCall(msgspec.Struct):
    call_id: str
    item_id: str | None
    reading: Reading | None  # None if the call is still open
    attempts: list[Attempt]
    simulated: bool


def status(run: str | Path) -> Progress:
    """Counts and spend, never estimates."""
    stored = StoredRun.open(run)
    if (checkpoint := read_checkpoint(stored)) is None:
        raise InputError(f"{run}: collection has not begun; start it with `panelrun run`")
    progress = checkpoint.progress
    is_dead = time.time() - progress.updated_at > SILENT_FOR_S or stored.store.is_unlocked()
    if progress.state == "running" and is_dead:
        progress.state, progress.reasons = "stopped", ["its scheduler ended without warning"]
        progress.slowest, progress.queued, progress.workers, progress.calls_per_second = [], {}, 0, None
    ledger = offline_ledger(stored, checkpoint, abandon=progress.state != "running")
    progress.billed_usd, progress.unconfirmed_usd = to_usd(ledger.billed), to_usd(ledger.unconfirmed)
    progress.reserved_usd, progress.in_flight = to_usd(ledger.reserved), len(ledger.books.open)
    progress.in_batches = sum(intent.batch is not None for intent in ledger.books.open.values())
    progress.models, progress.cap_usd = ledger.books.models, to_usd(stored.manifest.cap)
    return progress


def show(
    run: str | Path,
    *,
    call: str | None = None,
    stage: str | None = None,
    model: str | None = None,
    status: str | None = None,
    item: str | None = None,
    limit: int = 5,
) -> list[ShownCall]:
    """The first calls that match, each with its exact request and every raw answer. `call` may be an id's start."""
    from panelrun.runs.stored import stored_study
    from panelrun.trials.trials import number_trials

    stored = StoredRun.open(run)
    study = stored_study(stored)
    trials = number_trials(study)
    models = [*study.spec.models] if all(each.spec.import_ is None for each in study.stages.values()) else None
    for option, value, known in (("stage", stage, trials), ("status", status, STATUSES), ("model", model, models)):
        if value is not None and known is not None and value not in known:
            raise InputError(f"--{option}: no {option} {value!r}; {suggest(value, known)}")

    def matching() -> Iterator[tuple[Counted, str]]:
        for entry in read_journal(stored.store, stored.manifest.edition):
            if isinstance(entry, Counted):
                reading = entry.reading
                wanted = stage in (None, reading.stage) and model in (None, reading.model)
                if wanted and status in (None, reading.status) and (reading.call_id or "").startswith(call or ""):
                    item_id = trials[reading.stage].item_id(reading.trial)
                    if item in (None, item_id) and (call or entry.next_message is None):
                        yield entry, item_id

    found = [pair for _, pair in zip(range(limit), matching(), strict=False)]
    attempts = {}
    if starts := [entry.reading.call_id for entry, _ in found if entry.reading.call_id] or ([call] if call else []):
        index = AttemptIndex(stored.store)
        attempts = {call_id: each for start in starts for call_id, each in index.find(start).items()}
    simulated = stored.manifest.simulated
    if not found:
        return [ShownCall(i, None, None, [Attempt(*a, False) for a in each], simulated) for i, each in attempts.items()]
    return [
        ShownCall(
            call_id := entry.reading.call_id or "",
            item_id,
            entry.reading,
            [
                Attempt(intent, outcome, intent.attempt == entry.attempt)
                for intent, outcome in attempts.get(call_id, ())
            ],
            simulated,
        )
        for entry, item_id in found
    ]
