"""When to stop wasting effort on a model: it is down, out of money, or rejects what the study asks of it."""

from collections import Counter
from collections.abc import Callable

import msgspec

from panelrun.broker.jobs import Call
from panelrun.providers.wire import Fault
from panelrun.scheduler.retries import Pending, PendingCalls, Retries
from panelrun.scheduler.window import FIRST_CALLS
from panelrun.storage.attempts import CANNOT_CONNECT
from panelrun.trials.collection import Collection

OUTAGE_PATIENCE_S = 30.0  # for an endpoint that had been answering
CHECK_EVERY_S = 3.0
LONGEST_THROTTLE_S = 600.0
# Rejections in a row, with no reply between, after which the fault is taken to be the model's and not the items'.
REJECTIONS = {"unavailable": 3, "bad_request": 24}

ACCOUNT_FAULTS = {"out_of_money": "the account is out of money", "bad_key": "the key was rejected"}


class Health:
    """Whether one model is answering, is down, or is paused until the run is resumed."""

    def __init__(self) -> None:
        self.replies = 0
        self.latest_answered_send = 0.0
        self.paused: str | None = None  # the reason; its calls stay pending until the run is resumed
        self._down_since: float | None = None
        self._checked_at = 0.0
        self._throttled_since: float | None = None

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    def pause(self, reason: str) -> None:
        self.paused = self.paused or reason

    def answered(self, sent_at: float) -> None:
        self.replies += 1
        self.latest_answered_send = max(self.latest_answered_send, sent_at)
        self._down_since = self._throttled_since = None

    def refused(self, fault: Fault, now: float) -> None:
        self._throttled_since = self._throttled_since or now
        if fault.kind == "throttled":
            self.asked_to_wait(fault, now - self._throttled_since + (fault.retry_after or 0))
        else:
            self.pause(f"{ACCOUNT_FAULTS.get(fault.kind, 'its daily quota is used up')}: {_words(fault)}")

    def asked_to_wait(self, fault: Fault, seconds: float) -> None:
        if seconds > LONGEST_THROTTLE_S:
            self.pause(f"the provider holds it back for more than {LONGEST_THROTTLE_S / 60:g} minutes: {_words(fault)}")

    def should_check(self, fault: Fault, now: float) -> bool:
        """While a model is down, one call at a time sees whether it is back. Pauses it when patience runs out."""
        self._down_since = self._down_since or now
        if fault.kind == "unavailable":
            self.pause(f"it answered before, and is now rejected ({_words(fault)}); a resume asks once more")
        elif not self.replies or now - self._down_since > OUTAGE_PATIENCE_S:
            self.pause(f"the endpoint does not answer ({_words(fault)}); --accept-outage records such calls as failed")
        elif now - self._checked_at >= CHECK_EVERY_S:
            self._checked_at = now
            return True
        return False


class Suspects:
    """Calls that are out of attempts, with no reply yet to any later call: the fault may be the endpoint's."""

    def __init__(self, pending: PendingCalls, health: Health, fail: Callable[[Pending], None]) -> None:
        self.calls: list[Pending] = []
        self._pending, self._health, self._fail = pending, health, fail

    @property
    def suggest_outage(self) -> bool:
        return self._health.is_down or len(self.calls) >= FIRST_CALLS

    def add(self, pending: Pending) -> None:
        pending.epoch = None
        self.calls.append(pending)

    def recount(self) -> int:
        """Without those that a late reply has settled."""
        self.calls = [suspect for suspect in self.calls if suspect.call.id in self._pending]
        return len(self.calls)

    def judge(self, answered_send: float) -> None:
        """A call sent after them got a reply. Many in a row met an outage, and start afresh; a few failed alone."""
        earlier = [suspect for suspect in self.calls if suspect.last_sent_at <= answered_send]
        self.calls = [suspect for suspect in self.calls if suspect.last_sent_at > answered_send]
        for suspect in earlier:
            met_outage = self._health.is_down or (len(earlier) >= FIRST_CALLS and not suspect.was_reset)
            if met_outage or (suspect.fault and suspect.fault.reason == CANNOT_CONNECT):
                suspect.retries, suspect.first_sent_at, suspect.was_reset = None, 0.0, True
                self._pending.wait(suspect)
            else:
                self._fail(suspect)

    def review(self, now: float, take: Callable[[], Call | None], *, has_new_calls: bool) -> None:
        """No other call is out, or about to go. Fail them, or see whether the endpoint is back."""
        fault = self.calls[-1].fault
        assert fault
        if not (self.suggest_outage or has_new_calls) and self._health.replies and fault.reason != CANNOT_CONNECT:
            while self.calls:  # the last few calls of a model that works
                self._fail(self.calls.pop())
        elif self._health.should_check(fault, now):
            # A fresh call if there is one, in case it was the suspects' own content that the server choked on.
            check = self._pending.add(call) if (call := take()) else self.calls.pop(0)
            check.retries = Retries(1)
            self._pending.wait(check)


class Rejections:
    """One model's record with each set of settings. Errors come back faster than replies, so a run of them is only
    held against the settings once every other call in flight has landed."""

    def __init__(self, collection: Collection) -> None:
        self.unconfirmed: dict[bytes, Fault] = {}
        self._collection = collection
        self._keys: dict[tuple[str, int], bytes] = {}
        self._answered: set[bytes] = set()
        self._streaks: Counter[tuple[bytes, str]] = Counter()
        self._confirmed: dict[bytes, Fault] = {}

    def standing(self, call: Call) -> Fault | None:
        return self._confirmed.get(self._key(call)) if self._confirmed else None

    def answered(self, call: Call) -> None:
        key = self._key(call)
        self._answered.add(key)
        if self._streaks:
            self.unconfirmed.pop(key, None)
            for kind in REJECTIONS:
                del self._streaks[key, kind]

    def has_stopped_answering(self, call: Call, fault: Fault) -> bool:
        """Note a rejection. True if settings that used to work are now rejected."""
        key = self._key(call)
        self._streaks[key, fault.kind] += 1
        streak = self._streaks[key, fault.kind]
        if key in self._answered:
            return fault.kind == "unavailable"
        if streak >= REJECTIONS[fault.kind]:
            self.unconfirmed[key] = fault
        return False

    def confirm(self) -> None:
        self._confirmed.update(self.unconfirmed)
        self.unconfirmed.clear()

    def _key(self, call: Call) -> bytes:
        trials = self._collection.stages[call.stage].trials
        place = (call.stage, trials.condition_of(call.trial))
        if (key := self._keys.get(place)) is None:
            key = self._keys[place] = msgspec.json.encode((call.stage, trials.stage.settings(call.model, place[1])))
        return key


def _words(fault: Fault) -> str:
    return fault.detail or fault.reason
