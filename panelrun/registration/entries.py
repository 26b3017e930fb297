"""Making a lock's entry from a checked study."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

from panelrun.analysis.outline import planned_stages
from panelrun.money import format_usd
from panelrun.providers.wire import Route
from panelrun.storage.run import timestamp
from panelrun.study.changes import changes_since, table_checksums
from panelrun.study.defaults import Defaults
from panelrun.study.design import resolved_design
from panelrun.study.load import load_study, open_study
from panelrun.study.lock import LOCK_FORMAT, KnownRun, LockEntry, Parent, StudyLock, lock_path, read_lock
from panelrun.study.model import Study
from panelrun.study.routes import Prices


def new_entry(
    study: Study,
    path: Path,
    routes: Mapping[str, Route],
    defaults: Defaults,
    runs: list[KnownRun],
    earlier: StudyLock | None,
) -> LockEntry:
    return LockEntry(
        format=LOCK_FORMAT,
        at=timestamp(),
        panelrun_version=version("panelrun"),
        known_runs=runs,
        summary=list(_summary(study)),
        design=resolved_design(study),
        defaults=defaults,
        prices={m: (route.price, route.price_source) for m, route in routes.items() if route.price_source != "study"},
        parent=parent_of(study, path, earlier),
        tables=table_checksums(study),
    )


def parent_of(study: Study, path: Path, earlier: StudyLock | None) -> Parent | None:
    """Once bound, a study stays bound to its parent as it then stood, whatever becomes of the parent's files."""
    if (extends := study.spec.extends) is None:
        return None
    if earlier and earlier.head.design.get("extends") == extends:
        return earlier.head.parent
    if "\0" in extends or (parent := path.parent / extends).resolve() == path.resolve():
        raise study.fail(("extends",), "name the file of another study")
    if (lock := read_lock(parent)) is None:
        raise study.fail(("extends",), f"{extends} is not registered (there is no {lock_path(parent)}); register it")
    return Parent(lock.head.design["name"], lock.head.hash, lock.head.design)


def load_with_lock(path: Path, *, simulated: bool = True, amending: bool = False) -> tuple[Study, StudyLock | None]:
    """A study that may have been edited since its lock, at those of the frozen prices that still apply. Under a
    format-1 lock it is migrated, unless it has changed: an amendment takes today's defaults."""
    if (lock := read_lock(path)) is None:
        return load_study(path, simulated=simulated), None
    study = load_study(path, prices=lock.prices, simulated=simulated, migrated=lock.head.format == 1 and not amending)
    if (prices := _prices_that_stand(lock, study)) != lock.prices or (
        study.migrated and changes_since(lock.head, study)
    ):
        study = open_study(study.source, study.files, name=str(path), prices=prices, simulated=simulated)
    return study, lock


def _prices_that_stand(lock: StudyLock, study: Study) -> Prices:
    """A frozen price belongs to a provider's model, not to the study's name for it."""
    old, new = lock.head.design["models"], resolved_design(study)["models"]
    return {
        name: price
        for name, price in lock.prices.items()
        if name in new and all(old[name].get(key) == new[name].get(key) for key in ("id", "preset"))
    }


def _summary(study: Study) -> Iterator[str]:
    from panelrun.analysis.design.sentences import planned_defaults
    from panelrun.analysis.design.study_design import StudyDesign
    from panelrun.analysis.estimators.descriptions import EXPLANATIONS, describe_procedures, describe_target

    yield from planned_stages(study)
    design = StudyDesign.of(study)
    said = set[str]()
    for name, estimate in study.spec.estimates.items():
        gates = f" It must pass {', '.join(design.gates[name])}." if design.gates[name] else ""
        resolved = design.estimates[name].spec if name in design.estimates else estimate
        new = [each for each in describe_procedures(resolved) if not (each in said and each.startswith(EXPLANATIONS))]
        said.update(new)
        yield f"Estimate {name}: {' '.join([describe_target(resolved), *new])}{gates}"
    yield from planned_defaults(study, design)
    for name, rules in study.spec.decisions.items():
        yield f"Decision {name} takes the first rule that holds: {', '.join(rule.verdict for rule in rules)}."
    if budget := study.spec.budget:
        yield f"Spend is capped at {format_usd(budget.max_usd)}."
