"""One call, as `show` prints it."""

import json
from collections.abc import Iterator

from panelrun.cli.text import indented
from panelrun.runs.calls import Attempt, ShownCall


def call_lines(shown: ShownCall) -> Iterator[str]:
    reading, mark = shown.reading, "[SIMULATED] " * shown.simulated
    if reading is None:
        yield f"{mark}{shown.call_id}: no final record"
    else:
        place = f"stage {reading.stage}, item {shown.item_id}, model {reading.model}, sample {reading.sample}"
        yield f"{mark}{shown.call_id}: {place}{', imported' * reading.imported}"
        yield "  status: " + ": ".join(filter(None, (reading.status, reading.reason, reading.detail)))
        if reading.fields:
            yield f"  fields: {json.dumps(reading.fields, ensure_ascii=False)}"
        if reading.transcript:
            for message in reading.transcript:
                yield from (f"  {message.role}:", indented(message.content))
        elif reading.text is not None:
            yield from ("  text:", indented(reading.text))
    if shown.attempts:
        yield from ("  request:", indented(bytes(shown.attempts[0].intent.request).decode()))
    for number, attempt in enumerate(shown.attempts, 1):
        yield f"  attempt {number}{' (counted)' * attempt.is_counted}: {_summary(attempt)}"
        if attempt.outcome and attempt.outcome.body:
            yield indented(attempt.outcome.body_bytes.decode(errors="backslashreplace"))
    yield ""


def _summary(attempt: Attempt) -> str:
    if (outcome := attempt.outcome) is None:
        return "no outcome is stored; it is in flight, or its worker died"
    parts = [outcome.status and f"HTTP {outcome.status}", outcome.error, outcome.detail]
    parts += [f"{outcome.seconds:.3g} s" * bool(outcome.seconds), "an echoed key was redacted" * outcome.redacted]
    return ", ".join(part for part in parts if part)
