"""The examples from the shell: `plan`, a simulated `run`, and 1,000 rehearsals."""

import tempfile
from pathlib import Path

from benchmarks.workload import PANELRUN, timed


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("first", "benchmark", "arena", "framing", "preambles", "agreement", "rerun"):
            folder = Path(scratch) / name
            timed([*PANELRUN, "init", folder, "--example", name])
            plan = timed([*PANELRUN, "plan", folder / "study.yaml"])
            run = timed([*PANELRUN, "run", folder / "study.yaml", "--out", folder / "run", "--simulate"])
            print(f"{name}: plan {plan.seconds:.2f} s, simulated run {run.seconds:.1f} s", flush=True)
        framing = Path(scratch) / "framing/study.yaml"
        rehearsal = timed([*PANELRUN, "rehearse", framing, "--scenario", "at_mde", "--runs", 1000])
        print(f"1,000 rehearsals of framing: {rehearsal.seconds:.0f} s")


if __name__ == "__main__":
    main()
