"""A prompt's turns: from the study's declaration to the messages of one call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, product
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from panelrun.providers.wire import Attachment, Message, Role
from panelrun.study.base import KeyPath
from panelrun.study.draws import ShownItem
from panelrun.study.prompt_schema import AttachmentSpec, Content, MessageSpec, Part, PromptSpec
from panelrun.study.templates import Level, Render, Template

RenderPrompt = Callable[[Mapping[str, str], Mapping[str, Any]], list[Message]]  # from an item and a parent
Attach = Callable[[str, str], Attachment]  # from a name, and `image` or `pdf`
_RenderPart = Callable[[Mapping[str, str], Mapping[str, Any]], str | Attachment]


class Turn(NamedTuple):
    """One message of a prompt, before it is filled in."""

    role: Role
    parts: dict[KeyPath, Part]  # by their place in the study file
    of_example: bool = False  # it is sent once for each example
    example: int = 0  # which one, once the turns are repeated


def written_turns(prompt: PromptSpec, place: KeyPath) -> Iterator[Turn]:
    """`system` and `user` are the short form of two messages."""
    if prompt.system is not None:
        yield _turn("system", prompt.system, (*place, "system"))
    if prompt.user is not None:
        yield _turn("user", prompt.user, (*place, "user"))
    for at, message in enumerate(prompt.messages or ()):
        if isinstance(message, MessageSpec):
            yield _turn(message.role, message.content, (*place, "messages", at, "content"))
            continue
        for step, each in enumerate(message.each_example):
            turn = _turn(each.role, each.content, (*place, "messages", at, "each_example", step, "content"))
            yield turn._replace(of_example=True)


def _turn(role: Role, content: Content, place: KeyPath) -> Turn:
    if isinstance(content, list):
        return Turn(role, {(*place, at): part for at, part in enumerate(content)})
    return Turn(role, {place: content})


def repeated(turns: Sequence[Turn], examples: int) -> list[Turn]:
    """With the examples' turns written out for that many."""
    written: list[Turn] = []
    for of_example, group in groupby(turns, attrgetter("of_example")):
        written += (turn._replace(example=at) for at, turn in product(range(examples), group)) if of_example else group
    return written


def bind(
    turns: Sequence[Turn], templates: Mapping[KeyPath, Template], levels: Mapping[str, Level], attach: Attach
) -> RenderPrompt:
    """The prompt under one condition. A system message or a prefill that comes out empty is left out."""
    bound: list[tuple[Role, list[_RenderPart], bool]] = [
        (
            turn.role,
            [_of_part(_of_example(templates[at].bind(levels), turn), part, attach) for at, part in turn.parts.items()],
            turn.role == "system" or (turn.role == "assistant" and turn is turns[-1]),
        )
        for turn in turns
    ]

    def render(item: Mapping[str, str], parent: Mapping[str, Any]) -> list[Message]:
        messages = []
        for role, parts, is_optional in bound:
            first = parts[0](item, parent)
            if len(parts) == 1 and isinstance(first, str):
                message = Message(role, first)
            else:
                message = Message.of(role, [first, *(part(item, parent) for part in parts[1:])])
            if message.content or message.parts:
                messages.append(message)
            elif not is_optional:
                raise ValueError(f"the {role} message is empty")
        return messages

    return render


def _of_example(render: Render, turn: Turn) -> Render:
    at = turn.example
    return (lambda item, parent: render(cast(ShownItem, item).examples[at], parent)) if turn.of_example else render


def _of_part(render: Render, part: Part, attach: Attach) -> _RenderPart:
    if not isinstance(part, AttachmentSpec):
        return render
    return lambda item, parent: (name := attachment_name(render(item, parent))) and attach(name, part.kind)


def stand_in(name: str, kind: str) -> Attachment:
    """For a check or a rehearsal, which needs no file."""
    if kind == "pdf":
        return Attachment("application/pdf", "0" * 64, 100_000, pages=1)
    return Attachment("image/png", "0" * 64, 100_000, 512, 512)


def attachment_name(rendered: str) -> str:
    """One spelling for each file. Empty if the template chose none, and the attachment is then left out."""
    name = rendered.strip()
    return str(PurePosixPath(name)) if "/" in name and ":" not in name else name


def prefill_of(messages: Sequence[Message]) -> str:
    """The start of its reply that a call puts in the model's mouth, if any."""
    return messages[-1].content if messages[-1].role == "assistant" else ""


def continued(opening: list[Message], later: Sequence[Message]) -> list[Message]:
    """A dialogue as it is sent. A prefill and the reply that went on from it are one turn."""
    if later and (prefill := prefill_of(opening)):
        return [*opening[:-1], replace(later[0], content=prefill + later[0].content), *later[1:]]
    return [*opening, *later]
