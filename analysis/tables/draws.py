"""The columns that say what was drawn for a trial. They follow from the design, so an unsent trial has them too."""

from collections.abc import Iterator
from typing import Any

from panelrun.analysis.tables.database import Database, private
from panelrun.analysis.tables.sql import literal, quote
from panelrun.study.examples import Examples, listed_ids
from panelrun.study.model import Stage
from panelrun.study.shuffle import Shuffle


def join_draws(database: Database, stage: Stage, item_row: str) -> tuple[str, dict[str, str]]:
    """Joins to a stage's `reading` and `parent`, and SQL for each of its drawn columns, as drawn0, drawn1 and so on."""
    joins, columns = "", list[str]()
    if shuffle := stage.shuffle:
        names = [f"drawn{at}" for at in range(len(shuffle.drawn_columns))]
        if stage.source and stage.source.shuffle:
            columns += (f"parent.{quote(private(name))}" for name in names)
        else:
            if not database.has(table := private(f"orders of {stage.name}")):
                types = {"item_row": "BIGINT", "sample": "BIGINT", **dict.fromkeys(names, "VARCHAR")}
                database.store_rows(table, types, _orders(stage, shuffle))
            joins += f" LEFT JOIN {quote(table)} AS orders"
            joins += f" ON orders.item_row = {item_row} AND orders.sample = reading.sample"
            columns += (f"orders.{name}" for name in names)
    if examples := stage.examples:
        conditions = range(len(stage.conditions))
        counts = {model: [stage.example_count(model, at) for at in conditions] for model in stage.models}
        if not database.has(table := private(f"examples of {stage.name}")):
            rows = _examples(stage, examples, {count for each in counts.values() for count in each})
            database.store_rows(table, {"item_row": "BIGINT", "count": "BIGINT", "ids": "VARCHAR"}, rows)
        cases = " ".join(f"WHEN {literal(model)} THEN {each}[reading.condition + 1]" for model, each in counts.items())
        joins += f" LEFT JOIN {quote(table)} AS examples"
        joins += f" ON examples.item_row = {item_row} AND examples.count = CASE reading.model {cases} END"
        columns.append("examples.ids")
    return joins, {f"drawn{at}": sql for at, sql in enumerate(columns)}


def _orders(stage: Stage, shuffle: Shuffle) -> Iterator[tuple[Any, ...]]:
    for row in range(len(stage.bank)):
        item = stage.bank.row(row)
        for sample in range(1, stage.samples(row) + 1):
            yield row, sample, *shuffle.drawn(shuffle.shown(item, sample))


def _examples(stage: Stage, examples: Examples, counts: set[int]) -> Iterator[tuple[int, int, str]]:
    ids = examples.table.columns["id"]
    for row in range(len(stage.bank)):
        drawn = [ids[example] for example in examples.draw(stage.bank.row(row), max(counts))]
        yield from ((row, count, listed_ids(drawn[:count])) for count in counts)
