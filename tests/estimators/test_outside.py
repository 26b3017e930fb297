import shutil
import sys

import numpy as np
import psutil
import pytest

from panelrun.errors import InputError
from tests.estimators.tables import row, rows

TABLE = {"g": ["a", "b", "a"], "v": np.array([3.0, np.nan, 1.0]), "text": ['say "hi"\n', None, "é; $(ls)"]}


def by_function(function, **keys):
    return rows(TABLE, "python", python="hooks.py:f", hook=lambda _: function, **keys)


def by_program(source, **keys):
    sealed = {"code/analysis.py": f"import json, os, sys\n{source}".encode(), "secret.csv": b""}
    command = [sys.executable, "code/analysis.py", "$HOME; x"]
    return row(TABLE, "command", command=command, files=["code/analysis.py"], sealed=sealed, **keys)


def test_a_function_gets_each_groups_sorted_columns_and_its_extras_are_kept():
    def first(columns):
        return {"term": "first", "estimate": columns["v"][0], "n": np.int64(2), "names": " ".join(columns)}

    a, b = by_function(first, by="g", columns=["v"])
    assert (a.by, a.term, a.estimate, a.n, a.extra) == ({"g": "a"}, "first", 1.0, 2, {"names": "g v"})
    assert (b.estimate, b.reason) == (None, "`estimate` is not a finite number")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda columns: columns["nope"], "KeyError: 'nope'"),
        (lambda columns: sys.exit(0), "SystemExit"),
        (lambda columns: None, "gave no rows"),
        (lambda columns: [0.5], "not a tidy row"),
        (lambda columns: {"estimate": "high"}, "estimate"),
        (lambda columns: {"estimate": columns["v"]}, "ndarray"),
        (lambda columns: {"p": 5}, "between 0 and 1"),
    ],
)
def test_a_faulty_function_gets_one_message(function, message):
    with pytest.raises(InputError, match=f"estimates.e: .*hooks.py:f.*{message}"):
        by_function(function)


def test_a_program_sees_the_table_its_files_and_its_arguments_but_no_keys(monkeypatch):
    monkeypatch.setenv("LAB_KEY", "not-a-real-key")
    found = by_program(
        "table = [json.loads(line) for line in sys.stdin]\n"
        "seen = dict(table=repr(table), files=repr(os.listdir()), argument=sys.argv[1], key=os.getenv('LAB_KEY'))\n"
        "print(json.dumps([dict(term='t', n=len(table), **seen)]))"
    )
    table = [
        {"g": "a", "v": 1.0, "text": "é; $(ls)"},
        {"g": "a", "v": 3.0, "text": 'say "hi"\n'},
        {"g": "b", "v": None, "text": None},
    ]
    assert found.extra == {"table": repr(table), "files": "['code']", "argument": "$HOME; x", "key": None}


@pytest.mark.parametrize(
    ("source", "message"),
    [("sys.exit('no such column')", "status 1: no such column"), ("print('Done')", "printed b'Done")],
)
def test_a_failing_program_gets_one_message(source, message):
    with pytest.raises(InputError, match=message):
        by_program(source)


def test_a_missing_program_gets_one_message():
    with pytest.raises(InputError, match="cannot start 'no-such-program'"):
        row(TABLE, "command", command=["no-such-program"])


def test_a_program_that_hangs_is_ended():
    before = psutil.Process().children()
    with pytest.raises(InputError, match=r"did not finish in 0\.2 s"):
        by_program("import time; time.sleep(60)", timeout=0.2)
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_a_javascript_analysis_runs():
    source = b"""
        import { readFileSync } from "node:fs";
        const values = readFileSync(0, "utf8").trim().split("\\n").map(JSON.parse).filter((row) => row.v !== null);
        console.log(JSON.stringify([{ term: "sum", estimate: values.reduce((sum, row) => sum + row.v, 0) }]));
    """
    found = row(TABLE, "command", command=["node", "a.mjs"], files=["a.mjs"], sealed={"a.mjs": source})
    assert (found.term, found.estimate) == ("sum", 4)


@pytest.mark.parametrize(("values", "mean"), [([1, 0, 3], 2), ([1.0, 0.0, 3.0], 2), ([True, False, True], 1)])
def test_a_null_is_never_a_zero_to_a_function(values, mean):
    def both_ways(columns):
        return {"estimate": np.nanmean(np.asarray(columns["k"], float)), "masked": columns["k"].mean()}

    found = row({"k": np.ma.array(values, mask=[0, 1, 0])}, "python", python="hooks.py:f", hook=lambda _: both_ways)
    assert (found.estimate, found.extra["masked"]) == (mean, mean)
