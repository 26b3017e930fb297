"""A seeded order of an item's options for each sample, and the way from a reply's label back to the file's."""

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from panelrun.errors import InputError
from panelrun.study.draws import ShownItem, draw_key, permutation
from panelrun.study.parsers.patterns import compile_pattern, within_limit
from panelrun.study.parsers.result import Parsed, Unparseable, excerpt
from panelrun.study.prompt_schema import ShuffleSpec
from panelrun.study.table import Table, column_name

ORDER = "shown_order"  # a column of the stage's table
_AROUND_A_LABEL = "()[].:* \t\r\n"
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode  # raw, so that each entry keeps its spelling


def shown_name(name: str) -> str:
    """The column that has a field or an answer under the labels that the model saw."""
    return f"shown_{name}"


def bare(label: object) -> str:
    return str(label).strip(_AROUND_A_LABEL).casefold()


def list_entries(cell: str) -> list[str]:
    """The text of each entry of a JSON list. Raises ValueError for any other cell."""
    return [entry if isinstance(entry, str) else repr(entry) for entry in msgspec.json.decode(cell, type=list)]


def labels_among(choices: Sequence[str]) -> list[str]:
    """Those that run A, B, C or 1, 2, 3, as they are spelt. Any others, such as TIE, name no position."""
    spelt = {bare(choice): choice for choice in choices}
    for names in (string.ascii_lowercase, [str(number) for number in range("0" not in spelt, len(spelt) + 1)]):
        count = next((at for at, name in enumerate(names) if name not in spelt), len(names))
        if count > 1:
            return [spelt[name] for name in names[:count]]
    return []


class Shuffle:
    """Reorders columns, or the entries of one list column. The stage that declares it passes it on to later ones."""

    def __init__(self, spec: ShuffleSpec, seed: int, depth: int, labels: Sequence[str], tables: Sequence[Table]):
        """`tables` has the items, and then any examples that are shuffled too. No `labels` means numbers from 1."""
        self.spec = spec
        self.depth = depth  # of the declaring stage in its line; it is that stage's sample that decides the order
        self.columns = [column_name(column) for column in spec.options or spec.columns or ()]
        self.answers = [column_name(column) for column in spec.answer or ()]
        self._seed = seed
        self._keep = compile_pattern(spec.keep) if spec.options and spec.keep else None
        most = max(map(self._most_options, tables))
        if labels and len(labels) < most:
            raise InputError(
                f"there are up to {most} options, but only the labels {', '.join(labels)}; "
                "list one for each position, in `parse` or as `labels`"
            )
        self.labels = list(labels[:most]) or [str(number + 1) for number in range(most)]
        self._positions = {bare(label): at for at, label in enumerate(self.labels)}
        if len(self._positions) < most:
            raise InputError("the labels must differ by more than letter case and brackets")
        for table in tables:
            self._check_answers(table)

    def check(self, examples: Table) -> None:
        """Those of a later stage."""
        if self._most_options(examples) > len(self.labels):
            raise InputError(f"{examples.name} has an example with more options than any item")
        self._check_answers(examples)

    def shown(self, item: Mapping[str, str], sample: int) -> ShownItem:
        """An example has the sample 0, and so one order wherever it is used."""
        shown, options = ShownItem(item), self._options(item)
        places = list(options)
        drawn = permutation(len(places), draw_key(self._seed, "shuffle", item["id"].strip(), sample))
        sources = places if self._speak_of_others(options, item) else [places[at] for at in drawn]
        order = shown.order = dict(zip(places, sources, strict=True))
        if len(self.columns) == 1:
            entries = _decode_list(item[self.columns[0]])
            shown[self.columns[0]] = f"[{', '.join(bytes(entries[at]).decode() for at in order.values())}]"
        else:
            shown.update({self.columns[place]: options[source] for place, source in order.items()})
        for column in self.answers:
            if (source := self.answer_position(cell := item.get(column, ""))) is not None:
                place, first = places[sources.index(source)], self.spec.answer_from
                shown[column] = _respelt(cell, self.labels[place]) if first is None else str(place + first)
        return shown

    def keeps(self, item: Mapping[str, str]) -> bool:
        return self._speak_of_others(self._options(item), item)

    def position(self, label: object) -> int | None:
        return self._positions.get(bare(int(label) if isinstance(label, float) and label.is_integer() else label))

    def answer_position(self, cell: str) -> int | None:
        if (first := self.spec.answer_from) is None:
            return self.position(cell)
        return int(cell) - first if cell.strip().isdecimal() else None

    def answer_label(self, item: Mapping[str, str], column: str) -> str | None:
        position = self.answer_position(item[column])
        return None if position is None else self.labels[position]

    @property
    def drawn_columns(self) -> list[str]:
        return [ORDER, *map(shown_name, self.answers)]

    def drawn(self, item: ShownItem) -> list[str | None]:
        """The values of `drawn_columns`."""
        names = self.columns if self.spec.columns and len(self.columns) > 1 else self.labels
        order = ",".join(names[source] for source in item.order.values())
        return [order, *(self.answer_label(item, column) for column in self.answers)]

    def _options(self, item: Mapping[str, str]) -> dict[int, str]:
        """By position. An empty cell holds no option, and stays where it is."""
        if len(self.columns) == 1:
            return dict(enumerate(list_entries(item[self.columns[0]])))
        return {at: item[column] for at, column in enumerate(self.columns) if item[column].strip()}

    def _speak_of_others(self, options: Mapping[int, str], item: Mapping[str, str]) -> bool:
        """If one does, moving any would change what it means."""
        try:
            return self._keep is not None and any(within_limit(self._keep.search, text) for text in options.values())
        except TimeoutError:
            raise InputError(f"`shuffle.keep` takes too long on item {item['id']!r}; simplify the pattern") from None

    def _each_item(self, table: Table) -> Iterator[tuple[int, dict[int, str]]]:
        for row, cells in enumerate(zip(*map(table.column, self.columns), strict=True)):
            try:
                yield row, self._options(dict(zip(self.columns, cells, strict=True)))
            except ValueError:
                raise InputError(
                    f"{table.place(row)}: {self.columns[0]!r} is {excerpt(cells[0])}; one column to shuffle must hold "
                    'a JSON list, as in ["red", "green"], or else name several columns'
                ) from None

    def _most_options(self, table: Table) -> int:
        most = 0
        for row, options in self._each_item(table):
            if not options:
                raise InputError(f"{table.place(row)}: there is nothing to shuffle; fill in its options")
            most = max(most, max(options) + 1)
        return most

    def _check_answers(self, table: Table) -> None:
        for column in (column for column in self.answers if column in table.columns):
            cells = table.columns[column]
            for row, options in self._each_item(table):
                if cells[row].strip() and self.answer_position(cells[row]) not in options:
                    first = self.spec.answer_from
                    known = ", ".join(self.labels[at] if first is None else str(at + first) for at in options)
                    hint = "; for positions, write `answer_from: 0` or `answer_from: 1`"
                    raise InputError(
                        f"{table.place(row)}: {column!r} is {excerpt(cells[row])}, which names none of its options "
                        f"({known}){hint * (first is None and cells[row].strip().isdecimal())}"
                    )


@dataclass(frozen=True)
class LabelFields:
    """The fields of one stage's replies that name a shuffled option."""

    shuffle: Shuffle
    choices: dict[str, Sequence[str]]  # by field: all that its parser allows, if it says
    are_optional: bool = False  # with tools, a reply has the fields of its text or those of one call

    def mapped_back(self, parsed: Parsed, item: ShownItem) -> Parsed:
        """Each field names its option as the file does, and has the model's own label beside it."""
        if isinstance(parsed, Unparseable):
            return parsed
        fields = dict(parsed)
        for name in self.choices:
            if name in parsed:
                value = fields[shown_name(name)] = parsed[name]
                fields[name] = self.original(name, item, value)
                if fields[name] is None and value is not None:
                    return Unparseable("no_such_option", f"{name} is {excerpt(value)}, and no option was shown as that")
            elif not self.are_optional:
                return Unparseable("no_such_option", f"there is no field {name!r}, which `shuffle` maps back")
        return fields

    def original(self, field: str, item: ShownItem, value: Any) -> Any:
        """The file's label for the option that was shown as this, or None. A choice such as TIE stays as it is."""
        if (position := self.shuffle.position(value)) in item.order:
            return _as_value(self.shuffle.labels[item.order[position]], value, self.choices[field])
        return value if position is None and self.choices[field] else None

    def as_shown(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a later stage's prompt, which shows the options in the same order."""
        shown = {name: fields[shown_name(name)] for name in self.choices if shown_name(name) in fields}
        return {**fields, **shown} if shown else fields


def _respelt(old: str, label: str) -> str:
    """Another label, in the brackets and letter case of the old one."""
    core, new = old.strip(_AROUND_A_LABEL), label.strip(_AROUND_A_LABEL)
    return old.replace(core, new.lower() if core.islower() else new.upper() if core.isupper() else new)


def _as_value(label: str, like: Any, choices: Sequence[str]) -> Any:
    """As the parser would have given it."""
    if not isinstance(like, str):
        return type(like)(bare(label))
    return next((choice for choice in choices if bare(choice) == bare(label)), None) or _respelt(like, label)
