import json
import os
import signal
import socket
import subprocess
import sys
import time
from email.utils import parsedate_to_datetime
from random import Random
from statistics import mean, median

import httpx
import psutil
import pytest

from panelrun.errors import InputError
from panelrun.simulator.config import Behaviour, FaultRule, Limits, Price, SimulatorConfig
from panelrun.simulator.faults import FAULT_NAMES, SIGNALS, Faults
from panelrun.simulator.process import Simulator
from panelrun.simulator.replies import writing_seconds


@pytest.fixture
def ask(simulator, http, model):
    def ask(text="hello", *, model=model, headers=None, timeout=10, **settings):
        body = {"model": model, "messages": [{"role": "user", "content": text}], **settings}
        return http.post(f"{simulator.base_url()}/chat/completions", json=body, headers=headers, timeout=timeout)

    return ask


def text_of(response):
    return response.json()["choices"][0]["message"]["content"]


def raw_request(model, text="hello"):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": text}]}).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("behaviour", "nano"),
    [
        ({"price": Price(0, 10), "output_tokens": 100, "reasoning_tokens": 900}, 10_000_000),
        ({"price": Price(1, 0, cache_read=0.1), "input_tokens": 1000, "cached_tokens": 800}, 280_000),
        ({"price": Price(1, 0, cache_write=1.25), "input_tokens": 1000, "cache_write_tokens": 800}, 1_200_000),
        ({"price": Price(1, 2, above=((100, Price(5, 10)),)), "input_tokens": 100, "output_tokens": 1}, 102_000),
        ({"price": Price(1, 2, above=((100, Price(5, 10)),)), "input_tokens": 101, "output_tokens": 1}, 515_000),
    ],
)
def test_the_ledger_prices_each_kind_of_token(simulator, ask, model, behaviour, nano):
    simulator.configure(stated_cost="usd", **behaviour)
    assert ask().json()["usage"]["cost"] == nano / 1e9
    assert simulator.ledger().models[model].billed == nano


def test_output_never_passes_the_cap_unless_told_to_overbill(simulator, ask):
    simulator.configure(text="abcd" * 10)
    assert text_of(ask(max_tokens=10)) == "abcd" * 10
    cut = ask(max_tokens=3)
    assert (text_of(cut), cut.json()["choices"][0]["finish_reason"]) == ("abcd" * 3, "length")
    assert cut.json()["usage"]["completion_tokens"] == 3
    simulator.configure(overbilled_tokens=500, reasoning_beside=True)
    usage = ask(max_tokens=3).json()["usage"]
    assert (usage["completion_tokens"], usage["total_tokens"] - usage["prompt_tokens"]) == (3, 503)


def test_every_reply_has_its_own_id_and_is_logged(simulator, ask, model):
    simulator.configure(reply="counter")
    responses = [ask() for _ in range(5)]
    assert len({text_of(response) for response in responses}) == 5
    logged = [entry for entry in simulator.requests() if entry.model == model]
    assert len({entry.reply_id for entry in logged}) == 5
    assert [entry.reply_id for entry in logged] == [response.json()["id"] for response in responses]
    assert logged[0].body == responses[0].request.content


def test_a_wrong_key_is_echoed_and_not_billed(simulator, ask, model):
    simulator.configure(key="right")
    refused = ask(headers={"authorization": "Bearer made-up"})
    assert (refused.status_code, "made-up" in refused.text) == (401, True)
    assert simulator.ledger().models[model].billed == 0
    assert ask(headers={"api-key": "right"}).status_code == 200
    assert {"made-up", "right"} <= set(simulator.ledger().keys)


def test_clients_that_hang_up_are_billed_and_free_their_slots(simulator, ask, model):
    simulator.configure(latency=999, input_tokens=1, output_tokens=1, models={model: {"limits": {"concurrency": 50}}})
    connections = [socket.create_connection((simulator.host, simulator.port)) for _ in range(50)]
    for connection in connections:
        connection.sendall(raw_request(model))
    wait_until(lambda: simulator.ledger().in_flight == 50)
    assert ask().status_code == 429
    for connection in connections:
        connection.close()
    wait_until(lambda: simulator.ledger().in_flight == 0)
    totals = simulator.ledger().models[model]
    assert (totals.billed, totals.hung_up, totals.peak_concurrency) == (50 * 3000, 50, 50)


def test_a_server_with_slots_still_works_on_a_request_whose_client_has_gone(simulator, ask, model):
    simulator.configure(latency=0.2, slots=1, input_tokens=1, output_tokens=1)
    with socket.create_connection((simulator.host, simulator.port)) as connection:
        connection.sendall(raw_request(model))
    wait_until(lambda: model in simulator.ledger().models)
    assert ask().status_code == 200
    totals = simulator.ledger().models[model]
    assert (totals.billed, totals.hung_up, totals.delivered) == (2 * 3000, 1, 1)
    assert (totals.work_seconds, totals.delivered_seconds) == (0.4, 0.2)
    assert 0 < totals.slot_use(1) < 0.51


def test_an_error_can_come_late_under_another_status_and_be_billed(simulator, ask, model):
    late = FaultRule("server_error", status=504, delay=0.05, billed=True, first=1)
    faults = [late, FaultRule("overloaded", status=529, first=1)]
    simulator.configure(faults=faults, input_tokens=1, output_tokens=1, models={model: {"limits": {"rpm": 6000}}})
    first = ask()
    assert (first.status_code, first.elapsed.total_seconds() >= 0.05, ask().status_code) == (504, True, 529)
    totals = simulator.ledger().models[model]
    assert (totals.by_status, totals.billed, totals.peak_concurrency) == ({504: 1, 529: 1}, 3000, 1)
    assert (totals.delivered, totals.in_flight, totals.limit_use) == (0, 0, {})
    ask(), ask()
    assert simulator.ledger().models[model].limit_use["requests"] > 0


def test_a_fault_can_hold_for_a_span_of_time():
    clock = iter(range(20))
    faults = Faults((FaultRule("overloaded", after=2, after_seconds=3, seconds=4),), "", clock.__next__)
    assert [number for number in range(20) if faults.strike(None, b"")] == [5, 6, 7, 8]  # one request a second


def test_latency_and_length_can_vary_as_real_replies_do(simulator, ask):
    random = Random(0)
    drawn = [writing_seconds(Behaviour(latency=2, jitter=18, heavy_tail=True), random) for _ in range(20_000)]
    assert (min(drawn), median(drawn), mean(drawn), max(drawn)) == pytest.approx((2, 4.62, 6.32, 20), rel=0.02)
    simulator.configure(output_tokens=10, output_jitter=2)
    assert {ask().json()["usage"]["completion_tokens"] for _ in range(40)} == {10, 11, 12}


def test_pipelined_requests_are_answered_in_order(simulator, model):
    simulator.configure(reply="echo", models={model: {"latency": 0.02}})
    with socket.create_connection((simulator.host, simulator.port), timeout=10) as connection:
        connection.sendall(raw_request(model, "slow") + raw_request("other", "fast"))
        received = b""
        while b'"fast"' not in received:
            received += connection.recv(65536)
    assert received.index(b'"slow"') < received.index(b'"fast"')


def test_fault_rules_strike_in_order_by_count_text_and_body(simulator, ask):
    simulator.configure(faults=[FaultRule("error_in_200", first=1), FaultRule("no_choices", first=1)])
    assert [{"error", "choices"} & set(ask().json()) for _ in range(3)] == [{"error"}, set(), {"choices"}]
    simulator.configure(faults=[FaultRule("bad_request", contains="rude"), FaultRule("out_of_money", after=1)])
    assert [ask(text).status_code for text in ("so rude", "a", "b")] == [400, 200, 429]
    simulator.configure(faults=[FaultRule("server_error", first=1, per_body=True)])
    assert [ask(text).status_code for text in "abab"] == [500, 500, 200, 200]


def test_a_fault_rate_is_seeded(simulator, ask):
    def statuses(seed):
        simulator.configure(faults=[])
        simulator.configure(faults=[FaultRule("server_error", rate=0.5)], seed=seed)
        return [ask().status_code for _ in range(20)]

    assert statuses(1) == statuses(1) != statuses(2)


def test_every_fault_changes_what_the_client_sees(simulator, ask):
    def seen():
        try:
            response = ask(timeout=0.1 if fault == "stall" else 10)
        except httpx.TransportError as error:
            return type(error)
        try:
            reply = response.json()
        except ValueError:
            return response.content
        return response.status_code, {key: value for key, value in reply.items() if key not in ("id", "created")}

    fault = None
    plain = seen()
    assert plain == seen()
    for fault in set(FAULT_NAMES) - {"drip", "endless"}:
        simulator.configure(faults=[FaultRule(fault)])
        spoilt = seen()
        assert spoilt != plain, fault
        assert "The simulator failed" not in str(spoilt), fault
        assert fault not in SIGNALS or spoilt[0] == SIGNALS[fault].status


def test_spoilt_bytes_arrive_as_written(simulator, ask):
    simulator.configure(faults=[FaultRule("lone_surrogate")])
    assert text_of(ask()) == "OK\ud83d"
    simulator.configure(faults=[FaultRule("scripted", status=418, headers={"X-Tea": "yes"}, body=b"\xff\n")])
    response = ask()
    assert (response.status_code, response.headers["x-tea"], response.content) == (418, "yes", b"\xff\n")


@pytest.mark.parametrize(("fault", "wanted"), [("drip", 5), ("endless", 2_000_000)])
def test_slow_and_endless_bodies_end_with_the_connection(simulator, http, model, fault, wanted):
    simulator.configure(faults=[FaultRule(fault)], drip_seconds=0.01, pad_to=10_000)
    body = {"model": model, "messages": [{"role": "user", "content": "x"}]}
    with http.stream("POST", f"{simulator.base_url()}/chat/completions", json=body) as response:
        chunks, received = response.iter_bytes(), 0
        while received < wanted:
            received += len(next(chunks))
        assert simulator.ledger().models[model].in_flight == 1
    wait_until(lambda: simulator.ledger().models[model].hung_up == 1)


@pytest.mark.parametrize(
    ("spelling", "read", "expected"),
    [
        ("seconds", lambda r: r.headers["retry-after"], "8"),
        ("fraction", lambda r: r.headers["retry-after"], "7.5"),
        ("date", lambda r: parsedate_to_datetime(r.headers["retry-after"]).tzname(), "UTC"),
        ("ms", lambda r: r.headers["retry-after-ms"], "7500"),
        ("x-ms", lambda r: r.headers["x-ms-retry-after-ms"], "7500"),
        ("message", lambda r: r.json()["error"]["message"].endswith("try again in 7.5s."), True),
        ("retry_info", lambda r: r.json()["error"]["details"][0]["retryDelay"], "7.5s"),
        (None, lambda r: [name for name in r.headers if "retry" in name], []),
    ],
)
def test_a_wait_is_spelt_as_configured(simulator, ask, spelling, read, expected):
    simulator.configure(faults=[FaultRule("rate_limited", retry_after=7.5)], retry_after=spelling)
    assert read(ask()) == expected


def test_an_account_limit_covers_all_models_and_a_model_limit_only_its_own(simulator, ask, model):
    simulator.configure(
        limits=Limits(rpm=3, kind="sliding_window"), models={model: {"limits": Limits(rpm=1, headers=False)}}
    )
    responses = [ask(), ask(), ask(model="b"), ask(model="c"), ask(model="d")]
    assert [response.status_code for response in responses] == [200, 429, 200, 200, 429]
    assert [response.headers["x-ratelimit-remaining-requests"] for response in responses] == ["2", "2", "1", "0", "0"]
    simulator.configure(text="changing something else does not refill it")
    assert ask(model="d").status_code == 429


def test_a_model_can_be_changed_and_delisted_while_running(simulator, http, ask, model):
    def catalogue():
        return {row["id"]: row["pricing"] for row in http.get(f"{simulator.base_url()}/models").json()["data"]}

    simulator.configure(models={model: {"price": Price(0.15, 10)}})
    simulator.configure(models={model: {"served_model": "new", "served_by": "host", "fingerprint": "f"}})
    reply = ask().json()
    assert (reply["model"], reply["provider"], reply["system_fingerprint"]) == ("new", "host", "f")
    assert catalogue()[model] == {"prompt": "0.00000015", "completion": "0.00001"}
    simulator.configure(models={model: {"listed": False}})
    assert (ask().status_code, model in catalogue()) == (404, False)


def test_a_mistake_in_the_config_is_named_and_changes_nothing(simulator, ask):
    with pytest.raises(InputError, match="did you mean 'stall'"):
        simulator.configure(text="changed", faults=[FaultRule("stal")])
    with pytest.raises(InputError, match="latncy"):
        simulator.configure(text="changed", models={"m": {"latncy": 1}})
    assert text_of(ask()) == "OK"
    with (
        pytest.raises(InputError, match="did you mean 'stall'"),
        Simulator(SimulatorConfig(faults=(FaultRule("stal"),))),
    ):
        pass


def test_bad_requests_are_refused_unbilled(simulator, http, ask):
    billed = simulator.ledger().billed
    assert ask(max_tokens=0).status_code == ask(messages=[]).status_code == 400
    assert http.post(f"{simulator.base_url()}/chat/completions", content=b"\xff").status_code == 400
    assert http.get(f"{simulator.url}/nothing").status_code == 404
    assert simulator.ledger().billed == billed


def test_it_outlives_a_ctrl_c_but_not_its_parent():
    program = (
        "import os, signal, sys\n"
        "from panelrun.simulator.process import Simulator\n"
        "signal.signal(signal.SIGINT, lambda *_: os.write(1, b'%d\\n' % simulator.ledger().requests))\n"
        "with Simulator() as simulator:\n"
        "    print(simulator.pid, flush=True)\n"
        "    sys.stdin.read()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == b"0\n"
        parent.kill()

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(ended)
