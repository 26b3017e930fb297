"""The list of every segment with its length and hash, made when collection has drained."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import msgspec

from panelrun.errors import DamagedRunError
from panelrun.storage.attempts import RAW
from panelrun.storage.journal import JOURNAL
from panelrun.storage.log import READ_BYTES
from panelrun.storage.pieces import PIECES
from panelrun.storage.store import Store

SEAL_FILE = "seal.json"
HASHING_THREADS = 4


class SealedSegment(msgspec.Struct, frozen=True):
    length: int
    sha256: str
    torn_tail: int  # bytes after the last whole line, left by a crash or a full disk


class Seal(msgspec.Struct, kw_only=True):
    format: int = 1
    sealed_at: str
    segments: dict[str, SealedSegment]


def segment_sizes(store: Store) -> dict[str, int]:
    logs = [f"{top}/{log}" for top in (RAW, PIECES, JOURNAL) for log in store.children(top)]
    return {name: size for log in logs for name, size in store.sizes(log).items()}


def seal_segments(store: Store) -> dict[str, SealedSegment]:
    return _measure_all(store, segment_sizes(store))


@contextmanager
def sealing(store: Store) -> Iterator[Callable[[], dict[str, SealedSegment]]]:
    """Yields `seal_segments` with a head start: the large segments that exist now are hashed meanwhile."""
    large = [(name, size) for name, size in segment_sizes(store).items() if size > READ_BYTES and JOURNAL not in name]
    thread = ThreadPoolExecutor(1)
    begun = {segment: thread.submit(_measure, store, *segment) for segment in large}

    def finish() -> dict[str, SealedSegment]:
        sizes = segment_sizes(store)
        done = {each[0]: work.result() for each, work in begun.items() if each in sizes.items() and not work.cancel()}
        found = done | _measure_all(store, {name: size for name, size in sizes.items() if name not in done})
        return {name: found[name] for name in sizes}

    try:
        yield finish
    finally:
        thread.shutdown(cancel_futures=True)


def check_sealed_bytes(store: Store, seal: Seal) -> None:
    """Everything that was sealed must still be there, unchanged. Later records may follow it."""
    sizes = segment_sizes(store)
    for name, sealed in seal.segments.items():
        if name not in sizes:
            raise DamagedRunError(f"{name}: this segment was sealed, and is now missing")
        if sizes[name] < sealed.length:
            raise DamagedRunError(f"{name}: {sizes[name]:,} bytes long, but {sealed.length:,} were sealed")
    for name, found in _measure_all(store, {name: each.length for name, each in seal.segments.items()}).items():
        if found != seal.segments[name]:
            raise DamagedRunError(f"{name}: its content has changed since it was sealed")


def _measure_all(store: Store, lengths: dict[str, int]) -> dict[str, SealedSegment]:
    with ThreadPoolExecutor(HASHING_THREADS) as threads:  # hashlib lets go of the GIL
        return dict(zip(lengths, threads.map(partial(_measure, store), lengths, lengths.values()), strict=True))


def _measure(store: Store, name: str, length: int) -> SealedSegment:
    digest, whole = hashlib.sha256(), 0
    for offset in range(0, length, READ_BYTES):
        chunk = store.read(name, offset, min(offset + READ_BYTES, length))
        digest.update(chunk)
        if (line_end := chunk.rfind(b"\n")) >= 0:
            whole = offset + line_end + 1
    return SealedSegment(length, digest.hexdigest(), length - whole)
