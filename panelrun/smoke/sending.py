"""Sending a few real trials of each stage."""

from collections.abc import Sequence

from panelrun.broker.jobs import Call
from panelrun.providers.wire import Fault
from panelrun.scheduler.direct import DirectSender
from panelrun.scheduler.retries import Retries
from panelrun.smoke.picks import Gap, Pick, choose
from panelrun.smoke.replay import SmokeReplay, store_picks

# Someone is watching, so a call that is throttled more often, or must wait longer, is left unsent.
MOST_THROTTLES, LONGEST_WAIT_S = 5, 60.0


def send_smoke(play: SmokeReplay, sender: DirectSender, each: int) -> tuple[list[Pick], list[Gap]]:
    """Stage by stage, so that a later one is shown its parent's real reply."""
    picks, gaps = [], []
    for stage, state in play.collection.stages.items():
        if state.trials.is_imported or sender.stopped:
            continue
        chosen = list(choose(play.collection, stage, each))
        gaps += [gap for gap in chosen if isinstance(gap, Gap)]
        own = [pick for pick in chosen if isinstance(pick, Pick)]
        store_picks(play.attempt_log.store, own)
        picks += own
        while calls := _due(play, sender, [call for pick in own if (call := play.advance(pick))]):
            sender.send(calls)
    return picks, gaps


def _due(play: SmokeReplay, sender: DirectSender, calls: Sequence[Call]) -> list[Call]:
    """Those worth sending, once the ones that met a fault have waited."""
    waits = [(call, wait) for call in calls if (wait := _wait_before(play, call)) <= LONGEST_WAIT_S]
    sender.rest(max((wait for _, wait in waits), default=0))
    return [] if sender.stopped else [call for call, _ in waits]


def _wait_before(play: SmokeReplay, call: Call) -> float:
    faults = [each.answer for each in play.attempts(call) if isinstance(each.answer, Fault)]
    if not faults:
        return 0.0
    alike = sum(fault.kind == faults[-1].kind for fault in faults)
    allowed = {"transient": play.attempt_log.manifest.routes[call.model].attempts, "throttled": MOST_THROTTLES}
    retries = Retries(allowed.get(faults[-1].kind, 1))
    wait = [retries.wait_after(faults[-1]) for _ in range(alike)][-1]
    return float("inf") if wait is None else wait
