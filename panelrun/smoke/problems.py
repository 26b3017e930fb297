"""What a smoke trial shows that would spoil a run, each in a sentence with its fix."""

from collections.abc import Iterator

from panelrun.analysis.causes import likely_cause
from panelrun.planning.measures import text_bytes
from panelrun.providers.wire import Reply, Route
from panelrun.smoke.replay import Played

CLOSE_TO_LIMIT = 0.8
# No tokenizer packs a long prompt this tightly.
LONG_PROMPT_BYTES, MOST_BYTES_PER_TOKEN = 4000, 16


def traps(played: Played, route: Route) -> list[str]:
    found, reading = [], played.reading
    if reading and reading.status != "ok":
        found.append(likely_cause(reading.status, reading.reason, reading.reasoning_tokens, reading.output_tokens))
    for turn in played.counted:
        if isinstance(turn.answer, Reply):
            found += _in_reply(turn.answer, played, route)
    return list(dict.fromkeys(found))


def _in_reply(reply: Reply, played: Played, route: Route) -> Iterator[str]:
    usage, limit = reply.usage, played.settings.max_tokens
    if played.settings.reasoning == "off" and (reply.reasoning or (usage and usage.reasoning)):
        yield "The model reasoned although `reasoning: off` was sent. The server ignores it; find its own field."
    if reply.served_model and route.model_id.lower().partition(":")[0].split("/")[-1] not in reply.served_model.lower():
        yield f"The reply says that it came from {reply.served_model}. If {route.model_id} is an alias, it may move."
    if usage is None:
        if reply.billed and (route.price.input or route.price.output):
            yield "The server reported no token counts. A run charges each such call its worst case, and soon pauses."
        return
    if limit and reply.finish == "complete" and CLOSE_TO_LIMIT * limit <= usage.output <= limit:
        yield f"The reply used {usage.output:,} of {limit:,} tokens, so others will be cut off. Raise max_tokens."
    if (size := text_bytes(played.prompt)) > max(LONG_PROMPT_BYTES, MOST_BYTES_PER_TOKEN * usage.input):
        yield (
            f"The server counted only {usage.input:,} tokens for a prompt of {size:,} bytes, so it may have cut it. "
            "Check its context length."
        )
