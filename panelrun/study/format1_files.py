"""How a file's columns were typed under a format-1 lock."""

from typing import TypeVar

from panelrun.study.base import FileSource

Source = TypeVar("Source", bound=FileSource)


def as_released_file(source: Source) -> Source:
    """Outline numbers were numbers, and `NA` among text was a label. Like any option, these enter the design's hash."""
    return source.model_copy(update={"force_numbers": True, "missing": source.missing or []})
