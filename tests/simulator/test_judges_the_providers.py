"""Two readings of the same facts, written apart, must agree: the simulator's and `panelrun.providers`'."""

from typing import get_args

import pytest

from panelrun.providers import wire
from panelrun.providers.cost import charge
from panelrun.providers.formats import wire_format
from panelrun.providers.presets import PRESETS
from panelrun.simulator.config import FaultRule, Price
from panelrun.simulator.faults import SIGNALS
from tests.providers.samples import PDF, PNG, request_bytes

RATES = (0.137, 3.3333, 0.0171, 0.17125)


@pytest.fixture
def call(simulator, http, model):
    def call(api, dialect=None, asked=("é",), **settings):
        address = {"api": api, "dialect": dialect, "base_url": simulator.base_url(api)}
        route = wire.Route(model=model, model_id=model, endpoint="e", price=wire.Price(*RATES), **address)
        ours = wire_format(route)
        messages = [wire.Message("system", "Be brief."), wire.Message.of("user", asked)]
        body = request_bytes(route, messages, **{"max_tokens": 50} | settings)
        response = http.post(ours.url, headers=ours.headers("made-up"), content=body)
        return route, ours.decode(wire.RawPayload(response.status_code, dict(response.headers), response.content))

    return call


@pytest.mark.parametrize("api", get_args(wire.Api))
def test_our_cost_equals_the_ledger_to_the_nano_dollar(simulator, call, model, api):
    tokens = {"input_tokens": 101, "cached_tokens": 33, "cache_write_tokens": 11, "reasoning_tokens": 7}
    simulator.configure(key="made-up", reply="echo", price=Price(*RATES), **tokens)
    route, reply = call(api)
    assert (reply.finish, reply.text) == ("complete", "é")
    assert charge(route, reply, 10**9) == (simulator.ledger().models[model].billed, 0)


@pytest.mark.parametrize("api", get_args(wire.Api))
def test_attachments_are_billed_and_logprobs_spell_the_reply(simulator, call, api):
    simulator.configure(reply="echo")
    plain = call(api, asked=["Yes, é."])[1]
    files, listed = [PNG] if api == "ollama" else [PNG, PDF], None if api == "anthropic" else 3
    reply = call(api, asked=[*files, "Yes, é."], logprobs=listed)[1]
    assert reply.usage.input - plain.usage.input == sum(file.size // 4 for file in files)
    tokens = tuple(wire.TokenLogprob(token, 0, ((token, 0),)) for token in ("Yes", ",", " é", "."))
    assert (reply.text, plain.logprobs, reply.logprobs) == ("Yes, é.", None, listed and tokens)


@pytest.mark.parametrize("name", SIGNALS)
def test_each_vendors_signal_is_understood(simulator, call, name):
    signal = SIGNALS[name]
    simulator.configure(faults=[FaultRule(name)])
    assert call(PRESETS[signal.preset].api, signal.preset)[1].kind == signal.meaning
