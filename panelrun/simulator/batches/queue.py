"""What the three batch APIs share: accepting a batch, and answering its lines once its time has come."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from random import Random
from typing import Literal

import msgspec

from panelrun.simulator.account import Account
from panelrun.simulator.exchange import RejectedError, Request, Response, json_response
from panelrun.simulator.formats.base import Format, Json
from panelrun.simulator.replies import rejection_response

DAY = 86_400


@dataclass
class Line:
    custom_id: str
    request: Request
    metadata: Json | None = None
    response: Response | None = None  # None in an ended batch: it expired

    @property
    def succeeded(self) -> bool:
        return self.response is not None and self.response.status == 200


@dataclass
class Batch:
    id: str
    wire: Format
    lines: list[Line]
    echoed: Json  # what its API repeats from the request that made it
    from_file: bool = False  # Gemini then answers with a file
    expires_whole: bool = False  # no line is answered if any expires
    state: Literal["running", "completed", "expired", "failed"] = "running"
    created_at: float = field(default_factory=time.time)
    ended_at: float | None = None

    @property
    def successes(self) -> int:
        return sum(line.succeeded for line in self.lines)

    @property
    def errors(self) -> int:
        return sum(line.response is not None for line in self.lines) - self.successes


class BatchQueue:
    """The accepted batches, each answered once its time has come."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self._running: list[Batch] = []
        self._random = Random(account.config.seed)
        self._dropped = 0

    def check_size(self, size: int) -> None:
        if size > (limit := self.account.config.batches.max_bytes):
            raise RejectedError("bad_request", f"A batch may have at most {limit} bytes; this one has {size}.")

    def accept(self, batch: Batch, description: Json) -> Response:
        config, ledger = self.account.config.batches, self.account.recorder.ledger
        if not 0 < len(batch.lines) <= config.max_requests:
            raise RejectedError("bad_request", f"A batch must have 1 to {config.max_requests} requests.")
        if len({line.custom_id for line in batch.lines}) < len(batch.lines):
            raise RejectedError("bad_request", "Each request of a batch needs an id of its own.")
        self._running.append(batch)
        ledger.batches += 1
        ledger.batch_lines += len(batch.lines)
        response = json_response(description)
        if self._dropped < config.drop_first:
            self._dropped += 1
            response.delivery = "drop"
        return response

    def catch_up(self) -> None:
        """Ends the batches that are due. Called before anyone looks, so that no timer is needed."""
        while self._running and self._running[0].created_at + self.account.config.batches.delay <= time.time():
            self._end(self._running.pop(0))

    def _end(self, batch: Batch) -> None:
        config = self.account.config.batches
        batch.ended_at = time.time()
        if config.fail:
            batch.state = "failed"
            return
        lines = self._random.sample(batch.lines, len(batch.lines))
        expired, failed = round(config.expired_share * len(lines)), round(config.failed_share * len(lines))
        batch.state = "expired" if expired else "completed"
        if expired and batch.expires_whole:
            return
        failure = rejection_response(batch.wire, RejectedError("server_error", "The server had an error."))
        for position, line in enumerate(lines[expired:]):
            line.response = (
                failure if position < failed else self.account.respond(batch.wire, line.request, line.custom_id)
            )
            if not _fits_a_line(line.response):
                line.response = failure
        if config.shuffle:
            batch.lines = lines


def _fits_a_line(response: Response) -> bool:
    return response.delivery == "whole" and response.body.startswith(b"{") and b"\n" not in response.body


def line_request(creation: Request, path: str, body: msgspec.Raw) -> Request:
    return Request(b"POST", path, "", creation.headers, bytes(body))


def json_lines(rows: list[Json]) -> bytes:
    return msgspec.json.Encoder().encode_lines(rows)


class BatchApi(ABC):
    """One vendor's batches and files."""

    def __init__(self, queue: BatchQueue) -> None:
        self.queue, self.new_id = queue, queue.account.new_id
        self.files: dict[str, bytes] = {}
        self._batches: dict[str, Batch] = {}

    @abstractmethod
    def describe(self, batch: Batch) -> Json: ...

    def accept(self, batch: Batch) -> Response:
        response = self.queue.accept(batch, self.describe(batch))
        self._batches[batch.id] = batch
        return response

    def batch(self, batch_id: str) -> Batch:
        if batch_id not in self._batches:
            raise RejectedError("not_found", f"No batch {batch_id}.")
        return self._batches[batch_id]

    def file(self, file_id: str) -> bytes:
        if file_id not in self.files:
            raise RejectedError("not_found", f"No file {file_id}.")
        return self.files[file_id]

    def show(self, _: Request, batch_id: str) -> Response:
        return json_response(self.describe(self.batch(batch_id)))

    def download(self, _: Request, file_id: str) -> Response:
        return Response(200, self.file(file_id), {"content-type": "application/octet-stream"})

    def page(self, after: str | None, limit: str) -> tuple[list[Json], bool]:
        """Newest first, and whether more follow."""
        shown_until = time.time() - self.queue.account.config.batches.listing_delay
        ids = [batch.id for batch in reversed(self._batches.values()) if batch.created_at <= shown_until]
        if not limit.isdecimal() or (after and after not in ids):
            raise RejectedError("bad_request", "No such page of batches.")
        rest = ids[ids.index(after) + 1 :] if after else ids
        return [self.describe(self._batches[batch_id]) for batch_id in rest[: int(limit)]], len(rest) > int(limit)

    def listing(self, request: Request, cursor: str) -> Json:
        """As OpenAI and Anthropic write a page."""
        rows, more = self.page(request.query.get(cursor), request.query.get("limit", "20"))
        first, last = (rows[0]["id"], rows[-1]["id"]) if rows else (None, None)
        return {"data": rows, "has_more": more, "first_id": first, "last_id": last}
