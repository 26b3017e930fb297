"""What smoke calls measured, and the tokens that this predicts for other prompts."""

from collections.abc import Sequence
from statistics import fmean, linear_regression
from typing import NamedTuple

import msgspec

from panelrun.providers.wire import Message, Usage
from panelrun.readings import Reading

# Ordinary text has fewer characters to a token than this, so the count errs low.
MOST_CHARACTERS_PER_TOKEN = 5
# A server's fixed tokens can be told from the prompt's only if the measured prompts differ this much in length.
LEAST_SPREAD = 1.5


class Measure(msgspec.Struct):
    """One smoke trial with token counts."""

    reading: Reading
    prompt: list[Message]
    turns: list[Usage]
    seconds: float


class SmokeEvidence(msgspec.Struct):
    readings: list[Reading] = []
    measures: list[Measure] = []
    outdated: int = 0  # trials that the study would no longer send as they were
    unreadable: list[str] = []


class InputRule(NamedTuple):
    fixed: float
    per_byte: float

    def tokens(self, prompt_bytes: int) -> float:
        return self.fixed + self.per_byte * prompt_bytes


def input_rule(measures: Sequence[Measure]) -> InputRule:
    sizes = [text_bytes(measure.prompt) for measure in measures]
    tokens = [measure.turns[0].input for measure in measures]
    if max(sizes) >= LEAST_SPREAD * min(sizes):
        per_byte, fixed = linear_regression(sizes, tokens)
        if per_byte >= 0 and fixed >= 0:
            return InputRule(fixed, per_byte)
    return InputRule(0, fmean(tokens) / fmean(sizes))


def text_bytes(messages: Sequence[Message]) -> int:
    return sum(len(message.content.encode(errors="replace")) for message in messages)


def fewest_input_tokens(messages: Sequence[Message]) -> int:
    """With nothing measured. A run of white space can be a single token."""
    return sum(len(" ".join(message.content.split())) for message in messages) // MOST_CHARACTERS_PER_TOKEN
