"""From the log-probabilities of a reply's tokens to a probability for each option of a `choice` or a `number`."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from panelrun.errors import InputError
from panelrun.providers.wire import Reply, TokenLogprob
from panelrun.study.parsers.result import Mention, Notation, Tokens
from panelrun.study.parsers.schema import ParseSpec
from panelrun.study.parsers.short_answers import undecorated
from panelrun.study.parsers.wording import UNSPACED, Wording, fold

OUTSIDE, MARGIN, WITHHELD = "prob_outside", "prob_margin", "prob_withheld"
UNREADABLE = ("list_too_short", "tokens_do_not_fit")  # reasons to withhold that count against a floor
MOST_VALUES = 101
MOST_SHARED, MOST_HIDDEN = 0.01, 0.2  # of the options' probability; past these, the figures are withheld
_ROUNDING, _LEAST_UNLISTED = 0.02, 1e-9  # a rounded list may sum to a little over 1, and still leave something out
_LEADING = " \t\r\n*_`\"'“„«「『([{$:▁Ġ"  # the last two are some tokenizers' marks for a space
_END_OF_TURN = re.compile(r"(?:<[^<>]++>)?")
_FIRST_PIECE = Wording(rf"[{UNSPACED}]|\p{{L}}+|.")  # a word, or else one digit, sign or character
_MOST_TOKENS = 50  # of one option
_SHORT_WORD = 4  # letters; such a word is one token, so "No" does not start "None"


def answer_tokens(reply: Reply) -> Tokens:
    """Without those of its reasoning, which some servers list too. Empty if they cannot be told apart."""
    tokens, text = reply.logprobs or (), reply.text.strip()
    count = len(tokens)
    while count and _END_OF_TURN.fullmatch(tokens[count - 1].token) and not text.endswith(">"):
        count -= 1
    joined = "".join(each.token for each in tokens[:count])
    start = 0 if not reply.reasoning and joined.lstrip().startswith(text) else joined.rfind(text)
    if start < 0:  # as when a token holds half of a character
        return () if reply.reasoning else tokens
    return tokens[bisect_right(list(accumulate(len(each.token) for each in tokens)), start) :]


def splits_no_numbers(tokens: Iterable[str]) -> bool:
    """A tokenizer takes either one digit at a time or up to three, so one longer number shows which."""
    return any(len(digits := token.strip(_LEADING)) > 1 and digits.isdecimal() for token in tokens)


class _Tally:
    """Where the probability went, along the tokens that the model wrote and one step off them."""

    def __init__(self) -> None:
        self.seen: dict[Any, float] = defaultdict(float)
        self.shared = 0.0  # went to a token that starts several options
        self.unlisted = 0.0
        self.hidden_bound = 0.0  # the most that one unlisted token can have

    def add(self, options: Sequence[Any], probability: float) -> None:
        if len(options) == 1:
            self.seen[options[0]] += probability
        elif options:
            self.shared += probability


class Probabilities:
    """The probability columns of one stage."""

    def __init__(self, spec: ParseSpec) -> None:
        self.field, options = _options(spec)
        self._one_token = spec.one_token
        self._spellings = {_spelling(undecorated(str(option))): option for option in options}
        self.columns = dict(zip(options, _column_names(options), strict=True))
        values = [Notation().real(str(option)) for option in options]
        self.values = {option: value for option, value in zip(options, values, strict=True) if value is not None}
        self.expected = f"expected_{self.field}" if len(self.values) == len(options) else None
        figures = [*self.columns.values(), *filter(None, [self.expected]), OUTSIDE, MARGIN]
        self.field_types = dict.fromkeys(figures, "DOUBLE") | {WITHHELD: "VARCHAR"}

    def starting_alike(self) -> tuple[Any, Any] | None:
        """Two options that a first token may not tell apart, as 1 and 10."""
        seen: dict[str, Any] = {}
        for spelling, option in self._spellings.items():
            start = spelling.split(" ")[0] if self._one_token else "".join(_FIRST_PIECE.forward.findall(spelling)[:1])
            if seen.setdefault(start, option) != option:
                return seen[start], option
        return None

    def withheld(self, reason: str) -> dict[str, Any]:
        return dict.fromkeys(self.field_types) | {WITHHELD: reason}

    def read(self, text: str, answer: Mention, tokens: Tokens) -> dict[str, Any]:
        """`tokens` are those of `text`, in which the parser found `answer`."""
        first = _first_token(text, answer, tokens)
        tally = None if first is None else self._follow(tokens[first:], answer.value, is_first=first == 0)
        if tally is None:
            return self.withheld("tokens_do_not_fit")
        seen = sum(tally.seen.values())
        if tally.shared > MOST_SHARED * (seen + tally.shared):
            return self.withheld("shared_token")
        hidden = [option for option in self.columns if option not in tally.seen]
        most_hidden = min(tally.hidden_bound * len(hidden), tally.unlisted)
        if not seen or most_hidden > MOST_HIDDEN * (seen + most_hidden):
            return self.withheld("list_too_short")
        masses = tally.seen | {option: most_hidden / len(hidden) / 2 for option in hidden}
        figures = self._figures(masses)
        unknown = tally.unlisted + tally.shared
        ends = ((option, tally.seen.get(option, 0) + more) for option in self.columns for more in (0, unknown))
        margin = max(abs(mass / (seen + unknown) - figures[self.columns[option]]) for option, mass in ends)
        return figures | {OUTSIDE: max(1 - seen, 0.0), MARGIN: margin, WITHHELD: None}

    def mapped_back(self, fields: dict[str, Any], original: Callable[[Any], Any]) -> dict[str, Any]:
        """`original` gives the file's option for a label of shuffled ones, or None if none was shown as that."""
        if fields.get(WITHHELD, True):
            return fields
        masses = {own: fields[name] for label, name in self.columns.items() if (own := original(label)) is not None}
        shown = sum(masses.values())
        outside = 1 - (1 - fields[OUTSIDE]) * shown
        return fields | self._figures(masses) | {OUTSIDE: outside, MARGIN: min(fields[MARGIN] / shown, 1.0)}

    def as_shown(self, fields: Mapping[str, Any], original: Callable[[Any], Any]) -> Mapping[str, Any]:
        """The way back from `mapped_back`."""
        if fields.get(WITHHELD, True):
            return fields
        masses = {label: fields[self.columns[own]] for label in self.columns if (own := original(label)) is not None}
        return {**fields, **self._figures(masses)}

    def _figures(self, masses: Mapping[Any, float]) -> dict[str, Any]:
        total = sum(masses.values())
        figures = {name: masses.get(option, 0.0) / total for option, name in self.columns.items()}
        if self.expected:
            figures[self.expected] = sum(self.values[option] * mass for option, mass in masses.items()) / total
        return figures

    def _follow(self, tokens: Tokens, answer: Any, *, is_first: bool) -> _Tally | None:
        """Goes along the answer's tokens until they can be no other option. None if they do not spell it."""
        tally, said, reached = _Tally(), "", 1.0
        options: list[Any] = []
        for token in tokens[:_MOST_TOKENS]:
            listed = [(text, math.exp(logprob)) for text, logprob in _with_own(token)]
            if (total := sum(probability for _, probability in listed)) > 1 + _ROUNDING:
                return None
            unlisted = max(1 - total, _LEAST_UNLISTED)
            least = math.exp(token.top[-1][1]) if token.top else 1.0
            tally.unlisted += reached * unlisted
            tally.hidden_bound = max(tally.hidden_bound, reached * min(least, unlisted))
            pieces = [_spelling(said + ("\n" if _END_OF_TURN.fullmatch(text) else text)) for text, _ in listed]
            for piece, (text, probability) in zip(pieces[1:], listed[1:], strict=True):
                is_word = piece in ("a", "i") and (piece not in self._spellings or (text.islower() and not is_first))
                tally.add([] if is_word else self._started_by(piece, pieces), reached * probability)
            said, reached, options = said + token.token, reached * listed[0][1], self._started_by(pieces[0], pieces)
            if options == [answer]:
                break
        if answer not in options:
            return None
        tally.add(options, reached)
        return tally

    def _started_by(self, piece: str, beside: Sequence[str]) -> list[Any]:
        """The options that an answer which begins so may be. `beside` has all that is listed at the same place."""
        if not piece:
            return []
        whole = [each for each in self._spellings if piece.startswith(each) and _is_boundary(piece[len(each) :])]
        longer = [
            each
            for each in self._spellings
            if each.startswith(piece) and each != piece and self._may_split(each, piece, beside)
        ]
        exact = [max(whole, key=len)] if whole else []
        if longer and exact != [piece.rstrip()]:
            exact = []  # "agree str" is no longer "agree"
        return [self._spellings[each] for each in (*exact, *longer)]

    def _may_split(self, spelling: str, piece: str, beside: Sequence[str]) -> bool:
        """Whether the model may write that option as this piece and then more."""
        if self._one_token or (spelling.isdecimal() and splits_no_numbers(beside)):
            return False
        word = spelling.split()[0]
        if piece in self._spellings and len(piece) < len(word) <= _SHORT_WORD and word.isascii() and word.isalpha():
            return False
        if piece not in self._spellings:  # it can be nothing else
            return True
        return not any(len(other) > len(piece) and spelling.startswith(other) for other in beside)


def _with_own(token: TokenLogprob) -> list[tuple[str, float]]:
    """The token that was written, and then the others that are listed."""
    others = list(token.top)
    alike = [pair for pair in others if pair[0] == token.token]
    if alike:
        others.remove(min(alike, key=lambda pair: abs(pair[1] - token.logprob)))
    return [(token.token, token.logprob), *others]


def _spelling(text: str) -> str:
    return fold(text).lstrip(_LEADING).casefold()


def _is_boundary(rest: str) -> bool:
    return not (rest[:1].isalnum() or re.match(r"[.,]\d|['-]\w", rest)) or rest == "的"


def _first_token(text: str, answer: Mention, tokens: Tokens) -> int | None:
    """The token in which the answer starts, if the tokens spell the text up to its end."""
    folded, pieces = fold(text), [fold(each.token).replace("▁", " ").replace("Ġ", " ") for each in tokens]
    indent = len(folded) - len(folded.lstrip())
    joined = "".join(pieces)
    start = joined.find(folded[indent : answer.end])
    if start < 0 or len(joined[:start].lstrip()) >= max(len(pieces[0]), 1):
        return None
    return bisect_right(list(accumulate(map(len, pieces))), start + answer.start - indent)


def _options(spec: ParseSpec) -> tuple[str, Sequence[Any]]:
    if spec.choice:
        return spec.choice.field, spec.choice.options
    assert spec.number
    low, high = spec.number.min, spec.number.max
    if spec.number.type != "int" or low is None or high is None or not 0 < high - low < MOST_VALUES:
        raise InputError(
            f"with `logprobs`, a number needs a scale of 2 to {MOST_VALUES} whole values, as in `number: "
            "{type: int, min: 1, max: 5}`; or else give this stage `settings: {logprobs: null}`"
        )
    return spec.number.field, range(math.ceil(low), math.floor(high) + 1)


def _column_names(options: Sequence[Any]) -> list[str]:
    def name(option: Any) -> str:
        spelt = re.sub(r"\+", " plus ", re.sub(r"^-|-$", " minus ", fold(str(option)).lower()))
        words = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in spelt).split()
        return "_".join(["prob", *words])

    names = list(map(name, options))
    if len({*names, "prob", OUTSIDE, MARGIN, WITHHELD}) < len(names) + 4:
        return [f"prob_option_{number}" for number in range(1, len(names) + 1)]
    return names
