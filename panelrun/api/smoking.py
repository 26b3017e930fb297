"""`smoke`: a few real calls, to see what a run would meet and to measure what it would cost."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import msgspec

from panelrun.api.scouting import DirectCalls, cap_for, direct_calls, load_priced_study
from panelrun.errors import InputError, StoppedError
from panelrun.money import to_nano, to_usd
from panelrun.planning.plan import SMOKE_SHELF, CheckedStudy, Plan, check_study, make_plan, smoke_evidence
from panelrun.providers.wire import Fault, Message, Reply, Settings
from panelrun.readings import Reading
from panelrun.runs.attempt_log import AttemptLog, Manifest, Spend, blaming_storage, live_routes, new_place
from panelrun.scheduler.direct import DirectSender, destinations, no_room
from panelrun.scheduler.health import ACCOUNT_FAULTS
from panelrun.smoke.picks import Gap, Pick
from panelrun.smoke.problems import traps
from panelrun.smoke.replay import MANIFEST_FILE, SmokeReplay
from panelrun.smoke.sending import send_smoke
from panelrun.storage.run import write_document
from panelrun.storage.store import open_store
from panelrun.study.model import routes_of
from panelrun.trials.trials import StageTrials, number_trials

MOST_CALLS_EACH = 20


class SmokeTrial(msgspec.Struct, kw_only=True):
    stage: str
    model: str
    item_id: str
    factors: dict[str, str]  # its ancestors' too
    settings: Settings
    prompt: list[Message]
    replies: list[Reply]  # one for each turn
    reading: Reading | None  # None if it did not come to an end
    held_up: str | None  # then, why
    billed_usd: float
    seconds: float
    traps: list[str]


class SmokeReport(msgspec.Struct, kw_only=True):
    location: str
    name: str
    simulated: bool
    trials: list[SmokeTrial]
    gaps: list[Gap]
    spend: Spend
    plan: Plan  # with what this smoke measured, unless it is simulated
    stopped: str | None  # why some trials did not come to an end


def smoke(
    study: str | Path,
    *,
    calls: int = 2,
    max_usd: float | None = None,
    simulate: bool = False,
    scenario: str | None = None,
    on_start: Callable[[DirectCalls], None] | None = None,
) -> SmokeReport:
    """Send `calls` trials for each model and distinct settings of each stage, and store them beside the study."""
    path = Path(study)
    if not 1 <= calls <= MOST_CALLS_EACH:
        raise InputError(f"--calls must be between 1 and {MOST_CALLS_EACH}")
    checked = check_study(load_priced_study(path, simulated=simulate))
    cap = cap_for(checked.study, max_usd, simulate, scenario)
    if not checked.plan.forecasts:
        raise InputError(f"{path}: this study sends no calls, so there is nothing to try")
    routes = live_routes({each.model: checked.plan.routes[each.model] for each in checked.plan.forecasts})
    cheapest = min(checked.plan.forecasts, key=lambda each: each.worst_call_usd)
    if to_nano(cheapest.worst_call_usd) > cap:
        raise InputError(no_room(cap, cheapest.model, to_nano(cheapest.worst_call_usd)))
    manifest = Manifest(name=checked.plan.name, simulated=simulate, scenario=scenario, routes=routes)
    store = open_store(new_place(path.parent / SMOKE_SHELF))
    with ExitStack() as stack:
        leads_to = stack.enter_context(destinations(manifest, path))
        with blaming_storage(store, before_sending=True):
            write_document(store, MANIFEST_FILE, manifest)
            attempt_log = AttemptLog(store, manifest)
        if on_start:
            on_start(direct_calls(attempt_log, *_at_most(checked, calls), cap))
        play, sender = (
            SmokeReplay(checked.study, checked.trials, routes, attempt_log),
            DirectSender(attempt_log, leads_to, cap),
        )
        try:
            with blaming_storage(store, before_sending=False):
                picks, gaps = send_smoke(play, sender, calls)
        except InputError as error:  # a prompt that cannot be made from a parent's reply, say
            if not attempt_log.landed:
                raise
            raise StoppedError(f"{error}; the calls so far are stored in {store.location}") from None
    trials = [_trial(play, pick, sender.stopped) for pick in picks]
    return SmokeReport(
        location=store.location,
        name=manifest.name,
        simulated=simulate,
        trials=trials,
        gaps=gaps,
        spend=attempt_log.spend,
        plan=make_plan(checked.study, checked.trials, path),
        stopped=sender.stopped or next((trial.held_up for trial in trials if trial.held_up), None),
    )


def smoke_readings(study_path: str | Path) -> list[Reading]:
    """Of the real smoke trials whose requests the study would still send, read by its present parser."""
    path = Path(study_path)
    study = load_priced_study(path, simulated=True)
    return smoke_evidence(study, number_trials(study), routes_of(study), path).readings


def _at_most(checked: CheckedStudy, each: int) -> tuple[int, int]:
    """The calls, and their worst case at the full price."""
    calls = worst = 0
    for forecast in checked.plan.forecasts:
        stage = checked.trials[forecast.stage]
        trials = min(forecast.calls, each * len(stage.conditions_by_settings(forecast.model)))
        calls += trials * (stage.stage.spec.max_turns if stage.stage.spec.protocol else 1)
        worst += trials * to_nano(forecast.worst_trial_usd)
    return calls, worst


def _trial(play: SmokeReplay, pick: Pick, stopped: str | None) -> SmokeTrial:
    played, model = play.played(pick), pick.steps[-1].model
    assert played
    trials = play.collection.stages[pick.stage].trials
    held_up = None
    if played.reading is None:
        fault = played.waiting[-1].answer if played.waiting else None
        held_up = _why_held(fault) if isinstance(fault, Fault) else stopped
    return SmokeTrial(
        stage=pick.stage,
        model=model,
        item_id=pick.item if isinstance(pick.item, str) else _imported_item_id(trials, pick.item),
        factors={name: level for step in pick.steps for name, level in step.factors.items()},
        settings=played.settings,
        prompt=played.prompt,
        replies=[turn.answer for turn in played.counted if isinstance(turn.answer, Reply)],
        reading=played.reading,
        held_up=held_up,
        billed_usd=to_usd(sum(turn.billed for turn in played.counted)),
        seconds=sum(turn.outcome.seconds for turn in played.counted),
        traps=traps(played, play.attempt_log.manifest.routes[model]),
    )


def _imported_item_id(trials: StageTrials, row: int) -> str:
    return _imported_item_id(trials.parent, row) if trials.parent else trials.item_id(row)


def _why_held(fault: Fault) -> str:
    troubles = {**ACCOUNT_FAULTS, "quota": "the daily quota is used up", "throttled": "the provider throttles it"}
    return f"{troubles.get(fault.kind, 'no reply came')}: {fault.detail or fault.reason}"
