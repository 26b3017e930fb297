"""One design's findings. A format-1 design is analysed twice: as it was registered, and by today's rules."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from panelrun.analysis.design.study_design import StudyDesign
from panelrun.analysis.pipeline import analyse
from panelrun.analysis.results import Basis, Correction, Findings
from panelrun.errors import InputError
from panelrun.readings import Reading
from panelrun.registration.checks.published import first_mismatch
from panelrun.registration.corrections import correct
from panelrun.storage.run import StoredRun
from panelrun.study.changes import changed_defaults, refusal
from panelrun.study.defaults import resolved_defaults
from panelrun.study.format1 import with_released_estimates
from panelrun.study.model import Study
from panelrun.trials.trials import number_trials

REGISTERED_TABLES = "format-1"  # a folder among the tables, for `verify` to check the published ones against


class Analysed(NamedTuple):
    findings: Findings
    correction: Correction | None = None


def analyse_design(
    run: StoredRun,
    study: Study,
    readings: Callable[[], Iterable[Reading]],
    published: Findings | None,
    *,
    tables_dir: Path | None,
    partial: bool = False,
) -> Analysed:
    """With no `tables_dir` the run is unfinished, and has no verdict to correct."""
    partial, simulated, today = partial or tables_dir is None, run.manifest.simulated, corrected_study(study)
    refuse_other_defaults(run, study)
    findings = analyse(today, readings(), partial=partial, tables_dir=tables_dir, simulated=simulated)
    if not study.migrated or tables_dir is None:
        return Analysed(findings)
    released = study.variant(with_released_estimates(study.spec), study.files)
    tables = tables_dir / REGISTERED_TABLES
    registered = analyse(released, readings(), partial=partial, tables_dir=tables, simulated=simulated, as_written=True)
    mismatch = first_mismatch(study, published, registered) if published else None
    earlier = registered if mismatch or not published else published
    basis: Basis = "published" if earlier is published else "registered" if run.manifest.registration else "planned"
    correction = correct((today, study), StudyDesign.of(today), findings, earlier, basis)
    correction.mismatch = mismatch
    return Analysed(findings, correction)


def refuse_other_defaults(run: StoredRun, study: Study) -> None:
    """`study` is that of the run's design. It runs the study's code."""
    if run.design.defaults:
        defaults = resolved_defaults(study, StudyDesign.of(study).for_lock())
        if changes := changed_defaults(run.design.defaults, defaults):
            raise InputError(
                refusal(
                    f"this panelrun has other defaults than {run.store.location}/designs/{run.design.number}",
                    [*map(str, changes)],
                    f"Use the panelrun that it was made with; the run began with {run.manifest.panelrun_version}.",
                )
            )


def corrected_study(study: Study) -> Study:
    """With its files' columns typed as they are today, unless that would plan other calls than were made."""
    if not study.migrated:
        return study
    try:
        today = study.with_files_as_written()
        planned, now = number_trials(study), number_trials(today)
    except InputError:  # such as a stage's `where` that compares a column which is now text with a number
        return study
    is_same = all(np.array_equal(planned[name].samples_by_crossing, now[name].samples_by_crossing) for name in planned)
    return today if is_same else study
