"""`compare`: two finished runs, both read by the parser and analysis of the first."""

import tempfile
from pathlib import Path

from panelrun.comparison.pairing import compare_rereadings
from panelrun.comparison.rereading import Rereading
from panelrun.comparison.results import ComparedRun, Comparison
from panelrun.errors import InputError
from panelrun.runs.history import primary_design
from panelrun.runs.inventory import refuse_edited_record
from panelrun.runs.stored import stored_study
from panelrun.runs.trust import require_trust
from panelrun.storage.run import StoredRun
from panelrun.storage.seal import check_sealed_bytes


def compare(old: str | Path, new: str | Path, *, trust: bool = False) -> Comparison:
    """Offline, and changes neither run. Only the first run's code is executed, so only that needs `trust`."""
    before, after = StoredRun.open(old), StoredRun.open(new)
    runs = _finished(before, str(old)), _finished(after, str(new))
    if before.manifest.id == after.manifest.id:
        raise InputError(f"{old} and {new} are one run; to re-run its study, give `panelrun run` a new --out")
    # What was changed after results were seen is post hoc, and no part of a run's sealed design.
    old_sealed, new_sealed = (run.as_under(primary_design(run)) for run in (before, after))
    first, second = stored_study(old_sealed), stored_study(new_sealed)
    require_trust(first, str(old), trust=trust)
    with tempfile.TemporaryFile() as early, tempfile.TemporaryFile() as late:
        sides = Rereading(first, before, old_sealed, first, early), Rereading(first, after, new_sealed, second, late)
        return compare_rereadings(first, *sides, runs)


def _finished(run: StoredRun, location: str) -> ComparedRun:
    if (seal := run.seal()) is None:
        raise InputError(
            f"{location}: collection has not finished, so it cannot be compared yet; resume it with `panelrun run`"
        )
    refuse_edited_record(run)
    check_sealed_bytes(run.store, seal)
    manifest = run.manifest
    return ComparedRun(location, manifest.id, manifest.name, manifest.simulated, seal.sealed_at)
