"""Builds a stage's shuffle and examples, and refuses those under which a label could come to mean another option."""

import re
import string
from collections.abc import Collection, Iterable, Sequence

from panelrun.errors import InputError, suggest
from panelrun.study import limits
from panelrun.study.document import Document
from panelrun.study.examples import EXAMPLES, Examples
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
    _check_scores(stage, shuffle, fields)
    choices = {field: stage.own_choices.get(field, ()) for field in fields}
    return shuffle, LabelFields(shuffle, choices, are_optional=bool(stage.tools)) if fields else None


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
    shuffled = shuffle if shuffle and _shuffles(shuffle.spec, table) else None
    return Examples(spec, table, stage.bank, seed, shuffled, _question_columns(stage, table))


def _question_columns(stage: Stage, examples: Table) -> set[str]:
    """The columns that make an item the question that it is."""

    def read_by(each: Stage) -> set[str]:
        in_paths = {use.attribute for place in each.attached for use in each.templates[place].uses}  # as of an image
        return (_item_columns(each) & own) - ({"id"} - in_paths)

    own = stage.bank.columns.keys() - set(stage.shuffle.answers if stage.shuffle else ())
    shown = _example_columns(stage) & examples.columns.keys() & own
    # A prompt may show its item only through an earlier reply or a table's row, or by its id.
    earlier = {column for each in _earlier(stage) for column in read_by(each)}
    read = read_by(stage) or earlier or _item_columns(stage) & {"id"}
    shared = read & shown if read else shown - {"id"}
    distinct = set(zip(*(examples.columns[column] for column in shared), strict=True))
    # What both prompts show identifies a question, unless that is only something that many share, such as a subject.
    return shared if 2 * len(distinct) > len(examples) else read


def _earlier(stage: Stage) -> list[Stage]:
    """The stages whose replies lead to it."""
    inputs = [stage.source] if stage.source else stage.sources
    return list(dict.fromkeys(each for source in inputs for each in (*_earlier(source), source)))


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
        for field, choices in stage.own_choices.items()
        if (_overlap(choices, spec.labels) if spec.labels else labels_among(choices))
    ]
    if stage.tools or (len(found) != 1 and stage.field_types != {}):  # any argument of a tool may be a label
        raise InputError(
            "cannot tell which parsed field names the chosen option; say so with `field: NAME`, and with `labels` if "
            "those are not A, B, C or 1, 2, 3. If no field names one, write `field: []`"
        )
    return found


def _fields_of_follower(stage: Stage, shuffle: Shuffle) -> Sequence[str]:
    if stage.spec.shuffle and stage.spec.shuffle.field is not None:
        return _written_fields(stage, stage.spec.shuffle.field)
    choices = stage.own_choices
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
    choices = stage.own_choices.get(field)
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
    return _earlier(stage.root)


def _check_against_table(stage: Stage) -> None:
    """A table's row may hold replies to several orders, so there is none for its stage to inherit."""
    for earlier in _quoted_through_table(stage):
        if earlier.shuffle and earlier.shuffle.spec.options:
            raise InputError(
                f"a table has the options and the answer as the file does, but the text of a reply in {earlier.name!r} "
                f"names them as they were shuffled. To judge that text, write `from: {earlier.name}`. If the prompt "
                "shows no such text, but only fields that were mapped back, write `shuffle: {field: []}`"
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
    for column in _label_columns(stage, shuffle):
        if column in read:
            raise InputError(
                f"a prompt or a hook can read the column {column!r}, whose cells look like labels. If they name "
                f"options, write `answer: {column}`, so that they follow the shuffle; if not, write `answer: []`"
            )


def _label_columns(stage: Stage, shuffle: Shuffle) -> list[str]:
    """The item columns that name an option or, if the study does not say which do, seem to."""
    if shuffle.spec.answer is not None:
        return shuffle.answers
    labels = {"", *map(bare, shuffle.labels), *map(str, range(len(shuffle.labels) + 1))}
    others = (column for column in stage.bank.columns if column not in ("id", *shuffle.columns))
    return [column for column in others if all(bare(cell) in labels for cell in stage.bank.columns[column])]


def _check_scores(stage: Stage, shuffle: Shuffle, fields: Sequence[str]) -> None:
    """A score such as `text = answer` sets a label as it was shown against one of the file's."""
    answers = _label_columns(stage, shuffle) if shuffle.spec.options and stage.spec.scores else ()
    said = {"text", *(shown_name(field).lower() for field in fields)}
    mapped, shown_answers = {field.lower() for field in fields}, set(map(shown_name, answers))
    for name, score in stage.spec.scores.items():
        words = set(re.findall(r"\w+", re.sub(r"'[^']*'|(::|\bas\s)\s*text\b", "", score.sql.lower())))
        for reply, answer, rest in (said, answers, mapped | shown_answers), (mapped, shown_answers, {*said, *answers}):
            if words & reply and words.intersection(answer) and words.isdisjoint(rest):
                raise InputError(
                    f"the score {name!r} sets `{min(words & reply)}` against `{min(words.intersection(answer))}`, but "
                    "only one of them names options as they were shown. Set a parsed field against the file's column, "
                    "as in `choice = answer`, or `text` against `shown_answer`"
                )
