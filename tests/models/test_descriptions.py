"""Descriptions and typical values, against aggregates of the labeled rows."""

import re
from datetime import date

import pytest

from tests.models.tables import create_customers
from tests.stored.test_stored import MODEL_NAMES, load_stored_tables
from tests.support import fetch_rows, fetch_value

COLUMNS = "['age', 'spend', 'signup']"
FITS = [f"FROM {name}_fit('t', {COLUMNS}, k := 3)" for name in ("kmeans", "fuzzy", "stream", "mixture")] + [
    f"FROM hdbscan_fit('t', {COLUMNS})",
    f"WITH s AS (FROM clustream_fit('t', 'id', {COLUMNS})) FROM clustream_horizon('s', k := 3)",
]
NUMBER = r"(-?[\d,.]*\d)"


def parse_number(text):
    return float(text.replace(",", ""))


@pytest.mark.parametrize("fit", FITS)
def test_descriptions_state_the_rows_of_each_cluster(con, fit):
    create_customers(con)
    con.execute(f"CREATE TABLE m AS {fit}; CREATE TABLE labeled AS FROM cluster_predict('t', 'm')")
    descriptions = dict(fetch_rows(con, "SELECT cluster, description FROM m"))
    assert "low age" in descriptions[1]
    assert "high spend" in descriptions[3]
    assert re.search(r"signup 20\d\d-\d\d-\d\d to 20\d\d-\d\d-\d\d", " ".join(descriptions.values()))
    for cluster, text in descriptions.items():
        rows = f"FROM labeled WHERE cluster = {cluster}"
        for word, name, own, overall in re.findall(rf"(high|low) (\w+) \({NUMBER}; overall {NUMBER}\)", text):
            assert (parse_number(own) > parse_number(overall)) == (word == "high")
            assert parse_number(own) == pytest.approx(fetch_value(con, f"SELECT avg({name}) {rows}"), rel=0.08)
            means = fetch_rows(con, f"SELECT avg({name}), geomean({name}) FROM t")[0]
            assert any(parse_number(overall) == pytest.approx(mean, rel=0.08) for mean in means)
        for name, low, high in re.findall(r"(\w+) ([\d,.-]*\d) to ([\d,.-]*\d)", text):
            condition = f"{name} BETWEEN '{low}' AND '{high}'".replace(",", "")
            assert 0.65 < fetch_value(con, f"SELECT avg(({condition})::INTEGER) {rows}") < 0.92
    for center, features in fetch_rows(con, "SELECT center, features FROM cluster_centers('m')"):
        assert list(features) == ["age", "spend", "signup"]
        assert [float(features["age"]), float(features["spend"])] == pytest.approx(center[:2], rel=1e-3)
        assert (date.fromisoformat(features["signup"]) - date(1970, 1, 1)).days == round(center[2])


def test_categories_and_flags_have_shares_and_rare_values_are_omitted(con):
    con.execute("""CREATE TABLE t AS SELECT if(i = 1, 'Response', ['no', 'yes'][1 + (i % 4 = 0)::INTEGER]) AS answer,
        i % 4 = 0 AS is_member, (i % 4 = 0)::INTEGER AS flag FROM range(400) _(i)""")
    assert fetch_rows(con, "SELECT description FROM mixture_fit('t', ['answer', 'is_member'], k := 2)")[1] == (
        "answer is yes (100%; overall 25%), is_member is true (100%; overall 25%)",
    )
    assert fetch_rows(con, "SELECT description FROM kmeans_fit('t', k := 2)")[0] == (
        "is_member is false (100%; overall 75%), flag is 0 (100%; overall 75%)",
    )
    for fit in ("mixture_fit('t', k := 2)", "categorical_fit('t', k := 2)", "cactus_fit('t')"):
        assert "Response" not in fetch_value(con, f"SELECT string_agg(description) FROM {fit}")
    assert fetch_value(con, "SELECT description FROM kmeans_fit('t', k := 1)") == "all rows"


@pytest.mark.parametrize("algorithm", ["fuzzy", "stream"])
def test_update_refreshes_descriptions_and_empty_batch_keeps_them(con, algorithm):
    create_customers(con)
    create_customers(con, "batch", 6000, seed=1)
    con.execute(f"""CREATE TABLE m AS FROM {algorithm}_fit('t', ['age', 'spend'], k := 3);
                    CREATE TABLE no_rows AS FROM t LIMIT 0; DELETE FROM batch WHERE plan <> 'pro''s'""")
    assert fetch_rows(con, f"FROM {algorithm}_update('no_rows', 'm')") == fetch_rows(con, "FROM m")
    text = fetch_value(con, f"SELECT description FROM {algorithm}_update('batch', 'm') WHERE cluster = 1")
    expected = fetch_value(con, "SELECT avg(age) FROM (FROM t UNION ALL FROM batch)")
    assert float(re.search(r"low age \(\d+; overall (\d+)\)", text)[1]) == pytest.approx(expected, abs=1.5)


def test_rules_describe_dates_as_dates(con):
    create_customers(con)
    con.execute("CREATE TABLE m AS FROM kmeans_fit('t', ['signup'], k := 3)")
    text = fetch_value(con, "SELECT string_agg(description) FROM cluster_rules('m')")
    assert re.search(r"signup from 202\d-\d\d-\d\d before 202\d-\d\d-\d\d", text)


@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if "ushapelet" not in name])
def test_every_stored_table_model_has_features_and_reasons(con, name):
    load_stored_tables(con, name)
    centers = dict(fetch_rows(con, "SELECT cluster, features FROM cluster_centers('model')"))
    assert [(cluster,) for cluster in centers] == fetch_rows(con, "SELECT cluster FROM model ORDER BY 1")
    assert all(features and None not in features.values() for features in centers.values())
    explained = fetch_rows(con, "FROM cluster_explain('source', 'model', top := 100)")
    assert [row[:-1] for row in explained] == fetch_rows(con, "FROM cluster_predict('source', 'model')")
    for *_, cluster, _, _, reasons in explained:
        if cluster and reasons:
            assert all(centers[cluster][reason["column_name"]] == reason["typical"] for reason in reasons)
            assert sum(reason["contribution"] for reason in reasons) == pytest.approx(1)
