import json
import signal
from collections import Counter

import pytest

import panelrun
from panelrun.errors import InputError
from panelrun.money import to_nano
from tests.lab import PRICE, wait_for
from tests.smoke.test_probe import failing, stored_bytes

STEP = "def step(dialogue):\n    return 'Go on.' if len(dialogue.replies) < 3 else None\n"


def models(*names, **shared):
    return {name: {"endpoint": "lab", "id": name, "price": PRICE, **shared} for name in names}


def prompts(simulator, model):
    return [json.loads(each.body)["messages"][-1]["content"] for each in simulator.requests() if each.model == model]


def test_each_model_is_tried_under_each_of_its_settings_live_and_apart_from_the_run(lab):
    simulator = lab.simulator(text="YES", log="bodies")
    stage = {
        "factors": {"tone": ["plain", "warm", "hot"]},
        "prompt": {"user": "{{ tone }}: {{ item.text }}"},
        "overrides": [{"when": {"tone": "hot", "model": "a"}, "settings": {"temperature": 1.5}}],
        "parse": {"choice": ["YES", "NO"]},
    }
    study = lab.study(simulator, 5, models=models("a") | models("b", batch=True), stage=stage)
    report = panelrun.smoke(study)
    tried = sorted((trial.model, trial.settings.temperature or 0) for trial in report.trials)
    assert tried == [("a", 0), ("a", 0), ("a", 1.5), ("a", 1.5), ("b", 0), ("b", 0)]
    assert all(trial.reading.fields == {"choice": "YES"} and not trial.traps for trial in report.trials)
    assert sorted(prompts(simulator, "a")) == sorted(t.prompt[0].content for t in report.trials if t.model == "a")
    ledger = simulator.ledger()
    assert (ledger.requests, ledger.batches, ledger.billed) == (6, 0, to_nano(report.spend.billed_usd))

    kept = stored_bytes(lab.folder / "smoke")
    assert panelrun.smoke(study, calls=1).location != report.location
    assert kept.items() < stored_bytes(lab.folder / "smoke").items()
    assert panelrun.run(study, lab.out).finished
    assert simulator.ledger().requests == 6 + 3 + 30
    with pytest.raises(InputError, match="is not a run"):
        panelrun.run(study, report.location)


@pytest.mark.slow
def test_a_reply_that_fills_its_limit_is_no_trap_where_cut_replies_are_parsed(lab):
    stage = {"settings": {"max_tokens": 1}, "truncated": "parse", "parse": {"choice": ["YES", "NO"]}}
    (trial,) = panelrun.smoke(lab.study(lab.simulator(text="YES"), 1, stage=stage), calls=1).trials
    assert trial.reading.output_tokens == 1 and not trial.traps


def test_a_judge_is_shown_a_real_reply_and_a_dialogue_is_played_to_its_end(lab):
    simulator = lab.simulator(log="bodies", models={"writer": {"reply": "counter"}, "mute": failing("empty")})
    (lab.folder / "hooks.py").write_text(STEP)
    asking = {"items": "items.csv", "prompt": {"user": "{{ item.text }}"}}
    judging = {"prompt": {"user": "Rate {{ parent.text }}"}, "models": ["judge"]}
    stages = {
        "write": asking | {"models": ["writer"], "protocol": "hooks.py:step"},
        "rate": judging | {"from": "write"},
        "hush": asking | {"models": ["mute"]},
        "orphan": judging | {"from": "hush"},
    }
    study = lab.study(simulator, models=models("writer", "judge", "mute"), stages=stages)
    report = panelrun.smoke(study)
    dialogues = [trial for trial in report.trials if trial.stage == "write"]
    assert [len(trial.replies) for trial in dialogues] == [3, 3]
    assert sorted(prompts(simulator, "judge")) == sorted(f"Rate {trial.replies[-1].text}" for trial in dialogues)
    assert [(gap.stage, gap.model) for gap in report.gaps] == [("orphan", "judge")]
    assert next(each.requests for each in report.plan.forecasts if each.stage == "write") == 30
    statuses = sorted((reading.stage, reading.status) for reading in panelrun.smoke_readings(study))
    assert statuses == sorted([("write", "ok"), ("rate", "ok"), ("hush", "empty")] * 2)


def test_the_command_explains_the_known_traps(lab):
    behaviours = {
        "thinker": {"reasoning_tokens": 500},
        "wordy": {"output_tokens": 30},
        "chatty": {"text": "Well, \x1b[2Jperhaps."},
        "fussy": failing("rejected_setting"),
        "vague": failing("missing_usage"),
        "moved": {"served_model": "other-model"},
        "flaky": failing("overloaded", first=1),
    }
    simulator = lab.simulator(text="YES", models=behaviours)
    study = lab.study(simulator, models=models(*behaviours), stage={"parse": {"choice": ["YES", "NO"]}})
    output = lab.panelrun("smoke", study, "--calls", 1)
    shown = {part.partition(",")[0]: part for part in output.split("Stage ask, model ")[1:]}
    for model, words in {
        "thinker": "Reasoning used up the token limit",
        "wordy": "used 30 of 32 tokens",
        "chatty": "status: unparseable",
        "fussy": "does not accept one of the settings",
        "vague": "no token counts",
        "moved": "came from other-model",
        "flaky": "status: ok",
    }.items():
        assert words in shown[model]
        assert "Question" in shown[model]
    assert f"No key goes to {simulator.url}" in output
    assert "unconfirmed" in output
    assert "\x1b" not in output


def test_a_smoke_keeps_the_cap_and_stops_when_a_provider_bills_past_the_bound(lab):
    simulator = lab.simulator(output_tokens=1000)
    study = lab.study(simulator, cap=0.005, models=models(*"abcd"), settings={"max_tokens": 1000})
    with pytest.raises(InputError, match="has no room"):
        panelrun.smoke(study, max_usd=0.001)
    assert not (lab.folder / "smoke").exists()
    assert "has no room" in panelrun.smoke(study).stopped
    assert simulator.ledger().requests == 2
    assert simulator.ledger().billed <= to_nano(0.005)

    simulator.configure(overbilled_tokens=500)
    assert "cannot be kept" in panelrun.smoke(study, max_usd=0.02).stopped
    assert simulator.ledger().requests == 2 + 4  # one for each model


def test_a_rejected_key_is_exit_3_and_appears_nowhere(lab):
    simulator = lab.simulator(key="the-right-key")
    study = lab.study(simulator, endpoint={"key_env": "LAB_KEY"})
    output = lab.panelrun("smoke", study, "--json", env={"LAB_KEY": "made-up-key-51f0c2"}, expect=3)
    assert "the key was rejected" in output
    assert b"made-up-key" not in b"".join(stored_bytes(lab.folder).values())
    assert simulator.ledger().requests == 2
    assert panelrun.smoke_readings(study) == []


def test_ctrl_c_lets_the_call_in_flight_land(lab):
    simulator = lab.simulator(latency=1)
    study = lab.study(simulator, endpoint={"limits": {"concurrency": 1}})
    process = lab.start("smoke", study, "--calls", 10)
    wait_for(lambda: simulator.ledger().requests)
    process.signal(signal.SIGINT)
    assert process.wait() == 3, process.output
    assert len(panelrun.smoke_readings(study)) == simulator.ledger().requests < 10


def test_a_simulated_smoke_is_marked_and_never_forecasts(lab):
    simulator = lab.simulator()
    study = lab.study(simulator, endpoint={"key_env": "UNSET_LAB_KEY"})
    before = panelrun.plan(study)
    report = panelrun.smoke(study, simulate=True)
    assert report.simulated
    assert [trial.reading.status for trial in report.trials] == ["ok", "ok"]
    assert (panelrun.plan(study), panelrun.smoke_readings(study), simulator.ledger().requests) == (before, [], 0)


@pytest.mark.parametrize("simulate", [True, False])
def test_a_judge_whose_parent_lacks_a_field_has_no_prompt_as_in_a_run(lab, simulate):
    simulator = lab.simulator()
    (lab.folder / "hooks.py").write_text("def parse(text):\n    return {'answer': text}\n")
    stages = {
        "ask": {"items": "items.csv", "prompt": {"user": "{{ item.text }}"}, "parse": {"python": "hooks.py:parse"}},
        "judge": {"from": "ask", "prompt": {"user": "Is {{ parent.why }} right?"}},
        "appeal": {"from": "judge", "prompt": {"user": "Check {{ parent.text }}"}},
    }
    report = panelrun.smoke(study := lab.study(simulator, stages=stages), simulate=simulate)
    found = [(trial.stage, trial.reading.status, trial.reading.reason) for trial in report.trials]
    assert found == [("ask", "ok", None)] * 2 + [("judge", "failed", "no_prompt")] * 2
    assert "Nothing was sent" in report.trials[-1].traps[0]
    assert ([gap.stage for gap in report.gaps], report.stopped) == (["appeal"], None)
    assert panelrun.plan(study).outdated_smoke_calls == 0
    assert simulator.ledger().requests == (0 if simulate else 2)


def test_a_trial_with_no_prompt_is_shown_beside_those_that_have_one(lab):
    simulator = lab.simulator(models={"terse": {"text": "YES"}, "wordy": {"text": "YES, since"}, "judge": {}})
    (lab.folder / "hooks.py").write_text("def parse(text):\n    return {'why': text} if ',' in text else {'bare': 1}\n")
    asking = {"items": "items.csv", "prompt": {"user": "{{ item.text }}"}, "parse": {"python": "hooks.py:parse"}}
    stages = {
        "ask": asking | {"models": ["terse", "wordy"]},
        "judge": {"from": "ask", "models": ["judge"], "prompt": {"user": "Is {{ parent.why }} right?"}},
    }
    report = panelrun.smoke(lab.study(simulator, models=models("terse", "wordy", "judge"), stages=stages))
    assert [trial.reading.reason for trial in report.trials if trial.stage == "judge"] == [None, None, "no_prompt"]


def test_a_smoke_retries_as_a_run_does_but_waits_for_no_long_throttle(lab):
    behaviours = {"down": failing("server_error"), "busy": failing("rate_limited", retry_after=3000), "well": {}}
    simulator = lab.simulator(models=behaviours, log="digests")
    study = lab.study(simulator, models=models(*behaviours), endpoint={"attempts": 2, "limits": {"concurrency": 1}})
    report = panelrun.smoke(study)
    found = {(trial.model, trial.reading and trial.reading.status) for trial in report.trials}
    assert found == {("down", "failed"), ("busy", None), ("well", "ok")}
    assert "throttles" in report.stopped
    assert Counter(request.model for request in simulator.requests()) == {"down": 4, "busy": 2, "well": 2}
