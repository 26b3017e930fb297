"""Sequential designs through real runs and rehearsals."""

import json
import shutil
import signal
from itertools import combinations

import pytest

import panelrun
from tests.lab import REPO, stored_replies, wait_for
from tests.rehearsal.studies import MODEL
from tests.sequential.studies import ARMS, DIFFERS, GAP, JUDGE, Bench, scores, write

GSM8K = REPO.parent / "shared" / "reference" / "gsm8k_solutions.jsonl"
SYSTEMS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
JUDGED = {
    "stages": {"ask": ARMS, "judge": JUDGE},
    "estimates": {"gap": GAP | {"table": "judge"}},
    "decisions": {"H": DIFFERS},
    "simulate": scores(({"arm": "new"}, 0.8), stage="judge"),
}


def figures(results):
    return results["estimates"], results["sequential"], results["gates"]


def test_a_run_stops_unseen_says_what_it_saved_and_stays_finished(lab):
    path = write(lab.folder, **JUDGED)
    printed = " ".join(lab.panelrun("run", path, "--out", lab.out, "--simulate").split())
    results = lab.results()
    (row,) = results["estimates"]["gap"]["rows"]
    assert (results["decisions"]["H"]["verdict"], row["stopped_for"], results["events"]) == ("DIFFERS", "effect", [])
    assert row["n"] == 20 * row["look"] == len(lab.rows("judge")) / 2 < 200
    savings, bought = results["savings"], len(stored_replies(lab.out))
    assert (savings["planned_calls"], savings["used_calls"]) == (800, 4 * row["n"])
    assert savings["used_calls"] + savings["extra_calls"] == bought <= 4 * (row["n"] + 4)
    assert savings["saved_usd"] == pytest.approx(results["spend"]["billed_usd"] * (800 - bought) / bought, rel=1e-3)
    said = f"gap stopped on crossing its boundary at look {row['look']} of 10 ({row['n']} of 200 clusters)."
    assert said in printed
    report = (lab.out / "report.md").read_text()
    assert report.replace("\\", "").count(said) == 2
    assert "Discrete sequential boundaries" in report
    assert panelrun.verify(lab.out).looks == row["look"]
    lab.panelrun("run", path, "--out", lab.out, "--simulate", "--keep-going")
    assert (len(stored_replies(lab.out)), figures(lab.results())) == (bought, figures(results))


@pytest.mark.slow
def test_a_crash_more_workers_and_batches_change_no_look(lab):
    path = write(lab.folder, **JUDGED | {"simulate": JUDGED["simulate"] | {"latency": 0.2}})
    expected = Bench(path).with_every_reply().sequential.rows[0]
    process = lab.start("run", path, "--out", lab.out, "--simulate")
    wait_for(lambda: len(stored_replies(lab.out)) > 100)
    process.signal(signal.SIGKILL)
    process.wait()
    lab.panelrun("run", path, "--out", lab.out, "--simulate", "--workers", 2)
    study = json.loads(path.read_text()) | {"models": {"a": MODEL | {"batch": True}}}
    path.write_text(json.dumps(study))
    lab.panelrun("run", path, "--out", lab.folder / "batched", "--simulate")
    for run in (lab.out, lab.folder / "batched"):
        assert lab.results(run)["sequential"]["rows"][0]["z"] == expected.z
        assert panelrun.verify(run).looks == expected.look


@pytest.mark.slow
def test_an_unsent_call_that_has_no_prompt_still_verifies(lab):
    replies = [
        {"item_id": n, "model": "x", "text": json.dumps({"claim": "Yes." if n % 20 else None})} for n in range(200)
    ]
    (lab.folder / "replies.jsonl").write_text("\n".join(map(json.dumps, replies)))
    (lab.folder / "hooks.py").write_text("import json\ndef parse(text, item):\n    return json.loads(text)\n")
    stages = {
        "ask": {"import": "replies.jsonl", "parse": {"python": "hooks.py:parse"}},
        "judge": JUDGE | {"prompt": {"user": "{{ parent.claim }}"}},
    }
    estimates = {"gap": {"method": "mean", "table": "judge", "value": "score", "against": 30}}
    path = write(lab.folder, stages=stages, estimates=estimates, simulate=scores(stage="judge"))
    lab.panelrun("run", path, "--out", lab.out, "--simulate")
    assert panelrun.verify(lab.out).looks < 5
    savings = lab.results()["savings"]
    unusable = sum(row["reason"] == "no_prompt" for row in lab.rows("judge"))
    assert unusable
    assert savings["used_calls"] + savings["extra_calls"] == len(stored_replies(lab.out)) + unusable


DIALOGUE = """
def step(dialogue):
    return "Are you sure?" if len(dialogue.messages) < 3 else {"score": float(dialogue.messages[-1].content)}

def answer(call):
    return str(call.random.gauss(call.factors["arm"] == "new", 1))
"""


@pytest.mark.slow
def test_dialogues_stop_and_an_amendment_after_the_stop_is_post_hoc(lab):
    (lab.folder / "hooks.py").write_text(DIALOGUE)
    stage = {key: ARMS[key] for key in ("items", "prompt", "factors")} | {"protocol": "hooks.py:step", "max_turns": 2}
    simulate = {"stages": {"ask": {"python": "hooks.py:answer", "mishaps": {"failed": 0.02}}}}
    path = write(lab.folder, stages={"ask": stage}, simulate=simulate, decisions={"H": DIFFERS})
    run = ("run", path, "--out", lab.out, "--simulate")
    lab.panelrun("register", path)
    lab.panelrun(*run)
    stopped = lab.results()
    assert stopped["sequential"]["rows"][0]["stopped_for"] == "effect"
    lab.panelrun(*run, "--retry-failed")
    assert figures(lab.results()) == figures(stopped)
    assert panelrun.verify(lab.out).finished
    path.write_text(
        json.dumps({key: part for key, part in json.loads(path.read_text()).items() if key != "sequential"})
    )
    lab.panelrun("amend", path, *(f"--{key}=All items." for key in ("trigger", "change", "rationale", "verification")))
    lab.panelrun(*run)
    assert figures(lab.results()) == figures(stopped)
    assert lab.results()["post_hoc"]["estimates"]["gap"]["rows"][0]["n"] > 170
    assert panelrun.verify(lab.out).finished


@pytest.mark.slow
def test_a_rehearsal_gives_the_power_and_the_cost_of_stopping(tmp_path):
    simulate = scores(({"arm": "new"}, 0.8)) | {"expect": {"H": "DIFFERS"}}
    (design,) = panelrun.rehearse(write(tmp_path, simulate=simulate, decisions={"H": DIFFERS}), runs=20).designs
    assert design.decisions["H"].power.share == 1
    assert 0.2 * 400 < design.calls.mean < 0.45 * 400


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K's model solutions, in ../shared")
def test_gsm8k_reaches_the_verdicts_of_all_the_data_with_a_third_of_the_calls(lab):
    """Each pair is a run of its own, in which a simulated model replies with its system's published solution."""
    shutil.copy(GSM8K, lab.folder)
    (lab.folder / "hooks.py").write_text("def replay(call):\n    return call.item['by_' + call.model]\n")
    parse = {"after": "A:", "last": True, "number": {}, "thousands": ","}
    extract = {f"by_{each}": f"{each}.solution" for each in SYSTEMS} | {
        "gold": {"from": "ground_truth", "parse": parse}
    }
    stage = {
        "items": {"file": GSM8K.name, "extract": extract},
        "prompt": {"user": "{{ item.question }}"},
        "parse": parse,
        "scores": {"correct": {"sql": "number = gold", "unusable": False}},
    }
    rules = [{"estimate": "gap", "when": when, "verdict": when} for when in ("low > 0", "high < 0")]
    shares = []
    for pair in combinations(SYSTEMS, 2):
        study = {
            "models": pair,
            "settings": {"max_tokens": 1000},
            "budget": {"max_usd": 10},
            "stages": {"ask": stage},
            "estimates": {"gap": GAP | {"value": "correct", "group": "model", "levels": pair}},
            "decisions": {"H": [*rules, {"verdict": "NULL"}]},
            "simulate": {"stages": {"ask": {"python": "hooks.py:replay"}}},
        }
        full = Bench(write(lab.folder, **study, sequential=None)).with_every_reply().decisions["H"].verdict
        lab.panelrun("run", write(lab.folder, **study), "--out", out := lab.folder / "-".join(pair), "--simulate")
        shares.append(len(stored_replies(out)) / (2 * 1319))
        print(f"\n{pair}: {full}, look {lab.results(out)['sequential']['rows'][0]['look']}, {shares[-1]:.1%}")
        assert lab.results(out)["decisions"]["H"]["verdict"] == full
    assert sum(shares) / len(shares) <= 1 / 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_over_2000_rehearsals_of_40_clusters_the_level_and_the_coverage_hold(tmp_path):
    outcome = {"rate": 0.3, "effects": [{"by": "item_id", "sd": 0.15}]}
    simulate = {"stages": {"ask": {"outcomes": {"score": outcome}}}, "truth": {"gap": 0}, "expect": {"H": "NULL"}}
    path = write(tmp_path, 40, simulate=simulate, decisions={"H": DIFFERS})
    (design,) = panelrun.rehearse(path, runs=2000).designs
    print(f"\n{design.decisions['H'].false_positive}, {design.rows[0].coverage}")
    assert design.decisions["H"].false_positive.share <= 0.055
    assert design.rows[0].coverage.share >= 0.94
