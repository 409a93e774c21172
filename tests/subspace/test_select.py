"""Relevance, the knapsack and `subspace_select`."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duckclust.subspace.relevance import ClusterMembers, compute_dimension_relevance
from duckclust.subspace.selection import ClusterValuation, select_by_min_relevance, solve_knapsack
from tests.subspace.datasets import create_vector_table, generate_boxes
from tests.support import assert_query_fails, fetch_rows, fetch_value

SQUARE = np.array([[0.0, 0], [2, 0], [0, 2], [2, 2]])


@pytest.fixture
def con(con):
    boxes = (700, [1, 2], 0.11, 0.08), (600, [3, 4, 8], 0.41, 0.08), (500, [4, 5, 6, 7], 0.71, 0.08)
    create_vector_table(con, "t", generate_boxes(2000, 8, *boxes))
    con.execute("CREATE TABLE m AS FROM clique_fit('t', tau := 0.2)")
    return con


def fetch_selection(con, arguments):
    return fetch_rows(con, f"SELECT cluster, weight FROM subspace_select('t', 'm', {arguments})")


def test_relevance_of_a_square():
    members, query = ClusterMembers(SQUARE, "euclidean"), np.array([[3.0, 1]])
    relevance = compute_dimension_relevance("size", np.arange(2)) * members.compute_true_relevance(query, 0)
    assert relevance == pytest.approx([1.0233], abs=1e-4)
    assert members.compute_mahalanobis_distance(query) == pytest.approx([np.sqrt(3)])
    assert members.compute_rectangle_distance(np.array([[3.0, 1], [1, 1], [5, 6]])).tolist() == [1, 0, 5]
    assert ClusterMembers(SQUARE, "manhattan").compute_true_relevance(query, 0) == pytest.approx([(1 / 4 + 1 / 2) / 2])


def test_dimension_relevance_methods():
    dimensions = np.array([1, 2, 6])
    assert compute_dimension_relevance("spread", dimensions) == pytest.approx(
        (dimensions**2).sum() - dimensions.sum() ** 2 / 3
    )
    assert compute_dimension_relevance("contiguity", dimensions) == 3 / 6
    assert compute_dimension_relevance(np.arange(7.0) * 10, dimensions) == 90


def test_identical_members_have_zero_correlation():
    assert ClusterMembers(np.ones((5, 2)), "euclidean").compute_relevance_correlation(SQUARE, "mahalanobis") == 0


def test_knapsack_beats_the_greedy_choice():
    assert solve_knapsack(np.array([0.9, 0.6, 0.5]), np.array([4, 3, 2]), 3, 5).tolist() == [1, 2]


@given(st.integers(0, 10_000), st.integers(1, 8), st.integers(1, 30))
def test_knapsack_equals_a_full_enumeration(seed, max_items, budget):
    random = np.random.default_rng(seed)
    values, weights = random.uniform(-0.2, 1, 8), random.integers(1, 10, 8)
    subsets = [list(items) for size in range(max_items + 1) for items in itertools.combinations(range(8), size)]
    expected = max(
        (items for items in subsets if weights[items].sum() <= budget), key=lambda items: values[items].sum()
    )
    assert solve_knapsack(values, weights, max_items, budget).tolist() == expected


@given(st.integers(0, 10_000), st.floats(0.1, 1))
def test_selection_reaches_min_relevance_for_every_query(seed, min_relevance):
    true, approximate = np.random.default_rng(seed).integers(1, 9, (2, 6, 20))
    selected = select_by_min_relevance(ClusterValuation(np.ones(6), np.ones(6), true, approximate), min_relevance)
    queries = np.arange(20)
    retained = true[selected[approximate[selected].argmax(0)], queries]
    assert (retained >= min_relevance * true[approximate.argmax(0), queries]).all()


def test_limits_on_count_and_weight(con):
    assert fetch_selection(con, "seed := 0") == [(1, 4), (2, 9), (3, 16)]
    assert fetch_selection(con, "max_clusters := 1") == [(3, 16)]
    assert fetch_selection(con, "budget := 13") == [(1, 4), (2, 9)]
    assert fetch_selection(con, "budget := 3") == []
    assert fetch_selection(con, "relevance := 'rectangle', budget := 7, metric := 'manhattan'") == [(2, 3), (3, 4)]


def test_dimension_relevance_changes_the_selection(con):
    assert fetch_selection(con, "max_clusters := 1, dimension_relevance := 'spread'") == [(2, 9)]
    assert fetch_selection(con, "dimension_relevance := [1, 0.5, 0, 0, 0, 0, 0, 0]") == [(1, 4)]
    assert fetch_selection(con, "max_clusters := 2, dimension_relevance := 'contiguity'") == [(1, 4), (3, 16)]
    assert len(fetch_selection(con, "dimension_relevance := 'separability'")) == 3


def test_min_relevance_controls_the_cluster_count(con):
    assert len(fetch_selection(con, "min_relevance := 0.001")) == 1
    assert len(fetch_selection(con, "min_relevance := 1")) == 3


def test_selection_is_a_model_with_the_original_cluster_ids(con):
    con.execute("CREATE TABLE s AS FROM subspace_select('t', 'm', max_clusters := 1)")
    sizes = [(3, n := fetch_value(con, "SELECT n FROM m WHERE cluster = 3")), (None, 2000 - n)]
    assert fetch_rows(con, "SELECT cluster, count(*) FROM cluster_predict('t', 's') GROUP BY 1 ORDER BY 1") == sizes
    assert fetch_value(con, "SELECT count(*) FROM cluster_regions('t', 's') WHERE clusters = [3]") == n
    assert fetch_rows(con, "SELECT cluster, n FROM subspace_index('t', model := 's') ORDER BY 1") == sizes
    con.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(id)")
    assert fetch_rows(con, "FROM subspace_select('t', 'm', max_clusters := 1)") == fetch_rows(con, "FROM s")


def test_invalid_arguments_and_models_are_rejected(con):
    for arguments, cause in {
        "max_clusters := 0": "at least 1",
        "min_relevance := 2": "at most 1",
        "min_relevance := 1, max_clusters := 1": "requires 3 clusters",
        "relevance := 'sphere'": "'rectangle'",
        "dimension_relevance := [1, 2]": "8 numbers",
    }.items():
        assert_query_fails(con, f"FROM subspace_select('t', 'm', {arguments})", "subspace_select: ", cause)
    con.execute("UPDATE m SET n = 1")
    assert_query_fails(con, "FROM subspace_select('t', 'm')", "damaged")
