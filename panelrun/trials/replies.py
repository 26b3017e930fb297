"""From a model's reply to a status. Only a complete reply reaches the parser, and nothing is repaired."""

from panelrun.providers.wire import Reply
from panelrun.readings import Reading, Status
from panelrun.study.parsers.result import Parsed, Unparseable

_USAGE = ("input_tokens", "output_tokens", "reasoning_tokens", "cost")


def non_answer(reply: Reply) -> tuple[Status, str] | None:
    # A cut-off list still parses, as a shorter list, so the finish is judged before the text.
    if reply.finish == "truncated":
        return "truncated", reply.finish_reason or "length"
    if reply.finish == "refused":
        return "refused", reply.finish_reason or "refusal"
    if reply.finish != "complete":
        return "failed", f"finish_{reply.finish_reason or 'missing'}"
    if reply.invalid_unicode:
        return "unparseable", "invalid_unicode"
    return None if reply.text.strip() else ("empty", "no_text")


def continue_from(reading: Reading, earlier: Reading) -> None:
    """A dialogue's row keeps what its earlier turns used, whatever becomes of this one."""
    reading.turns = earlier.turns + 1
    for name in (*_USAGE, "served_model", "served_by", "fingerprint"):
        setattr(reading, name, getattr(earlier, name))


def describe_reply(reading: Reading, reply: Reply, cost: int) -> None:
    """Copy what the provider said about a reply. A total is unknown as soon as one turn's part of it is."""
    reading.text, reading.request_id = reply.text, reply.request_id
    reading.served_model, reading.served_by, reading.fingerprint = (
        reply.served_model,
        reply.served_by,
        reply.fingerprint,
    )
    earlier = [getattr(reading, name) for name in _USAGE] if reading.turns > 1 else None
    if usage := reply.usage:
        reading.input_tokens, reading.output_tokens = usage.input, usage.output
        reading.reasoning_tokens, reading.cost = usage.reasoning, cost
    for name, before in zip(_USAGE, earlier, strict=True) if earlier else ():
        now = getattr(reading, name) if usage else None
        setattr(reading, name, None if now is None or before is None else now + before)


def take_parsed(reading: Reading, parsed: Parsed) -> None:
    if isinstance(parsed, Unparseable):
        reading.status, reading.reason, reading.detail = "unparseable", parsed.reason, parsed.detail or None
    else:
        reading.status, reading.fields = "ok", parsed or None
