import numpy as np
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value
from tests.ushapelets import reference


def compute_distance_with_each_function(con, shapelet, series):
    con.execute(f"CREATE OR REPLACE TABLE s AS SELECT 1 AS rank, {shapelet} AS shapelet")
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {series} AS series")
    [actual] = fetch_rows(
        con,
        """SELECT sdist(shapelet, series), sdist_match(shapelet, series).distance, distances[1]
           FROM ushapelet_distances('t', 's'), s""",
    )
    return actual


@pytest.mark.parametrize(
    ("shapelet", "series", "expected"),
    [
        ("[5, 5, 5]", "[1, 7, 7, 7]", 0),
        ("[5, 5, 5]", "[1, 2, 3, 4]", 1),
        ("[1, 2, 3]", "[0.1, 0.1, 0.1, 0.1]::DOUBLE[]", 1),
        ("[1, 2, 3]", "[0.1, nextafter(0.1::DOUBLE, 1), 0.1]", 1),
        ("[1, 2, 3]", "[3, 2, 1]", 2),
        ("[1, 2, 3]", "[3, 2, 1, NULL, 10, 20, 30]", 0),
        ("[1, 2, 3]", "[1, 2, 'nan'::DOUBLE, 3, 2, 1, 'inf']::DOUBLE[]", 2),
        ("[1, 2, 3]", "[1.5, 2.5, 3.5]::DECIMAL(20, 4)[]", 0),
        ("[1, 2, 3]", "[1, 2, 3]::HUGEINT[3]", 0),
        ("[1, 2, 3]", "[1, 2]", None),
        ("[1, 2, 3]", "[1, 2, NULL, 4]", None),
        ("[1, 2, 3]", "[]::DOUBLE[]", None),
        ("[1, 2, 3]", "NULL::DOUBLE[]", None),
        ("[1, NULL, 3]", "[1, 2, 3]", None),
        ("NULL::DOUBLE[]", "[1, 2, 3]", None),
    ],
)
def test_distance_functions_agree_on_edge_cases(con, shapelet, series, expected):
    assert compute_distance_with_each_function(con, shapelet, series) == pytest.approx((expected,) * 3, abs=1e-7)


def test_shapelet_is_found_at_its_start_after_a_large_shift(con):
    create_table(con, "t", {"series": list(np.random.default_rng(0).normal(size=(20, 200)).cumsum(1))})
    for shapelet in ("series[41:90]", "(SELECT series[41:90] FROM t LIMIT 1)"):
        actual = fetch_value(con, f"SELECT sdist_match({shapelet}, [x + 1e8 FOR x IN series]) FROM t LIMIT 1")
        assert actual == {"distance": pytest.approx(0, abs=1e-6), "start": 41}


def test_distances_are_in_rank_order_and_preserve_source_rows(con):
    table = reference.generate_sine_series((3, 3), (40, 55, 70))
    create_table(con, "t", table)
    con.execute("CREATE TABLE s AS SELECT 10 - id AS RANK, series[3:12 + 9 * id] AS Shapelet FROM t")
    shapelets = [shapelet for (shapelet,) in fetch_rows(con, "SELECT shapelet FROM s ORDER BY rank")]
    actual = fetch_rows(con, "FROM ushapelet_distances('t', 's')")
    assert [row[:-1] for row in actual] == fetch_rows(con, "FROM t")
    expected = [
        [reference.compute_sdist(shapelet, series) for shapelet in shapelets] for series in table["series"].to_pylist()
    ]
    np.testing.assert_allclose(np.array([row[-1] for row in actual], float), expected, atol=1e-4)


def test_invalid_input_is_rejected(con):
    con.execute(
        "CREATE TABLE t AS SELECT [1, 2, 4] AS series; CREATE TABLE s AS SELECT 1 AS rank, [1, 2, 3] AS shapelet"
    )
    assert_query_fails(con, "SELECT sdist([1, 2, 3], ['a', 'b'])", "sdist", "list of numbers")
    assert_query_fails(con, "FROM ushapelet_distances('t', 't')", '"rank" and "shapelet"')
    assert_query_fails(
        con, "WITH duplicated AS (FROM s UNION ALL FROM s) FROM ushapelet_distances('t', 'duplicated')", "repeated"
    )
    assert_query_fails(con, "WITH d AS (SELECT *, 1 AS distances FROM t) FROM ushapelet_distances('d', 's')", "RENAME")
    assert (
        fetch_value(con, "WITH none AS (FROM s LIMIT 0) SELECT distances FROM ushapelet_distances('t', 'none')") == []
    )
