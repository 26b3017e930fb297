"""What a parser gives back: typed values out of pieces of a reply, or the reason why there are none."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from panelrun.providers.wire import TokenLogprob
from panelrun.study.parsers.schema import FieldSpec, ParseSpec
from panelrun.study.parsers.wording import fold

SQL_TYPES = {"text": "VARCHAR", "int": "BIGINT", "float": "DOUBLE", "bool": "BOOLEAN"}

_NOT_APPLICABLE = ("n/a", "na")


class Unparseable(msgspec.Struct, frozen=True):
    """A reply that holds no answer under the study's rule. A Python parser may return one."""

    reason: str  # a stable word, to group failures by
    detail: str = ""


Parsed = dict[str, Any] | Unparseable
Tokens = tuple[TokenLogprob, ...]


class Mention(NamedTuple):
    """A place in a reply's folded text that names an option or a number."""

    start: int
    end: int
    value: Any  # Unparseable for a number that cannot be read
    is_implied: bool = False  # only a sentence gives it as the answer, as in "A day has 24 hours"


class Parser(NamedTuple):
    parse: Callable[[str, Mapping[str, str]], Parsed]  # from a reply's text and its item
    field_types: dict[str, str] | None  # in SQL; None when only the results can tell
    find: Callable[[str], Mention | Unparseable] | None = None  # where the answer stands, if it is one value
    given: Callable[[Tokens], "Parser"] | None = None  # the same parser, with one reply's log-probabilities


def excerpt(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= 80 else shown[:79] + "…"


def conflict(first: object, second: object) -> Unparseable:
    return Unparseable("conflicting_answers", f"both {excerpt(first)} and {excerpt(second)}")


class Notation:
    """How a study's replies write numbers."""

    def __init__(self, thousands: str | None = None, decimal: str | None = None, *, any_script: bool = False) -> None:
        self._decimal = decimal or ("," if thousands == "." else ".")
        self._thousands = thousands or ("," if self._decimal == "." else ".")
        self._fold = fold if any_script else lambda text: text.replace("−", "-")
        mark, point = re.escape(self._thousands), re.escape(self._decimal)
        part = rf"{point}[0-9]+"
        if thousands:  # as in India too: 1,00,000
            grouped = rf"[1-9][0-9]{{0,2}}(?:(?:{mark}[0-9]{{3}})+|(?:{mark}[0-9]{{2}})+{mark}[0-9]{{3}})(?:{part})?"
        else:  # a lone comma (1,234 or 3,5) means different things to different readers; 1,234,567 and 1,234.5 do not
            grouped = rf"[1-9][0-9]{{0,2}}(?:(?:{mark}[0-9]{{3}}){{2,}}(?:{part})?|{mark}[0-9]{{3}}{part})"
        self._number = re.compile(rf"[-+]?(?:(?:[0-9]+(?:{part})?|{part})(?:[eE][-+]?[0-9]{{1,3}})?|{grouped})")

    def exact(self, text: str) -> Decimal | None:
        plain = self._plain(text)
        return None if plain is None else Decimal(plain)

    def real(self, text: str) -> float | None:
        plain = self._plain(text)
        return None if plain is None else float(plain)

    def whole(self, text: str) -> int | None:
        if len(text) < 19 and text.isascii() and text.isdigit():
            return int(text)
        exact = self.exact(text)
        return int(exact) if exact is not None and exact == exact.to_integral_value() and abs(exact) < 2**63 else None

    def _plain(self, text: str) -> str | None:
        if not self._number.fullmatch(text := self._fold(text).strip()):
            return None
        text = text.replace(self._thousands, "").replace(self._decimal, ".")
        return text if math.isfinite(float(text)) else None

    @classmethod
    def of(cls, spec: ParseSpec) -> "Notation":
        return cls(spec.thousands, spec.decimal, any_script=not spec.strict)


def _read_bool(text: str) -> bool | None:
    return {"true": True, "yes": True, "false": False, "no": False}.get(text.strip().lower())


def field_reader(name: str, spec: FieldSpec, notation: Notation) -> Callable[[str], Any]:
    """Gives the value, None for an allowed N/A, or Unparseable. Nothing is clipped or defaulted."""
    readers: dict[str, tuple[Callable[[str], Any], str]] = {
        "text": (str, "text"),
        "int": (notation.whole, "a whole number"),
        "float": (notation.real, "an unambiguous number"),
        "bool": (_read_bool, "true or false"),
    }
    convert, wanted = readers[spec.type]
    if spec.choices:
        choices = {choice.casefold(): choice for choice in spec.choices} | {choice: choice for choice in spec.choices}
        convert = lambda text: choices.get(text.strip()) or choices.get(text.strip().casefold())  # noqa: E731
        wanted = f"one of {', '.join(spec.choices)}"
    low, high, allows_na = spec.min, spec.max, spec.na

    def read(text: str) -> Any:
        if allows_na and text.strip().lower() in _NOT_APPLICABLE:
            return None
        value = convert(text)
        if value is None:
            return Unparseable("invalid_value", f"{name} is {excerpt(text)}, not {wanted}")
        if (low is not None and value < low) or (high is not None and value > high):
            return Unparseable("out_of_range", f"{name} is {value}")
        return value

    return read
