"""A stage's prompt, as the study file declares it."""

from typing import Annotated, Literal, Self

from pydantic import Field, Tag, model_validator

from panelrun.study.base import NamedFile, Spec, by_shape


class TemplateFile(NamedFile):
    """A prompt template kept in a file of its own."""


TemplateSource = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[TemplateFile, Tag("<file>")],
    by_shape({dict: "<file>", TemplateFile: "<file>"}, "<text>"),
]
Content = Annotated[
    Annotated[TemplateSource, Tag("<part>")] | Annotated[list[TemplateSource], Field(min_length=1), Tag("<parts>")],
    by_shape({list: "<parts>"}, "<part>"),
]


class MessageSpec(Spec):
    role: Literal["system", "user", "assistant"]
    content: Content


class PromptSpec(Spec):
    """In an override, `messages` replaces every turn, `system` the system message and `user` the last user message.

    There, `system: null` sends no system message.
    """

    system: TemplateSource | None = None
    user: Content | None = None
    messages: Annotated[list[MessageSpec], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _is_a_conversation(self) -> Self:
        if self.messages is None:
            return self
        if short := sorted(self.model_fields_set - {"messages"}):
            raise ValueError(f"`{short[0]}` cannot stand beside `messages`; add it there, with `role: {short[0]}`")
        roles = [message.role for message in self.messages]
        if roles[-1] != "user" and roles[-2:] != ["user", "assistant"]:
            raise ValueError("`messages` must end with a user message, or with one and then an assistant's prefill")
        return self
