"""The log-probabilities of a simulated reply, from the chances of every text that the model might have written."""

import math
import re
from collections import defaultdict

from panelrun.providers.wire import TokenLogprob
from panelrun.simulator.exchange import Answer

_TOKEN = re.compile(r" ?\w+| ?\S|\s|$")  # a word or a sign; at the end, the empty token that ends a reply


def token_logprobs(answer: Answer, listed: int) -> tuple[TokenLogprob, ...]:
    """An answer that has no `chances`, or that a mishap changed, was the only one possible."""
    text, tokens, at = answer.text, [], 0
    chances = answer.chances if any(other.startswith(text) for other, _ in answer.chances) else ((text, 1.0),)
    while at < len(text):
        token = _token_at(text, at)
        is_cut = answer.finish == "truncated" and at + len(token) == len(text)  # perhaps inside a word
        shares: dict[str, float] = defaultdict(float)
        for other, chance in chances:
            shares[token if is_cut and other.startswith(text) else _token_at(other, at)] += chance
        if token not in shares:
            shares = {token: 1.0}
        whole = sum(shares.values())
        logprobs = {each: math.log(share / whole) for each, share in shares.items()}
        top = sorted(logprobs.items(), key=lambda pair: -pair[1])[:listed]
        tokens.append(TokenLogprob(token, logprobs[token], tuple(top)))
        chances = tuple(pair for pair in chances if _token_at(pair[0], at) == token)
        at += len(token)
    return tuple(tokens)


def _token_at(text: str, at: int) -> str:
    found = _TOKEN.match(text, at)
    assert found
    return found[0]
