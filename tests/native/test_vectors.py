"""The compiled steps, the Python path and the Arrow adapter give equal answers for every vector layout."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from duckclust.udf.native import executors
from tests.native.paths import DATABASE_KINDS, connect_as
from tests.support import OFFLINE, fetch_rows, fetch_value

pytestmark = pytest.mark.xdist_group("vector_database")
ROW_COUNT = 9000  # Four chunks and a partial one.
NUMERIC_TYPES = [
    *[sign + name for sign in ("", "U") for name in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")],
    *["FLOAT", "DOUBLE", "BOOLEAN", "BIGNUM", "DECIMAL(4, 1)", "DECIMAL(9, 3)", "DECIMAL(18, 9)", "DECIMAL(18, 15)"],
    "DECIMAL(38, 20)",
]
CREATE_POINTS = f"""
    CREATE TABLE points AS SELECT
        i AS id,
        if(i % 97 = 0 OR i BETWEEN 4096 AND 6143, NULL, i % 2 * 50 + i % 7)::DOUBLE AS x,
        (i // 3000)::INTEGER AS y,
        7 AS constant,
        if(i % 89 = 0, NULL, repeat('é', i % 2 * 3) || repeat('a', [0, 6, 7, 20][1 + i % 4])) AS a,
        repeat('b', [8, 13, 12, 90][1 + i % 4]) AS b
    FROM range({ROW_COUNT}) _(i);
    CREATE TABLE keys AS SELECT i AS y, i * 1.5 AS weight FROM range(3) _(i)"""
SOURCES = {
    "compressed": "FROM points",
    "filtered": "FROM points WHERE hash(id) % 3 = 0",
    "tiny_chunks": "FROM points WHERE id % 1500 IN (1, 2)",
    "sliced": "FROM points LIMIT 7001 OFFSET 1003",
    "constant": """SELECT id, x, constant AS y, a, b FROM points
                   UNION ALL SELECT -1 - i, 3, 4, 'c', 'a text of over 12 bytes' FROM range(5000) _(i)""",
    "constant_null": "FROM points UNION ALL SELECT * REPLACE (-1 - id AS id, NULL AS x, NULL AS a) FROM points",
    "joined": "SELECT points.* REPLACE (weight AS y) FROM points LEFT JOIN keys ON keys.y = id % 4",
    "cross_joined": "SELECT points.* REPLACE (id * 3 + keys.y AS id, weight AS y) FROM points, keys",
    "null_struct": "SELECT id, s.* FROM (SELECT id, if(id % 5 = 0, NULL, {x: x, y: y, a: a, b: b}) AS s FROM points)",
    "unnested": "SELECT * REPLACE (unnest([2 * id, 2 * id + 1]) AS id, unnest([x, y]) AS x) FROM points",
    "non_finite": "SELECT * REPLACE (coalesce(['nan', 'inf', '-inf'][id % 50]::DOUBLE, x) AS x) FROM points",
    "sliced_arrow": "FROM arrow_points",
}


@pytest.fixture(scope="module")
def connections(tmp_path_factory):
    connections = {}
    for kind in DATABASE_KINDS:
        with duckdb.connect(path := tmp_path_factory.mktemp(kind) / "points.duckdb", config=OFFLINE) as con:
            con.execute(f"{CREATE_POINTS}; CHECKPOINT")
        con = connections[kind] = connect_as(kind, path)
        assert fetch_value(con, "SELECT count(DISTINCT compression) FROM pragma_storage_info('points')") > 2
        con.register("arrow_points", con.table("points").to_arrow_table().slice(13))
    yield connections
    for con in connections.values():
        con.close()


@pytest.fixture
def fetch_on_all_paths(connections, monkeypatch):
    """Returns the last statement's rows, which must be equal on the three paths."""
    monkeypatch.setattr("duckclust.udf.native.row_buffer.MAX_CHUNKS", 2)  # A scan then fills and reuses its buffer.

    def fetch(sql):
        results = []
        for kind, warmup_chunks in [("adapter", 1), ("native", 10**9), ("native", 1)]:
            monkeypatch.setattr(executors, "WARMUP_CHUNKS", warmup_chunks)
            results.append(connections[kind].sql(sql).to_arrow_table())
        assert results[0].equals(results[1]) and results[0].equals(results[2])
        return results[0]

    return fetch


def fit_and_label(fetch, source, fit):
    model = fetch(f"CREATE OR REPLACE VIEW source AS {source}; CREATE OR REPLACE TABLE model AS FROM {fit}; FROM model")
    labels = fetch("SELECT COLUMNS('cluster|score') FROM cluster_predict('source', 'model') ORDER BY id")
    return model, labels


def assert_nearest_center(model, labels, points):
    """The model has `scale := 'none'`."""
    is_present = np.isfinite(points)
    is_labeled = is_present.any(axis=1)
    squares = np.where(is_present[:, None], points[:, None] - np.array(model["center"].to_pylist()), 0) ** 2
    distances = np.sqrt(
        squares[is_labeled].mean(axis=2) * points.shape[1] / is_present[is_labeled].mean(axis=1)[:, None]
    )
    assert labels["cluster"].is_valid().to_pylist() == is_labeled.tolist()
    assert sum(model["n"].to_pylist()) == is_labeled.sum()
    assert np.array_equal(labels["cluster"].drop_null(), distances.argmin(axis=1) + 1)
    assert np.allclose(labels["cluster_distance"].drop_null(), distances.min(axis=1))


def fetch_points(con):
    table = con.sql("SELECT x::DOUBLE, y::DOUBLE FROM source ORDER BY id").to_arrow_table()
    return np.column_stack([column.to_numpy() for column in table.columns])


@pytest.mark.parametrize(
    "source",
    [
        *SOURCES.values(),
        *(f"SELECT id, (x * 1.1)::{name} AS x, y::{name} AS y FROM points" for name in NUMERIC_TYPES),
        "SELECT id, (-x)::TINYINT AS x, (-y * 1.7)::DECIMAL(4, 2) AS y FROM points",
        "SELECT id, (255 - x)::UTINYINT AS x, (4294967295 - y)::UINTEGER AS y FROM points",
    ],
    ids=[*SOURCES, *NUMERIC_TYPES, "negative", "high_bit"],
)
def test_numbers_get_the_nearest_center(connections, fetch_on_all_paths, source):
    model, labels = fit_and_label(fetch_on_all_paths, source, "kmeans_fit('source', ['x', 'y'], 2, 'none')")
    assert_nearest_center(model, labels, fetch_points(connections["native"]))


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "tiny_chunks"])
def test_texts_get_the_cluster_whose_predicate_they_satisfy(connections, fetch_on_all_paths, name):
    model, labels = fit_and_label(fetch_on_all_paths, SOURCES[name], "cactus_fit('source', ['a', 'b'])")
    cases = " ".join(f"WHEN {row['predicate']} THEN {row['cluster']}" for row in model.to_pylist())
    expected = fetch_rows(connections["native"], f"SELECT CASE {cases} END FROM source ORDER BY id")
    assert [(cluster,) for cluster in labels["cluster"].to_pylist()] == expected


@pytest.mark.parametrize("list_type", ["DOUBLE[]", "FLOAT[2]", "INTEGER[]"])
def test_lists_beside_nested_lists(connections, fetch_on_all_paths, list_type):
    source = f"""SELECT *, if(x IS NULL AND id % 2 = 0, NULL, [x, y])::{list_type} AS vector,
                 [[a, NULL], NULL, []] AS nested FROM points WHERE hash(id) % 3 > 0"""
    model, labels = fit_and_label(fetch_on_all_paths, source, "kmeans_fit('source', k := 2)")
    points = fetch_points(connections["native"])
    points[np.isnan(points).any(axis=1)] = np.nan  # A list with a missing element has no label.
    assert_nearest_center(model, labels, points)


def test_empty_source_gets_no_labels(fetch_on_all_paths):
    query = """WITH model AS (FROM kmeans_fit('points', ['x'], 2)), source AS (FROM points WHERE hash(id) = 1)
               FROM cluster_predict('source', 'model')"""
    assert fetch_on_all_paths(query).num_rows == 0


def test_compiled_steps_take_all_chunks_after_the_first(connections, monkeypatch):
    python_calls, compute_values = [], executors.RowExecutor.compute_values

    def record_call(executor, *arguments):
        python_calls.append(executor)
        return compute_values(executor, *arguments)

    monkeypatch.setattr(executors, "WARMUP_CHUNKS", 1)
    monkeypatch.setattr(executors.RowExecutor, "compute_values", record_call)
    fetch_rows(connections["native"], "SELECT count(cluster) FROM kmeans_cluster('points', ['x', 'y'], 2)")
    assert {type(executor) for executor in python_calls} == {executors.ScanExecutor, executors.LabelExecutor}
    assert len(python_calls) == len(set(python_calls))


def test_texts_that_overflow_the_row_buffer_are_all_counted(fetch_on_all_paths):
    query = """WITH source AS (SELECT repeat(id % 2 || 'a', if(id < 5000, 100, 1000)) AS a, b FROM points)
               SELECT sum(n)::BIGINT AS row_count FROM categorical_fit('source', k := 2)"""
    assert fetch_on_all_paths(query) == pa.table({"row_count": [ROW_COUNT]})
