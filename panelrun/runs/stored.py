"""A stored run's study, readings and spend, from its storage alone."""

from collections.abc import Callable, Iterator
from itertools import chain

from panelrun.readings import Reading
from panelrun.runs.journal import Journal
from panelrun.runs.progress import offline_ledger, read_checkpoint
from panelrun.runs.recovery import Records, new_collection
from panelrun.runs.routes import frozen_prices
from panelrun.scheduler.floors.watch import FloorWatch
from panelrun.storage.run import Design, StoredRun
from panelrun.study.load import open_study
from panelrun.study.model import Study
from panelrun.trials.collection import Collection


def stored_study(run: StoredRun, design: Design | None = None) -> Study:
    """Opening a study runs none of its code."""
    design = design or run.design
    name = f"{run.store.location}/designs/{design.number}/study.yaml"
    source, files = run.design_files(design)
    return open_study(
        source, files, name=name, prices=frozen_prices(design), simulated=True, migrated=design.format == 1
    )


def stored_records(run: StoredRun, study: Study) -> Records:
    """For reading only: a scheduler may be at work on the run."""
    collection = new_collection(run, study)
    ledger = offline_ledger(run, read_checkpoint(run), abandon=True)
    return Records(collection, Journal.resume(run.store, run.manifest.edition, collection), ledger)


def all_readings(records: Records) -> Iterator[Reading]:
    """One for each planned trial."""
    return chain(records.journal.readings(), records.collection.unsent())


def has_calls_to_send(collection: Collection) -> Callable[[], bool]:
    """Made before the collection has any reading, and asked after. A call that a failed floor holds does not count."""
    floors = FloorWatch(collection, stop=True, pause=False)

    def has_calls() -> bool:
        floors.review()
        return any(map(collection.has_calls_for, collection.study.spec.models))

    return has_calls
