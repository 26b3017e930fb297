import json
import subprocess
import sys

import pytest

from panelrun.analysis.checks.unused import unused_parts
from panelrun.errors import InputError
from panelrun.providers.wire import Limits, Price, Profile, Settings
from panelrun.simulator.script import Script
from panelrun.study.load import load_study, open_study
from panelrun.study.preflight import most_trials
from panelrun.study.routes import LookedUp
from panelrun.study.schema import study_json_schema
from tests.study.studies import ITEMS, STUDY, changed, refusal, study

JUDGE = "  judge:\n    from: ask\n    prompt: {user: '{{ parent.text }}'}\n"
SAMPLES = "samples: 2"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SAMPLES, "sampels: 2", "13: stages.ask.sampels: unknown key; did you mean 'samples'?"),
        (SAMPLES, "samples: 2\n    samples: 3", "14: stages.ask.samples: written twice (first on line 13)"),
        (SAMPLES, "samples: true", "13: stages.ask.samples: must be a whole number"),
        (SAMPLES, "samples: -1", "13: stages.ask.samples: must be greater than or equal to 1"),
        (SAMPLES, "samples:", "13: stages.ask.samples: has no value"),
        (SAMPLES, "samples: 1000000000", "11: stages.ask: the study plans 4,000,000,000 calls"),
        (SAMPLES, "samples: {by: stratm, counts: {main: 1}}", "did you mean 'stratum'?"),
        (SAMPLES, "samples: {by: stratum, counts: {main: 1}}", "'control', the stratum of items.csv, row 3"),
        (SAMPLES, "models: [smal]", "13: stages.ask.models: no model 'smal'; did you mean 'small'?"),
        (SAMPLES, "models: [small, small]", "'small' is listed twice"),
        (SAMPLES, "models: {tags: {tier: hihg}}", "did you mean 'high'?"),
        (SAMPLES, "models: {first: 1}", "`first` needs `names`"),
        (SAMPLES, "models: {admitted_by: [fit]}", "no gate 'fit'"),
        (SAMPLES, "factors: {Status: [a, b]}", "13: stages.ask.factors.Status: 'Status' is already a column"),
        (SAMPLES, "factors: {tier: [a, b]}", "'tier' is already a model's tag"),
        (SAMPLES, "factors: {verdict: [a, b]}", "15: stages.ask.parse: the stage's table already has a column"),
        (SAMPLES, "factors: {p: {none: {system: null}}}", "stages.ask.factors.p.none.system: has no value"),
        (SAMPLES, "overrides: [{when: {tier: mid}}]", "stages.ask.overrides.0.when.tier: no tier 'mid'"),
        (SAMPLES, "from: ask", "11: stages.ask: a stage needs exactly one of"),
        (SAMPLES, "protocol: hooks.py", "must name a file and a function"),
        ("items: items.csv", "from: ask", "12: stages.ask.from: stages cannot feed each other in a circle"),
        ("items: items.csv", "items: other.csv", "12: stages.ask.items: there is no file other.csv"),
        ("items: items.csv", "items: {file: items.csv, sheets: a}", "stages.ask.items.sheets: unknown key"),
        (SAMPLES, "encoding: cp1252", "as in `items: {file: items.csv, encoding: cp1252}`"),
        (SAMPLES, "temperature: 0", "13: stages.ask.temperature: unknown key; it goes under `settings`"),
        (SAMPLES, "models: small", "13: stages.ask.models: must be a mapping of keys to values; write it as in `mod"),
        (SAMPLES, "factors: {anchor: {low: 10}}", "write it as in `low: {value: 10}`"),
        ("key_env: LAB_KEY", "api_key: x", "name that with `key_env`"),
        ("/v1", "/v1/chat/completions/", "5: endpoints.lab.base_url: must end at the version"),
        ("{{ item.text }}", "{item.text}", "14: stages.ask.prompt.user: {item.text} would be sent as it stands"),
        ("{{ item.text }}", "Say {Text}", "write {{ item.Text }}, with two braces"),
        (
            "prompt: {system: Be brief.",
            "factors: {tone: [a, b]}\n    prompt: {system: 'Be {tone}.'",
            "write {{ tone }}",
        ),
        ("  ask:", "  my-stage:", "11: stages.my-stage: 'my-stage' must be letters, digits and underscores"),
        ("max_usd: 15", "max_usd: .nan", "3: budget.max_usd: must be a finite number"),
        ("max_usd: 15", "max_usd: $15", "3: budget.max_usd: must be a number"),
        ("budget: {max_usd: 15}\n", "", "budget: a study that sends calls needs a cap"),
        ("format: 1", "format: 2\nnovelty: 1", "1: format: this panelrun reads format 1, not 2"),
        ("name: example\n", "", "name: is required"),
        ("input: 10", "input: -10", "7: models.small.price.input: must be greater than or equal to 0"),
        ("endpoint: lab", "endpoint: opneai", "7: models.small.endpoint: no endpoint 'opneai'; did you mean 'openai'?"),
        (", price: {input: 10, output: 50}", "", "7: models.small.price: no price is known"),
        (", max_tokens: 32", "", "max_tokens: without it a call's cost has no bound"),
        ("temperature: 1", "temperature: 1, reasoning: loud", "9: settings.reasoning: model 'large' in stage 'ask'"),
        ("{tier: low}", "{seed: low}", "7: models.small.tags.seed: a stage's table already has"),
        ("http://127", "ftp://127", "5: endpoints.lab.base_url: must be an http:// or https:// address"),
        ("api: openai-chat, ", "", "5: endpoints.lab: needs `api` and `base_url`"),
        ('"{{ item.text }}"', "{{ item.text }}", "14: stages.ask.prompt.user: a key must be plain text"),
        ("name: example", "name: !secret x", "2: name: YAML tags"),
        ("  ask:", "\task:", "11: not valid YAML"),
        ("<verdict>", "<verdict", "15: stages.ask.parse: not a valid regular expression"),
        ("<verdict>", "<Text>", "already has a column 'text'"),
        ("{regex:", "{choice: [a], regex:", "needs exactly one of"),
        ("stages:", "tables: {ASK: SELECT 1}\nstages:", "10: tables.ASK: SQL cannot tell it from stages.ask"),
        ("stages:", "estimates: {e: {method: maen}}\nstages:", "estimates.e.method: there is no 'maen'; did you mean"),
        ("stages:", "estimates: {e: {method: mean, table: ask}}\nstages:", "10: estimates.e.value: is required"),
        ("stages:", "estimates: {e: {method: python, python: 'h.py:f'}}\nstages:", "estimates.e.table: is required"),
    ],
)
def test_a_bad_study_gets_its_file_line_and_fix(old, new, message):
    error = refusal(changed(old, new))
    assert error.startswith("study.yaml:")
    assert message in error
    assert "\n" not in error


def test_single_braces_beside_a_real_value_are_sent_as_written():
    stage = study(changed("{{ item.text }}", "{{ item.text }} Reply as {stratum}")).stages["ask"]
    assert stage.render("small", 0, stage.bank.row(0))[-1].content == "First Reply as {stratum}"


def test_a_folder_given_for_a_study_is_named_as_one(tmp_path):
    with pytest.raises(InputError, match=r"is a folder; name the study file, as in .*study\.yaml"):
        load_study(tmp_path)


def test_a_python_parser_that_refuses_made_up_replies_cannot_be_simulated_without_one():
    source = changed("regex: '(?P<verdict>AGREE|DISAGREE)'", "python: 'hooks.py:parse'")
    files = {"hooks.py": "def parse(text):\n    return {'n': 1} if text == 'one' else None\n"}
    with pytest.raises(InputError, match=r"simulate\.stages\.ask: .*write one as `reply:`"):
        Script(study(source, files))
    Script(study(source + "simulate: {stages: {ask: {reply: one}}}\n", files))


def test_only_a_factor_or_gate_that_acts_on_nothing_is_pointed_out():
    factors = "factors: {idle: [a, b], later: [a, b], heat: [a, b]}\n    overrides: [{when: {heat: a}}]"
    analysis = (
        "gates: {kept: &floor {stage: ask, min_ok_share: 0.8}, unnamed: *floor,\n"
        "  lost: &some {table: ask, require: count(*) > 0}, shown: {<<: *some, else: flag}}\n"
        "estimates: {e: {method: mean, table: ask, value: sample, gates: kept}}\n"
    )
    source = changed(SAMPLES, factors) + JUDGE.replace("}}'", "}} {{ later }}'") + analysis
    assert list(unused_parts(study(source))) == [
        "No prompt or override uses the factor 'idle', so its levels are sent the same requests.",
        "No estimate has `gates: [lost]`, so that gate will withhold nothing.",
    ]


def test_a_mistyped_parent_is_named():
    error = refusal(STUDY + JUDGE.replace("ask", "aks"))
    assert error == "study.yaml:17: stages.judge.from: no stage 'aks'; did you mean 'ask'?"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LAB_KEY", "sk-SECRET123"),
        ("LAB_KEY", "gsk_SECRET123"),
        ("LAB_KEY", "SECRET123ABCDEFGHIJKLMNOP"),
        ("LAB_KEY", "[sk-SECRET123"),
        ("key_env: LAB_KEY", "api_key: sk-SECRET123"),
        ("http://", "http://me:SECRET123@"),
        ("/v1", "/v1?key=SECRET123"),
        ("8000", "SECRET123"),
    ],
)
def test_a_pasted_key_is_refused_and_never_echoed(old, new):
    assert "SECRET" not in refusal(changed(old, new))


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
MERGE_BOMB = "a0: &a0 {}\n" + "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (BOMB, "aliases written out"),
        (MERGE_BOMB, "aliases written out"),
        ("a: &a [*a]", "levels deep"),
        ("a: &a {<<: *a}", "holds itself"),
        ("a:\n" + "- " * 5000 + "x", "levels deep"),
        ("#" * 1_000_001, "1,000,000 bytes at most"),
        ("", "a study file is a YAML mapping"),
        (changed(SAMPLES, f"factors: {json.dumps({f'f{n}': ['a', 'b'] for n in range(40)})}"), "conditions; the limit"),
    ],
    ids=["aliases", "merges", "own alias", "own merge", "nesting", "size", "empty", "conditions"],
)
def test_a_study_past_a_limit_is_refused(source, message):
    assert message in refusal(source)


def test_a_vendors_key_goes_only_to_its_own_address():
    def key_of(endpoint):
        source = changed("endpoint: lab", "endpoint: openai", "endpoints:\n", f"endpoints:\n  openai: {endpoint}\n")
        return study(source).route("small").key_env

    assert key_of("{limits: {rpm: 5}}") == "OPENAI_API_KEY"
    assert key_of("{base_url: 'http://127.0.0.1:9/v1'}") is None
    assert key_of("{base_url: 'http://127.0.0.1:9/v1', key_env: OPENAI_API_KEY}") == "OPENAI_API_KEY"


def test_an_endpoint_at_a_vendors_own_host_gets_that_vendors_safeguards():
    route = study(changed("http://127.0.0.1:8000/v1", "https://openrouter.ai/api/v1")).route("small")
    assert (route.dialect, route.key_env) == ("openrouter", "LAB_KEY")
    assert study(STUDY).route("small").dialect is None  # though it has vLLM's port


def test_a_route_carries_price_tiers_and_limits():
    route = study(changed("output: 50", "output: 50, above: {200000: {input: 20, output: 75}}")).route("small")
    assert route.price == Price(10, 50, above=((200000, Price(20, 75)),))
    assert route.account_limits == Limits(rpm=60)


def test_frozen_prices_fill_in_but_never_replace_the_studys_own():
    frozen = dict.fromkeys(("small", "large"), LookedUp((Price(1, 2), "list of May"), Profile()))
    loaded = study(changed(", price: {input: 10, output: 50}", ""), frozen=frozen)
    assert (loaded.route("small").price, loaded.route("small").price_source) == frozen["small"].price
    assert loaded.route("large").price == Price(20, 90)


def test_only_a_simulated_study_may_lack_a_presets_address():
    source = changed("endpoint: lab", "endpoint: azure")
    assert "azure has no fixed address" in refusal(source)
    assert study(source, simulated=True).route("small").dialect == "azure"


def test_free_output_needs_no_bound():
    source = changed(", max_tokens: 32", "", "output: 50", "output: 0", "output: 90", "output: 0")
    assert study(source).stages["ask"].settings("small", 0) == Settings(temperature=1)


def test_later_settings_win_and_null_unsets():
    source = changed(
        "id: l,",
        "id: l, settings: {temperature: 0.5, top_p: 0.9},",
        SAMPLES,
        "factors: {tone: [warm, cold]}\n    settings: {max_tokens: 64, stop: END}\n    overrides:\n"
        "      - {when: {tone: cold, tier: high}, settings: {temperature: null}, prompt: {system: null}}",
    )
    ask = study(source).stages["ask"]
    assert ask.settings("small", 1) == Settings(temperature=1, max_tokens=64, stop=("END",))
    assert ask.settings("large", 0) == Settings(temperature=0.5, top_p=0.9, max_tokens=64, stop=("END",))
    assert ask.settings("large", 1) == Settings(top_p=0.9, max_tokens=64, stop=("END",))
    assert [message.role for message in ask.render("large", 1, ask.items.row(0))] == ["user"]
    assert [message.role for message in ask.render("small", 1, ask.items.row(0))] == ["system", "user"]


def test_mappings_are_sorted_and_lists_keep_their_order():
    source = changed(SAMPLES, "factors: {z: [0.10, 007], a: {y: {}, x: {}}}") + JUDGE.replace("judge", "aa")
    loaded = study(source + "    models: {names: [small, large], first: 1}\n")
    assert list(loaded.stages) == ["ask", "aa"]
    assert (loaded.stages["ask"].models, loaded.stages["aa"].models) == (("large", "small"), ("small", "large"))
    assert [tuple(condition.values()) for condition in loaded.stages["ask"].conditions] == [
        ("x", "0.10"),
        ("x", "007"),
        ("y", "0.10"),
        ("y", "007"),
    ]


def test_samples_follow_an_item_column_down_the_stages():
    loaded = study(changed(SAMPLES, "samples: {by: Stratum, counts: {main: 8, control: 3}}") + JUDGE)
    ask = loaded.stages["ask"]
    assert (ask.samples(0), ask.samples(1), ask.max_samples) == (8, 3, 8)
    assert (most_trials(loaded, ask), most_trials(loaded, loaded.stages["judge"])) == (22, 44)


def test_inline_items_are_not_retyped():
    items = "items: [{id: 007, text: 1e3}, {ID: b, text: no}, {id: c, text: True}, {id: d, text: 2024-01-01}]"
    bank = study(changed("items: items.csv", items)).stages["ask"].items
    assert list(bank.columns["id"]) == ["007", "b", "c", "d"]
    assert list(bank.columns["text"]) == ["1e3", "no", "True", "2024-01-01"]


def test_anchors_and_merges_work():
    source = changed("small: {", "small: &small {", "large: {endpoint: lab, id: l,", "large: {<<: *small, id: l,")
    route = study(source).route("large")
    assert (route.endpoint, route.model_id, route.price.input) == ("lab", "l", 20)


def test_a_study_may_only_analyse_files():
    source = "format: 1\nname: x\ntables: {s: {file: s.csv}}\nestimates: {m: {method: mean, table: s, value: y}}"
    loaded = study(source, {"s.csv": "y\n1.5\n2\n"})
    assert loaded.read_table(loaded.spec.tables["s"]).sql_values("y") == [1.5, 2]


def test_a_study_opens_again_from_its_stored_bytes(tmp_path):
    (tmp_path / "bank" / "more").mkdir(parents=True)
    (tmp_path / "bank" / "one.txt").write_bytes(b"\xef\xbb\xbfFirst\r\n")
    (tmp_path / "bank" / "more" / "two.md").write_text("Second")
    (tmp_path / "bank" / ".DS_Store").write_bytes(b"\xff")
    (tmp_path / "user.txt").write_bytes(b"Read:\r\n{{ item.text }}")
    (tmp_path / "study.yaml").write_text(changed("items.csv", "bank/", '"{{ item.text }}"', "{file: user.txt}"))
    loaded = load_study(tmp_path / "study.yaml")
    ask = open_study(loaded.source, loaded.files).stages["ask"]
    assert list(ask.items.columns["id"]) == ["more/two", "one"]
    assert ask.render("small", 0, ask.items.row(1))[1].content == "Read:\nFirst\r\n"


def test_a_missing_file_is_named_with_its_nearest_neighbour(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    (tmp_path / "item.csv").write_text(ITEMS)
    with pytest.raises(InputError, match=r"study.yaml:12: stages.ask.items: there is no file .* mean 'item.csv'"):
        load_study(tmp_path / "study.yaml")


def test_loading_runs_no_hook_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "study.yaml").write_text(changed("regex: '(?P<verdict>AGREE|DISAGREE)'", "python: 'hooks.py:parse'"))
    (tmp_path / "items.csv").write_text(ITEMS)
    (tmp_path / "hooks.py").write_text("print('ran')\ndef parse(text): ...")
    script = (
        "import sys, pathlib; from panelrun.study.load import load_study; load_study(pathlib.Path('study.yaml'));"
        "print(sorted({'numpy', 'duckdb', 'scipy', 'genai_prices'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"


def test_editors_get_a_json_schema_with_the_short_forms():
    definitions = json.loads(json.dumps(study_json_schema()))["$defs"]
    assert {"from", "import", "items"} <= set(definitions["StageSpec"]["properties"])
    assert definitions["StageSpec"]["additionalProperties"] is False
    assert {"type": "string"} in definitions["FileSource"]["anyOf"]
