"""Model tables that one release stored work in every later release. Never regenerate the files in format*/.

Each name has a model, a source, and an `answer` file with the result that the storing release returned for them.
"""

from pathlib import Path

import pytest

from duckclust.execution.declarations import load_declarations
from duckclust.models.storage import FORMAT_VERSION
from tests.support import assert_query_fails, fetch_rows, fetch_value

STORED_DIRECTORY = Path(__file__).parent
PREDICT_QUERY = "SELECT id, cluster, cluster_distance, outlier_score FROM cluster_predict('source', 'model')"
QUERIES_BY_ALGORITHM = {
    "clustream": "SELECT n, center[1], epoch(window_start) FROM clustream_micro('model', INTERVAL 1 DAY)",
    "subspace_index": "SELECT id, rank, neighbor_id, neighbor_distance FROM subspace_search('source', 'model', 3)",
}
MODEL_PATHS = sorted(STORED_DIRECTORY.glob("format*/*.model.parquet"))
NAMES = [f"{path.parent.name}/{path.name.split('.')[0]}" for path in MODEL_PATHS]
MODEL_NAMES = [name for name in NAMES if not name.endswith("clustream") and "/subspace_index" not in name]


def load_stored_tables(con, name):
    for part in ("model", "source", "answer"):
        con.execute(f"CREATE TABLE {part} AS FROM read_parquet(?)", [str(STORED_DIRECTORY / f"{name}.{part}.parquet")])


def test_every_model_algorithm_has_a_fixture_in_the_current_format(con):
    stored = fetch_rows(
        con,
        "SELECT DISTINCT model ->> 'algorithm' FROM read_parquet(?) WHERE (model ->> 'format') = ?",
        [list(map(str, MODEL_PATHS)), str(FORMAT_VERSION)],
    )
    assert {algorithm for (algorithm,) in stored} == {*load_declarations().models, *QUERIES_BY_ALGORITHM}


@pytest.mark.parametrize("name", NAMES)
def test_stored_model_returns_stored_result(con, name):
    load_stored_tables(con, name)
    algorithm = fetch_value(con, "SELECT any_value(model ->> 'algorithm') FROM model")
    actual, expected = (
        fetch_rows(con, QUERIES_BY_ALGORITHM.get(algorithm, PREDICT_QUERY) + " ORDER BY ALL"),
        fetch_rows(con, "FROM answer ORDER BY ALL"),
    )
    assert len(actual) == len(expected) > 1
    for actual_row, expected_row in zip(actual, expected, strict=True):
        # Another CPU may round float32 differently.
        assert actual_row[:3] == pytest.approx(expected_row[:3], abs=1e-3)
        assert actual_row[3:] == pytest.approx(expected_row[3:], abs=0.05)


@pytest.mark.parametrize("directory", ["format1", "format2"])
@pytest.mark.parametrize("name", ["fuzzy", "stream", "clustream"])
def test_stored_model_accepts_an_update(con, directory, name):
    load_stored_tables(con, f"{directory}/{name}")
    expected = fetch_value(con, "SELECT sum(n) + (SELECT count(*) FROM source) FROM model")
    assert fetch_value(con, f"SELECT sum(n) FROM {name}_update('source', 'model')") == expected


def test_stored_snapshots_keep_their_weight_column_logarithm_and_sentinel(con):
    load_stored_tables(con, "format2/skewed_clustream")
    con.execute("CREATE TABLE updated AS FROM clustream_update('source', 'model')")
    expected = fetch_value(con, "SELECT sum(n) + (SELECT sum(visits) FROM source) FROM model")
    sql = "SELECT sum(n), count(*), min(center[2]) > 0 FROM clustream_horizon('updated')"
    assert fetch_rows(con, sql) == [(expected, 3, True)]


def test_predict_on_snapshots_suggests_clustream_horizon(con):
    load_stored_tables(con, "format1/clustream")
    assert_query_fails(con, "FROM cluster_predict('source', 'model')", "clustream_horizon")


@pytest.mark.parametrize(
    ("name", "function", "expected"),
    [("kmeans", "cluster_k_scores", "format 1 stores no scores"), ("subspace_index", "cluster_sql", "subspace_search")],
)
def test_reader_names_what_a_stored_model_lacks(con, name, function, expected):
    load_stored_tables(con, f"format1/{name}")
    assert_query_fails(con, f"FROM {function}('model')", function, expected)
