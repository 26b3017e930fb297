import json

import pytest

from panelrun.study.changes import change_lines, changes_between
from panelrun.study.design import collection_part, design_hash, differences, resolved_design
from tests.study.studies import ITEMS, STUDY, changed, study

FULL = changed(
    "samples: 2",
    "samples: 2\n    factors: {tone: {warm: {}, cold: {}}, size: [s, l]}",
    "regex: '(?P<verdict>AGREE|DISAGREE)'",
    "python: 'hooks.py:parse'",
    "max_tokens: 32",
    "max_tokens: 32, json_schema: {type: object, properties: {why: {}, score: {}}}",
) + (
    "prediction: |\n  Most agree.\n  Few do not.\n"
    "tables: {scores: {file: scores.csv}}\n"
    "gates: {floor: {stage: ask, min_ok_share: 0.8}}\n"
    "estimates: {share: {method: mean, table: scores, value: y}}\n"
    "decisions: {H1: [{estimate: share, when: low > 0.5, verdict: YES}, {verdict: NO}]}\n"
)
FILES = {"hooks.py": "def parse(text):\n    return {}\n", "scores.csv": "y\n1\n"}


def design(source=FULL, files=None):
    return resolved_design(study(source, FILES | (files or {})))


def paths(new):
    return [difference.path for difference in differences(json.loads(json.dumps(design())), new)]


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        ("temperature: 1", "temperature: 0.9", "settings.temperature"),
        ("Be brief.", "Be brief!", "stages.ask.prompt.system"),
        ("samples: 2", "samples: 3", "stages.ask.samples"),
        ("samples: 2", "samples: 2\n    settings: {temperature: null}", "stages.ask.settings"),
        ("id: s,", "id: t,", "models.small.id"),
        ("id: s,", "id: s, batch: true,", "models.small.batch"),
        ("input: 10", "input: 11", "models.small.price.input"),
        ("max_usd: 15", "max_usd: 16", "budget.max_usd"),
        ("name: example", "name: example\nseed: 1", "seed"),
        ("Most agree", "Some agree", "prediction"),
        ("0.8", "0.7", "gates.floor.min_ok_share"),
        ("value: y", "value: z", "estimates.share.value"),
        ("low > 0.5", "low > 0.4", "decisions.H1.0.when"),
    ],
)
def test_a_locked_change_is_named(old, new, path):
    assert paths(design(changed(old, new, source=FULL))) == [path]


def test_an_address_is_locked_and_so_is_an_order_that_the_model_sees():
    assert paths(design(FULL.replace("8000", "8001"))) == ["models.large.base_url", "models.small.base_url"]
    reordered = design(changed("why: {}, score: {}", "score: {}, why: {}", source=FULL))
    assert paths(reordered)[0].startswith("settings.json_schema.properties")


@pytest.mark.parametrize(
    ("file", "text", "path"),
    [
        ("items.csv", ITEMS.replace("First", "First "), "stages.ask.items"),
        ("hooks.py", FILES["hooks.py"] + "#", "stages.ask.parse.python"),
        ("scores.csv", "y\n2\n", "tables.scores"),
    ],
)
def test_one_character_of_a_file_is_a_change(file, text, path):
    (difference,) = differences(design(), design(files={file: text}))
    assert difference.path == path
    assert file in str(difference)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LAB_KEY", "OTHER_KEY"),
        ("limits: {rpm: 60}", "limits: {tpm: 5}, timeout: 5, attempts: 9"),
        ("id: s,", "id: s, limits: {concurrency: 1},"),
        ("format: 1\nname: example", "# A comment\nname: 'example'\nformat: 1\nseed: 0"),
        ("tone: {warm: {}, cold: {}}, size: [s, l]", "size: [s, l], tone: {cold: {}, warm: {}}"),
        ("type: object, properties: {why: {}, score: {}}", "properties: {why: {}, score: {}}, type: object"),
        ("temperature: 1", "temperature: 1.0"),
        ("items: items.csv", "items: {file: items.csv}"),
        ("stages:", "simulate: {latency: 1}\nstages:"),
        ("\n", "\r\n"),
    ],
)
def test_keys_limits_and_formatting_change_neither_design_nor_requests(old, new):
    assert old in FULL
    before, after = study(FULL, FILES), study(FULL.replace(old, new), FILES)
    assert design_hash(resolved_design(before)) == design_hash(resolved_design(after))
    assert len({repr((s.conditions, s.settings("small", 0))) for s in (before.stages["ask"], after.stages["ask"])}) == 1


def test_saving_files_again_is_no_change():
    items = "\ufeffText;ID;stratum\r\nFirst;a;main\r\n\r\nSecond;b;control"
    assert paths(design(files={"items.csv": items, "hooks.py": FILES["hooks.py"].replace("\n", "\r\n")})) == []


def test_a_changed_item_is_named_by_id_and_column():
    lines = change_lines(changes_between(study(), study(files={"items.csv": ITEMS.replace("Second", "second")})))
    assert lines == ["""stages.ask.items: items.csv, row 3 (item 'b'), column 'text': was "Second", now "second\""""]


def test_a_change_deep_in_a_long_prompt_is_shown():
    old, new = (study(changed("Be brief.", "word " * 100 + end)) for end in ("yes", "no"))
    (line,) = change_lines(changes_between(old, new))
    assert 'word yes", now' in line
    assert line.endswith('word no"')


def test_the_collection_part_has_a_gate_only_if_it_admits_models():
    def is_collection_changed(source, old, new):
        return collection_part(design(source)) != collection_part(design(changed(old, new, source=source)))

    later = "stages:\n  later: {items: items.csv, prompt: {user: x}, models: {admitted_by: floor}}"
    assert is_collection_changed(FULL, "Be brief.", "Be short.")
    assert not is_collection_changed(FULL, "max_usd: 15", "max_usd: 20")
    assert not is_collection_changed(FULL, "0.8", "0.7")
    assert is_collection_changed(changed("stages:", later, source=FULL), "0.8", "0.7")


def test_a_designs_hash_never_changes_between_releases():
    assert (
        design_hash(resolved_design(study(STUDY))) == "f8da289e222d36e8e4fc4f2758836857d3c9000efdba37200a66c2101f488c55"
    )
