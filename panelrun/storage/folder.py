"""A run in a folder, on a local or shared disk."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from panelrun.errors import already_running

LOCK_FILE = ".lock"
# A scheduler that was just killed can take a moment to let go.
LOCK_PATIENCE_S = 1.0


class Folder:
    """A `Store` on a disk."""

    segment_bytes = 64 << 20
    pause_s = 0.0

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.location = str(self.path)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with open(f"{self.location}/{name}", "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def make_durable(self, name: str) -> None:
        _sync(f"{self.location}/{name}")

    def write(self, name: str, content: bytes) -> None:
        with self._draft(name) as draft:
            draft.write_bytes(content)

    def upload(self, name: str, file: Path) -> None:
        with self._draft(name) as draft:
            shutil.copyfile(file, draft)

    def download(self, name: str, scratch: Path) -> Path:
        return self.path / name

    def append(self, name: str, content: bytes) -> None:
        path = self.path / name
        self._make_folder(path.parent)
        with path.open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if file.tell() == len(content):
                _sync(path.parent)

    def delete(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def sizes(self, folder: str, after: str = "") -> dict[str, int]:
        # Names first, sizes second: a segment that has a successor is then seen at its final length.
        names = [f"{folder}/{child}" for child in self.children(folder)]
        return {name: os.stat(f"{self.location}/{name}").st_size for name in names if name > after}

    def children(self, folder: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(f"{self.location}/{folder}") if not name.startswith("."))
        except FileNotFoundError:
            return []

    @contextmanager
    def lock(self) -> Iterator["_KernelLock"]:
        self._make_folder(self.path)
        deadline = time.monotonic() + LOCK_PATIENCE_S
        with (self.path / LOCK_FILE).open("a") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise already_running(self.location) from None
                    time.sleep(0.05)
            yield _KernelLock()

    def is_unlocked(self) -> bool:
        try:
            with (self.path / LOCK_FILE).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    @contextmanager
    def _draft(self, name: str) -> Iterator[Path]:
        path = self.path / name
        draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
        self._make_folder(path.parent)
        try:
            yield draft
            _sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        _sync(path.parent)

    def _make_folder(self, path: Path) -> None:
        if not path.is_dir():
            self._make_folder(path.parent)
            path.mkdir(exist_ok=True)
            _sync(path.parent)


class _KernelLock:
    def is_held(self) -> bool:
        return True  # the kernel keeps it for as long as we live


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
