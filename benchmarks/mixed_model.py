"""Mixed models beside lme4, on the same simulated rows. Our time includes Satterthwaite's tests; lme4's does not.

Neither side's time includes loading libraries or reading the file.
"""

import csv
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from panelrun.analysis.estimators.base import Columns
from panelrun.analysis.estimators.mixed.estimate import mixed_model
from panelrun.study.estimate_schema import MixedModel

# name: (rows, random terms)
CASES = {
    "crossed, 10 × 7": (1_260, "(1|a) + (1|b)"),
    "crossed, 3,000 × 1,000": (70_000, "(1|a) + (1|b)"),
    "nested, 20,000 in 5,000": (100_000, "(1|a/b)"),
    "20,000 in 5,000, × 10": (100_000, "(1|a/b) + (1|c)"),
}
TARGET_CASE, TARGET_SPEEDUP, TARGET_MEGABYTES = "crossed, 3,000 × 1,000", 2, 1_000


def simulate(case: str) -> Columns:
    rng = np.random.default_rng(1)
    rows, terms = CASES[case]
    sizes = {1_260: (10, 7), 70_000: (3_000, 1_000), 100_000: (5_000, 4)}[rows]
    a, b, c, condition = (rng.integers(count, size=rows) for count in (*sizes, 10, 9))
    y = 0.05 * condition + rng.normal(size=rows)
    for codes, sd in ((a, 0.7), (a * sizes[1] + b if "/" in terms else b, 0.4), (c, 0.3 if "|c" in terms else 0)):
        y += rng.normal(0, sd, codes.max() + 1)[codes]
    factors = {"a": a, "b": b, "c": c, "condition": condition}
    return {"y": y} | {name: np.array([f"{name}{code}" for code in codes], object) for name, codes in factors.items()}


def formula(case: str) -> str:
    return f"y ~ condition + {CASES[case][1]}"


def ours(case: str) -> tuple[float, float, float, float]:
    """Wall and CPU seconds, the REML criterion, and the whole process's peak megabytes."""
    spec, columns = MixedModel(method="mixed_model", table="t", formula=formula(case)), simulate(case)
    mixed_model(spec, {name: column[:50] for name, column in columns.items()})  # loads the libraries
    wall, cpu = time.perf_counter(), time.process_time()
    criterion = next(row.estimate for row in mixed_model(spec, columns) if row.term == "REML criterion")
    assert criterion is not None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return time.perf_counter() - wall, time.process_time() - cpu, criterion, peak


def lme4(case: str) -> list[float]:
    columns = simulate(case)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.csv"
        with data.open("w", newline="") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        command = ["Rscript", str(Path(__file__).with_suffix(".R")), str(data), formula(case)]
        return [float(figure) for figure in subprocess.check_output(command, text=True).split()]


def main() -> None:
    if not shutil.which("Rscript"):
        sys.exit("This benchmark needs R with lme4 (Debian: r-cran-lme4).")
    print("| levels | rows | panelrun s (CPU) | lme4 s (CPU) | speed-up (CPU) | peak MB | criterion − lme4's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    met = False
    for case, (rows, _) in CASES.items():
        with ProcessPoolExecutor(1) as process:  # its own process, for its own peak memory
            wall, cpu, criterion, peak = process.submit(ours, case).result()
        r_wall, r_cpu, r_criterion = lme4(case)
        print(
            f"| {case} | {rows:,} | {wall:.3f} ({cpu:.3f}) | {r_wall:.3f} ({r_cpu:.3f}) "
            f"| {r_wall / wall:.1f}× ({r_cpu / cpu:.1f}×) | {peak:.0f} | {criterion - r_criterion:+.6f} |"
        )
        if case == TARGET_CASE:
            met = r_wall / wall >= TARGET_SPEEDUP and peak < TARGET_MEGABYTES
    print(f"\nTarget ({TARGET_CASE}: {TARGET_SPEEDUP}× faster, under 1 GB): {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
