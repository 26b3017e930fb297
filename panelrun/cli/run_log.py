"""A run as events. Like its progress on a terminal, they hold counts and spend, and never an estimate."""

import logging
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from panelrun.api.run import RunOutcome
    from panelrun.planning.plan import Plan
    from panelrun.runs.progress import Progress

log = logging.getLogger("panelrun.scheduler")

PROGRESS_EVERY_S = 5.0


class RunLog:
    def __init__(self, simulate: bool) -> None:
        self._simulate = simulate
        self._logged_at = float("-inf")
        self._notices: list[str] = []

    def planned(self, plan: "Plan") -> None:
        keys = [{"variable": use.variable, "host": use.host} for use in plan.keys if not self._simulate]
        facts = {"study": plan.name, "simulated": self._simulate, "planned_calls": plan.calls, "keys": keys}
        log.info("planned %s", plan.name, extra={"event": "run_planned", "facts": facts})

    def progressed(self, progress: "Progress") -> None:
        if progress.state != "running":
            return
        for notice in progress.reasons:
            if notice not in self._notices:
                log.warning("%s", notice, extra={"event": "run_notice", "facts": {"run": progress.run_id}})
        self._notices = progress.reasons
        if time.monotonic() - self._logged_at >= PROGRESS_EVERY_S:
            self._logged_at = time.monotonic()
            log.info("collecting", extra={"event": "run_progress", "facts": _facts(progress)})

    def ended(self, outcome: "RunOutcome") -> None:
        progress = outcome.progress
        facts = _facts(progress) | {"location": outcome.location, "report": outcome.report}
        message = "; ".join(progress.reasons) or progress.state
        event, level = ("run_finished", logging.INFO) if outcome.finished else ("run_stopped", logging.WARNING)
        log.log(level, "%s", message, extra={"event": event, "facts": facts})


def _facts(progress: "Progress") -> dict[str, object]:
    same = ("simulated", "calls_to_come", "in_flight", "workers")
    spend = ("billed_usd", "unconfirmed_usd", "reserved_usd", "cap_usd")
    facts: dict[str, object] = {"run": progress.run_id, "study": progress.name, "calls": progress.totals}
    return facts | {name: getattr(progress, name) for name in (*same, *spend)}
