"""How a format-1 run's corrected analysis is shown beside the one that it published or registered."""

from collections.abc import Iterator
from dataclasses import dataclass

from panelrun.analysis.differences import changed_rows, has_figure
from panelrun.analysis.results import CorrectedEstimate, Correction, EstimateFinding, FlatRow
from panelrun.counts import plural
from panelrun.report.estimate_view import row_label, row_summary

MOST_ROWS = 12


@dataclass(frozen=True)
class CorrectedEstimateView:
    title: str
    notes: list[str]
    rows: list[tuple[str, str, str]]  # a label, the corrected figures and the earlier ones
    more: int


@dataclass(frozen=True)
class CorrectionView:
    differs: bool
    basis: str
    summary: str
    notes: list[str]
    estimates: list[CorrectedEstimateView]


def correction_view(correction: Correction) -> CorrectionView:
    return CorrectionView(
        correction.differs,
        correction.basis,
        correction_summary(correction),
        list(correction_notes(correction)),
        [_estimate_view(name, estimate) for name, estimate in correction.estimates.items()],
    )


def correction_summary(correction: Correction) -> str:
    origin = f"It was {correction.basis} under the defaults and rules of format 1"
    if not correction.differs:
        return f"{origin}; today's give the same figures and verdicts."
    verdicts, estimates = len(correction.changed_verdicts), len(correction.estimates)
    figures = f"the figures of {plural(estimates, 'estimate')}"
    if verdicts:
        changed = plural(verdicts, "verdict") + f" and {figures}" * bool(estimates)
    else:
        changed = f"{figures}, but no verdict" if estimates else "no figure or verdict"
    return f"{origin}, some of which were wrong. Today's are given first: they change {changed}."


def correction_notes(correction: Correction) -> Iterator[str]:
    if correction.mismatch:
        yield f"The results under published/ do not follow from the run's record as it now is: {correction.mismatch}."
    yield from correction.notes


def _estimate_view(name: str, estimate: CorrectedEstimate) -> CorrectedEstimateView:
    corrected, earlier = estimate.corrected, estimate.earlier
    changed = changed_rows(corrected, earlier)
    rows = [
        (
            row_label(corrected, now) if now else row_label(earlier, then or {}),
            _figures(corrected, now),
            _figures(earlier, then),
        )
        for now, then in changed[:MOST_ROWS]
    ]
    return CorrectedEstimateView(corrected.label or name, estimate.notes, rows, len(changed) - len(rows))


def _figures(estimate: EstimateFinding, row: FlatRow | None) -> str:
    if row is None or not has_figure(row):
        return "no figure"
    return row_summary(estimate, row) + " (withheld)" * bool(row["withheld"])
