import random
from datetime import UTC, datetime

import pytest

from panelrun.money import to_nano, to_usd
from panelrun.providers.cost import (
    TEMPLATE_TOKENS,
    charge,
    cost,
    cut_prompt,
    estimated_input_tokens,
    output_bound,
    worst_case,
)
from panelrun.providers.prices import suggest_price
from panelrun.providers.wire import Fault, Message, Price, Reply, Settings, UnsupportedSettingError, Usage
from tests.providers.samples import decoded, reply_body, route

CAP = Settings(max_tokens=100)
CLIFF = Price(1, 5, 0.1, 1.25, above=((1000, Price(5, 25, 0.5, 6.25)),))


def usage_of(name, counts):
    api = route(name).api
    return decoded(name, reply_body(api) | {"usageMetadata" if api == "gemini" else "usage": counts}).usage


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        (
            "openai-chat",
            {
                "prompt_tokens": 1000,
                "completion_tokens": 1000,
                "total_tokens": 2000,
                "prompt_tokens_details": {"cached_tokens": 800},
                "completion_tokens_details": {"reasoning_tokens": 900},
            },
        ),
        (
            "@xai",
            {
                "prompt_tokens": 1000,
                "completion_tokens": 100,
                "total_tokens": 2000,
                "prompt_tokens_details": {"cached_tokens": 800},
                "completion_tokens_details": {"reasoning_tokens": 900},
            },
        ),
        (
            "@deepseek",
            {
                "prompt_tokens": 1000,
                "completion_tokens": 1000,
                "prompt_cache_hit_tokens": 800,
                "completion_tokens_details": {"reasoning_tokens": 900},
            },
        ),
        (
            "openai-responses",
            {
                "input_tokens": 1000,
                "output_tokens": 1000,
                "input_tokens_details": {"cached_tokens": 800},
                "output_tokens_details": {"reasoning_tokens": 900},
            },
        ),
        (
            "anthropic",
            {
                "input_tokens": 200,
                "cache_read_input_tokens": 800,
                "output_tokens": 1000,
                "output_tokens_details": {"thinking_tokens": 900},
            },
        ),
        (
            "gemini",
            {
                "promptTokenCount": 1000,
                "cachedContentTokenCount": 800,
                "candidatesTokenCount": 100,
                "thoughtsTokenCount": 900,
            },
        ),
    ],
)
def test_thought_and_cached_tokens_are_priced_wherever_a_vendor_counts_them(name, counts):
    usage = usage_of(name, counts)
    assert usage == Usage(1000, 1000, reasoning=900, cache_read=800)
    assert cost(route(name, price=Price(0, 10)), usage) == to_nano(0.01)
    assert cost(route(name, price=Price(1, 0, cache_read=0.1)), usage) == to_nano(0.00028)


def test_output_that_only_the_total_shows_is_billed():
    assert usage_of("openai-chat", {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 19}) == Usage(10, 9)


def test_cached_tokens_are_read_under_each_name_and_beside_the_prompt_if_they_exceed_it():
    counts = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 11}}
    assert usage_of("openai-chat", counts) == Usage(21, 5, cache_read=11)
    for name in ("num_cached_tokens", "cached_tokens"):
        counts = {"prompt_tokens": 10, "completion_tokens": 5, name: 9}
        assert usage_of("openai-chat", counts) == Usage(10, 5, cache_read=9)


def test_the_framing_studys_published_costs_are_reproduced():
    def usd(sent, made):
        return to_usd(cost(route(price=Price(10, 50)), Usage(sent, made)))

    assert 2 * usd(143, 18) == 0.004660
    assert round(usd(296_370, 0), 2) == 2.96
    for made, figures in {18: [1.71, 4.68, 5.15], 92: [8.76, 11.72, 12.89]}.items():
        whole = usd(296_370, 1904 * made)
        assert [round(each, 2) for each in (usd(0, 1904 * made), whole, whole * 1.1)] == figures
    assert [round(1904 * usd(260, made) * 1.1, 2) for made in (24, 1024)] == [7.96, 112.68]


def test_past_a_cliff_the_whole_call_takes_the_higher_price():
    assert cost(route(price=CLIFF), Usage(1000, 10)) == 1_050_000
    assert cost(route(price=CLIFF), Usage(1001, 10)) == 5_255_000


def test_cache_writes_cost_the_vendors_surcharge_unless_priced():
    usage = usage_of("anthropic", {"input_tokens": 0, "cache_creation_input_tokens": 1000, "output_tokens": 1})
    assert cost(route("@anthropic", price=Price(1, 0)), usage) == 1_250_000
    assert cost(route("@anthropic", price=Price(1, 0, cache_write=2)), usage) == 2_000_000
    assert cost(route("anthropic", price=Price(1, 0)), usage) == 1_000_000


def test_a_fraction_of_a_nano_dollar_is_rounded_up_once():
    assert [cost(route(price=Price(0.0375, 0)), Usage(tokens, 0)) for tokens in (1, 2)] == [38, 75]


def test_a_batch_costs_half_except_for_geminis_cached_input():
    usage, price = Usage(1000, 100, cache_read=800), Price(1, 10, cache_read=0.1)
    assert cost(route("@openai", price=price, batch=True), usage) == 640_000
    assert cost(route("@gemini", price=price, batch=True), usage) == 680_000
    assert 2 * worst_case(route(batch=True), 100, CAP) == worst_case(route(), 100, CAP)


@pytest.mark.parametrize(
    ("name", "stated", "nano"),
    [
        ("@openrouter", {"cost": 0.000123}, 123_000),
        ("@openrouter", {"cost": 0}, 0),
        (
            "@openrouter",
            {"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}},
            21_000_000,
        ),
        ("@xai", {"cost_in_usd_ticks": 1231}, 124),
        ("openai-chat", {"cost": 0.000123}, 123_000),
        ("openai-chat", {"cost": 0}, 20_000),
        *[("@openrouter", {"cost": junk}, 20_000) for junk in (None, -1, "1", 1e30, {})],
        ("@openrouter", {"cost": 0, "is_byok": True}, 20_000),
    ],
)
def test_the_providers_own_figure_wins_when_it_is_the_bill(name, stated, nano):
    assert cost(route(name), usage_of(name, {"prompt_tokens": 10, "completion_tokens": 5} | stated)) == nano


def test_an_attempt_is_billed_unconfirmed_or_free():
    assert charge(route(), Reply("complete", "a", usage=Usage(10, 5)), 99) == (20_000, 0)
    assert charge(route(), Reply("complete", "a"), 99) == (0, 99)
    assert charge(route(), Fault("transient", "timeout", billed=True), 99) == (0, 99)
    assert charge(route(), Fault("throttled", "http_429"), 99) == (0, 0)


@pytest.mark.parametrize("price", [CLIFF, Price(0.0375, 0.15), Price(9, 9, above=((500, Price(1, 1)),))])
@pytest.mark.parametrize("name", ["openai-chat", "@anthropic"])
def test_no_usage_within_the_body_and_the_cap_costs_more_than_the_worst_case(name, price):
    draw, priced = random.Random(1), route(name, price=price)
    for _ in range(2000):
        body_bytes = draw.randint(1, 1500)
        most = body_bytes + TEMPLATE_TOKENS
        sent = draw.choice([most, draw.randint(1, most)])
        written = draw.choice([0, sent, draw.randint(0, sent)])
        usage = Usage(sent, 100, cache_read=draw.choice([0, sent - written]), cache_write=written)
        assert cost(priced, usage) <= worst_case(priced, body_bytes, CAP)


def test_the_worst_case_is_no_more_cautious_than_it_must_be():
    assert worst_case(route(price=Price(0, 1000)), 5000, CAP) == to_nano(0.10)
    assert worst_case(route(price=CLIFF), 1000 - TEMPLATE_TOKENS, CAP) == 1_750_000
    assert worst_case(route("@xai", price=Price(0, 0)), 5000, Settings()) == 0


@pytest.mark.parametrize(
    "unbounded",
    [
        route("@xai"),
        route(model_id="grok-4.7"),
        route("@openrouter", model_id="x-ai/grok-4.3"),
        route("@openrouter", model_id="qwen/qwen3-32b"),
        route(model_id="qwen3-max"),
        route(base_url="https://dashscope.aliyuncs.com/compatible-mode/v1"),
    ],
)
def test_output_that_the_cap_does_not_bound_must_be_declared(unbounded):
    with pytest.raises(UnsupportedSettingError, match="max_billed_output"):
        worst_case(unbounded, 100, CAP)


def test_the_bound_on_output_is_the_cap_or_the_declared_one():
    assert output_bound(route("@xai", max_billed_output=9000), CAP) == 9000
    assert output_bound(route("@xai", max_billed_output=9), CAP) == 100
    assert output_bound(route("@vllm", model_id="Qwen/Qwen3-32B"), CAP) == 100
    with pytest.raises(UnsupportedSettingError, match=r"^max_tokens: "):
        output_bound(route(), Settings())


def test_input_is_estimated_at_four_bytes_a_token():
    assert estimated_input_tokens(401) == 101
    assert estimated_input_tokens([Message("user", "é" * 200)]) == 108


def test_a_suggested_price_is_the_one_that_genai_prices_would_charge():
    import genai_prices

    day = datetime(2027, 1, 4, 12, tzinfo=UTC)
    for preset, vendor, model_id in [
        ("openai", "openai", "gpt-6-luna"),
        ("anthropic", "anthropic", "claude-haiku-5-5"),
        ("anthropic", "anthropic", "claude-haiku-4-5-20251001"),
        ("gemini", "google", "gemini-2.5-pro"),
        ("xai", "x-ai", "grok-4.3"),
    ]:
        price, source = suggest_price(preset, model_id, day)
        assert source.startswith("genai-prices ")
        for sent in (5000, 100_000, 100_001, 199_999, 200_000, 272_000, 272_001):
            usage = genai_prices.Usage(
                input_tokens=sent, output_tokens=70, cache_read_tokens=900, cache_write_tokens=300
            )
            theirs = genai_prices.calc_price(usage, model_id, provider_id=vendor, genai_request_timestamp=day)
            ours = cost(route(f"@{preset}", price=price), Usage(sent, 70, cache_read=900, cache_write=300))
            assert ours == theirs.total_price * 10**9


def test_the_dearest_hour_of_the_day_sets_the_price():
    at = [suggest_price("deepseek", "deepseek-v4-flash", datetime(2027, 1, 4, hour, tzinfo=UTC))[0] for hour in (2, 20)]
    assert at == [Price(0.3, 1.2, 0.006)] * 2


@pytest.mark.parametrize(
    ("preset", "model_id"),
    [("gemini", "gemini-2.5-pro-madeup"), ("gemini", "gemma-4-31b-it"), ("ollama", "gpt-4o"), (None, "gpt-4o")],
)
def test_a_near_match_or_a_zero_is_no_price(preset, model_id):
    assert suggest_price(preset, model_id) is None


@pytest.mark.parametrize(
    ("text", "tokens", "is_cut"),
    [
        ("Plain words, one after another. " * 2000, 4096, True),
        ("Plain words, one after another. " * 2000, 12_000, False),
        ("x" * 68_000, 2050, True),
        ("研究者は質問する。" * 4000, 4096, True),
        ("研究者は質問する。" * 4000, 20_000, False),
        (f"a{' ' * 100}|{'-' * 100}\n" * 300, 1500, False),  # a long run of one mark is one token
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_prompt_is_taken_as_cut_only_below_what_any_tokenizer_would_count(text, tokens, is_cut):
    assert bool(cut_prompt([Message("user", text)], tokens)) == is_cut
