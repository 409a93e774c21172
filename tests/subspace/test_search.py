"""`subspace_search` against a full scan."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckclust.subspace.search.layouts import build_layout, compact_layout, partition_rows
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.probing import find_nearest_rows
from tests.subspace.datasets import create_column_table, create_vector_table, generate_embeddings, generate_two_boxes
from tests.subspace.neighbors import scan_nearest
from tests.support import assert_query_fails, fetch_rows, fetch_value, get_data_path

METRICS = ["euclidean", "manhattan", "cosine", "dot"]
LAYOUTS = [
    ("boxes", "euclidean"),
    ("boxes", "manhattan"),
    ("codes", "euclidean"),
    ("codes", "cosine"),
    ("codes", "dot"),
]
DISTRIBUTIONS = {
    "uniform": lambda random, size: random.random(size),
    "float32": lambda random, size: random.normal(size=size).astype(np.float32),
    "ties": lambda random, size: random.integers(3, size=size).astype(np.float32),
    "ties in tenths": lambda random, size: random.integers(4, size=size) / 10,
    "signs": lambda random, size: random.choice([-1, 1], size).astype(np.float32),
    "one-hot": lambda random, size: np.eye(size[1], dtype=np.float32)[random.integers(size[1], size=size[0])],
    "heavy tails": lambda random, size: random.standard_cauchy(size).astype(np.float32),
    "all equal": lambda random, size: np.full(size, 0.3),
    "equal in float32": lambda random, size: random.integers(2, size=size) + random.random(size) * 1e-9,
    "far from zero": lambda random, size: 1e9 + random.random(size),
    "two distant groups": lambda random, size: random.integers(2, size=(size[0], 1)) * 1e6 + random.random(size),
    "tiny": lambda random, size: random.random(size) * 1e-22,
    "squares overflow float32": lambda random, size: random.normal(size=size) * 1e19,
    "near the float32 maximum": lambda random, size: random.normal(size=size) * 10.0 ** random.integers(34, 41, size),
    "every magnitude": lambda random, size: random.normal(size=size) * 10.0 ** random.integers(-100, 100, size),
}


def fetch_neighbors(con, k=10, probes="NULL"):
    return fetch_rows(
        con,
        f"""SELECT list(neighbor_id ORDER BY rank), list(neighbor_distance ORDER BY rank)
            FROM subspace_search('q', 'i', k := {k}, probes := {probes}) GROUP BY id ORDER BY id""",
    )


def create_index_tables(con, points, queries, arguments="", ids=None):
    create_vector_table(con, "t", points, ids)
    create_vector_table(con, "q", queries)
    con.execute(f"CREATE OR REPLACE TABLE i AS FROM subspace_index('t', 'id', ['vec'] {arguments})")


@pytest.mark.parametrize(("layout_name", "metric"), LAYOUTS)
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@settings(max_examples=settings().max_examples // 8)
@given(
    row_count=st.sampled_from([1, 2, 31, 33, 63, 64, 65, 300, 1000]),
    width=st.sampled_from([1, 2, 5, 33, 128, 259]),
    k=st.sampled_from([1, 2, 10, 70, 1000]),
    cluster_count=st.sampled_from([1, 3, 20]),
    allowed_fraction=st.sampled_from([1, 1, 0.5, 0.05]),
    seed=st.integers(0, 1000),
)
def test_kernel_equals_a_scan(
    distribution, layout_name, metric, row_count, width, k, cluster_count, allowed_fraction, seed
):
    random = np.random.default_rng(seed)
    vectors = DISTRIBUTIONS[distribution](random, (row_count + 3, width))
    if metric == "cosine":
        vectors[~vectors.any(1)] = 1
    queries, points = np.vstack([vectors[:5], vectors[:1].astype(float) * 1e30]), vectors[3:]
    labels = np.argsort(np.argsort(points[:, 0])) * cluster_count // row_count
    cells = partition_rows(layout_name, points, labels, Metric[metric.upper()], random.permutation(row_count))
    ids, sizes = np.concatenate(cells), np.array([len(cell) for cell in cells])
    layout = build_layout(layout_name, points[ids], ids, sizes, Metric[metric.upper()])
    is_allowed = random.permutation(row_count) < allowed_fraction * row_count
    layout = layout._replace(leaves=layout.leaves.restrict(is_allowed))
    layout, k = compact_layout(layout) if allowed_fraction < 0.5 else layout, min(k, is_allowed.sum())
    for query, slots, distances in zip(queries, *find_nearest_rows(layout, queries, k), strict=True):
        expected = scan_nearest(points[is_allowed], np.flatnonzero(is_allowed), query, k, metric)
        assert (layout.leaves.id_ranks[slots].tolist(), distances.tolist()) == expected


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("level_count", [None, 4])
def test_sql_equals_a_scan(con, metric, level_count):
    points = generate_two_boxes(12_000) if level_count is None else np.floor(generate_two_boxes(12_000) * level_count)
    points += metric == "cosine"
    ids = np.random.default_rng(0).permutation(len(points)) - 5000
    queries = np.vstack([points[::600], points[::900] + 0.5, points[:2] * 100])
    create_index_tables(con, points, queries, f", metric := '{metric}'", ids)
    assert fetch_value(con, "SELECT count(*) FROM i") > 3
    assert fetch_neighbors(con, 25) == [scan_nearest(points, ids, query, 25, metric) for query in queries]


def test_sift_equals_duckdbs_scan(con):
    con.execute(f"CREATE TABLE t AS FROM '{get_data_path('vectors/sift5k_base.parquet')}'")
    con.execute("CREATE TABLE q AS FROM t WHERE id % 250 = 0; CREATE TABLE i AS FROM subspace_index('t')")
    assert fetch_neighbors(con) == fetch_rows(
        con,
        """SELECT list(neighbor ORDER BY distance, neighbor)[:10], list(distance ORDER BY distance)[:10]
           FROM (SELECT q.id, t.id AS neighbor, list_distance(q.vec::DOUBLE[], t.vec::DOUBLE[]) AS distance FROM q, t)
           GROUP BY id ORDER BY id""",
    )


@pytest.mark.parametrize(
    ("metric", "function"),
    [("euclidean", "list_distance"), ("cosine", "list_cosine_distance"), ("dot", "list_negative_inner_product")],
)
def test_embeddings_equal_duckdbs_nearest_join(con, metric, function):
    queries, points = np.split(generate_embeddings(3010, 160), [10])
    create_index_tables(con, points, queries, f", metric := '{metric}'")
    assert fetch_value(con, "SELECT DISTINCT model ->> 'layout' FROM i") == "codes"
    distance = f"{function}(q.vec::DOUBLE[], t.vec::DOUBLE[])"
    expected = fetch_rows(
        con,
        f"""SELECT list(t.id ORDER BY {distance}), list({distance} ORDER BY {distance})
            FROM q JOIN t EXACT NEAREST 10 BY DISTANCE {distance} GROUP BY q.id ORDER BY q.id""",
    )
    assert fetch_neighbors(con) == [(ids, pytest.approx(distances, rel=1e-12)) for ids, distances in expected]


def test_wide_vectors_that_boxes_prune_get_the_box_layout(con):
    points = np.random.default_rng(0).random((20_000, 32)) * np.where(np.arange(32) < 2, 1, 1e-4)
    create_index_tables(con, points, points[:1])
    assert fetch_value(con, "SELECT DISTINCT model ->> 'layout' FROM i") == "boxes"


def test_zero_vector_has_a_dot_product_but_no_cosine(con):
    points = np.array([[0.0, 0], [-3, 0], [0, 2]])
    create_index_tables(con, points, np.array([[1.0, 0], [0, 0]]), ", metric := 'cosine'")
    assert fetch_neighbors(con) == [([2, 1], [1, 2]), ([None], [None])]
    create_index_tables(con, points, np.array([[1.0, 0], [0, 0]]), ", metric := 'dot'")
    assert fetch_neighbors(con) == [([0, 2, 1], [0, 0, 3]), ([0, 1, 2], [0, 0, 0])]


def test_every_row_is_its_own_nearest_neighbor(con):
    points = generate_two_boxes(5000)
    create_vector_table(con, "t", points)
    con.execute("CREATE TABLE m AS FROM mafia_fit('t')")
    create_index_tables(con, points, points, ", model := 'm'")
    assert fetch_neighbors(con, 1) == [([row], [0]) for row in range(5000)]
    sizes_sql = "SELECT cluster, {} FROM {} GROUP BY 1 ORDER BY 1"
    assert fetch_rows(con, sizes_sql.format("sum(n)", "i")) == fetch_rows(
        con, sizes_sql.format("count(*)", "cluster_predict('t', 'm')")
    )


def test_recall_grows_with_probes_until_exact(con):
    queries, points = np.split(np.random.default_rng(0).permutation(generate_two_boxes(40_100)), [100])
    create_index_tables(con, points, queries)
    exact, cell_count = fetch_neighbors(con), fetch_value(con, "SELECT count(*) FROM i")
    recalls = [
        np.mean([len({*a} & {*b}) / 10 for (a, _), (b, _) in zip(fetch_neighbors(con, 10, probes), exact, strict=True)])
        for probes in (1, 2, 5)
    ]
    assert 0.4 < recalls[0] < recalls[1] < recalls[2]
    assert recalls[2] > 0.9
    assert fetch_neighbors(con, 10, cell_count) == fetch_neighbors(con, 10, 10**9) == exact
    # k = 5000 exceeds the rows of any cell.
    for (ids, distances), query in zip(fetch_neighbors(con, 5000, 1), queries, strict=True):
        assert len(set(ids)) == 5000
        assert np.allclose(distances, np.linalg.norm(points[ids] - query, axis=1))


def test_k_above_the_row_count_returns_all_rows(con):
    create_index_tables(con, np.array([[3.0], [1], [2]]), np.array([[0.0]]))
    assert fetch_neighbors(con, 10**12) == [([1, 2, 0], [1, 2, 3])]


def test_small_distances_in_wide_float_vectors(con):
    create_index_tables(con, np.full((1, 1000), 1, np.float32), np.full((1, 1000), 1.001, np.float32))
    assert fetch_neighbors(con) == [([0], [pytest.approx(0.0316, abs=1e-4)])]


def test_scalar_columns_are_unscaled_and_matched_by_name(con):
    create_column_table(con, "p", np.array([[30.0, 1000], [60, 1004], [30, 1100]]))
    con.execute("CREATE TABLE t AS SELECT rowid AS id, * FROM p; CREATE TABLE i AS FROM subspace_index('t')")
    con.execute("CREATE TABLE q AS SELECT 'note' AS note, 1000 AS X2, 57 AS X1")
    actual = con.sql("FROM subspace_search('q', 'i', 2)")
    assert actual.columns == ["note", "X2", "X1", "rank", "neighbor_id", "neighbor_distance"]
    assert actual.fetchall() == [("note", 1000, 57, 1, 1, 5), ("note", 1000, 57, 2, 0, 27)]


def test_incomplete_rows_are_not_indexed_and_get_null_neighbors(con):
    con.execute(
        """CREATE TABLE t AS FROM (VALUES (1, [0.0::DOUBLE, 0]), (2, NULL), (3, [1, NULL]), (4, ['nan'::DOUBLE, 1]),
                                          (5, [3, 4]), (6, [])) _(id, vec);
           CREATE TABLE i AS FROM subspace_index('t'); CREATE TABLE q AS FROM t"""
    )
    null_result = ([None], [None])
    assert fetch_neighbors(con) == [
        ([1, 5], [0, 5]),
        null_result,
        null_result,
        null_result,
        ([5, 1], [0, 5]),
        null_result,
    ]
    con.execute("DELETE FROM q")
    assert fetch_neighbors(con) == []


def test_queries_keep_their_order_and_are_read_once(con):
    create_index_tables(con, generate_two_boxes(300), generate_two_boxes(5000))
    con.execute("CREATE SEQUENCE reads; CREATE VIEW counted AS FROM q WHERE nextval('reads') > 0")
    actual = fetch_rows(con, "SELECT id, rank FROM subspace_search('counted', 'i', 2)")
    assert actual == [(row, rank) for row in range(5000) for rank in (1, 2)]
    assert fetch_value(con, "SELECT currval('reads')") == 5000


def test_lateral_queries(con):
    create_index_tables(con, generate_two_boxes(300), generate_two_boxes(300)[:5])
    subquery = "(WITH one AS (SELECT q.vec AS vec) SELECT neighbor_id FROM subspace_search('one', 'i', 1))"
    assert fetch_rows(con, f"SELECT id, neighbor_id FROM q, LATERAL {subquery} ORDER BY id") == [
        (n, n) for n in range(5)
    ]


@pytest.mark.parametrize(
    ("queries", "arguments", "causes"),
    [
        ("SELECT [1.0, 2] AS vec", "", ["2 numbers where 10"]),
        ("SELECT 1 AS other", "", ['no column "vec"']),
        ("SELECT 'text' AS vec", "", ['"vec" is VARCHAR']),
        ("SELECT *, 1 AS Rank FROM q", "", ["RENAME (Rank"]),
        ("SELECT [x * 1e200 FOR x IN vec] AS vec FROM q", "", ["too large"]),
        ("FROM q", ", k := 0", ["k must be at least 1"]),
        ("FROM q", ", k := NULL", ["k must be a number"]),
        ("FROM q", ", k := 1.5", ["whole number"]),
        ("FROM q", ", probes := 0", ["probes must be at least 1"]),
        ("FROM q", ", recall := 0", ["recall must be above 0"]),
        ("FROM q", ", recall := 95", ["recall must be at most 1"]),
        ("FROM q", ", recall := 0.9, probes := 2", ["only one"]),
    ],
)
def test_invalid_queries_are_rejected(con, queries, arguments, causes):
    create_index_tables(con, generate_two_boxes(100), generate_two_boxes(10))
    assert_query_fails(
        con, f"WITH bad AS ({queries}) FROM subspace_search('bad', 'i' {arguments})", "subspace_search: ", *causes
    )


def test_too_many_neighbors_are_rejected(con):
    create_index_tables(con, np.arange(30_000.0)[:, None], np.zeros((2048, 1)))
    assert_query_fails(con, "FROM subspace_search('q', 'i', 30000)", "lower k")
