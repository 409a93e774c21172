"""Which rows and columns of a source reach a fit."""

import pyarrow as pa
import pytest

from duckclust.execution.sql_types import parse_struct_type
from tests.support import fetch_rows, fetch_value

UNUSED_VALUES = [
    *["get_type(x)", "[get_type(x)]", "(SELECT list(i) EXPORT_STATE FROM range(3) _(i))", "NULL", "[]", "x::VARIANT"],
    *["row(1, 2)", "'POINT(1 2)'::GEOMETRY('OGC:CRS84')", "'101'::BIT", "union_value(a := 1)", "MAP {1: [2]}"],
]


@pytest.mark.parametrize("value", UNUSED_VALUES)
def test_unused_column_changes_no_label(con, value):
    query = f"""WITH source AS (SELECT x, {value} AS unused FROM (SELECT i % 2 * 10 + i % 3 AS x FROM range(5000) _(i)))
                SELECT nmi(x >= 10, cluster), count(cluster) FROM kmeans_cluster('source', k := 2)"""
    assert fetch_rows(con, query) == [(1, 5000)]


@pytest.fixture
def stored_points(con):
    con.execute("BEGIN; CREATE TABLE points AS SELECT i AS id, i::DOUBLE AS x FROM range(5000) _(i)")


@pytest.mark.usefixtures("stored_points")
@pytest.mark.parametrize("name", ["points", "POINTS"])
@pytest.mark.parametrize(
    "template",
    [
        "WITH points AS ({sample}) {query}",
        "WITH points AS NOT MATERIALIZED ({sample}) {query}",
        "CREATE TEMP VIEW points AS {sample}; {query}",
    ],
)
def test_sample_that_hides_a_table_is_drawn_once(con, template, name):
    """With one cluster for each row, a pass over another sample would give distances above 0."""
    sample = "SELECT id AS rowid, x FROM memory.main.points USING SAMPLE 5 ROWS"
    query = f"SELECT cluster_distance FROM kmeans_cluster('{name}', ['x'], 5) LIMIT 10"
    assert fetch_rows(con, template.format(sample=sample, query=query)) == [(pytest.approx(0),)] * 5


@pytest.mark.usefixtures("stored_points")
def test_stream_that_hides_a_table_is_read_once(con):
    con.register("points", pa.table({"x": [1.0, 3.0]}).to_reader())
    assert fetch_rows(con, "SELECT n, center FROM kmeans_fit('points', ['x'], 1)") == [(2, [2])]


@pytest.mark.usefixtures("stored_points")
def test_lateral_cte_that_hides_a_table_gives_each_group_its_rows(con):
    query = """SELECT n FROM range(1, 4) _(size), LATERAL (
                   WITH points AS (FROM main.points WHERE id < size) FROM kmeans_fit('points', ['x'], 1)
               ) ORDER BY size"""
    assert fetch_rows(con, query) == [(1,), (2,), (3,)]


@pytest.mark.parametrize("con", ["native"], indirect=True)
@pytest.mark.parametrize("name", ["points", "main.points", "order", "main", "größe"])
def test_stored_table_is_not_copied(con, name):
    con.execute(f"""BEGIN; CREATE TABLE "{name.split(".")[-1]}" AS SELECT i::DOUBLE AS x FROM range(9) _(i)""")
    assert "_dc_source_copy" not in fetch_rows(con, f"EXPLAIN (FORMAT json) FROM kmeans_fit('{name}', k := 1)")[0][1]
    assert fetch_value(con, f"SELECT center FROM kmeans_fit('{name}', k := 1)") == [4]


def test_row_type_has_the_columns_that_describe_lists(con):
    names = ['a "b", (c', "it's", "select", "größe\n", "1"]
    aliases = ", ".join(f"""{{"x) y": 'a,)''"'::ENUM('a,)''"')}} AS "{name.replace('"', '""')}" """ for name in names)
    with_clause = f"WITH _dc_source AS (SELECT *, NULL, [], row(1, 2), {aliases} FROM test_all_types())"
    expected = fetch_rows(con, f"{with_clause} SELECT column_name, column_type FROM (DESCRIBE _dc_source)")
    assert [*parse_struct_type(fetch_value(con, f"{with_clause} SELECT _dc_describe_source('')")).items()] == expected
