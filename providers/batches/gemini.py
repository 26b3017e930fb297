"""Gemini's batches, by way of its Files API."""

from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import msgspec

from panelrun.providers.batches.base import BatchApi, BatchLimits, BatchState, Search, Submission, never_ran
from panelrun.providers.faults import read_failure, status_of_error
from panelrun.providers.gemini import model_path
from panelrun.providers.lenient_json import dig, inner_bytes
from panelrun.providers.steps import Steps, document, rows_at, segment, text_at
from panelrun.providers.wire import Fault, RawPayload

_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")


class GeminiBatches(BatchApi):
    # Gemini takes 2 GB and any number of calls, but a batch and its results must fit in our memory.
    limits = BatchLimits(calls=50_000, bytes=200_000_000)
    name_field = "name"
    id_field = "key"

    def request_line(self, line_id: str, body: msgspec.Raw) -> dict[str, Any]:
        return {"key": line_id, "request": body}

    def creation(self, token: str, lines: list[dict[str, Any]]) -> Steps[tuple[str, dict[str, Any]]]:
        content = msgspec.json.Encoder().encode_lines(lines)
        started = yield from self.endpoint.post(
            self._media_url("upload", "/files"),
            msgspec.json.encode({"file": {"displayName": token}}),
            {
                "x-goog-upload-protocol": "resumable",
                "x-goog-upload-command": "start",
                "x-goog-upload-header-content-length": str(len(content)),
                "x-goog-upload-header-content-type": "application/jsonl",
            },
        )
        uploaded = yield from self.endpoint.post(
            text_at(dict(started.headers), "x-goog-upload-url"),
            content,
            {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"},
        )
        batch = {"displayName": token, "inputConfig": {"fileName": text_at(document(uploaded), "file", "name")}}
        return self.endpoint.url(f"{model_path(self.endpoint.route.model_id)}:batchGenerateContent"), {"batch": batch}

    def find(self, submission: Submission, known: Collection[str] = ()) -> Steps[Search]:
        pages = yield from self.endpoint.pages_by_token("/batches", 100)
        for page in pages:
            for batch in rows_at(document(page), "operations", absent_if_empty=True):
                if dig(batch, "metadata", "displayName") == submission.token:
                    return Search(text_at(batch, "name"))
        return Search()

    def poll(self, batch_id: str) -> Steps[BatchState]:
        url = self.endpoint.url(f"/batches/{segment(batch_id.removeprefix('batches/'))}")
        batch = document((yield from self.endpoint.get(url)))
        state = text_at(batch, "metadata", "state").rpartition("_")[2]
        urls: tuple[str, ...] = ()
        if state == "SUCCEEDED" or dig(batch, "metadata", "output", "responsesFile"):
            file = text_at(batch, "metadata", "output", "responsesFile").removeprefix("files/")
            urls = (self._media_url("download", f"/files/{segment(file)}:download", alt="media"),)
        failure = None
        if state in _ENDED and state != "SUCCEEDED":
            failure = (
                read_failure(self.endpoint.route, batch.get("error")) if state == "FAILED" else never_ran(state.lower())
            )
            # Calls that ran are not returned, and nothing says that they are free.
            failure.billed = dig(batch, "metadata", "batchStats", "successfulRequestCount") not in (None, 0, "0")
        return BatchState(state, state in _ENDED, urls, failure)

    def outcome(self, fields: dict[str, Any], line: bytes) -> RawPayload | Fault:
        if error := fields.get("error"):
            return RawPayload(status_of_error(error), {}, line)
        return RawPayload(200, {}, inner_bytes(fields, line, "response"))

    def _media_url(self, service: str, path: str, **query: str) -> str:
        """Files travel by /upload/v1beta/… and /download/v1beta/…, with the service before the version."""
        url = urlsplit(self.endpoint.url(path, **query))
        root, _, version = url.path.removesuffix(path).rpartition("/")
        return url._replace(path=f"{root}/{service}/{version}{path}").geturl()
