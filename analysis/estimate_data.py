"""The columns that an estimate reads: its table's, less what its gates exclude, with a null for each missing answer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from panelrun.analysis.catalog import AnalysisError, Catalog
from panelrun.analysis.database import private
from panelrun.analysis.design.groups import in_groups, silent_groups
from panelrun.analysis.design.non_answers import leaks_here
from panelrun.analysis.design.replies import UNUSABLE, Replies
from panelrun.analysis.design.resolve import OWN_CODE, Resolved, selection_of
from panelrun.analysis.estimators.base import Columns
from panelrun.analysis.results import NOT_ESTIMABLE, GateFinding, Labels
from panelrun.analysis.selection import Selection, fetch
from panelrun.analysis.sql import SqlError, all_of, as_label, quote, quote_all
from panelrun.errors import suggest


class UnsoundError(AnalysisError):
    """The estimate could be computed, but would mislead."""


class EstimateData:
    def __init__(
        self,
        catalog: Catalog,
        name: str,
        found: Resolved,
        excluding: Mapping[str, GateFinding],
        *,
        as_written: bool,
    ) -> None:
        self._catalog, self._name, self._found, self._as_written = catalog, name, found, as_written
        self._path = ("estimates", name)
        gates = catalog.study.spec.gates
        # A floor takes calls out of their stage, so that no join or window can bring their values back.
        self._floors = {g: f for g, f in excluding.items() if gates[g].stage in found.stages and not as_written}
        self._others = {gate: finding for gate, finding in excluding.items() if gate not in self._floors}
        self.hides_missing = False  # there are non-answers that its rows do not show
        self.absent: list[Labels] = []  # `by` groups for which the study's own code got no rows

    @cached_property
    def rows(self) -> Selection:
        rows, catalog = selection_of(self._name, self._found.spec), self._catalog

        def narrowed(_: object) -> Selection:
            own = [catalog.database.syntax.expression(rows.where).sql] if rows.where else []
            kept = [*own, *filter(None, map(self._not_excluded, self._others))]
            return rows._replace(where=all_of(kept)) if len(kept) > len(own) else rows

        return catalog.attempt(self._path, lambda: rows.sources(catalog), narrowed)

    @cached_property
    def complete(self) -> Replies:
        return self._excluded(Replies.complete(self._catalog))

    @cached_property
    def takes_out(self) -> bool:
        """Whether its table must be computed without the calls that should have no value."""
        found, replies = self._found, self._excluded(Replies.of(self._catalog))
        if self._as_written or found.is_direct or not replies.has(found.treatment.missing, found.stages):
            return False
        if found.treatment.leaks or found.treatment.kind == "counted":
            return True
        return found.value is not None and leaks_here(replies, self.rows, found.value, found.treatment)

    def read(self, columns: list[str] | None, *, without_rows: bool = False) -> Columns:
        found, rows, replies = self._found, self.rows, self._excluded(Replies.of(self._catalog))
        if without_rows or self._as_written:
            return fetch(self._catalog, rows, columns, " LIMIT 0" * without_rows)
        has_gaps = replies.has(UNUSABLE, found.stages)
        if problem := found.problem or (has_gaps and not found.treatment.is_mendable and found.leak):
            raise UnsoundError(self._catalog.study, self._path, problem)
        if self.takes_out:
            replies = replies.without(found.treatment.missing, found.stages)
        table = fetch(replies.catalog, rows, columns)
        ancestors = [stage for stage in found.stages if stage != rows.table]
        if not has_gaps or (found.is_direct and not replies.has(UNUSABLE, ancestors)):
            return table
        return self._with_missing(table, replies)

    def _with_missing(self, table: Columns, replies: Replies) -> Columns:
        """A non-answer that the table dropped is still missing, and so is a whole group of them."""
        found, rows, labels = self._found, self.rows, self._found.labels
        if isinstance(found.spec, OWN_CODE):
            silent = silent_groups(replies, self.complete, rows, found.spec.by) if found.spec.by else []
            self.absent = [dict(zip(found.spec.by, group, strict=True)) for group in silent]
            return table
        planned = self.complete.count(rows, labels)
        if found.shows_missing and planned:
            dropped = planned - replies.count(rows, labels)
        else:
            ancestors = {self._catalog.study.stages[stage].parent or "" for stage in found.stages} - {""}
            everything = self._excluded(Replies.of(self._catalog))
            self.hides_missing = everything.has(found.treatment.missing, found.stages) or everything.has(
                UNUSABLE, ancestors
            )
            groups = list(dict.fromkeys([*found.spec.by, *getattr(found.spec, "strata", ())]))
            absent = set(silent_groups(replies, self.complete, rows, groups) if groups else ())
            places = [labels.index(column) for column in groups if column in labels]
            dropped = Counter({r: n for r, n in planned.items() if tuple(r[at] for at in places) in absent})
        if not (added := list(dropped.elements())):
            return table
        cells = dict(zip(labels, zip(*added, strict=True), strict=True))
        return {name: _extended(column, cells.get(name, [None] * len(added))) for name, column in table.items()}

    def _excluded(self, replies: Replies) -> Replies:
        for name, finding in self._floors.items():
            if finding.failed:
                gate = self._catalog.study.spec.gates[name]
                replies = replies.without(in_groups(gate.by, (group.by for group in finding.failed)), [gate.source])
        return replies

    def _not_excluded(self, name: str) -> str | None:
        """SQL that is false for the table's rows in a group that failed this gate."""
        gate, finding, table = self._catalog.study.spec.gates[name], self._others[name], self._found.spec.table
        have = self._catalog.database.columns(table)
        for column in gate.by:
            if column.lower() not in map(str.lower, have):
                raise SqlError(f"{name} excludes by {column!r}, which {table} lacks; {suggest(column, have)}")
        if finding.verdict != NOT_ESTIMABLE and "model" in gate.by and "parent_model" in have:
            judged, stages = self._catalog.need(gate.source).stages, self._catalog.study.stages
            if any(stages[stage].parent in judged for stage in self._catalog.need(table).stages - judged):
                raise SqlError(
                    f"{name} judges the models that {table} calls parent_model, but would exclude by its `model`; "
                    "give the estimate a table with `parent_model AS model`"
                )
        if not finding.failed:
            return None
        group = quote(private("group"))
        same = all_of(
            f"{as_label(f'{group}.{column}')} IS NOT DISTINCT FROM {as_label(f'{quote(table)}.{column}')}"
            for column in quote_all(gate.by)
        )
        return f"NOT EXISTS (FROM {quote(name)} AS {group} WHERE NOT {group}.passed AND {same})"


def _extended(column: NDArray[Any], cells: Sequence[Any]) -> NDArray[Any]:
    if column.dtype == object or any(isinstance(cell, str) for cell in cells):
        return np.array([*column.tolist(), *cells], dtype=object)
    more = np.ma.array([cell or 0 for cell in cells], column.dtype, mask=[cell is None for cell in cells])
    joined: NDArray[Any] = np.ma.concatenate([column, more])  # type: ignore[no-untyped-call]
    return joined
