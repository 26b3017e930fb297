"""What vendors' errors and odd replies do to a whole run."""

import json

import pytest

from tests.lab import PRICE
from tests.providers.samples import reply_body
from tests.providers.server import serving

FORBIDDEN = 403, {"error": {"message": "Forbidden"}}
LONG = "The quick brown fox jumps over the lazy dog. " * 1500


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}


def vendor(by_model=(), by_prompt=()):
    def answer(request):
        body = json.loads(request.body)
        special = dict(by_model).get(body["model"]) or dict(by_prompt).get(body["messages"][-1]["content"])
        return special or (200, reply_body("openai-chat"))

    return serving(answer)


def models(*names):
    return {name: {"endpoint": "lab", "id": name, "price": PRICE} for name in names}


def test_a_flagged_prompt_or_a_blocked_model_costs_only_its_own_calls(lab):
    counted, told = reply_body("openai-chat", tokens=(10, 9)), reply_body("openai-chat", "<think>Hm.</think>Yes")
    counted["usage"]["completion_tokens_details"] = {"reasoning_tokens": 8}
    by_prompt = {
        "Question 0.": (403, {"error": "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO"}),
        "Question 1.": FORBIDDEN,
        "Question 2.": error(400, "Could not finish: max_tokens or model output limit was reached."),
        "Question 3.": error(400, "Failed to generate JSON.", code="json_validate_failed", failed_generation="Yes"),
        "Question 4.": (200, counted),
        "Question 5.": (200, told),
        LONG: (200, reply_body("openai-chat", tokens=(2050, 5))),
        f"{LONG}Whole.": (200, reply_body("openai-chat", tokens=(15_000, 5))),
    }
    with vendor({"abroad": error(403, "This model is not available in your region.")}, by_prompt) as server:
        study = lab.study(server, 20, models=models("small", "abroad"), settings={"max_tokens": 32, "reasoning": "off"})
        with (lab.folder / "items.csv").open("a") as items:
            items.write(f"cut,{LONG}\nwhole,{LONG}Whole.\n")
        printed = lab.panelrun("run", study, "--out", lab.out)
    rows = lab.rows()
    assert {row["status"] for row in rows if row["model"] == "abroad"} == {"unavailable"}
    lost = [row for row in rows if row["model"] == "small" and row["status"] != "ok"]
    assert {row["item_id"]: (row["status"], row["reason"]) for row in lost} == {
        "i0": ("refused", "moderation"),
        "i1": ("failed", "http_403"),
        "i2": ("truncated", "length"),
        "i3": ("unparseable", "json_validate_failed"),
        "cut": ("failed", "prompt_cut"),
    }
    assert lab.results()["spend"]["unconfirmed_usd"] > 3 * 32 * PRICE["output"] / 1e6
    said = "some replies reasoned although reasoning was off: 2 of small"
    report = (lab.out / "report.md").read_text()
    assert said in printed and said in report.partition("Methods")[2] and "probably cut the prompt" in report


@pytest.mark.slow
def test_a_model_that_the_key_may_not_use_pauses_alone(lab):
    with vendor({"barred": FORBIDDEN}) as server:
        study = lab.study(server, 40, models=models("small", "barred"))
        printed = lab.panelrun("run", study, "--out", lab.out, expect=3)
    asked = [json.loads(request.body)["model"] for request in server.received]
    assert "barred paused: the key was rejected" in printed and asked.count("small") == 40 > asked.count("barred")


@pytest.mark.slow
def test_a_key_that_loses_its_rights_stops_the_run_and_fails_no_call(lab):
    with serving(lambda _: FORBIDDEN if len(server.received) > 15 else (200, reply_body("openai-chat"))) as server:
        study = lab.study(server, 40, endpoint={"limits": {"concurrency": 1}})
        assert "the key was rejected" in lab.panelrun("run", study, "--out", lab.out, expect=3)
        server.answer = lambda _: (200, reply_body("openai-chat"))
        lab.panelrun("run", study, "--out", lab.out)
    assert {row["status"] for row in lab.rows()} == {"ok"}


@pytest.mark.slow
def test_a_missing_workspace_stops_the_account_until_the_header_is_added(lab):
    def answer(request):
        if "anthropic-workspace-id" in request.headers:
            return 200, reply_body("anthropic")
        return error(400, "anthropic-workspace-id is required for this key", type="invalid_request_error")

    with serving(answer) as server:
        lab.panelrun("register", study := lab.study(server, endpoint={"api": "anthropic"}))
        assert "headers: {anthropic-workspace-id" in lab.panelrun("run", study, "--out", lab.out, expect=3)
        lab.study(server, endpoint={"api": "anthropic", "headers": {"anthropic-workspace-id": "wrkspc_1"}})
        lab.panelrun("run", study, "--out", lab.out)
    assert {row["status"] for row in lab.rows()} == {"ok"}
    lab.panelrun("verify", lab.out)
