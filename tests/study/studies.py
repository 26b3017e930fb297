"""Small studies for these tests, built from text and bytes with no disk."""

import pytest

from panelrun.errors import InputError
from panelrun.rehearsal.simulation import SimulatedRun, Simulation
from panelrun.study.load import open_study
from panelrun.study.model import routes_of

STUDY = """\
format: 1
name: example
budget: {max_usd: 15}
endpoints:
  lab: {api: openai-chat, base_url: "http://127.0.0.1:8000/v1", key_env: LAB_KEY, limits: {rpm: 60}}
models:
  small: {endpoint: lab, id: s, price: {input: 10, output: 50}, tags: {tier: low}}
  large: {endpoint: lab, id: l, price: {input: 20, output: 90}, tags: {tier: high}}
settings: {temperature: 1, max_tokens: 32}
stages:
  ask:
    items: items.csv
    samples: 2
    prompt: {system: Be brief., user: "{{ item.text }}"}
    parse: {regex: '(?P<verdict>AGREE|DISAGREE)'}
"""
ITEMS = "id,text,stratum\na,First,main\nb,Second,control\n"


def changed(*pairs, source=STUDY):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in source
        source = source.replace(old, new, 1)
    return source


def study(source=STUDY, files=None, **options):
    files = {"items.csv": ITEMS, **(files or {})}
    as_bytes = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    return open_study(source.encode(), as_bytes, **options)


def simulated(loaded):
    """The readings of one simulated run."""
    return list(SimulatedRun(Simulation(loaded, routes_of(loaded), None), loaded.spec.seed).readings())


def refusal(source=STUDY, files=None, **options):
    with pytest.raises(InputError) as caught:
        study(source, files, **options)
    return str(caught.value)
