import json
from pathlib import Path

import krippendorff
import numpy as np
import pytest

from panelrun.study.imports import ImportedReply
from panelrun.study.parsers.result import Unparseable
from tests.study.studies import refusal, study

SOURCE = "format: 1\nname: x\nstages:\n  old:\n    import: %s\n"
MAST = Path(__file__).parents[3] / "shared" / "reference" / "mast_replies.jsonl"


def test_imported_replies_keep_their_finish_and_are_numbered():
    replies = "item_id,model,text,finish_reason,ok,arm\n1,b,x,stop,true,A\n1,b,y,LENGTH,true,A\n1,a,,,false,B\n"
    stage = study(SOURCE % "r.csv", {"r.csv": replies}).stages["old"]
    assert [stage.imported(row) for row in range(len(stage.items))] == [
        ImportedReply("1", "b", 1, "x", "complete"),
        ImportedReply("1", "b", 2, "y", "truncated"),
        ImportedReply("1", "a", 1, "", "failed"),
    ]
    assert stage.models == ("a", "b")
    assert (stage.items.row(2)["id"], stage.items.row(2)["arm"]) == ("1", "B")


def test_stray_spaces_make_no_second_model_and_drop_no_reply():
    replies = "item_id,model,text,sample,arm\n1,a,x,1.0,A\n1 ,a , y ,2.0,A \n1,a,z,3.0,B\n"
    stage = study(SOURCE % "{file: r.csv, only: {arm: A}}", {"r.csv": replies}).stages["old"]
    assert [stage.imported(row)[:4] for row in range(len(stage.items))] == [("1", "a", 1, "x"), ("1", "a", 2, " y ")]


@pytest.mark.parametrize(
    ("written", "replies", "message"),
    [
        ("r.csv", "item_id,model,reply\n1,a,x\n", "no column 'text'; name it with `columns: {text: …}`"),
        ("r.csv", "item_id,model,text\n1,,x\n", "row 2: 'model' is empty"),
        ("r.csv", "item_id,model,text,finish_reason\n1,a,x,cut\n", "row 2: the finish reason 'cut' is unknown"),
        ("r.csv", "item_id,model,text,sample\n1,a,x,one\n", "row 2: the sample 'one' is not a whole number"),
        ("{file: r.csv, only: {model: b}}", "item_id,model,text\n1,a,x\n", "no row has model 'b'"),
        ("{file: r.csv, only: {model: b}}", "item_id,model,text\n1,b,x\n2,B,y\n", "row 3: `only` would drop this row"),
        ("r.csv\n    samples: 2", "", "remove `samples`"),
    ],
)
def test_a_doubtful_import_is_refused(written, replies, message):
    assert message in refusal(SOURCE % written, {"r.csv": replies})


def one_reply(text, **others):
    return {"r.jsonl": json.dumps({"item_id": 1, "model": "a", "text": text, **others})}


def test_content_blocks_give_their_text_and_never_their_reasoning():
    blocks = [{"type": "thinking", "thinking": "3"}, {"type": "text", "text": "It is "}, {"text": "4", "type": "text"}]
    own = '[{"type": "city", "text": "Rome"}]'
    for stored, text in ((blocks, "It is 4"), (json.dumps(blocks), "It is 4"), (blocks[:1], ""), (own, own)):
        assert study(SOURCE % "r.jsonl", one_reply(stored)).stages["old"].imported(0).text == text
    for stored in (repr(blocks), [{"type": "tool_use"}], [{"text": "3", "thought": True}], [{"text": "4"}]):
        assert "a list of content blocks" in refusal(SOURCE % "r.jsonl", one_reply(stored))
    as_it_was = study(SOURCE % "r.jsonl", one_reply(blocks), migrated=True).stages["old"].imported(0)
    assert json.loads(as_it_was.text) == blocks


def test_a_finish_reason_under_another_name_is_not_passed_over():
    for others in ({"stop_reason": "max_tokens"}, {"finishReason": "SAFETY"}, {"finish_reason": "", "stop": "length"}):
        assert "write `columns: {finish_reason: " in refusal(SOURCE % "r.jsonl", one_reply("4", **others))
    cut = one_reply("4", stop_reason="max_tokens")
    for written, options, finish in (
        ("{file: r.jsonl, columns: {finish_reason: stop_reason}}", {}, "truncated"),
        ("{file: r.jsonl, check_replies: false}", {}, "complete"),
        ("r.jsonl", {"migrated": True}, "complete"),
    ):
        assert study(SOURCE % written, cut, **options).stages["old"].imported(0).finish == finish


MAST_STUDY = """\
format: 1
name: mast
stages:
  frame:
    import: {file: r.jsonl, columns: {item_id: trace, model: coder, text: response}, only: {phase: frame, tier: %s}}
    parse:
      labels:
        match: line_start
        other_lines: ignore
        none_with_labels: ignore
        names:
          m11: Disobey task specification
          m12: Disobey role specification
          m13: Step repetition
          m14: Loss of conversation history
          m15: Unaware of termination conditions
          m21: Conversation reset
          m22: Fail to ask for clarification
          m23: Task derailment
          m24: Information withholding
          m25: Ignored other agent's input
          m26: Reasoning-action mismatch
          m31: Premature termination
          m32: No or incomplete verification
          m33: Incorrect verification
"""


@pytest.mark.skipif(not MAST.exists(), reason="the reference replies are not on this machine")
@pytest.mark.parametrize(("tier", "published"), [("T1", 0.172878), ("T2", 0.360000), ("T3", 0.597778)])
def test_real_replies_give_the_published_alphas(tier, published):
    stage = study(MAST_STUDY % tier, {"r.jsonl": MAST.read_bytes()}).stages["frame"]
    traces = sorted(set(stage.items.columns["id"]))
    codes = np.full((len(stage.models), len(traces), 14), np.nan)
    for row in range(len(stage.items)):
        reply = stage.imported(row)
        fields = stage.parse(reply.text, stage.items.row(row))
        if not isinstance(fields, Unparseable):
            codes[stage.models.index(reply.model), traces.index(reply.item_id)] = list(fields.values())[:14]
    alpha = krippendorff.alpha(codes.reshape(len(stage.models), -1), level_of_measurement="nominal")
    assert alpha == pytest.approx(published, abs=5e-7)
