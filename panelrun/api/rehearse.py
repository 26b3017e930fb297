"""`rehearse`: many simulated runs of a study, with no call."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from panelrun.errors import InputError, suggest
from panelrun.planning.plan import check_study
from panelrun.readings import Reading
from panelrun.rehearsal.pilot import Observed, observe
from panelrun.rehearsal.processes import Job, simulate_all
from panelrun.rehearsal.results import Outcome, Rehearsal, tally
from panelrun.rehearsal.variation import designs, plan_changes
from panelrun.runs.run import Run
from panelrun.simulator.script import Script
from panelrun.study.load import load_study
from panelrun.study.model import Study

MOST_RUNS, MOST_PROCESSES = 100_000, 256


def rehearse(
    study: str | Path,
    *,
    scenario: str | None = None,
    runs: int = 1000,
    seed: int | None = None,
    vary: Mapping[str, Sequence[int]] | None = None,
    power: float = 0.8,
    decision: str | None = None,
    pilot: str | Path | None = None,
    smoke: bool = False,
    processes: int | None = None,
    html: str | Path | None = None,
    trust: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Rehearsal:
    """How often each verdict would come out under a scenario, and at what cost. The same seed gives the same result.

    `vary`, such as `{"samples": [2, 4, 8]}`, compares designs on one decision's power. A `pilot` run, or the study's
    `smoke` calls, can give the failure rates and token counts. `on_progress` is told the runs done and their total.
    """
    _check_options(runs, power, processes, html)
    sizes = designs(vary or {})
    loaded = load_study(Path(study), simulated=True)
    spec, routes = loaded.spec, check_study(loaded).plan.routes
    if not routes:
        raise InputError(f"{study} sends no calls, so there is nothing to rehearse")
    assumed = Script(loaded, scenario).scenario
    decision = _decision(loaded, decision, is_needed=bool(vary))
    job = Job(
        name=str(study),
        source=loaded.source,
        files=loaded.files,
        routes=routes,
        scenario=scenario,
        pilot=_observed(loaded, study, pilot, smoke, trust),
        changes=plan_changes(loaded, vary, decision, scenario) if vary and decision else {},
        designs=sizes,
        runs=runs,
        seed=spec.seed if seed is None else seed,
    )
    with closing(simulate_all(job, processes or _cores())) as simulated_runs:
        outcomes = _announced(simulated_runs, len(sizes) * runs, on_progress)
        found = [tally(spec, assumed, size, islice(outcomes, runs)) for size in sizes]
    compared = [(each, each.decisions[decision]) for each in found if decision and each.varied]
    enough = [each for each, rates in compared if not rates.false_positive and rates.detects.share >= power]
    rehearsal = Rehearsal(
        name=spec.name,
        scenario=scenario,
        runs=runs,
        seed=job.seed,
        cap_usd=spec.budget.max_usd if spec.budget else None,
        pilot_calls=sum(count for _, count in job.pilot),
        designs=found,
        decision=decision,
        target_power=power,
        cheapest=min(enough, key=lambda each: (each.cost.usd.mean, each.calls.mean)).varied if enough else None,
    )
    if html is not None:
        _write_page(rehearsal, Path(html))
    return rehearsal


def _check_options(runs: int, power: float, processes: int | None, html: str | Path | None) -> None:
    if not 1 <= runs <= MOST_RUNS:
        raise InputError(f"--runs must be between 1 and {MOST_RUNS:,}")
    if not 0 < power < 1:
        raise InputError("--power must be between 0 and 1, as in 0.8")
    if processes is not None and not 1 <= processes <= MOST_PROCESSES:
        raise InputError(f"--processes must be between 1 and {MOST_PROCESSES}")
    if html is not None and not (Path(html).suffix in (".html", ".htm") and Path(html).parent.is_dir()):
        raise InputError(f"--html: cannot write {html}; name a file ending in .html, in a folder that exists")


def _decision(study: Study, named: str | None, *, is_needed: bool) -> str | None:
    decisions = study.spec.decisions
    if named is not None and named not in decisions:
        raise InputError(f"--decision: no decision {named!r}; {suggest(named, decisions)}")
    if is_needed and not decisions:
        raise InputError("--vary compares designs on a decision's power; add one under `decisions:`")
    return named or next(iter(decisions), None)


def _observed(
    study: Study, path: str | Path, pilot: str | Path | None, smoke: bool, trust: bool
) -> list[tuple[Observed, int]]:
    readings: Iterator[Reading]
    if pilot is not None and smoke:
        raise InputError("give --pilot or --smoke, not both")
    if smoke:
        from panelrun.api.smoke import smoke_readings

        readings, lack = iter(smoke_readings(path)), f"--smoke: no smoke call fits {path}; run `panelrun smoke` first"
    elif pilot is not None:
        readings = Run.open(pilot, trust=trust).outcomes()
        lack = f"--pilot: {pilot} has no finished call with a stage's and a model's name from {path}"
    else:
        return []
    stages = study.stages
    if not (found := observe(r for r in readings if r.stage in stages and r.model in stages[r.stage].models)):
        raise InputError(lack)
    return found


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _announced(outcomes: Iterator[Outcome], total: int, tell: Callable[[int, int], None] | None) -> Iterator[Outcome]:
    for done, outcome in enumerate(outcomes, 1):
        if tell:
            tell(done, total)
        yield outcome


def _write_page(rehearsal: Rehearsal, path: Path) -> None:
    from panelrun.rehearsal.content import rehearsal_document
    from panelrun.report.html import to_html

    try:
        path.write_text(to_html(rehearsal_document(rehearsal)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html: cannot write {path}: {error.strerror}") from None
