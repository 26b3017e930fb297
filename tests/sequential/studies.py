"""Sequential studies, and a way to collect one in this process in any order of replies."""

import random

from panelrun.analysis.pipeline import analyse
from panelrun.rehearsal.simulation import SimulatedRun
from panelrun.scheduler.stopping import Stopping
from panelrun.trials.admission import Admissions
from tests.rehearsal import studies

ARMS = {**studies.ASK, "factors": {"arm": ["new", "old"]}}
JUDGE = {"from": "ask", "models": ["a"], "prompt": {"user": "{{ parent.text }}"}, "parse": studies.ASK["parse"]}
GAP = {"method": "paired_difference", "table": "ask", "value": "score", "group": "arm", "levels": ["new", "old"]}
DIFFERS = [{"estimate": "gap", "when": "p < 0.05", "verdict": "DIFFERS"}, {"verdict": "NULL"}]


def scores(*effects, stage="ask", **rest):
    """Each effect is what it applies to, and its size in standard deviations."""
    outcome = {"mean": 50, "sd": 10, "effects": [{"when": when, "add": 10 * size} for when, size in effects]}
    return {"stages": {stage: {"outcomes": {"score": outcome}, **rest}}}


def write(folder, items=200, **rest):
    study = {
        "stages": {"ask": ARMS},
        "estimates": {"gap": GAP},
        "sequential": {"estimate": "gap"},
        "simulate": scores(({"arm": "new"}, 0.8)),
    }
    return studies.write(folder, items, **study | rest)


class Bench:
    """Takes calls as a scheduler does, and lets the models answer at random paces."""

    def __init__(self, path, seed=0):
        self._prepared, self._random = studies.simulation(path), random.Random(seed)
        self.study = self._prepared.study
        self._run = SimulatedRun(self._prepared, self.study.spec.seed)
        self.collection = self._run.collection
        self.stopping = Stopping(self.collection)
        self.readings = [entry.reading for entry in self.collection.read_imports()]

    def collect(self):
        admissions = Admissions(self.collection)
        while True:
            list(admissions.decide(lambda: self.readings))
            if not self.stopping.has_calls_to_send(lambda: list(self.readings)):
                break
            model = self._random.choice(list(self._prepared.routes))
            for _ in range(self._random.randint(1, 60)):
                if (counted := self._run.step(model)) and counted.next_message is None:
                    self.readings.append(counted.reading)
        assert not self.stopping.looks.obstacles
        return analyse(self.study, [*self.readings, *self.collection.unsent()])

    def with_every_reply(self):
        return analyse(self.study, SimulatedRun(self._prepared, self.study.spec.seed).readings())

    def sent(self, model, stage="ask"):
        return self.collection.stages[stage].tallies[model].total()
