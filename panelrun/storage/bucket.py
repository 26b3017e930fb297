"""A run in an S3-compatible bucket, addressed and signed by the usual AWS_* variables."""

import os
import re
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from panelrun.errors import InputError, already_running

_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_FIXES = {
    "NoSuchBucket": "create it, or check its name and AWS_ENDPOINT_URL",
    "InvalidAccessKeyId": _KEYS,
    "SignatureDoesNotMatch": _KEYS,
    "AccessDenied": f"{_KEYS}, and what that key may do in this bucket",
}
LEASE_FOLDER = ".leases"
BEAT_S = 2.0
STALE_S = 12.0
_RELEASED = b"released"
COPIES_AT_ONCE = 32
LARGEST_COPY_BYTES = 1 << 20  # a larger object is worth a request for each reading


class BucketError(OSError, InputError):
    """Code that can wait for storage treats it as any other OSError. Anywhere else it is one message."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(None, cause)
        self.location = location

    def __str__(self) -> str:
        return f"{self.location}: {self.strerror}"


class Bucket:
    """A `Store` in a bucket."""

    segment_bytes = 0  # objects cannot grow, so each group commit is a segment of its own
    pause_s = 0.2

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        # Not parsed as a URL, which would drop whatever follows a # or ?.
        bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
            raise InputError(f"{url}: an address has the form s3://bucket/name; keys go in the AWS_* variables")
        endpoints = [value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT") and value]
        if not all(endpoint.startswith(("http://", "https://")) for endpoint in endpoints):
            raise InputError("AWS_ENDPOINT_URL must start with https:// or http://")
        try:
            self._objects = S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
                    # Only silence ends a download. The limit on a whole request cannot be switched off.
                    "read_timeout": timedelta(seconds=30),
                    "timeout": timedelta(days=1),
                },
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise InputError(f"{url}: {_cause(error)}") from None
        self._copies = SegmentCopies(self.read)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None and (copied := self._copies.read(name, start, end)) is not None:
            return copied
        with self._asking():
            if end is not None:
                return bytes(obstore.get_range(self._objects, name, start=start, end=end))
            return bytes(obstore.get(self._objects, name).bytes())[start:]

    def make_durable(self, name: str) -> None:
        """An object is durable once it can be seen."""

    def write(self, name: str, content: bytes) -> None:
        with self._asking():
            obstore.put(self._objects, name, content)

    def append(self, name: str, content: bytes) -> None:
        # Never over an object: a write that we gave up on may arrive late, and would replace its longer successor.
        with self._asking():
            obstore.put(self._objects, name, content, mode="create")

    def upload(self, name: str, file: Path) -> None:
        with self._asking():
            obstore.put(self._objects, name, file)

    def download(self, name: str, scratch: Path) -> Path:
        path = scratch / name.rpartition("/")[2]
        with self._asking(), path.open("wb") as file:
            file.writelines(obstore.get(self._objects, name).stream())
        return path

    def delete(self, name: str) -> None:
        with self._asking():
            obstore.delete(self._objects, name)

    def sizes(self, folder: str, after: str = "") -> dict[str, int]:
        with self._asking():
            pages = obstore.list(self._objects, folder, offset=after or None, chunk_size=1000)
            found = sorted((entry["path"], entry["size"], entry["e_tag"]) for page in pages for entry in page)
        found = [entry for entry in found if _child(folder, entry[0])]
        self._copies.note(folder, found)
        return {name: size for name, size, _ in found}

    def children(self, folder: str) -> list[str]:
        with self._asking():
            found = obstore.list_with_delimiter(self._objects, folder or None)
        paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
        return sorted(name for path in paths if (name := _child(folder, path)))

    def is_unlocked(self) -> bool:
        return False  # it takes many seconds to see that a lease has stopped beating

    @contextmanager
    def lock(self) -> Iterator["Lease"]:
        with closing(Lease(self)) as lease:
            yield lease

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except AlreadyExistsError as error:
            raise FileExistsError(_cause(error)) from None
        except FileNotFoundError as error:
            if "<Code>NoSuchBucket<" in str(error):
                raise BucketError(self.location, _cause(error)) from None
            raise FileNotFoundError(str(error).partition(": ")[0]) from None
        except BaseError as error:
            raise BucketError(self.location, _cause(error)) from None


def _child(folder: str, path: str) -> str:
    """Empty for a hidden file, and for the object with which a web console marks the folder itself."""
    name = path.removeprefix(folder).lstrip("/")
    return "" if name.startswith(".") else name


def _cause(error: Exception) -> str:
    """obstore's message holds the server's XML and pages of detail."""
    text = str(error)
    if said := re.search(r"<Code>(\w+)</Code>\s*<Message>([^<]*)", text):
        code, message = said[1], said[2].rstrip(".")
        return f"{message} ({code})" + (f"; {_FIXES[code]}" if code in _FIXES else "")
    if "error sending request" in text and (asked := re.search(r"https?://[^/\s]+", text)):
        return f"{asked[0]} does not answer; check AWS_ENDPOINT_URL and the network"
    return text.partition("\n")[0]


class Lease:
    """A scheduler's lock on a run in a bucket.

    Each holder creates the next numbered object and keeps rewriting it, so no two machines' clocks are ever compared.
    """

    def __init__(self, store: Bucket) -> None:
        self._store = store
        self._holder = secrets.token_hex(8).encode()
        self._number = max((int(name.rpartition("/")[2]) for name in store.sizes(LEASE_FOLDER)), default=0)
        self._renewed_at = 0.0
        self._is_lost = False
        is_taken = self._number and self._is_beating()
        while not is_taken and not self._is_fresh():
            is_taken = not self._take_next()
        if is_taken:
            raise already_running(store.location)
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def is_held(self) -> bool:
        if not self._is_lost and not self._is_fresh():
            raise OSError(f"{self._store.location} has not answered for too long to be sure of our lock on it")
        return not self._is_lost

    def close(self) -> None:
        self._closing.set()
        self._heart.join()
        with suppress(OSError):  # it then goes stale by itself
            self._store.write(_lease_name(self._number), _RELEASED)

    def _is_fresh(self) -> bool:
        # The wall clock, since the monotonic one stands still while a laptop sleeps.
        return abs(time.time() - self._renewed_at) < STALE_S * 2 / 3

    def _is_beating(self) -> bool:
        first = self._store.read(_lease_name(self._number))
        deadline = time.monotonic() + STALE_S
        while first != _RELEASED and time.monotonic() < deadline:
            time.sleep(BEAT_S / 4)
            if (latest := self._store.read(_lease_name(self._number))) != first:
                return latest != _RELEASED
        return False

    def _take_next(self) -> bool:
        started, name = time.time(), _lease_name(self._number + 1)
        try:
            self._store.append(name, self._holder)
        except FileExistsError:
            if self._store.read(name) != self._holder:
                return False
            started = 0.0  # ours, from a try whose answer was lost: who knows how long ago
        self._number, self._renewed_at = self._number + 1, started
        return True

    def _beat(self) -> None:
        while not self._is_lost and not self._closing.wait(BEAT_S):
            with suppress(OSError):
                if not self._is_fresh():
                    # Anyone who took over has created the next object. If we can, no one did.
                    self._is_lost = not self._take_next()
                    continue
                started = time.time()
                self._store.write(_lease_name(self._number), secrets.token_hex(8).encode())
                if self._is_fresh():
                    self._renewed_at = started


def _lease_name(number: int) -> str:
    return f"{LEASE_FOLDER}/{number:08d}"


class SegmentCopies:
    """A log in a bucket is thousands of small objects. They are fetched many at a time, and each only once."""

    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self._fetch = fetch
        self._unfetched: dict[str, dict[str, str]] = {}  # by folder and name, the entity tag that was last listed
        self._copied: dict[str, tuple[str, int, int]] = {}  # by name: that tag, and an offset and length in the scratch
        self._lock = threading.Lock()

    def note(self, folder: str, listing: Iterable[tuple[str, int, str | None]]) -> None:
        """Names, sizes and tags, in order. A copy stands only while the bucket lists the same tag."""
        with self._lock:
            unfetched = self._unfetched[folder] = {}
            for name, size, tag in listing:
                if name in self._copied and self._copied[name][0] != tag:
                    del self._copied[name]
                if tag and size <= LARGEST_COPY_BYTES and name.endswith(".jsonl") and name not in self._copied:
                    unfetched[name] = tag

    def read(self, name: str, start: int, end: int) -> bytes | None:
        """None if this object is not one to copy."""
        with self._lock:
            if name in (unfetched := self._unfetched.get(name.rpartition("/")[0], {})):
                self._copy(list(islice(dropwhile(name.__ne__, unfetched), COPIES_AT_ONCE)), unfetched)
            if name not in self._copied:
                return None
            _, offset, length = self._copied[name]
            self._scratch.seek(offset + start)
            return self._scratch.read(max(min(end, length) - start, 0))

    @cached_property
    def _scratch(self) -> IO[bytes]:
        scratch = tempfile.TemporaryFile()  # noqa: SIM115 - closed when we are
        weakref.finalize(self, scratch.close)
        return scratch

    def _copy(self, names: list[str], unfetched: dict[str, str]) -> None:
        with ThreadPoolExecutor(len(names)) as threads:
            for name, content in zip(names, threads.map(self._fetch, names), strict=True):
                offset = self._scratch.seek(0, 2)
                self._scratch.write(content)
                self._scratch.flush()
                self._copied[name] = unfetched.pop(name), offset, len(content)
