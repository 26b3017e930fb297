"""Python values that have no declared type, such as a hook's, on their way into SQL columns."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from panelrun.analysis.tables.sql import literal

UNKNOWN = "NULL"  # the type of a column that holds nothing; any SQL accepts it


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy's scalars and arrays


_encoder = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number")


def encode(value: Any) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, which UTF-8 cannot hold; the raw reply keeps it
        text = json.dumps(msgspec.to_builtins(value, enc_hook=_plain), ensure_ascii=False)
        return _encoder.encode(json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")))


def sql_type(value: Any) -> str:
    match value:
        case None:
            return UNKNOWN
        case bool():
            return "BOOLEAN"
        case int() if abs(value) < 2**63:
            return "BIGINT"
        case int() | float():
            return "DOUBLE" if value == value else UNKNOWN
        case str():
            return "VARCHAR"
        case list() | tuple() | set() | frozenset():
            return common_type(map(sql_type, value)) + "[]"
        case dict():
            return "JSON"
        case _:
            return sql_type(_plain(value))


def common_type(types: Iterable[str]) -> str:
    """Where kinds of value are mixed, text: it loses nothing, and no statistic takes it for a number."""
    known = set(types) - {UNKNOWN}
    if len(known) < 2:
        return known.pop() if known else UNKNOWN
    if all(name.endswith("[]") for name in known):
        return common_type(name.removesuffix("[]") for name in known) + "[]"
    return "DOUBLE" if known == {"BIGINT", "DOUBLE"} else "VARCHAR"


def unpack(column: str, types: Mapping[str, str], into: str, cast: str = "CAST") -> tuple[str, dict[str, str]]:
    """SQL that splits a column of JSON objects into a list named `into`, and SQL for each key's typed value."""
    pointers = (literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in types)
    split = f"json_extract_string({column}, [{', '.join(pointers)}])" if types else "NULL"
    return f"{split} AS {into}", {
        key: _typed(f"{into}[{position}]", name, cast) for position, (key, name) in enumerate(types.items(), 1)
    }


def _typed(text: str, type_name: str, cast: str) -> str:
    if type_name == UNKNOWN:
        return "NULL"
    nested = type_name.endswith(("]", ")"))
    return f"{cast}({text}{'::JSON' if nested else ''} AS {storable(type_name)})"


def storable(type_name: str) -> str:
    return type_name.replace(UNKNOWN, "VARCHAR")


def label_key(value: Any) -> str | None:
    """One spelling of a group's label, since the same column may be text in one table and a number in another."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if value is None else str(value)


def finite(value: Any) -> Any:
    """A value as results.json will give it back: no NaN or infinity, and nothing that JSON lacks."""
    if type(value) is float:
        return value if math.isfinite(value) else None
    return value if value is None or type(value) in (str, int, bool) else msgspec.json.decode(encode(value))
