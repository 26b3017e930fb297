"""The study file as a whole."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from panelrun.study import limits
from panelrun.study.analysis_schema import DecisionRule, Gate, WrittenEstimate
from panelrun.study.base import SORTED, Count, FileSource, Hook, Identifier, NonNegative, Spec, Text
from panelrun.study.document import Document
from panelrun.study.model_schema import EndpointSpec, ModelSpec, Seed, SettingsSpec
from panelrun.study.simulation_schema import Simulation
from panelrun.study.stage_schema import StageSpec

FORMAT = 1


class Budget(Spec):
    max_usd: Annotated[NonNegative, Field(le=limits.MAX_USD)]


class PythonTable(Spec):
    python: Hook


def _table_kind(written: Any) -> str:
    if isinstance(written, PythonTable) or (isinstance(written, dict) and "python" in written):
        return "<python>"
    return "<file>" if isinstance(written, dict | FileSource) else "<sql>"


TableSpec = Annotated[
    Annotated[Text, Tag("<sql>")] | Annotated[FileSource, Tag("<file>")] | Annotated[PythonTable, Tag("<python>")],
    Discriminator(_table_kind),
]


class StudySpec(Spec):
    format: Count
    name: Annotated[str, Field(min_length=1, max_length=200)]
    title: str | None = None
    description: str | None = None
    prediction: str | None = None
    seed: Seed = 0
    budget: Budget | None = None
    extends: Text | None = None
    endpoints: Annotated[dict[Text, EndpointSpec], SORTED] = Field(default_factory=dict)
    models: Annotated[dict[Text, ModelSpec], Field(max_length=limits.MODELS), SORTED] = Field(default_factory=dict)
    settings: SettingsSpec | None = None
    stages: Annotated[dict[Identifier, StageSpec], SORTED] = Field(default_factory=dict)
    checks: dict[Text, Text] = Field(default_factory=dict)
    tables: dict[Identifier, TableSpec] = Field(default_factory=dict)
    gates: dict[Text, Gate] = Field(default_factory=dict)
    estimates: dict[Text, WrittenEstimate] = Field(default_factory=dict)
    decisions: dict[Text, Annotated[list[DecisionRule], Field(min_length=1)]] = Field(default_factory=dict)
    simulate: Simulation | None = None


class _AsWritten(GenerateJsonSchema):
    def str_schema(self, schema: core_schema.StringSchema) -> dict[str, Any]:
        # We read a level or an id such as 10 or true as text, but an editor's YAML reader does not.
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> dict[str, Any]:
        # Members overlap: a bare string may be a template or a file's name. `oneOf` would refuse it for that.
        union = super().tagged_union_schema(schema)
        return union if "discriminator" in union else {"anyOf": union["oneOf"]}


def study_json_schema() -> dict[str, Any]:
    """For editors that complete and check YAML against a JSON Schema."""
    schema = StudySpec.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def validate(document: Document) -> StudySpec:
    # First, because a newer format's keys would otherwise be reported as typing mistakes.
    written = document.data.get("format")
    if isinstance(written, int) and written > FORMAT:
        raise document.fail(("format",), f"this panelrun reads format {FORMAT}, not {written}; upgrade panelrun")
    try:
        return StudySpec.model_validate(document.data)
    except ValidationError as invalid:
        from panelrun.study.explain import explain

        raise explain(invalid, document) from None
