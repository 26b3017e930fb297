"""What a stage's `from` leads to: another stage, or a table and the stages that it reads."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from panelrun.study.schema import PythonTable, StudySpec
from panelrun.study.table import ID, Table


def table_of(spec: StudySpec, stage: str) -> str | None:
    """The table that gives a stage its rows."""
    return name if (name := spec.stages[stage].from_) in spec.tables else None


def parent_of(spec: StudySpec, stage: str) -> str | None:
    return name if (name := spec.stages[stage].from_) in spec.stages else None


def lineage(spec: StudySpec, name: str) -> list[str]:
    """The stages from the first in its line down to this one. A stage from a table begins a line."""
    line = [name]
    while (parent := parent_of(spec, line[0])) is not None:
        line.insert(0, parent)
    return line


def inputs(spec: StudySpec, stage: str) -> list[str]:
    """The stages whose replies give it its rows: its parent, or those that its table reads."""
    if table := table_of(spec, stage):
        return [name for name in names_read(spec, table) if name in spec.stages]
    return list(filter(None, [parent_of(spec, stage)]))


def upstream(spec: StudySpec, stage: str) -> set[str]:
    """The stage, its inputs, theirs, and so on."""
    found, unseen = set(), [stage]
    while unseen:
        if (name := unseen.pop()) not in found:
            found.add(name)
            unseen += inputs(spec, name)
    return found


def names_read(spec: StudySpec, table: str) -> list[str]:
    """The stages, tables and gates that a table reads, directly or through other tables and gates."""
    known = {name.lower(): name for name in (*spec.stages, *spec.tables, *spec.gates)}
    found, unseen = set(), [table]
    while unseen:
        for name in filter(None, (known.get(each.lower()) for each in named_by(spec, unseen.pop()))):
            if name not in found:
                found.add(name)
                unseen.append(name)
    return sorted(found)


def named_by(spec: StudySpec, name: str) -> Sequence[str]:
    """Raises ValueError if its SQL does not parse."""
    if (gate := spec.gates.get(name)) is not None:
        conditions = (sql for sql in (gate.where, gate.require) if sql)
        return [gate.source, *(table for sql in conditions for table in _named_in(f"SELECT 1 WHERE\n{sql}"))]
    table = spec.tables.get(name)
    if isinstance(table, PythonTable):
        return table.reads or [stage for stage in spec.stages if not _follows_a_table(spec, stage)]
    return _named_in(table) if isinstance(table, str) else ()


def _follows_a_table(spec: StudySpec, stage: str) -> bool:
    return table_of(spec, lineage(spec, stage)[0]) is not None


@lru_cache(256)
def _named_in(sql: str) -> tuple[str, ...]:
    import duckdb  # a tenth of a second, which only a study with a stage from a table waits for

    with duckdb.connect(config={"threads": 1}) as connection:
        parsed = json.loads(connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])
    if parsed["error"]:
        raise ValueError(parsed["error_message"] if parsed["error_type"] == "parser" else "write exactly one SELECT")
    return tables_in(parsed["statements"])


def tables_in(tree: Any) -> tuple[str, ...]:
    """The tables that part of DuckDB's syntax tree reads, apart from those that its own WITH clauses define."""
    return tuple(dict.fromkeys(_table_names(tree, frozenset())))


def _table_names(tree: Any, local: frozenset[str]) -> Iterator[str]:
    """The tables that a query reads, apart from those that its own WITH clauses define."""
    if isinstance(tree, list):
        for branch in tree:
            yield from _table_names(branch, local)
    elif isinstance(tree, dict):
        for clause in tree.get("cte_map", {}).get("map", []):
            yield from _table_names(clause["value"], local)
            local |= {clause["key"].lower()}
        if tree.get("type") == "RECURSIVE_CTE_NODE":
            local |= {tree["cte_name"].lower()}
        if tree.get("type") == "BASE_TABLE" and (name := ".".join(tree["qualified_name"]["path"])).lower() not in local:
            yield name
        yield from _table_names([branch for key, branch in tree.items() if key != "cte_map"], local)


def shared_items(banks: Sequence[Table]) -> Table:
    """One row for each item of these banks, with the columns in which no item has two values.

    An import's bank has a row for each reply, so this leaves what it says of the items themselves.
    """
    first = banks[0]
    if all(bank is first for bank in banks) and len(set(first.columns[ID])) == len(first):
        return first
    places: dict[str, int] = {}
    cells: dict[str, dict[str, str]] = {}
    unequal = {ID}
    for bank in banks:
        ids = [item.strip() for item in bank.columns[ID]]
        places |= {item: place for item, place in zip(ids, bank.positions, strict=True) if item not in places}
        for column, own in bank.columns.items():
            by_item = cells.setdefault(column, {})
            if any(by_item.setdefault(item, cell) != cell for item, cell in zip(ids, own, strict=True)):
                unequal.add(column)
    columns: dict[str, Sequence[str]] = {ID: list(places)}
    columns |= {name: [own.get(item, "") for item in places] for name, own in cells.items() if name not in unequal}
    return replace(first, columns=columns, positions=list(places.values()), in_prompts=set(first.in_prompts))
