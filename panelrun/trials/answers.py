"""From a live, batch or imported reply to its usage, status and fields. Nothing is repaired."""

from collections.abc import Mapping
from typing import Any

from panelrun.providers.wire import Reply
from panelrun.readings import Reading, Status
from panelrun.study.parsers.probabilities import answer_tokens, splits_no_numbers
from panelrun.study.parsers.result import Parsed, Tokens, Unparseable
from panelrun.study.parsers.short_answers import undecorated
from panelrun.study.stage import Stage
from panelrun.trials.trials import StageTrials

_USAGE = ("input_tokens", "output_tokens", "reasoning_tokens", "cost")


def continue_from(reading: Reading, earlier: Reading) -> None:
    """A dialogue's row keeps what its earlier turns used, whatever becomes of this one."""
    reading.turns = earlier.turns + 1
    for name in (*_USAGE, "served_model", "served_by", "fingerprint", "reasoned"):
        setattr(reading, name, getattr(earlier, name))


def describe_reply(reading: Reading, reply: Reply, cost: int) -> None:
    """Copy what the provider said about a reply. A total is unknown as soon as one turn's part of it is."""
    reading.text, reading.request_id, reading.fingerprint = reply.text, reply.request_id, reply.fingerprint
    reading.served_model, reading.served_by = reply.served_model, reply.served_by
    earlier = [getattr(reading, name) for name in _USAGE] if reading.turns > 1 else None
    if usage := reply.usage:
        reading.input_tokens, reading.output_tokens = usage.input, usage.output
        reading.reasoning_tokens, reading.cost = usage.reasoning, cost
    for name, before in zip(_USAGE, earlier, strict=True) if earlier else ():
        now = getattr(reading, name) if usage else None
        setattr(reading, name, None if now is None or before is None else now + before)


def read_answer(stage: Stage, reply: Reply, model: str) -> tuple[Reply, tuple[Status, str] | None]:
    """The reply with its reasoning set apart, and why it may not be parsed, if it may not."""
    answer = stage.reader.answer(reply, model)
    missing = _non_answer(answer or reply, parse_truncated=stage.spec.truncated == "parse")
    return answer or reply, missing or (None if answer else ("unparseable", "ambiguous_reasoning"))


def parse_answer(reading: Reading, trials: StageTrials, answer: Reply, text: str, item: Mapping[str, str]) -> None:
    """`text` is the answer's, after any prefill that the parser reads too."""
    stage, tokens = trials.stage, None
    if stage.has_logprobs and not answer.tool_calls and stage.asks_for_logprobs(reading.model, reading.condition):
        if not answer.logprobs:  # the server's fault, so it is never scored as the model's non-answer
            reading.status, reading.reason = "failed", "no_logprobs"
            return
        tokens = answer_tokens(answer)
    parsed = trials.parse(text, item) if tokens is None else stage.parse(text, item, tokens)
    if stage.tools:
        parsed = stage.tools.read(answer, stage.settings(reading.model, reading.condition), parsed)
    if answer.finish == "truncated" and isinstance(parsed, Unparseable):
        reading.status, reading.reason = "truncated", answer.finish_reason or "length"
    elif answer.finish == "truncated" and _may_go_on(stage, text, item, tokens):
        reading.status, reading.reason = "truncated", "answer_may_go_on"
    else:
        take_parsed(reading, stage.mapped_back(parsed, item))


def take_parsed(reading: Reading, parsed: Parsed) -> None:
    if isinstance(parsed, Unparseable):
        reading.status, reading.reason, reading.detail = "unparseable", parsed.reason, parsed.detail or None
    else:
        reading.status, reading.fields = "ok", parsed or None


def imported_parent(stage: Stage, row: int) -> dict[str, Any] | None:
    """What a later stage's prompt is given of an imported reply. None if the reply is not ok."""
    imported = stage.imported(row)
    if imported.finish == "failed":
        return None
    reply, missing = read_answer(stage, imported.as_reply(), imported.model)
    tokens = answer_tokens(reply) if reply.logprobs else None
    fields = None if missing else stage.parse(reply.text, stage.bank.row(row), tokens)
    return {**fields, "text": reply.text} if isinstance(fields, dict) else None


def _may_go_on(stage: Stage, text: str, item: Mapping[str, str], tokens: Tokens | None) -> bool:
    """Whether a reply that was cut off could still have given another answer, as 0 makes 10 of 1."""
    if (found := stage.reader.find(text)) and found.is_implied:  # it may be only a step of the working
        return True
    spec = stage.spec.parse
    if spec is None or spec.one_token or spec.python or spec.code:
        return False
    listed = [other for token in (tokens or ())[-1:] for other, _ in token.top]
    endings = ["0"] if text[-1].isdigit() and not splits_no_numbers(listed) else []
    said = text.casefold()
    for option in (undecorated(each).casefold() for choices in stage.choices.values() for each in choices):
        # Only at a space or a sign: a cut inside a word leaves no option, and "No" is not the start of "None".
        cuts = (at for at in range(1, len(option)) if not option[at].isalnum())
        endings += [option[at:] for at in cuts if said.endswith(option[:at])]
    now = stage.parse(text, item)
    return any(isinstance(longer := stage.parse(text + end, item), dict) and longer != now for end in endings)


def _non_answer(reply: Reply, *, parse_truncated: bool) -> tuple[Status, str] | None:
    # A cut-off list still parses, as a shorter list, so the finish is judged before the text.
    if reply.finish == "truncated" and not (parse_truncated and reply.text.strip()):
        return "truncated", reply.finish_reason or "length"
    if reply.finish == "refused":
        return "refused", reply.finish_reason or "refusal"
    if reply.finish == "malformed":
        return "unparseable", reply.finish_reason or "malformed"
    if reply.finish == "other":
        return "failed", f"finish_{reply.finish_reason or 'missing'}"
    if reply.invalid_unicode:
        return "unparseable", "invalid_unicode"
    return None if reply.text.strip() or reply.tool_calls else ("empty", "no_text")
