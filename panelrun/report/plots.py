"""The kinds of plot, and where their marks go.

Positions are percentages of the plot's width, so that a plot fits a phone while its text keeps its size.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from panelrun.report.blocks import Plot, Table, Text


@dataclass(frozen=True)
class Scale:
    """A linear axis that ends on round numbers."""

    ticks: list[float]

    @classmethod
    def covering(cls, values: Iterable[float], steps: int = 4) -> "Scale":
        points = [min(max(value, -1e300), 1e300) for value in values]
        low, high = min(points, default=0.0), max(points, default=1.0)
        if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
            margin = max(abs(low) / 10, 1e-200) if low else 1.0
            low, high = low - margin, high + margin
        rough = (high - low) / steps
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
        return cls([k * step for k in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)])

    def fraction(self, value: float) -> float:
        return min(max((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 0), 1)

    def at(self, value: float) -> str:
        return f"{100 * self.fraction(value):.2f}%"

    def up(self, value: float) -> str:
        return f"{100 - 100 * self.fraction(value):.2f}%"

    @staticmethod
    def label(tick: float) -> str:
        return f"{tick:,.10g}".replace("-", "−")


@dataclass(frozen=True)
class ForestRow:
    label: str
    cells: Sequence[Text]  # its figure with any interval, its p and its n
    mark: tuple[float, float | None, float | None] | None  # the point and its interval's ends, if they are drawn
    withheld: bool
    reason: str


@dataclass
class Forest(Plot):
    """A row for each figure, with its interval drawn on a common axis."""

    head: Sequence[str]
    rows: Sequence[ForestRow]
    scale: Scale
    marks_zero: bool
    tags_withheld: bool  # row by row, as not all of the estimate is

    def __bool__(self) -> bool:
        return bool(self.rows)

    def as_table(self) -> Table:
        notes = ["; ".join(filter(None, ["withheld" * row.withheld, row.reason])) for row in self.rows]
        head = [*self.head, "notes" * any(notes)]
        rows = [[row.label, *row.cells, note] for row, note in zip(self.rows, notes, strict=True)]
        used = [at for at, title in enumerate(head) if title or at == 0]
        return Table([head[at] for at in used], [[row[at] for at in used] for row in rows])


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str = ""
    low: float | None = None  # an error bar
    high: float | None = None


@dataclass
class LineChart(Plot):
    """Lines through points, such as power against cost, with a dashed line at `target`. Put a table beside it."""

    series: Mapping[str, Sequence[Point]]
    x_label: str
    y_label: str
    target: float | None = None

    def scales(self) -> tuple[Scale, Scale]:
        points = [point for line in self.series.values() for point in line]
        heights = [y for point in points for y in (point.y, point.low, point.high, self.target) if y is not None]
        return Scale.covering([0, *(point.x for point in points)], steps=5), Scale.covering([0, *heights], steps=5)
