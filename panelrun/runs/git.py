"""Which git commit holds a lock. That shows what was locked; only pushing it shows when."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from panelrun.errors import InputError
from panelrun.study.lock import StudyLock, decode_lock

PATIENCE_S = 20


class Commit(NamedTuple):
    id: str | None
    why_none: str | None = None


def commit_holding(lock: StudyLock, path: Path) -> Commit:
    if (git := shutil.which("git")) is None:
        return Commit(None, "git was not installed")

    def ask(*arguments: str) -> bytes | None:
        command = [git, "--literal-pathspecs", "-C", str(path.absolute().parent), *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_S, check=False)
        return None if done.returncode else done.stdout

    try:
        if ask("rev-parse", "--git-dir") is None:
            return Commit(None, "the study was not in a git repository")
        if commit := (ask("rev-list", "-1", "HEAD", "--", path.name) or b"").decode().strip():
            with suppress(InputError):  # compared as a lock, since git may have changed its line ends
                if decode_lock(ask("cat-file", "blob", f"{commit}:./{path.name}") or b"", path.name) == lock:
                    return Commit(commit)
    except (OSError, subprocess.TimeoutExpired):
        return Commit(None, "git did not answer")
    return Commit(None, "the lock had not been committed")
