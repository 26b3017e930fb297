"""Keeping the journal: buffering the scheduler's decisions, and reading them back as a table's worth of readings."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from panelrun.readings import Reading
from panelrun.storage.journal import Counted, JournalEntry, journal_folder, read_journal
from panelrun.storage.log import LogWriter
from panelrun.storage.store import Store
from panelrun.trials.collection import Collection

GROUP_ENTRIES = 4000


class Journal:
    def __init__(self, store: Store, edition: int, seq: int = 0) -> None:
        self._store = store
        self._edition = edition
        self._writer = LogWriter(store, journal_folder(edition), seq)

    @classmethod
    def resume(cls, store: Store, edition: int, collection: Collection) -> "Journal":
        """Bring a new collection to where the journal left off."""
        reader = read_journal(store, edition)
        for entry in reader:
            collection.restore(entry)
        return cls(store, edition, reader.cursor.seq)

    @property
    def seq(self) -> int:
        return self._writer.seq

    def add(self, entry: JournalEntry) -> None:
        self._writer.add((entry,))
        if self._writer.seq % GROUP_ENTRIES == 0:
            with suppress(OSError):  # the next `flush` raises it, at a point where the caller can cope
                self.flush()

    def flush(self) -> None:
        self._writer.flush()

    def readings(self) -> Iterator[Reading]:
        self.flush()
        for entry in islice(read_journal(self._store, self._edition), self.seq):  # a scheduler may be adding more
            if type(entry) is Counted and entry.next_message is None:
                yield entry.reading
