import numpy as np
import pytest

from duckclust.subspace.jobs import fitting
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

FITS = ["subspace_fit", "mafia_fit", "clique_fit"]
ROW_COUNT = 2000


@pytest.fixture
def con(con):
    random = np.random.default_rng(0)
    points = random.random((3, ROW_COUNT))
    points[:2, :800] = 0.42 + 0.06 * random.random((2, 800))
    create_table(con, "t", {"id": np.arange(ROW_COUNT), **dict(zip("xyz", points, strict=True))})
    return con


@pytest.mark.parametrize("fit", FITS)
def test_default_columns_omit_what_is_no_measurement(con, fit):
    con.execute(
        """UPDATE t SET z = NULL WHERE id % 100 = 0;
           CREATE TABLE wide AS
           SELECT *, 1 AS version, 'c' || id % 3 AS city, DATE '2026-01-01' + id::INT % 9 AS day FROM t"""
    )
    con.execute(f"CREATE TABLE m AS FROM {fit}('wide'); CREATE TABLE named AS FROM {fit}('wide', ['x', 'y', 'z'])")
    clusters = fetch_rows(con, "SELECT n, predicate FROM m")
    assert clusters and clusters == fetch_rows(con, "SELECT n, predicate FROM named")
    for n, predicate in clusters:
        assert fetch_value(con, f"SELECT count(*) FROM wide WHERE {predicate}") == n
    reasons = dict(fetch_rows(con, "SELECT column_name, reason FROM cluster_columns('m') WHERE role = 'excluded'"))
    assert reasons.keys() == {"id", "version", "city", "day"}
    assert (reasons["id"], reasons["version"]) == ("identifier", "constant") and "predicate" in reasons["day"]
    for model in ("m", "named"):
        rows = fetch_rows(con, f"SELECT column_name, weight, missing_count FROM cluster_columns('{model}')")
        assert len(rows) == 7 and rows[:3] == [("x", 1, 0), ("y", 1, 0), ("z", 1, 20)]


@pytest.mark.parametrize("fit", FITS)
def test_sampled_default_columns_give_exact_counts(con, fit, monkeypatch):
    for name in ("MAX_SAMPLE_ROWS", "MAX_GRID_SAMPLE_ROWS"):
        monkeypatch.setattr(fitting, name, 900)
    monkeypatch.setattr(fitting, "MAX_GRID_VALUES", 3000)
    con.execute(f"UPDATE t SET z = NULL WHERE id % 100 = 0; CREATE TABLE m AS FROM {fit}('t')")
    n, predicate, missing_count = fetch_rows(con, "SELECT n, predicate, (model ->> 'missing_rows')::INT FROM m")[0]
    assert fetch_value(con, f"SELECT count(*) FROM t WHERE {predicate}") == n > 700
    assert missing_count == 20


@pytest.mark.parametrize("function", [*FITS, "subspace_index"])
@pytest.mark.parametrize(
    ("expression", "expected_texts"),
    [
        ("if(id = 77, 'NA', z::VARCHAR)", ["'NA'", "nullstr"]),
        ("replace(round(z, 3)::VARCHAR, '.', ',')", ["'0,", "decimal_separator"]),
        ("z::VARCHAR", ["cast it"]),
    ],
)
def test_numeric_text_is_rejected(con, function, expression, expected_texts):
    con.execute(f"CREATE TABLE dirty AS SELECT * REPLACE ({expression} AS z) FROM t")
    assert_query_fails(con, f"FROM {function}('dirty')", f'{function}: column "z"', *expected_texts)
    assert fetch_rows(con, f"SELECT n FROM {function}('dirty', columns := ['x', 'y'])")


def test_index_ignores_labels_and_keeps_constants(con):
    con.execute("CREATE TABLE labeled AS SELECT id::VARCHAR AS id, x, 1 AS version, 'c' || id % 3 AS city FROM t")
    assert fetch_value(con, "SELECT DISTINCT model ->> 'columns' FROM subspace_index('labeled')") == '["x","version"]'
