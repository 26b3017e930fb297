"""The prefixes that a stage's calls to one model share, found by rendering prompts and comparing them.

A prefix ends where a group's rows begin to differ, or a factor's levels, a row's samples, or the stages that take one
parent's reply. Each of these rules is applied in all conditions or in none, so no split depends on the condition.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from panelrun.providers.caching import CacheRules
from panelrun.providers.wire import Cut, Route
from panelrun.study.stage import NoPromptError
from panelrun.trials.calls import CallMaker
from panelrun.trials.prefix_groups import WITNESSES, Group, PrefixGroups, Rows
from panelrun.trials.prompt_text import NEAR, PromptText, shared_length
from panelrun.trials.trials import Origin, StageTrials, Trial

FEWEST_BYTES_PER_TOKEN = 3  # too few does no harm: a breakpoint that comes too early is ignored, and costs nothing
_ROWS_SAMPLED, _REMEMBERED = 200, 4096

_Texts = dict[int, PromptText]  # by condition
_Rule = Callable[[Origin, _Texts], dict[int, int]]  # how much of each of a row's prompts is shared


class Prefix(NamedTuple):
    key: int
    size: int  # characters
    cut: Cut
    calls: float  # about how many have it, of those that were still to send; 1 if it is not worth an entry
    is_common: bool


class _End(NamedTuple):
    """Of a group's prefix, in one condition."""

    size: int
    key: int
    share: float  # of the conditions, those with this very prefix


def unlike_any(number: int) -> str:
    return chr(0x4E00 + number % 20_000)


def stand_in(value: Any, number: int, length: int = 1) -> Any:
    """For a reply or a row that is still to come: one of this shape, whose values differ by `number` from the start."""
    if isinstance(value, dict):
        return {name: stand_in(each, number, length) for name, each in value.items()}
    if isinstance(value, list):
        return [stand_in(each, number, length) for each in value]
    if isinstance(value, bool):
        return bool(number % 2)
    if isinstance(value, int | float):
        return value - number % 2
    return unlike_any(number) * length if isinstance(value, str) else value


class SharedPrefixes:
    """One stage's, for one model."""

    def __init__(self, calls: CallMaker, stage: StageTrials, route: Route, rules: CacheRules, rows: Rows) -> None:
        self.stage, self._calls, self._route = stage, calls, route
        self.by_item = False  # the rows are stand-ins for the parents' replies to each item
        self.is_open: Callable[[int], bool] = lambda _: True
        self.peers: list[StageTrials] = []  # other stages with the same parent, whose prompts start as this one's do
        self._planned = cache(
            lambda of: sorted(each for alike in of.conditions_by_settings(route.model) for each in alike)
        )
        self._conditions = self._planned(stage)
        self._sample = rows.sample(_ROWS_SAMPLED)
        sizes = {each: len(text.text) for each, text in self._texts(self._sample[0]).items()}
        text = partial(self._plain_text, max(sizes, key=sizes.__getitem__, default=0))
        longest = max(map(text, self._sample), key=len) or " "
        width = len(longest.encode(errors="replace")) / len(longest)
        self.least = int(rules.least_tokens * FEWEST_BYTES_PER_TOKEN / width)  # characters
        self.groups = PrefixGroups(rows, text, self.least, keeps_many=not rules.has_slots)
        self._is_long = len(longest) >= self.least
        if self._is_long:
            self.groups.find()
        self._rules: list[_Rule] = []
        self._group_ends = lru_cache(_REMEMBERED)(self._ends_of)
        self._remembered = lru_cache(_REMEMBERED)(lambda _: dict[int, tuple[Prefix, ...]]())

    @property
    def shares_within_rows(self) -> bool:
        return bool(self._rules)

    @property
    def is_any(self) -> bool:
        return bool(self._rules or self.groups.all)

    def find_within_rows(self, others: Sequence[StageTrials] = ()) -> None:
        """Keep the rules that give some sampled prompt a prefix which its groups do not."""
        sample = self._sample[:: len(self._sample) // WITNESSES + 1] if self._is_long or self.by_item else []
        if self.by_item:  # the reply may be long
            sample = [replace(each, parent=stand_in(each.parent, -1, 2 * self.least)) for each in sample[:3]]
        rendered = [(origin, self._texts(origin)) for origin in sample]

        def adds(rule: _Rule) -> bool:
            return any(
                size >= self.least and all(abs(size - end.size) >= NEAR for _, end in self._ends(origin, condition))
                for origin, texts in rendered
                for condition, size in rule(origin, texts).items()
            )

        self.peers = [each for each in others if adds(partial(self._across_stages, [each]))]
        rules: list[_Rule] = [partial(self._across_levels, factor) for factor in self.stage.stage.spec.factors]
        rules += [self._across_samples] * (self.stage.stage.max_samples > 1)
        self._rules = [*filter(adds, rules), *[partial(self._across_stages, self.peers)] * bool(self.peers)]

    def line(self, origin: Origin) -> list[Group]:
        return self.groups.line(origin.item_row if self.by_item else origin.row)

    def of(self, trial: Trial) -> tuple[Prefix, ...]:
        """Shortest first."""
        if not self.is_any:
            return ()
        sample = trial.sample if self.stage.stage.shuffle else 1
        known = self._remembered((trial.origin.row, sample))
        if trial.condition not in known:
            texts = self._texts(trial.origin, sample, None if self._rules else [trial.condition])
            known |= {trial.condition: ()} | self._prefixes(trial.origin, texts)
        return known[trial.condition]

    def text(self, origin: Origin, condition: int, sample: int = 1, of: StageTrials | None = None) -> PromptText | None:
        stage, trial = of or self.stage, Trial(0, origin, condition, self._route.model, sample, 0)
        try:
            messages = self._calls.messages(stage, trial, stage.item(origin.item_row))
        except NoPromptError:  # for a stand-in, or a crossing that is not planned
            return None
        return PromptText(self._route, messages, self._calls.settings(stage, trial)[0])

    def _plain_text(self, condition: int, origin: Origin) -> str:
        return text.text if (text := self.text(origin, condition)) else ""

    def _texts(self, origin: Origin, sample: int = 1, conditions: Sequence[int] | None = None) -> _Texts:
        return {each: text for each in conditions or self._conditions if (text := self.text(origin, each, sample))}

    def _across_levels(self, factor: str, origin: Origin, texts: _Texts) -> dict[int, int]:
        factors = self.stage.stage.spec.factors
        stride = math.prod(map(len, list(factors.values())[list(factors).index(factor) + 1 :]))
        first = {each: each - each // stride % len(factors[factor]) * stride for each in texts}
        alike: dict[int, list[str]] = {}
        for condition, text in texts.items():
            alike.setdefault(first[condition], []).append(text.text)
        sizes = {each: shared_length(levels) for each, levels in alike.items()}
        return {condition: sizes[first[condition]] for condition in texts}

    def _across_samples(self, origin: Origin, texts: _Texts) -> dict[int, int]:
        """Each may show its options in another order."""
        samples = range(1, 1 + min(self.stage.stage.max_samples, WITNESSES)) if self.stage.stage.shuffle else ()
        others = [self._texts(origin, sample) for sample in samples]
        return {
            condition: shared_length([text.text, *(each.get(condition, text).text for each in others or [texts])])
            for condition, text in texts.items()
        }

    def _across_stages(self, others: Sequence[StageTrials], origin: Origin, texts: _Texts) -> dict[int, int]:
        theirs = (self.text(origin, at, of=each) for each in others for at in self._planned(each))
        return dict.fromkeys(texts, shared_length([each.text for each in (*texts.values(), *theirs) if each]))

    def _ends(self, origin: Origin, condition: int) -> Iterator[tuple[Group, _End]]:
        for group in self.line(origin):
            if end := self._group_ends(group, *origin.factors.items()).get(condition):
                yield group, end

    def _ends_of(self, group: Group, *inherited: tuple[str, str]) -> dict[int, _End]:
        rendered = [self._texts(replace(each, factors=dict(inherited))) for each in group.witnesses]
        texts = {condition: text for each in rendered for condition, text in each.items()}
        shared = {at: shared_length([each[at].text for each in rendered if at in each]) for at in texts}
        ends = _boundaries(texts, shared)
        keys = {condition: hash(texts[condition].text[:size]) for condition, size in ends.items()}
        alike = Counter(keys.values())
        return {at: _End(ends[at], key, alike[key] / len(self._conditions)) for at, key in keys.items()}

    def _prefixes(self, origin: Origin, texts: _Texts) -> dict[int, tuple[Prefix, ...]]:
        found: dict[int, dict[int, tuple[float, bool]]] = {condition: {} for condition in texts}
        to_send = Counter(map(self.stage.condition_of, filter(self.is_open, self._numbers(self.stage, origin))))
        in_every_sample = self._across_samples(origin, texts) if self._rules else {}
        for rule in self._rules:
            ends = _boundaries(texts, rule(origin, texts))
            if max(ends.values(), default=0) < self.least:
                continue
            keys = {condition: hash(texts[condition].text[:size]) for condition, size in ends.items()}
            calls: Counter[int] = Counter()
            for condition, key in keys.items():
                calls[key] += to_send[condition] if ends[condition] <= in_every_sample[condition] else 1
            is_last = rule is self._rules[-1]
            elsewhere = sum(len(self._numbers(each, origin)) for each in self.peers) if is_last else 0
            for condition, size in ends.items():
                count = calls[keys[condition]] + elsewhere
                found[condition][size] = max(
                    found[condition].get(size, (0, False)), (count, self.groups.is_common(count))
                )
        for condition, text in texts.items():
            for group, end in self._ends(origin, condition):
                if hash(text.text[: end.size]) == end.key:  # a row may be unlike its group's witnesses
                    found[condition][end.size] = group.calls * end.share, group.is_common
        return {condition: tuple(self._nested(text, found[condition])) for condition, text in texts.items()}

    def _numbers(self, stage: StageTrials, origin: Origin) -> list[int]:
        return stage.children(origin, [self._route.model])[self._route.model] if self._rules else []

    def _nested(self, text: PromptText, found: dict[int, tuple[float, bool]]) -> Iterator[Prefix]:
        """A prefix has at least the calls of those that are longer."""
        kept = 0
        for size in text.without_blanks(found):
            longer = [each for other, each in found.items() if other >= size]
            calls = max(count for count, _ in longer) if size >= max(self.least, kept + NEAR) else 1
            kept = size if calls > 1 else kept
            yield Prefix(hash(text.text[:size]), size, text.cut(size), calls, any(common for _, common in longer))


def _boundaries(texts: _Texts, shared: dict[int, int]) -> dict[int, int]:
    """By condition. A message is split in all of them, or in none if that loses little."""
    is_split = any(texts[condition].depth_in_part(size) > NEAR for condition, size in shared.items())
    return {at: texts[at].boundary(size) if is_split else texts[at].end_before(size) for at, size in shared.items()}
