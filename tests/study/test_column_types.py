import re

import pytest

from panelrun.errors import InputError
from panelrun.study.design import design_hash, resolved_design
from panelrun.study.file_schema import FileSource
from panelrun.study.format1 import as_released_file
from panelrun.study.readers.read import read_table
from tests.analysis.studies import study
from tests.study.test_tables import read, values

OUTLINE = [f"{section}.{entry}" for section in (3, 4) for entry in range(1, 13)]
PLACES = {
    "table": "tables: {t: {file: t.csv%s}}",
    "bank": "stages: {s: {items: {file: t.csv%s}, prompt: {user: '{{ item.v }}'}}}",
    "import": "stages: {s: {import: {file: t.csv%s}}}",
}
FILE = "id,item_id,model,text,q,v\nNA,a,m,x,1.1,null\nb,b,m,y,1.10,-99\nc,c,m,z,2,good\n"


def column(cells, **options):
    return read("q\tother\n" + "".join(f"{cell}\t1\n" for cell in cells), "t.tsv", **options).sql_values("q")


@pytest.mark.parametrize("cells", [OUTLINE, OUTLINE[:-3] + OUTLINE[-2:], [q.replace(".", ",") for q in OUTLINE]])
def test_outline_numbers_are_text(cells):
    assert column([*cells, "NA"]) == [*cells, None]


@pytest.mark.parametrize(
    "cells",
    [
        ["0.5", "0.50"],
        [f"0.{tenths}" for tenths in range(1, 11)],
        [*OUTLINE, "3.05"],
        [*OUTLINE, "4.0"],
        [*OUTLINE, "4.75"],
        OUTLINE[:9],
    ],
)
def test_measurements_are_numbers_however_many_decimals_they_show(cells):
    assert column(cells) == list(map(float, cells))


def test_a_declared_type_wins():
    assert column(["1e3", "1000"], types={"Q ": "text"}) == ["1e3", "1000"]
    assert column(OUTLINE, types={"q": "number"}) == list(map(float, OUTLINE))
    assert column(["007", "0", "NA"], types={"q": "number"}) == [7, 0, None]


def test_declared_cells_are_missing_among_text_and_numbers():
    assert column(["NA", "good", "N/A"], missing=["NA"]) == [None, "good", "N/A"]
    assert column(["-99", "3", "skipped", "NA"], missing=["-99", "skipped"]) == [None, 3, None, None]
    assert column(["-99.0", "3.5", "−99"], missing=["-99"]) == [None, 3.5, None]
    by_column = read("country,label\nNA,NA\nZA,good\n", missing={"label": ["NA"], "country": []})
    assert values(by_column) == {"country": ["NA", "ZA"], "label": [None, "good"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": {"qq": "text"}}, "`types`: t.csv has no column 'qq'"),
        ({"missing": {"w": ["NA"]}}, "`missing`: t.csv has no column 'w'"),
        ({"types": {"id": "number"}}, "'id' is always text"),
        ({"types": {"v": "number"}}, "t.csv, row 4: 'good' in column 'v' is not a number"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(FILE, key="id", **options).sql_types()


@pytest.mark.parametrize("place", ["bank", "import"])
def test_declarations_reach_sql_and_leave_prompts_and_ids_alone(place):
    loaded = study(PLACES[place] % ", types: {q: text}, missing: [NA, null, -99]", t_csv=FILE)
    bank = loaded.stages["s"].bank
    assert (bank.sql_values("q"), bank.sql_values("v")) == (["1.1", "1.10", "2"], [None, None, "good"])
    assert bank.sql_values("id" if place == "bank" else "reply_id") == ["NA", "b", "c"]
    if place == "bank":
        assert loaded.stages["s"].render("a", 0, bank.row(0))[0].content == "null"


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_each_declaration_changes_the_design(place):
    options = ["", ", types: {q: text}", ", types: {q: number}", ", missing: []", ", missing: [NA]"]
    options += [", missing: {v: [NA]}", ", force_numbers: true"]
    assert len({design_hash(resolved_design(study(place % each, t_csv=FILE))) for each in options}) == len(options)


def test_a_table_with_no_declaration_keeps_its_released_hash():
    assert read(FILE).content_hash == "3f47f562fc660f4f9561584605e9c7e38ec5205326dacb3ffc1b4d1217654602"


def test_a_released_file_is_typed_as_it_was():
    data = "q,label\n" + "".join(f"{q},{'NA' if q == '3.1' else 'good'}\n" for q in OUTLINE)
    table = read_table(as_released_file(FileSource(file="t.csv")), {"t.csv": data.encode()})
    assert values(table) == {"q": list(map(float, OUTLINE)), "label": ["NA", *["good"] * 23]}
