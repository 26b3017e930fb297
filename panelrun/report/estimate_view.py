"""How an estimate is shown follows from the shape of its rows: a list with intervals, or a matrix."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from panelrun.analysis.results import EstimateFinding, FlatRow
from panelrun.report.plots import Matrix, Scale
from panelrun.report.text import figure, interval, listing, p_value, shorten
from panelrun.study.analysis_schema import ROW_COLUMNS

MOST_ROWS = 40
WIDEST_MATRIX = 25
_CODED_LEVEL = re.compile(r"\[T\.(.*?)\]")  # as in tone[T.warm]
_AROUND_ZERO = ("contrast", "paired_difference", "difference", "mixed_model")
# Extras that a row's label already shows. Of a corrected p, only the one that decisions read is shown.
_NOT_NOTED = ("coder_a", "coder_b", "coder", "kind", "p_adjusted", "p_unadjusted")


@dataclass(frozen=True)
class Line:
    label: str
    row: FlatRow
    plotted: bool
    notes: str


@dataclass(frozen=True)
class EstimateView:
    name: str
    finding: EstimateFinding
    lines: list[Line]
    more: int  # rows that are not listed
    scale: Scale | None
    marks_zero: bool
    matrix: Matrix | None
    shared_notes: str  # extras that are the same in every row
    cautions: list[str]

    @property
    def last_plotted(self) -> Line | None:
        return next((line for line in reversed(self.lines) if line.plotted), None)

    @property
    def withheld(self) -> str:
        """The estimate's label, if a gate withholds any of it."""
        every = all(row["withheld"] for row in self.finding.rows)
        return "WITHHELD" if every else "PARTLY WITHHELD" if self.finding.withheld else ""

    def statistic_name(self, row: FlatRow) -> str:
        return statistic_name(self.finding, row)

    def has(self, column: str) -> bool:
        return any(line.row.get(column) is not None for line in self.lines)


def estimate_views(estimates: Mapping[str, EstimateFinding]) -> list[EstimateView]:
    # One axis for estimates of the same thing by the same method, so that their intervals can be compared by eye.
    extents: dict[object, list[float]] = {}
    for name, finding in estimates.items():
        plotted = (row for row in _matrix(finding)[1][:MOST_ROWS] if _is_plotted(finding, row))
        values = [row[key] for row in plotted for key in ("estimate", "low", "high") if row[key] is not None]
        extents.setdefault(_axis(name, finding), []).extend(
            [*values, 0.0] if finding.method in _AROUND_ZERO else values
        )
    return [_view(name, finding, Scale.covering(extents[_axis(name, finding)])) for name, finding in estimates.items()]


def row_label(finding: EstimateFinding, row: FlatRow) -> str:
    levels = [shorten(row.get(column)) for column in finding.by]
    several_terms = " - " in row["term"] or any(other["term"] != row["term"] for other in finding.rows[:MOST_ROWS])
    term = _CODED_LEVEL.sub(r": \1", row["term"]) if finding.method == "mixed_model" else row["term"]
    return " · ".join([*levels, shorten(term)] if several_terms or not levels else levels)


def statistic_name(finding: EstimateFinding, row: FlatRow) -> str:
    """As a paper gives it, with its degrees of freedom."""
    if finding.method in ("kruskal_wallis", "mixed_model") and row.get("denominator_df") is not None:
        return f"F({round(row['df'], 1):g}, {row['denominator_df']:.1f}) ="
    if finding.method == "kruskal_wallis":
        return f"H({row['df']}) ="
    return f"χ²({row['df']}) =" if finding.method == "mixed_model" else "statistic"


def row_summary(finding: EstimateFinding, row: FlatRow) -> str:
    """A row's figures on one line."""
    parts = []
    if row["estimate"] is not None:
        parts.append(figure(row["estimate"]) + (f", 95% interval {interval(row)}" if interval(row) else ""))
    elif row["statistic"] is not None:
        parts.append(f"{statistic_name(finding, row)} {figure(row['statistic'])}")
    elif row["p"] is None:
        return f"not estimable: {shorten(row['reason'], 300)}"
    if row.get("p_adjusted") is not None:
        parts.append(f"adjusted p = {p_value(row['p_adjusted'])}")
    elif row["p"] is not None:
        parts.append(f"p = {p_value(row['p'])}")
    return "; ".join([*parts, *([f"n = {figure(row['n'])}"] if row["n"] is not None else [])])


def _axis(name: str, finding: EstimateFinding) -> object:
    return (finding.method, finding.measure) if finding.measure else name


def _is_plotted(finding: EstimateFinding, row: FlatRow) -> bool:
    if finding.method == "mixed_model":  # its intercept and variances are on other scales than its effects
        return row["low"] is not None and "intercept" not in row["term"].lower()
    # An axis would magnify any gap between bare points.
    return row["estimate"] is not None and any(each["low"] is not None for each in finding.rows[:MOST_ROWS])


def _view(name: str, finding: EstimateFinding, scale: Scale) -> EstimateView:
    matrix, rows = _matrix(finding)
    rows, more = rows[:MOST_ROWS], max(0, len(rows) - MOST_ROWS)
    extras = [_extras(finding, row) for row in rows]
    shared = (
        {key: value for key, value in extras[0].items() if all(e.get(key) == value for e in extras)} if rows else {}
    )
    lines = [
        Line(
            row_label(finding, row),
            row,
            _is_plotted(finding, row),
            _notes({k: v for k, v in own.items() if k not in shared}),
        )
        for row, own in zip(rows, extras, strict=True)
    ]
    shown = scale if any(line.plotted for line in lines) else None
    return EstimateView(
        name, finding, lines, more, shown, finding.method in _AROUND_ZERO, matrix, _notes(shared), cautions(finding)
    )


def _extras(finding: EstimateFinding, row: FlatRow) -> dict[str, object]:
    shown = (*ROW_COLUMNS, *finding.by, *_NOT_NOTED)
    extras = {key: value for key, value in row.items() if key not in shown and value is not None}
    if extras.get("interval") in ("t", "wilson") and extras.get("clusters") == row["n"]:  # each row is its own cluster
        extras = {key: value for key, value in extras.items() if key not in ("interval", "clusters")}
    if finding.method == "paired_difference":  # its term names them
        extras = {key: value for key, value in extras.items() if key not in ("first", "second")}
    if finding.method == "mixed_model":  # the same count as `missing`
        extras.pop("dropped_rows", None)
    return {key: value for key, value in extras.items() if value or not key.startswith(("undefined_", "dropped_"))}


def _notes(extras: Mapping[str, object]) -> str:
    names = (shorten(key).replace("_", " ").replace(" mde", " MDE") for key in extras)
    return " · ".join(f"{name}: {figure(value)}" for name, value in list(zip(names, extras.values(), strict=True))[:20])


def cautions(finding: EstimateFinding) -> list[str]:
    found = [f"Flagged by gate {gate}." for gate in finding.flags]
    for gate, groups in finding.excluded.items():
        names = (" · ".join(map(shorten, group.values())) for group in groups)
        found.append(f"Gate {gate} excluded {listing(names)}.")
    if any(row.get("sign_flip") for row in finding.rows):
        found.append("Its sign could change, depending on what the missing answers would have been.")
    if any(row.get("singular") for row in finding.rows):
        found.append("The fit is singular: a variance is estimated at zero.")
    return found


def _lower_triangle(pairs: list[FlatRow]) -> dict[tuple[str, str], FlatRow]:
    """Coders in order of their total agreement with the rest, so that those who agree stand together."""
    totals: dict[str, float] = {}
    for row in pairs:
        for coder in (row["coder_a"], row["coder_b"]):
            totals[coder] = totals.get(coder, 0) + (row["estimate"] or 0)
    order = sorted(totals, key=totals.__getitem__, reverse=True)
    row_of = {frozenset((row["coder_a"], row["coder_b"])): row for row in pairs}
    places = ((later, earlier) for at, later in enumerate(order) for earlier in order[:at])
    return {place: row_of[frozenset(place)] for place in places if frozenset(place) in row_of}


def _matrix(finding: EstimateFinding) -> tuple[Matrix | None, list[FlatRow]]:
    """The matrix, if the rows make one that fits a page, and the rows to list beside it."""
    pairs = [row for row in finding.rows if row.get("coder_a") is not None]
    if pairs and not finding.by:
        placed = _lower_triangle(pairs)
        titles, listed = ["", ""], [row for row in finding.rows if row.get("coder_a") is None]
    elif len(finding.by) == 2 and len({row["term"] for row in finding.rows}) == 1:
        placed = {(str(row[finding.by[0]]), str(row[finding.by[1]])): row for row in finding.rows}
        titles, listed = finding.by, []
    else:
        return None, finding.rows
    rows, columns = (list(dict.fromkeys(place[axis] for place in placed)) for axis in (0, 1))
    if max(len(rows), len(columns)) > WIDEST_MATRIX or all(row["estimate"] is None for row in placed.values()):
        return None, finding.rows
    cells = {place: row["estimate"] for place, row in placed.items()}
    withheld = frozenset(place for place, row in placed.items() if row["withheld"])
    # A matrix has no room for intervals, so they are listed too while there are few.
    return Matrix(titles[0], titles[1], rows, columns, cells, withheld), finding.rows if len(placed) <= 12 else listed
