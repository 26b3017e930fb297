"""A stage from a table, in process: its rows and their ids, its plan, and what its estimates know of the design."""

import json
from collections import Counter
from textwrap import dedent

import pytest

from panelrun.analysis.pipeline import analyse
from panelrun.analysis.results import BELOW_FLOOR
from panelrun.errors import InputError
from panelrun.planning.plan import check_study
from panelrun.providers.wire import Reply
from panelrun.scheduler.floors.watch import FloorWatch
from panelrun.study.load import open_study
from panelrun.study.model import routes_of
from panelrun.trials.admission import Admissions
from panelrun.trials.calls import CallMaker
from panelrun.trials.collection import Collection
from panelrun.trials.table_rows import take_ready_rows
from panelrun.trials.trials import number_trials
from tests.analysis.studies import study

slow = pytest.mark.slow
MODELS = (("a", "x"), ("b", "x"), ("c", "y"), ("j", "y"))
PAIRS = (
    "SELECT item_id, a.model AS first, b.model AS second, a.text AS first_text, b.text AS second_text "
    "FROM ask a JOIN ask b USING (item_id) WHERE a.model <> b.model"
)
SEVERAL = "SELECT item_id, list(text ORDER BY model, sample) AS texts FROM ask GROUP BY item_id"
DISPUTED = "SELECT item_id FROM ask GROUP BY item_id HAVING count(DISTINCT choice) > 1"
BIAS = "estimates: {bias: {method: mean, table: compare, value: won}}\n"
FLOOR = "gates: {answered: {stage: ask, min_ok_share: 0.8, by: model}}\n"
IN_PYTHON = """
    def pairs(tables):
        for a in tables["ask"]:
            for b in tables["ask"]:
                if a["item_id"] == b["item_id"] and a["model"] != b["model"]:
                    texts = {"first_text": a["text"], "second_text": b["text"]}
                    yield {"item_id": a["item_id"], "first": a["model"], "second": b["model"], **texts}
"""


def arena(table=PAIRS, rest="", *, user="{{ row.first_text }} | {{ row.second_text }}", ask=None, stages=None, **keys):
    files = {name: keys.pop(name) for name in list(keys) if name.endswith(("_py", "_csv"))}
    compare = {"from": "pairs", "models": ["j"], "prompt": {"user": user}, "parse": {"choice": ["A", "B"]}}
    written = {
        "ask": {"items": "items.csv", "models": list("abc"), "prompt": {"user": "{{ item.text }}"}, **(ask or {})},
        "compare": {**compare, "scores": {"won": "choice = 'A'"}, **keys},
        **(stages or {}),
    }
    tables = table if "pairs" in table and isinstance(table, dict) else {"pairs": table}
    head = f"stages: {json.dumps(written)}\ntables: {json.dumps(tables)}\n"
    return study(head, dedent(rest), models=MODELS, **files)


def plainly(stage, item, model, prompt):
    return f"{model} on {item}" if stage == "ask" else "AB"[len(prompt + item) % 2 if "c" in prompt else 0]


def cut_off(*lost):
    return lambda stage, item, model, prompt: (
        None if stage == "ask" and (model, item) in lost else plainly(stage, item, model, prompt)
    )


class Played:
    """A study collected with no queue. `answer` gives a reply's text, or None for one that is cut off."""

    def __init__(self, loaded, answer=plainly, *, stop=True):
        self.study, self.readings, self.calls = loaded, [], {}
        self.collection = collection = Collection(loaded, number_trials(loaded), CallMaker("run", routes_of(loaded)))
        collection.observers.append(lambda _, reading: self.readings.append(reading))
        self.floors, admissions = FloorWatch(collection, stop=stop, pause=False), Admissions(collection)
        list(collection.read_imports())
        while [
            *(self._send(call, answer) for model in "abcj" for call in iter(lambda m=model: self._take(m), None)),
            *collection.fail_those_without_prompt(),
            *admissions.decide(lambda: self.readings),
            *take_ready_rows(collection, lambda: self.readings),
        ]:
            pass

    def _take(self, model):
        self.floors.review()
        return self.collection.take(model)

    def _send(self, call, answer):
        state, prompt = self.collection.stages[call.stage], json.loads(bytes(call.request))["messages"][-1]["content"]
        text = answer(call.stage, state.trials.item_id(state.trial(call.trial).origin.item_row), call.model, prompt)
        self.calls.setdefault(call.stage, {})[call.id] = prompt
        return self.collection.count(call, Reply("complete" if text else "truncated", text or "half a"), 0, None)

    def findings(self):
        return analyse(self.study, [*self.readings, *self.collection.unsent()])


def refusal(*arguments, **keys):
    with pytest.raises(InputError) as caught:
        check_study(arena(*arguments, **keys))
    return str(caught.value)


def test_pairs_of_an_unusable_reply_are_never_judged_and_count_as_missing():
    played = Played(arena(rest=BIAS), cut_off(("c", "i0"), ("a", "i1")))
    prompts = played.calls["compare"].values()
    assert len(set(prompts)) == 52 and "a on i0 | b on i0" in prompts and not any("half" in each for each in prompts)
    assert played.collection.stages["compare"].never_arose == 8
    (row,) = played.findings().estimates["bias"].rows
    assert (row["n"], row["missing"], row["clusters"]) == (52, 8, 10)


@slow
def test_a_calls_id_depends_on_its_own_row_alone():
    ids = set(Played(arena()).calls["compare"])
    doubled = f"FROM (SELECT a.trial AS first_trial, {PAIRS[7:]} UNION ALL SELECT 0, {PAIRS[7:]}) ORDER BY 3 DESC"
    assert len(ids) == 60 and set(Played(arena(ask={"models": list("ab")})).calls["compare"]) < ids
    assert len(twice := set(Played(arena(doubled)).calls["compare"])) == 120 and ids < twice


@slow
def test_a_python_table_makes_the_same_calls_and_figures_as_its_sql():
    lossy = cut_off(("c", "i0"))
    sql, python = (
        Played(arena(table, BIAS, hooks_py=IN_PYTHON), lossy) for table in (PAIRS, {"python": "hooks.py:pairs"})
    )
    assert sql.calls == python.calls and sql.findings().estimates == python.findings().estimates


@slow
def test_other_rows_do_not_change_how_a_python_tables_row_is_typed():
    hooks = """
        def pairs(tables):
            for row in tables["ask"]:
                own = {"weight": 0.5, "note": "late"} if row["model"] == "c" else {"weight": 1}
                yield {"item_id": row["item_id"], "author": row["model"], **own}
    """
    few, more = (
        Played(arena({"python": "hooks.py:pairs"}, user="{{ row.weight }}", ask={"models": models}, hooks_py=hooks))
        for models in (list("ab"), list("abc"))
    )
    assert few.calls["compare"].items() < more.calls["compare"].items()


@slow
@pytest.mark.parametrize(
    "user",
    ["{{ row.own }}", "{{ row.own | upper }}", "{{ 'A: ' ~ row.own }}", "{{ row.both | join }}", "{{ row.both }}"],
)
def test_a_null_is_never_printed(user):
    table = "SELECT item_id, max(text) FILTER (model = 'c') AS own, [own, min(text)] AS both FROM ask GROUP BY 1"
    played = Played(arena(table.replace("AS both", 'AS "both"'), user=user), cut_off(("c", "i0")))
    statuses = Counter((each.status, each.reason) for each in played.readings if each.stage == "compare")
    assert statuses == {("ok", None): 9, ("failed", "no_prompt"): 1}


@slow
def test_a_template_may_test_for_a_null():
    table = "SELECT item_id, max(text) FILTER (model = 'c') AS own FROM ask GROUP BY 1"
    user = "{{ 'some' if row.own else 'no' }} {{ row.own is none }} {{ row.own | default('-') }}"
    prompts = Played(arena(table, user=user), cut_off(("c", "i0"))).calls["compare"].values()
    assert {"no True -", "some False c on i1"} < set(prompts)


def test_a_failed_floor_of_the_source_withholds_the_pairs_that_draw_on_it():
    by_pair = "estimates: {bias: {method: mean, table: compare, value: won, by: [first, second]}}\n"
    played = Played(arena(rest=FLOOR + by_pair), cut_off(*(("c", f"i{item}") for item in range(4))))
    rows = played.findings().estimates["bias"].rows
    assert {row["first"] + row["second"]: row["gate_verdict"] for row in rows} == {
        **dict.fromkeys(("ab", "ba")),
        **dict.fromkeys(("ac", "ca", "bc", "cb"), BELOW_FLOOR),
    }
    assert len(played.calls["ask"]) == 30  # the other pairs wait for all of them


@slow
def test_a_floor_reaches_a_judge_of_several_replies_whose_rows_name_no_model():
    loaded = arena(SEVERAL, FLOOR + BIAS, user="{{ row.texts | join(' | ') }}", ask={"samples": 20})
    played = Played(loaded, cut_off(*(("a", f"i{item}") for item in range(5))))
    assert played.findings().estimates["bias"].verdict == BELOW_FLOOR
    assert len(played.calls["ask"]) < 200 and "compare" not in played.calls  # nothing that is left could count


@slow
def test_a_gate_that_excludes_an_author_takes_its_pairs_out():
    rest = FLOOR.replace("by: model", "by: model, else: exclude") + BIAS
    played = Played(arena(rest=rest), cut_off(*(("c", f"i{item}") for item in range(4))))
    (row,) = played.findings().estimates["bias"].rows
    assert (row["n"], row["missing"], row["estimate"]) == (20, 0, 1)


@slow
def test_a_judges_own_floor_is_watched_against_the_rows_that_it_got():
    rest = "gates: {judged: {stage: compare, min_ok_share: 0.8}}\n" + BIAS

    def failing_on(items):
        return lambda stage, item, *rest: "?" if stage == "compare" and item in items else plainly(stage, item, *rest)

    assert len(Played(arena(rest=rest), failing_on({"i0", "i1"})).calls["compare"]) == 60
    doomed = Played(arena(rest=rest), failing_on({f"i{item}" for item in range(8)}))
    assert len(doomed.calls["compare"]) < 25 and doomed.findings().estimates["bias"].verdict == BELOW_FLOOR


@slow
def test_factors_samples_where_admission_and_a_further_stage_all_work_on_rows():
    review = {"from": "compare", "models": ["a"], "prompt": {"user": "{{ parent.choice }} for {{ row.first }}"}}
    warmup = {"items": [{"id": "w"}], "models": list("abc"), "prompt": {"user": "Ready?"}}
    loaded = arena(
        rest="gates: {fit: {stage: warmup, min_ok_share: 1, by: model, else: exclude}}\n"
        "estimates: {long: {method: mean, table: review, value: long, by: first}}\n",
        user="{{ tone }} {{ row.first_text }}",
        models={"names": ["a", "b", "c"], "admitted_by": "fit"},
        where="model NOT IN (first, second)",
        factors={"tone": ["plain", "warm"]},
        samples=2,
        stages={"review": review | {"scores": {"long": "length(text) > 0"}}, "warmup": warmup},
    )
    assert check_study(loaded).plan.calls >= 30 + 2 * 240
    played = Played(loaded, lambda *call: None if call[1:3] == ("w", "c") else cut_off(("c", "i0"))(*call))
    judged = [each for each in played.readings if each.stage == "compare"]
    assert Counter(each.model for each in judged) == {"a": 72, "b": 72}
    assert all(each.model not in (each.cells["first"], each.cells["second"]) for each in judged)
    assert played.collection.stages["compare"].never_arose == 16
    rows = played.findings().estimates["long"].rows
    assert [(row["first"], row["n"], row["missing"]) for row in rows] == [("a", 36, 4), ("b", 36, 4), ("c", 72, 8)]


@slow
def test_fresh_answers_can_be_set_against_imported_ones():
    old = "item_id,model,text\n" + "".join(f"i{item},{model},old {model}\n" for item in range(10) for model in "yz")
    table = "SELECT item_id, ask.text AS first_text, old.text AS second_text FROM ask JOIN old USING (item_id)"
    user = "{{ item.stratum }}: {{ row.first_text }} | {{ row.second_text }}"
    played = Played(arena(table, BIAS, user=user, stages={"old": {"import": "old.csv"}}, old_csv=old))
    assert len(played.calls["compare"]) == 60 and "controls: a on i9 | old z" in played.calls["compare"].values()
    assert played.findings().estimates["bias"].rows[0]["clusters"] == 10


@slow
def test_a_table_may_read_a_gate_a_python_parsers_fields_and_another_tables_stage():
    tables = {
        "pairs": f"{PAIRS} AND a.words > 0 AND a.model IN (SELECT model FROM answered WHERE passed)",
        "won": "SELECT item_id, first AS winner FROM compare WHERE won",
    }
    final = {"from": "won", "models": ["j"], "max_rows": 60, "prompt": {"user": "{{ row.winner }}"}}
    loaded = arena(
        tables,
        FLOOR.replace("by: model", "by: model, else: flag") + "estimates: {n: {method: mean, table: final, value: k}}",
        ask={"parse": {"python": "hooks.py:parse"}},
        max_rows=60,
        stages={"final": final | {"scores": {"k": "length(text)"}}},
        hooks_py="def parse(text):\n    return {'words': len(text.split())}",
    )
    assert check_study(loaded).plan.calls == 150
    played = Played(loaded, cut_off(*(("c", f"i{item}") for item in range(4))))
    won = [each for each in played.readings if each.stage == "compare" and each.text == "A"]
    assert len(played.calls["compare"]) == 32 and set(played.calls["final"].values()) == {"a", "b"}
    (row,) = played.findings().estimates["n"].rows
    assert (row["n"], row["clusters"]) == (len(won), 10)


def second_round(rest=BIAS, **keys):
    return arena(DISPUTED, rest, user="{{ item.text }}", ask={"parse": {"choice": ["A", "B"]}}, **keys)


def disputing(stage, item, model, prompt):
    return "B" if model == "c" and item < "i3" else None if (model, item) == ("a", "i9") else "A"


@slow
def test_a_second_round_is_bounded_by_its_items_and_claims_no_count_of_what_is_missing():
    (*_, forecast) = check_study(loaded := second_round()).plan.forecasts
    played = Played(loaded, disputing)
    assert (forecast.calls, sorted(played.calls["compare"].values())) == (10, ["claim 0", "claim 1", "claim 2"])
    (row,) = played.findings().estimates["bias"].rows
    assert (row["n"], row["missing"]) == (3, None)


@slow
def test_a_failed_floor_reaches_every_row_of_a_second_round():
    def answer(stage, item, model, prompt):
        return None if model == "c" and item > "i6" else "B" if (model, item) == ("b", "i0") else "A"

    rest = FLOOR + BIAS.replace("value: won", "value: won, by: item_id")
    played = Played(second_round(rest), answer, stop=False)
    assert {row["item_id"]: row["gate_verdict"] for row in played.findings().estimates["bias"].rows}[
        "i0"
    ] == BELOW_FLOOR


@slow
def test_a_stage_from_a_table_may_shuffle_hold_a_dialogue_and_have_a_token_limit():
    items = "id,text,a,b\n" + "".join(f"i{item},claim {item},yes,no\n" for item in range(10))
    loaded = arena(
        rest=BIAS,
        user="{{ row.first_text }} A. {{ item.a }} B. {{ item.b }}",
        shuffle={"options": ["a", "b"]},
        protocol="hooks.py:step",
        items_csv=items,
        hooks_py="def step(dialogue):\n    return 'Sure?' if len(dialogue.replies) < 2 else None",
    )
    limited = open_study(loaded.source.replace(b'/v1"}', b'/v1", limits: {tpm: 9000}}'), loaded.files)
    assert check_study(limited).plan.calls == 90
    played = Played(loaded, cut_off(("c", "i0")))
    (row,) = played.findings().estimates["bias"].rows
    assert (len(played.calls["compare"]), row["n"], row["missing"]) == (112, 56, 4)


@slow
def test_a_table_that_passes_its_bound_sends_nothing_and_says_how_to_go_on():
    played = Played(second_round(max_rows=2), disputing)
    assert "compare" not in played.calls and "`max_rows: 3`" in played.collection.stages["compare"].obstacle


@slow
def test_the_worst_case_grows_with_each_reply_that_a_prompt_shows():
    def worst(samples):
        ask = {"samples": samples, "settings": {"max_tokens": 1000}}
        return check_study(arena(SEVERAL, user="{{ row.texts | join }}", ask=ask)).plan.forecasts[-1].worst_call_usd

    assert worst(2) - worst(1) > 3 * 1000 / 1e6


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (PAIRS, {"from": ["ask", "ask"]}, "join them in a table"),
        (PAIRS, {"from": "pears"}, "no stage or table 'pears'; did you mean 'pairs'?"),
        (PAIRS, {"from": "ask", "max_rows": 5}, "only a stage that is `from` a table"),
        (PAIRS, {"user": "{{ parent.text }}"}, "the columns of pairs are row.NAME"),
        (PAIRS, {"user": "{row.first_text}"}, "with two braces"),
        ("FROM compare", {}, "circle (compare <- pairs <- compare)"),
        ("FROM later", {"stages": {"later": {"from": "compare", "prompt": {"user": "x"}}}}, "pairs <- later <- …"),
        ("FROM asks", {}, "no stage 'asks'; did you mean 'ask'?"),
        ("FROM items", {}, "reads no stage"),
        ("SELEC 1", {}, "tables.pairs: syntax error"),
    ],
)
def test_a_bad_reference_is_refused(table, keys, message):
    assert message in refusal(table, **keys)


RANDOM = "import random\ndef pairs(tables):\n return [{**row, 'n': random.random()} for row in tables['ask']]"
PIVOT = "SELECT item_id, concat('A: ', max(text) FILTER (model = 'a'), ' B: ', max(text) FILTER (model = 'b')) AS text"
JOINED = "SELECT item_id, string_agg(model || ': ' || text, ' or ' ORDER BY model) AS text"
CHOOSING = {"parse": {"choice": ["agree", "strongly agree"]}}
ACROSS = "SELECT a.item_id, a.text || b.text AS text FROM ask a JOIN ask b ON a.item_id < b.item_id"


@slow
@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        (PAIRS, {"user": "{{ row.frist_text }}"}, "pairs has no column 'frist_text'; did you mean 'first_text'?"),
        (PAIRS, {"user": "{{ row.first_text | join(', ') }}"}, "would take its single characters"),
        (PAIRS, {"user": "x", "max_rows": 59}, "will have 60 rows"),
        ("SELECT item_id, txt FROM ask", {}, '"txt" does not exist'),
        ("SELECT text FROM ask", {}, "has no column item_id"),
        ("SELECT item_id || model AS item_id, text FROM ask", {}, "which is no item of its stages"),
        ("SELECT item_id, unnest(string_split(text, '. ')) AS text FROM ask", {}, "as many rows as the replies"),
        ("FROM ask WHERE text LIKE '%sorry%'", {}, "`max_rows: 500`"),
        ("FROM ask WHERE status <> 'ok'", {}, "sees only usable replies"),
        ("SELECT row_number() OVER () AS n, item_id, text FROM ask", {}, "would be bought again"),
        ({"python": "hooks.py:pairs"}, {"hooks_py": RANDOM}, "other rows each time"),
        (f"{PIVOT} FROM ask GROUP BY 1", {}, "the text in text goes on without it"),
        (f"{PIVOT.replace('concat', 'concat_ws')} FROM ask GROUP BY 1", {}, "goes on without it"),
        (f"{JOINED} FROM ask GROUP BY 1", {}, "goes on without it"),
        (f"{JOINED.replace('|| text', '|| choice')} FROM ask GROUP BY 1", {"ask": CHOOSING}, "goes on without it"),
        (f"{PIVOT.replace('(text)', '(choice)')} FROM ask GROUP BY 1", {"ask": CHOOSING}, "goes on without it"),
        (ACROSS, {"rest": BIAS}, "draws on the replies to other items"),
        (
            {"python": "hooks.py:pairs", "reads": ["other"]},
            {"hooks_py": IN_PYTHON, "stages": {"other": {"items": "items.csv", "prompt": {"user": "x"}}}},
            "list all that it reads in `reads`",
        ),
        (
            PAIRS,
            {
                "user": "x",
                "ask": {"models": {"admitted_by": "fit"}},
                "rest": "gates: {fit: {stage: compare, min_ok_share: 1, by: model}}",
            },
            "cannot run before this stage does",
        ),
    ],
)
def test_a_table_that_cannot_be_sound_is_refused_before_any_call(table, keys, message):
    assert message in refusal(table, **{"user": "{{ row.text }}", **keys})


@slow
def test_rows_that_join_the_items_of_one_group_may_be_clustered_on_it():
    rest = BIAS.replace("value: won", "value: won, cluster: stratum")
    check_study(arena(f"{ACROSS} AND a.stratum = b.stratum AND a.model = b.model", rest, user="{{ row.text }}"))


@slow
@pytest.mark.parametrize(
    "table",
    [
        f"{JOINED} FROM ask GROUP BY 1 HAVING count(*) = 3",
        "SELECT item_id, min(text) AS text FROM ask GROUP BY 1",
        "SELECT item_id, 'Most say: ' || max(choice) AS text FROM ask GROUP BY 1",
        "SELECT item_id, count(*) FILTER (choice = 'agree') || ' of ' || count(*) AS text FROM ask GROUP BY 1",
    ],
)
def test_a_text_that_is_whole_whenever_it_is_there_is_accepted(table):
    check_study(arena(table, user="{{ row.text }}", ask=CHOOSING))
