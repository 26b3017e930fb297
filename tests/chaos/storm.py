"""One seeded run under faults, judged afterwards by the provider's ledger."""

import hashlib
import json
import random
import signal
import subprocess
import time
from collections import defaultdict

import panelrun
from panelrun.simulator.config import FaultRule, Price
from tests.lab import nano, raw_records, stored_replies, wait_for

CALLS, IN_FLIGHT, LEASE_S = 700, 16, 1.5
CALL_USD = 0.001  # both the real cost and the worst case, so that the cap has no slack to hide behind
FIRST_CAP = 0.6 * CALLS * CALL_USD
FAULTS = ("kill_worker", "kill_scheduler", "kill_twice", "freeze_worker", "restart_redis", "rewind_redis", "wipe_redis")


class Storm:
    def __init__(self, lab, seed, *, host="127.0.0.1", worker_prefixes=((), ())):
        self.lab, self.random = lab, random.Random(seed)
        self.provider = lab.simulator(
            host=host,
            seed=seed,
            latency=0.05,
            jitter=0.1,
            reply="echo",
            log="digests",
            price=Price(0, 50),
            output_tokens=20,
            faults=(FaultRule("drop", rate=0.01, billed=True), FaultRule("stall", rate=0.005, billed=True)),
        )
        self.redis = lab.redis(host=host)
        self.study = lab.study(
            self.provider,
            CALLS,
            endpoint={"timeout": 1.5, "attempts": 6, "limits": {"concurrency": IN_FLIGHT}},
            model={"price": {"input": 0, "output": 50}},
            settings={"max_tokens": 20},
        )
        self.cap = FIRST_CAP
        self.losses = 0  # faults that can strand the calls in flight
        self.seen_stored = {}  # reply id: when we first saw it in storage
        self.prefixes = worker_prefixes
        self.workers = [self._start_worker(index) for index in range(len(worker_prefixes))]
        self.scheduler = self._start_scheduler()

    def weather(self, faults):
        for fault in faults:
            self._let_calls_pass(self.random.randint(10, 80))  # so that the last fault still meets a running study
            getattr(self, fault)()
        while self._scheduler_status() != 0:
            time.sleep(0.1)
        for worker in self.workers:
            worker.signal(signal.SIGTERM)
            worker.wait()
        # A worker that was away may have stored records after the seal; the same command takes them in.
        assert self._start_scheduler().wait() == 0
        self.check()

    def kill_worker(self):
        index = self.random.randrange(len(self.workers))
        self.workers[index].kill()
        self.workers[index] = self._start_worker(index)
        self.losses += 1

    def kill_scheduler(self):
        self.scheduler.kill()
        self._check_spend()
        self.scheduler = self._start_scheduler()

    def kill_twice(self):
        """The scheduler and a worker die, and the scheduler dies again while it is resuming."""
        self.scheduler.kill()
        self.kill_worker()
        marker = (self.lab.out / "live.json").read_bytes()
        self.scheduler = self._start_scheduler()
        wait_for(lambda: (self.lab.out / "live.json").read_bytes() != marker or self.scheduler.popen.poll() is not None)
        time.sleep(self.random.uniform(0, 0.1))
        self.kill_scheduler()

    def freeze_worker(self):
        worker = self.random.choice(self.workers)
        worker.signal(signal.SIGSTOP)
        time.sleep(LEASE_S + self.random.uniform(0.1, 1))
        worker.signal(signal.SIGCONT)
        self.losses += 1

    def restart_redis(self):
        self.redis.kill()
        (self.lab.folder / "dump.rdb").unlink(missing_ok=True)
        time.sleep(self.random.uniform(0, 1))
        self.redis.start()

    def rewind_redis(self):
        self.redis.client.save()
        self._let_calls_pass(30)
        self.redis.kill()
        self.redis.start()

    def wipe_redis(self):
        self.redis.client.flushall()

    def fill_disk(self):
        ballast = self.lab.out.parent / "ballast"
        subprocess.run(["dd", "if=/dev/zero", f"of={ballast}", "bs=1k"], capture_output=True, check=False)
        time.sleep(self.random.uniform(0.5, 2 * LEASE_S))
        ballast.unlink()

    def check(self):
        self._check_spend()
        rows, requests = self.lab.rows(), self.provider.requests()
        expected = sorted((f"i{n}", "ok", f"Question {n}.") for n in range(CALLS))
        assert sorted((row["item_id"], row["status"], row["text"]) for row in rows) == expected

        self._look_at_storage()
        stored = {json.loads(reply["body"])["id"] for reply in stored_replies(self.lab.out) if "error" not in reply}
        assert self.seen_stored.keys() == stored, "a stored reply was lost"

        claims = defaultdict(list)
        records = raw_records(self.lab.out)
        unsent = {record["attempt"] for record in records if record.get("sent") is False}
        for intent in (record for record in records if record["kind"] == "intent" and record["attempt"] not in unsent):
            body = json.dumps(intent["request"], separators=(",", ":")).encode()
            claims[hashlib.sha256(body).hexdigest()].append(intent["at"])
        arrivals = defaultdict(int)
        for request in requests:
            arrivals[request.digest] += 1
            if request.reply_id in stored:
                assert max(claims[request.digest]) < self.seen_stored[request.reply_id], (
                    "a stored reply was bought again"
                )
        assert all(count <= len(claims[digest]) for digest, count in arrivals.items()), "a request had no intent"

        repeats = sum(request.fault is None for request in requests) - CALLS
        # On a busy machine a sound answer can miss its deadline too.
        timeouts = sum(record.get("error") == "timeout" for record in records)
        late = max(timeouts - sum(request.fault == "stall" for request in requests), 0)
        assert 0 <= repeats <= self.losses * IN_FLIGHT + late
        panelrun.verify(self.lab.out)

    def _check_spend(self):
        billed = self.provider.ledger().billed  # first: whatever it has billed by now has an intent in storage
        progress = panelrun.status(self.lab.out)
        assert billed <= nano(self.cap)
        assert billed <= nano(progress.billed_usd + progress.unconfirmed_usd + progress.reserved_usd)
        assert nano(progress.billed_usd) <= self.provider.ledger().billed

    def _let_calls_pass(self, count):
        goal = self.provider.ledger().requests + count
        while self._scheduler_status() != 0 and self.provider.ledger().requests < goal:
            time.sleep(0.05)

    def _scheduler_status(self):
        """Resumes the run as a user would whenever it stops, raising the cap once that is the reason."""
        self._look_at_storage()
        status = self.scheduler.popen.poll()
        could_not_start = any(cause in self.scheduler.output for cause in ("No space left", "--redis: Redis at"))
        assert status in (None, 0, 3) or could_not_start, self.scheduler.output
        if status:
            self._check_spend()
            if "has no room" in self.scheduler.output:
                assert self.cap == FIRST_CAP
                self.cap = 2 * CALLS * CALL_USD
            self.scheduler = self._start_scheduler()
        return status

    def _look_at_storage(self):
        replies, now = stored_replies(self.lab.out), time.time()
        for reply in replies:
            if "error" not in reply:
                self.seen_stored.setdefault(json.loads(reply["body"])["id"], now)

    def _start_worker(self, index):
        return self.lab.start("worker", "--redis", self.redis.url, prefix=self.prefixes[index])

    def _start_scheduler(self):
        options = ("--redis", self.redis.url, "--workers", 0, "--lease", LEASE_S, "--max-usd", self.cap)
        return self.lab.start("run", self.study, "--out", self.lab.out, *options)
