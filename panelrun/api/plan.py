"""`plan`: what a study will send and cost."""

from pathlib import Path

import msgspec

from panelrun.planning.plan import Plan, check_study
from panelrun.registration.binding import load_with_lock, standing


def plan(study: str | Path) -> Plan:
    """Check a study, its items and its analysis, and forecast its calls and cost."""
    loaded, lock = load_with_lock(path := Path(study))
    checked = check_study(loaded, path)
    return msgspec.structs.replace(checked.plan, standing=standing(loaded, path, lock, checked.defaults))
