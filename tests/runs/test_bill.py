"""Entering the provider's real bill. Most runs here are written record by record, so that every figure is known."""

import json
import math
import shutil

import pytest

import panelrun
from panelrun.providers.wire import Price, Route
from panelrun.runs.billing import check_bills
from panelrun.runs.progress import offline_ledger
from panelrun.simulator.config import FaultRule
from panelrun.storage.attempts import Intent, Outcome, raw_folder
from panelrun.storage.log import LogWriter
from panelrun.storage.run import Design, Manifest, StoredRun
from panelrun.storage.store import open_store
from tests.lab import nano
from tests.operations.test_metrics import scraped_run
from tests.registration.test_released_formats import copy, outputs


class Record:
    """A run with the models `a` and `b` on endpoints of their own. Each attempt's worst case is $10."""

    def __init__(self, folder):
        manifest = Manifest(
            id="r", name="r", created_at="", panelrun_version="", simulated=False, cap=nano(100), designs=[]
        )
        self.folder, self.run, self._logs = folder, StoredRun(open_store(folder), manifest), {}
        self.amend(a="east", b="west")

    def amend(self, **endpoints):
        wire = {"api": "openai-chat", "base_url": "http://127.0.0.1/v1", "price": Price(0, 1_000_000)}
        routes = {model: Route(model=model, model_id=model, endpoint=at, **wire) for model, at in endpoints.items()}
        designs = self.run.manifest.designs
        designs.append(Design(number=len(designs) + 1, hash="", files=[], routes=routes, adopted_at=""))
        self.run.save()

    def send(self, model="a", log="one", batch=None):
        writer = self._logs.setdefault(log, LogWriter(self.run.store, raw_folder(log)))
        attempt, design = f"{log}.{writer.seq}", self.run.design.number
        place = {"call": attempt, "stage": "s", "trial": 0, "model": model, "design": design, "epoch": "e"}
        self._write(Intent(attempt=attempt, reserved=nano(10), at=0, batch=batch, **place))
        return attempt

    def reply(self, attempt, usd):
        choice = {"message": {"content": "hi"}, "finish_reason": "stop"}
        body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": usd}})
        self._write(Outcome(attempt=attempt, at=0, status=200, body=body))

    def time_out(self, attempt):
        self._write(Outcome(attempt=attempt, at=0, error="timeout"))

    def _write(self, record):
        writer = self._logs[record.attempt.partition(".")[0]]
        writer.add([record])
        writer.flush()

    def bill(self, usd, **options):
        outcome = panelrun.bill(self.folder, usd, **options)
        assert (outcome.billed_usd, outcome.unconfirmed_usd) == self.spend
        return self.spend

    @property
    def spend(self):
        ledger = offline_ledger(self.run, None, abandon=True)
        check_bills(self.run, ledger)
        assert ledger.unknown_to_redis()[0] == ledger.billed + ledger.unconfirmed + ledger.reserved
        return ledger.billed / 1e9, ledger.unconfirmed / 1e9


@pytest.fixture
def record(tmp_path):
    """$3 billed, and $20 unconfirmed."""
    record = Record(tmp_path / "run")
    record.reply(record.send(), 3)
    record.time_out(record.send())
    record.unanswered = record.send()
    assert record.spend == (3, 20)
    return record


def test_a_bill_replaces_the_last_and_settles_nothing_that_came_later(record):
    assert record.bill(5) == record.bill(5) == (5, 0)
    assert len(record.run.events()) == 1
    assert record.bill(50) == (50, 0)
    assert "$27.00 above their sum" in str(record.run.bills()[0].summary)
    assert record.bill(5) == (5, 0)
    assert "above" not in str(record.run.bills()[0].summary)
    record.time_out(record.send())
    record.send(log="two")
    record.reply(record.send(), 1)
    assert record.spend == (6, 20)
    assert record.bill(8) == (8, 0)
    assert [event.bill.amount for event in record.run.events()] == [nano(usd) for usd in (5, 50, 5, 8)]


def test_a_figure_that_cannot_be_the_whole_bill_is_refused(record):
    for usd in (0, 2.99):
        with pytest.raises(panelrun.InputError, match=r"is below the \$3.00 of usage that east has reported"):
            record.bill(usd)
    for usd in (-1, math.nan, math.inf):
        with pytest.raises(panelrun.InputError, match="--usd must be between"):
            record.bill(usd)
    assert record.spend == (3, 20) and not record.run.events()
    assert record.bill(2.995) == (3, 0)


@pytest.mark.parametrize(("late", "spend"), [(1, (5, 1)), (4, (7, 2)), (None, (5, 10))])
def test_the_truth_lies_between_billed_and_the_sum_whether_or_not_the_bill_held_a_late_outcome(record, late, spend):
    record.bill(5)
    record.reply(record.unanswered, late) if late else record.time_out(record.unanswered)
    assert record.spend == spend
    assert record.bill(9) == (9, 0)


def test_each_endpoint_has_its_own_bill_across_amendments(record):
    record.time_out(record.send("b"))
    record.amend(a="west")
    record.reply(record.send("a"), 2)
    with pytest.raises(panelrun.InputError, match="--endpoint; choose from east, west"):
        record.bill(9)
    with pytest.raises(panelrun.InputError, match="did you mean 'west'"):
        record.bill(9, endpoint="wset")
    assert record.bill(4, endpoint="east") == (6, 10)
    assert record.bill(3, endpoint="west") == (7, 0)
    assert record.bill(8, endpoint=["west", "east"]) == (8, 0)
    assert record.bill(3, endpoint="west") == (6, 20)


def test_a_run_that_is_collecting_or_has_batches_out_takes_no_bill(record):
    with record.run.store.lock(), pytest.raises(panelrun.InputError, match="another scheduler is working"):
        record.bill(5)
    record.send("b", log="batches", batch="token")
    with pytest.raises(panelrun.InputError, match="west has 1 call out in batches"):
        record.bill(5, endpoint="west")
    assert record.bill(5, endpoint="east") == (5, 0)
    assert panelrun.bill(record.folder, 5, endpoint="east").reserved_usd == 10


def test_a_bill_whose_records_have_vanished_writes_off_no_others(record):
    record.bill(5)
    shutil.rmtree(record.folder / "raw/one")
    record.time_out(record.send(log="two"))
    assert record.spend == (2, 10)


@pytest.mark.slow
def test_a_bill_for_the_whole_run_settles_spend_whose_records_have_vanished(lab):
    simulator = lab.simulator()
    study = lab.study(simulator, 30, model={"price": {"input": 1000, "output": 2000}})
    assert not panelrun.run(study, lab.out, max_usd=0.5, allow_partial=True).finished
    shutil.rmtree(lab.out / "raw")
    with pytest.raises(panelrun.DamagedRunError, match="raw records are missing"):
        panelrun.bill(lab.out, 1)
    spend = panelrun.run(study, lab.out, max_usd=5).results.spend
    assert spend.unconfirmed_usd > 0.01
    with pytest.raises(panelrun.InputError, match="is below"):
        panelrun.bill(lab.out, spend.billed_usd)
    settled = panelrun.bill(lab.out, 1)
    assert (settled.billed_usd, settled.unconfirmed_usd, panelrun.verify(lab.out).billed_usd) == (1, 0, 1)


def test_a_bill_that_was_edited_to_settle_more_fails_the_check(record):
    record.bill(5)
    [file] = record.folder.glob("events/*")
    file.write_text(file.read_text().replace(f'"unconfirmed": {nano(10)}', f'"unconfirmed": {nano(20)}'))
    with pytest.raises(panelrun.DamagedRunError, match="the bill for east does not fit the raw record"):
        _ = record.spend


def test_a_run_that_timeouts_have_stopped_finishes_once_its_bill_is_entered(lab):
    simulator = lab.simulator(faults=(FaultRule("server_error", status=504, billed=True, after=10, first=1),))
    study = lab.study(simulator, 60, cap=0.1, settings={"max_tokens": 32000})  # room for one worst case
    stopped = panelrun.run(study, lab.out).progress
    assert stopped.state == "stopped" and stopped.unconfirmed_usd > 0.064
    real = simulator.ledger().billed / 1e9
    assert real > stopped.billed_usd

    assert "for lab stands for" in lab.panelrun("bill", lab.out, "--usd", real)
    status = panelrun.status(lab.out)
    assert (status.billed_usd, status.unconfirmed_usd, status.bills[0].usd) == (real, 0, real)
    (lab.out / "state.json").unlink()
    finished, scrapes = scraped_run(study, lab.out)
    spend = finished.results.spend
    assert (nano(spend.billed_usd), spend.unconfirmed_usd) == (simulator.ledger().billed, 0)
    assert scrapes[-1].total("billed_usd_total") == pytest.approx(spend.billed_usd)
    before = panelrun.verify(lab.out)
    assert (before.billed_usd, before.bills) == (spend.billed_usd, status.bills)

    panelrun.bill(lab.out, 0.1)
    assert lab.results()["spend"]["billed_usd"] == panelrun.status(lab.out).billed_usd == 0.1
    assert "The bill of $0.1000 for lab" in (lab.out / "report.html").read_text()
    assert panelrun.verify(lab.out).fingerprint != before.fingerprint


@pytest.mark.parametrize("name", ["format-1", pytest.param("format-1-amended", marks=pytest.mark.slow)])
def test_a_format_1_run_takes_a_bill_and_keeps_what_it_published(name, tmp_path):
    run = copy(name, tmp_path) / "run"
    published = outputs(run)
    panelrun.bill(run, 1)
    assert panelrun.verify(run).billed_usd == 1
    assert outputs(run / "published") == published


@pytest.mark.slow
def test_an_unfinished_format_1_run_counts_a_bill_against_its_cap(tmp_path):
    folder = copy("format-1-unfinished", tmp_path)
    panelrun.bill(folder / "run", 1)
    assert not panelrun.run(folder / "study.yaml", folder / "run", simulate=True, max_usd=1).finished
    assert panelrun.run(folder / "study.yaml", folder / "run", simulate=True, max_usd=2).finished
    assert panelrun.verify(folder / "run").billed_usd > 1
