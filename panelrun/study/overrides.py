"""What a stage sends to one model in one condition, once the overrides that match are laid over it in order."""

from collections.abc import Mapping
from typing import Any

from panelrun.providers.wire import Settings
from panelrun.study.base import KeyPath
from panelrun.study.prompt import Turn, written_turns
from panelrun.study.schema import StudySpec
from panelrun.study.stage_schema import Override, StageSpec


class Overridden:
    """A stage's settings, tools and turns for one model in one condition."""

    def __init__(self, study: StudySpec, stage: str, model: str, levels: Mapping[str, str]) -> None:
        self._study, self._model = study, model
        spec, facts = study.stages[stage], {**study.models[model].tags, **levels, "model": model}
        self._layers: list[tuple[KeyPath, StageSpec | Override]] = [(("stages", stage), spec)]
        for at, override in enumerate(spec.overrides):
            if all(facts.get(name) in values for name, values in override.when.items()):
                self._layers.append((("stages", stage, "overrides", at), override))

    def settings(self) -> Settings:
        written = {name: value for name, (value, _) in self.written_settings().items()}
        stop, tools = written.pop("stop", None), tuple(tool.offered() for tool in written.pop("tools", ()))
        return Settings(**written, stop=stop and tuple(stop), tools=tools)

    def written_settings(self) -> dict[str, tuple[Any, KeyPath]]:
        """The last word on each setting, and where it stands."""
        layers = [
            ((), self._study.settings),
            (("models", self._model), self._study.models[self._model].settings),
            *((place, layer.settings) for place, layer in self._layers),
        ]
        written = {
            name: (getattr(settings, name), (*place, "settings", name))
            for place, settings in layers
            if settings is not None
            for name in settings.model_fields_set
        }
        for place, layer in self._layers:
            if layer.tools is not None:
                written["tools"] = layer.tools, (*place, "tools")
            if "tool_choice" in layer.model_fields_set:
                written["tool_choice"] = layer.tool_choice, (*place, "tool_choice")
        return written

    def turns(self) -> list[Turn]:
        """Those of an example stand once. `messages` replaces them all, and `system` or `user` one."""
        turns: list[Turn] = []
        for place, prompt in (((*place, "prompt"), layer.prompt) for place, layer in self._layers if layer.prompt):
            if prompt.messages or not turns:
                turns = list(written_turns(prompt, place))
                continue
            if "system" in prompt.model_fields_set:
                turns = [turn for turn in turns if turn.role != "system" or turn.of_example]
            for turn in written_turns(prompt, place):
                if turn.role == "system":
                    turns.insert(0, turn)
                else:
                    turns[-1 if turns[-1].role == "user" else -2] = turn
        return turns
