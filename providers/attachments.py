"""What each vendor's models count an image or a PDF as, and the largest that they take.

The figures follow the vendors' guides to vision and to PDFs. A rule goes by the model's name, so it also holds behind
a router or a cloud.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from math import ceil
from typing import NamedTuple

from panelrun.providers.wire import Attachment, Message, Route, UnsupportedSettingError


class Tokens(NamedTuple):
    usual: int  # for plans and rate limits
    most: int  # for the cap


class _Rule(NamedTuple):
    model: str
    image: Callable[[int, int], Tokens]
    page: tuple[int, int] = (1224, 1584)  # a PDF's page is also seen as an image, of about this size
    limit: Callable[[Attachment], str | None] = lambda _: None  # the one that it is past


# No vendor bounds the text of a page. Anthropic gives 1,500 to 3,000 tokens as usual.
_PAGE_TEXT = Tokens(750, 6000)
_AROUND_AN_IMAGE = 100  # tokens that mark it, and rounding
_SURE = 250  # no rule here gives fewer for an image or a page whose usual count is more


def _cells(width: float, height: float, side: int) -> int:
    return ceil(width / side) * ceil(height / side)


def _claude(largest: int, width: int, height: int) -> Tokens:
    patches = _cells(width, height, 28)
    # Older models were said to count a token for 750 pixels, which is 5% more.
    return Tokens(min(patches, largest), ceil(1.05 * min(patches, largest)))


def _claude_limit(attachment: Attachment) -> str | None:
    if not attachment.is_image:
        return "600 pages" if (attachment.pages or 0) > 600 else None
    if max(attachment.width or 0, attachment.height or 0) > 8000:
        return "8,000 pixels on a side"
    return "7.8 MB" if attachment.size * 4 > 3 * (10 << 20) else None  # 10 MiB as base64


def _openai_tiles(base: int, each: int, width: int, height: int) -> Tokens:
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    # Eight tiles cover 768 by 2,048, whether or not a small image is scaled up.
    return Tokens(base + each * _cells(int(width * scale) or 1, int(height * scale) or 1, 512), base + each * 8)


def _openai_patches(budget: int, factor: float, width: int, height: int) -> Tokens:
    # Budgets and factors differ by model and have changed, so the bound has no budget and the highest factor.
    patches = _cells(width, height, 32)
    return Tokens(ceil(factor * min(patches, budget)), ceil(2.46 * min(patches, 30_000)))


def _openai_limit(attachment: Attachment) -> str | None:
    patches = _cells(attachment.width or 0, attachment.height or 0, 32)
    return "30,000 patches of 32 by 32 pixels" if patches > 30_000 else None


def _gemini_tiles(width: int, height: int) -> Tokens:
    tiles = _cells(width, height, max(int(min(width, height) / 1.5), 256))
    usual = 1 if max(width, height) <= 384 else tiles
    return Tokens(258 * usual, 258 * (max(tiles, _cells(width, height, 768), 12) + 1))  # its formula is only rough


def _unknown(width: int, height: int) -> Tokens:
    return Tokens(min(_cells(width, height, 28), 1568), 0)


_RULES = (
    _Rule(r"claude-(3|[a-z]+-4([-.][0-6])?(-\d{8}|@|-v\d|$))", partial(_claude, 1568), limit=_claude_limit),
    _Rule(r"claude", partial(_claude, 4784), limit=_claude_limit),
    _Rule(r"gpt-4o-mini", partial(_openai_tiles, 2833, 5667)),
    _Rule(r"gpt-4\.1-mini", partial(_openai_patches, 1536, 1.62)),
    _Rule(r"gpt-4\.1-nano", partial(_openai_patches, 1536, 2.46)),
    _Rule(r"\bo4-mini", partial(_openai_patches, 1536, 1.72)),
    _Rule(r"gpt-5-(mini|nano)", partial(_openai_patches, 1536, 1.2)),
    _Rule(r"gpt-4(o|\.[15]|-turbo)", partial(_openai_tiles, 85, 170)),
    _Rule(r"(^|/)o[13]\b", partial(_openai_tiles, 75, 150)),
    _Rule(r"gpt-5(\.1)?(-chat|-\d{4}|$)", partial(_openai_tiles, 70, 140)),
    _Rule(r"gpt-5(\.[1-5])?(-|$)", partial(_openai_patches, 2500, 1.2)),
    _Rule(r"gpt-[5-9]", partial(_openai_patches, 30_000, 1.2), limit=_openai_limit),
    _Rule(r"gemini-[12]\b", _gemini_tiles, (384, 384)),
    _Rule(r"gemini-[3-9]\b", lambda width, height: Tokens(1120, 2240)),
)


@lru_cache(maxsize=1024)
def _rule_for(route: Route) -> _Rule | None:
    names = (name.lower() for name in (route.profile.name, route.model_id) if name)
    return next((rule for name in names for rule in _RULES if re.search(rule.model, name)), None)


def attachments_in(messages: Sequence[Message]) -> list[Attachment]:
    return [each for message in messages if message.parts for each in message.attachments]


def attachment_tokens(route: Route, attachments: Iterable[Attachment]) -> Tokens:
    """Raises UnsupportedSettingError if they are paid for and nothing bounds them."""
    known, usual, most = _rule_for(route), 0, 0
    rule = known or _Rule("", _unknown)
    for attachment in attachments:
        if not known and route.max_image_tokens is None and _charges_for_input(route):
            raise UnsupportedSettingError(
                f"max_image_tokens: how {route.model_id} counts an image or a PDF is not known, so a call's cost has "
                "no bound; give the model a `max_image_tokens`, the most that one image or page can be billed for"
            )
        if attachment.pages is None:
            image, text, count = rule.image(attachment.width or 1, attachment.height or 1), Tokens(0, 0), 1
        else:
            image, text, count = rule.image(*rule.page), _PAGE_TEXT, attachment.pages
        bound = route.max_image_tokens or image.most + text.most + _AROUND_AN_IMAGE
        usual += count * (min(image.usual + text.usual, bound) if route.max_image_tokens else image.usual + text.usual)
        most += count * bound
    return Tokens(usual, most)


def fewest_attachment_tokens(route: Route, attachments: Iterable[Attachment]) -> int:
    """With nothing measured. It errs low, since a vendor may scale an image down."""
    known = attachments if _rule_for(route) else ()
    return sum(min(attachment_tokens(route, [each]).usual, _SURE * (each.pages or 1)) for each in known)


def check_size(route: Route, attachment: Attachment) -> None:
    if (rule := _rule_for(route)) and (limit := rule.limit(attachment)):
        raise UnsupportedSettingError(f"prompt: {route.model_id} takes {limit} at most; make the file smaller")


def _charges_for_input(route: Route) -> bool:
    prices = (route.price, *(price for _, price in route.price.above))
    return any(price.input or price.cache_read or price.cache_write for price in prices)
