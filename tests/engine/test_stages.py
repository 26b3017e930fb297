"""Stages that feed stages, admission and imports, end to end on small studies."""

import json
from collections import Counter
from itertools import permutations

import panelrun
from panelrun.simulator.config import FaultRule
from panelrun.study.load import load_study
from panelrun.trials.calls import CallMaker
from panelrun.trials.collection import Collection
from panelrun.trials.trials import number_trials
from tests.lab import PRICE, raw_records, wait_for

ASK = {"items": "items.csv", "prompt": {"user": "{{ item.text }}"}}
FAMILIES = {"a1": "a", "a2": "a", "b1": "b"}


def models(names):
    tags = names if isinstance(names, dict) else dict.fromkeys(names, "x")
    return {name: {"endpoint": "lab", "id": name, "price": PRICE, "tags": {"family": tags[name]}} for name in names}


def follow(parent, user="{{ parent.text }}", **stage):
    return {"from": parent, "prompt": {"user": user}, **stage}


def imported(lab, replies):
    (lab.folder / "replies.jsonl").write_text("".join(json.dumps(reply) + "\n" for reply in replies))
    return {"import": "replies.jsonl"}


def run(lab, study, **options):
    outcome = panelrun.run(study, lab.out, **options)
    assert outcome.finished, outcome.progress.reasons
    return outcome.results


def prompts(provider):
    return [json.loads(request.body)["messages"] for request in provider.requests()]


def test_where_skips_judges_of_the_authors_family_and_judges_see_only_their_template(lab):
    provider = lab.simulator(log="bodies", models={name: {"text": f"By {name}: <{name[1]}>"} for name in FAMILIES})
    stages = {
        "ask": {**ASK, "parse": {"regex": r"By \w+: (?P<work>.*)"}},
        "judge": follow("ask", "Rate {{ parent.work }}", where="family <> parent_family"),
    }
    study = lab.study(provider, 2, models=models(FAMILIES), stages=stages)
    results = run(lab, study)

    pairs = Counter((row["parent_model"], row["model"]) for row in lab.rows("judge"))
    assert pairs == {("a1", "b1"): 2, ("a2", "b1"): 2, ("b1", "a1"): 2, ("b1", "a2"): 2}
    assert results.never_arose == {"judge": 0}
    sent = Counter(message["content"] for messages in prompts(provider) for message in messages)
    assert sent == {"Question 0.": 3, "Question 1.": 3, "Rate <1>": 6, "Rate <2>": 2}


def test_a_chain_files_each_reply_under_its_own_ancestors_and_follows_no_unusable_one(lab):
    rejects_one = {"faults": [FaultRule("bad_request", contains="Question 3. warm", first=2)]}
    provider = lab.simulator(reply="echo", jitter=0.05, log="digests", models={"b": rejects_one})
    stages = {
        "ask": {**ASK, "factors": {"tone": ["plain", "warm"]}, "prompt": {"user": "{{ item.text }} {{ tone }}"}},
        "critique": follow("ask", "[{{ parent.text | upper }}]", samples=2),
        "revise": follow("critique", "{{ parent.text }} {{ item.id }} {{ tone }} {{ size }}", models=["a"])
        | {"factors": {"size": ["short", "long"]}},
    }
    results = run(lab, lab.study(provider, 10, models=models("ab"), stages=stages))

    asked = {row["trial"]: row for row in lab.rows("ask")}
    lost = [(row["item_id"], row["tone"], row["model"]) for row in asked.values() if row["status"] != "ok"]
    assert lost == [("i3", "warm", "b")]
    critiques = {row["trial"]: row for row in lab.rows("critique")}
    for row in critiques.values():
        parent = asked[row["parent_trial"]]
        assert (row["text"], row["parent_model"]) == (f"[{parent['text'].upper()}]", parent["model"])
    revisions = lab.rows("revise")
    for row in revisions:
        parent = critiques[row["parent_trial"]]
        assert row["text"] == f"[QUESTION {row['item_id'][1:]}. {row['tone'].upper()}] " + " ".join(
            [parent["item_id"], parent["tone"], row["size"]]
        )
        assert (row["parent_model"], row["parent_sample"]) == (parent["model"], parent["sample"])

    assert (len(critiques), len(revisions), len(provider.requests())) == (156, 312, 40 + 156 + 312)
    assert results.never_arose == {"critique": 4, "revise": 8}
    assert results.stages["critique"].planned == 156
    assert "A further 8 calls never arose" in (lab.out / "report.html").read_text()


def test_a_reply_that_leaves_a_later_prompt_without_a_value_fails_that_call_and_stops_nothing(lab):
    provider = lab.simulator(reply="echo", log="digests")
    notes = ["fine", "", None]
    replies = [{"item_id": f"i{n}", "model": "m", "text": json.dumps({"note": note})} for n, note in enumerate(notes)]
    stages = {
        "old": imported(lab, replies) | {"parse": {"json": {"note": {"na": True}}}},
        "plain": follow("old", "{{ parent.note }}"),
        "jinja": follow("old", "{% if true %}Note: {{ parent.note }}{% endif %}"),
        "after": follow("plain"),
    }
    study = lab.study(provider, stages=stages)
    results = run(lab, study)

    assert [(row["text"], row["reason"]) for row in lab.rows("plain")] == [("fine", None), *[(None, "no_prompt")] * 2]
    assert [row["text"] for row in lab.rows("jinja")] == ["Note: fine", "Note: ", None]
    assert "parent.note" in lab.rows("plain")[2]["detail"]
    assert results.never_arose["after"] == 2
    assert run(lab, study).stages == results.stages
    assert len(provider.requests()) == 4
    lab.panelrun("verify", lab.out)


def test_judges_follow_the_usable_replies_of_an_import(lab):
    provider = lab.simulator(reply="echo", log="digests")
    replies = [
        {"item_id": "q1", "model": "a1", "text": "Same.", "finish_reason": "stop", "topic": "tides"},
        {"item_id": "q1", "model": "a1", "text": "Same.", "finish_reason": "stop", "topic": "tides"},
        {"item_id": "q1", "model": "stranger", "text": "Other.", "finish_reason": "stop", "topic": "tides"},
        {"item_id": "q2", "model": "b1", "text": "Cut o", "finish_reason": "length", "topic": "moons"},
    ]
    where = "family IS DISTINCT FROM parent_family"
    stages = {"old": imported(lab, replies), "judge": follow("old", "{{ item.topic }}: {{ parent.text }}", where=where)}
    results = run(lab, lab.study(provider, models=models(FAMILIES), stages=stages))

    judged = [(row["parent_model"], row["parent_sample"], row["model"], row["text"]) for row in lab.rows("judge")]
    assert judged == [
        ("a1", 1, "b1", "tides: Same."),
        ("a1", 2, "b1", "tides: Same."),
        *(("stranger", 1, judge, "tides: Other.") for judge in FAMILIES),
    ]
    assert (len(provider.requests()), results.never_arose) == (5, {"judge": 2})
    assert [row["imported"] for row in lab.rows("old")] == [True] * 4
    assert not any(row["imported"] for row in lab.rows("judge"))


def test_adding_replies_to_an_import_keeps_the_ids_of_calls_that_follow_the_others(lab):
    provider = lab.simulator()
    replies = [{"item_id": f"q{number}", "model": "m", "text": "Text."} for number in range(3)]

    def call_ids(some):
        study = load_study(lab.study(provider, stages={"old": imported(lab, some), "judge": follow("old")}))
        collection = Collection(study, number_trials(study), CallMaker("run", {"small": study.route("small")}))
        assert len(list(collection.read_imports())) == len(some)
        return {call.id for call in iter(lambda: collection.take("small"), None)}

    assert call_ids(replies[1:]) < call_ids(replies)


def admitting_study(lab, provider, items=3, **admission):
    stages = {
        "warmup": {**ASK, "parse": {"choice": ["YES"]}},
        "main": {**ASK, "samples": 4, "models": {"names": list("dcba"), "admitted_by": "parses", **admission}},
    }
    gates = {"parses": {"stage": "warmup", "min_ok_share": 1, "by": "model", "else": "exclude"}}
    return lab.study(provider, items, models=models("abcd"), stages=stages, gates=gates)


def test_the_first_models_to_pass_are_admitted_and_the_report_says_why_the_rest_were_not(lab):
    provider = lab.simulator(text="YES", log="digests", models={"c": {"text": "Perhaps."}})
    roster = run(lab, admitting_study(lab, provider, first=2)).rosters["main"]

    assert roster.models == ("d", "b")
    assert "0 of 3 usable" in roster.left_out["c"]
    assert "not needed" in roster.left_out["a"]
    assert Counter(request.model for request in provider.requests()) == {"a": 3, "b": 15, "c": 3, "d": 15}
    assert {row["model"] for row in lab.rows("main")} == {"b", "d"}
    assert all(why in (lab.out / "report.md").read_text() for why in ("0 of 3 usable", "not needed"))


def test_a_roster_stands_after_a_kill_and_after_a_model_is_mended(lab):
    provider = lab.simulator(text="YES", latency=0.3, log="digests", models={"c": {"listed": False}})
    study = admitting_study(lab, provider, items=10, first=2)
    process = lab.start("run", study, "--out", lab.out)
    wait_for(lambda: any(record.get("stage") == "main" for record in raw_records(lab.out)))
    process.kill()
    assert not (lab.out / "results.json").exists()

    provider.configure(latency=0, models={"c": {"listed": True}})
    assert run(lab, study).rosters["main"].models == ("d", "b")
    assert run(lab, study, retry_failed=True).rosters["main"].models == ("d", "b")
    assert Counter((row["model"], row["status"]) for row in lab.rows("main")) == {("b", "ok"): 40, ("d", "ok"): 40}
    assert Counter(request.model for request in provider.requests() if request.billed)["a"] == 10


def test_judges_admitted_after_the_generation_still_get_every_reply(lab):
    provider = lab.simulator(text="YES", models={"b": {"text": "Perhaps."}})
    stages = {
        "ask": {**ASK, "priority": 1},
        "exam": {**ASK, "parse": {"choice": ["YES"]}},
        "judge": follow("ask", models={"admitted_by": ["parses", "wrote"]}),
    }
    gates = {
        name: {"stage": stage, "min_ok_share": 1, "by": "model", "else": "exclude"}
        for name, stage in (("parses", "exam"), ("wrote", "ask"))
    }
    run(lab, lab.study(provider, 5, models=models("ab"), stages=stages, gates=gates))
    assert Counter((row["parent_model"], row["model"]) for row in lab.rows("judge")) == {("a", "a"): 5, ("b", "a"): 5}


def test_a_run_in_which_nobody_is_admitted_finishes_with_every_roster_and_no_figure(lab):
    provider = lab.simulator(text="Perhaps.", log="digests")
    order = ["fifth", "fourth", "third", "second", "first"]  # each waits for the one declared after it
    stages = {name: {**ASK, "parse": {"choice": ["YES"]}} for name in order}
    gates = {f"{name}_ok": {"stage": name, "min_ok_share": 1, "by": "model", "else": "exclude"} for name in order[1:]}
    for name, gate in zip(order, gates, strict=False):
        stages[name]["models"] = {"admitted_by": gate}
    analysis = {
        "tables": {"answers": "SELECT choice = 'YES' AS yes FROM fifth"},
        "estimates": {"share": {"method": "proportion", "table": "answers", "value": "yes"}},
        "decisions": {"H": [{"estimate": "share", "when": "low > 0.5", "verdict": "YES"}, {"verdict": "NO"}]},
    }
    results = run(lab, lab.study(provider, 2, stages=stages, gates=gates, **analysis))

    assert {name: roster.models for name, roster in results.rosters.items()} == dict.fromkeys(order[:-1], ())
    assert (results.decisions["H"].verdict, len(provider.requests())) == ("NO_PRIMARY_MODEL_OUTAGE", 2)


def graded(lab, texts, parse, **analysis):
    replies = [{"item_id": item, "model": f"judge{n}", "text": text} for n, (item, text) in enumerate(texts)]
    study = {"format": 1, "name": "grades", "stages": {"judge": imported(lab, replies) | {"parse": parse}}, **analysis}
    (lab.folder / "study.yaml").write_text(json.dumps(study))
    return run(lab, lab.folder / "study.yaml")


GRADE = {"regex": r"GRADE: (?P<grade>[CI])\b", "search": True}


def test_a_grade_that_cannot_be_read_is_missing_and_never_wrong(lab):
    texts = {
        "plain": ["GRADE: C", "GRADE: C", "**Answer: C**"],
        "awkward": ["GRADE: C\nno downgrade: it holds", "grade: c", "GRADE: \u200bC", "GRADE: C\nGRADE: I"],
    }
    results = graded(
        lab,
        [(item, text) for item in texts for text in texts[item]],
        GRADE,
        tables={"grades": "SELECT item_id, grade = 'C' AS correct FROM judge"},
        estimates={"mean": {"method": "mean", "table": "grades", "value": "correct", "by": "item_id"}},
    )
    means = {row["item_id"]: (row["estimate"], row["n"]) for row in results.estimates["mean"].rows}
    assert means == {"plain": (1.0, 2), "awkward": (1.0, 1)}
    assert results.stages["judge"].statuses == {"ok": 3, "unparseable": 4}


def test_a_score_that_is_absent_null_or_off_the_scale_gets_no_default(lab):
    texts = ['{"reason":"bad"}', '{"score":null}', '{"score":9}', '{"score":0}']
    graded(lab, [("q", text) for text in texts], {"json": {"score": {"type": "int", "min": 0, "max": 5}}})
    assert [(row["status"], row["score"]) for row in lab.rows("judge")] == [*[("unparseable", None)] * 3, ("ok", 0)]


def test_an_unreadable_vote_breaks_no_tie_in_any_order_of_judges(lab):
    orders = enumerate(permutations(["GRADE: C", "Hard to say.", "GRADE: I"]))
    votes = """
        SELECT item_id, count(grade) AS voting, count(*) AS judges,
          greatest(count_if(grade = 'C'), count_if(grade = 'I')) > count(grade) / 2 AS has_majority
        FROM judge GROUP BY item_id"""
    graded(lab, [(f"order{n}", text) for n, order in orders for text in order], GRADE, tables={"votes": votes})
    assert [(row["voting"], row["judges"], row["has_majority"]) for row in lab.rows("votes")] == [(2, 3, False)] * 6
