"""Long text is stored once, and every request can be rebuilt from what is stored."""

import hashlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import panelrun
from panelrun.errors import DamagedRunError
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import FORMATS, Message, Price, Route, Settings
from panelrun.storage.pieces import Piece, PieceReader, StoredPieces, chunks, pieces_in
from panelrun.storage.store import Folder
from panelrun.trials.cutting import cut
from tests.lab import PRICE, raw_records, request_body, served, stored_pieces, wait_for

STEP = "def step(dialogue):\n    return 'Go on.' if len(dialogue.replies) < 3 else None\n"


def long_text(name):
    return f'{name} opens: "é" \\n\t😀\u2028\n' + " ".join(f"{name}{number}" for number in range(300))


def test_what_requests_share_is_stored_once_and_each_is_rebuilt_as_it_was_received(lab):
    provider = lab.simulator(text=long_text("reply"), log="digests")
    apis = {"chat": "openai-chat", "claude": "anthropic", "gemini": "gemini"}
    endpoints = {name: {"api": api, "base_url": provider.base_url(api)} for name, api in apis.items()}
    models = {name: {"endpoint": name, "id": name, "price": PRICE, "batch": name == "gemini"} for name in apis}
    (lab.folder / "hooks.py").write_text(STEP)
    items = [{"id": name, "text": long_text(name) + "\n", "number": name[-1]} for name in ("item1", "item2")]
    ask = {
        "items": items,
        "samples": 2,
        "factors": {"tone": ["kind", "stern"]},
        "prompt": {"system": long_text("system"), "user": "Be {{ tone }}. {{ item.text | trim }}"},
    }
    rubric = long_text("rubric") + "{{ item.number }}{{ parent.text }}"
    stages = {
        "ask": ask,
        "judge": {"from": "ask", "models": ["chat", "claude"], "prompt": {"user": rubric}},
        "talk": {"items": items, "models": ["chat"], "protocol": "hooks.py:step", "prompt": {"user": "{{ item.id }}"}},
    }
    study = lab.study(provider, endpoints=endpoints, models=models, stages=stages, settings={"max_tokens": 2000})
    assert panelrun.run(study, lab.out).progress.totals == {"ok": 24 + 48 + 2}

    pieces = stored_pieces(lab.out)
    texts = sorted(json.loads(b'"%b"' % text) for _, text in pieces)
    assert texts == sorted(map(long_text, ["item1", "item2", "reply", "rubric", "system"]))
    intents = [record for record in raw_records(lab.out) if record["kind"] == "intent"]
    assert max(len(json.dumps(intent)) for intent in intents) < 1000
    assert any("batch" in intent for intent in intents)
    live = [hashlib.sha256(request_body(each, dict(pieces))).hexdigest() for each in intents if "batch" not in each]
    assert set(live) < set(served(provider))
    (shown,) = panelrun.show(lab.out, stage="judge", limit=1, trust=True)
    assert hashlib.sha256(shown.request.encode()).hexdigest() in live
    assert panelrun.verify(lab.out).requests == len(intents)

    (segment,) = lab.out.glob("pieces/*/*.jsonl")
    segment.write_bytes(segment.read_bytes().replace(b"rubric7 ", b"rubric8 "))
    with pytest.raises(DamagedRunError, match=r"pieces/.*changed since it was sealed"):
        panelrun.verify(lab.out)
    for name in ("seal.json", "inventory.json", "results.json"):
        (lab.out / name).unlink()
    shutil.rmtree(lab.out / "tables")
    (digest,) = (digest for digest, text in pieces if text.startswith(b"rubric"))
    with pytest.raises(DamagedRunError, match=f"piece {digest} is missing or damaged"):
        panelrun.verify(lab.out)


@pytest.mark.slow
def test_a_damaged_piece_is_named_and_never_sent_and_resuming_stores_it_again(lab):
    provider, redis = lab.simulator(log="bodies"), lab.redis()
    study = lab.study(provider, 5, stage={"prompt": {"user": long_text("rubric") + "{{ item.text }}"}})
    command = ("run", study, "--out", lab.out, "--redis", redis.url, "--workers", 0)
    running = lab.start(*command)
    jobs = wait_for(lambda: redis.client.keys("arq:job:*"))
    assert max(map(redis.client.strlen, jobs)) < 500
    ((digest, _),), (segment,) = stored_pieces(lab.out), lab.out.glob("pieces/*/*.jsonl")
    segment.write_bytes(segment.read_bytes().replace(b"rubric7 ", b"rubric8 "))
    lab.start("worker", "--redis", redis.url)
    assert running.wait() == 3
    assert f"piece {digest} is missing or damaged" in " ".join(running.output.split())
    assert provider.ledger().requests == 0

    redis.client.flushall()
    lab.panelrun(*command)
    assert list(served(provider).values()) == [1] * 5
    assert all(b"rubric7 " in request.body for request in provider.requests())
    assert panelrun.verify(lab.out).finished


_TEXTS = st.builds(lambda text, times: text * times, st.text('ab"\\n\né😀 ', min_size=1), st.sampled_from([1, 20, 600]))


@settings(max_examples=30, deadline=None)
@given(st.lists(_TEXTS, min_size=1, max_size=4), st.sampled_from(list(FORMATS)))
def test_the_parts_are_the_body_however_texts_repeat_or_overlap(texts, api):
    route = Route(model="m", model_id="m", endpoint="e", api=api, base_url="http://127.0.0.1:1", price=Price(1, 1))
    messages = [Message("system", texts[0]), Message("user", "".join(texts + texts[::-1]))]
    body = wire_format(route).encode(messages, Settings(max_tokens=1))
    if parts := cut(body, messages, texts[:1], texts[1:], {}):
        assert b"".join(chunks(parts, {piece.sha256: piece.content() for piece in pieces_in(parts)})) == body
        assert all(json.loads(b'"%b"' % piece.content()) for piece in pieces_in(parts))


class FullDisk(Folder):
    """Its first write is torn."""

    is_full = True

    def append(self, name, content):
        was_full, self.is_full = self.is_full, False
        super().append(name, content[: len(content) // 3] if was_full else content)
        if was_full:
            raise OSError("no space left")


def test_pieces_are_found_after_a_torn_write_and_after_a_restart_but_not_once_they_are_cut_short(tmp_path):
    store, contents = FullDisk(tmp_path), [letter * 2000 for letter in (b"a", b"b", b"c")]
    stored, pieces = StoredPieces(store), list(map(Piece.of, contents))
    with pytest.raises(OSError, match="no space"):
        stored.add(pieces[:2])
    stored.add(pieces)
    assert list(PieceReader(store).read(pieces).values()) == contents

    sizes = {file: file.stat().st_size for file in tmp_path.glob("pieces/*/*")}
    StoredPieces(store).add(again := list(map(Piece.of, contents)))
    assert [piece.place for piece in again] == [piece.place for piece in pieces]
    assert sizes == {file: file.stat().st_size for file in tmp_path.glob("pieces/*/*")}

    segment = tmp_path / pieces[2].place[0]
    segment.write_bytes(segment.read_bytes()[:-100])
    assert list(PieceReader(store).read(pieces).values()) == contents[:2]
    segment.unlink()
    assert PieceReader(store).read(pieces) == {}
