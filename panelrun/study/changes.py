"""How two designs differ. Policy reads each `Change`; `change_lines` words them for people."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from panelrun.study.defaults import Defaults, default_differences, resolved_defaults
from panelrun.study.design import Design, Difference, differences, named_tables, resolved_design
from panelrun.study.lock import Change, LockEntry, Parent, TableChecksums
from panelrun.study.model import Study
from panelrun.study.table import Table

MOST_BLOCKS = 5000  # a longer table's rows share checksums, to keep the lock small
MOST_PLACES, MOST_LINES = 5, 8
_DIGITS = 8
_OWN_TO_EACH_STUDY = ("name", "title", "description", "extends")
_BY_CONTENT = re.compile(r".*?(:\w+)? sha256:([0-9a-f]{64})")


def table_checksums(study: Study) -> dict[str, TableChecksums]:
    return {path: _checksums(table, -(-len(table) // MOST_BLOCKS) or 1) for path, table in named_tables(study).items()}


def changes_since(entry: LockEntry, study: Study, defaults: Defaults | None = None) -> list[Change]:
    """Without a checked study's `defaults`, it compares those that are known with none of the study's code run."""
    written = _written(entry.design, resolved_design(study))
    unwritten = changed_defaults(entry.defaults, defaults or resolved_defaults(study), written)
    return located([*written, *unwritten], entry, study)


def changes_between(old: Study, new: Study) -> list[Change]:
    """In what is written. With both studies at hand, a changed table is told cell by cell."""
    before, after = named_tables(old), named_tables(new)
    changes = _written(resolved_design(old), resolved_design(new))
    for change in changes:
        if change.path in before and change.path in after:
            change.where = list(_changed_cells(before[change.path], after[change.path]))
    return changes


def located(changes: list[Change], entry: LockEntry, study: Study) -> list[Change]:
    """With the rows and columns of each table that has changed since the entry."""
    tables = named_tables(study)
    for change in changes:
        if change.path in tables and change.path in entry.tables and not change.by_default:
            change.where = list(_places(entry.tables[change.path], tables[change.path]))
    return changes


def amended(before: LockEntry, after: LockEntry) -> list[Change]:
    """What an amendment must list."""
    written = _written(before.design, after.design)
    if before.format != after.format:
        old, new = (f"those of lock format {entry.format}" for entry in (before, after))
        return [*written, Change("defaults", old, new)]
    return [*written, *changed_defaults(before.defaults, after.defaults, written)]


def changed_defaults(old: Defaults, new: Defaults, written: Sequence[Change] = ()) -> list[Change]:
    """Apart from those in a part of the study whose `written` change is listed already."""
    listed = tuple(f"{change.path}." for change in written)
    return [
        Change(path, before, after, by_default=True)
        for path, before, after in default_differences(old, new)
        if not f"{path}.".startswith(listed)
    ]


def deviations(parent: Parent | None, design: Design) -> list[Change]:
    """From the registration that it extends. The same file reached by another path is no deviation."""
    if parent is None:
        return []
    return [
        Change(path, old, new)
        for path, old, new in differences(parent.design, design)
        if path not in _OWN_TO_EACH_STUDY and not _is_same_file(old, new)
    ]


def change_lines(changes: Sequence[Change]) -> list[str]:
    return [
        line
        for change in changes
        for line in [f"{change.path}: {place}" for place in change.where]
        or [str(Difference(change.name, change.old, change.new))]
    ]


def first_lines(lines: Sequence[str]) -> list[str]:
    return [*lines[:MOST_LINES], *[f"and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)]


def refusal(headline: str, changes: Sequence[Change], advice: str) -> str:
    return "\n".join([f"{headline}:", *(f"  {line}" for line in first_lines(change_lines(changes))), advice])


def _written(old: Design, new: Design) -> list[Change]:
    return [Change(*difference) for difference in differences(old, new)]


def _is_same_file(old: object, new: object) -> bool:
    before, after = (_BY_CONTENT.fullmatch(value) if isinstance(value, str) else None for value in (old, new))
    return bool(before and after and before.groups() == after.groups())


def _checksum(cells: object) -> str:
    return hashlib.sha256(msgspec.json.encode(cells)).hexdigest()[:_DIGITS]


def _checksums(table: Table, rows_per_block: int) -> TableChecksums:
    names = sorted(table.columns)
    rows = zip(*(table.columns[name] for name in names), strict=True)
    columns, blocks = [hashlib.sha256() for _ in names], []
    while block := list(islice(rows, rows_per_block)):
        blocks.append(_checksum(block))
        for digest, cells in zip(columns, zip(*block, strict=True), strict=True):
            digest.update(msgspec.json.encode(cells))
    by_name = {name: digest.hexdigest()[:_DIGITS] for name, digest in zip(names, columns, strict=True)}
    return TableChecksums(len(table), by_name, rows_per_block, "".join(blocks))


def _places(old: TableChecksums, table: Table) -> Iterator[str]:
    new = _checksums(table, size := old.rows_per_block)
    if odd := sorted(old.columns.keys() ^ new.columns.keys()):
        yield from (f"{table.name}: the column {c!r} was {'added' if c in new.columns else 'removed'}" for c in odd)
    if old.rows != new.rows:
        yield f"{table.name}: {old.rows:,} rows became {new.rows:,}"
    if odd:
        return  # every row then differs
    starts = range(0, min(len(old.blocks), len(new.blocks)), _DIGITS)
    rows = [at // _DIGITS * size for at in starts if old.blocks[at : at + _DIGITS] != new.blocks[at : at + _DIGITS]]
    if old.rows != new.rows:
        yield from (f"the first that differs is {_row(table, row, size)}" for row in rows[:1])
        return
    columns = " or ".join(repr(name) for name in new.columns if new.columns[name] != old.columns[name])
    yield from (f"{_row(table, row, size)}, column {columns}, has changed" for row in rows[:MOST_PLACES])
    if len(rows) > MOST_PLACES:
        yield f"{table.name}: further rows have changed"


def _row(table: Table, row: int, size: int) -> str:
    if size > 1:
        return f"{table.place(row)} or one of the next {size - 1}"
    return table.place(row) + (f" (item {table.columns['id'][row]!r})" if "id" in table.columns else "")


def _changed_cells(old: Table, new: Table) -> Iterator[str]:
    for column in sorted(old.columns.keys() ^ new.columns.keys()):
        yield f"{new.name}: the column {column!r} was {'added' if column in new.columns else 'removed'}"
    if len(old) != len(new):
        yield f"{new.name}: {len(old):,} rows became {len(new):,}"
    shared = [column for column in new.columns if column in old.columns]
    shown = 0
    for row in range(min(len(old), len(new))):
        before, after = old.row(row), new.row(row)
        if "id" in shared and before["id"] != after["id"]:  # rows have moved, so those below do not line up
            yield f"{new.place(row)}: item {after['id']!r} stands where {before['id']!r} stood"
            return
        item = f" (item {after['id']!r})" if "id" in shared else ""
        for column in shared:
            if before[column] != after[column]:
                if (shown := shown + 1) > MOST_PLACES:
                    yield f"{new.name}: further cells differ"
                    return
                yield str(Difference(f"{new.place(row)}{item}, column {column!r}", before[column], after[column]))
