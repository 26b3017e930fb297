"""Which candidates still answer: rounds of one fixed question to each, spaced in time."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import msgspec

from panelrun.broker.jobs import Call
from panelrun.probe.catalogues import read_catalogues, take_snapshot
from panelrun.probe.verdicts import Evidence, Verdict, classify
from panelrun.providers.cost import estimated_input_tokens, output_bound, worst_case
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import Fault, Message, Route, Settings, UnsupportedSettingError
from panelrun.runs.attempt_log import AttemptLog, Manifest, Spend
from panelrun.runs.ledger import Landed
from panelrun.scheduler.direct import DirectSender
from panelrun.scheduler.health import ACCOUNT_FAULTS
from panelrun.trials.calls import digest

MANIFEST_FILE = "probe.json"
QUESTION = Message("user", "Reply with exactly the word: ready")
SETTINGS = Settings(temperature=0, max_tokens=300)


class ProbeManifest(Manifest, kw_only=True):
    """Its routes are the candidates, in order."""

    attempts: int
    every_s: float
    panel_size: int | None
    without_temperature: list[str]  # the models that the study says take none


class ProbeReport(msgspec.Struct, kw_only=True):
    location: str
    name: str
    simulated: bool
    started_at: str
    rounds: int  # whole ones
    attempts: int
    verdicts: dict[str, Verdict]
    evidence: dict[str, Evidence]
    panel: list[str]
    panel_size: int | None
    spend: Spend
    stopped: str | None = None  # why it is not finished

    @property
    def finished(self) -> bool:
        return self.stopped is None


def probe_calls(manifest: ProbeManifest, round_number: int) -> list[Call]:
    calls = []
    for model, route in manifest.routes.items():
        settings = Settings(max_tokens=SETTINGS.max_tokens)
        body = wire_format(route).encode([QUESTION], settings)
        if model not in manifest.without_temperature:
            with suppress(UnsupportedSettingError):  # it is known to reject a temperature, and would seem silent
                body, settings = wire_format(route).encode([QUESTION], SETTINGS), SETTINGS
        call = Call(
            reserve=worst_case(route, len(body), settings),
            input_tokens=estimated_input_tokens(len(body)),
            output_tokens=output_bound(route, settings),
            id=digest(f"probe {round_number} {model} ".encode() + body),
            stage="probe",
            trial=round_number,
            model=model,
            seed=None,
            label=None,
            body=msgspec.Raw(body),
        )
        calls.append(call)
    return calls


def send_rounds(
    attempt_log: AttemptLog,
    manifest: ProbeManifest,
    sender: DirectSender,
    destinations: Mapping[str, Route],
    on_round: Callable[[ProbeReport], None] | None,
) -> str | None:
    """Returns why it stopped early. A round that was cut short is kept and never made up, since its witnesses
    would be from another time."""
    while whole_rounds(attempt_log, manifest) < manifest.attempts:
        earlier = [*(each.intent for each in attempt_log.landed), *attempt_log.ledger.books.abandoned.values()]
        if earlier:
            sender.rest(min(max(intent.at for intent in earlier) + manifest.every_s - time.time(), manifest.every_s))
        if sender.stopped:
            return sender.stopped
        _snapshot_catalogues(attempt_log, destinations)
        landed = sender.send(probe_calls(manifest, max((intent.trial for intent in earlier), default=0) + 1))
        if trouble := _account_trouble(manifest, landed):
            return trouble
        if on_round:
            on_round(report(attempt_log, manifest))
    return None


def whole_rounds(attempt_log: AttemptLog, manifest: ProbeManifest) -> int:
    rounds: dict[int, list[Landed]] = {}
    for each in attempt_log.landed:
        rounds.setdefault(each.intent.trial, []).append(each)
    return sum(len(made) == len(manifest.routes) and not _account_trouble(manifest, made) for made in rounds.values())


def report(attempt_log: AttemptLog, manifest: ProbeManifest, stopped: str | None = None) -> ProbeReport:
    evidence = classify(manifest.routes, attempt_log.landed, read_catalogues(attempt_log.store), manifest.attempts)
    rounds = whole_rounds(attempt_log, manifest)
    is_finished = rounds >= manifest.attempts
    answering = [model for model, found in evidence.items() if found.verdict == "answered"]
    return ProbeReport(
        location=attempt_log.store.location,
        name=manifest.name,
        simulated=manifest.simulated,
        started_at=manifest.created_at,
        rounds=rounds,
        attempts=manifest.attempts,
        verdicts={model: found.verdict for model, found in evidence.items()},
        evidence=evidence,
        panel=answering[: manifest.panel_size] if is_finished else [],  # an earlier candidate may yet answer
        panel_size=manifest.panel_size,
        spend=attempt_log.spend,
        stopped=None if is_finished else stopped or f"{rounds} of {manifest.attempts} rounds are done",
    )


def _snapshot_catalogues(attempt_log: AttemptLog, destinations: Mapping[str, Route]) -> None:
    had = read_catalogues(attempt_log.store)
    for endpoint, route in {route.endpoint: route for route in destinations.values()}.items():
        if endpoint not in had or had[endpoint].entries is None:
            take_snapshot(attempt_log.store, route, simulated=attempt_log.manifest.simulated)


def _account_trouble(manifest: ProbeManifest, landed: Sequence[Landed]) -> str | None:
    """Only if it struck all of an endpoint's candidates: a key may lack the right, or the credit, for just some."""
    by_endpoint: dict[str, list[Landed]] = {}
    for each in landed:
        by_endpoint.setdefault(manifest.routes[each.intent.model].endpoint, []).append(each)
    for endpoint, made in by_endpoint.items():
        faults = [each.answer for each in made if isinstance(each.answer, Fault) and each.answer.kind in ACCOUNT_FAULTS]
        if len(faults) == len(made):
            return f"at {endpoint}, {ACCOUNT_FAULTS[faults[0].kind]}: {faults[0].detail or faults[0].reason}"
    return None
