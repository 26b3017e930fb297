import random
import shutil
import subprocess
import sys

import pytest

from tests.chaos.storm import FAULTS, Storm
from tests.lab import REPO


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture
def small_disk(tmp_path):
    """A folder on a disk small enough to fill, or None where we may not mount one."""
    disk = tmp_path / "disk"
    disk.mkdir()
    is_mounted = succeeds("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk)
    yield disk if is_mounted else None
    if is_mounted:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 1)) for seed in range(100)])
def test_every_call_is_counted_once_and_the_cap_holds(small_disk, lab, seed):
    faults = [*FAULTS, *["fill_disk"] * bool(small_disk)]
    if small_disk:
        lab.out = small_disk / "run"
    random.Random(seed // 2).shuffle(faults)
    Storm(lab, seed).weather(faults[seed % 2 :: 2])  # each pair of seeds meets every fault


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_worker_that_is_cut_off_for_a_while(tmp_path, seed):
    if not (shutil.which("ip") and succeeds("unshare", "--net", "true")):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    command = ["unshare", "--net", sys.executable, "-m", "tests.chaos.partition", tmp_path, str(seed)]
    finished = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
