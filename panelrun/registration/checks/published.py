"""Results that were published in format 1 are those that the registered analysis gives.

Their figures are computed again. Which rows a failed gate withheld is not, as that rule has since been corrected, so a
published verdict must follow from the registered rules and the checked rows, or from a gate that really failed.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from panelrun.analysis.decisions import decide
from panelrun.analysis.differences import PROSE, first_difference
from panelrun.analysis.gates.verdicts import precedence
from panelrun.analysis.results import (
    NO_USABLE_REPLY,
    PARTIAL_RUN,
    DecisionFinding,
    EstimateFinding,
    Findings,
    Labels,
    Results,
)
from panelrun.analysis.tables.database import Database
from panelrun.analysis.tables.values import label_key
from panelrun.errors import DamagedRunError
from panelrun.runs.published import Published
from panelrun.storage.run import RESULTS_FILE
from panelrun.study.analysis_schema import ROW_COLUMNS, DecisionRule
from panelrun.study.model import Study

_CHECKED_ELSEWHERE = ("format", "post_hoc", *Findings.__struct_fields__)
_FIGURES_OF_AN_ESTIMATE = ("rows", "method", "measure", "by", "gates", "flags", "excluded", "label")


def first_mismatch(study: Study, published: Findings, registered: Findings) -> str | None:
    def mismatches() -> Iterator[str | None]:
        for part in ("decisions", "estimates", "gates", "stages", "failed_tables"):
            for name in sorted(getattr(published, part).keys() ^ getattr(registered, part).keys()):
                yield f"{part}.{name} is {'not in the analysis' if name in getattr(published, part) else 'absent'}"
        for name, estimate in published.estimates.items():
            if any(not row.keys() >= {*ROW_COLUMNS, *estimate.by} for row in estimate.rows):
                yield f"estimates.{name} has a row that lacks a column"
        yield first_difference(
            _figures(published), _figures(_with_the_same_groups(registered, published)), wording=PROSE
        )
        for name, estimate in published.estimates.items():
            yield _unfounded_withholding(name, estimate, published)
        for name, rules in study.spec.decisions.items():
            yield _unfounded_verdict(name, rules, published, registered)

    return next(filter(None, mismatches()), None)


def check_published(published: Published, found: Results) -> None:
    """For as long as the run's record is the one that they were published with."""
    if found.correction is None:
        raise DamagedRunError(f"{published.prefix}{RESULTS_FILE}: it is in format 1, but the run's design is not")
    facts = {key: value for key, value in published.content.items() if key not in _CHECKED_ELSEWHERE}
    recomputed = _plain(found)
    recomputed["study"]["stages"] = facts["study"]["stages"]
    mismatches = [first_difference(facts, recomputed, wording=PROSE), found.correction.mismatch]
    if found.post_hoc_correction:
        mismatches.append((how := found.post_hoc_correction.mismatch) and f"post_hoc.{how}")
    elif published.results.post_hoc:
        mismatches.append("it has a post hoc analysis, but the run has none")
    if how := next(filter(None, mismatches), None):
        raise DamagedRunError(f"{published.prefix}{RESULTS_FILE}: {how}")


def _with_the_same_groups(registered: Findings, published: Findings) -> Findings:
    """A group with no usable reply had no row in format 1, and a gate overlooked it unless its table was plain."""
    gates = dict(registered.gates)
    for name, gate in registered.gates.items():
        if len(published.gates[name].groups) < len(gate.groups) and (seen := [each for each in gate.groups if each.n]):
            verdict = min((group.verdict for group in seen if not group.passed), key=precedence, default=None)
            gates[name] = replace(gate, groups=seen, passed=verdict is None, verdict=verdict)
    estimates = {
        name: replace(
            estimate,
            rows=[row for row in estimate.rows if not str(row["reason"]).startswith(NO_USABLE_REPLY)],
            flags=[gate for gate in estimate.flags if not gates[gate].passed],
            excluded={g: [group.by for group in gates[g].failed] for g in estimate.excluded if gates[g].failed},
        )
        for name, estimate in registered.estimates.items()
    }
    decisions = {
        name: replace(
            each, rows={e: [at for at in rows if at < len(estimates[e].rows)] for e, rows in each.rows.items()}
        )
        for name, each in registered.decisions.items()
    }
    return replace(registered, gates=gates, estimates=estimates, decisions=decisions)


def _plain(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _figures(findings: Findings) -> dict[str, Any]:
    """All but what was withheld, and what follows from that."""
    plain: dict[str, Any] = _plain(findings)
    for name, decision in plain["decisions"].items():
        plain["decisions"][name] = {"rules": decision["rules"], "rows": decision["rows"]}
    for name, estimate in plain["estimates"].items():
        for row in estimate["rows"]:
            del row["withheld"], row["gate_verdict"]
        plain["estimates"][name] = {key: estimate[key] for key in _FIGURES_OF_AN_ESTIMATE}
    return plain


def _failures(estimate: EstimateFinding, findings: Findings, labels: Labels) -> tuple[set[str | None], bool]:
    """The verdicts that could withhold the estimate's rows with these labels, and whether one of them must."""
    verdicts: set[str | None] = set()
    is_certain = False
    for gate in (findings.gates[name] for name in estimate.gates):
        if not gate.passed and (gate.otherwise == "withhold" or (gate.otherwise == "exclude" and not gate.groups)):
            verdicts |= {gate.verdict, *(group.verdict for group in gate.failed)}
            is_certain |= not gate.groups or any(group.by.items() <= labels.items() for group in gate.failed)
    if any(stage.statuses.get("not_sent") for stage in findings.stages.values()):
        verdicts.add(PARTIAL_RUN)  # a registered design whose calls were never finished
    return verdicts, is_certain


def _unfounded_withholding(name: str, estimate: EstimateFinding, findings: Findings) -> str | None:
    marks: list[tuple[str, Labels, bool, str | None]] = [("verdict", {}, estimate.withheld, estimate.verdict)]
    for at, row in enumerate(estimate.rows):
        labels = {column: row[column] for column in estimate.by}
        marks.append((f"rows.{at}.gate_verdict", labels, row["withheld"], row["gate_verdict"]))
    for place, labels, withheld, verdict in marks:
        possible, is_certain = _failures(estimate, findings, labels)
        if withheld is not (verdict is not None) or (verdict not in possible if withheld else is_certain):
            return f"estimates.{name}.{place} is {verdict or 'null'}, which its gates do not give"
    is_any_withheld = any(row["withheld"] for row in estimate.rows)
    if estimate.withheld != is_any_withheld and (is_any_withheld or not estimate.by):
        return f"estimates.{name}.withheld does not agree with its rows"
    return None


def _unfounded_verdict(name: str, rules: list[DecisionRule], published: Findings, registered: Findings) -> str | None:
    decision, estimates = published.decisions[name], published.estimates
    read = [(estimates[rule.estimate], rule.row) for rule in rules if rule.estimate]
    if decision.withheld:
        possible = (_failures(estimate, published, row)[0] for estimate, row in read if _may_withhold(estimate, row))
        if decision.verdict in chain(*possible) and (decision.rule, decision.means) == (None, None):
            return None
        return f"decisions.{name} is withheld as {decision.verdict}, which its gates do not give"
    if any(estimate.withheld and not labels for estimate, labels in read) or any(
        estimates[estimate].rows[at]["withheld"] for estimate, rows in decision.rows.items() for at in rows
    ):
        return f"decisions.{name}.verdict is {decision.verdict}, but it rests on a figure that is withheld"
    # A group that never answered had no row, but some spellings of a table let it leave a rule undecided.
    given = [_by_the_rules(rules, findings) for findings in (published, registered)]
    if all(_outcome(decision) != _outcome(each) for each in given):
        return f"decisions.{name}.verdict is {decision.verdict}, but its rules give {given[0].verdict}"
    return None


def _may_withhold(estimate: EstimateFinding, labels: Labels) -> bool:
    """Unless the labels name one whole group of the estimate, and its rows stand."""
    if labels.keys() != set(estimate.by):
        return estimate.withheld
    rows = [row for row in estimate.rows if all(label_key(row[key]) == label_key(labels[key]) for key in labels)]
    return any(row["withheld"] for row in rows) if rows else estimate.withheld


def _outcome(decision: DecisionFinding) -> tuple[object, ...]:
    return decision.verdict, decision.rule, decision.means


def _by_the_rules(rules: list[DecisionRule], findings: Findings) -> DecisionFinding:
    with closing(Database()) as database:
        return decide(database, rules, findings.estimates, lambda *_: None, {}, lambda _, error: str(error))
