"""What `smoke` and `probe` have in common."""

from pathlib import Path

import msgspec

from panelrun.money import to_nano, to_usd
from panelrun.planning.plan import KeyUse, key_uses
from panelrun.registration.entries import load_with_lock
from panelrun.runs.attempt_log import AttemptLog
from panelrun.scheduler.options import RunOptions
from panelrun.study.model import Study


class DirectCalls(msgspec.Struct, kw_only=True):
    """What is about to be sent, and where."""

    name: str
    location: str
    simulated: bool
    calls: int
    worst_usd: float
    cap_usd: float
    keys: list[KeyUse]


def direct_calls(attempt_log: AttemptLog, calls: int, worst: int, cap: int) -> DirectCalls:
    manifest = attempt_log.manifest
    return DirectCalls(
        name=manifest.name,
        location=attempt_log.store.location,
        simulated=manifest.simulated,
        calls=calls,
        worst_usd=to_usd(worst),
        cap_usd=to_usd(cap),
        keys=[] if manifest.simulated else key_uses(manifest.routes),
    )


def load_priced_study(path: Path, *, simulated: bool) -> Study:
    """At its lock's prices, if it has one. It may differ from the lock: that is how an amendment is tried out."""
    return load_with_lock(path, simulated=simulated)[0]


def cap_for(study: Study, max_usd: float | None, simulate: bool, scenario: str | None) -> int:
    RunOptions(max_usd=max_usd, simulate=simulate, scenario=scenario)  # refuses what `run` refuses
    if max_usd is not None:
        return to_nano(max_usd)
    return to_nano(study.spec.budget.max_usd) if study.spec.budget else 0
