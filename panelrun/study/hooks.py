"""The study's Python functions, such as parsers and protocols. They run from the very bytes that were hashed."""

import copy
import hashlib
import inspect
import math
import symtable
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from traceback import walk_tb
from typing import Any

from panelrun.errors import InputError, suggest
from panelrun.providers.wire import Message, ToolCall
from panelrun.study import limits
from panelrun.study.base import Hook
from panelrun.study.parsers.result import Parsed, Parser, Tokens, Unparseable, excerpt
from panelrun.study.table import Row

TRANSCRIPT = "transcript"  # the column that only a protocol's stage has


def check_hook(hook: Hook, source: bytes) -> None:
    """What can be known without running it."""
    try:
        compile(source, hook.file, "exec", dont_inherit=True)
        symbols = symtable.symtable(source, hook.file, "exec").get_symbols()  # type: ignore[arg-type]
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        place = f"{hook.file}, line {getattr(error, 'lineno', None) or 1}"
        raise InputError(f"{place}: not valid Python: {getattr(error, 'msg', error)}") from None
    defined = [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]
    if hook.function not in defined:
        raise InputError(f"{hook.file} has no function {hook.function!r}; {suggest(hook.function, defined)}")


class Hooks:
    """Runs each of a study's Python files once, when one of its functions is first needed."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._modules: dict[str, types.ModuleType] = {}
        self.is_allowed = True

    def check_allowed(self) -> None:
        if not self.is_allowed:
            raise RuntimeError("this study was opened only to be read; `Run.study` is the one whose code may run")

    def function(self, reference: str) -> Callable[..., Any]:
        self.check_allowed()
        hook = Hook(reference)
        if hook.file not in self._modules:
            self._modules[hook.file] = _execute(hook.file, self._files[hook.file])
        function: object = getattr(self._modules[hook.file], hook.function, None)
        if not callable(function):
            raise InputError(f"{hook.file}: {hook.function!r} is not a function")
        return function


def _execute(file: str, source: bytes) -> types.ModuleType:
    module = types.ModuleType(f"_panelrun_hook_{hashlib.sha256(source).hexdigest()[:16]}")
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    try:
        exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        hint = "; a hook may import installed packages, not files beside it" if isinstance(error, ImportError) else ""
        raise InputError(f"{describe_failure(error, file)}{hint}") from None
    return module


def describe_failure(error: BaseException, file: str) -> str:
    """The exception, at the last line of the hook's file that it passed through."""
    lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    return f"{file}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def python_parser(hook: Hook, hooks: Hooks, taken: Collection[str]) -> Parser:
    """Of `parse(text)` or `parse(text, item)`, with or without `logprobs`. Only a file that cannot be run raises."""
    loaded = cache(lambda: as_parser(hooks.function(hook), hook))

    def parse(text: str, item: Mapping[str, str], tokens: Tokens | None = None) -> Parsed:
        function = loaded()
        try:
            result = function(text, item, tokens)
        except (Exception, SystemExit) as error:
            return raised("parser_raised", error, hook)
        if result is None:
            return Unparseable("no_match", f"{hook} returned None")
        return as_parsed(result, taken, "invalid_parser_result")

    return Parser(parse, None, given=lambda tokens: Parser(partial(parse, tokens=tokens), None))


def as_parser(function: Callable[..., Any], hook: Hook) -> Callable[[str, Mapping[str, str], Tokens | None], Any]:
    named = ["logprobs"] * takes_logprobs(function)
    bare = partial(function, **dict.fromkeys(named))
    if takes(bare, 2):
        return lambda text, item, tokens: function(text, Row(item), **dict.fromkeys(named, tokens))
    if takes(bare, 1):
        return lambda text, _item, tokens: function(text, **dict.fromkeys(named, tokens))
    raise InputError(f"{hook} must take (text) or (text, item), and after those it may take `logprobs`")


def takes_logprobs(function: Callable[..., Any]) -> bool:
    try:
        return "logprobs" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def raised(reason: str, error: BaseException, hook: Hook) -> Unparseable:
    return Unparseable(reason, _clean(describe_failure(error, hook.file)[:300]))


def as_parsed(result: object, taken: Collection[str], invalid: str) -> Parsed:
    """A hook's fields as plain JSON values, none of which takes a (lower-case) column name in `taken`. Anything else
    but its own `Unparseable` gets the reason `invalid`."""
    if isinstance(result, Unparseable):
        return Unparseable(_clean(result.reason), _clean(result.detail))
    try:
        if not isinstance(result, dict):
            raise ValueError(f"a {type(result).__name__} is not a dict of fields")
        fields: dict[str, Any] = _as_json(result, 0)
        names = [name.lower() for name in fields]
        for name in names:
            if name in taken or not name or names.count(name) > 1:
                raise ValueError(f"the table already has a column {name!r}; give the field another name")
    except ValueError as error:
        return Unparseable(invalid, _clean(error))
    return fields


def takes(function: Callable[..., Any], count: int) -> bool:
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*[""] * count)
    except (TypeError, ValueError):
        return False
    # A second parameter with a default, as in `parse(text, strict=True)`, is the item only if it is called so.
    return all(
        name == "item" or signature.parameters[name].default is inspect.Parameter.empty
        for name in list(bound.arguments)[1:]
    )


def _clean(text: object) -> str:
    return str(text).encode(errors="replace").decode()


def _as_json(value: Any, depth: int) -> Any:
    if depth > limits.NESTING:
        raise ValueError(f"nested more than {limits.NESTING} levels deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode().decode()
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [_as_json(entry, depth + 1) for entry in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {_clean(key): _as_json(entry, depth + 1) for key, entry in value.items()}
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _as_json(value.tolist(), depth + 1)
    shown = excerpt(value) if isinstance(value, float) else f"this {type(value).__name__}"
    raise ValueError(f"{shown} cannot be stored as JSON")


@dataclass(frozen=True)
class Dialogue:
    """What a protocol's step function is given after each reply."""

    item: Mapping[str, str]
    factors: Mapping[str, str]  # its ancestors' too
    messages: tuple[Message, ...]  # the last is the model's latest reply
    turns: int = 0  # how many replies there are; the assistant's messages before those were in the prompt

    @property
    def replies(self) -> list[str]:
        return [message.content for message in self.messages if message.role == "assistant"][-self.turns :]

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """Those of the latest reply."""
        return self.messages[-1].tool_calls


# The next user message, or each tool call's result; or the trial's result; or None, to leave that to the parser.
Step = Callable[[Dialogue], str | tuple[str, ...] | Parsed | None]


def protocol_step(hook: Hook, hooks: Hooks, taken: Collection[str]) -> Step:
    """The function answers each of a model's replies. `taken` is as for `as_parsed`."""

    def step(dialogue: Dialogue) -> str | tuple[str, ...] | Parsed | None:
        function = hooks.function(hook)
        try:
            result = function(replace(dialogue, messages=tuple(map(_own_copy, dialogue.messages))))
            if dialogue.tool_calls and isinstance(result, str | list | tuple):
                return _tool_results([result] if isinstance(result, str) else result, len(dialogue.tool_calls))
            if isinstance(result, str):
                result = result.encode().decode()  # half a surrogate pair could not be sent
        except (Exception, SystemExit) as error:
            return raised("protocol_raised", error, hook)
        if isinstance(result, str):
            return result if result.strip() else Unparseable("invalid_protocol_result", "the next message is empty")
        return None if result is None else as_parsed(result, taken, "invalid_protocol_result")

    return step


def _own_copy(message: Message) -> Message:
    """A hook may change a call's arguments, which must not change the record."""
    return copy.deepcopy(message) if message.tool_calls else message


def _tool_results(results: Sequence[Any], calls: int) -> tuple[str, ...] | Unparseable:
    if len(results) != calls or not all(isinstance(each, str) and each.strip() for each in results):
        return Unparseable("invalid_protocol_result", f"the reply makes {calls} tool calls; return a text for each")
    return tuple(each.encode().decode() for each in results)


def check_step(function: Callable[..., Any], hook: Hook) -> None:
    if not takes(function, 1):
        raise InputError(f"{hook} must take (dialogue)")
