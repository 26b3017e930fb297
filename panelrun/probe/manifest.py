"""What a probe asks, of which candidates, and whether a stored probe is the same one and can be resumed."""

from contextlib import suppress

import msgspec

from panelrun.broker.jobs import Call
from panelrun.errors import InputError, suggest
from panelrun.providers.cost import estimated_input_tokens, output_bound, worst_case
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import Message, Settings, UnsupportedSettingError
from panelrun.runs.attempt_log import Manifest, live_routes
from panelrun.scheduler.options import RunOptions
from panelrun.storage.run import read_document
from panelrun.storage.store import Store
from panelrun.study.model import Study
from panelrun.trials.calls import digest

MANIFEST_FILE = "probe.json"
QUESTION = Message("user", "Reply with exactly the word: ready")
SETTINGS = Settings(temperature=0, max_tokens=300)
DEFAULT_EVERY_S, LONGEST_EVERY_S = 60.0, 7 * 86_400
MOST_ATTEMPTS = 1000


class ProbeManifest(Manifest, kw_only=True):
    """A probe's terms. Its routes are the candidates, in order."""

    attempts: int
    every_s: float
    panel_size: int | None
    without_temperature: list[str]  # the models that the study says take none


def new_manifest(
    study: Study, stage: str | None, attempts: int, every: float | None, panel: int | None, options: RunOptions
) -> ProbeManifest:
    every = (0.0 if options.simulate else DEFAULT_EVERY_S) if every is None else every
    if not 1 <= attempts <= MOST_ATTEMPTS:
        raise InputError(f"--attempts must be between 1 and {MOST_ATTEMPTS:,}")
    if not 0 <= every <= LONGEST_EVERY_S:
        raise InputError(f"--every must be between 0 and {LONGEST_EVERY_S:,} seconds")
    if panel is not None and panel < 1:
        raise InputError("--panel must be at least 1")
    candidates, first = _candidates(study, stage)
    own_settings = {model: study.spec.models[model].settings for model in candidates}
    return ProbeManifest(
        name=study.spec.name,
        simulated=options.simulate,
        scenario=options.scenario,
        routes=live_routes({model: study.route(model) for model in candidates}),
        attempts=attempts,
        every_s=every,
        panel_size=panel or first,
        without_temperature=[
            model
            for model, own in own_settings.items()
            if own and "temperature" in own.model_fields_set and own.temperature is None
        ],
    )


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
            size=len(body),
            request=msgspec.Raw(body),
        )
        calls.append(call)
    return calls


def stored_manifest(store: Store, wanted: ProbeManifest) -> ProbeManifest | None:
    """None if the place is empty. Anything there but the wanted probe is refused."""
    manifest = read_document(store, MANIFEST_FILE, ProbeManifest)
    if manifest is None and (strangers := store.children("")):
        raise InputError(f"{store.location} is not a probe, and is not empty (it holds {strangers[0]}); name a new one")
    if manifest and (differing := differences(manifest, wanted)):
        raise InputError(
            f"{store.location} holds a probe that differs in its {', '.join(differing)}; "
            "resume it as it was started, or name a new folder"
        )
    return manifest


def differences(old: ProbeManifest, new: ProbeManifest) -> list[str]:
    def terms(manifest: ProbeManifest) -> dict[str, object]:
        routes = [
            msgspec.structs.replace(
                route,
                account_limits=None,
                model_limits=None,
                timeout=None,
                price_source=None,
                profile=None,
                format_1=None,
            )
            for route in manifest.routes.values()
        ]
        return {
            "study": manifest.name,
            "candidates": (routes, manifest.without_temperature),
            "--attempts": manifest.attempts,
            "--every": manifest.every_s,
            "--panel": manifest.panel_size,
            "--simulate": manifest.simulated,
            "--scenario": manifest.scenario,
        }

    return [name for name, value in terms(old).items() if value != terms(new)[name]]


def _candidates(study: Study, stage: str | None) -> tuple[list[str], int | None]:
    """Those of the named stage, else of the first stage with a `first`, else every model that is sent to."""
    sending = {name: each for name, each in study.stages.items() if each.spec.import_ is None}
    if stage is not None and stage not in sending:
        raise InputError(f"--stage: no stage {stage!r} sends calls; {suggest(stage, sending)}")
    if chosen := sending[stage] if stage else next((each for each in sending.values() if each.first), None):
        return list(chosen.models), chosen.first
    models = dict.fromkeys(model for each in sending.values() for model in each.models) or study.spec.models
    if not models:
        raise study.fail(("models",), "there is no model to probe")
    return list(models), None
