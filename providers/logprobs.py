"""Reads log-probabilities in any vendor's JSON, of a live reply or an imported one."""

from typing import Any

from panelrun.providers.lenient_json import dig, valid_unicode
from panelrun.providers.wire import TokenLogprob

_LEAST = -9999.0  # OpenAI's figure for a token that cannot occur; JSON has no -Infinity
_ROUNDING = 1e-3  # a sure token can come out a little above 0


def read_logprobs(document: Any) -> tuple[TokenLogprob, ...] | None:
    """From parsed JSON: a whole reply, one choice or candidate, its log-probability field, or the list of tokens.

    None if it holds none. ValueError if it holds some that make no sense, as a list with a hole would mislead.
    """
    if isinstance(document, list):
        return tuple(map(_token, document)) or None
    if document is None:
        return None
    if not isinstance(document, dict):
        raise ValueError("log-probabilities must be a JSON list or object")
    if isinstance(content := document.get("content"), list) and content and dig(content[0], "type") is None:
        return read_logprobs(content)
    if tokens := document.get("tokens"):
        return _from_columns(tokens, document.get("token_logprobs"), document.get("top_logprobs"))
    if chosen := _field(document, "chosenCandidates", "chosen_candidates"):
        return _from_gemini(chosen, _field(document, "topCandidates", "top_candidates"))
    if alternatives := _field(document, "choices", "candidates"):
        return read_logprobs(_listed(alternatives)[0])
    if output := document.get("output"):
        items = [item for item in _listed(output) if dig(item, "phase") != "commentary"]
        parts = [part for item in items for part in _listed(dig(item, "content"))]
        return read_logprobs([token for part in parts for token in _listed(dig(part, "logprobs"))])
    return read_logprobs(_field(document, "logprobs", "logprobsResult", "logprobs_result"))


def reply_logprobs(document: Any) -> tuple[TokenLogprob, ...] | None:
    """Senseless ones do not spoil the rest of a reply that was paid for."""
    try:
        return read_logprobs(document)
    except (ValueError, RecursionError):
        return None


def _token(entry: Any) -> TokenLogprob:
    """As OpenAI and Ollama write one, or as we do."""
    token, logprob = _pair(entry)
    return TokenLogprob(token, logprob, _ranked(_field(entry, "top_logprobs", "top")))


def _from_columns(tokens: Any, logprobs: Any, tops: Any) -> tuple[TokenLogprob, ...]:
    """As Together and the old Completions API write them."""
    tokens, logprobs = _listed(tokens), _listed(logprobs)
    tops = [tops] if tops and isinstance(tops, dict) else _listed(tops or None) or [None] * len(tokens)
    if not len(tokens) == len(logprobs) == len(tops):
        raise ValueError("`tokens`, `token_logprobs` and `top_logprobs` differ in length")
    return tuple(TokenLogprob(*_pair(pair), _ranked(top)) for *pair, top in zip(tokens, logprobs, tops, strict=True))


def _from_gemini(chosen: Any, tops: Any) -> tuple[TokenLogprob, ...]:
    chosen = _listed(chosen)
    tops = _listed(tops) or [None] * len(chosen)
    if len(chosen) != len(tops):
        raise ValueError("`chosenCandidates` and `topCandidates` differ in length")
    return tuple(
        TokenLogprob(*_pair(_in_full(token)), _ranked([_in_full(each) for each in _listed(dig(top, "candidates"))]))
        for token, top in zip(chosen, tops, strict=True)
    )


def _in_full(candidate: Any) -> tuple[Any, Any] | None:
    """Protobuf leaves out an empty text and a zero."""
    if not isinstance(candidate, dict):
        return None
    return candidate.get("token") or "", _field(candidate, "logProbability", "log_probability") or 0.0


def _ranked(top: Any) -> tuple[tuple[str, float], ...]:
    pairs = map(_pair, top.items() if isinstance(top, dict) else _listed(top))
    return tuple(sorted(pairs, key=lambda pair: -pair[1]))


def _pair(entry: Any) -> tuple[str, float]:
    match entry:
        case {"token": str(token), "logprob": logprob} | [str(token), logprob]:
            if type(logprob) in (int, float) and logprob <= _ROUNDING:
                return valid_unicode(token), float(min(max(logprob, _LEAST), 0))
    raise ValueError("each token needs its text and a log-probability, a number that is at most 0")


def _field(document: Any, *spellings: str) -> Any:
    return next((value for name in spellings if (value := dig(document, name)) is not None), None)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise ValueError("a list of tokens is needed where there is something else")
    return list(value)
