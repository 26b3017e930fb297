"""Files that end in .gz or .zst, and the limit on what a table's files unpack to."""

import gzip
import io
import sys
import zlib
from pathlib import PurePosixPath

from panelrun.errors import InputError
from panelrun.study import limits


class Room:
    """How many more bytes a table's files may unpack to."""

    def __init__(self, table: str) -> None:
        self._table = table
        self.left = limits.FILE_BYTES

    def use(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise InputError(f"{self._table} unpacks to more than {limits.FILE_BYTES:,} bytes")


def ending(name: str) -> str:
    """That of the file inside, if it is compressed."""
    return PurePosixPath(name.lower().removesuffix(".gz").removesuffix(".zst")).suffix


def unpacked(name: str, data: bytes, room: Room) -> bytes:
    if not name.lower().endswith((".gz", ".zst")):
        room.use(len(data))
        return data
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    packed = io.BytesIO(data)
    try:
        with gzip.open(packed) if name.lower().endswith(".gz") else zstd.open(packed) as stream:
            room.use(stream.seek(room.left + 1))  # measured first, so that too much is never held
            stream.seek(0)
            return stream.read()
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"{name} cannot be unpacked ({error}); download it again, or correct its ending") from None
