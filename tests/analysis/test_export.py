import csv
import json

import pytest

from panelrun.analysis.pipeline import analyse
from panelrun.analysis.tables.saved import export_table
from panelrun.errors import DamagedRunError, InputError
from tests.analysis.studies import collect, saved, study

ITEMS = "id,version,code,change,=sum\n" + "".join(f"{k},1.10,007,-{k + 1},x\n" for k in range(9))
REPLIES = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "-1.50", 'a "b",\nc\0', "é 😀"]
STAGE = """
stages: {ask: {items: items.csv, prompt: {user: "{{ item.id }}"}}}
tables: {sums: SELECT sum(version) AS total FROM ask}
"""


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    subject = study(STAGE, models=[("a", "x")], items_csv=ITEMS)
    analyse(subject, collect(subject, lambda trial: REPLIES[trial.number]), tables_dir=folder, simulated=True)
    return folder


def test_csv_text_cannot_become_a_formula_and_numbers_stay_as_written(tables, tmp_path):
    assert export_table(tables / "ask.parquet", tmp_path / "out.csv") == 9
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'" + reply for reply in REPLIES[:6]] + REPLIES[6:]
    assert [rows[0][column] for column in ("version", "code", "change", "'=sum")] == ["1.10", "007", "-1", "x"]


def test_json_lines_and_parquet_are_exact(tables, tmp_path):
    export_table(tables / "ask.parquet", tmp_path / "out.jsonl")
    export_table(tables / "ask.parquet", tmp_path / "out.parquet")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert rows == saved(tmp_path, "out")
    assert [row["text"] for row in rows] == REPLIES
    assert [rows[0][column] for column in ("version", "code", "change", "=sum")] == ["1.10", "007", -1, "x"]


def test_sql_sees_numbers_and_a_simulated_runs_tables_say_so(tables):
    assert saved(tables, "sums") == [{"total": pytest.approx(9.9), "simulated": True}]
    assert all(row["simulated"] for row in saved(tables, "ask"))


def test_a_folders_name_is_no_pattern(tables, tmp_path):
    folder = tmp_path / "run [1]* it's a=b"
    folder.mkdir()
    export_table(tables / "ask.parquet", folder / "ask.parquet")
    assert export_table(folder / "ask.parquet", folder / "out.csv") == 9


def test_a_failed_export_leaves_what_was_there(tables, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    (tmp_path / "torn.parquet").write_bytes((tables / "ask.parquet").read_bytes()[:200])
    with pytest.raises(DamagedRunError):
        export_table(tmp_path / "torn.parquet", tmp_path / "out.csv")
    with pytest.raises(InputError, match="end the name with"):
        export_table(tables / "ask.parquet", tmp_path / "out.xls")
    with pytest.raises(InputError, match="cannot write"):
        export_table(tables / "ask.parquet", tmp_path / "nowhere" / "out.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.csv", "torn.parquet"]
    assert (tmp_path / "out.csv").read_text() == "earlier"
