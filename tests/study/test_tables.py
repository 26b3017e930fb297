import csv
import io
import json

import duckdb
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from panelrun.errors import InputError
from panelrun.study.file_schema import FileSource
from panelrun.study.files import read_named
from panelrun.study.readers.read import read_table, read_whole
from tests.study.studies import refusal, study

CLEAN = 'id,text,score\n007,"Café, {{ x }}",0.5\nb,NA,12\n'
ROWS = [["id", "text", "score"], ["007", "Café, {{ x }}", 0.5], ["b", "NA", 12]]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


def read(data, name="t.csv", key=None, **options):
    return read_whole(
        FileSource(file=name, **options), {name: data.encode() if isinstance(data, str) else data}, key=key
    )


def values(table):
    return {name: table.sql_values(name) for name in table.columns}


def workbook(**sheets):
    data = io.BytesIO()
    with xlsxwriter.Workbook(data, {"in_memory": True}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at, 0, row)
    return data.getvalue()


SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "empty_rows.csv": "\n,,\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "empty_columns.csv": ',id,text,score,,\n,007,"Café, {{ x }}",0.5,,\n,b,NA,12,,\n',
    "title.csv": "My items,,\n# by me, today\n" + CLEAN,
    "notes.csv": "Exported by Ann, in March\n\n" + CLEAN,
    "headers.csv": CLEAN.replace("id,text,score", "ID, Text ,SCORE\u00a0"),
    "spaced.csv": 'id, text, score\n007, "Café, {{ x }}", 0.5\nb, NA, 12\n',
    "half_spaced.csv": 'id, text, score\n007,"Café, {{ x }}", 0.5\nb, NA, 12\n',
    "semicolons.csv": "id;text;score\n007;Café, {{ x }};0,5\nb;NA;12\n",
    "stated.csv": "sep=;\nid;text;score\n007;Café, {{ x }};0,5\nb;NA;12\n",
    "tabs.tsv": "id\ttext\tscore\n007\tCafé, {{ x }}\t0.5\nb\tNA\t12",
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "items": RECORDS}),
    "book.xlsx": workbook(items=[["My items"], [], *ROWS], blank=[], notes=[["Read me"], ["first"]]),
}
EXPECTED = {"id": ["007", "b"], "text": ["Café, {{ x }}", "NA"], "score": [0.5, 12]}


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name, key):
    assert values(read(SAVED[name], name, key)) == EXPECTED


def test_parquet_reads_the_same(tmp_path):
    query = "FROM (VALUES ('007', 'Café, {{ x }}', 0.5), ('b', 'NA', 12)) t(ID, text, score)"
    duckdb.sql(query).write_parquet(str(tmp_path / "t.parquet"))
    assert values(read((tmp_path / "t.parquet").read_bytes(), "t.parquet")) == EXPECTED


def test_parquet_lists_and_bytes_read_as_json_has_them(tmp_path):
    query = """SELECT ['a, "b"', 'é'] AS options, {n: 1.5} AS more, encode('Café') AS text, NULL::INT[] AS none"""
    duckdb.sql(query).write_parquet(str(tmp_path / "t.parquet"))
    line = json.dumps({"options": ['a, "b"', "é"], "more": {"n": 1.5}, "text": "Café", "none": None})
    assert read((tmp_path / "t.parquet").read_bytes(), "t.parquet").row(0) == read(line, "t.jsonl").row(0)


def test_a_stray_space_splits_no_group_but_stays_in_what_a_prompt_uses():
    bank = study(files={"items.csv": "id,text,stratum\na,One ,main\nb,One,main \n"}).stages["ask"].bank
    assert values(bank) == {"id": ["a", "b"], "text": ["One ", "One"], "stratum": ["main", "main"]}


@pytest.mark.parametrize(
    ("data", "key"),
    [("arm,dose\na,none\nb,1\nc,2\n", None), ("id,answer,foil\nq1,Paris,Rome\nq2,1,2\nq3,3,4\n", "id")],
)
def test_a_first_row_with_words_above_numbers_may_be_data(data, key):
    assert len(read(data, key=key)) == 3


def test_a_cell_far_out_in_a_sheet_is_refused_but_mere_formatting_there_is_not():
    def with_far_cell(value):
        data = io.BytesIO()
        with xlsxwriter.Workbook(data, {"in_memory": True}) as book:
            sheet = book.add_worksheet()
            sheet.write_column("A1", ["id", "a"])
            sheet.write("CM100000", value, book.add_format({"bold": True}))
        return data.getvalue()

    assert len(read(with_far_cell(None), "t.xlsx")) == 1
    with pytest.raises(InputError, match="column CM and row 100000"):
        read(with_far_cell("x"), "t.xlsx")


def test_a_folder_gives_a_row_for_each_file_and_passes_over_none(tmp_path):
    (tmp_path / "items/more").mkdir(parents=True)
    for name, text in {"007.txt": "\ufeffOne\r\n", "more/b.md": "Two", ".hidden": "x"}.items():
        (tmp_path / "items" / name).write_bytes(text.encode())
    source = FileSource(file="items")
    table = read_table(source, read_named(source, tmp_path, {}))
    assert [table.row(0), table.row(1)] == [{"id": "007", "text": "One\r\n"}, {"id": "more/b", "text": "Two"}]
    (tmp_path / "items/link").symlink_to("more")
    with pytest.raises(InputError, match="items/link is not an ordinary file"):
        read_named(source, tmp_path, {})


def test_options_settle_what_a_file_leaves_open():
    assert values(read(CLEAN.encode("cp1252"), encoding="cp1252")) == EXPECTED
    assert values(read(CLEAN.encode("utf-16"), encoding="utf-16")) == EXPECTED
    assert values(read("a,b,c\n" + CLEAN, header_row=2)) == EXPECTED
    assert values(read(workbook(a=[["x", "y"], [1, 2]], b=ROWS), "t.xlsx", sheet="b")) == EXPECTED
    assert values(read('n\n"1,200"\n', decimal=".")) == {"n": [1200]}
    assert values(read('n\n"1,200"\n', decimal=",")) == {"n": [1.2]}


def test_a_cell_merged_downwards_belongs_to_each_row():
    data = io.BytesIO()
    with xlsxwriter.Workbook(data, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.write_row("B2", ["group", "y"])
        sheet.merge_range("B3:B4", "a")
        sheet.write_column("C3", [1, 2])
    assert values(read(data.getvalue(), "t.xlsx")) == {"group": ["a", "a"], "y": [1, 2]}


def test_prompts_get_numbers_as_written():
    assert read("id;n\na;0,50\n", key="id").row(0) == {"id": "a", "n": "0,50"}
    assert read(workbook(s=[["id", "n"], [7, 0.1 + 0.2]]), "t.xlsx").row(0) == {"id": "7", "n": "0.3"}
    line = '{"a": 1e3, "b": 1.50, "c": [1.0, {"é": null}], "d": true, "e": null}'
    assert list(read(line, "t.jsonl").row(0).values()) == ["1e3", "1.50", '[1.0, {"é": null}]', "true", ""]


@pytest.mark.parametrize(
    ("cells", "sql", "expected"),
    [
        (["1", "", "NA", "-3"], "BIGINT", [1, None, None, -3]),
        (["1", " 1e3 ", ".5"], "DOUBLE", [1, 1000, 0.5]),
        (["1.234", "2.345"], "DOUBLE", [1.234, 2.345]),
        (["1.234,5", "2"], "DOUBLE", [1234.5, 2]),
        (["TRUE", "false", ""], "BOOLEAN", [True, False, None]),
        (["007", "8"], "VARCHAR", ["007", "8"]),
        (["1" * 20, "8"], "VARCHAR", ["1" * 20, "8"]),
        (["1e999", "8"], "VARCHAR", ["1e999", "8"]),
        (["NA", "no ", ""], "VARCHAR", ["NA", "no", None]),
    ],
)
def test_sql_reads_a_column_by_all_of_its_cells(cells, sql, expected):
    table = read("id,x\n" + "".join(f'{at},"{cell}"\n' for at, cell in enumerate(cells)))
    assert (table.sql_types(), table.sql_values("x")) == ({"id": "VARCHAR", "x": sql}, expected)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", CLEAN.encode("cp1252"), "t.csv, line 2: this is not utf-8 text.*encoding"),
        ("t.csv", "a,b\n1,2\n3,4\n5,6,7\n", "row 4: 3 cells where the header has 2"),
        ("t.csv", "a,b\nx,y,z\n", "row 2: .*either might be the header"),
        ("t.csv", "score\n3,5\n4,2\n", "either might be the header"),
        ("t.csv", "a,b\n1,2\nSource: us\n", "row 3: .*notes below"),
        ("t.csv", 'a,b\n1,"two\n3,4\n', "row 2: a cell opens with a quote"),
        ("t.csv", "a,A\n1,2\n", "2 columns are named 'a'"),
        ("t.csv", "a,,c\n1,2,3\n", "row 2: column 2 has a value but no name"),
        ("t.csv", "a,b\n1,2\na,b\n3,4\n", "row 3: the header is repeated"),
        ("t.csv", "a,b\nx,2\ny,3\nTotal,5\n", "row 4: this row holds totals"),
        ("t.csv", "a,b\n,ms\nx,2\ny,3\n", "row 2: 'ms' stands above the numbers of 'b'"),
        ("t.csv", "a,b,c\nName,Age,Height\nx,2,3\ny,3,4\n", "row 2: .*a second header"),
        ("t.csv", "a,b;c\n1,2;3\n", "`delimiter:`"),
        ("t.csv", 'a,b\nx,5\ny,"1,200"\n', "row 3: '1,200' in column 'b' may be a decimal or"),
        ("t.csv", "a;b\nx;1.200\n", "row 2: '1.200' in column 'b' may be a decimal or"),
        ("t.csv", "a;b\nx;1.5\ny;2,5\n", "same decimal mark"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.csv", "", "is empty"),
        ("t.jsonl", '{"a": 1}\n\n{"a": \n', "line 3: not valid JSON"),
        ("t.jsonl", '{"a": 1}{"a": 2}\n', "line 1: something follows"),
        ("t.jsonl", '{"a": 1}\n[1]\n', "line 2: must be an object"),
        ("t.jsonl", '{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: the key 'a' is written twice"),
        ("t.jsonl", '{"a": "x"}\n{"a": "\\ud800"}\n', "line 2: .*lone surrogate"),
        ("t.json", "[" * 100_000, "levels deep"),
        ("t.json", '{"a": [{"x": 1}], "b": [{"x": 2}]}', "exactly one such list"),
        ("t.xlsx", workbook(a=ROWS, b=ROWS), "has the sheets a, b"),
        ("t.xlsx", CLEAN, "cannot be read as a workbook"),
        ("t.parquet", CLEAN, "cannot be read as Parquet"),
        ("t.pdf", CLEAN, "a file ending in .csv"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_doubtful_file_is_refused_with_the_cause(name, data, message):
    with pytest.raises(InputError, match=message):
        read(data, name).sql_types()


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("id,text\na,x\n\nb,y\na ,z\n", "items.csv, row 5: the id 'a ' is also in row 2"),
        ("id,text\na,x\n,y\n", "items.csv, row 3: the id is empty"),
        ("a,x\nb,y\nid,text\nq,z\n", "items.csv, row 2: this row is above the header but may be data"),
        ("id,text,n\n(name),(words),(kg)\na,x,1\nb,y,2\n", "items.csv, row 2: '(kg)' stands above"),
        ("item_id,text\na,x\n", "items.csv has `item_id` but no `id`; write `id: item_id`"),
    ],
)
def test_every_item_needs_an_id_of_its_own(items, message):
    assert message in refusal(files={"items.csv": items})


CELLS = st.text(st.sampled_from(',;"\r\n\t ') | st.characters(codec="utf-8"), max_size=60)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_every_cell_comes_back_as_written(cells, delimiter):
    rows = [{"id": f"q{at}", "a": a, "b": b} for at, (a, b) in enumerate(cells)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["id", "a", "b"], *(row.values() for row in rows)])
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for table in (read(text.getvalue(), key="id"), read(lines, "t.jsonl", key="id")):
        assert [table.row(at) for at in range(len(table))] == rows


def test_a_long_table_keeps_every_row_and_a_late_column():
    texts = [f"{'the same opening ' * 3}{at}" + '"é' * (at % 700 == 0) for at in range(3000)]
    records = [{"text": text, **({"late": "x"} if at == 2000 else {})} for at, text in enumerate(texts)]
    table = read("\n".join(map(json.dumps, records)), "t.jsonl")
    assert list(table.columns["text"]) == [table.row(at)["text"] for at in range(3000)] == texts
    assert list(table.columns["late"]) == [""] * 2000 + ["x"] + [""] * 999
    assert table.columns["text"][-2:] == texts[-2:]
