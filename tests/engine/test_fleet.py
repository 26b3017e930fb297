"""Separately started workers on a shared Redis."""

import asyncio
import json
import resource
import shutil
import signal
import subprocess
from functools import partial

import pytest
from arq import ArqRedis
from arq.jobs import Job, JobStatus

import panelrun
from panelrun.broker.jobs import queue_name
from panelrun.simulator.config import FaultRule, Limits
from tests.lab import PRICE, free_port, nano, raw_records, served, stored_replies, wait_for

KEY = "made-up-key-0123456789"


def test_a_worker_serves_two_runs_and_can_join_before_redis_is_up(lab):
    provider, redis = lab.simulator(log="digests"), lab.redis("--requirepass", "open sesame")
    url = redis.url.replace("//", "//:open%20sesame@")
    redis.kill()
    worker = lab.start("worker", "--redis", url)
    wait_for(lambda: "waiting: Redis at" in worker.output)
    redis.start()
    study = lab.study(provider, 100)
    runs = [lab.start("run", study, "--out", lab.folder / name, "--redis", url, "--workers", 0) for name in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    assert list(served(provider).values()) == [2] * 100
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert "sesame" not in worker.output + runs[0].output + (lab.folder / "a/live.json").read_text()
    assert "invalid" in lab.panelrun("worker", "--redis", url.replace("open", "shut"), expect=2)


def test_a_worker_sends_a_key_only_where_its_own_command_line_allows(lab):
    provider, redis = lab.simulator(key=KEY), lab.redis()
    study = lab.study(provider, 5, endpoint={"key_env": "LAB_KEY"})
    wary = lab.start("worker", "--redis", redis.url, env={"LAB_KEY": KEY})
    running = lab.start("run", study, "--out", lab.out, "--redis", redis.url, "--workers", 0)
    wait_for(lambda: "no worker can serve small" in running.output)
    assert f"--allow LAB_KEY={provider.url}" in wary.output
    assert provider.ledger().requests == 0
    assert KEY.encode() not in b"".join(filter(None, map(redis.client.dump, redis.client.keys())))

    lab.start("worker", "--redis", redis.url, "--allow", f"LAB_KEY={provider.url}", env={"LAB_KEY": KEY})
    assert running.wait() == 0
    assert provider.ledger().keys == {KEY: 5}


def test_a_worker_that_sees_another_copy_of_the_storage_claims_nothing(lab):
    provider, redis = lab.simulator(), lab.redis()
    lab.start("run", lab.study(provider), "--out", lab.out, "--redis", redis.url, "--workers", 0)
    wait_for(lambda: redis.client.keys("arq:job:*"))
    marker = lab.out / "live.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"token": "of an earlier scheduler"}))
    worker = lab.start("worker", "--redis", redis.url)
    wait_for(lambda: "not serving" in worker.output)
    assert provider.ledger().requests == 0


def test_arq_reads_our_jobs_and_vanished_ones_are_queued_again(lab):
    provider, redis = lab.simulator(latency=60), lab.redis()
    study = lab.study(provider, 5, endpoint={"limits": {"concurrency": 1}})
    lab.start("run", study, "--out", lab.out, "--redis", redis.url)
    wait_for(lambda: provider.ledger().requests)
    queue = queue_name(panelrun.status(lab.out).run_id, "small")
    (flying,) = (record["call"] for record in raw_records(lab.out))
    waiting = redis.client.zrange(queue, 0, 0)[0].decode()

    async def ask_arq():
        pool = ArqRedis.from_url(redis.url)
        jobs = [Job(job_id, pool, queue, _deserializer=json.loads) for job_id in (flying, waiting)]
        answers = [await job.status() for job in jobs], (await jobs[1].info()).function
        await pool.aclose()
        return answers

    assert asyncio.run(ask_arq()) == ([JobStatus.in_progress, JobStatus.queued], "send_call")
    assert b"j_complete=" in redis.client.get("arq:queue:health-check")
    redis.client.delete(queue)
    wait_for(lambda: redis.client.zcard(queue) == 4)
    assert provider.ledger().requests == 1


def test_jobs_whose_keys_expire_are_queued_again_from_the_plan(lab):
    provider, redis = lab.simulator(log="digests"), lab.redis()
    running = lab.start("run", lab.study(provider, 50), "--out", lab.out, "--redis", redis.url, "--workers", 0)
    redis.client.delete(*wait_for(lambda: redis.client.keys("arq:job:*")))
    lab.start("worker", "--redis", redis.url)
    assert running.wait() == 0
    assert list(served(provider).values()) == [1] * 50
    assert not redis.client.keys("arq:job:*") + redis.client.keys("arq:in-progress:*")


def test_replies_in_flight_survive_a_restart_of_redis_from_an_old_snapshot(lab):
    provider, redis = lab.simulator(latency=0.5, log="digests"), lab.redis()
    study = lab.study(provider, 250, endpoint={"limits": {"concurrency": 50}})
    running = lab.start("run", study, "--out", lab.out, "--redis", redis.url)
    wait_for(lambda: provider.ledger().requests > 10)
    redis.client.save()
    wait_for(lambda: provider.ledger().requests > 100 and provider.ledger().in_flight == 50)
    redis.kill()
    redis.start()
    assert running.wait() == 0, running.output
    assert list(served(provider).values()) == [1] * 250
    assert nano(lab.results()["spend"]["billed_usd"]) == provider.ledger().billed


def test_a_run_that_gives_up_on_redis_first_lets_its_calls_land(lab):
    provider, redis = lab.simulator(latency=2), lab.redis()
    running = lab.start("run", lab.study(provider, 100), "--out", lab.out, "--redis", redis.url)
    wait_for(lambda: provider.ledger().in_flight)
    redis.kill()
    running.signal(signal.SIGINT)  # which spares us its minute of patience
    assert running.wait() == 3
    assert len(stored_replies(lab.out)) == provider.ledger().requests


def test_a_run_whose_storage_fails_does_not_end_before_its_replies_are_stored(lab, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    def fill_disk(progress):
        if progress.in_flight:
            monkeypatch.setattr("panelrun.storage.store.Folder.write", full_disk)

    monkeypatch.setattr("panelrun.scheduler.loop.STORAGE_PATIENCE_S", 0)
    provider = lab.simulator(latency=3)
    outcome = panelrun.run(lab.study(provider, 100), lab.out, on_progress=fill_disk)
    assert "no space left" in outcome.progress.reasons[0]
    assert len(stored_replies(lab.out)) == provider.ledger().requests > 0


def test_a_frozen_workers_calls_go_to_another_and_its_late_replies_are_charged_but_not_counted(lab):
    provider, redis = lab.simulator(latency=0.5, reply="counter"), lab.redis()
    study = lab.study(provider, 8)
    command = ("run", study, "--out", lab.out, "--redis", redis.url, "--workers", 0, "--lease", 2)
    frozen, running = lab.start("worker", "--redis", redis.url), lab.start(*command)
    wait_for(lambda: provider.ledger().requests == 8)
    frozen.signal(signal.SIGSTOP)
    lab.start("worker", "--redis", redis.url)
    assert running.wait() == 0
    counted = lab.rows()
    assert sorted(int(row["text"]) for row in counted) == list(range(9, 17))
    assert lab.results()["spend"]["unconfirmed_usd"] > 0

    frozen.signal(signal.SIGCONT)
    wait_for(lambda: len(stored_replies(lab.out)) == 16)
    lab.panelrun(*command)
    assert lab.rows() == counted
    spend = lab.results()["spend"]
    assert (nano(spend["billed_usd"]), spend["unconfirmed_usd"]) == (provider.ledger().billed, 0)


def test_late_replies_that_land_just_before_the_seal_are_in_the_results(lab):
    provider, redis = lab.simulator(latency=1), lab.redis()
    workers = [lab.start("worker", "--redis", redis.url)]

    def freeze_then_thaw(progress):
        if progress.in_flight and len(workers) == 1:
            wait_for(lambda: provider.ledger().requests == 1)
            workers[0].signal(signal.SIGSTOP)
            workers.append(lab.start("worker", "--redis", redis.url))
        elif progress.state == "finished":
            workers[0].signal(signal.SIGCONT)
            wait_for(lambda: len(stored_replies(lab.out)) == provider.ledger().requests)

    panelrun.run(lab.study(provider, 1), lab.out, redis=redis.url, workers=0, lease=2, on_progress=freeze_then_thaw)
    spend = lab.results()["spend"]
    assert (nano(spend["billed_usd"]), spend["unconfirmed_usd"]) == (provider.ledger().billed, 0)
    panelrun.verify(lab.out)


def test_two_runs_and_their_workers_share_one_accounts_limits(lab):
    limits = Limits(tpm=240_000, concurrency=6, headers=False)
    provider, redis = lab.simulator(latency=0.02, limits=limits, input_tokens=20), lab.redis()
    study = lab.study(provider, 100, endpoint={"limits": {"tpm": 240_000, "concurrency": 6}})
    runs = [lab.start("run", study, "--out", lab.folder / name, "--redis", redis.url, "--workers", 2) for name in "ab"]
    assert [run.wait() for run in runs] == [0, 0]
    assert provider.ledger().by_status == {200: 200}


def test_a_dead_schedulers_run_keeps_no_share_of_a_worker(lab):
    abandoned, provider, redis = lab.simulator(latency=0.1), lab.simulator(latency=0.3), lab.redis()
    lab.start("worker", "--redis", redis.url, "--concurrency", 8)
    options = "--redis", redis.url, "--workers", 0
    first = lab.start("run", lab.study(abandoned, 1000), "--out", lab.folder / "dead", *options, "--lease", 1)
    wait_for(lambda: abandoned.ledger().requests)
    first.kill()
    lab.panelrun("run", lab.study(provider, 40), "--out", lab.out, *options)
    assert provider.ledger().peak_concurrency == 8


@pytest.mark.parametrize("spelling", ["seconds", "date", "ms", "message"])
@pytest.mark.slow_except(0, 3)
def test_nothing_is_sent_while_the_provider_has_asked_for_a_wait(lab, spelling):
    throttle = FaultRule("rate_limited", first=1, retry_after=2)
    provider = lab.simulator(faults=(throttle,), retry_after=spelling, log="digests")
    study = lab.study(provider, 3, endpoint={"attempts": 1, "limits": {"concurrency": 1, "rpm": 600}})
    assert panelrun.run(study, lab.out).progress.totals == {"ok": 3}
    throttled, following, *_ = provider.requests()
    assert following.at - throttled.at >= (1 if spelling == "date" else 2)  # a date has whole seconds


@pytest.mark.slow
def test_a_provider_that_refuses_each_call_once_gets_every_call_through(lab):
    provider = lab.simulator(faults=(FaultRule("rate_limited", first=1, per_body=True, retry_after=0),))
    lab.panelrun("run", lab.study(provider, 60, endpoint={"attempts": 1}), "--out", lab.out)
    assert provider.ledger().by_status == {200: 60, 429: 60}


def test_an_undeclared_limit_loses_no_call_and_holds_no_other_provider_back(lab):
    slow, quick = lab.simulator(limits=Limits(rpm=3000, headers=False)), lab.simulator()
    endpoints = {"slow": slow, "quick": quick}
    study = lab.study(
        slow,
        250,
        endpoints={name: {"api": "openai-chat", "base_url": each.base_url()} for name, each in endpoints.items()},
        models={name: {"endpoint": name, "id": "small", "price": PRICE} for name in endpoints},
    )
    assert panelrun.run(study, lab.out).progress.totals == {"ok": 500}
    assert slow.ledger().by_status[429] > 0
    assert quick.ledger().last_request_at < slow.ledger().last_request_at


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_redis_over_tls(lab):
    key, certificate, port = lab.folder / "key.pem", lab.folder / "cert.pem", free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    try:
        lab.redis(*tls)
    except ChildProcessError:
        pytest.skip("this Redis was built without TLS")
    study, url = lab.study(lab.simulator()), f"rediss://127.0.0.1:{port}"
    with pytest.raises(panelrun.InputError, match="certificate"):
        panelrun.run(study, lab.out, redis=url)
    assert panelrun.run(study, lab.out, redis=f"{url}?ssl_ca_certs={certificate}").finished


def test_a_worker_that_cannot_write_to_the_run_gives_its_calls_back(lab):
    provider, redis = lab.simulator(log="digests"), lab.redis()
    running = lab.start("run", lab.study(provider), "--out", lab.out, "--redis", redis.url, "--workers", 0)
    forbid_writing = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
    lab.start("worker", "--redis", redis.url, preexec_fn=forbid_writing, env={"PYTHONDONTWRITEBYTECODE": "1"})
    wait_for(lambda: list(lab.out.glob("raw/*/*")))  # it has claimed calls, and tried to store their intents
    lab.start("worker", "--redis", redis.url)
    assert running.wait(60) == 0
    assert list(served(provider).values()) == [1] * 10
    assert lab.results()["spend"]["unconfirmed_usd"] == 0


def test_a_killed_workers_calls_go_to_another_however_long_a_call_may_take(lab):
    provider, redis = lab.simulator(latency=3000), lab.redis()
    study = lab.study(provider, 5, endpoint={"timeout": 3600, "attempts": 1})
    doomed = lab.start("worker", "--redis", redis.url)
    running = lab.start("run", study, "--out", lab.out, "--redis", redis.url, "--workers", 0, "--lease", 2)
    wait_for(lambda: provider.ledger().requests == 5)
    provider.configure(latency=0)
    lab.start("worker", "--redis", redis.url)
    doomed.kill()
    assert running.wait() == 0
    assert [row["status"] for row in lab.rows()] == ["ok"] * 5
    assert provider.ledger().requests == 10
    assert nano(lab.results()["spend"]["unconfirmed_usd"]) == nano(panelrun.plan(study).worst_usd)


@pytest.mark.parametrize("limits", [{"input_tpm": 60_000}, {"output_tpm": 96_000}])
def test_input_and_output_limits_are_each_kept(lab, limits):
    provider = lab.simulator(limits=Limits(**limits, headers=False), input_tokens=20)
    study = lab.study(provider, 100, endpoint={"limits": limits})  # 50 calls a second, with `max_tokens` reserved
    assert panelrun.run(study, lab.out).finished
    assert provider.ledger().by_status == {200: 100}
