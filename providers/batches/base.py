"""What the three batch APIs share: splitting, one result for every call, and the types that a driver stores."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from panelrun.providers.lenient_json import dig, read_json
from panelrun.providers.steps import Endpoint, Steps, text_at
from panelrun.providers.wire import Fault, RawPayload

Call = tuple[str, bytes]  # its id, and the body that it would have as a live call

_SAFE_NAME = re.compile(r"[A-Za-z0-9_-]+")
_LONGEST_TOKEN = 32
_ENVELOPE_BYTES = 128  # more than any API wraps round a body, beside the call's id


class BatchLimits(msgspec.Struct, frozen=True):
    calls: int
    bytes: int


class Submission(msgspec.Struct, frozen=True):
    """To be stored durably before `submit`, as it is all there is to find a batch by after a crash."""

    token: str  # fresh for each submission: up to 32 letters, digits, _ or -
    call_ids: tuple[str, ...]
    created_at: float  # Unix time

    def __post_init__(self) -> None:
        if len(self.token) > _LONGEST_TOKEN or not all(map(_SAFE_NAME.fullmatch, (self.token, *self.call_ids))):
            raise ValueError("a token (of up to 32 characters) and call ids may hold only letters, digits, _ and -")


class Search(msgspec.Struct, frozen=True):
    """With neither an id nor doubt, the provider's listing has no such batch."""

    batch_id: str | None = None
    in_doubt: bool = False  # a batch that is still running may be the one: ask again later, and do not resubmit


class BatchState(msgspec.Struct, frozen=True):
    state: str  # in the vendor's words
    ended: bool
    result_urls: tuple[str, ...] = ()
    failure: Fault | None = None  # why calls with no line in the results have none


class BatchResult(msgspec.Struct, frozen=True):
    call_id: str
    # As the call's answer would have come live, for the wire format to decode; or why there is none.
    outcome: RawPayload | Fault
    line: bytes = b""  # exactly as the provider sent it


class BatchResults(msgspec.Struct, frozen=True):
    results: list[BatchResult]  # one for each call of the submission, in its order
    unclaimed: list[bytes]  # lines that are unreadable, repeated or for no call of ours


class BatchApi(ABC):
    """Bound to one route. Each method but `split` returns `Steps`, which may raise `StepError`."""

    limits: ClassVar[BatchLimits]
    name_field: ClassVar[str] = "id"  # of a batch
    id_field: ClassVar[str] = "custom_id"  # of a line

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def split(self, calls: Iterable[Call], limits: BatchLimits | None = None) -> Iterator[list[Call]]:
        """Into batches within the API's limits, or tighter ones. A call too big for any goes alone, to be rejected."""
        limits = limits or self.limits
        most_calls, most_bytes = min(limits.calls, self.limits.calls), min(limits.bytes, self.limits.bytes)
        batch: list[Call] = []
        size = 0
        for call in calls:
            needed = len(call[0]) + len(call[1]) + _ENVELOPE_BYTES
            if batch and (len(batch) == most_calls or size + needed > most_bytes):
                yield batch
                batch, size = [], 0
            batch.append(call)
            size += needed
        if batch:
            yield batch

    def submit(self, token: str, calls: Sequence[Call]) -> Steps[str]:
        """Gives the batch's id. Only the last request creates the batch, and it alone is not `repeatable`."""
        line_ids = self._calls_by_line_id(Submission(token, tuple(call_id for call_id, _ in calls), 0))
        lines = [
            self.request_line(line_id, msgspec.Raw(body)) for line_id, (_, body) in zip(line_ids, calls, strict=True)
        ]
        url, body = yield from self.creation(token, lines)
        created = yield from self.endpoint.post(url, msgspec.json.encode(body), repeatable=False)
        return text_at(read_json(created.body), self.name_field, in_doubt=True)

    def results(self, submission: Submission, state: BatchState) -> Steps[BatchResults]:
        """Of a batch that has ended."""
        if not state.ended:
            raise ValueError("a batch has no results until it has ended")
        waiting = self._calls_by_line_id(submission)
        found: dict[str, BatchResult] = {}
        unclaimed: list[bytes] = []
        for url in state.result_urls:
            download = yield from self.endpoint.get(url)
            for line in filter(bytes.strip, download.body.split(b"\n")):
                fields = read_json(line)
                line_id = dig(fields, self.id_field)
                if isinstance(line_id, str) and (call_id := waiting.pop(line_id, None)):
                    found[call_id] = BatchResult(call_id, self.outcome(fields, line), line)
                else:
                    unclaimed.append(line)
        missing = state.failure or Fault("transient", "batch_line_missing", "the results leave it out", billed=True)
        return BatchResults([found.get(each) or BatchResult(each, missing) for each in submission.call_ids], unclaimed)

    @abstractmethod
    def find(self, submission: Submission, known: Collection[str] = ()) -> Steps[Search]:
        """Looks for a batch whose creation may or may not have happened. `known` batch ids are not it."""

    @abstractmethod
    def poll(self, batch_id: str) -> Steps[BatchState]: ...

    @abstractmethod
    def request_line(self, line_id: str, body: msgspec.Raw) -> dict[str, Any]: ...

    @abstractmethod
    def creation(self, token: str, lines: list[dict[str, Any]]) -> Steps[tuple[str, dict[str, Any]]]:
        """Uploads what must be uploaded, and gives the address and the body that would create the batch."""

    @abstractmethod
    def outcome(self, fields: dict[str, Any], line: bytes) -> RawPayload | Fault: ...

    def line_id(self, token: str, call_id: str) -> str:
        return call_id

    def _calls_by_line_id(self, submission: Submission) -> dict[str, str]:
        calls = {self.line_id(submission.token, call_id): call_id for call_id in submission.call_ids}
        if len(calls) != len(submission.call_ids):
            raise ValueError("the calls of a batch must have distinct ids")
        return calls


def never_ran(why: str) -> Fault:
    return Fault("transient", f"batch_{why}", f"no reply came for this call, as its batch ended as {why}")
