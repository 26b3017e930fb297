"""No import hides a cycle, whether it is inside a function or only for type checking."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.lab import REPO


def imports():
    folders = [each for each in (REPO / "panelrun").iterdir() if each.is_dir() and each.name != "examples"]
    files = [*(REPO / "panelrun").glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    graph = {}
    for file in files:
        found = graph[".".join(file.relative_to(REPO).with_suffix("").parts)] = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                found.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
            elif isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
    return graph


def test_no_modules_import_each_other():
    graph = imports()
    TopologicalSorter(graph).prepare()
    graph["panelrun.storage.run"].add("panelrun.api.status")
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()
