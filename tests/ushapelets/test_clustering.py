import numpy as np
import pyarrow as pa
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value, get_data_path
from tests.ushapelets import reference

parametrize_methods = pytest.mark.parametrize("method", ["method := 'auto'", "method := 'rls', r := 100"])


def compute_ari(con, arguments, source="t"):
    return fetch_value(
        con, f"SELECT adjusted_rand_index(truth, cluster) FROM ushapelet_cluster('{source}', {arguments}) WHERE id >= 0"
    )


def fetch_labels(con, source, arguments):
    return fetch_rows(con, f"SELECT id, cluster FROM ushapelet_cluster('{source}', {arguments}) ORDER BY id")


@parametrize_methods
def test_unequal_lengths_need_no_padding_and_short_series_get_null(con, method):
    create_table(con, "t", reference.generate_sine_series((30, 25, 20), (40, 55, 70)))
    con.execute("INSERT INTO t VALUES (-1, 0, [1, 2, 4]), (-2, 0, []), (-3, 0, NULL)")
    assert compute_ari(con, f"k := 3, {method}") > 0.9
    assert fetch_labels(con, "t", f"k := 3, {method}")[:3] == [(-3, None), (-2, None), (-1, None)]


@parametrize_methods
def test_gaps_and_a_constant_series_still_get_labels(con, method):
    create_table(con, "complete", reference.generate_sine_series())
    con.execute(
        """CREATE TABLE t AS
           SELECT id, truth, [if(i = 1 + id * 7 % 300, NULL, x) FOR x, i IN series] AS series FROM complete"""
    )
    con.execute("INSERT INTO t VALUES (-1, 0, list_resize([0.1], 128, 0.1))")
    assert (
        fetch_value(
            con, f"SELECT count(cluster) FROM ushapelet_cluster('t', k := 3, {method}) WHERE isfinite(cluster_distance)"
        )
        == 61
    )
    assert compute_ari(con, f"k := 3, {method}") > 0.75


def test_only_short_gaps_are_interpolated(con):
    table, rng = reference.generate_sine_series(), np.random.default_rng(0)
    with_gaps = [np.where(rng.random(len(series)) < 0.15, np.nan, series) for series in table["series"].to_pylist()]
    create_table(con, "t", {"id": table["id"], "truth": table["truth"], "series": with_gaps})
    con.execute("INSERT INTO t VALUES (-1, 0, [if(i % 40 = 0, i, NULL) FOR i IN range(128)])")
    assert compute_ari(con, "k := 3") > 0.9
    assert fetch_labels(con, "t", "k := 3")[0] == (-1, None)


def test_integers_and_decimals_are_cast(con):
    create_table(con, "t", reference.generate_sine_series((10, 8)))
    actual = []
    for sql_type in ("DOUBLE[]", "INTEGER[]", "DECIMAL(9, 2)[128]"):
        con.execute(f"CREATE OR REPLACE TABLE u AS SELECT id, [round(x * 99) FOR x IN series]::{sql_type} FROM t")
        actual.append(fetch_labels(con, "u", "k := 2, r := 100"))
    assert actual[0] == actual[1] == actual[2]


def test_cluster_count_equals_k(con):
    create_table(con, "t", reference.generate_sine_series((100, 100), (48,)))
    assert fetch_value(con, "SELECT count(DISTINCT cluster) FROM ushapelet_cluster('t', k := 37, r := 100)") == 37


@parametrize_methods
def test_labels_are_invariant_to_shift_and_scale(con, method):
    create_table(con, "t", reference.generate_sine_series((25, 20, 15)))
    con.execute(
        "CREATE TABLE transformed AS SELECT id, [x * (1 + id * 10) + 1e5 * id FOR x IN series] AS series FROM t"
    )
    assert fetch_labels(con, "transformed", f"k := 3, {method}") == fetch_labels(con, "t", f"k := 3, {method}")


@pytest.mark.parametrize("sizes", [(40, 40), (50, 30, 20)])
def test_k_is_selected_automatically(con, sizes):
    create_table(con, "t", reference.generate_sine_series(sizes))
    assert fetch_rows(con, "SELECT n FROM ushapelet_fit('t')") == [(size,) for size in sizes]


@parametrize_methods
def test_clusters_depend_on_all_channels(con, method):
    first, second = (
        reference.generate_sine_series((40, 40), (64,)),
        reference.generate_sine_series((40, 40), (80,), seed=1),
    )
    permutation = np.arange(80).reshape(2, 40).T.ravel()
    truth = first["truth"].to_numpy() * 2 + second["truth"].to_numpy()[permutation]
    create_table(
        con,
        "t",
        {"id": first["id"], "truth": truth, "x": first["series"], 'the "y"': second["series"].take(permutation)},
    )
    assert compute_ari(con, f"""k := 4, series := ['x', 'the "y"'], {method}""") > 0.9
    con.execute(f"""CREATE TABLE m AS FROM ushapelet_fit('t', k := 4, series := ['x', 'the "y"'], {method})""")
    for (predicate,) in fetch_rows(con, "SELECT predicate FROM cluster_rules('m')"):
        assert fetch_value(con, f"SELECT count(*) FROM t WHERE {predicate}") == pytest.approx(20, abs=2)


def test_rule_predicates_have_the_reported_precision_and_recall(con):
    rng = np.random.default_rng(0)
    create_table(con, "t", {"series": list(rng.normal(size=(150, 60)).cumsum(1))})
    con.execute(
        "CREATE TABLE m AS FROM ushapelet_fit('t', k := 3); CREATE TABLE labeled AS FROM cluster_predict('t', 'm')"
    )
    rules = fetch_rows(
        con, "SELECT cluster, predicate, description, rule_precision, rule_recall FROM cluster_rules('m')"
    )
    assert [rule[0] for rule in rules] == [1, 2, 3]
    for cluster, predicate, description, precision, recall in rules:
        [actual] = fetch_rows(
            con,
            f"""SELECT avg(is_member::INTEGER) FILTER (matches), avg(matches::INTEGER) FILTER (is_member)
                FROM (SELECT cluster = {cluster} AS is_member, {predicate} AS matches FROM labeled)""",
        )
        assert actual == pytest.approx((precision, recall))
        assert min(actual) > 0.8
        assert description == fetch_value(con, f"SELECT description FROM m WHERE cluster = {cluster}") != ""
    assert fetch_value(con, "SELECT count(DISTINCT split.number) FROM m, unnest(shapelets) _(split)") <= 6


@pytest.mark.parametrize("sizes", [(70_001, 30_000), (33_400, 33_700, 33_300)])
def test_sizes_are_exact_and_order_the_clusters_at_any_row_count(con, sizes):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    values = np.sin(np.outer(1 + truth, np.arange(12)) / 2) + np.random.default_rng(0).normal(0, 0.02, (len(truth), 12))
    create_table(con, "t", {"series": pa.FixedSizeListArray.from_arrays(values.ravel(), 12)})
    expected, arguments = list(enumerate(sorted(sizes, reverse=True), 1)), f"'t', {len(sizes)}, r := 20"
    assert fetch_rows(con, f"SELECT cluster, n FROM ushapelet_fit({arguments})") == expected
    query = f"SELECT cluster, count(*) FROM ushapelet_cluster({arguments}) GROUP BY ALL ORDER BY ALL"
    assert fetch_rows(con, query) == expected


def test_large_table_is_fitted_on_a_sample_and_counted_in_full(con):
    create_table(con, "t", reference.generate_sine_series((3000, 1500, 500), (48,)))
    con.execute("CREATE TABLE m AS FROM ushapelet_fit('t', k := 3)")
    counted = fetch_rows(con, "SELECT cluster, count(*) FROM cluster_predict('t', 'm') GROUP BY ALL ORDER BY ALL")
    assert fetch_rows(con, "SELECT cluster, n FROM m") == counted == [(1, 3000), (2, 1500), (3, 500)]


def test_k_is_limited_by_distinct_series(con):
    create_table(con, "t", pa.table({"series": [[1.0, 5, 2, 7, 3, 3, 9, 1], [4.0, 3, 2, 1, 1, 2, 8, 9]] * 10}))
    assert_query_fails(con, "FROM ushapelet_fit('t', k := 4)", "ushapelet_fit: ", "2 distinct")
    assert_query_fails(con, "FROM ushapelet_fit('t', k := 0)", "k must be at least 1")
    assert_query_fails(con, "FROM ushapelet_fit('t', k := 201)", "k must be at most 200")
    assert (
        fetch_rows(con, "SELECT n FROM ushapelet_fit('t', k := 2)")
        == fetch_rows(con, "SELECT n FROM ushapelet_fit('t')")
        == [(10,), (10,)]
    )
    assert fetch_rows(con, "WITH one AS (FROM t LIMIT 1) SELECT cluster FROM ushapelet_cluster('one')") == [(1,)]


@pytest.mark.parametrize(
    ("name", "k", "min_rand_index"), [("CBF", 3, 0.95), ("Plane", 7, 0.98), ("SyntheticControl", 6, 0.95)]
)
def test_rand_index_on_ucr_data_sets(con, name, k, min_rand_index):
    assert (
        fetch_value(
            con,
            f"SELECT rand_index(label, cluster) FROM ushapelet_cluster('{get_data_path(f'ucr/{name}.parquet')}', {k})",
        )
        > min_rand_index
    )


@parametrize_methods
def test_max_k_limits_the_selected_k(con, method):
    create_table(con, "t", reference.generate_sine_series())
    assert fetch_value(con, f"SELECT max(cluster) FROM ushapelet_cluster('t', max_k := 2, {method})") == 2


@parametrize_methods
@pytest.mark.parametrize(
    ("bounds", "expected"), [("min_k := 4, max_k := 5", {4, 5}), ("min_k := 2, max_k := 3", {2, 3})]
)
def test_selected_k_is_within_its_bounds_and_has_the_best_score(con, method, bounds, expected):
    create_table(con, "t", reference.generate_sine_series())
    con.execute(f"CREATE TABLE m AS FROM ushapelet_fit('t', {bounds}, {method})")
    scores = fetch_rows(con, "SELECT k, is_selected FROM cluster_k_scores('m') ORDER BY score DESC")
    assert {k for k, _ in scores} == expected
    assert scores[0] == (fetch_value(con, "SELECT count(*) FROM m"), True)
