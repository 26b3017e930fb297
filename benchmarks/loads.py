"""Slow replies, tight caps and faltering providers: panelrun with default options, beside its peers at their best."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import nginx
from benchmarks.load_runs import PEERS, Load, LoadRun, Outcome
from benchmarks.load_targets import LOADS, Verdict
from benchmarks.workload import inspect_is_ready

CLIENTS = ("panelrun", *PEERS)
# Runs side by side. Most of their time is sleep, but Inspect needs a core when it sends many calls at once.
AT_ONCE = {"panelrun": 15, "script": 15, "Inspect": 3}
TIMELINE_ROWS = 80


def measure(loads: list[Load], client: str, folder: Path) -> Iterator[Outcome]:
    runs = [
        (load, LoadRun(load, client, concurrency, folder / f"{load.name}-{client}{concurrency or ''}"))
        for load in loads
        for concurrency in ((None,) if client == "panelrun" else load.peers.get(client, ()))
    ]
    with ThreadPoolExecutor(AT_ONCE[client]) as pool:
        started = []
        for run in (run for load, run in runs if not load.is_cpu_bound):
            started.append(pool.submit(run.measure))
            run.is_under_way.wait()  # starting up takes a core, so they do it in turn
        yield from (future.result() for future in started)
    yield from (run.measure() for load, run in runs if load.is_cpu_bound)


def judged(outcome: Outcome) -> Verdict:
    """The load's own verdict, and what holds for every load: the cap, and a word on any call left unanswered."""
    load, ledger = outcome.load, outcome.ledger
    if not (ledger.delivered and (outcome.requests or load.is_cpu_bound)):
        return f"no reply; exit {outcome.timings['run'].status}", False
    figure, is_met = load.judge(outcome)
    if not is_met and not outcome.is_complete:
        statuses = {name: timing.status for name, timing in outcome.timings.items()}
        ends = (f"{name} {'given up' if status < 0 else f'exit {status}'}" for name, status in statuses.items())
        figure += f"; {outcome.answered:,} ok, {outcome.failed:,} failed ({', '.join(ends)})"
    if ledger.billed > load.cap * 1e9:
        return f"{figure}; PASSED THE CAP at ${ledger.billed / 1e9:.2f}", False
    return figure + (f" ({outcome.concurrency} at once)" if outcome.concurrency else ""), is_met


def row(load: Load, outcomes: list[Outcome]) -> tuple[list[str], bool]:
    """A peer's best try is one that meets the target, or else one that finishes; then the fastest."""
    ranked = sorted(outcomes, key=lambda each: (judged(each)[1], each.is_complete, -each.seconds))
    best = {each.client: each for each in ranked}
    figures = {client: judged(outcome)[0] for client, outcome in best.items()}
    is_met, verdict = True, "not run"
    if ours := best.get("panelrun"):
        is_met, caveat = judged(ours)[1], ""
        if load.beats and (peer := best.get(load.beats[0])):
            figures["panelrun"] += f", {peer.seconds / ours.seconds:.2f} times as fast as {peer.client}"
            is_met &= peer.seconds >= load.beats[1] * ours.seconds
        elif load.beats:
            caveat = f", but not compared with {load.beats[0]}"
        verdict = f"met{caveat}" if is_met else "MISSED"
    title = load.title + (f" (at {1 / load.scale:g} times real speed)" if load.scale != 1 else "")
    return [load.name, title, load.target, *(figures.get(client, "") for client in CLIENTS), verdict], is_met


def print_timeline(outcome: Outcome) -> None:
    print(f"\n{outcome.folder.name}, in real seconds\n     s  in flight  delivered  hung up        $  new requests")
    before: dict[int, int] = {}
    for seconds, ledger in outcome.timeline[:: len(outcome.timeline) // TIMELINE_ROWS + 1]:
        new = {status: count - before.get(status, 0) for status, count in sorted(ledger.by_status.items())}
        statuses = ", ".join(f"{count} × {status}" for status, count in new.items() if count)
        counts = f"{ledger.in_flight:11}{ledger.delivered:11}{ledger.hung_up:9}"
        print(f"{seconds:6.0f}{counts}{ledger.billed / 1e9:9.2f}  {statuses}")
        before = ledger.by_status
    print(*(outcome.folder / "output.txt").read_text().splitlines()[-25:], sep="\n")


def main() -> int:
    names = [load.name for load in LOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="with timelines: %(choices)s")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=CLIENTS, help="default: all")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave studies, runs and output in this new folder")
    options = parser.parse_args()
    loads = [load for load in LOADS if not options.only or load.name in options.only]
    if not nginx.PROGRAM and any(load.nginx_timeout for load in loads):
        print("nginx: skipped, as nginx is not installed", file=sys.stderr)
        loads = [load for load in loads if not load.nginx_timeout]
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for client in (client for client in options.clients if client != "Inspect" or inspect_is_ready()):
            for outcome in measure(loads, client, options.keep.resolve() if options.keep else Path(scratch)):
                outcomes.append(outcome)
                if options.only:
                    print_timeline(outcome)
                print(f"{outcome.load.name}, {client}: {judged(outcome)[0]}", file=sys.stderr, flush=True)
    rows = [row(load, [each for each in outcomes if each.load is load]) for load in loads]
    print("\n| Name | Load | Target | panelrun | Inspect | The script | |\n|---|---|---|---|---|---|---|")
    for cells, _ in rows:
        print(f"| {' | '.join(cells)} |")
    return 0 if all(is_met for _, is_met in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
