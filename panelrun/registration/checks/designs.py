"""Each design in a run is the one that was hashed and locked, and the run's prices and cap are the design's."""

from panelrun.errors import DamagedRunError
from panelrun.money import format_usd, to_nano, to_usd
from panelrun.providers.wire import Route
from panelrun.runs.history import History, history_of, stored_lock, stored_lock_name
from panelrun.storage.run import MANIFEST_FILE, MARKER_FILE, Design, Marker, StoredRun, read_document
from panelrun.study.changes import amended, change_lines, changes_since
from panelrun.study.design import design_hash, resolved_design
from panelrun.study.lock import StudyLock, entry_name
from panelrun.study.model import Study

_LOCKED_IN_A_ROUTE = ("model_id", "api", "dialect", "base_url", "price", "max_billed_output", "batch")


def check_design(run: StoredRun, design: Design, study: Study, routes: dict[str, Route]) -> None:
    if history := history_of(run):
        _check_lock(run, history, design, study)
    if design_hash(resolved_design(study)) != design.hash:
        raise DamagedRunError(f"designs/{design.number}: the study here is not the one that {MANIFEST_FILE} hashes")
    if routes.keys() != design.routes.keys():
        raise DamagedRunError(f"{MANIFEST_FILE}: design {design.number} lists other models than its study does")
    for model, route in routes.items():
        for field in _LOCKED_IN_A_ROUTE:
            if getattr(route, field) != getattr(design.routes[model], field):
                raise DamagedRunError(f"{MANIFEST_FILE}: the {field} of {model} is not that of design {design.number}")


def check_terms(run: StoredRun, study: Study) -> None:
    """The cap, and whether the run is simulated."""
    manifest, history = run.manifest, history_of(run)
    changes = [event.detail for event in run.events() if event.kind == "cap_changed"]
    caps = [study.spec.budget.max_usd if study.spec.budget else 0]
    caps += [change.new_usd for change in history.cap_changes[-1:]] if history else []
    is_logged = not history and changes and format_usd(to_usd(manifest.cap)) in changes[-1]
    if run.design.routes and manifest.cap not in map(to_nano, caps) and not is_logged:
        raise DamagedRunError(f"{MANIFEST_FILE}: its cap is neither the study's nor one that was logged")
    marker = read_document(run.store, MARKER_FILE, Marker)
    if marker and marker.simulated != manifest.simulated:
        raise DamagedRunError(f"{MANIFEST_FILE}: it differs from {MARKER_FILE} on whether the run is simulated")


def _check_lock(run: StoredRun, history: History, design: Design, study: Study) -> None:
    lock, name = stored_lock(run, design), stored_lock_name(design)
    if lock.head.hash != history.adoptions[design.number - 1].lock_hash:
        raise DamagedRunError(f"{name}: this is not the lock that {MANIFEST_FILE} names")
    if not all(lock.continues(earlier.lock_hash) for earlier in history.adoptions[: design.number]):
        raise DamagedRunError(f"{name}: it does not continue the locks that the run was under before")
    _check_listed_changes(lock, name)
    if (design.format, design.defaults) != (lock.head.format, lock.head.defaults):
        raise DamagedRunError(f"{MANIFEST_FILE}: the defaults of design {design.number} are not those that were locked")
    if changes := change_lines(changes_since(lock.head, study)):
        raise DamagedRunError(f"designs/{design.number}: the study here differs from its lock: {changes[0]}")
    for model, (price, _) in lock.prices.items():
        if model in design.routes and design.routes[model].price != price:
            raise DamagedRunError(f"{MANIFEST_FILE}: the price of {model} is not the one that was locked")


def _check_listed_changes(lock: StudyLock, name: str) -> None:
    for position, (before, entry) in enumerate(zip(lock.entries, lock.entries[1:], strict=False), 1):
        listed = [(change.path, change.old, change.new) for change in entry.changes]
        if entry.account is None or listed != amended(before, entry):
            raise DamagedRunError(f"{name}: {entry_name(position)} does not say what it changed")
