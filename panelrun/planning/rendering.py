"""A first stage's prompt that cannot be rendered is an error, found before any call."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from panelrun.study.model import Stage
from panelrun.study.templates import Template, Use


def refuse_failing_prompts(stage: Stage, planned: NDArray[Any]) -> None:
    """`planned` counts trials by item, condition and model. Of prompts that must fare alike, one is rendered."""
    if stage.source or stage.replies or all(template.is_plain for template in stage.templates.values()):
        return
    cases: dict[Hashable, tuple[str, int, list[Template], NDArray[np.bool_]]] = {}
    for condition, index in np.argwhere(planned.any(axis=0)).tolist():
        model = stage.models[index]
        templates = [stage.templates[place] for place in stage.template_places(model, condition).values()]
        kind = *templates, *(_level_kind(stage, condition, each, use) for each in templates for use in each.uses)
        *_, asked = cases.setdefault(kind, (model, condition, templates, np.zeros(len(planned), bool)))
        asked |= planned[:, condition, index] > 0
    for model, condition, templates, asked in cases.values():
        for row in _unlike_rows(stage, templates, np.flatnonzero(asked).tolist()):
            stage.render(model, condition, stage.bank.row(row))


def _blankness(text: str) -> str:
    """All that matters of a value which is only printed: a message may not come out empty."""
    return "x" if text.strip() else text


def _level_kind(stage: Stage, condition: int, template: Template, use: Use) -> str | None:
    if (name := stage.conditions[condition].get(use.name)) is None or (use.name, use.attribute) in template.computed:
        return name
    text = name if use.attribute is None else stage.levels[use.name][name].named.get(use.attribute)
    return text and _blankness(text)


def _unlike_rows(stage: Stage, templates: Sequence[Template], rows: list[int]) -> list[int]:
    read = {use.attribute for each in templates for use in each.uses if use.name == "item"}
    computed = {column for each in templates for name, column in each.computed if name == "item"}
    kinds = [
        map(cells.__getitem__, rows)
        if column in computed or None in read
        else map(_blankness, map(cells.__getitem__, rows))
        for column, cells in stage.bank.columns.items()
        if read & {column, None}
    ]
    first: dict[tuple[str, ...], int] = {}
    for row, *kind in zip(rows, *kinds, strict=True):
        first.setdefault(tuple(kind), row)
    return list(first.values())
