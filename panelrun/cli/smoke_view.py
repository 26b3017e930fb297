"""A smoke, as `smoke` prints it."""

import json
from collections import Counter
from collections.abc import Iterator

import msgspec

from panelrun.api.smoke import SmokeReport
from panelrun.cli.plan_view import cost_line, spend_words
from panelrun.cli.text import columns, indented
from panelrun.money import format_usd
from panelrun.smoke.trials import SmokeTrial

CHARACTERS_SHOWN = 600


def smoke_lines(report: SmokeReport, *, whole: bool) -> Iterator[str]:
    mark = "[SIMULATED] " * report.simulated
    for trial in report.trials:
        factors = "".join(f", {name} {level}" for name, level in trial.factors.items())
        yield f"\n{mark}Stage {trial.stage}, model {trial.model}, item {trial.item_id}{factors}"
        yield from _trial_lines(trial, None if whole else CHARACTERS_SHOWN)
    yield from ("", *columns([["stage", "model", "statuses", "most tokens out", "cost"], *_summary(report)], left=3))
    for gap in report.gaps:
        factors = "".join(f", {name} {level}" for name, level in gap.factors.items())
        yield f"Not tried: stage {gap.stage}, model {gap.model}{factors}; no ok smoke reply of its parent leads there"
    yield f"\n{mark}Cost: {spend_words(report.spend)}. Stored in {report.location}"
    yield "Simulated calls are never used in a forecast." if report.simulated else cost_line(report.plan)


def _trial_lines(trial: SmokeTrial, most: int | None) -> Iterator[str]:
    reading = trial.reading
    yield f"  settings: {msgspec.json.encode(trial.settings).decode()}"
    for message in trial.prompt:
        yield from (f"  {message.role}:", indented(message.content, most))
    said = ((reading and reading.transcript) or [])[len(trial.prompt) :]
    asked = [message.content for message in said if message.role == "user"]
    for turn, reply in enumerate(trial.replies):
        if reply.reasoning:
            yield from ("  reasoning:", indented(reply.reasoning, most))
        yield from ("  reply:", indented(reply.text, most)) if reply.text else ("  reply: no text",)
        if turn < len(asked):
            yield from ("  user:", indented(asked[turn], most))
    if reading is None:
        yield f"  status: not finished: {trial.held_up}"
        return
    yield "  status: " + ": ".join(filter(None, (reading.status, reading.reason, reading.detail)))
    if reading.fields:
        yield from ("  fields:", indented(json.dumps(reading.fields, ensure_ascii=False), most))
    if reading.input_tokens is not None:
        reasoning = f" ({reading.reasoning_tokens:,} of reasoning)" if reading.reasoning_tokens else ""
        tokens = f"{reading.input_tokens:,} tokens in, {reading.output_tokens:,} out{reasoning}"
        yield f"  cost: {format_usd(trial.billed_usd)} for {tokens}, in {trial.seconds:.2f} s"
    yield from (f"  ! {trap}" for trap in trial.traps)


def _summary(report: SmokeReport) -> Iterator[list[str]]:
    grouped: dict[tuple[str, str], list[SmokeTrial]] = {}
    for trial in report.trials:
        grouped.setdefault((trial.stage, trial.model), []).append(trial)
    for (stage, model), trials in grouped.items():
        statuses = Counter(trial.reading.status if trial.reading else "not finished" for trial in trials)
        outputs = [reply.usage.output for trial in trials for reply in trial.replies if reply.usage]
        yield [
            stage,
            model,
            ", ".join(f"{count} {status}" for status, count in statuses.items()),
            f"{max(outputs):,}" if outputs else "",
            format_usd(sum(trial.billed_usd for trial in trials)),
        ]
