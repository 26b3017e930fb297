"""What one model's cache should hold by now, and so which of a call's prefixes get a breakpoint."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from panelrun.providers.caching import MOST_BREAKPOINTS, CacheRules
from panelrun.providers.wire import CacheMarks, Cut, Usage
from panelrun.trials.cache_plan import Planned
from panelrun.trials.stage_state import StageState

SAFE_LIFE = 0.9  # of an entry's
TRUSTED_FOR = 16  # the calls that the vendor's word on hits counts as, beside those that have come back


@dataclass(eq=False, slots=True)
class Entry:
    """One prefix in the provider's cache, as far as we can tell."""

    key: int
    stage: str
    size: int  # characters
    is_common: bool
    left: float  # calls with it that have not been sent
    is_written: bool = False
    used_at: float = 0.0
    leader: str | None = None  # the call that its others wait for
    waiting: deque[Planned] = field(default_factory=deque)


class Breakpoints:
    """Marks a prefix that is there to be read, or whose write enough later calls will repay."""

    def __init__(self, rules: CacheRules) -> None:
        self._rules = rules
        self._only_explicit = CacheMarks(is_explicit=True) if rules.mark == "prompt_cache_breakpoint" else None
        self._entries: dict[int, Entry] = {}
        self._followers: Counter[tuple[str, bool]] = Counter()  # by stage, and whether their prefix is common
        self._rewrites: Counter[tuple[str, bool]] = Counter()
        self._turns: Counter[tuple[str, int, bool]] = Counter()  # by stage and turn, and whether another followed
        self._dialogues: dict[tuple[str, int], tuple[int, bool]] = {}  # each one's turn, and whether that was written

    def entries(self, planned: Planned) -> list[Entry]:
        """Shortest first. A dialogue's later turns have their own."""
        found = []
        for each in planned.prefixes if planned.number not in planned.state.dialogues else ():
            if each.calls > 1 or each.key in self._entries:
                if each.key not in self._entries:
                    self._entries[each.key] = Entry(each.key, planned.state.name, each.size, each.is_common, each.calls)
                found.append(self._entries[each.key])
        return found

    def is_alive(self, entry: Entry, now: float) -> bool:
        return entry.is_written and now - entry.used_at < SAFE_LIFE * self._rules.life

    def is_due(self, entry: Entry, now: float) -> bool:
        """To be written by its next call."""
        return self._repays(entry, entry.left - 1) and not self.is_alive(entry, now)

    def place(self, planned: Planned, now: float) -> tuple[CacheMarks | None, list[Entry]]:
        """For a call that is sent now: its marks, and the entries that it writes or reads."""
        if not (planned.prefixes or planned.turn_ends or planned.key):
            return self._only_explicit if planned.takes_marks else None, []
        rules, entries = self._rules, self.entries(planned)
        used = [each for each in entries if self._is_there(each, now) or self.is_due(each, now)]
        for entry in entries:
            entry.left -= 1
        cuts: dict[Cut, bool] = {}
        if rules.mark and planned.takes_marks:
            turns = self._ends_of_turns(planned) if planned.turn_ends else []
            room = MOST_BREAKPOINTS - len(turns)
            used = used if len(used) <= room else [used[0], *used[1 - room :]]
            keys = {each.key for each in used}
            cuts = {each.cut: each.key in keys for each in planned.prefixes} | dict.fromkeys(turns, True)
        is_explicit = self._only_explicit is not None
        if not (planned.takes_marks and (cuts or planned.key or is_explicit)):
            return None, used
        placed = tuple(replace(cut, is_marked=is_marked) for cut, is_marked in cuts.items())
        return CacheMarks(placed, planned.key, is_explicit), used

    def answered(self, state: StageState, number: int, entries: list[Entry]) -> None:
        """After the reply has been counted."""
        for entry in entries:
            entry.is_written = True
            if entry.left < 1 and not (entry.is_common or entry.waiting):
                self._entries.pop(entry.key, None)
        if dialogue := self._dialogues.get((state.name, number)):
            self._turns[state.name, dialogue[0], goes_on := state.is_open(number)] += 1
            if not goes_on:
                del self._dialogues[state.name, number]

    def followed(self, entry: Entry, usage: Usage, *, writes_more: bool) -> None:
        """By a call that should have read it."""
        if usage.cache_read or usage.cache_write:
            kind = entry.stage, entry.is_common
            self._followers[kind] += 1
            self._rewrites[kind] += not usage.cache_read if writes_more else usage.cache_write > 0

    def _is_there(self, entry: Entry, now: float) -> bool:
        """A batch's calls go before its write is known of, and are all marked as the first was."""
        is_in_batch = self._rules.hits < 1 and entry.used_at > 0 and not entry.is_written
        return (is_in_batch or self.is_alive(entry, now)) and self._repays(entry, math.inf)

    def _repays(self, entry: Entry, readers: float) -> bool:
        """Marks stop where siblings keep finding that their entry is gone."""
        if not self._rules.mark:
            return readers > 0
        kind = entry.stage, entry.is_common
        misses = (self._rewrites[kind] + (1 - self._rules.hits) * TRUSTED_FOR) / (self._followers[kind] + TRUSTED_FOR)
        return readers > 0 and self._rules.repays(readers, 1 - misses)

    def _ends_of_turns(self, planned: Planned) -> list[Cut]:
        """A dialogue reads what its last turn wrote, and writes this one if others have tended to go on from it."""
        state, number = planned.state, planned.number
        turn = state.dialogues[number][1].turns + 1 if number in state.dialogues else 1
        went_on, ended = (self._turns[state.name, turn, goes_on] for goes_on in (True, False))
        chance = (went_on + 1) / (went_on + ended + 1) if turn < state.trials.stage.spec.max_turns else 0
        was_written = self._dialogues.get((state.name, number), (0, False))[1]
        self._dialogues[state.name, number] = turn, (is_written := self._rules.repays(chance, self._rules.hits))
        *before, now = planned.turn_ends
        return before * was_written + [now] * is_written
