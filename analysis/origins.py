"""Which cells of which file, and which of a parser's options, each column of a table is made from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import duckdb

from panelrun.analysis.catalog import Catalog
from panelrun.analysis.database import private
from panelrun.analysis.hook_source import read_hook
from panelrun.analysis.levels import parsed_choices
from panelrun.analysis.misspellings import EQUALITIES, score_sql
from panelrun.analysis.sql import Node, SqlError, conjuncts, literal, quote, walk
from panelrun.analysis.stage_columns import lineage
from panelrun.errors import InputError
from panelrun.study.base import FileSource, Hook
from panelrun.study.model import Stage
from panelrun.study.sql_values import ALWAYS_TEXT
from panelrun.study.table import Table

# These give one of the values of their first argument.
_PICKING = ("any_value", "first", "last", "min", "max", "mode", "arg_min", "arg_max", "lag", "lead", "first_value")
# Through these a label still tells its rows apart.
_KEEPING_LABELS = ("OPERATOR_CAST", "OPERATOR_COALESCE", "CASE_EXPR", "||", "concat", "concat_ws", "format", "row")


@dataclass(frozen=True, eq=False)
class Scan:
    """One reading of a file, or of a parser's options. The two sides of a self-join are two scans."""

    rows: str  # SQL
    file: Table | None = None


@dataclass(frozen=True, eq=False)
class Origin:
    """An expression over one row of a scan, which can therefore be computed before there are replies."""

    scan: Scan | None  # None where only replies or code can tell
    tree: Node = field(default_factory=dict)
    is_whole: bool = True  # it is the column's value in some rows, and not only an input to it
    labels: frozenset[str] = frozenset()  # the scan's columns that it passes on as they are
    filters: tuple[Node, ...] = ()  # what a row of the scan must meet to get this far
    against: tuple["Origin", ...] = ()  # what it is tested for equality with
    key: tuple[Node, ...] = ()  # if rows are grouped or joined by it, all of that key which its scan gives
    unread: frozenset[str] = frozenset()  # the texts in Python code that handles it, which we cannot follow


Origins = list[Origin]
_UNKNOWN = Origin(None)


@dataclass
class Relation:
    columns: dict[str, Origins] = field(default_factory=dict)  # in lower case
    rows: Origins = field(default_factory=list)  # what decides which rows there are
    others: Origins = field(default_factory=lambda: [_UNKNOWN])  # for a column whose name we cannot tell

    def column(self, name: str) -> Origins:
        return self.columns.get(name.lower(), self.others)

    def renamed(self, names: Sequence[str]) -> "Relation":
        new = [*map(str.lower, names), *list(self.columns)[len(names) :]]
        return replace(self, columns=dict(zip(new, self.columns.values(), strict=False)))


@dataclass(frozen=True)
class _Scope:
    sources: Sequence[tuple[str, Relation]] = ()  # by alias, the innermost first
    ctes: Mapping[str, Callable[[], Relation]] = field(default_factory=dict)

    def within(self, sources: Sequence[tuple[str, Relation]]) -> "_Scope":
        return replace(self, sources=[*sources, *self.sources])

    def find(self, names: Sequence[str]) -> Origins:
        *table, column = map(str.lower, names)
        relations = [relation for alias, relation in self.sources if table[-1:] in ([], [alias])]
        for relation in relations:
            if column in relation.columns:
                return relation.columns[column]
        return [origin for relation in relations for origin in relation.others] or [_UNKNOWN]


class Tracer:
    """It errs by naming too many origins. What becomes of a value is then found by running their SQL."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._syntax = catalog, catalog.database.syntax
        self._open: list[str] = []

    def table(self, written: str) -> Relation:
        catalog, spec = self._catalog, self._catalog.study.spec
        if (name := catalog.resolve(written)) in self._open:  # a Python table may hold any name as text
            return Relation()
        self._open.append(name)
        try:
            if name in spec.stages:
                return self._stage(catalog.study.stages[name])
            if name in spec.gates:
                return self._gate(name)
            table = spec.tables.get(name)
            if isinstance(table, str):
                return self._query(self._syntax.query(table).tree, _Scope())
            if table is not None and not isinstance(table, FileSource):
                return self._python(table.python)
            catalog.need(name)
            if table is not None:
                return self._file(private(name), catalog.study.read_table(table))
            banks = [stage for stage in catalog.study.stages.values() if stage.spec.items is not None]
            stage = next((stage for stage in banks if f"{stage.name}_items" == name), banks[0])
            return self._file(catalog.stage_tables.bank(stage.name).name, stage.bank)
        finally:
            self._open.pop()

    def where(self, relation: Relation, sql: str | None, alias: str) -> Relation:
        if not sql:
            return relation
        return self._filtered(relation, [self._syntax.expression(sql).tree], _Scope([(alias.lower(), relation)]))

    def as_key(self, origins: Origins) -> Origins:
        """Marks these as together grouping rows. With an item's id in the key, a file's row for that item is fixed."""
        has_id = any(origin.labels.intersection(ALWAYS_TEXT) for origin in origins)
        keys = []
        for origin in origins:
            if origin.scan and origin.scan.file:
                key = [other.tree for other in origins if other.scan is origin.scan and other.is_whole]
                key += [self._named(name) for name in ALWAYS_TEXT if has_id and name in origin.scan.file.columns]
                keys.append(replace(origin, is_whole=False, key=(origin.tree, *key)))
        return keys

    def _named(self, column: str) -> Node:
        return self._syntax.expression(quote(column)).tree

    def _file(self, stored: str, table: Table) -> Relation:
        scan = Scan(stored, table)
        return Relation({name: [Origin(scan, self._named(name), labels=frozenset([name]))] for name in table.columns})

    def _stage(self, stage: Stage) -> Relation:
        catalog = self._catalog
        bank, names = catalog.stage_tables.columns(stage)
        items = self._file(bank.name, stage.bank).columns
        visible = catalog.stages[stage.name].visible if stage.name in catalog.stages else ()
        columns = {name.lower(): [_UNKNOWN] for name in visible} | {"item_id": items["id"]}
        columns |= {name.lower(): items[own] for own, name in names.item_columns.items()}
        for own, options in parsed_choices(stage).items():
            scan = Scan(f"(SELECT unnest([{', '.join(map(literal, options))}]) AS option)")
            columns[names.fields.get(own, own).lower()] = [Origin(scan, self._named("option"))]
        relation = Relation(columns)
        for name, sql in score_sql(stage.spec).items():
            scope = _Scope([(stage.name.lower(), relation)])
            columns[name.lower()] = self._expression(self._syntax.expression(sql).tree, scope)
        for each in lineage(catalog.study, stage):
            relation = self.where(relation, each.spec.where, each.name)
        return replace(relation, rows=[])  # which calls are planned is the design, not the analysis

    def _gate(self, name: str) -> Relation:
        gate = self._catalog.study.spec.gates[name]
        source = self.where(self.table(gate.source), gate.where, gate.source)
        by = {column.lower(): source.column(column) for column in gate.by}
        groups = _joined(by.values())
        required = self._syntax.expression(gate.require or "true").tree
        inputs = self._expression(required, _Scope([(gate.source.lower(), source)]))
        return Relation(by, [*source.rows, *_inputs(groups), *self.as_key(groups), *_inputs(inputs)])

    def _python(self, hook: Hook) -> Relation:
        """The function is taken to use each table and column that it names, and to compare them with the options."""
        code, made = read_hook(self._catalog.study, hook), Relation()
        for text in sorted(code.texts):
            try:
                source = self.table(text)
            except (InputError, SqlError):
                continue
            made.rows += source.rows
            for column, origins in source.columns.items():
                made.columns.setdefault(column, []).extend(replace(each, unread=code.texts) for each in origins)
        used = _joined(origins for column, origins in made.columns.items() if column in map(str.lower, code.texts))
        options = [] if code.tidies_text else [each for each in used if each.scan and not each.scan.file]
        made.rows += _inputs(compared(used, [*options, _UNKNOWN]))
        # The function may have changed any value, but a column that keeps its name is taken to keep its labels.
        made.columns = {name: [_UNKNOWN, *_inputs(origins, True)] for name, origins in made.columns.items()}
        return made

    def _query(self, node: Node, scope: _Scope) -> Relation:
        for clause in node["cte_map"]["map"]:
            made = partial(self._cte, clause["value"], scope)
            scope = replace(scope, ctes={**scope.ctes, clause["key"].lower(): made})
        if node["type"] == "SELECT_NODE":
            return self._select(node, scope)
        if node["type"] == "RECURSIVE_CTE_NODE":
            first = partial(self._query, node["left"], scope)
            scope = replace(scope, ctes={**scope.ctes, node["cte_name"].lower(): first})
        parts = [self._query(part, scope) for part in node.get("children") or (node["left"], node["right"])]
        if node.get("setop_type") != "UNION_BY_NAME":
            parts = [part.renamed(list(parts[0].columns)) for part in parts]
        names = dict.fromkeys(name for part in parts for name in part.columns)
        columns = {name: _joined(part.column(name) for part in parts) for name in names}
        return Relation(columns, _joined(part.rows for part in parts), _joined(part.others for part in parts))

    def _cte(self, clause: Node, scope: _Scope) -> Relation:
        return self._query(clause["query_node"], scope).renamed(clause["aliases"])

    def _select(self, node: Node, scope: _Scope) -> Relation:
        sources, rows, conditions = self._from(node["from_table"], scope)
        made = Relation(rows=rows, others=_joined(relation.others for _, relation in sources) or [_UNKNOWN])
        scope = scope.within([*sources, ("", made)])
        entries: list[Origins] = []
        groups: list[Origins] = []
        for at, entry in enumerate(node["select_list"]):
            if entry["class"] == "STAR":
                columns = self._star(entry, sources, scope)
            else:
                name = entry["alias"] or entry.get("column_names", [f"#{at}"])[-1]
                columns = {name.lower(): self._expression(entry, scope)}
            made.columns |= {name: origins for name, origins in columns.items() if name not in made.columns}
            entries += columns.values()
            if node["aggregate_handling"] == "FORCE_AGGREGATES" and not any(map(_reads_many_rows, walk(entry))):
                groups += columns.values()
        for group in node["group_expressions"]:
            at = int(group["literal"]["text"]) if group.get("literal", {}).get("kind") == "INTEGER" else 0
            groups += entries[at - 1 : at] if at else [self._expression(group, scope)]
        made.rows += self.as_key(_joined(groups))
        made.rows += _inputs(_joined(self._expression(node[key], scope) for key in ("having", "qualify") if node[key]))
        return self._filtered(made, [*conditions, *filter(None, [node["where_clause"]])], scope)

    def _star(self, star: Node, sources: Sequence[tuple[str, Relation]], scope: _Scope) -> dict[str, Origins]:
        columns: dict[str, Origins] = {}
        for alias, relation in sources:
            if star["relation_name"].lower() in ("", alias):
                columns |= {name: origins for name, origins in relation.columns.items() if name not in columns}
        columns |= {each["key"].lower(): self._expression(each["value"], scope) for each in star["replace_list"]}
        names = {each["key"]["column"].lower(): each["value"].lower() for each in star["rename_list"]}
        excluded = [name.lower() for name in star["exclude_list"]]
        return {names.get(name, name): origins for name, origins in columns.items() if name not in excluded}

    def _from(self, node: Node, scope: _Scope) -> tuple[list[tuple[str, Relation]], Origins, list[Node]]:
        """The sources by alias, what decides their rows, and the conditions that every row meets."""
        if node["type"] == "EMPTY":
            return [], [], []
        if node["type"] == "JOIN":
            return self._join(node, scope)
        if node["type"] == "BASE_TABLE":
            cte = scope.ctes.get(node["table_name"].lower())
            relation = cte() if cte else self.table(node["table_name"])
        elif node["type"] == "SUBQUERY":
            relation = self._query(node["subquery"]["node"], scope)
        elif node["type"] == "PIVOT":
            relation = self._pivot(node, scope)
        else:
            relation = Relation(others=self._inputs_of(node, scope))
        alias = node["alias"] or node.get("table_name", "")
        return [(alias.lower(), relation.renamed(node.get("column_name_alias", ())))], list(relation.rows), []

    def _join(self, node: Node, scope: _Scope) -> tuple[list[tuple[str, Relation]], Origins, list[Node]]:
        left, rows, conditions = self._from(node["left"], scope)
        right, more_rows, more_conditions = self._from(node["right"], scope.within(left))
        shared = node["using_columns"]
        if node["ref_type"] == "NATURAL":
            shared = [name for _, a in left for name in a.columns if any(name in b.columns for _, b in right)]
        pairs = [(_Scope(left).find([name]), _Scope(right).find([name])) for name in shared]
        on = conjuncts(node["condition"]) if node["condition"] else []
        scope = scope.within([*left, *right])
        tests = _joined(
            [*(compared(a, b) + compared(b, a) for a, b in pairs), *(self._expression(c, scope) for c in on)]
        )
        keys = self.as_key([replace(each, is_whole=True, labels=_bare(each)) for each in tests if each.against])
        rows += [*more_rows, *_inputs(each for each in tests if each.against), *keys]
        return [*left, *right], rows, [*conditions, *more_conditions, *(on if node["join_type"] == "INNER" else ())]

    def _pivot(self, node: Node, scope: _Scope) -> Relation:
        sources, rows, _ = self._from(node["source"], scope)
        scope = scope.within(sources)
        columns = {name: origins for _, relation in sources for name, origins in relation.columns.items()}
        made = [self._expression(aggregate, scope) for aggregate in node["aggregates"]]
        for entry in (entry for pivot in node["pivots"] for entry in pivot["entries"] if node["unpivot_names"]):
            listed = entry["star_expr"]
            if listed and listed["class"] == "STAR":
                made += self._star(listed, sources, scope).values()
            else:
                made += (
                    [self._expression(listed, scope)] if listed else [scope.find([v["value"]]) for v in entry["values"]]
                )
        columns |= {name.lower(): _joined(made) for name in node["unpivot_names"]}
        return Relation(columns, rows, _joined(made) if node["aggregates"] else [_UNKNOWN])

    def _filtered(self, relation: Relation, conditions: Iterable[Node], scope: _Scope) -> Relation:
        tests = [self._expression(part, scope) for condition in conditions for part in conjuncts(condition)]
        return Relation(
            {name: _guarded(origins, tests) for name, origins in relation.columns.items()},
            _guarded([*relation.rows, *self._conditions(tests)], tests),
            _guarded(relation.others, tests),
        )

    def _conditions(self, tests: Iterable[Origins]) -> Origins:
        """In a condition, false and NULL are the same."""
        true = self._syntax.expression("true").tree
        return _inputs(
            replace(each, tree=true, filters=(*each.filters, each.tree)) if each.scan and each.is_whole else each
            for each in _joined(tests)
        )

    def _inputs_of(self, node: Any, scope: _Scope) -> Origins:
        return [_UNKNOWN, *_inputs(_joined(self._expression(operand, scope) for operand in _operands(node)))]

    def _expression(self, node: Node, scope: _Scope) -> Origins:
        """None at all for a constant."""
        name = str(node.get("function_name", node["type"])).lower()
        if node["class"] == "COLUMN_REF":
            return scope.find(node["column_names"])
        if node["class"] == "SUBQUERY":
            inner = self._query(node["subquery"]["node"], scope)
            values = _joined(inner.columns.values()) if node["subquery_type"] != "EXISTS" else []
            if node["subquery_type"] == "SCALAR":
                return [*values, *inner.rows]
            outer = self._expression(node["child"], scope) if node["child"] else []
            return [_UNKNOWN, *_inputs([*compared(values, outer), *compared(outer, values)]), *inner.rows]
        if _reads_many_rows(node):
            first = _joined(self._expression(each["expression"], scope) for each in node.get("arguments", ())[:1])
            guard = [self._expression(part, scope) for part in conjuncts(node["filter"])] if node.get("filter") else []
            groups = _joined(self._expression(each, scope) for each in node.get("partitions", ()))
            keys = self.as_key(first if name == "count" and node["distinct"] else groups)
            rest = self._inputs_of([node.get("arguments", [])[1:], node.get("orders")], scope)[1:]
            value = first if name in _PICKING else [_UNKNOWN, *_inputs(first)]
            return _guarded([*value, *keys, *rest, *self._conditions(guard)], guard)
        operands = [(operand, self._expression(operand, scope)) for operand in _operands(node)]
        varying = [(operand, origins) for operand, origins in operands if origins]
        keeps_labels = name in map(str.lower, _KEEPING_LABELS)
        if _of_one_row([origins for _, origins in varying]):
            return [_applied(node, {id(operand): origins[0] for operand, origins in varying}, keeps_labels)]
        if node["class"] == "CASE" and varying:
            return self._case(node, {id(operand): origins for operand, origins in operands})
        if len(varying) == 1:
            [(operand, origins)] = varying
            return [
                _applied(node, {id(operand): each}, keeps_labels)
                if each.scan and each.is_whole
                else replace(each, labels=each.labels if keeps_labels or each.key else frozenset())
                for each in origins
            ]
        parts = [origins for _, origins in varying]
        if name == "operator_coalesce":
            return _joined(parts)
        if parts and (node["type"] in EQUALITIES or name == "nullif"):
            rest = _joined(parts[1:])
            parts = [compared(parts[0], rest), compared(rest, parts[0])]
        return [_UNKNOWN, *_inputs(_joined(parts), keeps_labels)] if parts else []

    def _case(self, node: Node, origins: Mapping[int, Origins]) -> Origins:
        found: Origins = []
        passed: list[Origins] = []
        negation = self._syntax.expression("x IS DISTINCT FROM true").tree
        for check in [*node["case_checks"], {"when_expr": {}, "then_expr": node["else_expr"]}]:
            test = origins.get(id(check["when_expr"]), [])
            then = origins[id(check["then_expr"])] or [_UNKNOWN]
            # `WHEN truth NOT IN (…) THEN NULL` only sets rows aside, but a test for NULL may miss some.
            is_null = check["then_expr"].get("literal", {}).get("kind") == "NULL_LITERAL"
            seeks_null = any(part.get("type") == "OPERATOR_IS_NULL" for part in walk(check["when_expr"]))
            deciding = [] if is_null and _of_one_row([test]) and not seeks_null else self._conditions([test])
            found += _guarded([*_guarded(then, [test]), *deciding], passed)
            passed.append([replace(each, tree=negation | {"left": each.tree}) for each in test])
        return found


def compared(origins: Origins, others: Origins) -> Origins:
    against = tuple(other for other in others if other.is_whole)
    return [replace(each, against=against) if each.is_whole else each for each in origins]


def _joined(lists: Iterable[Origins]) -> Origins:
    return list(dict.fromkeys(origin for origins in lists for origin in origins))


def _inputs(origins: Iterable[Origin], keep_labels: bool = False) -> Origins:
    return [
        replace(each, is_whole=False, labels=each.labels if keep_labels or each.key else frozenset())
        for each in origins
        if each.scan
    ]


def _bare(origin: Origin) -> frozenset[str]:
    return frozenset(origin.tree.get("column_names", ()))


def _guarded(origins: Origins, tests: Sequence[Origins]) -> Origins:
    """A test that one scan settles alone is a filter on that scan's rows."""
    usable = [test[0] for test in tests if _of_one_row([test])]
    return [
        replace(each, filters=(*each.filters, *more))
        if (more := [test.tree for test in usable if test.scan is each.scan])
        else each
        for each in origins
    ]


def _of_one_row(operands: Sequence[Origins]) -> bool:
    return bool(operands) and all(
        len(each) == 1 and each[0].is_whole and each[0].scan and each[0].scan is operands[0][0].scan
        for each in operands
    )


def _operands(tree: Any) -> list[Node]:
    """The expressions right below this one."""
    branches = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    return [
        operand
        for branch in branches
        for operand in ([branch] if isinstance(branch, dict) and "class" in branch else _operands(branch))
    ]


def _applied(node: Node, operands: Mapping[int, Origin], keeps_labels: bool) -> Origin:
    """The expression with these origins in the places of its operands, which are told apart by `id`."""

    def rebuilt(tree: Any) -> Any:
        if id(tree) in operands:
            return operands[id(tree)].tree
        if isinstance(tree, dict):
            return {key: "" if key == "alias" else rebuilt(branch) for key, branch in tree.items()}
        return [rebuilt(branch) for branch in tree] if isinstance(tree, list) else tree

    parts = list(operands.values())
    labels = frozenset(label for part in parts for label in part.labels if keeps_labels)
    return Origin(parts[0].scan, rebuilt(node), labels=labels, filters=parts[0].filters)


def _reads_many_rows(node: Node) -> bool:
    return node.get("class") == "WINDOW" or node.get("function_name", "").lower() in _aggregates()


@cache
def _aggregates() -> frozenset[str]:
    with duckdb.connect() as connection:
        found = connection.execute("SELECT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'")
        return frozenset(["unnest", *(name for (name,) in found.fetchall())])
