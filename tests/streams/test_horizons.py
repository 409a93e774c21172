import re

import numpy as np
import pytest
from sklearn.cluster import KMeans

from tests.streams.helpers import build_fit_query, build_update_query, create_timed_rows, store_query
from tests.support import ROOT, assert_query_fails, create_demo_tables, fetch_rows, fetch_value, get_data_path


def test_documented_aggregate_query_equals_clustream_micro(con):
    create_demo_tables(con)
    blocks = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/streams.md").read_text(), re.S)
    results = {block: fetch_rows(con, block) for block in blocks}
    [documented] = [result for block, result in results.items() if "GROUP BY micro_id" in block]
    micro = fetch_rows(con, "SELECT micro_id, n, center FROM clustream_micro('snapshots', INTERVAL 1 DAY) ORDER BY 1")
    assert [row[:2] for row in documented] == [row[:2] for row in micro] != []
    assert np.array([row[2] for row in documented]) == pytest.approx(np.array([row[2] for row in micro]))


def test_micro_clusters_sum_to_window_moments(con):
    create_timed_rows(con)
    store_query(con, build_fit_query(settings="tick := 1, q := 8"))
    store_query(con, "FROM clustream_micro('s', 300, as_of := 800)", "m")
    actual = fetch_value(
        con,
        """SELECT list_reduce(list(struct_pack(n, center, scatter, time_mean, time_scatter)), lambda a, b: cf_add(a, b))
           FROM m""",
    )
    window_rows = np.array(
        fetch_rows(con, "SELECT x, y, ts FROM t, (FROM m LIMIT 1) WHERE ts >= window_start AND ts < window_end")
    )
    assert actual["n"] == len(window_rows)
    assert [*actual["center"], actual["time_mean"]] == pytest.approx(window_rows.mean(0))
    assert [*actual["scatter"], actual["time_scatter"]] == pytest.approx(window_rows.var(0) * len(window_rows))


def test_cf_subtract_computes_difference_and_invalid_features_are_rejected(con):
    total, part = "{n: 3, center: [2], scatter: [8]}", "{n: 1, center: [4], scatter: [0]}"
    difference = fetch_value(con, f"SELECT cf_subtract({total}, {part})")
    assert (difference["n"], difference["center"], difference["scatter"]) == (2, [1], [2])
    assert fetch_value(con, f"SELECT cf_add({total}, NULL)") is None
    assert_query_fails(con, f"SELECT cf_subtract({part}, {total})", "cf_subtract: ", "3 rows from 1")
    assert_query_fails(con, f"SELECT cf_add({total}, {{n: 1, center: [1, 2], scatter: [0, 0]}})", "1 and 2 dimensions")
    assert_query_fails(con, f"SELECT cf_add({total}, 7)", "a cluster feature is")


def test_radius_is_accurate_with_large_offset(con):
    con.execute(
        "CREATE TABLE t AS SELECT i AS ts, 1e9 + i % 2 * 2 - 1 AS x, 1e9 + i // 2 * 2 - 1 AS y FROM range(4) _(i)"
    )
    store_query(con, build_fit_query(settings="scale := 'none'"))
    assert fetch_value(con, "SELECT radius FROM clustream_horizon('s', k := 1)") == pytest.approx(2**0.5)


def test_updated_centers_equal_means_of_labeled_rows(con):
    create_timed_rows(con)
    con.execute("UPDATE t SET x = x + 0.01 WHERE i >= 2000")
    store_query(con, build_fit_query("i < 2000", "tick := 10, q := 6, scale := 'none'"))
    store_query(con, build_update_query("i >= 2000"))
    store_query(con, "FROM clustream_horizon('s', k := 3)", "h")
    actual = fetch_rows(con, "SELECT center FROM cluster_centers('h') ORDER BY center")
    means = fetch_rows(con, "SELECT avg(x), avg(y) FROM cluster_predict('t', 'h') GROUP BY cluster ORDER BY 1")
    assert np.ravel(actual) == pytest.approx(np.ravel(means))


def test_clusters_within_one_micro_cluster_are_recovered(con):
    create_timed_rows(con, 6000, "i")
    con.execute("UPDATE t SET x = 5 + i % 3 / 1e4, y = 0.5 WHERE i >= 4000")
    store_query(con, build_fit_query(settings="tick := 100, q := 20, keep := 1000"))
    assert fetch_value(con, "SELECT count(*) FROM clustream_micro('s', 1000)") < 3
    actual = fetch_rows(con, "SELECT center[1] FROM clustream_horizon('s', 1000, 3) ORDER BY 1")
    assert np.ravel(actual) == pytest.approx([5, 5.0001, 5.0002], abs=1e-9)


def test_evolution_reports_added_deleted_and_retained_clusters(con):
    create_timed_rows(con)
    con.execute("UPDATE t SET x = x + 50 WHERE ts >= 500 AND i % 3 = 2; UPDATE t SET y = y / 100")
    store_query(con, build_fit_query(settings="tick := 50, scale := 'none'"))
    actual = fetch_rows(
        con, "SELECT change, n, floor(center[1]) FROM clustream_evolution('s', 300, 900, 300) ORDER BY 1, 3"
    )
    assert actual == [("added", 300, 70), ("deleted", 300, 20), ("retained", 300, 0), ("retained", 300, 10)]
    assert_query_fails(con, "FROM clustream_evolution('s', 900, 300, 300)", "earlier than after")
    assert_query_fails(con, "FROM clustream_evolution('s')", "horizon :=")
    unmatched = fetch_rows(
        con,
        """SELECT n_before, share, share_before, center_before = center, shift
           FROM clustream_evolution('s', 300, 900, 300) WHERE change <> 'retained' ORDER BY change""",
    )
    assert unmatched == [(None, 1 / 3, None, None, None), (300, None, 1 / 3, True, None)]


@pytest.mark.parametrize("k", ["NULL", 3])
def test_evolution_measures_growth_and_movement(con, k):
    random, centers = np.random.default_rng(0), np.array([[0, 0], [12, 0], [24, 12]])
    before = [center + random.normal(size=(600, 2)) for center in centers]
    after = [
        center + random.normal(size=(n, 2))
        for center, n in zip(np.add(centers, [[0, 0], [2, 0], [0, 0]]), (1800, 600, 300), strict=True)
    ]
    con.execute("CREATE TABLE t (ts INTEGER, x DOUBLE, y DOUBLE)")
    for time, groups in enumerate([before, after]):
        con.execute("INSERT INTO t SELECT ?, unnest(?), unnest(?)", [time, *np.vstack(groups).T.tolist()])
    store_query(con, build_fit_query(settings="tick := 1, scale := 'none'"))
    rows = fetch_rows(
        con,
        f"""SELECT n, n_before, share, share_before, shift, center_before
            FROM clustream_evolution('s', horizon := 1, k := {k}) ORDER BY center""",
    )
    for (*actual, center_before), old, new in zip(rows, before, after, strict=True):
        shift = np.linalg.norm(new.mean(0) - old.mean(0)) / np.sqrt(old.var(0).sum())
        assert actual == pytest.approx([len(new), 600, len(new) / 2700, 1 / 3, shift])
        assert center_before == pytest.approx(old.mean(0))


def test_evolution_with_an_empty_window(con):
    create_timed_rows(con, 300, "i + 900 * (i // 150)")
    store_query(con, build_fit_query())
    sql = "SELECT change, sum(n), sum(n_before) FROM clustream_evolution('s', {}, {}, 200) GROUP BY ALL"
    assert fetch_rows(con, sql.format(200, 600)) == [("deleted", 150, 150)]
    assert fetch_rows(con, sql.format(600, 1200)) == [("added", 150, None)]
    assert fetch_rows(con, sql.format(600, 800)) == []


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ("DELETE FROM s WHERE rowid = 50", "damaged"),
        ("DELETE FROM s WHERE ledger IS NOT NULL", "damaged"),
        ("DELETE FROM s", "no rows"),
        ("INSERT INTO s FROM s", "stacked"),
        ("UPDATE s SET n = n + 1 WHERE rowid = 50", "damaged"),
        ("UPDATE s SET center = [1] WHERE rowid = 50", "damaged"),
        ("UPDATE s SET scatter = NULL", "damaged"),
        ("UPDATE s SET period_start = period_start - 1 WHERE rowid = 50", "damaged"),
        ("UPDATE s SET period_start = NULL WHERE rowid = 50", "damaged"),
        ("UPDATE s SET ledger = replace(ledger, 'next_id', 'next')", "damaged"),
        ("ALTER TABLE s DROP center", "damaged"),
        ("ALTER TABLE s DROP period_start", "damaged"),
        ("""UPDATE s SET model = json_merge_patch(model, '{"width": 9}')""", "damaged"),
        ("""UPDATE s SET model = json_merge_patch(model, '{"format": 99}')""", "format 99"),
        ("CREATE OR REPLACE TABLE s AS FROM t", '"model" column'),
        ("CREATE OR REPLACE TABLE s AS FROM stream_fit('t', k := 2)", "needs a clustream model"),
    ],
)
def test_corrupted_snapshots_are_rejected(con, statement, expected_message):
    create_timed_rows(con, 300)
    store_query(con, build_fit_query("i < 200"))
    con.execute(statement)
    for sql in ("FROM clustream_horizon('s')", build_update_query("i >= 200"), "FROM clustream_merge('s')"):
        assert_query_fails(con, sql, "clustream_", expected_message)


def test_update_accepts_shuffled_parquet_snapshots_and_requires_state(con, tmp_path):
    create_timed_rows(con)
    store_query(con, build_fit_query("i < 2000", "tick := 50, q := 20, scale := 'log'"))
    expected = fetch_rows(con, build_update_query("i >= 2000"))
    con.execute(f"COPY (FROM s ORDER BY hash(center)) TO '{tmp_path}/s.parquet'")
    store_query(con, f"FROM '{tmp_path}/s.parquet'")
    assert fetch_rows(con, build_update_query("i >= 2000")) == expected
    con.execute("UPDATE s SET state = NULL")
    assert_query_fails(con, build_update_query("i >= 2000"), "damaged", "state")


@pytest.mark.parametrize(("name", "k"), [("moving_squares", 4), ("interchanging_rbf", 15)])
def test_horizon_ssq_is_close_to_kmeans_on_source_rows(con, name, k):
    store_query(con, f"SELECT * EXCLUDE (label) FROM '{get_data_path(f'streams/{name}.parquet')}' WHERE t < 30000", "t")
    store_query(con, "FROM clustream_fit('t', 't', scale := 'none')")
    store_query(con, f"FROM clustream_horizon('s', 5000, {k})", "h")
    store_query(con, "FROM t WHERE t >= (SELECT min(window_start) FROM h)", "window_rows")
    reference = KMeans(k, n_init=3, random_state=0).fit(
        np.array(fetch_rows(con, "SELECT * EXCLUDE (t) FROM window_rows"))
    )
    assert (
        fetch_value(con, "SELECT sum(cluster_distance ^ 2) FROM cluster_predict('window_rows', 'h')")
        <= 1.05 * reference.inertia_
    )
