"""Reading the raw record afresh under a design. Any call whose id has a stored reply gets that reply, so an amended
or reopened run keeps all that still applies, and a verification needs nothing but raw bytes and recorded choices."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Self

import msgspec

from panelrun.providers.wire import Reply
from panelrun.readings import Reading, Status
from panelrun.runs.journal import Journal
from panelrun.runs.ledger import Books, Ledger
from panelrun.storage.folder import Folder
from panelrun.storage.journal import Admitted, Counted, JournalEntry, read_journal
from panelrun.storage.run import StoredRun
from panelrun.trials.admission import Admissions
from panelrun.trials.collection import Collection

_StoredReply = tuple[Reply, int, str]  # with its cost and its attempt
_decode = msgspec.msgpack.Decoder(_StoredReply).decode


class StoredReplies:
    """The reply that counts for each call: the one that the journal chose, else the first stored. Kept on disk."""

    def __init__(self, run: StoredRun, *, keep_failures: bool, edition: int | None = None) -> None:
        """Rosters and failures are those of the journal's latest edition, or of an earlier design's `edition`."""
        self.ledger = Ledger(run, Books())
        self.failures: dict[str, tuple[Status, str | None, str | None]] = {}
        self.rosters: dict[str, Admitted] = {}
        self._stack = ExitStack()
        self._file = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._places: dict[str, int] = {}  # offset and length in one number, to keep a million of them small
        chosen = self._read_choices(run, keep_failures, edition or run.manifest.edition)
        offset = 0
        for landed in self.ledger.catch_up():
            call, attempt = landed.intent.call, landed.intent.attempt
            if isinstance(landed.answer, Reply) and (call not in self._places or chosen.get(call) == hash(attempt)):
                length = self._file.write(msgspec.msgpack.encode((landed.answer, landed.billed, attempt)))
                self._places[call] = offset << 32 | length
                offset += length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def ignore_late_replies(self) -> list[str]:
        """Keep to the journal where it gave up on a call before a reply came. Returns those calls."""
        return [call for call in self.failures if self._places.pop(call, None) is not None]

    def replay(self, collection: Collection, readings: Callable[[], Iterable[Reading]]) -> Iterator[JournalEntry]:
        """Advance a collection as far as storage allows. `readings` must cover the entries yielded so far."""
        yield from collection.read_imports()
        admissions, swept = Admissions(collection), set()
        while True:
            for name, state in collection.stages.items():
                parent = state.trials.parent
                if name not in swept and state.roster is not None and (not parent or parent.name in swept):
                    swept.add(name)
                    yield from self._sweep(collection, name)
                    yield from collection.fail_those_without_prompt()
            waiting = [name for name, state in collection.stages.items() if state.roster is None]
            for name in waiting:
                if (kept := self.rosters.get(name)) is not None:
                    yield collection.admit(name, kept.models, kept.left_out)
            yield from admissions.decide(readings)
            if all(collection.stages[name].roster is None for name in waiting):
                return

    def replay_aside(self, collection: Collection) -> Callable[[], Iterator[Reading]]:
        """Replay into a journal of its own, which lasts as long as this does. Returns what gives the readings."""
        journal = Journal(Folder(Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="panelrun-")))), 1)
        for entry in self.replay(collection, journal.readings):
            journal.add(entry)
        return lambda: chain(journal.readings(), collection.unsent())

    def _sweep(self, collection: Collection, stage: str) -> Iterator[Counted]:
        in_flight = {intent.call: intent for intent in self.ledger.books.open.values()}
        for number in collection.open_trials(stage):
            while call := collection.call_for(stage, number):
                if (place := self._places.get(call.id)) is not None:
                    self._file.seek(place >> 32)
                    yield collection.count(call, *_decode(self._file.read(place & 0xFFFFFFFF)))
                elif failure := self.failures.get(call.id):
                    yield collection.give_up(call, *failure)
                else:
                    if intent := in_flight.get(call.id):
                        intent.trial = number  # an amendment renumbers trials, and its reply must still find it
                    break

    def _read_choices(self, run: StoredRun, keep_failures: bool, wanted: int) -> dict[str, int]:
        chosen: dict[str, int] = {}
        for edition in range(1, run.manifest.edition + 1):
            for entry in read_journal(run.store, edition):
                if isinstance(entry, Admitted):
                    if edition == wanted:
                        self.rosters[entry.stage] = entry
                elif (reading := entry.reading).call_id and entry.attempt:
                    chosen[reading.call_id] = hash(entry.attempt)
                elif reading.call_id and not reading.answered and edition >= wanted and keep_failures:
                    self.failures[reading.call_id] = reading.status, reading.reason, reading.detail
        return chosen
