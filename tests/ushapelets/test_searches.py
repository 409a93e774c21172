import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import rand_score

from duckclust.ushapelets.alignment import center_distances, select_aligned_rows
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value, get_data_path
from tests.ushapelets import reference

LENGTHS = "min_length := 31, max_length := 32"
METHODS = ["rls", "random", "brute_force", "sush", "exhaustive"]


@pytest.fixture
def con(con):
    create_table(con, "t", reference.generate_sine_series())
    return con


@pytest.mark.parametrize("method", METHODS)
def test_each_search_method_finds_the_sine_patterns(con, method):
    arguments = f"method := '{method}', r := 200, {LENGTHS}"
    [(gap, near, far)] = fetch_rows(con, f"SELECT gap, n_near, n_far FROM ushapelets('t', {arguments}) WHERE rank = 1")
    assert (near, far) == (20, 40)
    assert 0.6 < gap < 0.9
    assert fetch_value(con, f"SELECT rand_index(truth, cluster) FROM ushapelet_cluster('t', k := 3, {arguments})") == 1


def test_reported_splits_equal_reference_discovery(con):
    actual = con.sql("FROM rls_ushapelets('t', id := 'id', r := 50, max_shapelets := 4, selection := 'gap')")
    assert actual.columns[:9] == "rank source_id start length gap threshold n_near n_far shapelet".split()  # noqa: SIM905
    all_series = remaining = [series for (series,) in fetch_rows(con, "SELECT series FROM t")]
    for index, (rank, source, start, length, *statistics, shapelet, _) in enumerate(actual.fetchall()):
        assert rank == index + 1
        assert 128 // 11 <= length <= 64
        assert shapelet == all_series[source][start - 1 : start + length - 1]
        distances = np.array([reference.compute_sdist(shapelet, series) for series in remaining])
        gap, threshold, theta, near, far = reference.find_best_split(distances)
        assert statistics == pytest.approx([gap, threshold, near, far], abs=1e-6)
        remaining = [series for series, distance in zip(remaining, distances, strict=True) if distance > theta + 1e-6]
    assert index == 3


def test_default_selection_returns_real_windows_with_their_splits_of_all_series(con):
    rows = fetch_rows(con, "FROM rls_ushapelets('t', id := 'id', r := 50, max_shapelets := 3)")
    all_series = [series for (series,) in fetch_rows(con, "SELECT series FROM t")]
    assert [row[0] for row in rows] == [1, 2, 3]
    assert len({row[1:4] for row in rows}) == 3
    for _, source, start, length, *statistics, shapelet, _ in rows:
        assert 128 // 11 <= length <= 64
        assert shapelet == all_series[source][start - 1 : start + length - 1]
        distances = np.array([reference.compute_sdist(shapelet, series) for series in all_series])
        gap, threshold, _, near, far = reference.find_best_split(distances)
        assert statistics == pytest.approx([gap, threshold, near, far], abs=1e-6)
        assert gap > 0


@pytest.mark.parametrize(("name", "k", "min_rand_index"), [("Trace", 4, 0.99), ("CBF", 3, 0.9)])
def test_kmeans_on_the_default_shapelets_recovers_the_classes(con, name, k, min_rand_index):
    path = get_data_path(f"ucr/{name}.parquet")
    con.execute(f"CREATE TABLE s AS FROM rls_ushapelets('{path}')")
    labels, distances = zip(
        *fetch_rows(con, f"SELECT label, distances FROM ushapelet_distances('{path}', 's')"), strict=True
    )
    assert rand_score(labels, KMeans(k, n_init=10, random_state=0).fit_predict(distances)) > min_rand_index


def test_aligned_rows_equal_a_greedy_search_on_gram_matrices():
    rng = np.random.default_rng(0)
    target, candidates = rng.normal(size=(12, 3)), center_distances(rng.random((30, 12)))
    expected = []

    def compute_alignment(index):
        selected = candidates[[*expected, index]]
        return (selected.T @ selected * (target @ target.T)).sum() / np.linalg.norm(selected.T @ selected)

    for _ in range(3):
        expected.append(max({*range(30)} - {*expected}, key=compute_alignment))
    assert select_aligned_rows(target, candidates, 3).tolist() == expected


@pytest.mark.parametrize("arguments", ["r := 1", "r := 2500, radius := 0", "r := 50, balance := 0.9"])
@pytest.mark.parametrize("source", ["FROM t WHERE id % 12 = 0", "FROM t WHERE id % 4 = 0"])
def test_default_selection_works_on_few_series_and_extreme_arguments(con, source, arguments):
    rows = fetch_rows(con, f"WITH s AS ({source}) SELECT gap, n_near + n_far FROM rls_ushapelets('s', {arguments})")
    assert rows or "0.9" in arguments  # Five series have no split that is so even.
    assert all(gap > 0 and count == fetch_value(con, f"SELECT count(*) FROM ({source})") for gap, count in rows)


def test_exhaustive_search_finds_the_best_of_all_windows(con):
    series = np.random.default_rng(1).normal(size=(8, 12)).cumsum(1)
    create_table(con, "small", {"series": list(series)})
    windows = [row[start : start + length] for row in series for length in (5, 6) for start in range(13 - length)]
    best = max(
        reference.find_best_split(np.array([reference.compute_sdist(window, row) for row in series]))[0]
        for window in windows
    )
    actual = fetch_value(
        con, "SELECT gap FROM ushapelets('small', 'exhaustive', min_length := 5, max_length := 6) LIMIT 1"
    )
    assert actual == pytest.approx(best, abs=1e-4)


def test_hill_climbing_ends_at_a_local_maximum(con):
    search = "ushapelets('t', '{}', r := 10, max_shapelets := 1)"
    [(source, start, length, gap)] = fetch_rows(
        con, f"SELECT source_id, start, length, gap FROM {search.format('rls')}"
    )
    assert gap > fetch_value(con, f"SELECT gap FROM {search.format('random')}")
    all_series = [series for (series,) in fetch_rows(con, "SELECT series FROM t")]
    for first, size in [(start - 1, length), (start + 1, length), (start, length - 1), (start, length + 1)]:
        if first >= 1 and first + size <= 129 and 11 <= size <= 64:
            neighbor = all_series[source - 1][first - 1 : first + size - 1]
            assert (
                reference.find_best_split(
                    np.array([reference.compute_sdist(neighbor, series) for series in all_series])
                )[0]
                < gap + 1e-3
            )


def test_source_id_keeps_its_type_and_duplicates_ignore_order(con):
    con.execute(
        """CREATE TABLE duplicated AS SELECT 'it''s ' || copy || id AS "The Id", series FROM t, range(2) _(copy)"""
    )
    search = "FROM rls_ushapelets('{}', id := 'the id', r := 30)"
    actual = fetch_rows(con, search.format("duplicated"))
    assert actual[0][1].startswith("it's 0")
    assert fetch_rows(con, "WITH other AS (FROM duplicated ORDER BY 1 DESC) " + search.format("other")) == actual


def test_successive_halving_on_a_sample_reports_exact_counts(con):
    create_table(con, "large", reference.generate_sine_series((2000, 1200, 900), (170,)))
    con.execute("CREATE TABLE s AS FROM rls_ushapelets('large', r := 200, max_shapelets := 1, selection := 'gap')")
    distances = np.array(fetch_rows(con, "SELECT sdist(shapelet, series) FROM large, s")).ravel()
    gap, threshold, _, near, far = reference.find_best_split(distances)
    assert fetch_rows(con, "SELECT gap, threshold, n_near, n_far FROM s") == [
        pytest.approx((gap, threshold, near, far))
    ]
    assert near in (2000, 1200, 900)


def test_flat_series_give_no_shapelets(con):
    con.execute("CREATE TABLE flat AS SELECT list_resize([i], 30, i) AS series FROM range(10) _(i)")
    assert fetch_rows(con, "FROM rls_ushapelets('flat')") == []


def test_ucr_trace_is_clustered_exactly(con):
    trace = get_data_path("ucr/Trace.parquet")
    assert fetch_rows(con, f"SELECT n_near, n_far FROM rls_ushapelets('{trace}', max_shapelets := 1)") == [(100, 100)]
    assert fetch_value(con, f"SELECT rand_index(label, cluster) FROM ushapelet_cluster('{trace}', k := 4)") == 1


@pytest.mark.parametrize("function", ["rls_ushapelets", "ushapelet_fit"])
@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("FROM t LIMIT 0", "", "no rows"),
        ("SELECT id FROM t", "", "no list of numbers"),
        ("SELECT series, series AS other FROM t", "", '"series", "other"'),
        ("SELECT series::VARCHAR AS series FROM t", "", "VARCHAR"),
        ("SELECT series::VARCHAR[] AS series FROM t", ", series := 'series'", "VARCHAR[]"),
        ("SELECT series[:2] FROM t", "", "3 values"),
        ("SELECT range(100001)", "", "the limit is 100,000"),
        ("FROM t", ", series := 'serie'", 'no column "serie"'),
        ("FROM t", ", min_length := 129", "min_length is 129"),
        ("FROM t", ", min_length := 20, max_length := 10", "swap"),
        ("FROM t", ", r := 0", "r must be at least 1"),
        ("FROM t", ", r := 2000000", "r must be at most"),
        ("FROM t", ", radius := 21", "radius must be at most"),
    ],
)
def test_invalid_input_is_rejected(con, function, source, arguments, cause):
    assert_query_fails(con, f"WITH s AS ({source}) FROM {function}('s'{arguments})", f"{function}: ", cause)


def test_oversized_search_is_rejected_with_its_candidate_count(con):
    create_table(con, "long", {"series": list(np.random.default_rng(0).normal(size=(100, 1000)))})
    assert_query_fails(con, "FROM ushapelets('long', 'exhaustive')", "29,016,600 candidates")
    assert_query_fails(con, "FROM rls_ushapelets('t', selection := 'best')", "selection", "'gap'")
    assert_query_fails(con, "FROM ushapelets('t', 'best')", "'brute_force'")
    assert_query_fails(con, "FROM ushapelets('t', id := 'key')", 'no column "key"')
