"""`recall`, measured on queries that the index has not seen."""

import numpy as np
import pytest

from tests.subspace.datasets import create_vector_table, generate_embeddings, generate_two_boxes
from tests.subspace.neighbors import fetch_neighbor_ids, measure_recall

QUERY_COUNT = 600


def create_index_tables(con, vectors, metric="cosine"):
    create_vector_table(con, "q", vectors[:QUERY_COUNT])
    create_vector_table(con, "t", vectors[QUERY_COUNT:])
    con.execute(f"CREATE TABLE i AS FROM subspace_index('t', metric := '{metric}')")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "dot"])
def test_recall_reaches_its_target_and_is_approximate(con, metric):
    boxes = np.random.default_rng(0).permutation(generate_two_boxes(12_000))
    create_index_tables(con, boxes if metric == "manhattan" else generate_embeddings(12_000), metric)
    for k, target in [(1, 0.95), (5, 0.9), (10, 0.8), (10, 0.95), (10, 0.99), (100, 0.9)]:
        assert target - 0.01 <= measure_recall(con, target, f", k := {k}") < 1, (k, target)


def test_search_is_exact_outside_the_calibrated_range(con):
    create_index_tables(con, generate_embeddings(9000))
    assert measure_recall(con, 1) == measure_recall(con, 0.999) == measure_recall(con, 0.5, ", k := 101") == 1


def test_recall_holds_under_filters(con):
    create_index_tables(con, generate_embeddings(12_000))
    for condition in [
        "id % 10 > 0",
        "id % 5 = 0",
        "id % 500 = 0",
        "vec[1] > 1",
        "vec[1] + vec[2] - vec[3] - vec[4] + vec[5] > 3",
    ]:
        con.execute(f"CREATE OR REPLACE VIEW allowed AS FROM t WHERE {condition}")
        assert measure_recall(con, 0.95, ", among := 'allowed'") >= 0.94, condition


def test_recall_holds_for_queries_from_other_topics(con):
    create_index_tables(con, np.vstack([generate_embeddings(QUERY_COUNT, seed=1), generate_embeddings(12_000)]))
    assert measure_recall(con, 0.95) >= 0.94


def test_duplicates_do_not_inflate_the_calibration(con):
    vectors = generate_embeddings(QUERY_COUNT + 2000)
    create_index_tables(con, np.vstack([vectors, *[vectors[QUERY_COUNT:]] * 5]))
    assert measure_recall(con, 0.95, ", k := 6") >= 0.94


@pytest.mark.parametrize("added_count", [500, 4000])
def test_recall_holds_after_rows_of_other_topics_are_added(con, added_count):
    create_index_tables(con, generate_embeddings(9000))
    new_queries, added = np.split(generate_embeddings(QUERY_COUNT + added_count, seed=1), [QUERY_COUNT])
    create_vector_table(con, "new_queries", new_queries)
    create_vector_table(con, "batch", added, np.arange(added_count) + 8300)
    con.execute("CREATE OR REPLACE TABLE i AS FROM subspace_index_update('batch', 'i')")
    assert 0.94 <= measure_recall(con, 0.95) < 1
    assert measure_recall(con, 0.95, queries="new_queries") >= 0.94


def test_approximate_result_is_independent_of_the_other_queries(con):
    create_index_tables(con, generate_embeddings(9000))
    con.execute("CREATE TABLE few AS FROM q WHERE id % 50 = 0")
    for arguments in (", recall := 0.7", ", probes := 3"):
        assert fetch_neighbor_ids(con, arguments, "few") == fetch_neighbor_ids(con, arguments)[::50]
