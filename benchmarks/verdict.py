"""One judge study, to its verdict: in panelrun with a sequential design, and in Inspect with its defaults.

A simulated judge reads a rubric and an answer, and gives the score that was planted in the answer.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from scipy.stats import ttest_rel

from benchmarks.cached_studies import OUTPUT_TOKENS, PRICE, Job, rubric, write_job
from benchmarks.caching import inspect_command
from benchmarks.workload import PANELRUN, inspect_is_ready, provider, timed
from panelrun.simulator.ledger import Ledger
from panelrun.simulator.process import Simulator

QUESTIONS, SPREAD, CLEAR_EFFECT, MOST_SHARE = 400, 1.5, 1.0, 1 / 3
LATENCY_S = 1.0
PARSE = {"regex": r"(?s)Score (?P<score>\d+)\..*", "types": {"score": "int"}}
GAP = {"method": "paired_difference", "table": "ask", "value": "score", "group": "arm", "levels": ["new", "old"]}
RULES = [("low > 0", "BETTER"), ("high < 0", "WORSE")]
ANALYSIS = {
    "estimates": {"gap": GAP | {"pair": "question", "cluster": "question", "range": [1, 10]}},
    "decisions": {"H1": [*({"estimate": "gap", "when": a, "verdict": b} for a, b in RULES), {"verdict": "UNCLEAR"}]},
    "sequential": {"estimate": "gap"},
}


def judging(effect: float, questions: int = QUESTIONS) -> Job:
    """Two systems answer each question, and the new one's scores are higher by `effect`."""
    job, draw = rubric(2 * questions), random.Random(0)
    rows = []
    for at, row in enumerate(job.rows):
        score = min(max(round(draw.gauss(5 + effect * (at % 2), SPREAD)), 1), 10)
        rows.append(
            {"question": f"q{at // 2}", "arm": ("old", "new")[at % 2], "answer": f"Score {score}. {row['answer']}"}
        )
    return job._replace(rows=rows)


def judge(latency: float = LATENCY_S) -> Simulator:
    return provider(latency, price=PRICE, output_tokens=OUTPUT_TOKENS, reply="echo")


def in_panelrun(job: Job, folder: Path) -> tuple[str, Ledger]:
    with judge() as server:
        study = write_job(folder, job, {"base_url": server.base_url("anthropic")}, {"parse": PARSE}, **ANALYSIS)
        timed([*PANELRUN, "run", study, "--out", folder / "run"])
        return json.loads((folder / "run/results.json").read_text())["decisions"]["H1"]["verdict"], server.ledger()


def in_inspect(folder: Path) -> tuple[str, Ledger]:
    """A paired t-test of all its replies."""
    with judge() as server:
        timed(inspect_command(server.url, folder))
        scores = [int(reply.split()[1].rstrip(".")) for reply in json.loads((folder / "replies.json").read_text())]
        test = ttest_rel(scores[1::2], scores[::2])
        return "UNCLEAR" if test.pvalue >= 0.05 else "BETTER" if test.statistic > 0 else "WORSE", server.ledger()


def main() -> int:
    has_peer, is_met = inspect_is_ready(), True
    print("| True effect, in points | panelrun | Inspect | Our share of its bill |\n|---|---|---|--:|")
    for effect in CLEAR_EFFECT, 0.75, 0:
        with tempfile.TemporaryDirectory() as scratch:
            found = [in_panelrun(judging(effect), Path(scratch))]
            found += [in_inspect(Path(scratch))] if has_peer else []
        cells = [f"{verdict}, {each.billed_requests} calls, ${each.billed / 1e9:.2f}" for verdict, each in found]
        if has_peer:
            (verdict, ours), (their_verdict, theirs) = found
            cells.append(f"{ours.billed / theirs.billed:.0%}")
            is_met &= effect != CLEAR_EFFECT or (verdict == their_verdict and ours.billed <= MOST_SHARE * theirs.billed)
        print(f"| {effect:g} | {' | '.join(cells)} |", flush=True)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
