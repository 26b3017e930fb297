"""A row that a table gave to a stage, as its prompt and its simulation see it."""

from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import StrictUndefined

LONGEST_LABEL = 100


class Null(StrictUndefined):
    """A cell that a template may test, or give a default, but never print, as "None" or otherwise."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    __repr__ = StrictUndefined.__str__  # as when a list that holds it is printed


def for_prompt(value: Any, name: str = "row") -> Any:
    """Blank text is null too. A whole number prints alike whatever type the other rows gave its column."""
    if isinstance(value, dict):
        return {key: for_prompt(part, f"{name}.{key}") for key, part in value.items()}
    if isinstance(value, list):
        return [for_prompt(part, f"part of {name}") for part in value]
    if value is None or (isinstance(value, str) and (not value or value.isspace())):
        return Null(f"{name} is {'null' if value is None else 'empty'}")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def row_labels(cells: Mapping[str, Any]) -> dict[str, str]:
    """Its short, plain values as text, which are few enough to tell a simulator in a header."""
    plain = {name: for_prompt(value) for name, value in cells.items() if not isinstance(value, list | dict)}
    texts = {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in plain.items()
        if not isinstance(value, Null)
    }
    return {name: text for name, text in texts.items() if len(text) <= LONGEST_LABEL}


def texts_in(value: Any) -> Iterator[str]:
    """With those inside lists and objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts_in(part)
