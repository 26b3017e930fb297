"""`browse`: a run's replies, in a browser on this machine."""

import secrets
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from panelrun.api.analysing import table_file
from panelrun.api.options import LOOPBACK
from panelrun.errors import InputError
from panelrun.listening import listening
from panelrun.runs.stored import stored_study
from panelrun.storage.run import StoredRun
from panelrun.viewer.handler import Handler
from panelrun.viewer.site import Site


class Viewer:
    """Serves in the background until it is closed, or its `with` block or the program ends."""

    def __init__(self, url: str, stack: ExitStack) -> None:
        self.url = url  # holds a secret: whoever has it on this machine can read the run
        self._stack = stack

    def __repr__(self) -> str:
        return f"Viewer({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()


def browse(run: str | Path, *, port: int = 0, trust: bool = False) -> Viewer:
    """With port 0 the system chooses one. A look at an unfinished run is logged in it, as an export is."""
    stored = StoredRun.open(run)
    study = stored_study(stored)
    if not study.stages:
        raise InputError(f"{run}: this study only analyses files, so it has no replies to browse")
    with ExitStack() as stack:
        site = stack.enter_context(Site(stored, study, lambda stage: table_file(run, stage, trust=trust)))
        token = secrets.token_urlsafe(18)
        port = stack.enter_context(listening(LOOPBACK, port, partial(Handler, site, token), "--port"))
        site.prepare()
        return Viewer(f"http://{LOOPBACK}:{port}/{token}/", stack.pop_all())
