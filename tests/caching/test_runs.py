"""The cache plan in real runs: what is stored, verified, forecast and reported."""

import json

import pytest

import panelrun
from benchmarks.cached_studies import OUTPUT_TOKENS, PRICE, documents, rubric, write_job
from panelrun.cli.plan import plan_lines
from panelrun.money import format_usd
from panelrun.simulator.ledger import digest
from tests.lab import nano, raw_records, request_body, stored_pieces


def test_a_run_stores_what_it_sent_and_saves_what_its_plan_said(lab):
    simulator, job = lab.simulator(price=PRICE, output_tokens=OUTPUT_TOKENS, latency=0.05, log="digests"), documents(9)
    study = write_job(lab.folder, job, {"base_url": simulator.base_url("anthropic")})
    plan = panelrun.plan(study)
    lab.panelrun("run", study, "--out", lab.out)
    ledger, spend = simulator.ledger(), lab.results()["spend"]
    assert (
        nano(spend["billed_usd"]) == ledger.billed <= 1.01e9 * job.least_usd(ledger.input_tokens, ledger.output_tokens)
    )
    uncached = (ledger.input_tokens * PRICE.input + ledger.output_tokens * PRICE.output) * 1000
    assert (nano(spend["cache_saving_usd"]), spend["cached_tokens"]) == (uncached - ledger.billed, ledger.cached_tokens)
    assert f"Prompt caching saved {format_usd(spend['cache_saving_usd'])}" in (lab.out / "report.html").read_text()
    assert plan.forecasts[0].cache_saving_usd == pytest.approx(spend["cache_saving_usd"], rel=0.02)
    assert "Prompt caching should save about" in "".join(plan_lines(plan)) and not plan.forecasts[0].cache_advice

    pieces, intents = dict(stored_pieces(lab.out)), [each for each in raw_records(lab.out) if each["kind"] == "intent"]
    assert sorted(digest(request_body(each, pieces)) for each in intents) == sorted(
        r.digest for r in simulator.requests()
    )
    assert len(pieces) == 9 and min(each["reserved"] for each in intents) > 3000 * PRICE.cache_write * 1000
    assert panelrun.verify(lab.out).requests == job.calls


@pytest.mark.slow
def test_a_rehearsal_costs_what_a_run_with_its_cache_does(lab):
    study = write_job(lab.folder, documents(6), {})
    billed = panelrun.run(study, lab.out, simulate=True).results.spend.billed_usd
    assert panelrun.rehearse(study, runs=1).designs[0].cost.usd.mean == pytest.approx(billed, rel=0.03)


@pytest.mark.slow
def test_a_batch_marks_only_what_its_uncertain_reads_repay(lab):
    simulator = lab.simulator(price=PRICE, output_tokens=OUTPUT_TOKENS)
    for job, is_marked in (rubric(40), True), (documents(10)._replace(rows=documents(10).rows[::4]), False):
        folder, before = lab.folder / str(is_marked), simulator.ledger()
        study = write_job(folder, job, {"base_url": simulator.base_url("anthropic"), "batch": True})
        lab.panelrun("run", study, "--out", folder / "run")
        ledger = simulator.ledger()
        assert ledger.batch_lines > before.batch_lines and panelrun.verify(folder / "run").requests == job.calls
        assert (ledger.cached_tokens - before.cached_tokens > 38 * 2500) == is_marked
        assert (ledger.cache_write_tokens > before.cache_write_tokens) == is_marked
        assert nano(lab.results(folder / "run")["spend"]["billed_usd"]) == ledger.billed - before.billed


def test_plan_points_out_a_template_whose_order_defeats_the_cache(tmp_path):
    job = rubric(20)
    backwards = job._replace(system=None, template="{answer}\n\n" + job.system)
    for each in backwards, documents(5)._replace(template="{question} {document}"):
        lines = list(plan_lines(panelrun.plan(write_job(tmp_path, each, {}))))
        assert lines[2].startswith("! stages.ask.prompt: about ") and '("Statement ' in lines[2]
    assert "2,500 tokens" in json.dumps(list(plan_lines(panelrun.plan(write_job(tmp_path, backwards, {})))))
    assert not panelrun.plan(write_job(tmp_path, backwards, {"cache": False})).forecasts[0].cache_advice
