"""Long calls, end to end: what is sent and stored, what a broken stream costs, and a worker that is frozen."""

import json
import signal
import time

import pytest

import panelrun
from panelrun.errors import InputError
from panelrun.simulator.config import FaultRule
from panelrun.study.load import load_study
from tests.lab import PRICE, nano, raw_records, served, stored_replies, wait_for
from tests.providers.samples import APIS


@pytest.mark.slow
def test_every_api_streams_and_broken_streams_are_bought_again_and_stay_charged(lab):
    faults = [FaultRule(fault, first=1) for fault in ("drop", "error_in_200", "no_choices")]
    provider = lab.simulator(reply="echo", log="bodies", models={api: {"faults": faults} for api in APIS})
    endpoints = {api: {"api": api, "base_url": provider.base_url(api), "stream": True} for api in APIS}
    del endpoints["anthropic"]["stream"], endpoints["gemini"]["stream"]
    study = lab.study(
        provider,
        3,
        endpoints=endpoints,
        models={api: {"endpoint": api, "id": api, "price": PRICE} for api in APIS},
        settings={"max_tokens": 40_000},
        stage={"prompt": {"system": "Long. " * 300, "user": "{{ item.text }}"}},
        cap=100,
    )
    panelrun.run(study, lab.out)
    assert sorted((row["model"], row["text"]) for row in lab.rows()) == [
        (api, f"Question {number}.") for api in sorted(APIS) for number in range(3)
    ]
    requests, spend = provider.requests(), lab.results()["spend"]
    assert nano(spend["billed_usd"]) == sum(request.billed for request in requests if not request.fault)
    assert spend["unconfirmed_usd"] == pytest.approx(15 * 40_000 * 2e-6, rel=0.05)
    assert {call.request.encode() for call in panelrun.show(lab.out, limit=99)} == {
        request.body for request in requests
    }
    assert {request.headers["connection"] for request in requests} == {"close"}
    assert all(record["body"].count("\n") > 1 for record in stored_replies(lab.out) if "error" not in record)
    panelrun.verify(lab.out)


@pytest.mark.slow
def test_a_run_begun_unstreamed_resumes_streamed_and_batch_lines_never_stream(lab):
    provider = lab.simulator(log="bodies", faults=[FaultRule("out_of_money", after=3)])
    endpoint = {"api": "anthropic", "base_url": provider.base_url("anthropic")}
    shared = {"items": 8, "settings": {"max_tokens": 64_000}, "cap": 100}
    lab.panelrun(
        "run", lab.study(provider, endpoint=endpoint | {"stream": False}, **shared), "--out", lab.out, expect=3
    )
    provider.configure(faults=[])
    panelrun.run(lab.study(provider, endpoint=endpoint, **shared), lab.out)
    assert [b'"stream":true' in each.body for each in provider.requests() if each.billed] == [False] * 3 + [True] * 5
    panelrun.verify(lab.out)
    panelrun.run(lab.study(provider, endpoint=endpoint | {"batch": True}, **shared), lab.folder / "batched")
    before, shared["settings"]["extra"] = len(provider.requests()), {"stream": False}
    panelrun.run(lab.study(provider, endpoint=endpoint, **shared), lab.folder / "declined")
    assert [each.body.endswith(b',"stream":false}') for each in provider.requests()[before:]] == [True] * 8
    lines = [json.loads(each.body) for each in provider.requests() if each.custom_id]
    assert lines and not any("stream" in line for line in lines)


@pytest.mark.slow
def test_a_worker_frozen_past_its_timeout_reads_what_has_arrived(lab):
    # Far more than a socket holds, so most of each reply can only come once the worker is reading again.
    provider, redis = lab.simulator(latency=1, pad_to=8 << 20, output_tokens=9, log="digests"), lab.redis()
    endpoint = {"api": "openai-chat", "base_url": provider.base_url(), "timeout": 2}
    study = lab.study(
        provider,
        1,
        endpoints={"plain": endpoint, "streamed": endpoint | {"stream": True}},
        models={name: {"endpoint": name, "id": name, "price": PRICE} for name in ("plain", "streamed")},
    )
    worker = lab.start("worker", "--redis", redis.url)
    running = lab.start("run", study, "--out", lab.out, "--redis", redis.url, "--workers", 0)
    wait_for(lambda: provider.ledger().requests == 2)
    worker.signal(signal.SIGSTOP)
    time.sleep(2.5)
    worker.signal(signal.SIGCONT)
    assert running.wait() == 0
    outcomes = [record for record in raw_records(lab.out) if record["kind"] == "outcome"]
    assert [(each.get("error"), each["seconds"] > 2) for each in outcomes] == [(None, True)] * 2
    assert list(served(provider).values()) == [1, 1] and lab.results()["spend"]["unconfirmed_usd"] == 0


@pytest.mark.parametrize(
    ("written", "max_tokens", "timeout"), [(None, 99, 600), (None, 64_000, 1800), (30, 64_000, 30)]
)
def test_the_default_timeout_has_room_for_the_longest_reply(lab, written, max_tokens, timeout):
    overrides = [{"when": {"length": "long"}, "settings": {"max_tokens": max_tokens}}]
    stage = {"factors": {"length": ["short", "long"]}, "overrides": overrides}
    study = lab.study(_Nowhere, endpoint={"timeout": written}, stage=stage)
    assert load_study(study).route("small").timeout == timeout


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("command", [panelrun.run, lambda study, out: panelrun.smoke(study), panelrun.probe])
def test_a_socks_proxy_is_refused_alike_before_any_call(lab, monkeypatch, command, batch):
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ALL_PROXY", "socks5://me:hunter2@127.0.0.1:9")
    with pytest.raises(InputError, match=r"^ALL_PROXY: a socks5:// proxy is not supported; [^@]*NO_PROXY$"):
        command(lab.study(_Nowhere, endpoint={"batch": batch}), out=lab.out)
    assert not lab.out.exists()


class _Nowhere:
    @staticmethod
    def base_url():
        return "http://127.0.0.1:9/v1"
