"""A lock holds every default, so a later panelrun cannot change what it runs unnoticed."""

import json
import re

import pytest

import panelrun
from panelrun.study.defaults import ANALYSIS, OPTIONS, default_differences
from panelrun.study.schema import StudySpec
from panelrun.study.stage_schema import StageSpec
from tests.registration.bench import WHY, amend, edit


@pytest.fixture
def study(lab):
    return lab.study(
        lab.simulator(reply="counter"),
        items=6,
        stage={"samples": 2, "parse": {"number": {}}},
        estimates={"level": {"method": "mean", "table": "ask", "value": "number", "interval": "percentile"}},
        decisions={"H": [{"estimate": "level", "when": "low > 0", "verdict": "YES"}, {"verdict": "NO"}]},
    )


@pytest.fixture
def change_a_default(monkeypatch):
    """As a later release would."""

    def change():
        monkeypatch.setattr(StageSpec.model_fields["priority"], "default", 5)
        rebuild()

    def rebuild():
        for spec in (StageSpec, StudySpec):
            spec.model_rebuild(force=True)

    yield change
    monkeypatch.undo()
    rebuild()


def test_the_lock_and_its_document_hold_the_defaults(lab, study):
    panelrun.register(study)
    (entry,) = json.loads((lab.folder / "study.lock.json").read_text())["entries"]
    options, analysis = entry["defaults"][OPTIONS], entry["defaults"][ANALYSIS]
    assert entry["format"] == 2
    assert options["stages.ask.parse.number"]["type"] == "float" and "samples" not in options["stages.ask"]
    assert options["estimates.level"]["bootstrap"]["draws"] == 10_000
    assert analysis["estimates.level"]["cluster"] == ["item_id"]
    assert [part["min_ok_share"] for name, part in analysis.items() if name.startswith("gates.")] == [0.8]
    document = (lab.folder / "study.preregistration.md").read_text()
    assert 'cluster = ["item_id"]' in document and 'type = "float"' in document
    (sentence,) = (line for line in entry["summary"] if line.startswith("Estimate level"))
    assert "(item_id)" in sentence and sentence.endswith("It must pass ask_usable.")


def test_a_changed_default_is_refused_until_it_is_amended(lab, study, change_a_default):
    panelrun.register(study)
    panelrun.run(study, lab.out)
    change_a_default()
    change = "stages.ask.priority (by default): was 0, now 5"
    assert panelrun.plan(study).standing.changes == [change]
    for refused in (lambda: panelrun.run(study, lab.folder / "other"), lambda: panelrun.analyze(lab.out)):
        with pytest.raises(panelrun.InputError, match=re.escape(change)):
            refused()
    with pytest.raises(panelrun.DamagedRunError, match=re.escape(change)):
        panelrun.verify(lab.out)
    assert panelrun.amend(study, **WHY).changes == [change]
    panelrun.run(study, lab.folder / "other")
    assert panelrun.verify(lab.folder / "other").amendments == 1


def test_an_exploratory_run_does_not_go_on_under_other_defaults(lab, study, change_a_default):
    panelrun.run(study, lab.out)
    change_a_default()
    with pytest.raises(panelrun.InputError, match=r"priority \(by default\)"):
        panelrun.run(study, lab.out)


def test_a_change_in_what_the_analysis_takes_from_the_design_is_refused(lab, study, monkeypatch):
    panelrun.register(study)
    panelrun.run(study, lab.out)
    monkeypatch.setattr("panelrun.analysis.design.study_design.DEFAULT_FLOOR", 0.9)
    (change,) = panelrun.plan(study).standing.changes
    assert change.endswith("min_ok_share (by default): was 0.8, now 0.9")
    for refused in (lambda: panelrun.run(study, lab.folder / "other"), lambda: panelrun.analyze(lab.out)):
        with pytest.raises(panelrun.InputError, match=re.escape(change)):
            refused()


def test_an_amendment_lists_the_defaults_that_follow_from_it(study):
    panelrun.register(study)
    written, followed, *_ = amend(study, "gates.usable", {"stage": "ask", "min_ok_share": 0.5}).changes
    assert written.startswith("gates: was not set") and followed.startswith("estimates.level.gates (by default)")


def test_an_option_added_later_is_no_difference_but_a_new_floor_is():
    locked = {OPTIONS: {"stages.ask": {"samples": 1, "models": {"first": None}}}, ANALYSIS: {}}
    later = {OPTIONS: {"stages.ask": {"samples": 1, "models": {"first": None, "new": 1}, "new": 2}}, ANALYSIS: {}}
    assert not list(default_differences(locked, later))
    later[ANALYSIS]["gates.floor"] = {"min_ok_share": 0.8}
    assert [difference.path for difference in default_differences(locked, later)] == ["gates.floor"]


def test_a_run_in_a_newer_format_is_refused(lab, study):
    panelrun.run(study, lab.out)
    edit(lab.out / "run.json", "format", 3)
    with pytest.raises(panelrun.InputError, match=r"has format 3.*upgrade panelrun"):
        panelrun.verify(lab.out)
