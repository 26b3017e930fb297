"""Parts of a study that act on nothing. Each may be meant, so `plan` points them out and refuses none."""

from collections.abc import Iterator

from panelrun.counts import plural
from panelrun.study.model import Study


def unused_parts(study: Study) -> Iterator[str]:
    stages = study.stages.values()
    for stage in stages:
        for factor in stage.spec.factors:
            readers = [each for each in stages if factor in each.levels]
            in_templates = any(factor in template.names for each in readers for template in each.templates.values())
            in_overrides = any(factor in override.when for override in stage.spec.overrides)
            counts_examples = stage.spec.examples is not None and stage.spec.examples.count == factor
            if not (in_templates or in_overrides or counts_examples or any(each.spec.protocol for each in readers)):
                yield f"No prompt or override uses the factor {factor!r}, so its levels are sent the same requests."
        if (shuffle := stage.shuffle) and stage.spec.shuffle is shuffle.spec:
            kept = [row for row in range(len(stage.bank)) if shuffle.keeps(stage.bank.row(row))]
            if kept:
                yield (
                    f"Stage {stage.name!r} does not shuffle {plural(len(kept), 'item')} with an option that matches "
                    f"`shuffle.keep`, as 'None of the above' does by default. The first is {stage.bank.place(kept[0])}."
                )
    named = {gate for estimate in study.spec.estimates.values() for gate in estimate.gates}
    named |= {gate for stage in stages for gate in stage.admitted_by}
    for name, gate in study.spec.gates.items():
        if study.spec.estimates and not gate.is_floor and gate.otherwise != "flag" and name not in named:
            yield f"No estimate has `gates: [{name}]`, so that gate will {gate.otherwise} nothing."
