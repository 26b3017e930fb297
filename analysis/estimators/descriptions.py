"""Sentences for the methods section of a report, with their sources."""

from collections.abc import Collection

from panelrun.analysis.estimators.clusters import cluster_columns
from panelrun.analysis.estimators.strata import strata_columns
from panelrun.study import estimate_schema as schema

_INTERVALS = {
    "studentised": "symmetric studentised interval (Hall 1988)",
    "expanded": "percentile interval, stretched for the number of clusters (after Hesterberg 2015),",
    "percentile": "percentile interval (Efron and Tibshirani 1993)",
}
_JACKKNIFE = (
    "A jackknife interval has degrees of freedom that follow the clusters' sizes (after Bell and McCaffrey 2002), and "
    "reaches further towards a long tail and away from the end of a scale, as a score interval does (after Wilson 1927)"
)
_CLASSICAL = (
    "Where each cluster is one observation, a share has the score interval (Wilson 1927; Brown et al. 2001), and a "
    "mean of values that are neither piled up nor skewed has the t interval (Student 1908)"
)
EXPLANATIONS = (_JACKKNIFE, _CLASSICAL)  # of a method, so that a document need give them only once
_CORRECTIONS = {
    "holm": "Holm's method (Holm 1979)",
    "bh": "the false discovery rate (Benjamini and Hochberg 1995)",
}
_WIDENED = (
    "Where most clusters lay wholly at one end of the scale, the interval was widened to allow for a kind of cluster "
    "that the sample missed (after Hanley and Lippman-Hand 1983)."
)


def describe_target(estimate: schema.Estimate) -> str:
    """What is estimated, and from which rows."""
    sentence = _what(estimate)
    if isinstance(estimate, schema.TableEstimate) and estimate.where:
        sentence += f", where {' '.join(estimate.where.split())}"
    return sentence + (f", for each {_names(estimate.by)}." if estimate.by else ".")


def describe_procedures(estimate: schema.Estimate, intervals: Collection[object] | None = None) -> list[str]:
    """How its uncertainty is worked out: sentences that many of a study's estimates share.

    Once it is computed, `intervals` has the kinds that its rows got.
    """
    sentences = []
    if isinstance(estimate, schema.Resampled | schema.Difference):
        sentences += _interval(estimate)
    if isinstance(estimate, schema.KruskalWallis | schema.MannWhitney):
        sentences += _rank_test(estimate)
    if isinstance(estimate, schema.Mean | schema.Contrast | schema.PairedDifference) and estimate.range:
        lowest, highest = estimate.range
        sentences.append(f"Worst-case bounds with missing answers set to {lowest:g} or {highest:g} (Manski 1989)")
    if isinstance(estimate, schema.Contrast) and estimate.mde:
        sentences.append("Minimum detectable effect at 80% power (Bloom 1995)")
    if estimate.correct:
        family = "effects, and over its tests of terms," if isinstance(estimate, schema.MixedModel) else "rows"
        sentences.append(f"The p-values are adjusted over its {family} by {_CORRECTIONS[estimate.correct]}")
    if intervals is not None:
        used = {_JACKKNIFE: "jackknife" in intervals, _CLASSICAL: "wilson" in intervals or "t" in intervals}
        sentences = [each for each in sentences if used.get(each, True)]
    return [f"{sentence}." for sentence in sentences] + [_WIDENED] * ("widened" in (intervals or ()))


def _interval(spec: schema.Resampled | schema.Difference) -> list[str]:
    method = spec.interval if isinstance(spec, schema.Difference) else spec.interval_method
    if method == "none":
        return []
    is_tested = isinstance(spec, schema.Contrast | schema.PairedDifference | schema.Difference) or (
        isinstance(spec, schema.Mean) and spec.against is not None
    )
    if isinstance(spec, schema.Difference):
        resampled = "the clusters of the side that is not fixed" if spec.hold_fixed else "both sides' clusters together"
        draws = "bootstrap draws"
    else:
        resampled, draws = _resampled(spec), f"{(spec.bootstrap or schema.Bootstrap()).draws:,} bootstrap draws"
    if method == "t":
        return [f"95% t interval (Student 1908) over {resampled}"]
    if method not in ("jackknife", "wilson"):
        read_off = ["The p-value is read off that interval (after Altman and Bland 2011)"]
        return [f"95% {_INTERVALS[method]} from {draws} of {resampled}", *read_off * is_tested]
    if isinstance(spec, schema.Proportion) and not (spec.clusters or spec.strata):
        few = ", widened for three or fewer cases (Brown et al. 2001)" * (method == "jackknife")
        return [f"95% score interval (Wilson 1927){few}, which takes the observations to be independent"]
    sentences = [f"95% interval{' and test' * is_tested} from a jackknife over {resampled}", _JACKKNIFE]
    if isinstance(spec, schema.Mean | schema.Proportion | schema.Contrast | schema.PairedDifference):
        sentences.append(_CLASSICAL)
    return sentences


def _resampled(spec: schema.TableEstimate) -> str:
    names = cluster_columns(spec)
    if len(names) > 1 and not spec.combine_clusters:
        return f"whole clusters of {' and of '.join(names)}, each way where they cross (Cameron et al. 2011; Owen 2007)"
    if names:
        return f"whole clusters ({_names(names)})"
    single = "units" if isinstance(spec, schema.AgreementEstimate) else "observations"
    return f"single {'pairs' if isinstance(spec, schema.PairedDifference) else single}, taken to be independent"


def _rank_test(spec: schema.KruskalWallis | schema.MannWhitney) -> list[str]:
    if not (spec.clusters or strata_columns(spec, [spec.group])):
        return ["The rank test takes the observations to be independent"]
    test = (
        "an F test of the groups' mean ranks (after Brunner et al. 1997)"
        if isinstance(spec, schema.KruskalWallis)
        else "a test of each group's mean place in the other (after Brunner and Munzel 2000)"
    )
    return [
        f"Where rows share a cluster or weigh unequally, p comes from {test}, with a jackknife over {_resampled(spec)}"
    ]


def _equally(spec: schema.Pooled, compared: Collection[str] = ()) -> str:
    names = strata_columns(spec, compared)
    shared = " that the compared levels share" * spec.shared_levels
    return f", each {_names(names)}{shared} weighted equally" if names else ""


def _what(spec: schema.Estimate) -> str:
    match spec:
        case schema.Mean():
            against = "" if spec.against is None else f", tested against {spec.against:g}"
            return f"Mean of {spec.value} over the rows that have one (Cochran 1977){_equally(spec)}{against}"
        case schema.Contrast():
            equal = _equally(spec, () if spec.complete_clusters else spec.cells[0].when)
            where = " at every level" if spec.complete_clusters else " at that level"
            cells = ", ".join(f"{'/'.join(map(str, cell.when.values()))} {cell.weight:+g}" for cell in spec.cells)
            return (
                f"Contrast of mean {spec.value} by {'/'.join(spec.cells[0].when)} (weights: {cells}) within each "
                f"{_names(spec.clusters) or 'item'}{equal}, averaged over those that have every cell"
                f"{where if equal else ''} (Rosenthal and Rosnow 1985)"
            )
        case schema.PairedDifference():
            every = f"for every two levels of {spec.group} (past {schema.MAX_LEVELS_IN_PAIRS}, against the first)"
            between = f"{spec.group} {spec.levels[0]} minus {spec.levels[1]}" if spec.levels else every
            within = _names(spec.pair or spec.clusters) or "item"
            return f"Mean difference in {spec.value}, {between}, within {within}{_equally(spec, [spec.group])}"
        case schema.Proportion():
            return f"Proportion of {spec.value}{_equally(spec)}"
        case schema.KruskalWallis():
            return f"Tie-corrected rank test of {spec.value} across {spec.group} (Kruskal and Wallis 1952)" + _equally(
                spec, [spec.group]
            )
        case schema.MannWhitney():
            levels = " and ".join(map(str, spec.levels)) if spec.levels else "two levels"
            return (
                f"Two-sided rank test of {spec.value} between {levels} of {spec.group} (Mann and Whitney 1947)"
                f"{_equally(spec, [spec.group])}; the estimate is the chance that a value in the first is the larger"
            )
        case schema.KrippendorffAlpha():
            return f"Krippendorff's {_level(spec)} alpha {_coded(spec)} (Krippendorff 2011)"
        case schema.PairwiseAlpha():
            means = f"overall and within and between {spec.attribute}" if spec.attribute else "over pairs"
            return f"Two-coder {_level(spec)} alphas {_coded(spec)}, with plain means {means} (Krippendorff 2011)"
        case schema.Concordance():
            return (
                f"Mean two-coder {_level(spec)} alpha {_coded(spec)}, each against {spec.reference} (Krippendorff 2011)"
            )
        case schema.CohenKappa():
            return f"Cohen's kappa {_coded(spec)}, averaged over pairs if there are several (Cohen 1960; Light 1971)"
        case schema.FleissKappa():
            return f"Fleiss' kappa {_coded(spec)} (Fleiss 1971)"
        case schema.MixedModel():
            tests = "Satterthwaite tests (Kuznetsova et al. 2017)" if spec.test == "satterthwaite" else "Wald z tests"
            fit = "REML" if spec.reml else "maximum likelihood"
            base = "".join(f", each {name} against {level}" for name, level in spec.reference.items())
            return f"Linear mixed model {spec.formula}{base}, fitted by {fit} (Bates et al. 2015), with {tests}"
        case schema.PythonEstimate():
            return f"Computed by the study's own function {spec.python}"
        case schema.CommandEstimate():
            return f"Computed by the study's own program, {' '.join(spec.command)}"
        case schema.Difference():
            fixed = spec.hold_fixed and _side(spec.sides[spec.hold_fixed])
            held = f", with {fixed} held fixed, so that its uncertainty is left out" if fixed else ""
            return f"Difference of {_side(spec.of)} minus {_side(spec.minus)}{held}"


def _names(columns: tuple[str, ...]) -> str:
    return " × ".join(columns)


def _level(spec: schema.AlphaEstimate) -> str:
    return spec.level or "nominal"


def _coded(spec: schema.AgreementEstimate) -> str:
    return f"of {spec.value}, as given by {spec.coder} to each {_names(spec.unit)}"


def _side(side: schema.Side) -> str:
    picks = [*([side.term] if side.term else []), *(f"{name} = {level}" for name, level in side.by.items())]
    return f"{side.estimate} ({', '.join(picks)})" if picks else side.estimate
