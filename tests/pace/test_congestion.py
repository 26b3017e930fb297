"""The window finds what a server can take, on simulated time."""

import pytest

from tests.pace.simulated_time import Played, Server, heavy_tailed, http

FLOOR = {
    "gates": {"floor": {"stage": "ask", "min_ok_share": 0.8}},
    "estimates": {"score": {"method": "mean", "table": "ask", "value": "score", "gates": ["floor"]}},
}


@pytest.mark.parametrize("study", [{}, FLOOR])
@pytest.mark.parametrize(
    ("known", "round_trips"), [({}, 4), ({"hosted": True}, 2), ({"hosted": True, "smoked": True}, 1)]
)
def test_300_slow_calls_take_a_few_round_trips(tmp_path, study, known, round_trips):
    run = Played(tmp_path, Server(lambda *_: 15), 300, **known, **study)
    assert run.seconds // 15 == round_trips


def test_replies_that_take_most_of_the_timeout_still_reach_the_full_pace(tmp_path):
    run = Played(tmp_path, Server(lambda *_: 500), 1500, tick=10)
    assert run.most_in_flight() > 700


@pytest.mark.parametrize(("slots", "calls", "seed"), [(8, 1500, 0), (8, 1500, 1), (64, 3000, 0)])
def test_a_server_that_queues_is_kept_full_and_inside_its_gateways_timeout(tmp_path, slots, calls, seed):
    run = Played(tmp_path, Server(slots=slots, gateway_s=60), calls, tick=0.5, seed=seed)
    assert (run.statuses, run.faults) == ({"ok": calls}, {})
    assert run.seconds < calls * 6.33 / slots + 45


@pytest.mark.parametrize(("slots", "gateway_s", "price"), [(1, 60, 0), (8, 30, 1)])
def test_timeouts_shorten_the_queue(tmp_path, slots, gateway_s, price):
    run = Played(tmp_path, Server(slots=slots, gateway_s=gateway_s), 300, tick=0.5, price=price)
    assert run.statuses == {"ok": 300}
    assert 0 < run.faults["http_504"] < 300 / slots


def test_a_provider_that_slows_down_by_itself_is_not_taken_for_a_queue(tmp_path):
    server = Server(lambda draw, now: heavy_tailed(draw, now) * (1 if now < 25 else 6))
    run = Played(tmp_path, server, 5000, tick=1)
    assert run.most_in_flight(150) > 700


def test_a_server_that_sheds_load_is_kept_full_and_retries_keep_to_the_window(tmp_path):
    run = Played(tmp_path, Server(slots=16, sheds=True), 600)
    assert run.statuses == {"ok": 600}
    assert run.seconds < 1.2 * 600 * 6.33 / 16 + 20
    assert run.faults["http_503"] < 3 * 600


@pytest.mark.parametrize("text", [lambda draw, _: "x1"[draw.random() < 0.45], lambda _, seconds: "x1"[seconds < 4.3]])
def test_a_doomed_run_costs_under_a_tenth_even_if_its_good_replies_come_first(tmp_path, text):
    run = Played(tmp_path, Server(text=text), 3000, hosted=True, **FLOOR)
    assert run.floors.paused and len(run.sent) < 300


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        (lambda draw, now, call: call.trial % 20 == 0 and (60, http(504)), 300),
        (lambda draw, now, call: draw.random() < 0.12 and (8, http(504)), 150),
        (lambda draw, now, call: 10 < now < 40 and (10, http(504)), 200),
    ],
    ids=["long items", "at random", "an outage"],
)
def test_timeouts_that_no_queue_caused_leave_the_pace_alone(tmp_path, fault, seconds):
    assert Played(tmp_path, Server(fault=fault), 2500, tick=0.5).seconds < seconds
