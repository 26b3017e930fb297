"""A probe, as `probe` prints it."""

import json
from collections.abc import Iterator

from panelrun.cli.plan_view import spend_words
from panelrun.cli.text import columns, indented
from panelrun.counts import plural
from panelrun.probe.rounds import ProbeReport

WORDS_SHOWN = 160


def round_line(report: ProbeReport) -> str:
    answering = sum(verdict == "answered" for verdict in report.verdicts.values())
    return f"Round {report.rounds} of {report.attempts}: {answering} of {len(report.verdicts)} have answered so far"


def probe_lines(report: ProbeReport) -> Iterator[str]:
    mark = "[SIMULATED] " * report.simulated
    rounds = f"{report.rounds} of {plural(report.attempts, 'round')}"
    yield f"{mark}{report.name}: {rounds}, begun {report.started_at}"
    rows = [["model", "verdict", "evidence"]]
    for model, found in report.evidence.items():
        rows.append([model, found.verdict, found.because])
        if found.attempts and found.verdict != "answered":
            rows.append(["", "", f"last: {' '.join(found.attempts[-1].words.split())[:WORDS_SHOWN]}"])
    yield from ("", *columns(rows, left=3), "")
    if any(verdict != "answered" for verdict in report.verdicts.values()):
        yield "Silence means unreachable from here on this date, not withdrawn or changed."
    if report.finished:
        size = f"{len(report.panel)} of the {report.panel_size} wanted" if report.panel_size else len(report.panel)
        yield f"{mark}Panel ({size}): {', '.join(report.panel) or 'nobody answered'}"
    if report.panel:
        yield "A run never swaps models. To use this panel, write this into the stage, and `amend` a registered study:"
        yield indented(f"models: {json.dumps(report.panel, ensure_ascii=False)}")
    yield f"{mark}Cost: {spend_words(report.spend)}. Stored in {report.location}"
