"""Verdicts and estimates, as `run` and `analyze` show them."""

from collections.abc import Iterator

from panelrun.analysis.differences import changed_rows, has_figure
from panelrun.analysis.results import (
    Correction,
    EstimateFinding,
    Findings,
    FlatRow,
    GateFinding,
    Results,
    describe_labels,
)
from panelrun.cli.progress_view import marks
from panelrun.cli.text import Verbatim, columns
from panelrun.counts import plural
from panelrun.report.correction_view import correction_notes, correction_summary

MOST_ROWS = 4  # of one estimate or gate; the report has them all


def results_lines(results: Results, report: str) -> Iterator[str]:
    prefix = marks(simulated=results.simulated, registered=results.registration.status == "REGISTERED")
    yield from _findings_lines(results.findings, prefix, results.correction)
    yield from correction_lines(results.correction, prefix, with_verdicts=False)
    if results.post_hoc:
        yield from _findings_lines(results.post_hoc, f"{prefix}POST HOC ", results.post_hoc_correction)
        yield from correction_lines(results.post_hoc_correction, f"{prefix}POST HOC ", with_verdicts=False)
    yield Verbatim(f"Report: {report}")


def correction_lines(correction: Correction | None, prefix: str, *, with_verdicts: bool) -> Iterator[str]:
    if correction is None:
        return
    if not correction.differs:
        yield from (prefix + correction_summary(correction), "")
        return
    yield f"{prefix}CORRECTED. {correction_summary(correction)}"
    rows = [[name, _verdict(name, each.corrected, correction)] for name, each in correction.verdicts.items()]
    yield from (f"  {line}" for line in columns(rows if with_verdicts else [], left=2))
    yield from (f"  {note}" for note in correction_notes(correction))
    for name, estimate in correction.estimates.items():
        yield from ("", f"  {name}: {' '.join(estimate.notes)}")
        changed = changed_rows(estimate.corrected, estimate.earlier)
        for row, earlier in changed[:MOST_ROWS]:
            label = _row_labels(estimate.corrected if row else estimate.earlier, row or earlier or {})
            now, then = (_figure(each) if each and has_figure(each) else "no figure" for each in (row, earlier))
            was = "the same" if now == then else then
            yield f"    {label}{': ' * bool(label)}{now}; as {correction.basis}, {was}"
        if len(changed) > MOST_ROWS:
            yield f"    and {plural(len(changed) - MOST_ROWS, 'more row')}"
    yield ""


def _verdict(name: str, verdict: str, correction: Correction | None) -> str:
    if correction and name in correction.changed_verdicts:
        return f"{verdict} (corrected; as {correction.basis}, {correction.verdicts[name].earlier})"
    return verdict


def _findings_lines(findings: Findings, prefix: str, correction: Correction | None = None) -> Iterator[str]:
    tables = {
        "Verdicts": [
            [name, _verdict(name, each.verdict, correction), each.reason or each.means or ""]
            for name, each in findings.decisions.items()
        ],
        "Gates not met": [_gate_row(name, gate) for name, gate in findings.gates.items() if not gate.passed],
        "Estimates": [row for name, each in findings.estimates.items() for row in _estimate_rows(name, each)],
    }
    for title, rows in tables.items():
        if rows:
            yield from (prefix + title, *(f"  {line}" for line in columns(rows, left=3)), "")


def _gate_row(name: str, gate: GateFinding) -> list[str]:
    groups = [describe_labels(group.by) for group in gate.failed[:MOST_ROWS] if group.by]
    groups += [f"and {len(gate.failed) - MOST_ROWS:,} more"] * (len(gate.failed) > MOST_ROWS)
    where = f" for {'; '.join(groups)}" * bool(groups)
    return [name, gate.reason or f"{gate.verdict}{where} (else: {gate.otherwise})"]


def _estimate_rows(name: str, estimate: EstimateFinding) -> Iterator[list[str]]:
    for row in sorted(estimate.rows, key=lambda each: not each["term"].startswith("test("))[:MOST_ROWS]:
        labels = _row_labels(estimate, row)
        yield [f"{name} ({labels})" if labels else name, _figure(row)]
    if len(estimate.rows) > MOST_ROWS:
        yield [name, f"and {plural(len(estimate.rows) - MOST_ROWS, 'more row')}"]


def _row_labels(estimate: EstimateFinding, row: FlatRow) -> str:
    keys = estimate.by + ["term"] * (" - " in row["term"] or len({each["term"] for each in estimate.rows}) > 1)
    return ", ".join(str(row[key]) for key in keys)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{round(value, 14) + 0:.4g}"  # no residue of rounding


def _figure(row: FlatRow) -> str:
    parts = [_number(row["estimate"])] if row["estimate"] is not None else []
    parts += [f"[{_number(row['low'])}, {_number(row['high'])}]"] if None not in (row["low"], row["high"]) else []
    if not parts and row["statistic"] is not None:
        parts.append(f"statistic {_number(row['statistic'])}")
    parts += [f"p = {row['p']:.2g}"] if row["p"] is not None else []
    text = " ".join(parts) or f"not estimable: {row.get('reason')}"
    return f"withheld: {text}" if row.get("withheld") else text
