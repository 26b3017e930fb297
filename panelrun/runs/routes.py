"""Where a study's calls go, and at what prices."""

from pathlib import Path

from panelrun.providers.wire import Route
from panelrun.registration.binding import binding_lock, refuse_departure
from panelrun.storage.run import Design, StoredRun
from panelrun.study.load import load_study
from panelrun.study.lock import StudyLock
from panelrun.study.model import Study
from panelrun.study.routes import Prices


def routes_of(study: Study) -> dict[str, Route]:
    """Of the models that some stage sends to."""
    sending = [stage for stage in study.stages.values() if stage.spec.import_ is None]
    return {model: study.route(model) for stage in sending for model in stage.models}


def frozen_prices(design: Design) -> Prices:
    """A price that was looked up stays as it was when the run began."""
    return {model: (route.price, route.price_source) for model, route in design.routes.items()}


def load_bound_study(path: Path, run: StoredRun | None, *, simulated: bool) -> tuple[Study, StudyLock | None]:
    """At its frozen prices. One that differs from its lock is refused here, before any of its code runs."""
    lock = binding_lock(path, run)
    if run and not run.manifest.registration:
        prices, migrated = frozen_prices(run.design), run.design.format == 1
    else:
        prices, migrated = (lock.prices, lock.head.format == 1) if lock else ({}, False)
    study = load_study(path, prices=prices, simulated=simulated, migrated=migrated)
    refuse_departure(study, path, lock)
    return study, lock
