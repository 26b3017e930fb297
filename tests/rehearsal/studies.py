"""Small studies whose behaviour is known, and a way to simulate one in this process."""

import json

from panelrun.rehearsal.simulation import Simulation
from panelrun.study.load import load_study
from panelrun.study.model import routes_of

MODEL = {"endpoint": "openai", "id": "some-model", "price": {"input": 1, "output": 2}}
ASK = {"items": "items.csv", "prompt": {"user": "{{ item.id }}"}, "parse": {"number": {"field": "score"}}}


def write(folder, items=100, *, models=("a",), stages=None, **rest):
    """Items alternate between strata x and y, and come in pairs of two of the same stratum."""
    rows = "".join(f"i{n},{'xy'[n % 2]},p{n // 4}{'xy'[n % 2]}\n" for n in range(items))
    (folder / "items.csv").write_text(f"id,stratum,pair\n{rows}")
    study = {
        "format": 1,
        "name": "test",
        "budget": {"max_usd": 1},
        "models": dict.fromkeys(models, MODEL),
        "settings": {"max_tokens": 32},
        "stages": stages or {"ask": ASK},
        **rest,
    }
    (folder / "study.yaml").write_text(json.dumps(study, indent=1))
    return folder / "study.yaml"


def simulation(path, scenario=None, pilot=()):
    study = load_study(path, simulated=True)
    return Simulation(study, routes_of(study), scenario, pilot)
