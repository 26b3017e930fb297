"""The `estimates:` block of a study file: one class per `method`."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from panelrun.errors import suggest
from panelrun.study.base import Count, Flag, Hook, KeyPath, NamedFile, NonNegative, Number, Positive, Spec, shorthand

MAX_DRAWS = 200_000
MAX_LEVELS_IN_PAIRS = 20  # 190 pairs
_T = TypeVar("_T")
_FIRST_TERM = {
    "mean": "mean",
    "proportion": "proportion",
    "contrast": "contrast",
    "paired_difference": "difference",
    "krippendorff_alpha": "alpha",
    "pairwise_alpha": "mean",
    "concordance": "mean",
    "cohen_kappa": "kappa",
    "fleiss_kappa": "kappa",
}


def _as_list(written: Any) -> Any:
    return [written] if isinstance(written, str) else written


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("name each column once")
    return names


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("write the lowest possible value first, then the highest, as in [0, 1]")
    return bounds


def _two_levels(levels: "tuple[Level, Level]") -> "tuple[Level, Level]":
    if levels[0] == levels[1]:
        raise ValueError("name two different levels")
    return levels


Level = bool | int | float | str  # one value of a column
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
ColumnNames = Annotated[Names, AfterValidator(_distinct)]
SomeColumnNames = Annotated[ColumnNames, Field(min_length=1)]
TwoLevels = Annotated[tuple[Level, Level], AfterValidator(_two_levels)]
ValueRange = Annotated[tuple[Number, Number], AfterValidator(_ascending)]
Interval = Literal["jackknife", "expanded", "percentile"]
MeasurementLevel = Literal["nominal", "ordinal", "interval", "ratio"]


class Bootstrap(Spec):
    """The draws of a bootstrap interval. `cluster` and `interval` may be written here or on the estimate."""

    cluster: ColumnNames = ()
    draws: Annotated[int, Field(strict=True, ge=100, le=MAX_DRAWS)] = 10_000
    interval: Interval | None = None
    seed: Annotated[int, Field(strict=True, ge=0)] | None = None  # the study's, unless set


class MeanBootstrap(Bootstrap):
    """Only a mean has a standard error in each draw, which the studentised interval needs."""

    interval: Literal[Interval, "studentised"] | None = None  # type: ignore[assignment]


class AnyEstimate(Spec):
    by: ColumnNames = ()
    gates: Names = ()
    correct: Literal["holm", "bh"] | None = None
    label: str | None = None


class TableEstimate(AnyEstimate):
    table: str
    where: str | None = None
    cluster: ColumnNames = ()  # the design's, unless set
    combine_clusters: Flag = False  # each combination of several cluster columns is one cluster, even if they cross
    independent: Flag = False  # takes rows that share an item to be independent
    unusable: Literal["missing", "counted"] = "missing"  # `counted` lets its table give non-answers a value
    _may_be_share: bool = True

    @property
    def may_be_share(self) -> bool:
        """False if the design allows values outside 0 to 1, so that ratings which all came out as 1 are no share."""
        return self._may_be_share

    def knowing(self, *, may_be_share: bool) -> Self:
        known = self.model_copy()
        known._may_be_share = may_be_share
        return known

    @property
    def clusters(self) -> tuple[str, ...]:
        """As named by `cluster` or by `bootstrap.cluster`."""
        bootstrap: Bootstrap | None = getattr(self, "bootstrap", None)
        return self.cluster or (bootstrap.cluster if bootstrap else ())


class Pooled(TableEstimate):
    """An estimate in which several models' values may meet."""

    equal_over: str | ColumnNames | None = None  # the models, unless set; `[]` weighs each row alike
    shared_levels: Flag = False  # a comparison leaves out the levels of `equal_over` that only some of its cells have

    @property
    def strata(self) -> tuple[str, ...]:
        """The columns whose combinations weigh equally."""
        return (self.equal_over,) if isinstance(self.equal_over, str) else self.equal_over or ()


class WithInterval(TableEstimate):
    """An estimate whose interval comes from resampling its clusters."""

    interval: Interval = "jackknife"
    bootstrap: Bootstrap | None = None

    @property
    def interval_method(self) -> str:
        """As named by `interval` or by `bootstrap.interval`."""
        return (self.bootstrap and self.bootstrap.interval) or self.interval

    @model_validator(mode="after")
    def _says_each_thing_once(self) -> Self:
        for key in ("cluster", "interval"):
            if key in self.model_fields_set and getattr(self, key) and getattr(self.bootstrap, key, None):
                raise ValueError(f"write `{key}` or `bootstrap.{key}`, not both")
        return self


class Mean(Pooled, WithInterval):
    method: Literal["mean"]
    value: str
    interval: Literal[Interval, "studentised", "t"] = "jackknife"  # type: ignore[assignment]
    bootstrap: MeanBootstrap | None = None
    against: Number | None = None  # the value that `p` and `sign_flip` compare the mean with
    range: ValueRange | None = None


class Cell(Spec):
    when: Annotated[dict[str, Level], Field(min_length=1)]
    weight: Number


class PlannedPrecision(Spec):
    between_sd: NonNegative
    sampling_variance: NonNegative
    clusters: Count | None = None  # all that the table has, unless set


class Contrast(Pooled, WithInterval):
    method: Literal["contrast"]
    value: str
    cells: Annotated[tuple[Cell, ...], Field(min_length=1)]
    complete_clusters: Flag = False  # drops a cluster unless it has every cell at every level of `equal_over`
    range: ValueRange | None = None
    mde: PlannedPrecision | None = None

    @model_validator(mode="after")
    def _has_separate_cells(self) -> Self:
        for index, cell in enumerate(self.cells):
            if cell.when.keys() != self.cells[0].when.keys():
                raise ValueError("every cell's `when` must name the same columns")
            if any(cell.when == earlier.when for earlier in self.cells[:index]):
                raise ValueError(f"the cell {cell.when} is listed twice")
            if cell.weight == 0:
                raise ValueError(f"the cell {cell.when} has weight 0; leave it out")
        return self


class PairedDifference(Pooled, WithInterval):
    method: Literal["paired_difference"]
    value: str
    pair: ColumnNames = ()  # the clusters, unless set
    group: str
    levels: TwoLevels | None = None  # the first minus the second; every two levels, unless set
    interval: Literal[Interval, "t"] = "jackknife"  # type: ignore[assignment]
    range: ValueRange | None = None


def level_pairs(levels: Sequence[_T]) -> list[tuple[_T, _T]]:
    """What a paired difference with no `levels` compares: every two or, with too many, each with the first."""
    if len(levels) > MAX_LEVELS_IN_PAIRS:
        return [(level, levels[0]) for level in levels[1:]]
    return list(combinations(levels, 2))


class Proportion(Pooled, WithInterval):
    method: Literal["proportion"]
    value: str
    interval: Literal[Interval, "wilson"] = "jackknife"  # type: ignore[assignment]


class KruskalWallis(Pooled):
    method: Literal["kruskal_wallis"]
    value: str
    group: str


class MannWhitney(Pooled):
    method: Literal["mann_whitney"]
    value: str
    group: str
    levels: TwoLevels | None = None  # needed when the column has more than two


class AgreementEstimate(WithInterval):
    unit: SomeColumnNames
    coder: str
    value: str
    interval: Literal[Interval, "none"] = "jackknife"  # type: ignore[assignment]


class AlphaEstimate(AgreementEstimate):
    level: MeasurementLevel | None = None  # nominal, unless the values are numbers that may be ordered


class KrippendorffAlpha(AlphaEstimate):
    method: Literal["krippendorff_alpha"]


class PairwiseAlpha(AlphaEstimate):
    method: Literal["pairwise_alpha"]
    attribute: str | None = None  # a column that describes the coder, such as its family


class Concordance(AlphaEstimate):
    method: Literal["concordance"]
    reference: str  # the column that holds each unit's reference label


class CohenKappa(AgreementEstimate):
    method: Literal["cohen_kappa"]


class FleissKappa(AgreementEstimate):
    method: Literal["fleiss_kappa"]


class Unclustered(TableEstimate):
    """An estimate whose formula or code deals with repeats itself."""

    @model_validator(mode="after")
    def _names_no_cluster(self) -> Self:
        if self.cluster:
            raise ValueError("`cluster` would have no effect here; deal with repeats in the formula or the code")
        return self


class MixedModel(Unclustered):
    method: Literal["mixed_model"]
    formula: str
    reml: Flag = True
    reference: dict[str, Level] = {}  # noqa: RUF012 (pydantic copies defaults)
    test: Literal["satterthwaite", "wald_z"] = "satterthwaite"
    scale_over: Literal["all_rows", "complete_rows"] = "all_rows"  # whose mean and sd `center` and `scale` use
    constant_effects: Flag = False  # the study assumes that an effect is the same in every level of a random term


class PythonEstimate(Unclustered):
    method: Literal["python"]
    python: Hook
    columns: SomeColumnNames | None = None  # all, unless set
    nulls: Literal["nan", "masked"] = "nan"  # `masked` keeps a column's type, with any value under the mask


class CommandEstimate(Unclustered):
    method: Literal["command"]
    command: Annotated[tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...], Field(min_length=1)]
    files: tuple[NamedFile, ...] = ()
    columns: SomeColumnNames | None = None
    timeout: Annotated[Positive, Field(le=86_400)] = 300


class Side(Spec):
    """One row of another estimate."""

    estimate: str
    term: str | None = None  # its first row, unless set
    by: dict[str, Level] = {}  # noqa: RUF012


WrittenSide = Annotated[Side, shorthand(str, lambda name: {"estimate": name}, str | Side)]


class Difference(AnyEstimate):
    method: Literal["difference"]
    of: WrittenSide
    minus: WrittenSide
    hold_fixed: Literal["of", "minus"] | None = None
    interval: Interval = "jackknife"

    @property
    def sides(self) -> dict[str, Side]:
        return {"of": self.of, "minus": self.minus}


Resampled = (
    Mean
    | Proportion
    | Contrast
    | PairedDifference
    | KrippendorffAlpha
    | PairwiseAlpha
    | Concordance
    | CohenKappa
    | FleissKappa
)
FromTable = Resampled | KruskalWallis | MannWhitney | MixedModel | PythonEstimate | CommandEstimate
Estimate = Annotated[FromTable | Difference, Field(discriminator="method")]


def depends_on(estimate: Estimate) -> list[str]:
    """The estimates that this one is computed from. Their gates apply to it too."""
    if not isinstance(estimate, Difference):
        return []
    return list(dict.fromkeys(side.estimate for side in estimate.sides.values()))


def check_differences(estimates: Mapping[str, Estimate]) -> Iterator[tuple[KeyPath, str]]:
    """Where and why a difference cannot be taken from the estimates that it names."""
    for name, difference in estimates.items():
        if isinstance(difference, Difference):
            for key, message in _faults(difference, estimates):
                yield ("estimates", name, key), message


def _terms(source: Resampled) -> tuple[str, ...]:
    """The terms that are known before there are data."""
    if isinstance(source, PairwiseAlpha) and source.attribute:
        return "mean", "within", "between"
    return (_FIRST_TERM[source.method],)


def _may_name_a_pair(source: Resampled, term: str) -> bool:
    if isinstance(source, PairedDifference):
        return source.levels is None and " - " in term
    return isinstance(source, PairwiseAlpha | Concordance) and " & " in term


def _faults(difference: Difference, estimates: Mapping[str, Estimate]) -> Iterator[tuple[str, str]]:
    for key, side in difference.sides.items():
        source = estimates.get(side.estimate)
        if source is None:
            yield key, f"no estimate {side.estimate!r}; {suggest(side.estimate, estimates)}"
        elif not isinstance(source, Resampled):
            yield key, f"{side.estimate!r} is a {source.method}, which cannot be a side of a difference"
        elif sorted(source.by) != sorted([*side.by, *difference.by]):
            have = ", ".join(source.by) or "no column"
            yield key, f"{side.estimate!r} is split by {have}; name each such column once, in `{key}.by` or in `by`"
        elif side.term is not None and side.term not in _terms(source) and not _may_name_a_pair(source, side.term):
            yield key, f"{side.estimate!r} has no term {side.term!r}; {suggest(side.term, _terms(source))}"
        elif isinstance(source, PairedDifference) and source.levels is None and " - " not in (side.term or ""):
            yield key, f"{side.estimate!r} has a row for every two levels; pick one, as in `term: a - b`"
