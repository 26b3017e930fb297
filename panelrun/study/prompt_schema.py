"""A stage's prompt, with its examples and its shuffle, as the study file declares them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from panelrun.study import limits
from panelrun.study.base import ONE_OR_MORE, Count, Flag, Identifier, NamedFile, Spec, Text, Texts, by_shape
from panelrun.study.file_schema import FileSource

# Options that speak of others, such as "None of the above" and "Both A and C".
_SPEAKS_OF_OTHERS = (
    r"(?i)\b(all|none|both|neither|any|either)( of)?( the)? (above|below)\b"
    r"|^\s*((both|neither|either|only) )?\(?[a-e]\)?((,| and| or| nor| &)+ \(?[a-e]\)?)+( only| are \w+)?\.?\s*$"
)


class TemplateFile(NamedFile):
    """A prompt template kept in a file of its own."""


TemplateSource = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[TemplateFile, Tag("<file>")],
    by_shape({dict: "<file>", TemplateFile: "<file>"}, "<text>"),
]


class AttachmentSpec(Spec):
    """An image or a PDF. Its template gives a path beside the study, or a cell of a Parquet column that holds one."""

    image: Text | None = None
    pdf: Text | None = None

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if (self.image is None) == (self.pdf is None):
            raise ValueError("give one of `image` and `pdf`; each attachment is an entry of its own in the list")
        return self

    @property
    def kind(self) -> str:
        return "pdf" if self.image is None else "image"


def _part_kind(written: Any) -> str:
    is_attachment = isinstance(written, AttachmentSpec) or (isinstance(written, dict) and "file" not in written)
    return "<attachment>" if is_attachment else "<template>"


Part = Annotated[
    Annotated[TemplateSource, Tag("<template>")] | Annotated[AttachmentSpec, Tag("<attachment>")],
    Discriminator(_part_kind),
]
Content = Annotated[
    Annotated[Part, Tag("<part>")] | Annotated[list[Part], Field(min_length=1), Tag("<parts>")],
    by_shape({list: "<parts>"}, "<part>"),
]


class MessageSpec(Spec):
    role: Literal["system", "user", "assistant"]
    content: Content


class ExampleTurns(Spec):
    """Messages that are repeated for each example. In their templates, `item` is the example."""

    each_example: Annotated[list[MessageSpec], Field(min_length=1)]


def _turn_kind(written: Any) -> str:
    is_block = isinstance(written, ExampleTurns) or (isinstance(written, dict) and not {"role", "content"} & {*written})
    return "<examples>" if is_block else "<message>"


TurnSpec = Annotated[
    Annotated[MessageSpec, Tag("<message>")] | Annotated[ExampleTurns, Tag("<examples>")], Discriminator(_turn_kind)
]


class PromptSpec(Spec):
    """In an override, `messages` replaces every turn, `system` the system message and `user` the last user message.

    There, `system: null` sends no system message.
    """

    system: TemplateSource | None = None
    user: Content | None = None
    messages: Annotated[list[TurnSpec], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _is_a_conversation(self) -> Self:
        if self.messages is None:
            return self
        if short := sorted(self.model_fields_set - {"messages"}):
            raise ValueError(f"`{short[0]}` cannot stand beside `messages`; add it there, with `role: {short[0]}`")
        roles = [each.role if isinstance(each, MessageSpec) else "examples" for each in self.messages]
        if roles.count("examples") > 1:
            raise ValueError("`messages` may have one `each_example`")
        if roles[-1] != "user" and roles[-2:] != ["user", "assistant"]:
            raise ValueError("`messages` must end with a user message, or with one and then an assistant's prefill")
        return self

    @property
    def has_prefill(self) -> bool:
        last = self.messages[-1] if self.messages else None
        return isinstance(last, MessageSpec) and last.role == "assistant"


Items = Annotated[
    Annotated[Annotated[list[dict[str, str]], Field(min_length=1)], Tag("<inline>")]
    | Annotated[FileSource, Tag("<file>")],
    by_shape({list: "<inline>"}, "<file>"),
]
Names = Annotated[list[Text], ONE_OR_MORE]


class ExamplesSpec(Spec):
    """Few-shot examples, drawn for each item."""

    items: Items | None = None  # by default, the stage's own
    count: Annotated[
        Annotated[Count, Field(le=limits.EXAMPLES), Tag("<count>")] | Annotated[Identifier, Tag("<factor>")],
        by_shape({str: "<factor>"}, "<count>"),
    ]
    draw: Literal["each_item", "same", "first"] = "each_item"
    like: Names = Field(default_factory=list)  # an example has the item's value in each of these columns
    unlike: Names = Field(default_factory=list)  # and in none of these


class ShuffleSpec(Spec):
    """Several columns, or one that holds a list, in a seeded order for each item and sample."""

    options: Texts | None = None  # what a reply chooses among, by its label
    columns: Texts | None = None  # any other text, such as documents
    labels: Texts | None = None  # of each position
    field: Names | None = None  # the parsed fields that hold a label
    answer: Names | None = None  # the item's columns that hold one
    answer_from: Literal[0, 1] | None = None  # those hold a position instead, counted from this
    keep: Text | None = _SPEAKS_OF_OTHERS  # a regex: an item with such an option keeps the file's order
    examples: Flag = True

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if self.columns and (stray := sorted(self.model_fields_set - {"columns", "examples"})):
            raise ValueError(f"`{stray[0]}` cannot stand beside `columns`; what has labels goes under `options`")
        names = [name.strip().lower() for name in (*(self.options or self.columns or ()), *(self.answer or ()))]
        if "id" in names or len(set(names)) < len(names):
            raise ValueError("name each column once, and leave out `id`")
        if self.answer_from is not None and not self.answer:
            raise ValueError("`answer_from` needs `answer`, the column that it counts")
        return self
