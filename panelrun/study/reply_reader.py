"""How one stage reads a reply: its reasoning set apart, its parser, and its probabilities."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from panelrun.providers.wire import Reply
from panelrun.study.draws import ShownItem
from panelrun.study.model_schema import ModelSpec
from panelrun.study.parsers.probabilities import Probabilities
from panelrun.study.parsers.reasoning import Separate, separator
from panelrun.study.parsers.result import Mention, Parsed, Parser, Tokens, Unparseable
from panelrun.study.shuffle import LabelFields
from panelrun.study.stage_schema import StageSpec


class ReplyReader:
    """A stage's parser, with what comes before and after it."""

    def __init__(self, spec: StageSpec, models: Mapping[str, ModelSpec], parser: Parser, *, has_logprobs: bool) -> None:
        self._spec, self._models, self._parser = spec, models, parser
        self._separators: dict[str, Separate] = {}
        self.probabilities = Probabilities(spec.parse) if spec.parse and parser.find and has_logprobs else None

    def answer(self, reply: Reply, model: str) -> Reply | None:
        """With any reasoning in its text set apart. None if the text does not show where the answer starts."""
        if (separate := self._separators.get(model)) is None:
            own = self._models[model].inline_reasoning if model in self._models else None
            separate = self._separators[model] = separator(own or self._spec.inline_reasoning, self._spec.parse)
        return separate(reply)

    def parse(self, text: str, item: Mapping[str, str], tokens: Tokens | None = None) -> Parsed:
        parser = self._parser.given(tokens) if tokens is not None and self._parser.given else self._parser
        parsed = parser.parse(text, item)
        if self.probabilities is None or isinstance(parsed, Unparseable):
            return parsed
        if tokens is None or (answer := self.find(text)) is None:
            return parsed | self.probabilities.withheld("not_asked")
        return parsed | self.probabilities.read(text, answer, tokens)

    def find(self, text: str) -> Mention | None:
        """Where a choice or a number stands in a text."""
        found = self._parser.find(text) if self._parser.find else None
        return found if isinstance(found, Mention) else None

    def mapped_back(self, parsed: Parsed, labels: LabelFields, shown: ShownItem) -> Parsed:
        """Its fields and their probabilities, by the file's labels for shuffled options."""
        fields, probabilities = labels.mapped_back(parsed, shown), self._probabilities_of(labels)
        if isinstance(fields, Unparseable) or probabilities is None:
            return fields
        return probabilities.mapped_back(fields, partial(labels.original, probabilities.field, shown))

    def as_shown(self, fields: Mapping[str, Any], labels: LabelFields, shown: ShownItem) -> Mapping[str, Any]:
        """The way back from `mapped_back`."""
        fields, probabilities = labels.as_shown(fields), self._probabilities_of(labels)
        if probabilities is None:
            return fields
        return probabilities.as_shown(fields, partial(labels.original, probabilities.field, shown))

    def _probabilities_of(self, labels: LabelFields) -> Probabilities | None:
        return self.probabilities if self.probabilities and self.probabilities.field in labels.choices else None
