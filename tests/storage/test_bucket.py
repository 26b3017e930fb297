"""Runs in a bucket, on a real SeaweedFS."""

import secrets
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

import panelrun
from panelrun.storage import bucket
from panelrun.storage.attempts import Outcome, read_raw
from panelrun.storage.bucket import Bucket
from panelrun.storage.log import LogWriter
from panelrun.storage.pieces import Piece, PieceReader, StoredPieces
from panelrun.storage.seal import seal_segments, segment_sizes
from tests.engine.relay import Relay
from tests.lab import free_port, nano, served, wait_for
from tests.operations.programs import fetch, program
from tests.storage.seaweed import BUCKET, SECRET_KEY, Seaweed


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program("weed")
    with Seaweed(tmp_path_factory.mktemp("seaweed")) as started:
        yield started


@pytest.fixture
def out(server, monkeypatch):
    """A new address in the bucket. This process and those that it starts can reach no other server."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def front(server, out, monkeypatch):
    """Every request to the bucket passes through this."""
    with Relay(server.port) as relay:
        point_at(monkeypatch, relay.url)
        yield relay


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(bucket, "BEAT_S", 0.1)
    monkeypatch.setattr(bucket, "STALE_S", 3.0)


def point_at(monkeypatch, url):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, url)


def is_in_doubt(lock):
    try:
        lock.is_held()
    except OSError:
        return True
    return False


def test_long_text_is_stored_once_in_a_bucket_and_a_piece_that_is_gone_is_no_outage(lab, out):
    provider, rubric = lab.simulator(log="digests"), "Be fair. " * 200
    study = lab.study(provider, 40, stage={"prompt": {"user": rubric + "{{ item.text }}"}})
    assert panelrun.run(study, out).progress.totals == {"ok": 40}
    assert panelrun.verify(out).requests == len(served(provider)) == 40
    assert rubric + "Question 3." in panelrun.show(out, item="i3")[0].request

    store = Bucket(out)
    ((name, size),) = (each for each in segment_sizes(store).items() if each[0].startswith("pieces/"))
    assert size < 2000
    StoredPieces(store).add([piece := Piece.of(rubric.strip().encode())])
    assert (piece.place[0], len(PieceReader(store).read([piece]))) == (name, 1)
    store.write(name, b"{")
    assert PieceReader(Bucket(out)).read([piece]) == {}
    store.delete(name)
    assert PieceReader(Bucket(out)).read([piece]) == {}


def test_every_command_takes_a_run_in_a_bucket(lab, out):
    estimates = {"mean": {"method": "mean", "table": "ask", "where": "status = 'ok'", "value": "text"}}
    provider = lab.simulator(text="7")
    study, out = lab.study(provider, 6, estimates=estimates), f"{out}/pilot #2, café?"
    panelrun.register(study)
    assert f"{out}/report.html" in lab.panelrun("run", study, "--out", f"{out}/")
    assert panelrun.run(study, lab.out).finished

    assert panelrun.status(out).totals == {"ok": 6}
    (shown,) = panelrun.show(out, item="i3")
    assert "Question 3." in bytes(shown.attempts[0].intent.request).decode()
    assert [row["text"] for row in lab.rows(run=out)] == ["7"] * 6
    assert panelrun.analyze(out).estimates["mean"].rows[0]["estimate"] == 7
    fingerprint = panelrun.verify(out).fingerprint
    assert panelrun.compare(out, lab.out).old.id == panelrun.status(out).run_id
    with panelrun.browse(out) as viewer:
        assert "i3" in fetch(viewer.url)
    assert provider.ledger().requests == 12
    with pytest.raises(panelrun.InputError, match="no run here"):
        panelrun.status(out.replace("#2", "#3"))

    store, copy = Bucket(out), lab.folder / "copy"
    for entry in store._objects.list().collect():  # as `aws s3 sync` would
        (copy / entry["path"]).parent.mkdir(parents=True, exist_ok=True)
        (copy / entry["path"]).write_bytes(content := store.read(entry["path"]))
        assert SECRET_KEY.encode() not in content
    assert panelrun.verify(copy).fingerprint == fingerprint
    assert panelrun.run(study, copy).finished

    segment = shown.attempts[0].intent.log
    store.write(name := f"raw/{segment}/00000001.jsonl", store.read(name).replace(b"Question", b"Qwestion"))
    with pytest.raises(panelrun.DamagedRunError, match=name):
        panelrun.verify(out)


def test_a_killed_run_resumes_and_repeats_only_the_calls_in_flight(lab, out, monkeypatch):
    provider = lab.simulator(latency=0.05)
    study = lab.study(provider, 80, endpoint={"limits": {"concurrency": 20}})
    running = lab.start("run", study, "--out", out)
    wait_for(lambda: provider.ledger().requests > 30)
    workers = psutil.Process(running.popen.pid).children()
    running.kill()
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
    kept = sum(isinstance(each, Outcome) and each.status == 200 for each in read_raw(Bucket(out), {}))
    before = provider.ledger().requests

    with monkeypatch.context() as impatient:
        impatient.setattr(bucket, "STALE_S", 0.5)
        with Bucket(out).lock():  # spares this test the wait for the dead scheduler's lease
            pass
    progress = panelrun.run(study, out).progress
    assert progress.totals == {"ok": 80}
    assert provider.ledger().requests - before == 80 - kept
    assert nano(progress.billed_usd) <= provider.ledger().billed <= nano(progress.billed_usd + progress.unconfirmed_usd)


def test_workers_need_only_the_bucket_and_a_second_scheduler_is_refused(lab, out, front):
    provider, redis = lab.simulator(latency=0.05, log="digests"), lab.redis()
    study = lab.study(provider, 100, endpoint={"limits": {"rpm": 6000}})
    locked_out = lab.start("worker", "--redis", redis.url, env={"AWS_SECRET_ACCESS_KEY": "made-up-and-wrong"})
    running = lab.start("run", study, "--out", out, "--redis", redis.url, "--workers", 0)
    wait_for(lambda: "AWS_SECRET_ACCESS_KEY" in locked_out.output)
    with pytest.raises(panelrun.InputError, match="another scheduler"):
        panelrun.run(study, out, redis=redis.url, workers=0)
    assert provider.ledger().requests == 0

    for _ in range(2):
        lab.start("worker", "--redis", redis.url)
    assert running.wait() == 0, running.output
    assert list(served(provider).values()) == [1] * 100
    assert not list(lab.folder.rglob("*.jsonl"))[1:]  # but for the list of the study's runs

    raw = Counter(request for request in front.seen if "/raw/" in request[1])
    assert set(raw.values()) == {1}  # each segment is written once and fetched once


def test_a_lock_outlasts_an_outage_unless_another_took_it(server, out, front, short_lease, monkeypatch):
    with Bucket(out).lock() as lock:
        front.meddle = lambda *_: (403, b"")
        wait_for(lambda: is_in_doubt(lock))
        front.meddle = None
        wait_for(lambda: not is_in_doubt(lock))
        assert lock.is_held()

        front.meddle = lambda *_: (403, b"")
        point_at(monkeypatch, server.environment["AWS_ENDPOINT_URL"])
        with Bucket(out).lock() as other:
            assert is_in_doubt(lock)
            front.meddle = None
            wait_for(lambda: not is_in_doubt(lock))
            assert not lock.is_held()
            wait_for(lambda: not is_in_doubt(other))
            assert other.is_held()


def test_a_run_waits_out_an_outage_of_its_bucket_and_loses_no_reply(lab, out, front, short_lease):
    provider = lab.simulator(latency=0.05, log="digests")
    has_failed = threading.Event()

    def watch(progress):
        if progress.totals["ok"] and not has_failed.is_set():
            has_failed.set()
            front.meddle = lambda *_: (403, b"")
        if any("our lock" in reason for reason in progress.reasons):
            front.meddle = None

    study = lab.study(provider, 60, endpoint={"limits": {"concurrency": 20}})
    progress = panelrun.run(study, out, on_progress=watch).progress
    assert (progress.totals, progress.unconfirmed_usd) == ({"ok": 60}, 0)
    assert list(served(provider).values()) == [1] * 60
    assert len(Bucket(out).sizes(bucket.LEASE_FOLDER)) > 1


def test_a_write_that_arrives_late_replaces_nothing(out, front):
    bucket = Bucket(out)
    writer = LogWriter(bucket, "raw/a")
    writer.add([Outcome(attempt="a.1", at=0)])
    late = b"".join(writer._unwritten)
    writer.add([Outcome(attempt="a.2", at=0)])
    writer.flush()
    with pytest.raises(FileExistsError):
        bucket.append("raw/a/00000001.jsonl", late)
    assert [record.attempt for record in read_raw(bucket, {})] == ["a.1", "a.2"]


def test_a_copy_of_a_segment_is_dropped_when_the_object_changes(out):
    bucket, name = Bucket(out), "raw/a/00000001.jsonl"
    bucket.write(name, b"one\n")
    sealed = seal_segments(bucket)
    Bucket(out).write(name, b"two\n")
    assert seal_segments(bucket)[name].sha256 != sealed[name].sha256


@pytest.mark.parametrize(
    ("variable", "value", "address", "named"),
    [
        ("AWS_SECRET_ACCESS_KEY", "made-up-and-wrong", "s3://runs/a", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_ACCESS_KEY_ID", "made-up-and-wrong", "s3://runs/a", "AWS_ACCESS_KEY_ID"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:{port}", "s3://runs/a", "does not answer"),
        ("AWS_ENDPOINT_URL_S3", "127.0.0.1:{port}", "s3://runs/a", "must start with"),
        ("AWS_REGION", "us-east-1", "s3://missing/a", "bucket does not exist"),
        ("AWS_REGION", "us-east-1", "s3://", "s3://bucket/name"),
        ("AWS_REGION", "us-east-1", "s3://runs/a/../b", "s3://runs/a/../b"),
    ],
)
def test_a_wrong_key_or_address_is_one_message(lab, out, monkeypatch, variable, value, address, named):
    monkeypatch.setenv(variable, value.format(port=free_port()))
    for command in (lambda: panelrun.run("unread.yaml", address), lambda: panelrun.verify(address)):
        with pytest.raises(panelrun.InputError, match=named) as caught:
            command()
        assert "\n" not in str(caught.value)
        assert "made-up" not in str(caught.value)


@pytest.mark.slow
def test_a_bill_counts_against_the_cap_of_a_run_in_a_bucket(lab, out):
    study = lab.study(lab.simulator(), 40)
    assert not panelrun.run(study, out, max_usd=0.00045, allow_partial=True).finished
    panelrun.bill(out, 1)
    assert not panelrun.run(study, out, max_usd=1).finished
    assert 1 < panelrun.run(study, out, max_usd=2).results.spend.billed_usd == panelrun.verify(out).billed_usd


@pytest.mark.slow
def test_a_download_may_take_any_time_while_bytes_keep_coming(monkeypatch):
    class Trickle(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-length", "35")
            self.send_header("last-modified", self.date_time_string())
            self.end_headers()
            for _ in range(35):
                self.wfile.write(b"x")
                time.sleep(1)

    with HTTPServer(("127.0.0.1", 0), Trickle) as slow:
        threading.Thread(target=slow.handle_request, daemon=True).start()
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
        point_at(monkeypatch, f"http://127.0.0.1:{slow.server_port}")
        assert Bucket("s3://runs/slow").read("file") == b"x" * 35
