import contextlib
import json
import subprocess
import sys

import pytest

from panelrun.providers.formats import wire_format
from panelrun.providers.presets import PRESETS, vendor_origin
from panelrun.providers.wire import Message, Price, Settings, UnsupportedSettingError
from tests.providers.samples import APIS, QUESTION, encoded, route

EVERY_ENDPOINT = [*APIS, *(f"@{name}" for name in PRESETS)]


@pytest.mark.parametrize("name", EVERY_ENDPOINT)
def test_a_setting_is_sent_or_refused_never_dropped(name):
    marks = {
        "temperature": (0.375, "0.375"),
        "top_p": (0.625, "0.625"),
        "max_tokens": (777, "777"),
        "seed": (4242, "4242"),
        "stop": (("HALT",), '["HALT"]'),
        "json_schema": ({"title": "Mine"}, '{"title": "Mine"}'),
        "reasoning": ("high", '"high"'),
        "extra": ({"own": 99}, '"own": 99'),
    }
    for setting, (value, mark) in marks.items():
        try:
            assert mark.lower() in json.dumps(encoded(route(name), **{setting: value})).lower()
        except UnsupportedSettingError as refusal:
            assert str(refusal).startswith(f"{setting}: ")
    with contextlib.suppress(UnsupportedSettingError):
        assert encoded(route(name), reasoning="off") != encoded(route(name))


@pytest.mark.parametrize("name", EVERY_ENDPOINT)
def test_text_reaches_the_body_unchanged_and_on_one_line(name):
    text = ' "a"\r\n\\ {{x}} \x00 é😀\u2028 '
    body = wire_format(route(name)).encode([Message("user", text)], Settings(max_tokens=5))
    assert b"\n" not in body
    assert json.dumps(text) in json.dumps(json.loads(body))


@pytest.mark.parametrize(
    ("name", "model_id", "settings"),
    [
        ("openai-responses", "m", {"seed": 1}),
        ("openai-responses", "m", {"stop": ("x",)}),
        ("anthropic", "m", {"seed": 1}),
        ("anthropic", "m", {"max_tokens": None}),
        ("anthropic", "m", {"reasoning": "minimal"}),
        ("anthropic", "claude-opus-4-7", {"temperature": 0}),
        ("anthropic", "claude-sonnet-5-6", {"top_p": 0.5}),
        ("anthropic", "claude-opus-5-5", {"reasoning": "off"}),
        ("anthropic", "claude-haiku-4-5-20251001", {"reasoning": "low"}),
        ("@openai", "gpt-6-sol", {"temperature": 0, "reasoning": "low"}),
        ("gemini", "gemini-3.6-flash", {"temperature": 1}),
        ("@openrouter", "google/gemini-4-argon", {"temperature": 1}),
        ("gemini", "gemini-4-argon", {"reasoning": "off"}),
        ("@deepseek", "m", {"temperature": 0}),
        ("@deepseek", "m", {"top_p": 0.5, "reasoning": "off"}),
        ("@deepseek", "m", {"reasoning": "medium"}),
        ("ollama", "gpt-oss:20b", {"reasoning": "off"}),
        ("ollama", "m", {"reasoning": "hidden"}),
        ("openai-chat", "m", {"reasoning": "lots"}),
    ],
)
def test_what_cannot_be_carried_or_is_ignored_is_refused_by_name(name, model_id, settings):
    with pytest.raises(UnsupportedSettingError, match=f"^{next(iter(settings))}: "):
        encoded(route(name, model_id=model_id), **settings)


@pytest.mark.parametrize(
    ("name", "model_id", "settings", "fields"),
    [
        ("openai-chat", "m", {}, {"max_tokens": 50}),
        ("@openai", "m", {}, {"max_completion_tokens": 50, "store": False, "service_tier": "default"}),
        ("@mistral", "m", {"seed": 0}, {"max_tokens": 50, "random_seed": 0}),
        (
            "@deepseek",
            "m",
            {"temperature": 0, "reasoning": "off"},
            {"max_tokens": 50, "temperature": 0, "thinking": {"type": "disabled"}},
        ),
        ("anthropic", "claude-sonnet-4-6", {"temperature": 0}, {"max_tokens": 50, "temperature": 0}),
        ("anthropic", "claude-sonnet-4-20250514", {"temperature": 0}, {"max_tokens": 50, "temperature": 0}),
        ("anthropic", "claude-opus-5-6", {"temperature": 1}, {"max_tokens": 50, "temperature": 1}),
        (
            "anthropic",
            "claude-sonnet-5-5",
            {"reasoning": "off"},
            {"max_tokens": 50, "thinking": {"type": "between_tools"}},
        ),
    ],
)
def test_nothing_but_the_settings_and_the_stated_defaults_is_sent(name, model_id, settings, fields):
    body = encoded(route(name, model_id=model_id), **settings)
    assert body == {"model": model_id, "messages": [{"role": "user", "content": "Q"}], **fields}


@pytest.mark.parametrize("api", APIS[:3])
def test_openrouter_may_not_drop_parameters_cut_prompts_or_charge_more(api):
    body = encoded(route("@openrouter", api=api, price=Price(0.00001, 2.5)), extra={"provider": {"only": ["host"]}})
    ceiling = {"prompt": "0.0000125", "completion": "3.125", "request": "0.0"}
    assert body["provider"] == {"require_parameters": True, "max_price": ceiling, "only": ["host"]}
    assert body["plugins"] == [{"id": "context-compression", "enabled": False}]
    for model_id in ("openrouter/auto", "acme/m:online", "acme/m@preset/mine", "openai/gpt-4o-search-preview"):
        with pytest.raises(UnsupportedSettingError, match=r"^id: "):
            encoded(route("@openrouter", model_id=model_id))


def test_ollama_may_not_cut_prompts_and_has_room_for_the_answer():
    body = encoded(route("ollama"))
    assert (body["truncate"], body["shift"], body["options"]["num_ctx"]) == (False, False, 8192)
    assert encoded(route("ollama"), max_tokens=8000)["options"]["num_ctx"] == 16384
    assert encoded(route("ollama"), extra={"options": {"num_ctx": 99}})["options"] == {"num_predict": 50, "num_ctx": 99}


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        *[
            ("openai-chat", {field: value})
            for field, value in {
                "n": 2,
                "stream": True,
                "model": "other",
                "messages": [],
                "max_completion_tokens": 9999,
                "n_predict": -1,
                "seed": 1,
                "temperature": 0,
                "service_tier": "priority",
                "web_search_options": {},
                "models": ["a", "b"],
            }.items()
        ],
        ("@openrouter", {"provider": {"require_parameters": False}}),
        ("@openrouter", {"provider": None}),
        ("@openrouter", {"plugins": [{"id": "web"}]}),
        ("@openrouter", {"plugins": []}),
        ("openai-responses", {"reasoning": {"mode": "pro"}}),
        ("openai-responses", {"truncation": "auto"}),
        ("openai-responses", {"prompt_cache_options": {"ttl": "12h"}}),
        ("anthropic", {"tools": [{"type": "web_search"}]}),
        ("anthropic", {"fallbacks": "default"}),
        ("anthropic", {"speed": "fast"}),
        ("anthropic", {"cache_control": {"type": "ephemeral", "ttl": "1h"}}),
        ("gemini", {"generation_config": {"candidate_count": 2}}),
        ("gemini", {"generation_config": {"temperature": 0}}),
        ("ollama", {"Truncate": True}),
    ],
)
def test_extra_cannot_undo_a_setting_the_bound_or_the_samples(name, extra):
    with pytest.raises(UnsupportedSettingError, match=r"^extra\."):
        encoded(route(name), temperature=1, extra=extra)


def test_extra_joins_nested_fields_and_leaves_the_study_untouched():
    body = encoded(route("gemini"), extra={"generationConfig": {"topK": 3}})
    assert body["generationConfig"] == {"maxOutputTokens": 50, "topK": 3}
    assert encoded(route("@openai"), extra={"service_tier": "flex", "n": 1})["service_tier"] == "flex"
    schema = {"type": "object"}
    encoded(route("ollama"), json_schema=schema, extra={"format": {"title": "T"}})
    assert schema == {"type": "object"}


@pytest.mark.parametrize("name", ["ollama", "@openrouter", "@azure"])
def test_batch_is_refused_where_there_is_no_batch_api(name):
    with pytest.raises(UnsupportedSettingError, match=r"^batch: "):
        encoded(route(name, batch=True))


@pytest.mark.parametrize("api", ["anthropic", "gemini"])
def test_a_late_system_message_is_refused_not_moved(api):
    with pytest.raises(UnsupportedSettingError, match="one system message"):
        encoded(route(api), [*QUESTION, Message("system", "S")])


def test_addresses_keep_their_query_and_a_model_id_stays_one_segment():
    def url(*args, **changes):
        return wire_format(route(*args, **changes)).url

    assert url(base_url="http://h/d/?api-version=1") == "http://h/d/chat/completions?api-version=1"
    assert (
        url("gemini", base_url="http://h/v1", model_id="models/../a?b")
        == "http://h/v1/models/..%2Fa%3Fb:generateContent"
    )
    assert url("ollama", base_url="http://h") == url("ollama", base_url="http://h/api/") == "http://h/api/chat"


def test_a_vendors_key_has_one_home():
    assert vendor_origin("GROQ_API_KEY") == "https://api.groq.com"
    assert vendor_origin("AZURE_OPENAI_API_KEY") is vendor_origin("LAB_KEY") is None
    assert "authorization" not in wire_format(route()).headers(None)


def test_importing_providers_loads_nothing_heavy():
    modules = ", ".join(f"panelrun.providers.{name}" for name in ("cost", "prices", "catalogue", "batches.apis"))
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert {"genai_prices", "pydantic", "httpx", "numpy"}.isdisjoint(loaded.split())
