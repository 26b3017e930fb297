"""`run`: collect a study's calls, then analyse them. The same call resumes."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import msgspec

from panelrun.api.options import RunKeywords, RunOptions
from panelrun.api.services import Services
from panelrun.errors import InputError
from panelrun.monitoring.publishing import publishing
from panelrun.runs.routes import load_bound_study, routes_of
from panelrun.storage.run import REPORT_FILE, StoredRun
from panelrun.storage.store import open_store
from panelrun.study.design import design_hash, resolved_design
from panelrun.workers.keys import read_key

if TYPE_CHECKING:
    from panelrun.analysis.results import Results
    from panelrun.api.planning import Plan
    from panelrun.runs.progress import Progress


class RunOutcome(msgspec.Struct):
    location: str
    progress: "Progress"
    results: "Results | None"  # None if the run stopped early; `progress.reasons` says why

    @property
    def finished(self) -> bool:
        return self.results is not None

    @property
    def report(self) -> str | None:
        return f"{self.location}/{REPORT_FILE}" if self.results else None


def run(
    study: str | Path,
    out: str | Path,
    *,
    on_plan: "Callable[[Plan], None] | None" = None,
    on_progress: "Callable[[Progress], None] | None" = None,
    **keywords: Unpack[RunKeywords],
) -> RunOutcome:
    """Raises InputError only before anything is sent."""
    options, store = RunOptions(**keywords), open_store(out)
    try:
        found = StoredRun.find(store)
    except OSError as error:
        raise InputError(f"cannot use {out}: {error.strerror or error}") from None
    loaded, _ = load_bound_study(Path(study), found, simulated=options.simulate)
    routes = routes_of(loaded)
    is_finished = found and found.seal() and found.design.hash == design_hash(resolved_design(loaded))
    for route in routes.values():
        is_sent_from_here = not options.simulate and (options.workers > 0 or route.batch)
        if is_sent_from_here and (options.retry_failed or not is_finished):
            read_key(route)

    with publishing("run", options.metrics_host, options.metrics_port) as publish:

        def watch(progress: "Progress") -> None:
            publish(progress)
            if on_progress:
                on_progress(progress)

        with Services(Path(study), store.location, routes, options) if routes else nullcontext() as services:
            # Only now, so that the processes just started load side by side with the rest of ours.
            from panelrun.api.collecting import carry_out

            progress, results = carry_out(loaded, Path(study), store, services, options, on_plan, watch)
        publish(progress)
    return RunOutcome(store.location, progress, results)
