"""A limit on tokens is charged what its provider charges."""

import json

import pytest

import panelrun
from panelrun.broker.jobs import script_source
from panelrun.providers.token_limits import limited_tokens
from panelrun.providers.wire import Usage
from panelrun.study.load import load_study
from panelrun.study.model import routes_of
from tests.rehearsal.studies import ASK, MODEL, write


def study(folder, endpoint, **rest):
    path = write(folder, 3, **rest)
    written = json.loads(path.read_text()) | {"endpoints": {"e": endpoint}, "models": {"a": MODEL | {"endpoint": "e"}}}
    path.write_text(json.dumps(written))
    return path


@pytest.mark.parametrize(
    ("endpoint", "counted"),
    [
        ({"preset": "openai"}, (1000, 3000)),
        ({"preset": "groq"}, (400, 4000)),
        ({"preset": "anthropic"}, (400, 50)),
        ({"preset": "gemini"}, (1000, 0)),
        ({"preset": "gemini", "limits": {"output_tpm": 10**6}}, (1000, 50)),
        ({"api": "anthropic", "base_url": "http://127.0.0.1:1/v1"}, (1000, 50)),
        ({"preset": "openai", "counts_max_tokens": False}, (1000, 50)),
    ],
)
def test_each_vendors_rule(tmp_path, endpoint, counted):
    route = routes_of(load_study(study(tmp_path, endpoint)))["a"]
    assert limited_tokens(route, Usage(1000, 50, cache_read=600), 4000) == counted


def test_a_refund_that_comes_when_nothing_waits_pays_for_the_next_call(lab):
    steps = """
    local meters = {{{}, 'output_tpm', 0.01}}
    for _, tokens in ipairs({100, -400, 350}) do charge_meters(meters, 0, 0, tokens) end
    return tostring(next_free(meters) - now)
    """
    waiting_s = lab.redis().client.eval(script_source("limits") + steps, 0, json.dumps({"prefix": ""}))
    assert float(waiting_s) == pytest.approx(0.5, abs=1e-4)


def test_plan_names_the_items_that_no_minute_has_room_for(tmp_path):
    stages = {"ask": ASK | {"prompt": {"user": "{{ item.text }}"}}}
    path = study(tmp_path, {"preset": "anthropic", "limits": {"input_tpm": 1000}}, stages=stages)
    (tmp_path / "items.csv").write_text(f"id,text\nshort,Hello\nlong,{'word ' * 900}\nlongest,{'word ' * 2000}\n")
    plan = panelrun.plan(path)
    (note,) = plan.oversized
    assert "a will refuse items longest, long:" in note and "1,000 input tokens a minute" in note
    assert plan.brakes == ["the limit is 1,000 input tokens a minute"]
