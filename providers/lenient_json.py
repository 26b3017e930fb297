"""Reads a server's JSON into a Struct: strictly and fast when it fits, else keeping the fields that do."""

import json
import re
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import inspect

_Shape = TypeVar("_Shape", bound=msgspec.Struct)
_SURROGATE = re.compile("[\ud800-\udfff]")
_read_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def read_json(body: bytes) -> Any:
    """None if it is not JSON. Bad bytes and lone surrogates are kept as surrogates, for `valid_unicode` to find."""
    try:
        return json.loads(body.decode("utf-8-sig", "surrogateescape"), strict=False)
    except (ValueError, RecursionError):
        return None


def valid_unicode(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def dig(document: Any, *names: str) -> Any:
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document


def inner_bytes(fields: dict[str, Any], line: bytes, *names: str) -> bytes:
    """The part of a batch's line that a live call would have received, byte for byte."""
    part = line
    try:
        for name in names:
            part = bytes(_read_object(part)[name])
    except (ValueError, KeyError, RecursionError):
        # Not strict JSON (a lone surrogate, say). Written again with escapes, it still shows its flaw.
        return json.dumps(dig(fields, *names)).encode()
    return part


class ShapeReader(Generic[_Shape]):
    """Every field of the shape must have a default, which stands in for a value of the wrong type."""

    def __init__(self, shape: type[_Shape]) -> None:
        self.strictly = msgspec.json.Decoder(shape).decode
        self._type = inspect.type_info(shape)

    def leniently(self, document: Any) -> _Shape | None:
        fitted: _Shape | None = _fit(document, self._type)
        return fitted


def _fit(value: Any, expected: inspect.Type) -> Any:
    match expected, value:
        case inspect.UnionType(types=options), _:
            return _fit(value, options[0])
        case inspect.StructType(cls=shape, fields=fields), dict():
            fitted = {field.name: _fit(value.get(field.encode_name), field.type) for field in fields}
            return shape(**{name: part for name, part in fitted.items() if part is not None})
        case inspect.ListType(item_type=item_type), list():
            return [part for item in value if (part := _fit(item, item_type)) is not None]
        case (inspect.AnyType(), _) | (inspect.StrType(), str()) | (inspect.BoolType(), bool()):
            return value
    return None
