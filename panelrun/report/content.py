"""What the report says, whether as a page or as Markdown."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from panelrun.analysis.results import (
    STOPPED_EARLY,
    Correction,
    DecisionFinding,
    Findings,
    GateFinding,
    Results,
    Serving,
    StageSummary,
    describe_group,
    describe_labels,
)
from panelrun.counts import plural
from panelrun.report.correction_view import correction_view
from panelrun.report.estimate_view import cautions, estimate_views, row_label, row_summary
from panelrun.report.methods import methods_paragraphs, references
from panelrun.report.text import listing, share, shorten

T = TypeVar("T")
MOST_LINES = 60  # of any one table; results.json has them all
MOST_EVIDENCE = 12
FEW_USABLE = 0.8  # a model's share of usable replies that the reader is told of, gate or no gate


@dataclass(frozen=True)
class Verdict:
    name: str
    finding: DecisionFinding
    explanation: str
    evidence: list[tuple[str, str]]  # each row that it reads, and that row's figures
    earlier: str | None = None  # a sentence on the verdict that this one corrects


def report_content(results: Results) -> dict[str, Any]:
    """The variables of the templates."""
    post_hoc, verdicts = results.post_hoc or Findings({}, {}, {}), _verdicts(results.findings, results.correction)
    post_hoc_correction = results.post_hoc_correction if results.post_hoc else None
    return {
        "results": results,
        "title": results.study.title or results.study.name,
        "marks": _marks(results),
        "verdicts": verdicts,
        "alerts": list(_alerts(results)),
        "estimates": estimate_views(results.estimates),
        "post_hoc_verdicts": [
            verdict for verdict in _verdicts(post_hoc, post_hoc_correction) if verdict not in verdicts
        ],
        "correction": results.correction and correction_view(results.correction),
        "post_hoc_correction": post_hoc_correction and correction_view(post_hoc_correction),
        "post_hoc_estimates": estimate_views(_changed(post_hoc.estimates, results.estimates)),
        "post_hoc_gates": _changed(post_hoc.gates, results.gates),
        "methods": methods_paragraphs(results),
        "references": references(results),
        "left_out": _left_out(results),
        "gate_outcome": _gate_outcome,
        "most": MOST_LINES,
        "flow": _flow,
        "changed_servings": _changed_servings,
        "groups_to_show": lambda gate: sorted(gate.groups, key=lambda group: group.passed)[:MOST_LINES],
        "consequence": _consequence,
        "describe_group": describe_group,
        "describe_labels": describe_labels,
    }


def _changed(new: Mapping[str, T], old: Mapping[str, T]) -> dict[str, T]:
    return {name: finding for name, finding in new.items() if finding != old.get(name)}


def _marks(results: Results) -> dict[str, str]:
    marks = {}
    if results.simulated:
        marks["SIMULATED"] = "The replies and costs come from a simulator. Nothing here is evidence about any model."
    if results.partial:
        marks["PARTIAL"] = "The run is not finished, so every figure is withheld and there is no verdict."
    if results.registration.status == "EXPLORATORY":
        marks["EXPLORATORY"] = "The design and analysis were not registered before the run."
    return marks


def _verdicts(findings: Findings, correction: Correction | None) -> list[Verdict]:
    verdicts = []
    for name, decision in findings.decisions.items():
        evidence = []
        for estimate_name, positions in decision.rows.items():
            estimate = findings.estimates[estimate_name]
            title, rows = estimate.label or estimate_name, [estimate.rows[at] for at in positions[:MOST_EVIDENCE]]
            if len(rows) == 1:
                which = f" ({row_label(estimate, rows[0])})" if len(estimate.rows) > 1 else ""
                evidence.append((title + which, row_summary(estimate, rows[0])))
            elif rows:
                evidence += [(title, ""), *((row_label(estimate, row), row_summary(estimate, row)) for row in rows)]
            if len(positions) > MOST_EVIDENCE:
                evidence.append((estimate_name, f"and {plural(len(positions) - MOST_EVIDENCE, 'more row')}"))
        earlier = None
        if correction and name in correction.changed_verdicts:
            earlier = f"As {correction.basis}, it was {correction.verdicts[name].earlier}."
        verdicts.append(Verdict(name, decision, _explanation(decision, findings), evidence, earlier))
    return verdicts


def _explanation(decision: DecisionFinding, findings: Findings) -> str:
    if not decision.withheld:
        return decision.means or (f"No rule could be applied: {decision.reason}." if decision.reason else "")
    named = dict.fromkeys(gate for estimate in decision.rows for gate in findings.estimates[estimate].gates)
    failures = [
        _gate_failure(name, gate)
        for name in named
        if decision.verdict in [(gate := findings.gates[name]).verdict, *(group.verdict for group in gate.groups)]
    ]
    return " ".join([*failures, "The prediction is untested. The figures are shown for the record and decide nothing."])


def _gate_failure(name: str, gate: GateFinding) -> str:
    where = [
        describe_group(group) + (f" for {shorten(describe_labels(group.by))}" if group.by else "")
        for group in gate.failed
    ]
    where[3:] = [f"and {len(where) - 3:,} more"] if len(where) > 3 else []
    outcome = "is undecided, as calls were left unsent" if gate.verdict == STOPPED_EARLY else "failed"
    return f"Gate {name} {outcome}: {'; '.join(where) or gate.reason}."


def _gate_outcome(gate: GateFinding) -> str:
    return "PASSED" if gate.passed else "UNDECIDED" if gate.verdict == STOPPED_EARLY else "FAILED"


def _left_out(results: Results) -> dict[tuple[str, str], list[str]]:
    """The stages that left each model out for each reason."""
    stages: dict[tuple[str, str], list[str]] = {}
    for stage, roster in results.rosters.items():
        for model_and_reason in roster.left_out.items():
            stages.setdefault(model_and_reason, []).append(stage)
    return stages


def _consequence(gate: GateFinding) -> str:
    return {
        "withhold": "A failure withholds the estimates that it acts on.",
        "exclude": "A group that fails is left out wherever the gate acts.",
        "flag": "A failure only flags the estimates that it acts on.",
    }[gate.otherwise]


def _alerts(results: Results) -> Iterator[str]:
    """What a reader must know before trusting the verdicts."""
    registration = results.registration
    for count, noun in ((len(registration.deviations), "deviation"), (len(registration.amendments), "amendment")):
        if count:
            yield f"The registration has {plural(count, noun)}."
    if registration.superseded:
        calls = plural(registration.superseded, "answered call")
        yield f"A change of design superseded {calls}: stored and charged, but left out of the changed design's tables."
    yield from (_gate_failure(name, gate) for name, gate in results.gates.items() if not gate.passed)
    read = dict.fromkeys(name for decision in results.decisions.values() for name in decision.rows)
    yield from (
        f"{results.estimates[name].label or name}. {caution}"
        for name in read
        for caution in cautions(results.estimates[name])
    )
    for name, stage in results.stages.items():
        if few := list(_few_usable(stage, results)):
            yield f"In {name}, under {FEW_USABLE:.0%} of the calls sent gave a usable reply for {listing(few)}."
        if columns := [each.column for each in stage.conditions if each.differs]:
            yield f"In {name}, failures differ by {listing(columns)}, so the usable replies may not be comparable."
        if changed := _changed_servings(stage):
            yield f"In {name}, the served model, host or fingerprint was not constant for {listing(changed)}."
    yield from (
        f"Table {name} could not be computed: {shorten(why, 400)}" for name, why in results.failed_tables.items()
    )
    if results.post_hoc:
        yield "A post hoc analysis follows the original one. It does not replace it."


def _few_usable(stage: StageSummary, results: Results) -> Iterator[str]:
    """Among models that a failed gate has not already brought to the reader's notice."""
    known = {group.by.get("model") for gate in results.gates.values() for group in gate.failed}
    for tally in stage.models:
        ok, sent = tally.statuses.get("ok", 0), tally.planned - tally.statuses.get("not_sent", 0)
        if ok < FEW_USABLE * sent and tally.level not in known:
            yield f"{shorten(tally.level)} ({share(ok, sent)})"


def _flow(stage: StageSummary) -> list[tuple[str, int, str]]:
    """Each step from planned to usable calls: its name, the calls that reached it, and their share of the planned."""
    lost: Mapping[str, int] = stage.statuses
    sent = stage.planned - lost.get("not_sent", 0)
    answered = sent - lost.get("failed", 0) - lost.get("unavailable", 0)
    first = [("imported", stage.planned)] if stage.imported else [("planned", stage.planned), ("sent", sent)]
    steps = [*first, ("answered", answered), ("usable", stage.statuses.get("ok", 0))]
    return [(step, calls, share(calls, stage.planned)) for step, calls in steps]


def _changed_servings(stage: StageSummary) -> dict[str, list[Serving]]:
    by_model: dict[str, list[Serving]] = {}
    for serving in stage.servings:
        by_model.setdefault(serving.model, []).append(serving)
    return {
        model: servings
        for model, servings in by_model.items()
        # A reply that leaves a field out is no change.
        if any(
            len(set(values) - {None}) > 1
            for values in zip(*((s.served_model, s.served_by, s.fingerprint) for s in servings), strict=True)
        )
    }
