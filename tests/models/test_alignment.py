"""cluster_align changes a model's numbers, and nothing else."""

from itertools import permutations

import numpy as np
import pytest

from tests.kmeans.cases import create_blob_table
from tests.stored.test_stored import MODEL_NAMES, load_stored_tables
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

LABEL_QUERY = "SELECT cluster, cluster_distance, outlier_score FROM cluster_predict('{}', '{}') ORDER BY id"


def fetch_labels(con, source, model):
    return fetch_rows(con, LABEL_QUERY.format(source, model))


def create_reference(con, labeled_query):
    """Stores `keyed`, and a k-means model of its `key`, whose numbers are the reverse of `cluster`, from 3."""
    con.execute(f"""
        CREATE OR REPLACE TABLE keyed AS SELECT * EXCLUDE (cluster, cluster_distance, outlier_score),
            dense_rank() OVER (ORDER BY cluster DESC) * if(cluster IS NULL, NULL, 1) AS key FROM ({labeled_query});
        CREATE OR REPLACE TABLE keys AS SELECT key, 1000 - 10 * (key + 2) AS weight
            FROM (SELECT key FROM keyed WHERE key > 0 UNION VALUES (-1), (-2))""")
    k = fetch_value(con, "SELECT count(*) FROM keys")
    con.execute(f"""CREATE OR REPLACE TABLE reference AS
        FROM kmeans_fit('keys', ['key'], k := {k}, scale := 'none', weight_column := 'weight')""")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_stored_model_takes_the_numbers_of_another_algorithm(con, name):
    load_stored_tables(con, name)
    create_reference(con, "FROM cluster_predict('source', 'model')")
    con.execute("CREATE TABLE aligned AS FROM cluster_align('keyed', 'model', 'reference')")
    assert fetch_rows(con, "DESCRIBE aligned") == fetch_rows(con, "DESCRIBE model")
    original, reference = fetch_labels(con, "keyed", "model"), fetch_labels(con, "keyed", "reference")
    expected = [(number, *row[1:]) for row, (number, *_) in zip(original, reference, strict=True)]
    assert fetch_labels(con, "keyed", "aligned") == expected
    con.execute("CREATE TABLE restored AS FROM cluster_align('source', 'aligned', 'model')")
    assert fetch_labels(con, "source", "restored") == original
    if name.split("/")[1] in ("cactus", "subspace", "clique"):
        query = "SELECT count(*) FROM cluster_regions('source', '{}') WHERE list_contains(clusters, cluster)"
        assert fetch_value(con, query.format("aligned")) == sum(row[0] is not None for row in original)
        for cluster, predicate in fetch_rows(con, "SELECT cluster, predicate FROM cluster_rules('aligned')"):
            query = f"FROM cluster_predict('source', 'aligned') WHERE cluster = {cluster} AND NOT ({predicate})"
            assert fetch_rows(con, query) == []


def test_assignment_is_optimal_and_unmatched_clusters_get_new_numbers(con):
    points = np.random.default_rng(0).random((600, 2))
    create_table(con, "t", {"id": np.arange(600), "x": points[:, 0], "y": points[:, 1]})
    con.execute("""CREATE TABLE old AS FROM kmeans_fit('t', ['x', 'y'], k := 4);
                   CREATE TABLE new AS FROM kmeans_fit('t', ['x', 'y'], k := 6);
                   CREATE TABLE aligned AS FROM cluster_align('t', 'new', 'old');
                   CREATE TABLE shrunk AS FROM cluster_align('t', 'old', 'aligned')""")
    old, new, aligned = (np.array(fetch_labels(con, "t", model))[:, 0] for model in ("old", "new", "aligned"))
    assert (aligned == old).sum() == max(
        (np.array(numbers)[new.astype(int) - 1] == old).sum() for numbers in permutations(range(1, 7))
    )
    assert fetch_rows(con, "SELECT cluster FROM aligned") == [(number,) for number in range(1, 7)]
    # The numbers that `shrunk` has dropped are not used again.
    assert fetch_value(con, "SELECT max(cluster) FROM cluster_align('t', 'new', 'shrunk')") == 8
    assert fetch_rows(con, "FROM cluster_align('t', 'new', 'new')") == fetch_rows(con, "FROM new")


@pytest.mark.parametrize("algorithm", ["kmeans", "stream"])
def test_tied_row_stays_with_its_cluster(con, algorithm):
    con.execute(f"""CREATE TABLE t AS SELECT i AS id, if(i < 30, -1, 1) AS x FROM range(50) _(i);
                    CREATE TABLE m AS FROM {algorithm}_fit('t', ['x'], k := 2, scale := 'none');
                    INSERT INTO t VALUES (50, 0)""")
    create_reference(con, "FROM cluster_predict('t', 'm')")
    con.execute("CREATE TABLE aligned AS FROM cluster_align('keyed', 'm', 'reference')")
    assert [row[0] for row in fetch_labels(con, "t", "aligned")] == [4] * 30 + [3] * 20 + [4]


@pytest.mark.parametrize("algorithm", ["fuzzy", "stream"])
def test_updates_commute_with_alignment(con, algorithm):
    create_table(con, "t", create_blob_table())
    con.execute(f"CREATE TABLE m AS FROM {algorithm}_fit('t', ['age', 'income'], k := 3)")
    create_reference(con, "FROM cluster_predict('t', 'm')")
    con.execute("CREATE TABLE aligned AS FROM cluster_align('keyed', 'm', 'reference')")
    for cycle in range(1, 7):  # One group ends, and a new one starts.
        jump = 90 * (algorithm == "fuzzy")
        con.execute(f"""CREATE OR REPLACE TABLE batch AS SELECT * REPLACE (
            id + 1000 * {cycle} AS id, age + {cycle} / 100 + if(truth = 2, {jump}, 0) AS age) FROM t""")
        for model in ("m", "aligned"):
            con.execute(f"CREATE OR REPLACE TABLE {model} AS FROM {algorithm}_update('batch', '{model}')")
    numbers = {1: 5, 2: 4, 3: 3, 4: 6}
    queries = ["SELECT cluster, n, center FROM cluster_centers('{}')"]
    queries += ["SELECT cluster, cycle, event, n FROM fuzzy_history('{}')"] * (algorithm == "fuzzy")
    for query in queries:
        expected = sorted((numbers[cluster], *rest) for cluster, *rest in fetch_rows(con, query.format("m")))
        assert sorted(fetch_rows(con, query.format("aligned"))) == expected
    if algorithm == "fuzzy":
        create_reference(con, "FROM cluster_predict('batch', 'm')")
        con.execute("CREATE TABLE again AS FROM cluster_align('keyed', 'm', 'reference')")
        assert fetch_rows(con, "SELECT cluster FROM fuzzy_history('again') WHERE event = 'eliminated'") == [(6,)]
        query = "SELECT DISTINCT map_keys(memberships) FROM fuzzy_memberships('t', 'again')"
        assert fetch_value(con, query) == [3, 4, 5]


def test_invalid_arguments_are_rejected(con):
    create_table(con, "t", create_blob_table())
    con.execute("""CREATE TABLE m AS FROM kmeans_fit('t', ['age', 'income'], k := 3);
                   CREATE TABLE no_clusters AS FROM m LIMIT 0; CREATE TABLE no_rows AS FROM t LIMIT 0""")
    assert fetch_rows(con, "FROM cluster_align('t', 'm', 'no_clusters')") == fetch_rows(con, "FROM m")
    assert fetch_rows(con, "FROM cluster_align('t', 'no_clusters', 'm')") == []
    assert_query_fails(con, "FROM cluster_align('no_rows', 'm', 'm')", "cluster_align: ", "no rows")
    assert_query_fails(con, "FROM cluster_align('t', 't', 'm')", "argument model", 'no "model" column')
    assert_query_fails(con, "FROM cluster_align('t', 'm', 't')", "argument previous", 'no "model" column')
    assert_query_fails(con, "FROM cluster_align('m', 'm', 'm')", 'no column "age"')
