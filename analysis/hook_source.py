"""What can be told of a Python hook from its source, without running it."""

import ast
from typing import NamedTuple

from panelrun.study.base import Hook
from panelrun.study.model import Study

_TIDYING = frozenset({"lower", "upper", "casefold", "title", "capitalize"})


class HookSource(NamedTuple):
    texts: frozenset[str]  # its string constants, among which are the tables and columns that it reads
    tidies_text: bool  # it changes letter case


def read_hook(study: Study, hook: Hook) -> HookSource:
    """Of the function and whatever it names in its file; the file's other hooks are no part of it."""
    defined: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(study.files[hook.file]).body:
        stored = (n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        for name in [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else stored:
            defined.setdefault(name, []).append(statement)
    nodes: list[ast.AST] = [ast.Name(hook.function)]
    for node in nodes:
        if isinstance(node, ast.Name):
            nodes += [part for statement in defined.pop(node.id, ()) for part in ast.walk(statement)]
    return HookSource(
        frozenset(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)),
        any(isinstance(node, ast.Attribute) and node.attr in _TIDYING for node in nodes),
    )
