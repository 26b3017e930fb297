"""What a parser gives back: typed values out of pieces of a reply, or the reason why there are none."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from panelrun.study.parsers.schema import FieldSpec

SQL_TYPES = {"text": "VARCHAR", "int": "BIGINT", "float": "DOUBLE", "bool": "BOOLEAN"}

# A lone comma (1,234 or 3,5) means different things to different readers; 1,234,567 and 1,234.5 do not.
_NUMBER = re.compile(
    r"[-+]?(?:(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
    r"|[1-9][0-9]{0,2}(?:(?:,[0-9]{3}){2,}(?:\.[0-9]+)?|,[0-9]{3}\.[0-9]+))"
)
_NOT_APPLICABLE = ("n/a", "na")


class Unparseable(msgspec.Struct, frozen=True):
    """A reply that holds no answer under the study's rule. A Python parser may return one."""

    reason: str  # a stable word, to group failures by
    detail: str = ""


Parsed = dict[str, Any] | Unparseable


class Parser(NamedTuple):
    parse: Callable[[str, Mapping[str, str]], Parsed]  # from a reply's text and its item
    field_types: dict[str, str] | None  # in SQL; None when only the results can tell


def excerpt(value: object) -> str:
    shown = repr(value)
    return shown if len(shown) <= 80 else shown[:79] + "…"


def conflict(first: object, second: object) -> Unparseable:
    return Unparseable("conflicting_answers", f"both {excerpt(first)} and {excerpt(second)}")


def _read_float(text: str) -> float | None:
    text = text.strip().replace("−", "-")
    return number if _NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", ""))) else None


def _read_int(text: str) -> int | None:
    if len(text) < 19 and text.isascii() and text.isdigit():
        return int(text)
    if _read_float(text) is None:
        return None
    exact = Decimal(text.strip().replace("−", "-").replace(",", ""))
    return int(exact) if exact == exact.to_integral_value() and abs(exact) < 2**63 else None


def _read_bool(text: str) -> bool | None:
    return {"true": True, "yes": True, "false": False, "no": False}.get(text.strip().lower())


_READERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "text": (str, "text"),
    "int": (_read_int, "a whole number"),
    "float": (_read_float, "an unambiguous number"),
    "bool": (_read_bool, "true or false"),
}


def field_reader(name: str, spec: FieldSpec) -> Callable[[str], Any]:
    """Gives the value, None for an allowed N/A, or Unparseable. Nothing is clipped or defaulted."""
    convert, wanted = _READERS[spec.type]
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
