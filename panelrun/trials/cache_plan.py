"""One model's open trials, in an order that keeps those with a shared prefix together, each with its prefixes."""

import zlib
from collections.abc import Container
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from panelrun.providers.caching import CacheRules, is_set_by_hand
from panelrun.providers.wire import Cut, Route
from panelrun.study.prompt import continued
from panelrun.study.stage import NoPromptError
from panelrun.trials.collection import Collection
from panelrun.trials.prefix_groups import Numbers, Rows
from panelrun.trials.prefixes import Prefix, SharedPrefixes, stand_in
from panelrun.trials.prompt_text import PromptText
from panelrun.trials.stage_state import StageState
from panelrun.trials.trials import Origin, Trial

# OpenAI sends a busy key's calls on to other machines, which lack the entry. Each further key costs one more write.
CALLS_PER_KEY, MOST_KEYS = 400, 32


class Planned(NamedTuple):
    """A trial that has left its stack, and has not been sent."""

    state: StageState
    number: int
    prefixes: tuple[Prefix, ...] = ()
    key: str | None = None  # for the vendor to route by; the same in all conditions
    takes_marks: bool = False
    turn_ends: tuple[Cut, ...] = ()  # of a dialogue's prompt: the last turn's if there was one, and this turn's


class CachePlan:
    """Finds each stage's shared prefixes when its first calls are due, and gives out its trials."""

    def __init__(self, collection: Collection, route: Route, rules: CacheRules) -> None:
        self._collection, self._route, self._rules = collection, route, rules
        self._found: dict[str, SharedPrefixes] = {}
        self._ordered: dict[str, int] = {}  # how much of each stack, from its bottom
        self._latest: Planned | None = None
        self._by_hand: set[str] = set()
        self.has_families()  # now, since a large stage would hold the scheduler up

    @property
    def is_empty(self) -> bool:
        """Every stage that the model may be in is known to share nothing."""
        stages = (each.trials for each in self._collection.stages.values() if self._route.model in each.trials.models)
        return all(
            each.name in self._found and not (self._found[each.name].is_any or each.stage.step) for each in stages
        )

    def has_families(self) -> bool:
        """Some of the calls that are due share a prefix which is not common, and so have to go close together."""
        due = [self._prefixes(state) for state in self._collection.stages.values() if state.has_next(self._route.model)]
        return any(each.shares_within_rows or each.groups.levels for each in due)

    def pop(self, stages: Container[str] | None) -> Planned | None:
        """`stages` are those of a batch's pilot, which stays a random sample."""
        model, regroup = self._route.model, stages is None
        if (state := self._peer(stages) or self._collection.next_stage(model, stages)) is None:
            return None
        shared = self._prefixes(state)
        if shared.is_any and regroup and not shared.by_item:  # parents release their trials together anyway
            self._regroup(state, shared)
        number = state.stacks[model].pop()
        if regroup:
            self._ordered[state.name] = len(state.stacks[model])
        takes_marks = state.name not in self._by_hand
        if not (shared.is_any or state.trials.stage.step):
            self._latest = None
            return Planned(state, number, takes_marks=takes_marks)
        trial = state.trial(number)
        prefixes, key = shared.of(trial), self._key(shared, trial)
        if key:  # each key has its own entries
            prefixes = tuple(
                each._replace(key=hash((each.key, key)), calls=each.calls / self._keys(shared) ** each.is_common)
                for each in prefixes
            )
        ends = self._turn_ends(state, trial) if state.trials.stage.step and self._rules.mark else ()
        self._latest = Planned(state, number, prefixes, key, takes_marks, ends)
        return self._latest

    def _turn_ends(self, state: StageState, trial: Trial) -> tuple[Cut, ...]:
        trials, calls = state.trials, self._collection.calls
        later = state.dialogues[trial.number][0] if trial.number in state.dialogues else []
        try:
            messages = continued(calls.messages(trials, trial, trials.item(trial.origin.item_row)), later)
        except NoPromptError:
            return ()
        text = PromptText(self._route, messages, calls.settings(trials, trial)[0])
        replies = [at for at, message in enumerate(messages) if message.role == "assistant"] if later else []
        ends = (text.end_before(text.start_of(at)) for at in (*replies[-1:], len(messages)))
        return tuple(text.cut(end) for end in ends if end >= self._found[state.name].least)

    def _peer(self, stages: Container[str] | None) -> StageState | None:
        """A stage whose next call is about the same parent as the latest, and starts as it does."""
        if stages is not None or self._latest is None or not (peers := self._found[self._latest.state.name].peers):
            return None
        model, row = self._route.model, self._latest.state.trials.row_of(self._latest.number)
        states = (self._latest.state, *(self._collection.stages[each.name] for each in peers))
        return next((s for s in states if s.has_next(model) and s.trials.row_of(s.stacks[model][-1]) == row), None)

    def _regroup(self, state: StageState, shared: SharedPrefixes) -> None:
        def together(numbers: Numbers) -> Numbers:
            return numbers[shared.groups.together(numbers // state.trials.width, by_row=shared.shares_within_rows)]

        model, ordered = self._route.model, self._ordered.get(state.name, 0)
        if len(state.stacks[model]) > ordered + 2:
            state.reorder(model, ordered, together)
            state.has_next(model)

    def _key(self, shared: SharedPrefixes, trial: Trial) -> str | None:
        """Calls with one key go to one machine, so it follows the widest prefix."""
        if not self._rules.key:
            return None
        line, stage = shared.line(trial.origin), shared.stage
        family = next((f"group {each.number}" for each in line if not each.is_common), f"item {trial.origin.item_row}")
        if line and line[0].is_common:
            family = f"part {zlib.crc32(family.encode()) % self._keys(shared)}"
        return self._collection.calls.cache_key(stage.parent.name if stage.parent else stage.name, family)

    def _keys(self, shared: SharedPrefixes) -> int:
        return min(max(int(shared.groups.calls / CALLS_PER_KEY), 1), MOST_KEYS)

    def _prefixes(self, state: StageState) -> SharedPrefixes:
        if state.name not in self._found:
            trials, model = state.trials, self._route.model
            by_item = bool(trials.parent and not trials.parent.is_imported)
            rows = self._stand_ins(state) if by_item else self._rows(state)
            shared = self._found[state.name] = SharedPrefixes(
                self._collection.calls, trials, self._route, self._rules, rows
            )
            shared.by_item, shared.is_open = by_item, state.is_open
            others = self._collection.stages[trials.parent.name].children if trials.parent else ()
            priority = trials.stage.spec.priority
            others = [each for each in others if each is not state and each.trials.stage.spec.priority == priority]
            shared.find_within_rows([each.trials for each in others if model in (each.roster or ())])
            conditions = (alike[0] for alike in trials.conditions_by_settings(model))
            if any(is_set_by_hand(trials.stage.settings(model, each)) for each in conditions):
                self._by_hand.add(state.name)
        return self._found[state.name]

    def _rows(self, state: StageState) -> Rows:
        """All of a first stage's, so that a resumed run splits its prompts as before."""
        trials, model = state.trials, self._route.model
        if trials.has_origins:
            rows = sorted(state.origins)

            def count() -> Numbers:
                planned = (trials.children(state.origins[row], [model])[model] for row in rows)
                return np.array([sum(map(state.is_open, numbers)) for numbers in planned])

            return Rows(np.array(rows), count, lambda at: state.origins[rows[at]])
        index = trials.models.index(model)
        planned = trials.samples_by_crossing[:, :, index].sum(axis=1)
        done = np.frombuffer(state.done, np.uint8).reshape(*trials.samples_by_crossing.shape, -1)[:, :, index]
        numbers = np.flatnonzero(planned)
        return Rows(
            numbers,
            lambda: (planned - done.sum(axis=(1, 2), dtype=np.int64))[numbers],
            lambda at: Origin(row := int(numbers[at]), row, row),
        )

    def _stand_ins(self, state: StageState) -> Rows:
        """For replies that are still to come: two unlike ones for each item, or one if it has only one."""
        trials, model = state.trials, self._route.model
        assert trials.parent
        first, items = state.trial(state.stacks[model][-1]).origin, len(trials.items)
        calls = trials.samples_by_crossing[:, :, trials.models.index(model)].reshape(items, -1).sum(axis=1)
        parents = trials.parent.samples_by_crossing.reshape(items, -1).sum(axis=1)
        copies = np.minimum(parents, 2) * (calls > 0)
        numbers = np.repeat(np.arange(items), copies)

        def origin(at: int) -> Origin:
            parent, cells = stand_in(first.parent, at), stand_in(first.cells, at)
            return replace(first, item_row=int(numbers[at]), parent=parent, cells=cells)

        return Rows(numbers, lambda: calls[numbers] / copies[numbers], origin)
