"""A two-arm study of three models, and replies to it that are drawn from a seed."""

import json
import random
from functools import lru_cache

from panelrun.analysis.checks.dry_run import check_analysis
from panelrun.analysis.pipeline import analyse
from tests.analysis.studies import collect, study

MODELS = (("a", "x"), ("b", "x"), ("c", "y"))
ASK = {
    "items": "items.csv",
    "factors": {"arm": ["plain", "warm"]},
    "samples": 4,
    "prompt": {"user": "{{ item.text }} {{ arm }}"},
    "parse": {"choice": ["YES", "NO"]},
}
JUDGE = {"from": "ask", "prompt": {"user": "{{ parent.text }}"}, "parse": {"number": {"field": "rating", "max": 9}}}
CELLS = [{"when": {"arm": "warm"}, "weight": 1}, {"when": {"arm": "plain"}, "weight": -1}]
EFFECT = [
    {"estimate": "e", "when": "low > 0 OR high < 0", "verdict": "EFFECT"},
    {"verdict": "NONE"},
]


def bank(items):
    rows = (f"i{k},q{k // 2},{'main' if k % 4 else 'control'},{'YES' if k % 3 else 'NO'},claim {k}\n" for k in items)
    return "id,quad,kind,truth,text\n" + "".join(rows)


def design(*, items=24, models=MODELS, ask=(), files=(), **parts):
    parts["stages"] = {"ask": ASK | dict(ask), **parts.get("stages", {})}
    text = "".join(f"{key}: {json.dumps(value)}\n" for key, value in parts.items())
    return study(text, models=models, items_csv=bank(range(items)), **dict(files))


def on_table(sql, *, method="mean", parts=(), **estimate):
    """A study whose one estimate, `e`, is of the column `y` of this SQL."""
    estimates = {"e": {"method": method, "table": "t", "value": "y", **estimate}}
    return design(**{"tables": {"t": sql}, "estimates": estimates} | dict(parts))


def replying(seed=0, *, lost=lambda trial: None, rate=lambda trial: 0.6):
    """Items differ, and each trial's answer is the same whichever others are lost."""

    def reply(trial):
        draw = random.Random(f"{seed} {trial.stage} {trial.item['id']} {trial.number}").random()
        if status := lost(trial):
            return status
        if trial.stage == "judge":
            return str(int(draw * 10))
        return "YES" if draw < rate(trial) + random.Random(f"{seed} {trial.item['id']}").uniform(-0.2, 0.2) else "NO"

    return reply


def some(share, status="refused", when=lambda trial: True):
    return lambda trial: status if when(trial) and random.Random(f"lost {trial.number}").random() < share else None


_check_once = lru_cache(maxsize=1)(check_analysis)


def found(subject, *arguments, **options):
    _check_once(subject)
    return analyse(subject, collect(subject, replying(*arguments, **options)))


def figures(finding, keys=("estimate", "low", "high", "p", "n")):
    return [[round(row[key], 9) if row[key] is not None else None for key in keys] for row in finding.rows]
