"""An empty cell that a planned prompt uses is an error, found before any call."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from panelrun.study.draws import ShownItem
from panelrun.study.model import Stage, Study
from panelrun.study.stage import NoPromptError
from panelrun.study.table import first_empty


class _Watched(ShownItem):
    """An item that notes which of its cells are read."""

    def __init__(self, item: Mapping[str, str]) -> None:
        super().__init__(item)
        self.examples = item.examples if isinstance(item, ShownItem) else ()
        self.read: set[str] = set()

    def __getitem__(self, column: str) -> str:
        self.read.add(column)
        return super().__getitem__(column)


def refuse_empty_cells(study: Study, stage: Stage, planned: NDArray[Any]) -> None:
    """`planned` counts the stage's trials by item, and then by the condition and model of each stage in its line."""
    bank, templates = stage.bank, stage.templates.values()
    needed = {column for template in templates for column in template.needed_columns}
    gappy = [bank.columns[column] for column in sorted(needed) if first_empty(bank.columns[column]) is not None]
    if not gappy:
        return
    tested = [bank.columns[column] for column in {column for each in templates for column in each.tested_columns}]
    planned, tried = planned.reshape(len(bank), -1) > 0, set()
    for row, cells in enumerate(zip(*gappy, *tested, strict=True)):
        filled = tuple(bool(cell.strip()) for cell in cells[: len(gappy)])
        # Rows that are alike in these take the same way through a template.
        if all(filled) or (kind := (filled, cells[len(gappy) :], planned[row].tobytes())) in tried:
            continue
        tried.add(kind)
        for case in _cases(study, stage, planned[row]):
            for column in _empty_and_used(stage, bank.row(row), *case):
                raise study.fail(
                    ("stages", stage.name, "prompt"),
                    f"{bank.place(row)}: {column!r} is empty, and the prompt uses it; fill it in, "
                    f"or write {{% if item.{column} %}}…{{% endif %}}",
                )


def _cases(study: Study, stage: Stage, planned: NDArray[np.bool_]) -> Iterator[tuple[str, int, dict[str, str]]]:
    """Each model, condition and set of earlier stages' levels that one item is asked under."""
    line = study.lineage(stage)
    shape = [size for each in line for size in (len(each.conditions), 1 if each.replies else len(each.models))]
    earlier_models = tuple(range(1, len(shape) - 1, 2))
    for *earlier, condition, model in np.argwhere(planned.reshape(shape).any(axis=earlier_models)).tolist():
        conditions = (each.conditions[at] for each, at in zip(line, earlier, strict=False))
        yield stage.models[model], condition, dict(pair for levels in conditions for pair in levels.items())


def _empty_and_used(
    stage: Stage, row: Mapping[str, str], model: str, condition: int, inherited: dict[str, str]
) -> list[str]:
    templates = [stage.templates[place] for place in stage.template_places(model, condition)]
    uses = [use for template in templates for use in template.uses]
    item = _Watched(stage.shown(row, model, condition))
    with suppress(NoPromptError):  # a real parent may hold what this stand-in does not
        stage.render(model, condition, item, {use.attribute or "": "1" for use in uses}, inherited)
    used = item.read | {use.attribute for use in uses if use.always and use.name == "item"}
    return [
        column for each in templates for column in each.needed_columns if column in used and not row[column].strip()
    ]
