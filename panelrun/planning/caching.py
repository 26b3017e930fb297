"""What the cache plan should save in one stage, and long text that the order of its prompt keeps out of the cache."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from panelrun.planning.prompts import PromptSampler
from panelrun.providers.caching import CacheRules, cache_rules
from panelrun.providers.wire import Route
from panelrun.study.rows import texts_in
from panelrun.trials.calls import CallMaker
from panelrun.trials.prefix_groups import Rows
from panelrun.trials.prefixes import FEWEST_BYTES_PER_TOKEN, SharedPrefixes, unlike_any
from panelrun.trials.prompt_text import CHARACTERS_PER_TOKEN, NEAR
from panelrun.trials.trials import Origin, StageTrials, Trial

PROMPTS_COMPARED = 600  # a stage's first, since rows that share a document mostly stand together
_QUOTED = 40  # characters


class CacheForecast(NamedTuple):
    saved_share: float = 0.0  # of the cost of its input
    advice: str | None = None


def cache_forecast(
    stage: StageTrials, route: Route, calls: CallMaker, sampler: PromptSampler, most_bytes: int
) -> CacheForecast:
    """`most_bytes` is the size of its largest sampled request."""
    rules = cache_rules(route)
    if rules is None or most_bytes < FEWEST_BYTES_PER_TOKEN * rules.least_tokens:
        return CacheForecast()
    origins = _origins(stage, route.model, sampler)
    planned = [stage.children(origin, [route.model])[route.model] for origin in origins]
    rows = Rows(np.arange(len(origins)), lambda: np.array([*map(len, planned)]), origins.__getitem__)
    shared = SharedPrefixes(calls, stage, route, rules, rows)
    shared.find_within_rows()
    trials = [stage.trial(number, origin) for origin, own in zip(origins, planned, strict=True) for number in own]
    return _compare(shared, rules, trials[: 8 * PROMPTS_COMPARED])


def _origins(stage: StageTrials, model: str, sampler: PromptSampler) -> list[Origin]:
    """No two are given the same reply or row, though a smoke has only a few."""
    sampled = sampler.sample(stage, model, PROMPTS_COMPARED, from_the_top=True)
    origins = {prompt.trial.origin.crossing: prompt.trial.origin for prompt in sampled}
    found = [replace(origin, row=row) for row, origin in enumerate(origins.values())]
    for origin in found:
        if stage.parent and not stage.parent.is_imported and origin.parent:
            origin.parent = copy(origin.parent)  # of its own class, if it is made of placeholders
            origin.parent["text"] = unlike_any(origin.row) + origin.parent["text"]
        if origin.cells:
            own = {name: unlike_any(origin.row) + cell for name, cell in origin.cells.items() if isinstance(cell, str)}
            origin.cells = origin.cells | own
    return found


def _compare(shared: SharedPrefixes, rules: CacheRules, trials: Sequence[Trial]) -> CacheForecast:
    """As if no entry expired."""
    written: set[int] = set()
    seen: set[tuple[int, int]] = set()
    repeats: Counter[str] = Counter()  # long texts past the cached prefix, by the prompts that have them
    saved = whole = 0.0
    for trial in trials:
        if (text := shared.text(trial.origin, trial.condition, trial.sample)) is None:
            continue
        prefixes = [each for each in shared.of(trial) if rules.repays(each.calls - 1, rules.hits) or not rules.mark]
        prefixes = [each for each in prefixes if each.calls > 1]
        read = max((each.size for each in prefixes if each.key in written), default=0)
        kept = max((each.size for each in prefixes), default=0)
        written.update(each.key for each in prefixes)
        saved += rules.hits * read * (rules.write - rules.read) - kept * (rules.write - 1)
        whole += len(text.text)
        if (trial.origin.row, trial.condition) not in seen:
            seen.add((trial.origin.row, trial.condition))
            across_rows = max(
                (each.size for each in prefixes if each.calls > shared.stage.stage.max_samples), default=0
            )
            rest = text.text[across_rows:]
            repeats.update({each for each in _long_texts(shared.stage, trial.origin) if each in rest})
    advice = _advice(shared.stage.name, repeats, len(seen), CHARACTERS_PER_TOKEN * rules.least_tokens)
    return CacheForecast(max(saved, 0) / (whole or 1), advice if rules.read < 1 or rules.has_slots else None)


def _long_texts(stage: StageTrials, origin: Origin) -> Iterator[str]:
    values = (*stage.stage.texts, *stage.item(origin.item_row).values(), *(origin.parent or {}).values())
    texts = (each.strip() for each in (*values, *texts_in(origin.cells)) if isinstance(each, str))
    return (each for each in texts if len(each) >= NEAR)


def _advice(stage: str, repeats: Counter[str], prompts: int, least: int) -> str | None:
    sizes = {text: len(text) * count for text, count in repeats.items() if count > 1}
    if not sizes or (size := sum(sizes.values()) / prompts) < least:
        return None
    opening = " ".join(max(sizes, key=lambda text: (sizes[text], text))[:_QUOTED].split())
    return (
        f"stages.{stage}.prompt: about {round(size / CHARACTERS_PER_TOKEN, -2):,.0f} tokens that calls share "
        f'("{opening}…") come after text that differs, so no cache can keep them; put them first if the design allows'
    )
