"""One model's calls on their way to a final record: how many are let out, and what each fault leads to."""

import heapq
from itertools import count

import msgspec

from panelrun.broker.jobs import Call
from panelrun.providers.wire import Fault, Route
from panelrun.readings import Status
from panelrun.runs.recovery import Records
from panelrun.scheduler.batches.pilot import Pilot
from panelrun.scheduler.health import Health, Rejections
from panelrun.scheduler.retries import seconds_until_retry
from panelrun.storage.attempts import CANNOT_CONNECT, INTERRUPTED, WITHDRAWN, Outcome

# A model starts with this many calls out, and each reply allows one more, which doubles them every round trip. So
# the budget is not already in flight when the first evidence of trouble arrives.
FIRST_CALLS = 8
# While a floor is at risk, this many replies allow one call out, so that few are left to land once it is decided.
REPLIES_PER_WARY_CALL = 8


class Pending(msgspec.Struct, gc=False):
    call: Call
    epoch: str | None = None  # that in which it is queued or in flight; None while it waits here
    attempts: int = 0
    fault: Fault | None = None
    first_sent_at: float = 0.0  # of the attempts that failed
    last_sent_at: float = 0.0
    was_spared: bool = False  # an outage has already given it a fresh set of attempts


class Feed:
    def __init__(self, route: Route, records: Records, *, accept_outage: bool) -> None:
        self.route = route
        self._accept_outage = accept_outage
        self.health = Health()
        self.pending: dict[str, Pending] = {}
        self._collection, self._journal = records.collection, records.journal
        self._rejections = Rejections(records.collection)
        self._pilot = Pilot(records.collection, route.model, self.pending) if route.batch else None
        totals = records.ledger.books.models.get(route.model)
        self._replies = totals.attempts.get("reply", 0) if totals else 0
        self._allowance = FIRST_CALLS
        self._let_out = 0
        self._waiting: list[tuple[float, int, Pending]] = []
        self._order = count()
        # Out of attempts, with no reply yet to any later call: the fault may be the endpoint's, not theirs.
        self._suspects: list[Pending] = []

    @property
    def has_work(self) -> bool:
        return bool(self.pending) or self._collection.has_calls_for(self.route.model)

    @property
    def goes_in_batches(self) -> bool:
        return self._pilot is not None and not self._pilot.is_under_way

    def due(self, now: float, epoch: str, room: int, room_bytes: int) -> list[Call]:
        """The calls to enqueue now: retries first, then new ones as far as the allowance goes."""
        if self.health.paused:
            return []
        pilot = None if self.goes_in_batches else self._pilot  # if set, only its calls go
        self._review(now, pilot)
        chosen: list[Pending] = []
        for_a_batch: list[Pending] = []
        while self._waiting and self._waiting[0][0] <= now and len(chosen) < room and room_bytes > 0:
            pending = heapq.heappop(self._waiting)[2]
            if self.pending.get(pending.call.id) is not pending or pending.epoch is not None:
                continue
            if self.is_held(pending.call):
                del self.pending[pending.call.id]
            elif pilot and not pilot.covers(pending.call):
                for_a_batch.append(pending)
            else:
                pending.epoch, room_bytes = epoch, room_bytes - len(pending.call.body)
                chosen.append(pending)
        for pending in for_a_batch:
            self.wait(pending)
        if not self._rejections.on_trial and not self.health.is_down and len(self._suspects) < FIRST_CALLS:
            room = self._room(room - len(chosen), pilot)
            while room > 0 and room_bytes > 0 and (call := self._take(pilot)):
                chosen.append(self.pending.setdefault(call.id, Pending(call)))
                room, room_bytes = room - 1, room_bytes - len(call.body)
        for pending in chosen:
            pending.epoch = epoch
        self._let_out = len(self.pending)
        return [pending.call for pending in chosen]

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

    def wait(self, pending: Pending, until: float = 0.0) -> None:
        pending.epoch = None
        heapq.heappush(self._waiting, (until, next(self._order), pending))

    def adopt(self, call: Call, epoch: str) -> None:
        """Wait for a call that is in flight from an earlier epoch, in place of sending it again."""
        self.pending.setdefault(call.id, Pending(call)).epoch = epoch
        if self._pilot:
            self._pilot.add(call)

    def is_held(self, call: Call) -> bool:
        return self._collection.stages[call.stage].is_held(call.trial)

    def answered(self, call: Call, outcome: Outcome) -> None:
        self.pending.pop(call.id, None)
        self._rejections.answered(call)
        self._replies += 1
        sent_at = outcome.at - outcome.seconds
        if self._suspects:
            self._judge_suspects(sent_at)
        self.health.answered(sent_at)
        # A server that is merely queueing our calls would be pushed past the deadline by more of them.
        if outcome.seconds < self.route.timeout / 3 and self._allowance < 2 * self._let_out:
            self._allowance += 1

    def faulted(self, pending: Pending, outcome: Outcome, fault: Fault, now: float) -> None:
        if outcome.error in (WITHDRAWN, INTERRUPTED):
            self.wait(pending)
        elif fault.kind in ("transient", "bad_request", "unavailable"):
            pending.fault, pending.last_sent_at = fault, outcome.at - outcome.seconds
            pending.first_sent_at = pending.first_sent_at or pending.last_sent_at
            if fault.kind == "transient":
                self._retry(pending, fault, now)
            elif self._rejections.has_stopped_answering(pending.call, fault):
                self._suspect(pending)
            else:
                self._fail(pending)
        else:
            self.health.refused(fault, now)
            self.wait(pending, now + (fault.retry_after or 0))

    def _retry(self, pending: Pending, fault: Fault, now: float) -> None:
        pending.attempts += 1
        self._allowance = max(FIRST_CALLS, self._allowance + (1 if self._accept_outage else -1))
        others_answer = self.health.latest_answered_send > pending.first_sent_at and fault.reason != CANNOT_CONNECT
        if (delay := seconds_until_retry(fault, pending.attempts, self.route.attempts)) is not None:
            self.health.asked_to_wait(fault, delay)
            self.wait(pending, now + delay)
        elif self._accept_outage or others_answer:
            self._fail(pending)
        else:
            self._suspect(pending)

    def _suspect(self, pending: Pending) -> None:
        pending.epoch = None
        self._suspects.append(pending)

    def _judge_suspects(self, answered_send: float) -> None:
        """A call sent after them got a reply. Many in a row met an outage, and start afresh; a few failed alone."""
        earlier = [suspect for suspect in self._suspects if suspect.last_sent_at <= answered_send]
        self._suspects = [suspect for suspect in self._suspects if suspect.last_sent_at > answered_send]
        for suspect in earlier:
            met_outage = self.health.is_down or (len(earlier) >= FIRST_CALLS and not suspect.was_spared)
            if met_outage or (suspect.fault and suspect.fault.reason == CANNOT_CONNECT):
                suspect.attempts, suspect.first_sent_at, suspect.was_spared = 0, 0.0, True
                self.wait(suspect)
            else:
                self._fail(suspect)

    def _review(self, now: float, pilot: Pilot | None) -> None:
        """Decide what a run of failures means, once no call is left in flight that could tell us more."""
        self._suspects = [suspect for suspect in self._suspects if suspect.call.id in self.pending]
        if self._calls_out(pilot) > len(self._suspects):
            return
        self._rejections.convict()
        if not self._suspects or (fault := self._suspects[-1].fault) is None:
            return
        has_new_calls = self._collection.has_calls_for(self.route.model)
        if len(self._suspects) < FIRST_CALLS and not self.health.is_down:
            if has_new_calls and self._room(1, pilot) > 0:
                return
            if not has_new_calls and self.health.replies and fault.reason != CANNOT_CONNECT:
                while self._suspects:  # the last few calls of a model that works
                    self._fail(self._suspects.pop())
                return
        if self.health.should_probe(fault, now):
            # A fresh call if there is one, in case it was the suspects' own content that the server choked on.
            call = self._take(pilot)
            probe = self.pending.setdefault(call.id, Pending(call)) if call else self._suspects.pop(0)
            probe.attempts = self.route.attempts - 1
            self.wait(probe)

    def _calls_out(self, pilot: Pilot | None) -> int:
        return len(pilot.out if pilot else self.pending)

    def _room(self, offered: int, pilot: Pilot | None) -> int:
        """For new calls."""
        if self.route.batch and not pilot:
            return offered
        if pilot and not pilot.stages_with_room():
            return 0
        most = self._allowance
        if self._collection.has_floor_at_risk:
            most = min(most, max(FIRST_CALLS, self._replies // REPLIES_PER_WARY_CALL))
        return min(offered, most - self._calls_out(pilot))

    def _fail(self, pending: Pending) -> None:
        if (fault := pending.fault) and pending.call.id in self.pending:
            self._give_up(pending.call, "unavailable" if fault.kind == "unavailable" else "failed", fault)

    def _give_up(self, call: Call, status: Status, fault: Fault) -> None:
        self.pending.pop(call.id, None)
        self._journal.add(self._collection.give_up(call, status, fault.reason, fault.detail))
