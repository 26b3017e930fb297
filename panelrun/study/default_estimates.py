"""The estimates of a study that has `scores` and names none."""

from collections.abc import Iterator, Mapping

from panelrun.study.estimate_base import Estimate
from panelrun.study.estimate_schema import Mean, PairedDifference
from panelrun.study.stage import Stage


def default_estimates(stages: Mapping[str, Stage]) -> dict[str, Estimate]:
    """Each score by model and condition, and its paired differences between the levels of each of those."""
    scored = [stage for stage in stages.values() if stage.spec.scores]
    return {
        name: estimate
        for stage in scored
        for score in stage.spec.scores
        for name, estimate in _of_score(stage, score, f"{stage.name}.{score}" if len(scored) > 1 else score)
    }


def _of_score(stage: Stage, score: str, name: str) -> Iterator[tuple[str, Estimate]]:
    counts = {"parent_model": len(stage.source.models) if stage.source else 0}
    counts |= {"model": stage.first or len(stage.models)} | {each: len(levels) for each, levels in stage.levels.items()}
    compared = [column for column, count in counts.items() if count > 1]
    by = tuple(column for column in counts if column in compared or column == "model")
    yield name, Mean(method="mean", table=stage.name, value=score, by=by)
    for column in compared:
        yield (
            f"{name} between levels of {column}",
            PairedDifference(
                method="paired_difference",
                table=stage.name,
                value=score,
                group=column,
                by=tuple(other for other in compared if other != column),
                correct="holm",
            ),
        )
