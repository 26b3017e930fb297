"""A methods section to paste into a paper, and the works that it cites, from the results alone."""

import re
from collections.abc import Iterator
from itertools import chain

from panelrun.analysis.estimators.descriptions import REFERENCES
from panelrun.analysis.results import STOPPED_EARLY, Results
from panelrun.counts import plural
from panelrun.money import format_usd
from panelrun.report.text import listing, share


def methods_paragraphs(results: Results) -> list[str]:
    parts = (
        chain(_registration(results), _correction(results), _collection(results)),
        _gates(results),
        _estimates(results),
    )
    return [text for part in (*parts, _procedures(results)) if (text := " ".join(part))]


def references(results: Results) -> list[str]:
    estimates = [*results.estimates.values(), *(results.post_hoc.estimates.values() if results.post_hoc else ())]
    cited = " ".join(text for estimate in estimates for text in (estimate.description, *estimate.procedures))
    return [f"{name}. {work}" for name, work in REFERENCES.items() if name in cited]


def _registration(results: Results) -> Iterator[str]:
    registration = results.registration
    if results.simulated:
        yield "This run was simulated: no model was called."
    if results.partial:
        yield "Collection had not finished."
    if registration.status == "EXPLORATORY":
        yield "The study was exploratory: its design and analysis were not registered in advance."
        return
    lock = f" (lock {registration.lock_hash[:12]})" if registration.lock_hash else ""
    amendments, deviations = len(registration.amendments), len(registration.deviations)
    changes = f"{plural(amendments, 'amendment')} and {plural(deviations, 'deviation')}"
    since = changes if amendments + deviations else "no later change"
    yield f"The design and analysis were registered{lock}, with {since}."


def _correction(results: Results) -> Iterator[str]:
    if (correction := results.correction) and correction.differs:
        yield f"The analysis was corrected after it was {correction.basis}, by panelrun's later defaults and rules."
        for name, verdict in correction.changed_verdicts.items():
            yield f"The verdict on {name} is {verdict.corrected}; as {correction.basis}, it was {verdict.earlier}."


def _collection(results: Results) -> Iterator[str]:
    for name, stage in results.stages.items():
        yield results.study.stages[name]
        ok = stage.statuses.get("ok", 0)
        lost = listing(
            f"{count:,} {status.replace('_', ' ')}" for status, count in stage.statuses.items() if status != "ok"
        )
        calls = f"{stage.planned:,} {'imported replies' if stage.imported else 'planned calls'}"
        yield f"Of {calls}, {ok:,} ({share(ok, stage.planned)}) were usable{lost and f'; the rest: {lost}'}."
        if name in results.rosters and (left_out := results.rosters[name].left_out):
            yield f"Admission left out {listing(left_out)}."
    if any(not stage.imported for stage in results.stages.values()):
        yield "No unusable reply was repaired or asked for again."
        if not results.simulated:
            dates = dict.fromkeys(time[:10] for time in (results.created_at, results.finished_at) if time)
            when = f" ran {'on' if len(dates) == 1 else 'between'} {listing(dates)} and" if dates else ""
            yield f"Collection{when} cost {format_usd(results.spend.billed_usd)}."


def _gates(results: Results) -> Iterator[str]:
    for name, gate in results.gates.items():
        failed = (
            f"it failed in {len(gate.failed):,} of {plural(len(gate.groups), 'group')}"
            if len(gate.groups) > 1
            else "it failed"
        )
        failed = "calls were left unsent before it was decided" if gate.verdict == STOPPED_EARLY else failed
        yield f"Gate {name} required that {gate.rule}; {'it passed' if gate.passed else failed}."


def _estimates(results: Results) -> Iterator[str]:
    first_of_its_kind: dict[str, str] = {}
    for name, estimate in results.estimates.items():
        kind = re.split(r", where |, for each |\.$", estimate.description, maxsplit=1)[0]
        first = first_of_its_kind.setdefault(kind, name)
        said = kind if first == name else f"The estimator of {first}"
        yield f"For {name}: {said}{estimate.description.removeprefix(kind)}"
    if withheld := [name for name, estimate in results.estimates.items() if estimate.withheld]:
        yield f"Figures were withheld for {listing(withheld)}."


def _procedures(results: Results) -> Iterator[str]:
    """Each once, with the estimates that it is for."""
    users: dict[str, list[str]] = {}
    for name, estimate in results.estimates.items():
        for sentence in estimate.procedures:
            users.setdefault(sentence, []).append(name)
    shared: dict[tuple[str, ...], list[str]] = {}
    for sentence, names in users.items():
        shared.setdefault(tuple(names), []).append(sentence)
    for group, sentences in shared.items():
        yield f"For {listing(group, 30)}: {' '.join(sentences)}"
    yield f"The analysis was run with panelrun, with seed {results.study.seed}."
