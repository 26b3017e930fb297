"""An endpoint's whole catalogue, kept as it came."""

import time

import msgspec

from panelrun.providers.catalogue import Entry, fetch_catalogue, read_catalogue
from panelrun.providers.steps import StepError
from panelrun.providers.wire import Api, RawPayload, Route
from panelrun.storage.attempts import Outcome
from panelrun.storage.run import read_document, timestamp, write_document
from panelrun.storage.store import Store
from panelrun.workers.keys import read_key
from panelrun.workers.model_client import kept_headers
from panelrun.workers.transport import start_steps

FOLDER = "catalogues"


class Snapshot(msgspec.Struct, kw_only=True):
    endpoint: str
    api: Api
    taken_at: str
    pages: list[Outcome] = []
    error: str | None = None


class Catalogue(msgspec.Struct, kw_only=True):
    taken_at: str
    entries: list[Entry] | None  # None if it could not be had whole
    error: str | None = None


def take_snapshot(store: Store, route: Route, *, simulated: bool) -> None:
    snapshot, key = Snapshot(endpoint=route.endpoint, api=route.api, taken_at=timestamp()), read_key(route)
    try:
        for page in start_steps(fetch_catalogue(route, key), key, use_proxy=not simulated).result():
            headers = kept_headers((name.encode(), value.encode()) for name, value in page.headers.items())
            snapshot.pages.append(kept := Outcome(attempt=route.endpoint, at=time.time()))
            kept.keep(page.status, headers, page.body, key)
    except StepError as error:
        snapshot.error = str(error)
    write_document(store, f"{FOLDER}/{len(store.children(FOLDER)) + 1:04d}.json", snapshot)


def read_catalogues(store: Store) -> dict[str, Catalogue]:
    """Each endpoint's latest."""
    snapshots = (read_document(store, name, Snapshot) for name in store.sizes(FOLDER))
    return {snapshot.endpoint: _read(snapshot) for snapshot in snapshots if snapshot}


def _read(snapshot: Snapshot) -> Catalogue:
    pages = [RawPayload(page.status or 0, page.headers, page.body_bytes) for page in snapshot.pages]
    try:
        entries = None if snapshot.error else read_catalogue(snapshot.api, pages)
    except StepError as error:
        return Catalogue(taken_at=snapshot.taken_at, entries=None, error=str(error))
    return Catalogue(taken_at=snapshot.taken_at, entries=entries, error=snapshot.error)
