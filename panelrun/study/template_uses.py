"""What a template reads, and how, found from its syntax tree so that a study can be checked before any call."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from jinja2 import Environment, nodes

from panelrun.study.table import column_name

_FILTERS_FOR_ANY_TEXT = ("upper", "lower", "title", "capitalize", "trim", "tojson")


class Use(NamedTuple):
    """A value that a template reads, such as item.text."""

    name: str
    attribute: str | None
    always: bool  # printed whatever the conditions in the template


@lru_cache(1024)
def record_key(name: str, attribute: str) -> str:
    return column_name(attribute) if name == "item" else attribute


def tested_columns(tree: nodes.Template) -> set[str]:
    """Those that decide which way the template goes, or that have a fallback."""
    tests = [
        node
        for each in tree.find_all((nodes.If, nodes.CondExpr, nodes.For))
        for node in each.iter_child_nodes(only=("test",))
    ]
    tests += [node.left for node in tree.find_all((nodes.Or, nodes.And))]
    tests += [node.node for node in tree.find_all(nodes.Filter) if node.node and node.name in ("default", "d")]
    tests += [node.node for node in tree.find_all(nodes.Assign)]  # it may be tested under its new name
    uses = (use for test in tests for use in uses_in(test, always=False))
    return {use.attribute for use in uses if use.name == "item" and use.attribute}


def computed_uses(node: nodes.Node) -> Iterator[Use]:
    """The values that are more than printed or tested for being empty, and so may make a template raise."""
    children = list(node.iter_child_nodes())
    is_harmless = isinstance(node, nodes.Filter) and node.name in _FILTERS_FOR_ANY_TEXT and len(children) == 1
    if is_harmless or isinstance(node, nodes.Template | nodes.Output | nodes.If):
        for child in children:
            yield from computed_uses(child)
    elif not as_use(node, always=False):
        yield from uses_in(node, always=False)


def columns_taken_for_lists(tree: nodes.Template, of: str = "item") -> list[str]:
    lists: list[nodes.Node | None] = [loop.iter for loop in tree.find_all(nodes.For)]
    lists += [node.node for node in tree.find_all(nodes.Filter) if node.name in ("join", "first", "last")]
    lists += [node.node for node in tree.find_all(nodes.Getitem) if not isinstance(node.arg, nodes.Slice)]
    uses = (as_use(node, always=False) for node in lists if node)
    return [use.attribute for use in uses if use and use.name == of and use.attribute]


def as_use(node: nodes.Node, always: bool) -> Use | None:
    if isinstance(node, nodes.Name):
        return Use(node.name, None, always)
    if isinstance(node, nodes.Getattr) and isinstance(node.node, nodes.Name):
        return Use(node.node.name, record_key(node.node.name, node.attr), always)
    if isinstance(node, nodes.Getitem) and isinstance(node.node, nodes.Name):
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        return Use(node.node.name, record_key(node.node.name, key), always) if isinstance(key, str) else None
    return None


def uses_in(node: nodes.Node, always: bool) -> Iterator[Use]:
    if use := as_use(node, always):
        yield use
        return
    has_fallback = isinstance(node, nodes.Filter) and node.name in ("default", "d")
    passes_on = nodes.Template | nodes.Output | nodes.Filter | nodes.Concat | nodes.Add | nodes.Call | nodes.Getattr
    for child in node.iter_child_nodes():
        yield from uses_in(child, always and isinstance(node, passes_on) and not has_fallback)


def item_and_examples(environment: Environment, source: str, of_example: bool) -> tuple[nodes.Template, nodes.Template]:
    """The template twice, to be analysed: where `item` is only ever the item, and where it is only ever an example."""
    views = environment.parse(source), environment.parse(source)
    for tree, wanted in zip(views, (False, True), strict=True):
        examples = {
            id(name)
            for loop in tree.find_all(nodes.For)
            if any(use.name == "examples" for use in uses_in(loop.iter, False)) and isinstance(loop.target, nodes.Name)
            for name in loop.find_all(nodes.Name)
            if name.name == loop.target.name
        }
        for name in tree.find_all(nodes.Name):
            if id(name) in examples or name.name == "item":
                name.name = "item" if (of_example or id(name) in examples) == wanted else ""
    return views
