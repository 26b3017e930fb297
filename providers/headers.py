"""Which headers a study may add to its requests, and which of them are part of its design."""

import re

from panelrun.providers.wire import Header

_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]{1,100}")
_LONGEST_VALUE = 4096
_OURS = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|accept(-encoding)?|transfer-encoding|"
    r"content-(length|type|encoding)|proxy-.*|x-panelrun-.*"
)
_REPLAYS = re.compile(r"x-openrouter-cache|helicone-cache-enabled|cf-aig-cache-(ttl|key)|(x-)?idempotency-key")
_CREDENTIAL = re.compile(
    r"authori[sz]ation|authentication|secret|passw|credential|token$|(^|[-_])(auth|(api)?key|jwt|cookie|signature)($|[-_])"
)
_KEY_LIKE = re.compile(r"(?i:bearer|basic) +\S|\b(sk-|xai-|gsk_|hf_|AIza|eyJ|ya29\.)[\w.-]{16}")
_SCHEME = re.compile(r"([A-Za-z_-]{1,16}[ =])?")
_ACCOUNT = re.compile(r"workspace|organi[sz]ation|project|referer|title|user-agent")


def header_problem(header: Header) -> str | None:
    """It never repeats the value, which may be a pasted key."""
    name, value = header.name, header.value
    if not _NAME.fullmatch(name):
        return "is not a header's name; use letters, digits and hyphens"
    if _OURS.fullmatch(name):
        return "is set by panelrun itself; remove it"
    if _REPLAYS.fullmatch(name):
        return "would let a server replay one answer for every sample; remove it"
    if header.env:
        return None if _SCHEME.fullmatch(value) else 'its `prefix` must be one short word, such as "Bearer "'
    if _CREDENTIAL.search(name) or _KEY_LIKE.search(value):
        return "holds a secret, which a study must not; name its variable, as in {env: LAB_TOKEN}"
    if not (value.isascii() and value.isprintable() and value == value.strip() and 0 < len(value) <= _LONGEST_VALUE):
        return f"must be one line of 1 to {_LONGEST_VALUE:,} ASCII characters, with no space at either end"
    return None


def may_change_replies(header: Header) -> bool:
    """Unless it only says who is asking, or who pays."""
    return not (_CREDENTIAL.search(header.name) or _ACCOUNT.search(header.name))
