import gc
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from itertools import count

import pytest

from tests.forked import ColdPopen, ForkingPopen


def pytest_configure():
    gc.set_threshold(100_000)  # imports make millions of objects and no garbage


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    positions = defaultdict(count)
    for item in items:
        if (marker := item.get_closest_marker("slow_except")) and next(positions[item.function]) not in marker.args:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def forking():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "Popen", ForkingPopen)
        yield


@pytest.fixture
def monkeypatch(monkeypatch):
    """A test's patches are for its own process, so no worker or simulator is forked once it has made one."""
    patch = monkeypatch.setattr

    def patch_and_stop_forking(*arguments, **options):
        patch(subprocess, "Popen", ColdPopen)
        patch(*arguments, **options)

    monkeypatch.setattr = patch_and_stop_forking
    return monkeypatch


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory):
    """No test reads the user's Redis address or writes to their state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
        patch.delenv("PANELRUN_REDIS", raising=False)
        yield


@pytest.fixture
def lab(tmp_path):
    from tests.lab import Lab

    with ExitStack() as stack:
        yield Lab(tmp_path, stack)
