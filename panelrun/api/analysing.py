"""Analysing a run, and writing its tables, results and report."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from panelrun.analysis.pipeline import analyse
from panelrun.analysis.results import Results, encode_results
from panelrun.analysis.tables.export import export_table
from panelrun.api.concluding import compute_results
from panelrun.api.correcting import corrected_study
from panelrun.errors import InputError, suggest
from panelrun.report.html import render_html
from panelrun.report.markdown import render_markdown
from panelrun.runs.history import PARTIAL_LOOK, primary_design
from panelrun.runs.inventory import refuse_edited_record, write_inventory
from panelrun.runs.published import keep_published
from panelrun.runs.recovery import Records
from panelrun.runs.stored import all_readings, stored_records, stored_study
from panelrun.runs.trust import require_trust
from panelrun.storage.run import MARKDOWN_FILE, REPORT_FILE, RESULTS_FILE, TABLES, StoredRun
from panelrun.storage.seal import check_sealed_bytes
from panelrun.study.model import Study


def analyze(run: str | Path, *, partial: bool = False, trust: bool = False, study: str | Path | None = None) -> Results:
    """Run the analysis again. An unfinished run needs `partial`; its figures are then withheld, and the look is logged
    in the run. With `study`, the run first takes up that file's changed parsers and analysis, and sends nothing."""
    stored = StoredRun.open(run)
    if stored.seal() is None and not partial:
        raise InputError(
            f"{run}: collection has not finished, so there is no result yet. Resume it with `panelrun run`; "
            "--partial shows the figures so far as withheld, and logs that you looked"
        )
    refuse_edited_record(stored)
    if seal := stored.seal():
        check_sealed_bytes(stored.store, seal)
    keep_published(stored)
    if study is not None:
        from panelrun.api.revising import revise

        stored = revise(stored.store, Path(study), partial=partial, trust=trust)
    current = stored_study(stored)
    require_trust(current, str(run), trust=trust)
    if (primary := primary_design(stored)) is not stored.design:
        require_trust(stored_study(stored, primary), str(run), trust=trust)
    if (seal := stored.seal()) is None:
        stored.log_event(PARTIAL_LOOK, "the figures were looked at before collection had finished")
    return conclude(stored, stored_records(stored, current), finished_at=seal.sealed_at if seal else None)


def conclude(run: StoredRun, records: Records, *, finished_at: str | None) -> Results:
    """Write the run's tables, results and reports. With no `finished_at` it is partial."""
    store = run.store
    if finished_at and run.manifest.first_results_at is None:
        run.manifest.first_results_at = finished_at
        run.save()
    with tempfile.TemporaryDirectory(prefix="panelrun-") as scratch:
        results = compute_results(
            run,
            records.collection,
            lambda: all_readings(records),
            records.ledger,
            finished_at=finished_at,
            tables_dir=Path(scratch),
        )
        tables = {f"{TABLES}/{table.name}": table for table in Path(scratch).glob("*.parquet")}
        for name in store.sizes(TABLES).keys() - tables.keys():
            store.delete(name)  # an earlier analysis's would pass for this one's
        for name, table in tables.items():
            store.upload(name, table)
    store.write(RESULTS_FILE, encode_results(results))
    store.write(MARKDOWN_FILE, render_markdown(results).encode())
    store.write(REPORT_FILE, render_html(results).encode())
    if finished_at:
        write_inventory(run)
    return results


def export(run: str | Path, to: str | Path, *, stage: str | None = None, trust: bool = False) -> int:
    """Write a stage's table, or any of the study's tables, as CSV, JSON Lines or Parquet. Returns its rows."""
    with table_file(run, stage, trust=trust) as parquet:
        return export_table(parquet, Path(to))


@contextmanager
def table_file(run: str | Path, name: str | None, *, trust: bool = False) -> Iterator[Path]:
    """A table as a local Parquet file, for as long as the context lasts."""
    stored = StoredRun.open(run)
    is_finished = stored.seal() is not None
    saved = f"{TABLES}/{name}.parquet"
    with tempfile.TemporaryDirectory(prefix="panelrun-") as scratch:
        if is_finished and saved in stored.store.sizes(TABLES):
            yield stored.store.download(saved, Path(scratch))
            return
        study = stored_study(stored)
        name = _table_name(study, name)
        if is_finished and (saved := f"{TABLES}/{name}.parquet") in stored.store.sizes(TABLES):
            yield stored.store.download(saved, Path(scratch))
            return
        require_trust(study, str(run), trust=trust)
        if not is_finished:
            stored.log_event(PARTIAL_LOOK, f"table {name} was exported before collection had finished")
        readings = all_readings(stored_records(stored, study))
        findings = analyse(
            corrected_study(study), readings, tables_dir=Path(scratch), simulated=stored.manifest.simulated
        )
        if name in findings.failed_tables:
            raise InputError(findings.failed_tables[name])
        yield Path(scratch) / f"{name}.parquet"


def _table_name(study: Study, name: str | None) -> str:
    names = [*study.stages, *study.spec.tables]
    if name is None and len(study.stages) == 1:
        return names[0]
    if name is None:
        raise InputError(f"say which table with --stage; choose from {', '.join(names)}")
    if name not in names:
        raise InputError(f"--stage: no stage or table {name!r}; {suggest(name, names)}")
    return name
