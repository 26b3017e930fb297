"""Real responses that other projects recorded from the vendors. They are not ours to commit."""

import json

import pytest

from panelrun.providers.formats import wire_format
from panelrun.providers.wire import Fault, RawPayload, Usage
from panelrun.trials.answers import read_answer
from tests.lab import REPO
from tests.providers.samples import route
from tests.study.studies import study

FILE = REPO.parent / "shared" / "reference" / "provider_responses.jsonl"


@pytest.mark.skipif(not FILE.exists(), reason="needs ../shared/reference")
def test_every_recorded_response_is_read_rightly():
    cases = [json.loads(line) for line in FILE.read_bytes().splitlines()]
    stage = next(iter(study().stages.values()))
    assert {case["name"]: read(case, stage) for case in cases} == {case["name"]: expected(case) for case in cases}
    assert len(cases) == 39


def expected(case):
    usd = case["expected"].get("stated_usd")
    return case["expected"] | ({} if usd is None else {"stated_usd": pytest.approx(usd, abs=1e-9)})


def read(case, stage):
    wire = wire_format(route(case["api"], dialect=case["preset"], model_id=case["model"]))
    answer = wire.decode(RawPayload(case["status"], case["headers"], case["body"].encode()))
    if isinstance(answer, Fault):
        return {
            "fault": answer.kind,
            "reason": answer.reason,
            "billed": answer.billed,
            "retry_after": answer.retry_after,
        }
    answer = read_answer(stage, answer, "small")[0]  # which sets reasoning apart
    usage = answer.usage or Usage(0, 0)
    counts = {name: getattr(usage, name) for name in ("input", "output", "cache_read", "cache_write")}
    stated = None if usage.stated_cost is None else usage.stated_cost / 1e9
    return {"finish": answer.finish, "text": answer.text, **counts, "stated_usd": stated}
