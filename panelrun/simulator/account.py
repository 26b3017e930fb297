"""One simulated account: it checks the key, applies faults and limits, answers, and books the charge."""

import os
import time
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from panelrun.errors import InputError
from panelrun.simulator import replies
from panelrun.simulator.caching import PromptCache
from panelrun.simulator.config import Behaviour, FaultRule, Limits, SimulatorConfig
from panelrun.simulator.exchange import Answer, Completion, Prompt, RejectedError, Request, Response, spoil
from panelrun.simulator.faults import NO_REPLIES, REJECTIONS, SIGNALS, Faults
from panelrun.simulator.formats.base import Format
from panelrun.simulator.ledger import NO_STATUS, Ledger, LoggedRequest, Recorder, bill, digest
from panelrun.simulator.limits import Limiter, Slots

if TYPE_CHECKING:
    from panelrun.simulator.scripted_study import ScriptedStudy, TrialKey

_KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")


@dataclass(slots=True)
class _Model:
    behaviour: Behaviour
    faults: Faults
    limiter: Limiter
    slots: Slots | None
    cache: PromptCache


@dataclass(slots=True)
class _Call:
    """What is known so far of one request for a reply."""

    request: Request
    custom_id: str | None  # of a batch line
    name: str = ""
    model: _Model | None = None
    rule: FaultRule | None = None
    completion: Completion | None = None
    billed: Completion | None = None
    work: float = 0.0  # seconds that the model takes over it


class Account:
    """Answers each request as one provider account would, and bills for it."""

    def __init__(self, config: SimulatorConfig, study: "ScriptedStudy | None") -> None:
        self.recorder = Recorder()
        self.study = study
        self._random = Random(config.seed)
        self._id_prefix = f"sim{os.urandom(4).hex()}n"  # ids stay unique across restarts
        self._ids = self._answers = 0
        self._faults = Faults((), "")
        self._limiter = Limiter(Limits())
        self._models: dict[str, _Model] = {}
        self.configure(config)

    def configure(self, config: SimulatorConfig) -> None:
        """Limits and faults that did not change keep their counts."""
        faults = self._faults if config.faults == self._faults.rules else Faults(config.faults, str(config.seed))
        models = {name: self._build(config, name, faults) for name in (*self._models, *config.models)}
        self.config, self._faults, self._models = config, faults, models
        if config.limits != self._limiter.limits:
            self._limiter = Limiter(config.limits)

    def _build(self, config: SimulatorConfig, name: str, faults: Faults) -> _Model:
        behaviour, old = config.behaviour(name), self._models.get(name)
        if "faults" in config.models.get(name, ()):
            same = old and old.faults.rules == behaviour.faults
            faults = old.faults if old and same else Faults(behaviour.faults, f"{config.seed} {name}")
        limiter = old.limiter if old and old.limiter.limits == behaviour.limits else Limiter(behaviour.limits)
        slots = Slots(behaviour.slots) if behaviour.slots else None
        slots = old.slots if old and old.behaviour.slots == behaviour.slots else slots
        return _Model(behaviour, faults, limiter, slots, old.cache if old else PromptCache())

    def ledger(self) -> Ledger:
        ledger = self.recorder.summed()
        ledger.limit_use = self._limiter.use()
        for name in ledger.models.keys() & self._models.keys():
            ledger.models[name].limit_use = self._models[name].limiter.use()
        return ledger

    def catalogue(self) -> dict[str, Behaviour]:
        listed = {
            name: model.behaviour for name in self.config.models if (model := self._models[name]).behaviour.listed
        }
        return self.study.catalogue(listed) if self.study else listed

    def new_id(self) -> str:
        self._ids += 1
        return f"{self._id_prefix}{self._ids}"

    def check_key(self, request: Request) -> None:
        key = ""
        for name in _KEY_HEADERS:
            if value := request.headers.get(name):
                key = value.decode("latin-1").removeprefix("Bearer ")
                keys = self.recorder.ledger.keys
                keys[key] = keys.get(key, 0) + 1
                break
        if self.config.key is not None and key != self.config.key:
            raise RejectedError("bad_key", f"Incorrect API key provided: {key}.")

    def respond(self, wire: Format, request: Request, custom_id: str | None = None) -> Response:
        """Answers a live request, or the line of a batch that has `custom_id`."""
        call = _Call(request, custom_id)
        try:
            response = self._answer(wire, call)
        except RejectedError as rejection:
            response = replies.rejection_response(wire, rejection, self.config.retry_after)
        if call.rule and call.rule.status:
            response.status = call.rule.status
        status = NO_STATUS if response.delivery in ("drop", "stall") else response.status
        if call.model and custom_id is None:
            self._hold(call, response, status)
            for limiter in (self._limiter, call.model.limiter):
                if not limiter.is_open:
                    response.headers.update(wire.limit_headers(limiter.statuses()))
        self.recorder.count(call.name, status, call.billed)
        if self.config.log:
            self._log(call, status, response.delay)
        return response

    def _hold(self, call: _Call, response: Response, status: int) -> None:
        """Counts a live request as in flight until its answer has gone, unless it is rejected at once."""
        if call.rule and call.rule.delay is not None:
            response.delay = call.rule.delay
        if call.completion or response.delay:
            totals, is_reply = self.recorder.totals(call.name), call.completion and status == 200
            response.on_end = partial(self.recorder.end, totals, call.work if is_reply else None)
            self.recorder.begin(totals, call.work)

    def _answer(self, wire: Format, call: _Call) -> Response:
        live = call.custom_id is None
        prompt = wire.read(call.request)
        if prompt.stream and not live:
            raise RejectedError("bad_request", "A line of a batch cannot stream.")
        trial = self.study.trial_of(call.request, call.custom_id) if self.study else None
        name = call.name = self.study.model_of(trial, prompt.model) if self.study else prompt.model
        if live:
            self.check_key(call.request)
        if (model := self._models.get(name)) is None:
            model = self._models[name] = self._build(self.config, name, self._faults)
        call.model, behaviour = model, model.behaviour
        if not behaviour.listed:
            raise RejectedError("unknown_model", f"The model `{prompt.model}` does not exist.")
        rule = call.rule = model.faults.strike(prompt, call.request.body) if model.faults.rules else None

        scripted = self._scripted(self.study, trial, name, prompt) if self.study else None
        answer = scripted or replies.configured_answer(behaviour, prompt, self._answers + 1, self._random)
        if rule:
            answer = spoil(answer, rule.fault, prompt.cap)
        completion = replies.complete(wire, self.new_id(), answer, prompt, behaviour)
        cached = None
        if (
            behaviour.cache
            and wire.counts_cache_reads
            and not (behaviour.cached_tokens or behaviour.cache_write_tokens)
        ):
            cached = model.cache.use(call.request, prompt, completion.input_tokens, behaviour.cache)
        if cached:
            completion.cached_tokens, completion.cache_write_tokens = cached.read, cached.written
        at_breakpoints = bool(cached and cached.at_breakpoints)
        completion.cost = bill(behaviour.price, completion, batched=not live, at_breakpoints=at_breakpoints)
        if rule and (rule.fault in REJECTIONS or rule.fault in SIGNALS):
            call.billed = completion if rule.billed else None
            if rule.fault in REJECTIONS:
                raise RejectedError(rule.fault, REJECTIONS[rule.fault], rule.retry_after)
            return replies.signal_response(rule, self.config.retry_after)
        work = replies.writing_seconds(behaviour, self._random) if live else 0.0
        if live and not (self._limiter.is_open and model.limiter.is_open):
            call.rule = None  # a request that a limit rejects never meets its fault
            self._pass_limits(name, model, prompt, completion, work)
            call.rule = rule

        self._answers += 1
        call.completion, call.work = completion, work
        if not rule or (rule.fault not in NO_REPLIES if rule.billed is None else rule.billed):
            call.billed = completion
        response = replies.reply_response(wire, wire.reply(completion, behaviour), prompt, rule)
        if wire.request_id_header:
            response.headers.setdefault(wire.request_id_header, completion.id)
        if live:
            response.delay = work + (model.slots.queue(work, time.monotonic()) if model.slots else 0.0)
            response.drip_seconds = self.config.drip_seconds
        if cached and call.billed:
            model.cache.keep(cached, response.delay)
        return response

    def _scripted(self, study: "ScriptedStudy", trial: "TrialKey | None", name: str, prompt: Prompt) -> Answer | None:
        try:
            answer = study.answer(trial, name, prompt.messages)
        except InputError as error:
            self.recorder.ledger.script_error = self.recorder.ledger.script_error or str(error)
            raise RejectedError("bad_request", str(error)) from None
        if answer and answer.fault == "unavailable":
            raise RejectedError("unknown_model", f"The model `{prompt.model}` does not exist.")
        if answer and answer.fault == "failed":  # for good, as it would fail again: a 500 would only make the run wait
            raise RejectedError("bad_request", "A simulated failure.")
        return answer

    def _pass_limits(self, name: str, model: _Model, prompt: Prompt, completion: Completion, work: float) -> None:
        asked = []
        for limiter, totals in ((self._limiter, self.recorder.ledger), (model.limiter, self.recorder.totals(name))):
            if not limiter.is_open:
                amounts = limiter.amounts(completion.input_tokens, completion.output_tokens, prompt.cap)
                limiter.check(amounts, totals.in_flight)
                asked.append((limiter, amounts))
        for limiter, amounts in asked:
            limiter.take(amounts, completion.output_tokens, work)

    def _log(self, call: _Call, status: int, seconds: float) -> None:
        request, billed, whole = call.request, call.billed, self.config.log == "bodies"
        entry = LoggedRequest(
            at=time.time(),
            seconds=seconds,
            model=call.name,
            status=status,
            billed=billed.cost if billed else 0,
            input_tokens=billed.input_tokens if billed else 0,
            output_tokens=billed.output_tokens if billed else 0,
            digest=digest(request.body),
            reply_id=call.completion.id if call.completion else None,
            fault=call.rule.fault if call.rule else None,
            custom_id=call.custom_id,
            body=request.body if whole else None,
            headers={name.decode("latin-1"): request.header(name) for name in request.headers} if whole else None,
        )
        self.recorder.requests.append(entry)
