"""When to stop wasting effort on a model: it is down, out of money, or rejects what the study asks of it."""

from collections import Counter

import msgspec

from panelrun.broker.jobs import Call
from panelrun.providers.wire import Fault
from panelrun.trials.collection import Collection

OUTAGE_PATIENCE_S = 30.0  # for an endpoint that had been answering
PROBE_EVERY_S = 3.0
LONGEST_THROTTLE_S = 600.0
# Rejections in a row, with no reply between, after which the fault is taken to be the model's and not the items'.
REJECTIONS = {"unavailable": 3, "bad_request": 24}

ACCOUNT_FAULTS = {"out_of_money": "the account is out of money", "bad_key": "the key was rejected"}


class Health:
    def __init__(self) -> None:
        self.replies = 0
        self.latest_answered_send = 0.0
        self.paused: str | None = None  # the reason; its calls stay pending until the run is resumed
        self._down_since: float | None = None
        self._probed_at = 0.0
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

    def should_probe(self, fault: Fault, now: float) -> bool:
        """While a model is down, one call at a time sees whether it is back. Pauses it when patience runs out."""
        self._down_since = self._down_since or now
        if fault.kind == "unavailable":
            self.pause(f"it answered before, and is now rejected ({_words(fault)}); a resume asks once more")
        elif not self.replies or now - self._down_since > OUTAGE_PATIENCE_S:
            self.pause(f"the endpoint does not answer ({_words(fault)}); --accept-outage records such calls as failed")
        elif now - self._probed_at >= PROBE_EVERY_S:
            self._probed_at = now
            return True
        return False


class Rejections:
    """One model's record with each set of settings. Errors come back faster than replies, so a run of them is only
    held against the settings once every other call in flight has landed."""

    def __init__(self, collection: Collection) -> None:
        self.on_trial: dict[bytes, Fault] = {}
        self._collection = collection
        self._keys: dict[tuple[str, int], bytes] = {}
        self._answered: set[bytes] = set()
        self._streaks: Counter[tuple[bytes, str]] = Counter()
        self._convicted: dict[bytes, Fault] = {}

    def standing(self, call: Call) -> Fault | None:
        return self._convicted.get(self._key(call)) if self._convicted else None

    def answered(self, call: Call) -> None:
        key = self._key(call)
        self._answered.add(key)
        if self._streaks:
            self.on_trial.pop(key, None)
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
            self.on_trial[key] = fault
        return False

    def convict(self) -> None:
        self._convicted.update(self.on_trial)
        self.on_trial.clear()

    def _key(self, call: Call) -> bytes:
        trials = self._collection.stages[call.stage].trials
        place = (call.stage, trials.condition_of(call.trial))
        if (key := self._keys.get(place)) is None:
            key = self._keys[place] = msgspec.json.encode((call.stage, trials.stage.settings(call.model, place[1])))
        return key


def _words(fault: Fault) -> str:
    return fault.detail or fault.reason
