"""The whole `panelrun run` process, report included, beside the same calls made by its peers."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.workload import INSPECT, MAX_TOKENS, PANELRUN, SCRIPT, inspect_is_ready, provider, timed, write_study

SCRIPT_CONCURRENCIES, INSPECT_CONCURRENCIES = (125, 250, 500, 1000), (25, 100, 400)
TRIAL_SHARE = 5  # a peer's best concurrency is found on this fraction of the calls


class Race:
    def __init__(self, scratch: Path, prompt_bytes: int) -> None:
        self._folder, self._prompt_bytes = scratch, prompt_bytes
        self.first_request_s: list[float] = []

    def panelrun(self, calls: int) -> float:
        return self._seconds(calls, None, 0)

    def peer(self, program: list[object], calls: int, concurrency: int) -> float:
        return self._seconds(calls, program, concurrency)

    def best_concurrency(self, program: list[object], calls: int, choices: tuple[int, ...]) -> int:
        return min(choices, key=lambda concurrency: self.peer(program, calls // TRIAL_SHARE, concurrency))

    def _seconds(self, calls: int, peer: list[object] | None, concurrency: int) -> float:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        with provider() as server:
            study = write_study(folder, server.base_url(), calls, prompt_bytes=self._prompt_bytes)
            if peer:
                files = [folder / "items.csv", folder / "out"]
                timing = timed([*peer, server.base_url(), *files, concurrency, MAX_TOKENS, 1])
            else:
                timing = timed([*PANELRUN, "run", study, "--out", folder / "out"])
            ledger = server.ledger()
        if ledger.requests != calls:
            sys.exit(f"the server saw {ledger.requests} requests, not {calls}")
        if not peer:
            self.first_request_s.append(ledger.first_request_at - timing.started_at)
        shutil.rmtree(folder)
        return timing.seconds


def rate(name: str, calls: int, seconds: list[float]) -> float:
    runs = ", ".join(f"{each:.1f}" for each in seconds)
    print(f"{name}: {calls / median(seconds):,.0f} calls/s ({calls:,} calls in {runs} s)", flush=True)
    return calls / median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000)
    parser.add_argument("--prompt-bytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inspect", action="store_true", help="race Inspect too")
    parser.add_argument("--inspect-calls", type=int, default=5000, help="it is too slow for all of them")
    options = parser.parse_args()
    calls, script = options.calls, SCRIPT
    with tempfile.TemporaryDirectory() as scratch:
        race = Race(Path(scratch), options.prompt_bytes)
        concurrency = race.best_concurrency(script, calls, SCRIPT_CONCURRENCIES)
        rounds = [(race.panelrun(calls), race.peer(script, calls, concurrency)) for _ in range(options.rounds)]
        ours = rate("panelrun", calls, [seconds for seconds, _ in rounds])
        theirs = rate(f"openai[aiohttp] script, {concurrency} at once", calls, [seconds for _, seconds in rounds])
        print(f"panelrun is {ours / theirs:.2f} times the script")
        if options.inspect and inspect_is_ready():
            task, fewer = INSPECT, options.inspect_calls
            concurrency = race.best_concurrency(task, fewer, INSPECT_CONCURRENCIES)
            inspect = rate(f"Inspect, {concurrency} at once", fewer, [race.peer(task, fewer, concurrency)])
            print(f"panelrun is {ours / inspect:.0f} times Inspect")
    help_s = median(timed([*PANELRUN, "--help"]).seconds for _ in range(9))
    print(f"--help: {help_s:.2f} s; first request after {median(race.first_request_s):.2f} s")
    return 0 if ours >= 3 * theirs else 1


if __name__ == "__main__":
    sys.exit(main())
