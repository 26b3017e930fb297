"""Every image and PDF that a planned call carries is found, and checked against its model, before any call."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from panelrun.errors import InputError
from panelrun.providers.attachments import check_size
from panelrun.providers.conversations import check_attachments
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import Attachment, Message, Route, Settings
from panelrun.study.attachments import names_by_row
from panelrun.study.base import KeyPath
from panelrun.study.model import Stage, Study

_Case = tuple[KeyPath, tuple[tuple[str, str], ...], int]  # a part, the levels that it reads, and how many examples


def refuse_unfit_attachments(study: Study, stage: Stage, planned: NDArray[Any]) -> None:
    """`planned` counts the stage's trials by item, and then by the condition and model of each stage in its line."""
    cases: dict[_Case, dict[str, NDArray[np.bool_]]] = {}  # by model, the items that it is asked
    for case, model, rows in _planned_parts(study, stage, planned) if stage.attached else ():
        asked = cases.setdefault(case, {})
        asked[model] = rows | asked.get(model, False)
    checked = set()
    for (place, levels, examples), asked in cases.items():
        names = names_by_row(stage, place, {factor: stage.levels[factor][level] for factor, level in levels}, examples)
        for row in np.flatnonzero(np.logical_or.reduce(list(asked.values()))).tolist():
            try:
                for name in names(row):
                    attachment = study.attachments.named(name, stage.attached[place])
                    for model in asked:
                        if (name, model) not in checked and asked[model][row]:
                            checked.add((name, model))
                            _check(study.route(model), name, attachment)
            except InputError:
                raise
            except Exception as error:  # a template can raise whatever Python can
                raise study.fail(place, f"{stage.bank.place(row)}: {error}") from None


def _check(route: Route, name: str, attachment: Attachment) -> None:
    try:
        check_attachments(route, wire_format(route).spelling, Message.of("user", [attachment]), Settings())
        check_size(route, attachment)
    except ValueError as error:
        raise ValueError(f"{name}, for model {route.model!r}: {str(error).removeprefix('prompt: ')}") from None


def _planned_parts(study: Study, stage: Stage, planned: NDArray[Any]) -> Iterator[tuple[_Case, str, NDArray[np.bool_]]]:
    line = study.lineage(stage)
    shape = [size for each in line for size in (len(each.conditions), 1 if each.replies else len(each.models))]
    asked: Any = planned.reshape(-1, *shape).any(axis=tuple(range(2, len(shape), 2)))  # whatever the earlier models
    for *conditions, at in np.argwhere(asked.any(axis=0)).tolist():
        model, rows = stage.models[at], asked[:, *conditions, at]
        chosen = {k: v for each, own in zip(line, conditions, strict=True) for k, v in each.conditions[own].items()}
        for place in stage.attached.keys() & stage.template_places(model, conditions[-1]):
            levels = tuple(pair for pair in chosen.items() if pair[0] in stage.templates[place].names)
            yield (place, levels, stage.example_count(model, conditions[-1])), model, rows
