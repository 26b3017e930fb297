import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from panelrun.errors import DamagedRunError
from panelrun.storage.attempts import RAW_DECODER, Outcome
from panelrun.storage.log import Cursor, LogReader, LogWriter
from panelrun.storage.seal import seal_segments, sealing
from panelrun.storage.store import Folder, pause_between_requests

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
bodies = st.lists(st.binary(max_size=40), min_size=2, max_size=6)


def outcome(body):
    record = Outcome(attempt="w.1", at=0)
    record.keep(200, {}, body, ())
    return record


def written(folder, contents):
    store = Folder(folder)
    writer = LogWriter(store, "log")
    writer.add(map(outcome, contents))
    writer.flush()
    return store, folder / "log/00000001.jsonl"


def read(store, cursor=None):
    return [record.body_bytes for record in LogReader(store, "log", RAW_DECODER, cursor or Cursor())]


@seeded
@given(bodies, st.data())
def test_a_segment_cut_anywhere_gives_its_whole_records_and_can_be_continued(tmp_path_factory, contents, data):
    store, segment = written(tmp_path_factory.mktemp("log"), contents)
    kept = segment.read_bytes()[: data.draw(st.integers(0, segment.stat().st_size))]
    segment.write_bytes(kept)
    cursor = Cursor()
    assert read(store, cursor) == contents[: kept.count(b"\n")]
    writer = LogWriter(store, "log", cursor.seq)
    writer.add([outcome(b"next")])
    writer.flush()
    assert read(store, cursor) == [b"next"]
    assert read(store) == [*contents[: kept.count(b"\n")], b"next"]


@seeded
@given(bodies, st.data())
def test_a_changed_byte_is_never_read_as_a_record(tmp_path_factory, contents, data):
    store, segment = written(tmp_path_factory.mktemp("log"), contents)
    damaged = bytearray(segment.read_bytes())
    place = data.draw(st.integers(0, len(damaged) - 1))
    intact = damaged[:place].count(b"\n")
    in_the_tail = damaged[place + 1 :].count(b"\n") <= 1
    damaged[place] ^= data.draw(st.integers(1, 255))
    segment.write_bytes(damaged)
    if in_the_tail:
        assert read(store) == contents[:intact]
    else:
        with pytest.raises(DamagedRunError, match=f"record {intact + 1} is missing"):
            read(store)


class FillingFolder(Folder):
    room = None

    def append(self, name, content):
        super().append(name, content[: self.room])
        if self.room is not None:
            raise OSError("No space left on device")


@seeded
@given(bodies, st.lists(st.integers(0, 400), max_size=4))
def test_a_group_written_again_after_failures_is_read_once(tmp_path_factory, contents, rooms):
    store, cursor, seen = FillingFolder(tmp_path_factory.mktemp("log")), Cursor(), []
    writer = LogWriter(store, "log")
    writer.add(map(outcome, contents))
    for store.room in rooms:
        with pytest.raises(OSError, match="No space"):
            writer.flush()
        seen += read(store, cursor)
    store.room = None
    writer.flush()
    assert seen + read(store, cursor) == read(store) == contents


def test_an_echoed_key_is_the_only_change_and_is_flagged():
    key, record = "made/up-key-123", Outcome(attempt="w.1", at=0)
    record.keep(401, {"x-echo": key}, b'{"a":"made/up-key-123","b":"made\\/up-key-123"}', [key])
    assert record.redacted
    assert record.body == '{"a":"[REDACTED]","b":"[REDACTED]"}'
    assert b"up-key" not in msgspec.json.encode(record)


def test_a_trickle_of_records_costs_a_bucket_five_writes_a_second_and_a_flood_does_not_wait():
    age, writes = 0.0, 0
    while age < 600:
        age, writes = age + max(0.005, pause_between_requests(0.2, age, records=3)), writes + 1
    assert 3000 < writes < 3200
    assert pause_between_requests(0.2, age, records=500) == 0


def test_a_segment_that_grows_after_its_early_hash_is_sealed_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("panelrun.storage.seal.READ_BYTES", 4)
    store = Folder(tmp_path)
    for name in ("raw/a/00000001.jsonl", "raw/a/00000002.jsonl"):
        store.append(name, b"a line\n")
    with sealing(store) as finish:
        store.append("raw/a/00000002.jsonl", b"another\n")
        store.append("raw/b/00000001.jsonl", b"torn")
        assert list(finish().items()) == list(seal_segments(store).items())
