"""Which path leads where: the five formats, the catalogue, the batch APIs, and `/_sim/` for the handle."""

import re
import traceback
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache, partial

import msgspec

from panelrun.errors import InputError
from panelrun.simulator.account import Account
from panelrun.simulator.batches.anthropic import AnthropicBatches
from panelrun.simulator.batches.gemini import GeminiBatches
from panelrun.simulator.batches.openai import OpenAIBatches
from panelrun.simulator.batches.queue import BatchQueue
from panelrun.simulator.exchange import Handler, RejectedError, Request, Response, json_response
from panelrun.simulator.formats.anthropic import ANTHROPIC
from panelrun.simulator.formats.base import Format
from panelrun.simulator.formats.gemini import GEMINI
from panelrun.simulator.formats.ollama import OLLAMA
from panelrun.simulator.formats.openai import CHAT
from panelrun.simulator.formats.responses import RESPONSES
from panelrun.simulator.replies import rejection_response

_GENERATION: dict[str, Format] = {
    "/chat/completions": CHAT,
    "/responses": RESPONSES,
    "/messages": ANTHROPIC,
    ":rawPredict": ANTHROPIC,
    ":streamRawPredict": ANTHROPIC,
    ":generateContent": GEMINI,
    ":streamGenerateContent": GEMINI,
    "/api/chat": OLLAMA,
}


class Server:
    """Leads each request to the handler of its path."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._control: dict[str, Handler] = {
            "GET /_sim/ledger": lambda _: json_response(account.ledger()),
            "GET /_sim/requests": self._requests,
            "POST /_sim/config": self._configure,
            "POST /_sim/trials": self._announce_trials,
        }
        self._batch_queue = BatchQueue(account)
        gemini = GeminiBatches(self._batch_queue)
        self._services: list[tuple[Format, bool, dict[str, Handler]]] = [  # the format of errors; needs the key
            (CHAT, False, {"GET .*/models": self._catalogue}),
            (CHAT, True, OpenAIBatches(self._batch_queue).routes()),
            (ANTHROPIC, True, AnthropicBatches(self._batch_queue).routes()),
            (GEMINI, True, gemini.routes()),
            (GEMINI, False, {"POST /upload/v1beta/(files/[^/]+)": gemini.continue_upload}),
        ]
        self._handler = lru_cache(maxsize=1024)(self._find_handler)

    def respond(self, request: Request) -> Response:
        try:
            return self._handler(request.method, request.path)(request)
        except Exception as error:  # our own fault: say so, or the client would wait for its deadline
            traceback.print_exc()
            return rejection_response(CHAT, RejectedError("server_error", f"The simulator failed: {error!r}"))

    def _find_handler(self, method: bytes, path: str) -> Callable[[Request], Response]:
        line = f"{method.decode()} {path}"
        if line in self._control:
            return partial(self._serve, CHAT, False, self._control[line], ())
        for ending, wire in _GENERATION.items():
            if method == b"POST" and path.endswith(ending):
                return partial(self._account.respond, wire)
        for wire, needs_key, routes in self._services:
            for pattern, handler in routes.items():
                if match := re.fullmatch(pattern, line):
                    return partial(self._serve, wire, needs_key, handler, match.groups())
        return lambda _: rejection_response(CHAT, RejectedError("not_found", f"Nothing answers {line}."))

    def _serve(
        self, wire: Format, needs_key: bool, handler: Handler, groups: tuple[str, ...], request: Request
    ) -> Response:
        try:
            if needs_key:
                self._account.check_key(request)
            self._batch_queue.catch_up()
            return handler(request, *groups)
        except RejectedError as rejection:
            return rejection_response(wire, rejection, self._account.config.retry_after)

    def _catalogue(self, _: Request) -> Response:
        """OpenRouter's shape, which adds prices to OpenAI's."""
        rows = [
            {
                "id": model_id,
                "object": "model",
                "created": 0,
                "owned_by": "simulator",
                "canonical_slug": model_id,
                "pricing": {"prompt": _per_token(model.price.input), "completion": _per_token(model.price.output)},
            }
            for model_id, model in self._account.catalogue().items()
        ]
        return json_response({"object": "list", "data": rows, "links": {"next": None}, "total_count": len(rows)})

    def _requests(self, _: Request) -> Response:
        if self._account.config.log is None:
            return Response(400, b'the simulator keeps no requests; start it with log="digests" or log="bodies"')
        return json_response(self._account.recorder.requests)

    def _configure(self, request: Request) -> Response:
        try:
            self._account.configure(self._account.config.changed(msgspec.json.decode(request.body, type=dict)))
        except (msgspec.DecodeError, InputError) as error:
            return Response(400, str(error).encode())
        return json_response({})

    def _announce_trials(self, request: Request) -> Response:
        if self._account.study is None:
            return Response(400, b"the simulator was started without a study, so it knows no trials")
        try:
            self._account.study.announce(request.body)
        except msgspec.DecodeError as error:
            return Response(400, str(error).encode())
        return json_response({})


def _per_token(per_million: float) -> str:
    return format(Decimal(str(per_million)).scaleb(-6).normalize(), "f")
