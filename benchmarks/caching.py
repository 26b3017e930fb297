"""What three studies cost under Anthropic's rules for its prompt cache: with the plan, without it, and in Inspect."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.cached_studies import AT_ONCE, JOBS, MODEL, OUTPUT_TOKENS, PRICE, Job, write_job
from benchmarks.workload import PANELRUN, PEERS, inspect_is_ready, provider, timed
from panelrun.simulator.config import Cache
from panelrun.simulator.ledger import Ledger

MOST_ABOVE_LEAST, MOST_SLOWER, LIVES = 0.1, 0.1, 10


def bill(job: Job, folder: Path, latency: float, life: float | None = None, **endpoint: Any) -> Ledger:
    with provider(latency, price=PRICE, output_tokens=OUTPUT_TOKENS, cache=Cache(life=life)) as server:
        study = write_job(folder, job, {"base_url": server.base_url("anthropic"), **endpoint})
        timed([*PANELRUN, "run", study, "--out", folder / "run"])
        return server.ledger()


def inspect_command(url: str, folder: Path) -> list[object]:
    return [PEERS / ".venv/bin/python", PEERS / "inspect_claude.py", url, MODEL, folder / "job.json", folder, AT_ONCE]


def bill_in_inspect(job: Job, folder: Path, latency: float) -> Ledger:
    with provider(latency, price=PRICE, output_tokens=OUTPUT_TOKENS) as server:
        write_job(folder, job, {})
        timed(inspect_command(server.url, folder))
        return server.ledger()


def seconds(ledger: Ledger) -> float:
    return (ledger.last_reply_at or 0) - (ledger.first_request_at or 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--latency", type=float, default=4, help="seconds; default: %(default)s")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    has_peer, all_met = not options.no_peer and inspect_is_ready(), True
    print("| Study | The least possible | panelrun | Over ten lives | `cache: false` | Inspect | |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name in options.only:
        job = JOBS[name]()
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            off = bill(job, folder / "off", options.latency, cache=False)
            ours = [bill(job, folder / str(life), options.latency, life) for life in (None, seconds(off) / LIVES)]
            peer = bill_in_inspect(job, folder / "peer", options.latency) if has_peer else None
        least = job.least_usd(off.input_tokens, off.output_tokens)
        is_met = all(
            each.billed <= (1 + MOST_ABOVE_LEAST) * least * 1e9 and seconds(each) <= (1 + MOST_SLOWER) * seconds(off)
            for each in ours
        )
        cells = [f"${each.billed / 1e9:.2f} in {seconds(each):.1f} s" if each else "" for each in (*ours, off, peer)]
        print(f"| {job.title} | ${least:.2f} | {' | '.join(cells)} | {'met' if is_met else 'MISSED'} |", flush=True)
        all_met &= is_met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
