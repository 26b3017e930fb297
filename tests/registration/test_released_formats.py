"""Studies, locks and runs as the release a0d85c4 stored them. The fixtures are never made again."""

import json
import shutil
from pathlib import Path

import pytest

import panelrun
from tests.lab import stored_replies

FIXTURES = Path(__file__).parent / "fixtures"
FINISHED = ["format-1", "format-1-amended", "format-1-corrected"]


def copy(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_verifies_and_exports(name, tmp_path):
    run = copy(name, tmp_path) / "run"
    assert panelrun.verify(run).fingerprint == json.loads((run / "inventory.json").read_text())["fingerprint"]
    published = json.loads((run / "results.json").read_text())
    planned = (published["post_hoc"] or published)["stages"]["ask"]["planned"]
    assert panelrun.export(run, tmp_path / "rows.csv", stage="ask") == planned


def test_an_unfinished_run_resumes_and_buys_no_stored_reply_again(tmp_path):
    folder = copy("format-1-unfinished", tmp_path)
    run = folder / "run"
    assert not panelrun.verify(run).finished and len(stored_replies(run)) == 15
    results = panelrun.run(folder / "study.yaml", run, simulate=True, max_usd=1).results
    assert len(stored_replies(run)) == 24 == sum(stage.statuses["ok"] for stage in results.stages.values())
    assert panelrun.verify(run).finished
