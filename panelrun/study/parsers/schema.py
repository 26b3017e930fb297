"""`parse:`, as the study file declares it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from panelrun.study.base import SORTED, Flag, Hook, Identifier, Number, Spec, Text, Texts, shorthand

FieldType = Literal["text", "int", "float", "bool"]


class FieldSpec(Spec):
    type: FieldType = "text"
    min: Number | None = None
    max: Number | None = None
    choices: Texts | None = None
    na: Flag = False  # "N/A" or null is an answer, stored as NULL

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.type not in ("int", "float") and (self.min, self.max) != (None, None):
            raise ValueError("`min` and `max` need `type: int` or `type: float`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        if self.choices and self.type != "text":
            raise ValueError("`choices` needs `type: text`")
        return self


class JsonField(FieldSpec):
    key: Texts | None = None  # the way to it through nested objects, when not simply the field's name
    inside: Text | None = None  # where the value is an object, this key of it


class NumberSpec(FieldSpec):
    type: Literal["int", "float"] = "float"
    field: Identifier = "number"
    percent: Flag = False  # the answer is a percentage, so 42% is 42


class ChoiceSpec(Spec):
    options: Texts
    field: Identifier = "choice"


class CodeSpec(Spec):
    languages: Texts
    untagged: Flag = True  # whether a fence that names no language counts
    looks_like: Text | None = None  # a regex for the start of a line of code; lets in unclosed and unfenced code
    separator: str = "\n\n"
    field: Identifier = "code"


_PYTHON = {
    "languages": ["python", "python3", "py"],
    "looks_like": r"import \w|from [\w.]+ import |(async )?def \w+\(|class \w+[(:]",
    "separator": "\n\n# ---\n\n",
}


class LabelsSpec(Spec):
    names: Annotated[dict[Identifier, Texts], Field(min_length=1), SORTED]  # field -> its label and synonyms
    none: Texts = Field(default_factory=lambda: ["NONE"])
    match: Literal["whole_line", "line_start"] = "whole_line"
    other_lines: Literal["unparseable", "ignore"] = "unparseable"
    none_with_labels: Literal["unparseable", "ignore"] = "unparseable"


def _typed(name: str) -> dict[str, Any]:
    return {"type": name}


def _language(name: str) -> dict[str, Any]:
    return _PYTHON if name == "python" else {"languages": [name]}


_KINDS = ("regex", "lines", "choice", "number", "code", "json", "labels", "python")
_WITH_NUMBERS = ("number", "regex", "lines", "json")
_OPTIONS = {
    "types": ("regex", "lines"),
    "search": ("regex",),
    "drop_invalid": ("json",),
    "thousands": _WITH_NUMBERS,
    "decimal": _WITH_NUMBERS,
    "one_token": ("choice", "number"),
}

GroupTypes = dict[str, Annotated[FieldSpec, shorthand(str, _typed, FieldType | FieldSpec)]]
JsonFields = dict[Identifier, Annotated[JsonField, shorthand(str, _typed, FieldType | JsonField)]]


class ParseSpec(Spec):
    regex: Text | None = None
    lines: Texts | None = None
    choice: Annotated[ChoiceSpec, shorthand(list, lambda all: {"options": all}, list[str] | ChoiceSpec)] | None = None
    number: NumberSpec | None = None
    code: Annotated[CodeSpec, shorthand(str, _language, str | CodeSpec)] | None = None
    json_: Annotated[JsonFields, Field(min_length=1), SORTED] | None = Field(None, alias="json")
    labels: LabelsSpec | None = None
    python: Hook | None = None

    types: GroupTypes = Field(default_factory=dict)
    search: Flag = False
    drop_invalid: Flag = False
    strict: Flag = False  # the answer must stand alone, as it was asked for
    after: Text | None = None  # only the text after this marker is read
    boxed: Flag = False  # only what is in \boxed{…} is read
    last: Flag = False  # of several answers the last counts, where they would otherwise have to agree
    thousands: Literal[",", ".", " ", "'"] | None = None
    decimal: Literal[".", ","] | None = None
    one_token: Flag = False  # every answer is a single token for the stage's models, so "1" does not begin "10"

    @property
    def reads_parts(self) -> bool:
        return self.boxed or self.after is not None

    @model_validator(mode="after")
    def _is_one_parser(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, "json_" if kind == "json" else kind) is not None]
        if len(kinds) > 1 or not (kinds or self.reads_parts):
            raise ValueError(f"needs exactly one of {', '.join(_KINDS)}; a number with no options is `number: {{}}`")
        kind = kinds[0] if kinds else "boxed" if self.boxed else "after"
        for option, owners in _OPTIONS.items():
            if option in self.model_fields_set and kind not in owners:
                raise ValueError(f"`{option}` goes with `{'` or `'.join(owners)}`, not `{kind}`")
        has_several = (
            self.search or kind == "code" or kind == "json" or (kind in ("choice", "number") and not self.strict)
        )
        if self.last and not (has_several or self.reads_parts):
            raise ValueError(
                "`last` needs a way to find several answers: add `after`, `boxed` or, to a regex, `search`"
            )
        if self.thousands and self.thousands == self.decimal:
            raise ValueError("`thousands` and `decimal` must differ")
        return self

    @property
    def takes_last_match(self) -> bool:
        """With a marker or a box, `last` chooses among those, and what one of them holds must still be one answer."""
        return self.last and not self.reads_parts
