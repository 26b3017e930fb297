"""An import's files as a table with one reply in each row, wherever the files keep the replies and their models."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace

from panelrun.errors import InputError, suggest
from panelrun.study.file_schema import ImportSource
from panelrun.study.readers.columns import cells_at, root_column, values_at
from panelrun.study.readers.read import read_whole
from panelrun.study.readers.rows import drawn
from panelrun.study.table import ID, Table, column_name

_TEXT, GIVEN = "(text)", "(given)"  # columns of our own, for replies that are reached by a path
_ENDED_EARLY = re.compile(
    r'"(?:finish_?reason|stop_reason|done_reason)": ?"(?:length|max_tokens|content_filter|refusal|safety)"', re.I
)
_OTHER_WAYS = {
    "item_id": "if each row is another item, write `number_rows: true`",
    "model": "if all replies are of one model, write `model: NAME`",
}


def read_replies(source: ImportSource, files: Mapping[str, bytes]) -> tuple[Table, dict[str, str]]:
    """The table, and its column for each role."""
    written = {role: header for role, header in source.roles if header}
    named = source.roles.model_fields_set & written.keys()
    numbered = bool(source.models) and "item_id" not in named  # with the models side by side, a row is an item
    table = read_whole(source, files, key=column_name(written["item_id"]), numbered=numbered)
    if source.id or table.is_numbered or (numbered and "item_id" not in table.columns):
        written["item_id"] = ID
    headers = {role: column_name(header) for role, header in written.items()}
    table = _only(table, source)
    needed = {"item_id": True, "model": not (source.model or source.models), "text": not source.models}
    for role, header in written.items():
        if role in named or needed.get(role):
            _require(table, role, header, role in named)
    if headers["text"] not in table.columns and not source.models:
        if root_column(table, written["finish_reason"]) is None:
            _refuse_unread_endings(table, written["text"])
        table = _with_replies(table, [values_at(table, written["text"])], headers)
    reached = {headers[role]: cells_at(table, written[role]) for role in sorted(named - {"text"})}
    table = _with_models(replace(table, columns=table.columns | reached), source, headers)
    return drawn(table, source.subset, key=headers["item_id"]), headers


def _require(table: Table, role: str, header: str, is_named: bool) -> None:
    if (column := root_column(table, header)) is None:
        other_way = _OTHER_WAYS.get(role) if not is_named else None
        if {"custom_id", "response"} <= table.columns.keys() or {"epoch", "output"} <= table.columns.keys():
            other_way = "for an OpenAI batch or an Inspect log, write `format: openai-batch` or `format: inspect`"
        raise InputError(
            f"{table.name} has no column {column_name(header)!r}; name it with `columns: {{{role}: …}}`, "
            f"and {suggest(column_name(header), table.columns)}" + (f" (or, {other_way})" if other_way else "")
        )
    if column in table.lacking:
        raise InputError(f"{table.lacking[column]} has no column {column!r}, which the other files have")


def _refuse_unread_endings(table: Table, path: str) -> None:
    """A reply inside a vendor's response would pass for complete, though the response says that it is not."""
    for row, cell in enumerate(table.column(root_column(table, path) or path)):
        if found := _ENDED_EARLY.search(cell):
            raise InputError(
                f"{table.place(row)}: this response has {found[0]}, so its reply is not complete; give the path to "
                "that value with `columns: {finish_reason: …}`"
            )


def _with_replies(table: Table, replies: list[list[str | None]], headers: dict[str, str]) -> Table:
    """Each row once for each list of replies. Where nothing stands at a reply's path, the model gave none."""
    if len(replies) > 1:
        table = table.take([row for row in range(len(table)) for _ in replies])
    texts = [text for row in zip(*replies, strict=True) for text in row]
    headers["text"], headers["given"] = _TEXT, GIVEN
    added = {_TEXT: [text or "" for text in texts], GIVEN: ["" if text is None else "true" for text in texts]}
    return replace(table, columns=table.columns | added)


def _with_models(table: Table, source: ImportSource, headers: dict[str, str]) -> Table:
    if not (source.model or source.models or source.format == "openai-batch"):
        return table
    own = set(map(str.strip, table.columns.get(headers["model"], ()))) - {""}
    if (source.model or source.models) and len(own) > 1:
        raise InputError(f"the column 'model' of {table.name} names several models, so the study cannot name them too")
    if source.models:
        if shared := sorted({"finish_reason", "ok"} & table.columns.keys()):
            raise InputError(f"with `models` a row has several replies, so {shared[0]!r} cannot say how each ended")
        replies = [values_at(table, path) for path in source.models.values()]
        # No model's row may show the others' replies as columns of its item.
        roots = {root_column(table, path) for path in source.models.values()} - {headers["item_id"]}
        table = replace(table, columns={name: cells for name, cells in table.columns.items() if name not in roots})
        names = list(source.models) * len(table)
        table = _with_replies(table, replies, headers)
    elif source.model or len(own) == 1:  # a line that failed names no model
        names = [source.model or min(own)] * len(table)
    else:
        return table
    return replace(table, columns=table.columns | {headers["model"]: names})


def _letters(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".")


def _only(table: Table, source: ImportSource) -> Table:
    for header, wanted in sorted(source.only.items()):
        cells = [cell.strip() for cell in cells_at(table, header)]
        present = dict.fromkeys(cells)
        for value in wanted:
            if value not in present:
                raise InputError(f"`only`: no row has {header} {value!r}; {suggest(value, sorted(present)[:50])}")
        spellings = {_letters(value): value for value in wanted}
        for cell in present:
            if cell not in wanted and (meant := spellings.get(_letters(cell))):
                raise InputError(
                    f"{table.place(cells.index(cell))}: `only` would drop this row, whose {header} is {cell!r} "
                    f"and not {meant!r}; spell them alike"
                )
        table = table.take([row for row, cell in enumerate(cells) if cell in wanted])
    return table
