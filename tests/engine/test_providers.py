"""What providers say about money, keys and settings, and the ways to reach them, through whole runs."""

import socket
import ssl
import subprocess
from itertools import takewhile

import pytest

import panelrun
from panelrun.providers.presets import PRESETS
from panelrun.simulator.faults import SIGNALS
from tests.engine.relay import Relay
from tests.lab import PRICE, nano, raw_records
from tests.operations.programs import program

KEY = "made-up-key-7c41e09b"
STOPS = {"out_of_money": "the account is out of money", "quota": "its daily quota is used up"}


def own_account(provider, name, preset):
    """Accounts are told apart by their address, and the simulator answers under any prefix."""
    url = provider.base_url(PRESETS[preset].api).replace(provider.url, f"{provider.url}/{name}")
    return {"preset": preset, "base_url": url, "limits": {"rpm": None}}


def model_at(endpoint, model_id, **rest):
    return {"endpoint": endpoint, "id": model_id, "price": PRICE, "max_billed_output": 32, **rest}


def test_each_signal_stops_its_own_account_or_is_retried_while_other_accounts_finish(lab):
    rules = {name: {"fault": name, "first": None if s.meaning in STOPS else 2} for name, s in SIGNALS.items()}
    behaviours = {name: {"faults": [rule]} for name, rule in rules.items()}
    provider = lab.simulator(models={**behaviours, "sibling": {"latency": 1}})
    endpoints = {name: own_account(provider, name, signal.preset) for name, signal in SIGNALS.items()}
    models = {name: model_at(name, name) for name in SIGNALS}
    models["sibling"] = model_at("openai_insufficient_quota", "sibling")
    study = lab.study(provider, 12, endpoints=endpoints, models=models)
    output = lab.panelrun("run", study, "--out", lab.out, expect=3)

    progress, ledger = panelrun.status(lab.out), provider.ledger()
    for name, signal in SIGNALS.items():
        if signal.meaning in STOPS:
            assert progress.calls["ask"][name] == {"not_sent": 12}, name
            assert ledger.models[name].requests <= 8
            assert any(name in reason and STOPS[signal.meaning] in reason for reason in progress.reasons), name
        else:
            assert (progress.calls["ask"][name], ledger.models[name].requests) == ({"ok": 12}, 14), name
    assert progress.calls["ask"]["sibling"]["not_sent"] >= 4
    assert "out of money" in output
    assert (nano(progress.billed_usd), progress.unconfirmed_usd) == (ledger.billed, 0)

    provider.configure(models={name: {"faults": [], "latency": 0} for name in models})
    assert panelrun.run(study, lab.out).progress.totals == {"ok": 12 * len(models)}


def test_an_account_that_is_out_of_money_for_batches_is_paused_with_nothing_reserved(lab):
    provider = lab.simulator()
    broke = (429, b'{"error": {"message": "No credit.", "type": "insufficient_quota", "code": "insufficient_quota"}}')
    with Relay(provider.port, meddle=lambda _, path: broke if path.endswith("/batches") else None) as relay:
        study = lab.study(provider, endpoint={"base_url": f"{relay.url}/v1", "batch": True})
        progress = panelrun.run(study, lab.out).progress
    assert "out of money" in progress.reasons[0]
    assert (progress.totals, progress.reserved_usd, progress.unconfirmed_usd) == ({"ok": 2, "not_sent": 8}, 0, 0)


def test_a_rejected_setting_is_unavailable_after_a_few_calls_in_every_format(lab):
    apis = ("openai-chat", "openai-responses", "anthropic", "gemini", "ollama")
    provider = lab.simulator(faults=[{"fault": "rejected_setting", "contains": "hot"}])
    endpoints = {f"at-{api}": {"api": api, "base_url": provider.base_url(api)} for api in apis}
    models = {api: model_at(f"at-{api}", api) for api in apis} | {"batched": model_at("at-gemini", "b", batch=True)}
    stages = {
        heat: {"items": "items.csv", "prompt": {"user": heat + " {{ item.text }}"}, "settings": {"temperature": value}}
        for heat, value in (("hot", 1.0), ("cold", 0.0))
    }
    stages["hot"]["samples"] = 50
    progress = panelrun.run(lab.study(provider, endpoints=endpoints, models=models, stages=stages), lab.out).progress
    assert progress.state == "finished"
    assert progress.calls["hot"] == {model: {"unavailable": 500} for model in models}
    assert progress.calls["cold"] == {model: {"ok": 10} for model in models}
    assert all(totals.by_status[400] <= 40 for totals in provider.ledger().models.values())


def test_a_key_that_a_401_echoes_is_in_no_file_output_redis_value_or_report(lab):
    provider, redis = lab.simulator(key="the-right-key"), lab.redis("--rdbcompression", "no")
    apis = ("openai-chat", "openai-responses", "anthropic", "gemini")
    endpoints = {f"at-{api}": {"api": api, "base_url": provider.base_url(api), "key_env": "LAB_KEY"} for api in apis}
    models = {api: model_at(f"at-{api}", api) for api in apis}
    echo = (401, b'{"error": {"message": "Incorrect API key provided: %b."}}' % KEY.encode())
    lenient = lab.simulator()
    with Relay(lenient.port, meddle=lambda _, path: echo if path.endswith("/files") else None) as relay:
        endpoints["front"] = {"api": "openai-chat", "base_url": f"{relay.url}/v1", "key_env": "LAB_KEY", "batch": True}
        study = lab.study(provider, endpoints=endpoints, models=models | {"batched": model_at("front", "batched")})
        command = ("run", study, "--out", lab.out, "--redis", redis.url)
        with socket.create_connection((redis.host, redis.port), timeout=30) as monitor, monitor.makefile("rb") as seen:
            monitor.sendall(b"MONITOR\r\n")
            assert seen.readline() == b"+OK\r\n"
            assert "the key was rejected" in lab.panelrun(*command, env={"LAB_KEY": KEY}, expect=3)
            redis.client.echo("the last command")
            commands = takewhile(lambda line: b"the last command" not in line, seen)
            (lab.folder / "redis-commands.log").write_bytes(b"".join(commands))
        redis.client.save()
        relay.meddle = None
        lab.panelrun(*command, env={"LAB_KEY": "the-right-key"})
    assert provider.ledger().keys[KEY] >= len(apis)
    assert any(record.get("redacted") for record in raw_records(lab.out))
    stored = {path.name: path.read_bytes() for path in lab.folder.rglob("*") if path.is_file()}
    assert {"dump.rdb", "report.html", "process-1.log"} <= stored.keys()
    assert b"Question" in stored["redis-commands.log"]
    assert [name for name, content in stored.items() if KEY.encode() in content or b"the-right-key" in content] == []


@pytest.fixture
def certificate(tmp_path):
    pem, key = tmp_path / "ca.pem", tmp_path / "ca.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=lab"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    command = [program("openssl"), *options.split(), *names, "-out", pem, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    return pem, context


def test_the_proxy_and_ca_variables_carry_live_calls_and_batches(lab, certificate, monkeypatch):
    (pem, tls), provider = certificate, lab.simulator()
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with Relay(provider.port, tls=tls) as front, Relay(front.server_port) as tunnel, Relay(provider.port) as proxy:
        urls = {"secure": f"{front.url}/v1", "plain": provider.base_url()}
        endpoints = {name: {"api": "openai-chat", "base_url": url, "attempts": 1} for name, url in urls.items()}
        models = {name: model_at(name, name, batch=True) for name in urls}
        study = lab.study(provider, 6, endpoints=endpoints, models=models)
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("HTTPS_PROXY", tunnel.url)
        distrusting = panelrun.run(study, lab.out).progress
        assert distrusting.calls["ask"] == {"plain": {"ok": 6}, "secure": {"not_sent": 6}}
        assert "certificate" in distrusting.reasons[0].lower()
        assert front.seen == []
        assert {("POST", f"{urls['plain']}{path}") for path in ("/chat/completions", "/batches")} <= set(proxy.seen)

        tunnel.seen.clear()
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert panelrun.run(study, lab.out).progress.totals == {"ok": 12}
    assert {("POST", "/v1/chat/completions"), ("POST", "/v1/batches")} <= set(front.seen)
    assert len(tunnel.seen) >= 3  # the pilot, the submission and a poll
    assert set(tunnel.seen) == {("CONNECT", f"127.0.0.1:{front.server_port}")}
