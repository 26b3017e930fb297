"""The columns of the design that a simulation can make its replies depend on."""

from collections.abc import Collection, Mapping
from typing import Any

from panelrun.readings import RESERVED_COLUMNS, ROW_ID
from panelrun.study.draws import ShownItem
from panelrun.study.model import Stage, Study
from panelrun.study.shuffle import ORDER


class DesignColumns:
    """The design columns that a simulation may name, called as in the stage's table."""

    def __init__(self, study: Study, stage: Stage, fields: Collection[str]) -> None:
        stages = study.lineage(stage)
        models = study.spec.models
        self.levels: dict[str, Collection[str] | None] = {"model": stage.models}  # None: any value
        for ancestor in stages:
            self.levels |= {factor: list(levels) for factor, levels in ancestor.spec.factors.items()}
        self._shuffle = shuffle = stage.shuffle
        self.levels |= dict.fromkeys(shuffle.drawn_columns, shuffle.labels) | {ORDER: None} if shuffle else {}
        taken = {*RESERVED_COLUMNS, *(name.lower() for name in (*self.levels, *fields))}

        self._item_columns = {"item_id": "id"}
        for column in stage.bank.columns:
            self._item_columns[f"item_{column}" if column in taken else column] = column
        self.levels |= {name: stage.bank.columns[column] for name, column in self._item_columns.items()}

        self._tags = {name: model.tags for name, model in models.items()}
        tags = {tag for model in models.values() for tag in model.tags}
        self._tag_columns = {f"model_{tag}" if tag.lower() in (*taken, *self.levels) else tag: tag for tag in tags}
        self._parent_tag_columns = {f"parent_{tag}": tag for tag in tags if stage.parent}
        for name, tag in (self._tag_columns | self._parent_tag_columns).items():
            self.levels[name] = [model.tags.get(tag, "") for model in models.values()]
        if stage.parent:
            imported = stages[-2].spec.import_ is not None
            self.levels |= {"parent_model": None if imported else stages[-2].models, "parent_sample": None}
        self._row_columns = self._add_row_columns(study, stage.root, taken) if stage.root.table else {}

    def _add_row_columns(self, study: Study, stage: Stage, taken: Collection[str]) -> dict[str, str]:
        from panelrun.analysis.design.row_survey import survey

        rows, columns = survey(study, stage), {}
        authors = sorted({model for each in study.upstream(stage)[:-1] for model in each.models})
        for cell in dict.fromkeys([ROW_ID, *(rows.columns or ())]):
            name = f"row_{cell}" if cell.lower() in (*taken, *self.levels) else cell
            names_authors = rows.examples and all(example[cell] in authors for example in rows.examples)
            columns[name], self.levels[name] = cell, authors if names_authors else None
        return columns

    def of_row(self, row: Mapping[str, str]) -> dict[str, str]:
        return {name: row.get(cell, "") for name, cell in self._row_columns.items()}

    def values(
        self, item: Mapping[str, str], factors: Mapping[str, str], model: str, parent: Mapping[str, Any]
    ) -> dict[str, str]:
        parent_model = parent.get("model", "")
        tags, parent_tags = self._tags.get(model, {}), self._tags.get(parent_model, {})
        drawn = {}
        if self._shuffle and isinstance(item, ShownItem):
            pairs = zip(self._shuffle.drawn_columns, self._shuffle.drawn(item), strict=True)
            drawn, item = {name: value or "" for name, value in pairs}, item.original
        return {
            **drawn,
            **{name: item[column] for name, column in self._item_columns.items()},
            **{name: tags.get(tag, "") for name, tag in self._tag_columns.items()},
            **{name: parent_tags.get(tag, "") for name, tag in self._parent_tag_columns.items()},
            **factors,
            "model": model,
            "parent_model": parent_model,
            "parent_sample": str(parent.get("sample", "")),
        }
