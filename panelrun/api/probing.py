"""`probe`: which of a study's candidates still answer, and the panel that they make."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import msgspec

from panelrun.api.scouting import DirectCalls, cap_for, direct_calls, load_priced_study
from panelrun.errors import InputError, suggest
from panelrun.probe.rounds import (
    MANIFEST_FILE,
    ProbeManifest,
    ProbeReport,
    probe_calls,
    report,
    send_rounds,
    whole_rounds,
)
from panelrun.providers.wire import UnsupportedSettingError
from panelrun.runs.attempt_log import AttemptLog, blaming_storage, live_routes, new_place, places_on
from panelrun.scheduler.direct import DirectSender, destinations, no_room
from panelrun.storage.run import read_document, write_document
from panelrun.storage.store import Store, open_store
from panelrun.study.model import Study

SHELF = "probes"
DEFAULT_EVERY_S, LONGEST_EVERY_S = 60.0, 7 * 86_400
MOST_ATTEMPTS = 1000


def probe(
    study: str | Path,
    out: str | Path | None = None,
    attempts: int = 6,
    every: float | None = None,
    panel: int | None = None,
    simulate: bool = False,
    scenario: str | None = None,
    *,
    stage: str | None = None,
    max_usd: float | None = None,
    on_start: Callable[[DirectCalls], None] | None = None,
    on_round: Callable[[ProbeReport], None] | None = None,
) -> ProbeReport:
    """Ask each candidate one fixed question in `attempts` rounds, `every` seconds apart (60; if simulated, 0).

    The same call resumes an unfinished probe. A finished one is never added to: without `out`, a new record is made.
    """
    path = Path(study)
    loaded = load_priced_study(path, simulated=simulate)
    cap = cap_for(loaded, max_usd, simulate, scenario)
    wanted = _manifest(loaded, stage, attempts, every, panel, simulate, scenario)
    try:
        calls = probe_calls(wanted, 1)
    except UnsupportedSettingError as error:
        raise InputError(f"{path}: a candidate cannot be probed: {error}") from None
    store = open_store(out or _default_place(path.parent / SHELF, wanted))
    with ExitStack() as stack:
        with blaming_storage(store, before_sending=True):
            if (manifest := _continued(store, wanted)) and (stored := read_probe(store.location)).finished:
                return stored
            if (dearest := max(calls, key=lambda call: call.reserve)).reserve > cap:
                raise InputError(no_room(cap, dearest.model, dearest.reserve))
            routes = stack.enter_context(destinations(wanted, path))
            stack.enter_context(store.lock())
            if (manifest := _continued(store, wanted)) is None:
                write_document(store, MANIFEST_FILE, manifest := wanted)
            attempt_log = AttemptLog(store, manifest)
        if on_start:
            left = attempts - whole_rounds(attempt_log, manifest)
            on_start(direct_calls(attempt_log, left * len(calls), left * sum(call.reserve for call in calls), cap))
        with blaming_storage(store, before_sending=False):
            stopped = send_rounds(attempt_log, manifest, DirectSender(attempt_log, routes, cap), routes, on_round)
            return report(attempt_log, manifest, stopped)


def read_probe(location: str | Path) -> ProbeReport:
    """Classify a stored probe again, from its record alone."""
    store = open_store(location)
    with blaming_storage(store, before_sending=True):
        if (manifest := read_document(store, MANIFEST_FILE, ProbeManifest)) is None:
            raise InputError(f"{location}: no probe here (there is no {MANIFEST_FILE}); name a study file or a probe")
        return report(AttemptLog(store, manifest), manifest)


def _manifest(
    study: Study,
    stage: str | None,
    attempts: int,
    every: float | None,
    panel: int | None,
    simulate: bool,
    scenario: str | None,
) -> ProbeManifest:
    every = (0.0 if simulate else DEFAULT_EVERY_S) if every is None else every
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
        simulated=simulate,
        scenario=scenario,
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


def _default_place(shelf: Path, wanted: ProbeManifest) -> Path:
    for place in places_on(shelf, MANIFEST_FILE):
        manifest = read_document(open_store(place), MANIFEST_FILE, ProbeManifest)
        if manifest and not _differences(manifest, wanted):
            return new_place(shelf) if read_probe(place).finished else place
    return new_place(shelf)


def _continued(store: Store, wanted: ProbeManifest) -> ProbeManifest | None:
    manifest = read_document(store, MANIFEST_FILE, ProbeManifest)
    if manifest is None and (strangers := store.children("")):
        raise InputError(f"{store.location} is not a probe, and is not empty (it holds {strangers[0]}); name a new one")
    if manifest and (differing := _differences(manifest, wanted)):
        raise InputError(
            f"{store.location} holds a probe that differs in its {', '.join(differing)}; "
            "resume it as it was started, or name a new folder"
        )
    return manifest


def _differences(old: ProbeManifest, new: ProbeManifest) -> list[str]:
    def terms(manifest: ProbeManifest) -> dict[str, object]:
        routes = [
            msgspec.structs.replace(route, account_limits=None, model_limits=None, timeout=None, price_source=None)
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
