"""The few operations that a run needs from a folder or a bucket."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from panelrun.errors import InputError


class Lock(Protocol):
    def is_held(self) -> bool:
        """False once another scheduler has taken over. Raises OSError while storage cannot tell us."""


class Store(Protocol):
    """Names are relative and use `/`. A write has reached durable storage when it returns. Failures are OSErrors."""

    location: str
    segment_bytes: int  # a log moves to a new segment once its current one is this long
    pause_s: float  # between writes to a log, and between looks at one, where each request is slow and is billed

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes: ...

    def make_durable(self, name: str) -> None:
        """A reader can see bytes that their writer has not synced yet; it calls this before acting on them."""

    def write(self, name: str, content: bytes) -> None:
        """Replace a file whole: a reader sees the old content or the new."""

    def upload(self, name: str, file: Path) -> None:
        """As `write`, for a file too large to hold in memory."""

    def download(self, name: str, scratch: Path) -> Path:
        """A local path to the file, in `scratch` if it has to be fetched."""

    def append(self, name: str, content: bytes) -> None: ...

    def delete(self, name: str) -> None: ...

    def sizes(self, folder: str, after: str = "") -> dict[str, int]:
        """The files in a folder whose full names sort after `after`, in order."""

    def children(self, folder: str) -> list[str]:
        """The last part of the name of each file and folder directly inside, in order."""

    def is_unlocked(self) -> bool:
        """True only if it is certain, at once, that no scheduler holds the run."""

    def lock(self) -> AbstractContextManager[Lock]:
        """Become the run's one scheduler, or raise InputError."""


def pause_between_requests(pause_s: float, age_s: float, records: float) -> float:
    """None for records enough to be worth a request, and less at the start, when each round trip doubles the pace."""
    return 0 if records >= 100 else min(pause_s, age_s / 40)


def open_store(location: str | Path) -> Store:
    text = str(location)
    if text.startswith("s3://"):
        from panelrun.storage.bucket import Bucket

        return Bucket(text)
    if "://" in text or text.startswith("s3:/"):
        raise InputError(f"{text}: a run is a folder, or an address such as s3://bucket/name")
    from panelrun.storage.folder import Folder

    return Folder(Path(text))


def read_if_present(store: Store, name: str) -> bytes | None:
    try:
        return store.read(name)
    except (FileNotFoundError, NotADirectoryError):
        return None
