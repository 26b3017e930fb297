"""Builds a stage's shuffle and examples, and refuses those under which a label could come to mean another option."""

import string
from collections.abc import Collection, Iterable, Sequence

from panelrun.errors import InputError, suggest
from panelrun.study import limits
from panelrun.study.document import Document
from panelrun.study.examples import EXAMPLES, Examples
from panelrun.study.parsers.choices import declared_choices
from panelrun.study.prompt_schema import ShuffleSpec
from panelrun.study.shuffle import LabelFields, Shuffle, bare, labels_among, shown_name
from panelrun.study.stage import Stage
from panelrun.study.table import Table, column_name


def add_draws(stage: Stage, examples: Table | None, seed: int, document: Document) -> None:
    place = ("stages", stage.name)
    parsed = {name.lower() for name in (*(stage.field_types or ()), *stage.spec.scores)}
    with document.blame((*place, "shuffle")):
        stage.shuffle, stage.label_fields = _shuffle(stage, examples, seed)
    with document.blame((*place, "examples")):
        stage.examples = _examples(stage, examples, seed)
    fields = map(shown_name, stage.label_fields.choices) if stage.label_fields else ()
    for name in (*stage.drawn_columns, *fields):
        if name.lower() in parsed:
            raise document.fail(place, f"its table has a column {name!r} for what was drawn; rename the field or score")


def _shuffle(stage: Stage, examples: Table | None, seed: int) -> tuple[Shuffle | None, LabelFields | None]:
    """A stage that follows a shuffled one has the same shuffle, and says only which of its own fields are labels."""
    spec, inherited = stage.spec.shuffle, stage.source.shuffle if stage.source else None
    if inherited:
        if spec and spec.model_fields_set != {"field"}:
            raise InputError(f"this stage shows each item as stage {stage.parent!r} did, so it takes only `field`")
        shuffle, fields = inherited, _fields_of_follower(stage, inherited) if inherited.spec.options else ()
        if examples and _shuffles(shuffle.spec, examples):
            shuffle.check(examples)
    elif spec is None or (stage.root.table and spec.model_fields_set == {"field"} and not spec.field):
        if spec is None:
            _check_against_table(stage)
        return None, None
    elif not (spec.options or spec.columns):
        raise InputError("needs `options`, for what a reply chooses among, or `columns`, for any other text")
    else:
        fields = _fields(stage, spec) if spec.options else ()
        tables = [stage.bank, *([examples] if examples and _shuffles(spec, examples) else [])]
        shuffle = Shuffle(spec, seed, len(_line(stage)) - 1, _labels(stage, spec, fields), tables)
        _check_against_ancestors(stage, shuffle)
    _check_answers(stage, shuffle, examples)
    choices = declared_choices(stage.spec.parse)
    return shuffle, LabelFields(shuffle, {field: choices.get(field, ()) for field in fields}) if fields else None


def _examples(stage: Stage, table: Table | None, seed: int) -> Examples | None:
    spec, shuffle = stage.spec.examples, stage.shuffle
    if spec is None or table is None:
        return None
    if isinstance(spec.count, str):
        if (levels := stage.spec.factors.get(spec.count)) is None:
            raise InputError(
                f"`count` is a number or a factor of this stage; {suggest(spec.count, stage.spec.factors)}"
            )
        for level in levels:
            if not level.isdecimal() or int(level) > limits.EXAMPLES:
                raise InputError(f"the level {level!r} of {spec.count!r} must be a count, up to {limits.EXAMPLES:,}")
    if EXAMPLES in map(str.lower, stage.levels):
        raise InputError(f"a factor is called {EXAMPLES!r} too; give it another name, such as shots")
    if not any(template.uses_examples for template in stage.templates.values()):
        raise InputError("no prompt shows them; add `each_example` to `messages`, or a loop over `examples`")
    read = (_item_columns(stage) & stage.bank.columns.keys()) - {"id", *(shuffle.answers if shuffle else ())}
    shuffled = shuffle if shuffle and _shuffles(shuffle.spec, table) else None
    # What both prompts show identifies a question, unless that is only something that many share, such as a subject.
    shared = read & _example_columns(stage) & table.columns.keys()
    distinct = set(zip(*(table.columns[column] for column in shared), strict=True))
    return Examples(spec, table, stage.bank, seed, shuffled, shared if 2 * len(distinct) > len(table) else read)


def _line(stage: Stage) -> list[Stage]:
    return [*_line(stage.source), stage] if stage.source else [stage]


def _item_columns(stage: Stage) -> set[str]:
    return {use.attribute or "" for each in stage.templates.values() for use in each.uses if use.name == "item"}


def _example_columns(stage: Stage) -> set[str]:
    return {column for template in stage.templates.values() for column in template.example_columns}


def _shuffles(spec: ShuffleSpec, examples: Table) -> bool:
    """Examples that are written out whole have no such columns, and nothing to shuffle."""
    columns = map(column_name, spec.options or spec.columns or ())
    return spec.examples and any(column in examples.columns for column in columns)


def _written_fields(stage: Stage, fields: Sequence[str]) -> Sequence[str]:
    for field in fields:
        if stage.field_types is not None and field not in stage.field_types:
            raise InputError(f"the stage parses no field {field!r}; {suggest(field, stage.field_types)}")
    return fields


def _fields(stage: Stage, spec: ShuffleSpec) -> Sequence[str]:
    if spec.field is not None:
        return _written_fields(stage, spec.field)
    found = [
        field
        for field, choices in declared_choices(stage.spec.parse).items()
        if (_overlap(choices, spec.labels) if spec.labels else labels_among(choices))
    ]
    if len(found) != 1 and stage.field_types != {}:
        raise InputError(
            "cannot tell which parsed field names the chosen option; say so with `field: NAME`, and with `labels` if "
            "those are not A, B, C or 1, 2, 3. If no field names one, write `field: []`"
        )
    return found


def _fields_of_follower(stage: Stage, shuffle: Shuffle) -> Sequence[str]:
    if stage.spec.shuffle and stage.spec.shuffle.field is not None:
        return _written_fields(stage, stage.spec.shuffle.field)
    choices = declared_choices(stage.spec.parse)
    kinds = ("VARCHAR", "BIGINT", "DOUBLE") if bare(shuffle.labels[0]).isdecimal() else ("VARCHAR",)
    # A grade of A, B or C looks just like a choice of A, B or C.
    if stage.field_types is None or any(
        _overlap(choices[field], shuffle.labels) if field in choices else kind in kinds
        for field, kind in stage.field_types.items()
    ):
        raise InputError(
            f"this stage shows the options as stage {stage.parent!r} shuffled them. If its reply names one, write "
            "`shuffle: {field: NAME}`, so that it is mapped back; if not, write `shuffle: {field: []}`"
        )
    return ()


def _overlap(choices: Iterable[str], labels: Iterable[str]) -> bool:
    return not set(map(bare, choices)).isdisjoint(map(bare, labels))


def _labels(stage: Stage, spec: ShuffleSpec, fields: Sequence[str]) -> Sequence[str]:
    field = fields[0] if fields else ""
    choices = declared_choices(stage.spec.parse).get(field)
    if spec.labels or not spec.options:
        for label in spec.labels or ():
            if choices and not _overlap(choices, [label]):
                raise InputError(f"the parser never gives {label!r}, one of the `labels`; {suggest(label, choices)}")
        return spec.labels or ()
    if choices:
        if not (labels := labels_among(choices)):
            raise InputError(f"the values of {field!r} are not A, B, C or 1, 2, 3; list each position's as `labels`")
        return labels
    if (stage.field_types or {}).get(field, "VARCHAR") != "VARCHAR":
        raise InputError(f"{field!r} is a number; say which one names each position, as in `labels: [1, 2, 3]`")
    return string.ascii_uppercase


def _quoted_through_table(stage: Stage) -> list[Stage]:
    """The stages whose replies its prompt may show, as `row`."""
    if not any("row" in template.names for template in stage.templates.values()):
        return []
    return [each for source in stage.root.sources for each in _line(source)]


def _check_against_table(stage: Stage) -> None:
    """A table's row may hold replies to several orders, so there is none for its stage to inherit."""
    for earlier in _quoted_through_table(stage):
        shuffle = earlier.shuffle
        if shuffle and shuffle.spec.options and _item_columns(stage) & {*shuffle.columns, *shuffle.answers}:
            raise InputError(
                f"this stage shows the options as the file has them, but the text of a reply in {earlier.name!r} names "
                f"them as they were shuffled. To judge that text, write `from: {earlier.name}`. If the prompt shows "
                "only fields that were mapped back, write `shuffle: {field: []}`"
            )


def _check_against_ancestors(stage: Stage, shuffle: Shuffle) -> None:
    for earlier in [*_line(stage)[:-1], *_quoted_through_table(stage)] if shuffle.spec.options else ():
        if earlier.replies and any(_overlap(choices, shuffle.labels) for choices in earlier.choices.values()):
            raise InputError(f"the imported replies of {earlier.name!r} name options in the file's order; remove this")
        if not _item_columns(earlier).isdisjoint(shuffle.columns):
            raise InputError(
                f"stage {earlier.name!r} shows these options in another order, so its reply's labels would mean others "
                "here; move `shuffle` to that stage, and follow it with `from`"
            )


def _check_answers(stage: Stage, shuffle: Shuffle, examples: Table | None) -> None:
    """A label in the file that reaches a prompt or a hook unchanged would point at the wrong option."""
    for column in shuffle.answers:
        stage.bank.column(column)
    if not shuffle.spec.options or shuffle.spec.answer is not None:
        return
    if examples and _shuffles(shuffle.spec, examples):
        raise InputError(
            "the examples' options are shuffled too, so their answers must follow; name that column, as in "
            "`answer: answer`, or write `examples: false`. If no column holds a label, write `answer: []`"
        )
    read: Collection[str] = stage.bank.columns if stage.field_types is None else _item_columns(stage)
    labels = {"", *map(bare, shuffle.labels), *map(str, range(len(shuffle.labels) + 1))}
    for column, cells in stage.bank.columns.items():
        if column in read and column not in ("id", *shuffle.columns) and all(bare(cell) in labels for cell in cells):
            raise InputError(
                f"a prompt or a hook can read the column {column!r}, whose cells look like labels. If they name "
                f"options, write `answer: {column}`, so that they follow the shuffle; if not, write `answer: []`"
            )
