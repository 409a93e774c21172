"""Default columns, scales and k of the stream functions, on tables with ids, text, skew, flags and noise."""

import duckdb
import numpy as np
import pytest
from sklearn.cluster import KMeans

from duckclust.streams.jobs import batches
from tests.streams.helpers import store_query
from tests.support import create_table, fetch_rows, fetch_value

FAMILIES = ["stream", "clustream"]


def create_groups(con, row_count=3000, **columns):
    """Creates the table `t`, with three groups in x."""
    label = np.arange(row_count) % 3
    x = 10 * label + np.random.default_rng(0).normal(size=row_count)
    base = {"ts": np.arange(row_count), "label": [f"group {value}" for value in label], "x": x}
    create_table(con, "t", base | columns)


def fit_model(con, family, arguments="", k_arguments="k := 3", source="FROM t"):
    """Stores the state as `s`, and the model as `m`."""
    arguments = f", {arguments}" if arguments else ""
    fit = f"stream_fit('b', {k_arguments}{arguments})" if family == "stream" else f"clustream_fit('b', 'ts'{arguments})"
    store_query(con, f"WITH b AS ({source}) FROM {fit}")
    store_model(con, family, k_arguments)


def update_model(con, family, source):
    store_query(con, f"WITH b AS ({source}) FROM {family}_update('b', 's')")
    store_model(con, family, "k := 3")


def store_model(con, family, k_arguments):
    store_query(con, "FROM s" if family == "stream" else f"FROM clustream_horizon('s', {k_arguments})", "m")


def compute_rand_index(con):
    return fetch_value(con, "SELECT adjusted_rand_index(label, cluster) FROM cluster_predict('t', 'm')")


def fetch_decisions(con, field, table="m"):
    return dict(fetch_rows(con, f"SELECT column_name, {field} FROM cluster_columns('{table}')"))


def draw_noise(*shape):
    return np.random.default_rng(1).normal(size=shape)


@pytest.mark.parametrize("family", FAMILIES)
def test_default_columns_exclude_identifiers_and_keep_numeric_text(con, family):
    spend = ["N/A" if row == 5 else str(row % 3 * 7 + row % 100 / 100) for row in range(3000)]
    create_groups(con, serial=np.arange(3000) + 17, device_id=np.full(3000, 4), spend=spend)
    fit_model(con, family)
    for table in ("s", "m"):
        roles = fetch_decisions(con, "role", table)
        assert [name for name, role in roles.items() if role != "excluded"] == ["x", "spend"]
        assert fetch_decisions(con, "missing_count", table)["spend"] == 1
        assert fetch_decisions(con, "reason", table)["serial"] == "identifier"
    assert fetch_value(con, "SELECT sum(n) FROM m") == 2999
    assert compute_rand_index(con) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_named_identifier_is_used(con, family):
    create_groups(con, 300, id=np.arange(300))
    fit_model(con, family, "columns := ['id', 'x']", "k := 1")
    assert fetch_value(con, "SELECT center FROM m") == pytest.approx([149.5, 10], abs=0.2)


@pytest.mark.parametrize("family", FAMILIES)
def test_decimal_commas_are_rejected(con, family):
    create_groups(con, 30, price=[f"{row},5" for row in range(30)])
    with pytest.raises(duckdb.InvalidInputException, match="decimal_separator"):
        fit_model(con, family)


@pytest.mark.parametrize("family", FAMILIES)
def test_column_that_is_constant_in_first_batch_is_used_later(con, family):
    create_groups(con, y=draw_noise(3000))
    con.execute("UPDATE t SET x = 0, label = 'group 0' WHERE ts < 300")
    fit_model(con, family, source="FROM t WHERE ts < 300")
    update_model(con, family, "FROM t WHERE ts >= 300")
    assert compute_rand_index(con) > 0.99


@pytest.mark.parametrize("family", FAMILIES)
def test_update_reads_numbers_from_text(con, family):
    create_groups(con, 600)
    fit_model(con, family, source="FROM t WHERE ts < 300")
    update_model(con, family, "SELECT * REPLACE (if(ts = 400, 'NA', x::VARCHAR) AS x) FROM t WHERE ts >= 300")
    expected = fetch_rows(con, "SELECT count(*), sum(x) FROM t WHERE ts <> 400")[0]
    assert fetch_rows(con, "SELECT sum(n), sum(n * center[1]) FROM m")[0] == pytest.approx(expected)
    assert fetch_decisions(con, "missing_count")["x"] == 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("missing", "labeled_count"), [("use", 300), ("skip", 270)])
def test_missing_decides_whether_incomplete_rows_are_labeled(con, family, missing, labeled_count):
    create_groups(con, 300, y=10 * (np.arange(300) % 3) + draw_noise(300))
    con.execute("UPDATE t SET x = NULL WHERE ts % 10 = 0")
    fit_model(con, family, f"missing := '{missing}'")
    sql = "SELECT count(cluster), count(DISTINCT (label, cluster)) FROM cluster_predict('t', 'm') WHERE cluster > 0"
    assert fetch_rows(con, sql) == [(labeled_count, 3)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("row_count", [300, 20_000])
def test_noise_and_rare_flag_do_not_decide_clusters(con, family, row_count):
    y, z = draw_noise(2, row_count)
    create_groups(con, row_count, y=y, z=z, flag=np.random.default_rng(2).random(row_count) < 0.03)
    fit_model(con, family)
    assert compute_rand_index(con) > 0.97
    assert fetch_decisions(con, "weight")["y"] < fetch_decisions(con, "weight")["x"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("first_count", [10, 2500])
def test_skewed_column_is_compressed_after_any_first_batch(con, family, first_count):
    create_groups(con, 6000)
    con.execute("UPDATE t SET x = exp(x / 4); DELETE FROM t WHERE ts < 2500 AND ts % 3 > 0")
    fit_model(con, family, "columns := ['x']", source=f"FROM t WHERE ts < {first_count}")
    update_model(con, family, f"FROM t WHERE ts >= {first_count}")
    assert fetch_decisions(con, "transform")["x"] == "log"
    assert compute_rand_index(con) > 0.97


def test_snapshots_of_a_skewed_column_add_up_and_give_its_mean_logarithm(con):
    x = np.random.default_rng(0).lognormal(0, 1.5, 5000)
    create_table(con, "t", {"ts": np.arange(5000), "x": x})
    fit_model(con, "clustream", k_arguments="k := 1")
    sums = fetch_rows(con, "SELECT sum(n * center[1]), sum(scatter[1] + n * center[1] ^ 2) FROM s")[0]
    assert sums == pytest.approx([x.sum(), (x**2).sum()])
    unit = fetch_value(con, "SELECT (model ->> '$.scale.log_units[0]')::DOUBLE FROM m")
    assert fetch_value(con, "SELECT center[1] FROM m") == pytest.approx(
        unit * np.expm1(np.log1p(x / unit).mean()), 0.01
    )


def test_parts_merge_if_only_one_has_a_logarithm(con):
    create_groups(con)
    con.execute("UPDATE t SET x = exp(x / 4)")
    fit_model(con, "clustream", source="FROM t WHERE ts < 5")
    parts = "WITH b AS (FROM t WHERE ts >= 5), p AS (FROM s UNION ALL FROM clustream_part('b', 's'))"
    store_query(con, f"{parts} FROM clustream_merge('p')")
    store_model(con, "clustream", "k := 3")
    assert fetch_decisions(con, "transform")["x"] == "log"
    assert compute_rand_index(con) > 0.97


@pytest.mark.parametrize("family", FAMILIES)
def test_per_column_scale_and_weights_survive_updates(con, family):
    create_groups(con, y=np.exp(draw_noise(3000)), z=100 * np.random.default_rng(2).normal(size=3000))
    arguments = "scale := {'x': 'standard', 'y': 'log', 'z': 'none'}, column_weights := {'x': 4, 'z': 0.001}"
    fit_model(con, family, f"columns := ['x', 'y', 'z'], {arguments}", source="FROM t WHERE ts < 2")
    update_model(con, family, "FROM t WHERE ts >= 2")
    expected = fetch_value(con, "SELECT [stddev_pop(x) / 4, stddev_pop(ln(1 + y)), 1000] FROM t")
    assert fetch_value(con, "SELECT (any_value(model) -> '$.scale.spread')::DOUBLE[] FROM m") == pytest.approx(
        expected, rel=0.01
    )
    assert compute_rand_index(con) > 0.99


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scale", ["none", "standard"])
def test_explicit_scale_gives_plain_kmeans(con, family, scale):
    create_groups(con)
    con.execute("UPDATE t SET x = 5000 WHERE ts IN (7, 1900)")
    fit_model(con, family, f"scale := '{scale}'", "k := 4")
    points = np.array(fetch_rows(con, "SELECT x FROM t"))
    expected = np.sort(KMeans(4, n_init=10, random_state=0).fit(points).cluster_centers_.ravel())
    assert fetch_value(con, "SELECT list(center[1] ORDER BY center) FROM m") == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_too_small_to_square_are_rejected(con, family):
    create_groups(con, 30, y=1e-200 * draw_noise(30))
    with pytest.raises(duckdb.InvalidInputException, match=r'"y".*too small'):
        fit_model(con, family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("bounds", "allowed"), [("k := NULL", [3]), ("max_k := 2", [2]), ("min_k := 5", range(5, 51))])
def test_k_is_selected_within_bounds(con, family, bounds, allowed):
    create_groups(con)
    fit_model(con, family, k_arguments=bounds)
    cluster_count = fetch_value(con, "SELECT count(*) FROM m")
    assert cluster_count in allowed
    assert fetch_rows(con, "SELECT k FROM cluster_k_scores('m') WHERE is_selected") == [(cluster_count,)]


@pytest.mark.parametrize(("bounds", "expected"), [("max_k := 2", 2), ("min_k := 4, max_k := 4", 4)])
def test_evolution_obeys_bounds(con, bounds, expected):
    create_groups(con)
    fit_model(con, "clustream", "tick := 100")
    sql = f"SELECT change FROM clustream_evolution('s', horizon := 1500, {bounds})"
    assert fetch_rows(con, sql) == [("retained",)] * expected


@pytest.mark.parametrize("distribution", ["normal", "uniform", "poisson"])
def test_rows_without_groups_give_one_cluster(con, distribution):
    parameters = {"lam": 6} if distribution == "poisson" else {}
    x, y = getattr(np.random.default_rng(0), distribution)(size=(2, 30_000), **parameters)
    create_table(con, "t", {"ts": np.arange(30_000), "x": x, "y": y})
    for family in FAMILIES:
        fit_model(con, family, k_arguments="k := NULL")
        assert fetch_value(con, "SELECT count(*) FROM m") == 1
    assert fetch_rows(con, "SELECT change FROM clustream_evolution('s', horizon := 10000)") == [("retained",)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("ts AS id, x", ["x"]),
        ("ts + 5 AS serial, x, NULL::DOUBLE AS empty", ["x"]),
        ("x, if(ts = 9, 'NA', (x + 1)::VARCHAR) AS spend", ["x", "spend"]),
        ("ts AS id, (ts % 3)::DOUBLE AS x", ["x"]),
    ],
)
def test_roles_of_a_large_batch_equal_those_of_named_columns(con, family, columns, expected):
    create_groups(con, 50_000)
    source = f"SELECT {'ts, ' * (family == 'clustream')}label, {columns} FROM t"
    fit_model(con, family, f"columns := {expected}", source=source)
    expected_rows = fetch_rows(con, "SELECT n, center FROM m")
    fit_model(con, family, source=source)
    assert fetch_rows(con, "SELECT n, center FROM m") == expected_rows


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_buffered", [True, False])
def test_weight_column_gives_weighted_counts_centers_and_scale(con, monkeypatch, family, is_buffered):
    if not is_buffered:
        monkeypatch.setattr(batches, "MAX_BUFFER_VALUES", 0)
    create_groups(con, 6000)
    con.execute("ALTER TABLE t ADD visits INTEGER; UPDATE t SET visits = if(ts % 50 = 0, NULL, floor(x + 5) ^ 2 // 30)")
    source = f"SELECT {'ts, ' * (family == 'clustream')}x, visits FROM t WHERE ts"
    fit_model(con, family, "weight_column := 'visits'", source=f"{source} < 3000")
    update_model(con, family, f"{source} >= 3000")
    expected = np.array(fetch_rows(con, "SELECT sum(visits), weighted_avg(x, visits) FROM t GROUP BY label ORDER BY 2"))
    assert np.array(fetch_rows(con, "SELECT n, center[1] FROM m ORDER BY 2")) == pytest.approx(expected)
    divisor = fetch_value(con, "SELECT (any_value(model) ->> '$.scale.spread[0]')::DOUBLE FROM m")
    assert divisor == pytest.approx(fetch_value(con, "SELECT stddev_pop(x) FROM t, range(visits)"), rel=0.03)


@pytest.mark.parametrize(("weight", "message"), [(0.5, "whole number"), (-1, "negative"), (1e10, "at most")])
def test_invalid_weight_is_rejected(con, weight, message):
    create_groups(con, 30, visits=np.full(30, weight))
    with pytest.raises(duckdb.InvalidInputException, match=message):
        fit_model(con, "clustream", "weight_column := 'visits'")
