"""Parts of a study that act on nothing. Each may be meant, so `plan` points them out and refuses none."""

from collections.abc import Iterator

from panelrun.study.model import Study


def unused_parts(study: Study) -> Iterator[str]:
    stages = study.stages.values()
    for stage in stages:
        for factor in stage.spec.factors:
            readers = [each for each in stages if factor in each.levels]
            in_templates = any(factor in template.names for each in readers for template in each.templates.values())
            in_overrides = any(factor in override.when for override in stage.spec.overrides)
            if not (in_templates or in_overrides or any(each.spec.protocol for each in readers)):
                yield f"No prompt or override uses the factor {factor!r}, so its levels are sent the same requests."
    named = {gate for estimate in study.spec.estimates.values() for gate in estimate.gates}
    named |= {gate for stage in stages for gate in stage.admitted_by}
    for name, gate in study.spec.gates.items():
        if study.spec.estimates and not gate.is_floor and gate.otherwise != "flag" and name not in named:
            yield f"No estimate has `gates: [{name}]`, so that gate will {gate.otherwise} nothing."
