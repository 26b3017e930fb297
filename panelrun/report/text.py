"""The one format of figures and labels, the same in HTML, Markdown and the terminal."""

import re
from collections.abc import Iterable
from typing import Any

from panelrun.counts import plural

MISSING = "–"
LONGEST_LABEL = 120
MOST_LINES = 60  # of any one table or list; results.json has them all


def figure(value: Any, finely: bool = False) -> str:
    """Three decimals, or more where fewer would show a small figure as zero or, if `finely`, with one digit."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return shorten(value)
    value = 0.0 if 0 < abs(value) < 1e-14 else value  # what rounding leaves of a zero
    size = abs(value)
    if isinstance(value, int):
        text = f"{value:,}"
    elif size >= 1e12 or 0 < size < 0.001:
        text = f"{value:.2g}".replace("e-0", "e-")
    elif finely and 0 < size < 0.01:
        text = f"{value:.4f}"
    else:
        text = f"{value + 0:,.{1 if size >= 100 else 2 if size >= 10 else 3}f}"
    return text.replace("-", "−")


def p_value(p: float | None) -> str:
    """Never rounded onto a usual threshold from either side."""
    if p is None:
        return MISSING
    if p < 0.001:
        return "<1e−300" if p < 1e-300 else f"{p:.1e}".replace("e-0", "e-").replace("-", "−")
    return f"{p:.5f}" if round(p, 3) in (0.05, 0.01) else f"{p:.3f}"


def interval(low: float | None, high: float | None) -> str:
    return "" if low is None and high is None else f"[{figure(low)}, {figure(high)}]"


def share(part: float, whole: float = 1) -> str:
    """Neither 0% nor 100% unless it is exactly so."""
    if not whole:
        return MISSING
    return f"{part / whole:.0%}" if part in (0, whole) else f"{min(max(part / whole, 0.001), 0.999):.1%}"


def shorten(value: Any, length: int = LONGEST_LABEL) -> str:
    text = "(none)" if value is None or value == "" else str(value)
    return text if len(text) <= length else text[: length - 1] + "…"


def moment(time: str) -> str:
    """An ISO 8601 time in UTC, to the minute."""
    return re.sub(r"T(\d\d:\d\d)[\d:.]*(Z|\+00:00)$", r" \1 UTC", time)


def listing(items: Iterable[str], most: int = 12) -> str:
    """`a, b and c`; past `most`, the rest are counted."""
    names = list(items)
    if len(names) > most:
        names[most:] = [f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def more_rows(total: int, shown: int = MOST_LINES) -> str:
    """What to say under a list that was cut short, if it was."""
    return f"And {plural(total - shown, 'more row')}, in results.json." if total > shown else ""
