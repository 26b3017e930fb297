"""An endpoint's listing of its models."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from urllib.parse import urljoin

import msgspec

from panelrun.providers.lenient_json import dig
from panelrun.providers.steps import Endpoint, Steps, document, rows_at, senseless, text_at
from panelrun.providers.wire import Api, RawPayload, Route

_PAGE_SIZE = 1000


class Entry(msgspec.Struct, frozen=True):
    id: str
    prompt_price: float | None = None  # USD per million tokens, where the listing states one


def fetch_catalogue(route: Route, key: str | None) -> Steps[list[RawPayload]]:
    """The pages as sent, to be stored before `read_catalogue` reads them."""
    return _LISTINGS.get(route.api, _AS_OPENAI)[0](Endpoint(route, key))


def read_catalogue(api: Api, pages: list[RawPayload]) -> list[Entry]:
    return [entry for page in pages for entry in _LISTINGS.get(api, _AS_OPENAI)[1](document(page))]


def _openai_pages(endpoint: Endpoint) -> Steps[list[RawPayload]]:
    first = endpoint.url("/models")

    def following(page: Any) -> str | None:
        if not dig(page, "links", "next"):  # only OpenRouter pages this listing
            return None
        try:
            return urljoin(first, text_at(page, "links", "next"))
        except ValueError:
            raise senseless("an address in links.next") from None

    return endpoint.pages(first, following)


def _entries_in_data(page: Any) -> list[Entry]:
    rows = page if isinstance(page, list) else rows_at(page, "data")  # Together sends the bare list
    return [Entry(text_at(row, "id"), _per_million(dig(row, "pricing", "prompt"))) for row in rows]


def _entries_in_models(page: Any) -> list[Entry]:
    return [
        Entry(text_at(row, "name").removeprefix("models/")) for row in rows_at(page, "models", absent_if_empty=True)
    ]


def _per_million(per_token: Any) -> float | None:
    try:
        price = float(Decimal(str(per_token)).scaleb(6))
    except (ArithmeticError, ValueError):
        return None
    return price if 0 <= price < math.inf else None  # a router's own id is priced at -1


_AS_OPENAI = _openai_pages, _entries_in_data  # any API that is not named below
_LISTINGS: dict[Api, tuple[Callable[[Endpoint], Steps[list[RawPayload]]], Callable[[Any], list[Entry]]]] = {
    "anthropic": (lambda endpoint: endpoint.pages_after_id("/models", "after_id", _PAGE_SIZE), _entries_in_data),
    "gemini": (lambda endpoint: endpoint.pages_by_token("/models", _PAGE_SIZE), _entries_in_models),
    "ollama": (lambda endpoint: endpoint.pages(endpoint.url("/tags"), lambda _: None), _entries_in_models),
}
