"""What became of a run's calls: how many were usable, why the rest were not, and what they cost."""

from collections.abc import Iterator, Mapping, Sequence

from panelrun.analysis.results import Failure, FailureExample, Results, Serving, StageSummary, Tally
from panelrun.counts import plural
from panelrun.money import format_usd
from panelrun.report.blocks import Block, Paragraph, Preformatted, Section, Span, Table, Text, tagged
from panelrun.report.text import MOST_LINES, figure, listing, more_rows, p_value, share, shorten

MOST_LEVELS = 24  # named in one line


def calls_section(results: Results) -> Section:
    stages = [
        Section(tagged(f"Stage {name}", ["IMPORTED" * stage.imported]), [*_stage(stage, results.never_arose.get(name))])
        for name, stage in results.stages.items()
    ]
    note = Paragraph("Only usable replies have values. Each estimate's n says how much of them it took.", "small")
    return Section("From planned to analysed calls", [note, *stages] if stages else [], anchor="calls")


def failures_section(results: Results) -> Section:
    stages = [Section(f"Stage {name}", [*_failures(stage)]) for name, stage in results.stages.items() if stage.failures]
    return Section("Failures explained", stages, anchor="failures")


def cost_section(results: Results) -> Section:
    spend, stages = results.spend, results.stages.values()
    if spend.cap_usd is None:
        return Section("Cost", [])
    said = f" billed, under a cap of {format_usd(spend.cap_usd)}."
    if spend.unconfirmed_usd:
        said += f" Up to {format_usd(spend.unconfirmed_usd)} more is unconfirmed:"
        said += " attempts that may have been billed but reported no usage."
    said += "".join(f" {bill}" for bill in spend.bills)
    tokens_in, tokens_out = sum(each.input_tokens for each in stages), sum(each.output_tokens for each in stages)
    said += f" The counted replies used {tokens_in:,} input and {tokens_out:,} output tokens."
    if spend.cache_saving_usd > 0:
        said += f" Prompt caching saved {format_usd(spend.cache_saving_usd)}:"
        said += f" {spend.cached_tokens:,} input tokens were read from a cache."
    elif spend.cache_saving_usd < 0:
        said += f" Prompt caching cost {format_usd(-spend.cache_saving_usd)} more in writes than its reads saved."
    by_model = [[model, format_usd(usd)] for model, usd in spend.by_model.items() if len(spend.by_model) > 1]
    blocks: list[Block] = [
        Paragraph([Span(format_usd(spend.billed_usd), "strong"), said]),
        Table([], by_model, style="narrow"),
    ]
    return Section(tagged("Cost", ["SIMULATED" * results.simulated]), blocks, anchor="cost")


def reasoning_under_off(name: str, stage: StageSummary) -> Iterator[str]:
    if stage.reasoned_under_off:
        counts = listing(f"{count:,} of {model}" for model, count in stage.reasoned_under_off.items())
        yield f"In {name}, some replies reasoned although reasoning was off: {counts}."


def changed_servings(stage: StageSummary) -> dict[str, list[Serving]]:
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


def _stage(stage: StageSummary, never_arose: int | None) -> Iterator[Block]:
    yield _flow(stage)
    if never_arose:
        calls = plural(never_arose, "call")
        yield Paragraph(f"A further {calls} never arose, as a reply that they would follow was not usable.")
    yield from _tallies("model", stage.models, stage)
    rows = [
        [figure(value) for value in (each.model, each.served_model, each.served_by, each.fingerprint, each.calls)]
        for servings in changed_servings(stage).values()
        for each in servings
    ]
    table = Table(["model", "served model", "host", "fingerprint", "calls"], rows[:MOST_LINES], labels=4)
    yield Section("Changes of served model, host or fingerprint", [table])


def _flow(stage: StageSummary) -> Paragraph:
    """Each step from planned to usable calls, with its share of the planned."""
    sent = stage.planned - stage.statuses.get("not_sent", 0)
    answered = sent - stage.statuses.get("failed", 0) - stage.statuses.get("unavailable", 0)
    steps = ({} if stage.imported else {"sent": sent}) | {"answered": answered, "usable": stage.statuses.get("ok", 0)}
    text: list[str | Span] = [Span(figure(stage.planned), "strong"), " imported" if stage.imported else " planned"]
    for step, calls in steps.items():
        part = Span(f"({share(calls, stage.planned)})", "small")
        text += [Span(" → ", "arrow"), Span(figure(calls), "strong"), f" {step} ", part]
    return Paragraph(text)


def _tallies(title: str, tallies: Sequence[Tally], stage: StageSummary) -> Iterator[Block]:
    shown = tallies[:MOST_LINES]
    rows: list[list[Text]] = [
        [
            shorten(tally.level),
            Span(share(tally.statuses.get("ok", 0), tally.planned), "strong"),
            figure(tally.planned),
            *(figure(tally.statuses.get(status, 0)) for status in stage.statuses),
        ]
        for tally in shown
    ]
    yield Table([title, "usable", "calls", *map(_status, stage.statuses)], rows, bars=[each.statuses for each in shown])
    yield Paragraph(more_rows(len(tallies)), "small")


def _status(status: str) -> list[str | Span]:
    """Its name, after its colour in the bars."""
    return [Span("", f"key {status}"), status.replace("_", " ")]


def _failures(stage: StageSummary) -> Iterator[Block]:
    for each in stage.conditions:
        if each.differs:
            test = f"χ² test over calls, p = {p_value(each.p)}"
            yield Paragraph(f"The share of usable replies differs by {each.column} ({test}).", "caution")
            yield from _tallies(each.column, each.levels, stage)
    alike = [each for each in stage.conditions if not each.differs]
    tables = [block for each in alike for block in _tallies(each.column, each.levels, stage)]
    yield Section(f"No clear difference by {listing(each.column for each in alike)}", tables, "folded")
    yield from (_failure(failure, stage) for failure in stage.failures)


def _failure(failure: Failure, stage: StageSummary) -> Section:
    reason: list[str | Span] = [": ", Span(shorten(failure.reason), "code")] if failure.reason else []
    count = Span(f" {plural(failure.calls, 'call')} ({share(failure.calls, stage.planned)})", "small")
    blocks: list[Block] = [
        Paragraph(f"Likely cause: {failure.cause}"),
        _counts("By model", failure.by_model),
        Section("By condition", [_counts("Calls", failure.by_condition)], "folded"),
        *_examples(failure.examples[:1]),
        Section("More examples", [*_examples(failure.examples[1:])], "folded"),
    ]
    return Section([*_status(failure.status), *reason, count], blocks)


def _counts(title: str, by_level: Mapping[str, int]) -> Paragraph:
    counts = listing((f"{shorten(level)} ({calls:,})" for level, calls in by_level.items()), MOST_LEVELS)
    return Paragraph(counts and f"{title}: {counts}", "small")


def _examples(examples: list[FailureExample]) -> Iterator[Block]:
    for example in examples:
        call: list[str | Span] = [", call ", Span(example.call_id, "code")] if example.call_id else []
        detail = f": {example.detail}" if example.detail else ""
        yield Preformatted(example.text or "")
        yield Paragraph([f"{shorten(example.model)}, item {shorten(example.item_id)}", *call, detail], "small")
