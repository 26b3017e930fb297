"""One invocation of a run, from taking its lock to its report."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from panelrun.api.opening import OpenedRun, open_run
from panelrun.api.options import RunOptions
from panelrun.api.planning import CheckedStudy, Plan, check_study
from panelrun.api.services import Services
from panelrun.broker.jobs import Posting
from panelrun.broker.queues import BrokerError, RunQueues
from panelrun.errors import InputError, StoppedError
from panelrun.interpreter import catching_signals, collecting_garbage_rarely
from panelrun.runs.progress import Progress
from panelrun.runs.recovery import new_collection, recover
from panelrun.runs.trust import remember_code
from panelrun.scheduler.dispatch import Dispatch
from panelrun.scheduler.floors.watch import FloorWatch
from panelrun.scheduler.loop import Scheduler, Surroundings
from panelrun.scheduler.reporter import Reporter
from panelrun.storage.run import MARKER_FILE, Marker, read_document, timestamp, write_document
from panelrun.storage.seal import (
    SEAL_FILE,
    Seal,
    SealedSegment,
    check_sealed_bytes,
    seal_segments,
    sealing,
    segment_sizes,
)
from panelrun.storage.store import Lock, Store
from panelrun.study.model import Study
from panelrun.trials.collection import Collection

if TYPE_CHECKING:
    from panelrun.analysis.results import Results


def carry_out(
    study: Study,
    study_path: Path,
    store: Store,
    services: Services | None,
    options: RunOptions,
    on_plan: Callable[[Plan], None] | None,
    on_progress: Callable[[Progress], None] | None,
) -> "tuple[Progress, Results | None]":
    checked = check_study(study, study_path)
    remember_code(study)
    with ExitStack() as stack:
        try:
            if services:
                services.wait_until_ready()
            opened = stack.enter_context(open_run(checked, study_path, store, options))
        except OSError as error:
            raise InputError(f"cannot use {store.location}: {error.strerror or error}") from None
        if on_plan:
            on_plan(checked.plan)
        try:
            stack.enter_context(collecting_garbage_rarely())
            # A sealed run's segments are hashed when its seal is checked.
            segments = partial(seal_segments, store) if opened.run.seal() else stack.enter_context(sealing(store))
            return _Invocation(opened, checked, options, on_progress).carry_out(services, opened.lock, segments)
        except OSError as error:
            raise StoppedError(f"cannot use the run's storage: {error}; mend that, and resume") from None


class _Invocation:
    def __init__(
        self, opened: OpenedRun, checked: CheckedStudy, options: RunOptions, watcher: Callable[[Progress], None] | None
    ) -> None:
        run = self._run = opened.run
        self._checked, self._options, self._stays_finished = checked, options, opened.stays_finished
        self._dispatch: Dispatch | None = None
        self._records = records = recover(
            run, self._new_collection, reread=opened.is_amended, retry_failed=options.retry_failed
        )
        if options.retry_failed:
            run.log_event("retry_failed", "calls that never had a model's reply were opened again")
        for entry in records.collection.read_imports():
            records.journal.add(entry)
        self._reporter = Reporter(run, records, self._floors, watcher)

    def carry_out(
        self, services: Services | None, lock: Lock, segments: Callable[[], dict[str, SealedSegment]]
    ) -> "tuple[Progress, Results | None]":
        run, records, reporter = self._run, self._records, self._reporter
        if not self._is_still_finished():
            if self._options.keep_going and run.seal():
                run.log_event("kept_going", "the run had finished and been analysed, and was reopened to send more")
            run.reopen()
            reasons = self._collect(services, lock) if services else []
            records.ledger.abandon()
            progress = reporter.progress("stopped" if reasons else "finished", reasons or self._floors.stopped)
            reporter.tell(progress)
            if reasons:
                with suppress(OSError):  # the next invocation then reads on from an older checkpoint
                    if lock.is_held():
                        reporter.checkpoint(progress)
                return progress, None
            reporter.checkpoint(progress)
            sealed = segments()
            while self._has_read_late_records():  # or the seal would hold spend that the results lack
                reporter.checkpoint(reporter.progress("finished", self._floors.stopped))
                sealed = segments()
            for why in self._floors.stopped:
                run.log_event("stopped_on_certainty", why)
            write_document(run.store, SEAL_FILE, Seal(sealed_at=timestamp(), segments=sealed))
        from panelrun.api.analysing import conclude

        seal = run.seal()
        results = conclude(run, records, finished_at=seal.sealed_at if seal else None)
        return reporter.progress("finished", self._floors.stopped), results

    def _has_read_late_records(self) -> bool:
        """A worker that was frozen or cut off may still be writing."""
        ledger = self._records.ledger
        before = sum(cursor.seq for cursor in ledger.books.cursors.values())
        if self._dispatch:
            self._dispatch.absorb(None, time.monotonic())
            ledger.abandon()
        return sum(cursor.seq for cursor in ledger.books.cursors.values()) > before

    def _new_collection(self) -> Collection:
        collection, options = new_collection(self._run, self._checked.study, self._checked.trials), self._options
        self._floors = FloorWatch(
            collection, stop=not options.keep_going, pause=options.pause and not options.keep_going
        )
        return collection

    def _is_still_finished(self) -> bool:
        if (seal := self._run.seal()) is None:
            return False
        check_sealed_bytes(self._run.store, seal)
        self._floors.review()
        has_calls = any(map(self._records.collection.has_calls_for, self._run.design.routes))
        sealed = {name: segment.length for name, segment in seal.segments.items()}
        return (self._stays_finished or not has_calls) and sealed == segment_sizes(self._run.store)

    def _collect(self, services: Services, lock: Lock) -> list[str]:
        run, records, options = self._run, self._records, self._options
        marker = Marker(
            token=secrets.token_hex(8),
            broker=services.shared_broker,
            design=run.design.number,
            routes=services.routes,
            lease_s=options.lease,
            simulated=options.simulate,
        )
        queues = RunQueues(
            services.redis_url, run.manifest.id, Posting(run.store.location, marker.token), marker.routes, options.lease
        )
        with suppress(BrokerError):  # the scheduler waits for it to come back
            queues.refuse_running_copy()
        earlier = read_document(run.store, MARKER_FILE, Marker)
        if earlier and earlier.broker not in (None, marker.broker):
            time.sleep(earlier.lease_s)  # by then the budget on the Redis that we cannot see has closed itself
        write_document(run.store, MARKER_FILE, marker)

        accept_outage = options.accept_outage
        dispatch = self._dispatch = Dispatch(records, marker.routes, accept_outage=accept_outage)
        batch_manager = None
        if any(route.batch for design in run.manifest.designs for route in design.routes.values()):
            from panelrun.scheduler.batches.manager import BatchManager

            batch_manager = BatchManager(
                run, records, dispatch, queues, marker, services.announce, accept_outage=accept_outage
            )
        around = Surroundings(queues, lock, bool(earlier and earlier.broker and marker.broker), services.tend)
        try:
            with catching_signals(around.interruption):
                reasons = Scheduler(
                    run, records, dispatch, self._floors, batch_manager, self._reporter, around
                ).collect()
            services.check_script()
            return reasons
        except InputError as error:  # a prompt that cannot be made, say; but calls may have been sent
            return [str(error)]
        finally:
            with suppress(BrokerError, OSError):
                if lock.is_held():
                    queues.leave()
                    marker.broker = None
                    write_document(run.store, MARKER_FILE, marker)
            services.pool.dismiss()
