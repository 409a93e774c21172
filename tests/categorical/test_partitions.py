"""ROCK and the mixture model, through SQL."""

import numpy as np
import pytest

from tests.categorical.cases import make_basket_table
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value, get_data_path


def load_dataset(con, name):
    con.execute(f"CREATE TABLE t AS FROM '{get_data_path(f'categorical/{name}.parquet')}'")
    return con.table("t").columns[1:-1]


def create_noisy_clusters(con, row_count, k):
    """Creates t with k clusters, each with one mode per column, and 20% random cells. Returns the feature names."""
    rng = np.random.default_rng(k)
    truth = rng.integers(k, size=row_count)
    modes = rng.integers(8, size=(10, k))[:, truth]
    codes = np.where(rng.random(modes.shape) < 0.2, rng.integers(8, size=modes.shape), modes)
    create_table(con, "t", {"truth": truth, **{f"c{j}": column for j, column in enumerate(codes)}})
    return [f"c{j}" for j in range(10)]


def fetch_class_counts(con, labelled):
    actual = fetch_rows(
        con, f"SELECT histogram(label) FROM {labelled} WHERE cluster > 0 GROUP BY cluster ORDER BY cluster"
    )
    return [sorted(class_counts.values()) for (class_counts,) in actual]


def test_rock_gives_the_published_clusters_of_votes(con):
    assert fetch_class_counts(con, f"rock_cluster('t', {load_dataset(con, 'votes')}, k := 2, theta := 0.73)") == [
        [5, 201],
        [22, 144],
    ]


def test_rock_gives_the_published_clusters_of_mushroom(con):
    actual = fetch_class_counts(con, f"rock_cluster('t', {load_dataset(con, 'mushroom')}, k := 20, theta := 0.8)")
    assert (len(actual), actual[0], actual[-1]) == (21, [1728], [8])
    assert [class_counts for class_counts in actual if len(class_counts) > 1] == [[32, 72]]


def test_rock_increases_theta_to_split_a_dominant_cluster(con):
    adult = get_data_path("categorical/adult.parquet")
    sizes = fetch_value(con, f"SELECT list(n ORDER BY n DESC) FROM rock_fit('{adult}')")
    assert sizes[1] > 10_000


@pytest.mark.parametrize("algorithm", ["rock", "categorical"])
def test_a_large_table_is_sampled_and_its_sizes_and_rules_are_exact(con, algorithm):
    columns = create_noisy_clusters(con, 200_000, 4)
    con.execute(f"CREATE TABLE m AS FROM {algorithm}_fit('t', {columns}, k := 4)")
    con.execute("CREATE TABLE labelled AS FROM cluster_predict('t', 'm')")
    assert fetch_value(con, "SELECT adjusted_rand_index(truth, cluster) FROM labelled") > 0.95
    sizes = "SELECT cluster, count(*) FROM labelled WHERE cluster > 0 GROUP BY 1 ORDER BY 1"
    assert fetch_rows(con, "SELECT cluster, n FROM m ORDER BY 1") == fetch_rows(con, sizes)
    assert_rule_metrics_are_exact(con)


def assert_rule_metrics_are_exact(con):
    for cluster, predicate, _, precision, recall in fetch_rows(con, "FROM cluster_rules('m')"):
        match_count, cluster_size = f"count(*) FILTER ({predicate})", f"count(*) FILTER (cluster = {cluster})"
        true_positives = f"count(*) FILTER (cluster = {cluster} AND {predicate})"
        assert fetch_rows(
            con, f"SELECT {true_positives} / {match_count}, {true_positives} / {cluster_size} FROM labelled"
        ) == [(precision, recall)]
        assert min(precision, recall) > 0.6


@pytest.mark.parametrize("k", [2, 5, 12])
def test_mixture_chooses_the_true_k(con, k):
    labelled = f"categorical_cluster('t', {create_noisy_clusters(con, 1500, k)})"
    assert fetch_rows(con, f"SELECT max(cluster), adjusted_rand_index(truth, cluster) > 0.95 FROM {labelled}") == [
        (k, True)
    ]


def test_mixture_returns_exactly_k_clusters(con):
    labelled = f"categorical_cluster('t', {create_noisy_clusters(con, 200, 2)}, k := 37)"
    assert fetch_value(con, f"SELECT count(DISTINCT cluster) FROM {labelled}") == 37


def test_baskets_have_outliers_and_exact_rule_metrics(con):
    create_table(con, "t", make_basket_table())
    con.execute("INSERT INTO t VALUES (-1, -1, ['odd', 'one']), (-2, -1, []), (-3, -1, [NULL])")
    con.execute("CREATE TABLE m AS FROM rock_fit('t', 'basket', k := 3, theta := 0.4)")
    con.execute("CREATE TABLE labelled AS FROM cluster_predict('t', 'm')")
    assert fetch_rows(con, "SELECT id FROM labelled WHERE cluster IS NULL") == [(-1,), (-2,), (-3,)]
    assert_rule_metrics_are_exact(con)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("categorical_fit('t', k := 4)", "2 distinct"),
        ("categorical_fit('t', k := 0)", "at least 1"),
        ("categorical_fit('t', k := 501)", "at most 500"),
        ("rock_fit('t', k := 4)", "2 distinct"),
        ("rock_fit('t', k := 1001)", "at most 1000"),
        ("rock_fit('t', theta := 1)", "below 1"),
        ("rock_fit('t', min_size := 100)", "min_size"),
        ("cactus_fit('t', alpha := 1e308)", "alpha must be at most"),
        ("rock_fit('long')", "limit is 10000"),
    ],
)
def test_invalid_arguments_are_rejected(con, call, cause):
    con.execute("CREATE TABLE t AS SELECT i % 2 AS x, i % 2 AS y FROM range(50) _(i)")
    con.execute("CREATE TABLE long AS SELECT range(10001) AS basket")
    assert_query_fails(con, f"FROM {call}", call.split("(")[0] + ": ", cause)
