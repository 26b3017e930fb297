import pytest

from panelrun.analysis.checks.dry_run import check_analysis
from panelrun.errors import InputError
from tests.analysis.studies import study

STAGE = """\
stages:
  ask:
    items: items.csv
    factors: {tone: [plain, warm]}
    prompt: {user: "{{ item.text }} {{ tone }}"}
    parse: {choice: [YES, NO]}
"""


def table(sql):
    return f'tables: {{t: "{sql}"}}\n'


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        (table("FROM ask WHERE status = 'OK'"), "tables.t: status is never 'OK'; choose from ok, unp"),
        (table("FROM ask WHERE 'success' <> ask.status"), "status is never 'success'"),
        (table("SELECT choice = 'Yes' AS y FROM ask"), "choice is never 'Yes'; did you mean 'YES'"),
        (table("SELECT CASE tone WHEN 'Warm' THEN 1 END AS y FROM ask"), "did you mean 'warm'"),
        (table("FROM ask WHERE stratum NOT IN ('primary', 'control')"), "did you mean 'controls'"),
        ("gates: {g: {stage: ask, min_ok_share: 0.5, where: \"tone <> 'warm '\"}}", "gates.g.where: tone is never"),
        ("estimates: {e: {method: mean, table: ask, value: sample, where: \"family = 'X'\"}}", "did you mean 'x'"),
        ("    where: model <> 'A'\n" + table("FROM ask"), "stages.ask.where: model is never 'A'"),
    ],
)
def test_a_misspelt_value_in_sql_is_refused_before_any_call(analysis, message):
    with pytest.raises(InputError, match=message):
        check_analysis(study(STAGE + analysis))


@pytest.mark.parametrize(
    ("sql", "misspelt"),
    [
        ("FROM ask WHERE model <> 'dropped' AND item_id <> 'i10' AND choice IN ('NO', NULL)", "choice = 'no'"),
        ("FROM (SELECT upper(tone) AS tone, status FROM ask) WHERE tone = 'WARM'", "status = 'Ok'"),
        ("FROM ask WHERE choice IN ('YES', 'yes') AND stratum <> 'nocontrols'", "choice IN ('yes')"),
        ("FROM ask WHERE lower(choice) = 'yes' AND text = 'Yes'", "tone = 'Plain'"),
    ],
)
def test_only_the_misspelt_value_is_refused(sql, misspelt):
    check_analysis(study(STAGE, table(sql)))
    with pytest.raises(InputError, match=f"{misspelt.split()[0]} is never"):
        check_analysis(study(STAGE, table(f"{sql} AND {misspelt}")))
