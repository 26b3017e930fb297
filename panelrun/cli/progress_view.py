"""Progress, as `run`, `status` and `rehearse` show it: counts and spend, never estimates."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from panelrun.cli.text import columns, duration, fitted, say
from panelrun.counts import plural
from panelrun.money import format_usd
from panelrun.readings import STATUSES

if TYPE_CHECKING:
    from rich.live import Live

    from panelrun.runs.progress import Progress

BAR_WIDTH = 24
PLAIN_LINE_EVERY_S = 5.0


def marks(*, simulated: bool, registered: bool) -> str:
    return "".join(
        f"[{mark}] " for mark, applies in (("SIMULATED", simulated), ("EXPLORATORY", not registered)) if applies
    )


def progress_lines(progress: "Progress", most_rows: int | None = None) -> Iterator[str]:
    yield f"{marks(simulated=progress.simulated, registered=progress.registered)}{progress.name}: {progress.state}"
    if progress.calls:
        yield from _call_table(progress, most_rows)
        done, total = _done_and_total(progress)
        filled = BAR_WIDTH * done // max(total, 1)
        bar = f"{'█' * filled}{'░' * (BAR_WIDTH - filled)} " if progress.state == "running" else ""
        yield bar + _calls(progress)
    if progress.models or progress.cap_usd:
        yield _spend(progress)
    for slow in progress.slowest:
        yield f"  {slow.call_id[:12]} ({slow.stage}, {slow.model}) has been out for {duration(slow.seconds)}"
    yield from progress.reasons


def summary_line(progress: "Progress") -> str:
    statuses = ", ".join(f"{count:,} {status}" for status in STATUSES[:-1] if (count := progress.totals[status]))
    prefix = marks(simulated=progress.simulated, registered=progress.registered)
    return f"{prefix}{_calls(progress)}{f' ({statuses})' * bool(statuses)}; {_spend(progress)}"


class Display:
    """A table that redraws itself on a terminal; elsewhere, a plain line every few seconds."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._printed_at = time.monotonic()
        self._said: set[str] = set()

    def __call__(self, progress: "Progress") -> None:
        if sys.stdout.isatty():
            self._redraw(progress)
            return
        news = [reason for reason in progress.reasons if reason not in self._said]
        self._said.update(news)
        if news or time.monotonic() - self._printed_at >= PLAIN_LINE_EVERY_S:
            self._printed_at = time.monotonic()
            say(summary_line(progress), *news)

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def _redraw(self, progress: "Progress") -> None:
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(auto_refresh=False, transient=True)
            self._live.start()
        lines = progress_lines(progress, most_rows=max(self._live.console.height - 12, 4))
        self._live.update(Text(fitted(lines, sys.stdout)), refresh=True)


@contextmanager
def rehearsal_progress() -> Iterator[Callable[[int, int], None]]:
    """On standard error: a bar on a terminal, and elsewhere a plain line every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        parts = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*parts, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("Rehearsing", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    printed_at = time.monotonic()

    def plain_line(done: int, total: int) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at >= PLAIN_LINE_EVERY_S:
            printed_at = time.monotonic()
            print(f"{done:,} of {total:,} simulated runs", file=sys.stderr)

    yield plain_line


def _call_table(progress: "Progress", most_rows: int | None) -> list[str]:
    shown = [status for status in STATUSES if progress.totals[status] or status == "ok"]
    rows = {
        (stage, model): Counter(counts) for stage, models in progress.calls.items() for model, counts in models.items()
    }
    if most_rows is not None and len(rows) > most_rows:
        rows = {
            (stage, plural(len(models), "model")): sum(map(Counter, models.values()), Counter[str]())
            for stage, models in progress.calls.items()
        }
    body = [[*names, *(f"{counts[status]:,}" for status in shown)] for names, counts in rows.items()]
    return columns([["stage", "model", *shown], *body], left=2)


def _done_and_total(progress: "Progress") -> tuple[int, int]:
    totals = progress.totals
    return totals.total() - totals["not_sent"], totals.total() + progress.calls_to_come


def _calls(progress: "Progress") -> str:
    done, total = _done_and_total(progress)
    text = f"{done:,} of {'up to ' * bool(progress.calls_to_come)}{plural(total, 'call')}"
    if progress.state == "running":
        text += f", {progress.in_flight:,} in flight"
        text += f", {duration(progress.seconds_left)} left" if progress.seconds_left else ""
    return text


def _spend(progress: "Progress") -> str:
    parts = [f"{format_usd(progress.billed_usd)} billed"]
    parts += [f"{format_usd(progress.unconfirmed_usd)} unconfirmed"] * bool(progress.unconfirmed_usd)
    batched = f" ({plural(progress.in_batches, 'call')} in batches)" * bool(progress.in_batches)
    parts += [f"{format_usd(progress.reserved_usd)} reserved{batched}"] * bool(progress.reserved_usd)
    return f"{', '.join(parts)} of a {format_usd(progress.cap_usd)} cap{' (simulated)' * progress.simulated}"
