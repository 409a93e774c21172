"""An untypical first batch fixes neither the scale, the tick nor k."""

import numpy as np
import pytest

from tests.streams.helpers import (
    assert_horizon_matches_rows,
    assert_periods_match_rows,
    build_fit_query,
    build_update_query,
    create_timed_rows,
    store_query,
)
from tests.support import create_table, fetch_value

FAMILIES = {  # The fit, and the column that holds the scale.
    "clustream": ("clustream_fit('b', 'ts', ['x', 'y'], scale := '{}')", "ledger"),
    "stream": ("stream_fit('b', ['x', 'y'], scale := '{}')", "model"),
}


def create_groups(con):
    """Two groups in x, which has a far smaller unit than y."""
    label, (x, y) = np.arange(3000) % 2, np.random.default_rng(0).normal(size=(2, 3000))
    create_table(
        con, "t", {"ts": np.arange(3000), "label": label, "x": 0.01 * x + 0.2 * label, "y": 1000 * (y / 20 + label)}
    )


def fit_and_update(con, family, first_count, scale="auto"):
    """Returns the divisors after the fit and after the update."""
    fit, column = FAMILIES[family]
    divisors = []
    for where, call in [
        (f"ts < {first_count}", fit.format(scale)),
        (f"ts >= {first_count}", f"{family}_update('b', 's')"),
    ]:
        store_query(con, f"WITH b AS (FROM t WHERE {where}) FROM {call}")
        divisors.append(fetch_value(con, f"SELECT (any_value({column}) -> '$.scale.spread')::DOUBLE[] FROM s"))
    return divisors


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("first_count", "first_y"), [(1, "y"), (200, "0"), (200, "y / 1e6")])
def test_scale_and_clusters_follow_all_rows(con, family, first_count, first_y):
    create_groups(con)
    con.execute(f"UPDATE t SET y = if(ts < {first_count}, {first_y}, (hash(ts) % 2 * 1000)::DOUBLE + y / 1000)")
    divisors = fit_and_update(con, family, first_count)[1]
    assert divisors == pytest.approx(fetch_value(con, "SELECT [stddev_pop(x), stddev_pop(y)] FROM t"), rel=0.01)
    if family == "stream":
        assert fetch_value(con, "SELECT count(*) FROM s") == 4
    else:
        store_query(con, "FROM clustream_horizon('s', k := 4)", "m")
        sql = "SELECT adjusted_rand_index(2 * label + (y > 500)::INTEGER, cluster) FROM cluster_predict('t', 'm')"
        assert fetch_value(con, sql) > 0.95


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scale", ["auto", "log"])
def test_correct_scale_survives_extreme_rows(con, family, scale):
    create_groups(con)
    con.execute("UPDATE t SET x = 1e9 WHERE ts IN (1500, 2500)")
    before, after = fit_and_update(con, family, 300, scale)
    assert before == after


@pytest.mark.parametrize("family", FAMILIES)
def test_scale_none_is_obeyed(con, family):
    create_groups(con)
    assert fit_and_update(con, family, 1, "none") == [[1, 1], [1, 1]]


def test_extreme_row_in_first_batch_does_not_set_the_scale(con):
    create_groups(con)
    con.execute("UPDATE t SET x = 1e9 WHERE ts = 7")
    for divisors in fit_and_update(con, "clustream", 300):
        assert divisors[0] == pytest.approx(0.1, rel=0.05)


def test_parts_of_a_one_row_template_get_the_scale_of_their_rows(con):
    create_groups(con)
    store_query(con, build_fit_query("ts = 0"))
    parts = "WITH b AS (FROM t WHERE ts > 0), p AS (FROM s UNION ALL FROM clustream_part('b', 's'))"
    store_query(con, f"{parts} FROM clustream_merge('p')")
    divisors = fetch_value(con, "SELECT (any_value(ledger) -> '$.scale.spread')::DOUBLE[] FROM s")
    assert divisors == pytest.approx(fetch_value(con, "SELECT [stddev_pop(x), stddev_pop(y)] FROM t"), rel=0.01)


@pytest.mark.parametrize(
    ("time", "first_count", "horizon"),
    [
        ("i / 1e5", 1, "0.001"),
        ("greatest(i - 199, 0) / 1e5", 200, "0.001"),
        ("if(i < 200, i / 1e6, i * 1e3)::FLOAT", 200, "1e5"),
        ("TIMESTAMP '2026-01-01' + to_microseconds(100 * i)", 1, "INTERVAL 10 MILLISECOND"),
    ],
)
def test_default_tick_is_chosen_again(con, time, first_count, horizon):
    create_timed_rows(con, time_expression=time)
    store_query(con, build_fit_query(f"i < {first_count}", "tick := NULL"))
    store_query(con, build_update_query(f"i >= {first_count}"))
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, horizon) in range(90, 126)
