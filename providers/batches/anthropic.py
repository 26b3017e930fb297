"""Anthropic's message batches. A batch carries no label of ours, so each line's id starts with the token."""

from collections.abc import Collection
from typing import Any

import msgspec

from panelrun.providers.batches.base import BatchApi, BatchLimits, BatchState, Search, Submission, never_ran
from panelrun.providers.cost import total
from panelrun.providers.faults import status_of_error
from panelrun.providers.lenient_json import dig, inner_bytes
from panelrun.providers.rate_limit_headers import unix_time
from panelrun.providers.steps import Steps, document, rows_at, segment, text_at
from panelrun.providers.wire import Fault, RawPayload

_LONGEST_LINE_ID = 64
# Our clock may be in the wrong time zone. Too much slack costs a wait; too little would submit a batch twice.
_CLOCK_SLACK = 24 * 3600


class AnthropicBatches(BatchApi):
    limits = BatchLimits(calls=100_000, bytes=256_000_000)

    def line_id(self, token: str, call_id: str) -> str:
        return f"{token}_{call_id}"[:_LONGEST_LINE_ID]

    def request_line(self, line_id: str, body: msgspec.Raw) -> dict[str, Any]:
        return {"custom_id": line_id, "params": body}

    def creation(self, token: str, lines: list[dict[str, Any]]) -> Steps[tuple[str, dict[str, Any]]]:
        yield from ()  # nothing is uploaded
        return self.endpoint.url("/messages/batches"), {"requests": lines}

    def find(self, submission: Submission, known: Collection[str] = ()) -> Steps[Search]:
        pages = yield from self.endpoint.pages_after_id("/messages/batches", "after_id", 1000)
        in_doubt = False
        for batch in (batch for page in pages for batch in rows_at(document(page), "data")):
            batch_id = text_at(batch, "id")
            if batch_id in known or not _could_be(batch, submission):
                continue
            state = self._state(batch)
            if state.ended:
                results = yield from self.results(submission, state)
                if any(result.line for result in results.results):
                    return Search(batch_id)
            else:
                in_doubt = True
        return Search(in_doubt=in_doubt)

    def poll(self, batch_id: str) -> Steps[BatchState]:
        polled = yield from self.endpoint.get(self.endpoint.url(f"/messages/batches/{segment(batch_id)}"))
        return self._state(document(polled))

    def outcome(self, fields: dict[str, Any], line: bytes) -> RawPayload | Fault:
        match dig(fields, "result", "type"):
            case "expired":
                return never_ran("expired")
            case "canceled":
                return never_ran("cancelled")
            case "errored":
                status = status_of_error(dig(fields, "result", "error", "error"))
                # Errored lines are free, even those that timed out, which as live calls might have been billed.
                return RawPayload(500 if status == 504 else status, {}, inner_bytes(fields, line, "result", "error"))
        return RawPayload(200, {}, inner_bytes(fields, line, "result", "message"))

    def _state(self, batch: Any) -> BatchState:
        state = text_at(batch, "processing_status")
        # Not the batch's results_url, which behind a proxy names the vendor's own host.
        results = self.endpoint.url(f"/messages/batches/{segment(text_at(batch, 'id'))}/results")
        return BatchState(state, state == "ended", (results,))


def _could_be(batch: dict[str, Any], submission: Submission) -> bool:
    """What cannot be read rules nothing out."""
    counts, created_at = batch.get("request_counts"), unix_time(str(batch.get("created_at")))
    size = total(*counts.values()) if isinstance(counts, dict) else None
    fits_in_time = created_at is None or created_at >= submission.created_at - _CLOCK_SLACK
    return fits_in_time and size in (None, 0, len(submission.call_ids))
