"""Images and PDFs inside a Parquet file. The table's cell holds the hash, and the bytes wait in a temporary file."""

import hashlib
import json
import os
import tempfile
import weakref
from functools import cached_property
from typing import IO, Any

EMBEDDED = "sha256:"


class Embedded:
    """The files in one table's cells, by the names that those cells are given."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}

    def get(self, name: str) -> bytes | None:
        place = self._places.get(name)
        return place and os.pread(self._file.fileno(), *place)

    def cell(self, value: Any) -> str | None:
        """For bytes, Hugging Face's {bytes, path}, or a list of either."""
        if isinstance(value, list | tuple):
            return json.dumps([self.cell(entry) for entry in value], ensure_ascii=False)
        if isinstance(value, dict):
            return self.cell(value["bytes"]) or value["path"]
        if not value:
            return None
        if (name := EMBEDDED + hashlib.sha256(value).hexdigest()) not in self._places:
            self._places[name] = len(value), self._file.tell()
            self._file.write(value)
            self._file.flush()
        return name

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - closed when we are
        weakref.finalize(self, file.close)
        return file
