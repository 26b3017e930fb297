"""The job that the benchmarks share, and a stopwatch for whole processes."""

import json
import random
import string
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from panelrun.simulator.config import SimulatorConfig
from panelrun.simulator.process import Simulator

PANELRUN = (sys.executable, "-P", "-m", "panelrun")
PEERS = Path(__file__).parent / "peers"
SCRIPT = [sys.executable, PEERS / "openai_script.py"]
INSPECT = [PEERS / ".venv/bin/python", PEERS / "inspect_task.py"]
MAX_TOKENS = 32


def inspect_is_ready() -> bool:
    """Inspect has an environment of its own, so that its many dependencies cannot change ours."""
    if not (is_ready := (PEERS / ".venv/.installed").exists()):
        print("Inspect is skipped, as it is not installed; `make peers` installs it", file=sys.stderr)
    return is_ready


def provider(latency: float = 0.05, **config: Any) -> Simulator:
    return Simulator(SimulatorConfig(latency=latency, text="AGREE\n72", **config))


def statements(count: int, length: int) -> Iterator[str]:
    """Distinct texts of made-up words, since one letter repeated would flatter anything that compresses."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(5000)]
    text = " ".join(draw.choices(words, k=max(length * 4, 1000)))
    for number in range(count):
        start = draw.randrange(len(text) - length)
        yield f"Statement {number}. {text[start : start + length]}"[:length]


def write_study(
    folder: Path,
    base_url: str,
    items: int,
    *,
    samples: int = 1,
    models: int = 1,
    prompt_bytes: int = 100,
    limits: dict[str, int] | None = None,
) -> Path:
    """A study with a parser, a table, a gate, a bootstrapped estimate and a decision."""
    with (folder / "items.csv").open("w") as file:
        file.write("id,topic,text\n")
        file.writelines(f"i{n},t{n % 200},{text}\n" for n, text in enumerate(statements(items, prompt_bytes)))
    price = {"input": 1, "output": 2}
    study = {
        "format": 1,
        "name": "benchmark",
        "budget": {"max_usd": 100_000},
        "endpoints": {"lab": {"api": "openai-chat", "base_url": base_url, "limits": limits or {}}},
        "models": {f"m{n}": {"endpoint": "lab", "id": f"m{n}", "price": price} for n in range(models)},
        "settings": {"max_tokens": MAX_TOKENS},
        "stages": {
            "ask": {
                "items": "items.csv",
                "samples": samples,
                "prompt": {"user": "{{ item.text }}"},
                "parse": {"regex": r"(?P<verdict>AGREE|DISAGREE)\n(?P<confidence>\d+)\.*"},
            }
        },
        "tables": {"answers": "SELECT topic, (verdict = 'AGREE')::INT AS agree FROM ask WHERE status = 'ok'"},
        "gates": {"floor": {"stage": "ask", "min_ok_share": 0.8}},
        "estimates": {
            "share": {
                "method": "mean",
                "table": "answers",
                "value": "agree",
                "bootstrap": {"cluster": "topic", "draws": 10000, "interval": "studentised"},
                "gates": ["floor"],
            }
        },
        "decisions": {"H1": [{"estimate": "share", "when": "estimate > 0.5", "verdict": "YES"}, {"verdict": "NO"}]},
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder / "study.yaml"


@dataclass
class Timing:
    seconds: float
    started_at: float
    peak_mb: dict[str, float]  # by role: main, worker, redis
    cpu_s: dict[str, float]
    status: int = 0


def timed(
    command: Sequence[object],
    *,
    expect: int | None = 0,
    watch: bool = False,
    output: IO[bytes] | None = None,
    goes_on: Callable[[], bool] | None = None,
) -> Timing:
    """With `watch`, the process and its children are sampled for memory and CPU, which costs a little time.

    `goes_on` is asked every second, and the process is killed once it says no.
    """
    timing, started = Timing(0, time.time(), {}, {}), time.perf_counter()
    streams = {"stdin": subprocess.DEVNULL, "stdout": output or subprocess.DEVNULL, "stderr": output}
    process = subprocess.Popen([str(part) for part in command], **streams)
    if watch:
        threading.Thread(target=_sample, args=(psutil.Process(process.pid), timing), daemon=True).start()
    while goes_on and process.poll() is None:
        if not goes_on():
            process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
    timing.status, timing.seconds = process.wait(), time.perf_counter() - started
    if expect is not None and timing.status != expect:
        sys.exit(f"{' '.join(map(str, command))} ended with status {timing.status}")
    return timing


def _sample(process: psutil.Process, timing: Timing) -> None:
    while not timing.seconds:
        time.sleep(0.05)  # first, since until it has started it is a copy of this process
        with suppress(psutil.Error):
            for each in (process, *process.children()):
                role = "main" if each is process else "worker" if "python" in each.name() else "redis"
                timing.peak_mb[role] = max(timing.peak_mb.get(role, 0), each.memory_info().rss / 1e6)
                timing.cpu_s[role] = sum(each.cpu_times()[:2])
