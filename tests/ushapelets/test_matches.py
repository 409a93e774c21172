from datetime import datetime

import numpy as np
import pytest

from tests.stored.test_stored import load_stored_tables
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value
from tests.ushapelets import reference

MATCH_COLUMNS = ["rank", "start", "length", "distance", "is_match"]


@pytest.fixture
def con(con):
    con.execute("""CREATE TABLE s AS SELECT 7 AS rank, [0, 5, 1] AS shapelet, 0.1 AS threshold;
        CREATE TABLE one AS SELECT 1 AS id, [3, 3, 2, 0, 10, 2] AS series""")
    return con


def test_matches_equal_the_reference_on_gaps_lengths_and_channels(con):
    rng = np.random.default_rng(0)
    x, y = ([np.where(rng.random(n) < 0.05, np.nan, rng.normal(size=n)) for n in rng.integers(0, 60, 40)] for _ in "xy")
    shapelets, ranks, channels = [rng.normal(size=n) for n in (4, 20, 9)], [5, 2, 3], ["x", "y", "X"]
    create_table(con, "t", {"id": np.arange(40), "x": x, "y": y})
    create_table(con, "s", {"rank": ranks, "shapelet": shapelets, "channel": channels, "threshold": [0.3, 1.2, None]})
    expected = []
    for row in range(40):
        for index, threshold in [(1, 1.2), (2, None), (0, 0.3)]:
            distances = reference.compute_window_distances(shapelets[index], (x, y, x)[index][row])
            start = distance = is_match = None
            if np.isfinite(distances).any():
                start, distance = np.nanargmin(distances) + 1, pytest.approx(np.nanmin(distances))
                is_match = threshold and np.nanmin(distances) < threshold
            expected.append((row, ranks[index], start, len(shapelets[index]), distance, is_match))
    assert fetch_rows(con, "FROM ushapelet_matches('t', 's')") == expected


def test_matches_of_a_search_are_its_near_series(con):
    create_table(con, "t", reference.generate_sine_series())
    con.execute("CREATE OR REPLACE TABLE s AS FROM rls_ushapelets('t', id := 'id', r := 20, max_shapelets := 1)")
    source_id, start, near_count = fetch_rows(con, "SELECT source_id, start, n_near FROM s")[0]
    query = f"SELECT max(start) FILTER (id = {source_id}), countif(is_match) FROM ushapelet_matches('t', 's')"
    assert fetch_rows(con, query) == [(start, near_count)]


@pytest.mark.parametrize("name", ["ushapelet", "ushapelet_rls"])
def test_matches_of_a_model_agree_with_its_rules(con, name):
    load_stored_tables(con, f"format1/{name}")
    expected = fetch_rows(
        con,
        """SELECT DISTINCT id, c.number, sdist(c.shapelet, series) < c.threshold
           FROM source, model, unnest(shapelets) _(c) ORDER BY ALL""",
    )
    assert (
        fetch_rows(con, "SELECT id, rank, is_match FROM ushapelet_matches('source', 'model') ORDER BY ALL") == expected
    )


@pytest.mark.parametrize(
    ("start", "step", "expected"),
    [
        ("TIMESTAMP '2026-01-01'", "INTERVAL 90 MINUTE", [datetime(2026, 1, 1, 4, 30)]),
        ("DATE '2026-01-31'", "INTERVAL 1 MONTH", [datetime(2026, 4, 30)]),
        ("10", "0.5::DOUBLE", [11.5]),
        ("NULL::TIMESTAMP", "INTERVAL 1 DAY", [None]),
        ("'today'", "1", []),
        ("DATE '2026-01-01'", "'1 day'", []),
    ],
)
def test_match_time_needs_a_start_time_and_a_step(con, start, step, expected):
    result = con.sql(
        f"WITH t AS (SELECT *, {start} AS Start_Time, {step} AS step FROM one) FROM ushapelet_matches('t', 's')"
    )
    assert result.columns == ["id", "Start_Time", "step", *MATCH_COLUMNS, *["match_time"] * len(expected)]
    assert list(result.fetchall()[0][8:]) == expected


def test_series_argument_keeps_other_lists(con):
    con.execute("CREATE TABLE t AS SELECT series AS a, series::FLOAT[6] AS b, ['x'] AS tags FROM one")
    assert con.sql("FROM ushapelet_matches('t', 's', 'B')").columns == ["a", "tags", *MATCH_COLUMNS]
    assert fetch_rows(con, "WITH t AS (SELECT series FROM one) SELECT start FROM ushapelet_matches('t', 's')") == [(4,)]


def test_no_shapelets_give_no_rows(con):
    con.execute("DELETE FROM s; CREATE TABLE m AS FROM ushapelet_fit('one', 1); CREATE TABLE empty AS FROM m LIMIT 0")
    for shapelets in ("s", "m", "empty"):
        assert fetch_value(con, f"SELECT count(*) FROM ushapelet_matches('one', '{shapelets}')") == 0


@pytest.mark.parametrize(
    ("source", "shapelets", "message"),
    [
        ("SELECT *, 1 AS Length FROM one", "FROM s", "RENAME (Length"),
        ("FROM one", "FROM one", '"rank" and "shapelet"'),
        ("FROM one", "SELECT * REPLACE (0.5 AS rank) FROM s", "INTEGER"),
        ("FROM one", "SELECT * REPLACE ('low' AS threshold) FROM s", '"threshold" must be a number'),
        ("FROM one", "SELECT i AS rank, shapelet FROM s, range(5001) _(i)", "limit is 5,000"),
        ("FROM one", "FROM kmeans_fit('one', 'series', 1)", "needs a ushapelet model"),
        ("SELECT id FROM one", "FROM s", "no list of numbers"),
    ],
)
def test_invalid_input_is_rejected(con, source, shapelets, message):
    query = f"WITH a AS ({source}), b AS ({shapelets}) SELECT count(*) FROM ushapelet_matches('a', 'b')"
    assert_query_fails(con, query, "ushapelet_matches: ", message)
