"""`status`: progress, as `run` shows it too. It has counts and spend, never estimates."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import panelrun
from panelrun.cli.app import AsJson, RunPlace, print_json
from panelrun.cli.text import columns, duration, say
from panelrun.counts import plural
from panelrun.money import format_usd

if TYPE_CHECKING:
    from panelrun.runs.progress import Progress

BAR_WIDTH = 24
PLAIN_LINE_EVERY_S = 5.0


def status(run: RunPlace, as_json: AsJson = False) -> None:
    """Show a run's progress and spend."""
    progress = panelrun.status(run)
    print_json(progress) if as_json else say(*progress_lines(progress))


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
    from panelrun.readings import STATUSES

    statuses = ", ".join(f"{count:,} {status}" for status in STATUSES[:-1] if (count := progress.totals[status]))
    prefix = marks(simulated=progress.simulated, registered=progress.registered)
    return f"{prefix}{_calls(progress)}{f' ({statuses})' * bool(statuses)}; {_spend(progress)}"


def _call_table(progress: "Progress", most_rows: int | None) -> list[str]:
    from panelrun.readings import STATUSES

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
