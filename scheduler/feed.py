"""One model's calls on their way to a final record: which go next, and what each reply or fault leads to."""

from abc import ABC, abstractmethod

from panelrun.broker.jobs import Call
from panelrun.providers.wire import Fault, Reply, Route
from panelrun.readings import Status
from panelrun.runs.ledger import Landed
from panelrun.runs.replay import Records
from panelrun.scheduler.health import Health, Rejections, Suspects
from panelrun.scheduler.retries import Pending, PendingCalls
from panelrun.scheduler.window import Pilot, Window
from panelrun.storage.attempts import CANNOT_CONNECT, Intent, Outcome


class Feed(ABC):
    """One model's source of calls, as the scheduler sees it."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.health = Health()
        self.pending = PendingCalls()

    @property
    def has_work(self) -> bool:
        return bool(self.pending)

    @property
    def goes_in_batches(self) -> bool:
        return False

    def adopt(self, intent: Intent) -> None:
        """Wait for a call that is in flight from an earlier epoch, in place of sending it again."""
        if call := self.open_call(intent):
            self.pending.add(call).epoch = intent.epoch

    def open_call(self, intent: Intent) -> Call | None:
        """The call that an attempt was made at, if its reply is still wanted."""
        pending = self.pending.get(intent.call)
        return pending.call if pending else None

    @abstractmethod
    def due(self, now: float, epoch: str, room: int, room_bytes: int) -> list[Call]:
        """The calls to enqueue now."""

    @abstractmethod
    def answered(self, call: Call, landed: Landed, reply: Reply) -> None: ...

    @abstractmethod
    def faulted(self, pending: Pending, outcome: Outcome, fault: Fault, now: float) -> None: ...


class RunFeed(Feed):
    """Takes a model's calls from a run's trials as its window allows, and journals what becomes of each."""

    def __init__(self, route: Route, records: Records, *, accept_outage: bool) -> None:
        super().__init__(route)
        self._collection, self._journal = records.collection, records.journal
        self._accept_outage = accept_outage
        totals = records.ledger.books.models.get(route.model)
        self._window = Window(route.timeout, totals.attempts.get("reply", 0) if totals else 0)
        self._pilot = Pilot(records.collection, route.model, self.pending) if route.batch else None
        self._rejections = Rejections(records.collection)
        self._suspects = Suspects(self.pending, self.health, self._fail)

    @property
    def has_work(self) -> bool:
        return bool(self.pending) or self._collection.has_calls_for(self.route.model)

    @property
    def goes_in_batches(self) -> bool:
        return self._pilot is not None and not self._pilot.is_under_way

    def adopt(self, intent: Intent) -> None:
        super().adopt(intent)
        if self._pilot and (pending := self.pending.get(intent.call)):
            self._pilot.add(pending.call)

    def open_call(self, intent: Intent) -> Call | None:
        call = super().open_call(intent) or self._collection.call_for(intent.stage, intent.trial)
        return call if call and call.id == intent.call else None

    def due(self, now: float, epoch: str, room: int, room_bytes: int) -> list[Call]:
        """Retries first, then new calls as far as the window goes."""
        pilot = None if self.goes_in_batches else self._pilot  # if set, only its calls go
        self._review_failures(now, pilot)
        calls: list[Call] = []
        for_a_batch: list[Pending] = []
        while len(calls) < room and room_bytes > 0 and (pending := self.pending.next_due(now)):
            if self._collection.stages[pending.call.stage].is_held(pending.call.trial):
                del self.pending[pending.call.id]
            elif pilot and not pilot.covers(pending.call):
                for_a_batch.append(pending)
            else:
                pending.epoch, room_bytes = epoch, room_bytes - pending.call.size
                calls.append(pending.call)
        for pending in for_a_batch:
            self.pending.wait(pending)
        if not self._rejections.unconfirmed and not self._suspects.suggest_outage:
            room = self._room(room - len(calls), pilot)
            while room > 0 and room_bytes > 0 and (call := self._take(pilot)):
                self.pending[call.id] = Pending(call, epoch)
                calls.append(call)
                room, room_bytes = room - 1, room_bytes - call.size
        self._window.in_use = len(self.pending)
        return calls

    def answered(self, call: Call, landed: Landed, reply: Reply) -> None:
        self.pending.pop(call.id, None)
        self._rejections.answered(call)
        sent_at = landed.outcome.at - landed.outcome.seconds
        if self._suspects.calls:
            self._suspects.judge(sent_at)
        self.health.answered(sent_at)
        self._window.answered(landed.outcome.seconds)
        self._journal.add(self._collection.count(call, reply, landed.billed, landed.intent.attempt))

    def faulted(self, pending: Pending, outcome: Outcome, fault: Fault, now: float) -> None:
        if fault.kind not in ("transient", "bad_request", "unavailable"):
            self.health.refused(fault, now)
            self.pending.wait(pending, now + (fault.retry_after or 0))
            return
        pending.fault, pending.last_sent_at = fault, outcome.at - outcome.seconds
        pending.first_sent_at = pending.first_sent_at or pending.last_sent_at
        if fault.kind == "transient":
            self._retry(pending, fault, now)
        elif self._rejections.has_stopped_answering(pending.call, fault):
            self._suspects.add(pending)
        else:
            self._fail(pending)

    def _retry(self, pending: Pending, fault: Fault, now: float) -> None:
        self._window.resize(1 if self._accept_outage else -1)
        others_answer = self.health.latest_answered_send > pending.first_sent_at and fault.reason != CANNOT_CONNECT
        if (wait := pending.wait_after(fault, self.route.attempts)) is not None:
            self.health.asked_to_wait(fault, wait)
            self.pending.wait(pending, now + wait)
        elif self._accept_outage or others_answer:
            self._fail(pending)
        else:
            self._suspects.add(pending)

    def _review_failures(self, now: float, pilot: Pilot | None) -> None:
        """Decide what a run of failures means, once no call is left in flight that could tell us more."""
        if self._calls_out(pilot) > self._suspects.recount():
            return
        self._rejections.confirm()
        if self._suspects.calls:
            has_new_calls = self._collection.has_calls_for(self.route.model)
            if self._suspects.suggest_outage or not (has_new_calls and self._room(1, pilot) > 0):
                self._suspects.review(now, lambda: self._take(pilot), has_new_calls=has_new_calls)

    def _take(self, pilot: Pilot | None) -> Call | None:
        """The next call worth sending. Those with settings that the model has rejected are recorded as such."""
        while call := self._collection.take(self.route.model, pilot.stages_with_room() if pilot else None):
            if call.id in self.pending:
                continue
            if (fault := self._rejections.standing(call)) is None:
                if pilot:
                    pilot.add(call)
                return call
            self._give_up(call, "unavailable", fault)
        return None

    def _room(self, offered: int, pilot: Pilot | None) -> int:
        """For new calls."""
        if self.route.batch and not pilot:
            return offered
        if pilot and not pilot.stages_with_room():
            return 0
        return min(offered, self._window.size(cautious=self._collection.has_floor_at_risk) - self._calls_out(pilot))

    def _calls_out(self, pilot: Pilot | None) -> int:
        return len(pilot.out if pilot else self.pending)

    def _fail(self, pending: Pending) -> None:
        if (fault := pending.fault) and pending.call.id in self.pending:
            self._give_up(pending.call, "unavailable" if fault.kind == "unavailable" else "failed", fault)

    def _give_up(self, call: Call, status: Status, fault: Fault) -> None:
        self.pending.pop(call.id, None)
        self._journal.add(self._collection.give_up(call, status, fault.reason, fault.detail))
