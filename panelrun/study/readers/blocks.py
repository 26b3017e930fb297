"""A reply that was stored as a vendor's list of content blocks."""

import json
import re

_LIST = re.compile(r"\s*+\[\s*+\{")
_BLOCK = re.compile(
    r"""(["'])type\1: ?\1"""
    r"""(?:(?:output_)?text|(?:redacted_)?thinking|reasoning|tool_use|function_call|message|refusal)\1"""
    r"""|(["'])thought\2: ?[Tt]rue|(["'])role\3: ?\3(?:assistant|model)\3"""
    r"""|\A\s*+\[\s*+\{\s*+"text": ?"(?:[^"\\]|\\.)*+"\s*+(?:\}|,\s*+"thought)"""  # Gemini's parts have no type
)
_REASONING = {"thinking", "redacted_thinking", "reasoning"}


def text_of_blocks(cell: str) -> str | None:
    """Its text blocks, without its reasoning; any other cell as it is. None for blocks that cannot be read so."""
    if not (_LIST.match(cell) and _BLOCK.search(cell)):
        return cell
    try:
        said = [block for block in json.loads(cell) if block["type"] not in _REASONING]
        is_text = all(block["type"] in ("text", "output_text") for block in said)
        return "".join(block["text"] for block in said) if is_text else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
