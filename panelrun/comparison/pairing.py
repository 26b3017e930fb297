"""From two runs that have been read alike to their comparison."""

from collections.abc import Iterator

from panelrun.analysis.pipeline import Analysis
from panelrun.analysis.tables.sql import SqlError
from panelrun.comparison.figures import Figures, stages_read, with_pooled_estimates
from panelrun.comparison.rereading import SERVING, Rereading
from panelrun.comparison.results import (
    ComparedRun,
    Comparison,
    Panel,
    ServingChange,
    Verdicts,
)
from panelrun.comparison.rows import paired_estimate
from panelrun.comparison.shifts import METHOD, judge
from panelrun.errors import InputError
from panelrun.study.changes import change_lines, changes_between
from panelrun.study.model import Study


def compare_rereadings(
    first: Study, old: Rereading, new: Rereading, runs: tuple[ComparedRun, ComparedRun]
) -> Comparison:
    differences = change_lines(changes_between(first, new.own))
    panels, not_compared = _panels(first, old, new)
    if not panels:
        reasons = [f"  {place}: {why}" for place, why in not_compared.items()] or ["  the first study has no stages"]
        changes = ["The designs differ:", *(f"  {change}" for change in differences[:8])] if differences else []
        raise InputError("\n".join(["these runs have no replies that can be compared:", *reasons, *changes]))

    shared = {name: panel.pooled for name, panel in panels.items()}
    estimates = {}
    with Analysis(with_pooled_estimates(old.study)) as early, Analysis(with_pooled_estimates(new.study)) as late:
        before, after = Figures(old, shared, early), Figures(new, shared, late)
        sources = {name: _sources(early, name, panels) for name in first.spec.estimates}
        for name, stages in sources.items():
            found = stages if isinstance(stages, str) else paired_estimate(before, after, name, stages)
            if isinstance(found, str):
                not_compared[f"estimates.{name}"] = found
            else:
                estimates[name] = found
    judge([row for estimate in estimates.values() for row in estimate.rows])
    return Comparison(
        old=runs[0],
        new=runs[1],
        simulated=runs[0].simulated or runs[1].simulated,
        design_differences=differences,
        imported=[name for name in panels if first.stages[name].replies or new.own.stages[name].replies],
        panels=panels,
        serving_changes=list(_serving_changes(old, new)),
        estimates=estimates,
        decisions={
            name: Verdicts(before.whole.decisions[name].verdict, after.whole.decisions[name].verdict)
            for name, rules in first.spec.decisions.items()
            if all(rule.estimate in (None, *estimates) for rule in rules)
        },
        not_compared=not_compared,
        method=METHOD,
    )


def _panels(first: Study, old: Rereading, new: Rereading) -> tuple[dict[str, Panel], dict[str, str]]:
    panels, not_compared = {}, {}
    for name, stage in first.stages.items():
        before, after = (dict(sorted(side.counts[name].items())) for side in (old, new))
        pooled = [model for model in before if before[model].answered and model in after and after[model].answered]
        why = old.obstacles.get(name) or new.obstacles.get(name)
        if stage.parent and stage.parent not in panels:
            why = f"it is fed by stage {stage.parent}, which is not compared"
        if why or not pooled:
            not_compared[f"stages.{name}"] = why or "no model answered it in both runs"
        else:
            panels[name] = Panel(before, after, pooled)
    return panels, not_compared


def _sources(analysis: Analysis, name: str, panels: dict[str, Panel]) -> dict[str, Panel] | str:
    """The stages whose replies an estimate reads, or else why it is not compared."""
    try:
        read, judged = stages_read(analysis, name)
    except (InputError, SqlError) as error:
        return analysis.refuse(InputError(error) if isinstance(error, SqlError) else error)
    if lacking := sorted((read | judged) - panels.keys()):
        return f"it needs stage {lacking[0]}, which is not compared"
    return {stage: panel for stage, panel in panels.items() if stage in read} or "it reads no replies"


def _serving_changes(old: Rereading, new: Rereading) -> Iterator[ServingChange]:
    for model in sorted({model for model, _ in old.servings} & {model for model, _ in new.servings}):
        for field, what in SERVING.items():
            before, after = (sorted(side.servings.get((model, field), ())) for side in (old, new))
            if before != after:
                yield ServingChange(model, what, before, after)
