"""The dialects that no test can run are parsed by sqlglot, translated back and run on DuckDB."""

import pytest
import sqlglot

from duckclust.models.export.transpiling_writer import DIALECTS
from tests.export.comparison import assert_equals_prediction, fetch_expression, fit_model, predict_clusters
from tests.export.databases import Duckdb, Sqlite
from tests.support import assert_query_fails, fetch_rows


@pytest.fixture
def con(con):
    con.execute("""
        CREATE TABLE source AS SELECT i AS id, if(i % 7 > 0, exp(i % 3 * 2 + sin(i)), NULL) AS "it's ""a\"\"",
            if(i % 5 > 0, i % 3 * 4 + cos(i), NULL) AS b, if(i % 4 > 0, ['x''', 'y\\', 'é'][1 + i % 3], NULL) AS c
        FROM range(200) _(i)""")
    return con


@pytest.mark.parametrize(
    "fit", ["kmeans_fit('source', k := 3)", "mixture_fit('source', ['b', 'c'], 3)", "cactus_fit('source')"]
)
def test_transpiled_expressions(con, fit):
    fit_model(con, fit)
    database, expected = Duckdb(), predict_clusters(con, "source")
    database.load_table(con.table("source").to_arrow_table())
    assert len(set(expected)) > 2
    for dialect in DIALECTS:
        tree = sqlglot.parse_one(fetch_expression(con, dialect), dialect)
        assert {column.name for column in tree.find_all(sqlglot.exp.Column)} <= {'it\'s "a"', "b", "c"}
        if dialect not in ("clickhouse", "mysql", "tsql"):  # sqlglot cannot translate their casts and collations.
            assert database.evaluate(tree.sql("duckdb")) == expected, dialect


def test_expression_works_in_any_clause_and_keeps_row_order(con):
    fit_model(con, "mixture_fit('source', k := 3)")
    expression, expected = fetch_expression(con, "duckdb"), predict_clusters(con, "source")
    assert fetch_rows(con, f"SELECT {expression} FROM source") == [(cluster,) for cluster in expected]
    assert fetch_rows(con, f"SELECT count(*) FROM source WHERE {expression} = 2") == [(expected.count(2),)]
    assert fetch_rows(con, f"SELECT DISTINCT typeof({expression}) FROM source") == [("INTEGER",)]
    con.execute(f"CREATE VIEW scored AS SELECT {expression} AS segment FROM source")
    assert fetch_rows(con, "SELECT segment FROM scored") == [(cluster,) for cluster in expected]


def test_sqlite_reports_a_missing_column(con):
    fit_model(con, "kmeans_fit('source', ['b'], 3)")
    database = Sqlite()
    database.load_table(con.sql("SELECT id FROM source").to_arrow_table())
    with pytest.raises(Exception, match="no such column: b"):
        database.evaluate(fetch_expression(con, "sqlite"))


def test_empty_model_labels_nothing(con, databases):
    fit_model(con, "kmeans_fit('source', ['b'], 3) LIMIT 0")
    assert predict_clusters(con, "source") == [None] * 200
    assert_equals_prediction(con, databases, min_cluster_count=0)


@pytest.mark.parametrize("fit", ["kmeans_fit", "mixture_fit"])
def test_one_cluster_of_one_column(con, databases, fit):
    fit_model(con, f"{fit}('source', ['b'], 1)")
    assert_equals_prediction(con, databases, min_cluster_count=1)


def test_postgres_is_available(postgres):
    if postgres is None:
        pytest.skip("PostgreSQL's initdb is not on the PATH, so the other tests run without it")
    assert postgres.con.execute("SHOW listen_addresses").fetchall() == [("",)]


def test_unknown_dialect_lists_the_known_ones(con):
    fit_model(con, "kmeans_fit('source', ['b'], 3)")
    assert_query_fails(con, "FROM cluster_sql('model', 'cobol')", "dialect must be one of", "'postgres'", "'cobol'")


def test_limits_raise(con):
    con.execute("CREATE TABLE wide AS SELECT list_transform(range(1700), lambda j: sin(i * j)) AS v FROM range(9) _(i)")
    fit_model(con, "kmeans_fit('wide', k := 2)")
    assert_query_fails(con, "FROM cluster_sql('model', 'postgres')", "1700 values", "1664")
    assert_query_fails(con, "FROM cluster_sql('model', 'snowflake')", "list column")


def test_oversized_expression_raises(con, monkeypatch):
    monkeypatch.setattr("duckclust.models.export.writer.MAX_EXPRESSION_LENGTH", 10_000)
    fit_model(con, "kmeans_fit('source', k := 20)")
    assert len(fetch_expression(con, "duckdb")) < 10_000
    assert_query_fails(con, "FROM cluster_sql('model', 'spark')", "would exceed 10,000 characters", "'duckdb'")
