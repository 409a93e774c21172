"""What the encoder guarantees on dirty tables, for every fit that chooses its own columns."""

import duckdb
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from tests.support import create_table, fetch_rows, load_cases

ROW_COUNT = 600
TRUTH = np.arange(ROW_COUNT) % 3
# The arguments of each fit after its source.
FITS = {"kmeans": ", k := 3", "fuzzy": ", k := 3", "stream": ", k := 3", "hdbscan": "", "mixture": ", k := 3"}

# The select list that makes the table t from the clean one, whose groups differ in both x and y.
DIRTY_COLUMNS = {
    "serial_id": "id, x, y",
    "text_id": "md5(id::VARCHAR) AS code, x, y",
    "constant": "7 AS version, x, y",
    "noise_column": "noise, x, y",
    "na_text_cell": "if(id = 5, 'NA', x::VARCHAR) AS x, y",
    "typo": "if(id = 5, x * 1e6, x) AS x, y",
    "rare_flag": "(id % 100 = 0)::INTEGER AS flag, x, y",
    "missing_cells": "if(id % 10 = 0, NULL, x) AS x, if(id % 10 = 1, NULL, y) AS y",
    "tiny_and_huge_units": "x * 1e-60 AS x, y * 1e60 AS y",
}

pytestmark = pytest.mark.parametrize("algorithm", sorted({case.algorithm for case in load_cases()} & FITS.keys()))


@pytest.fixture
def con(con):
    random = np.random.default_rng(0)
    x, y = np.array([[20, 35, 50], [45, 15, 30]])[:, TRUTH] + random.normal(size=(2, ROW_COUNT))
    create_table(con, "clean", {"id": np.arange(ROW_COUNT), "x": x, "y": y, "noise": random.random(ROW_COUNT)})
    return con


def fit_model(con, algorithm, select_list, arguments=None):
    con.execute(f"CREATE TABLE t AS SELECT {select_list} FROM clean")
    con.execute(f"CREATE TABLE m AS FROM {algorithm}_fit('t'{FITS[algorithm] if arguments is None else arguments})")


def fetch_labels(con, source="t"):
    return np.array(fetch_rows(con, f"SELECT coalesce(cluster, 0) FROM cluster_predict('{source}', 'm')"))[:, 0]


@pytest.mark.parametrize("defect", DIRTY_COLUMNS)
@pytest.mark.parametrize("arguments", [None, ""], ids=["k_given", "k_omitted"])
def test_defect_does_not_change_the_clusters(con, algorithm, defect, arguments):
    fit_model(con, algorithm, DIRTY_COLUMNS[defect], arguments)
    labels = np.delete(fetch_labels(con), 5)
    assert labels.all()
    assert adjusted_rand_score(np.delete(TRUTH, 5), labels) > 0.99


def test_units_whose_squares_overflow(con, algorithm):
    """STREAM stores squares in the source's units, so it has a limit. The other fits have none."""
    select_list = "x * 1e-200 AS x, y * 1e200 AS y"
    if algorithm == "stream":
        with pytest.raises(duckdb.InvalidInputException, match="too large to square"):
            fit_model(con, algorithm, select_list)
    else:
        fit_model(con, algorithm, select_list)
        assert adjusted_rand_score(TRUTH, fetch_labels(con)) > 0.99


def test_extreme_row_is_an_outlier(con, algorithm):
    fit_model(con, algorithm, f"id, {DIRTY_COLUMNS['typo']}")
    [(cluster, score)] = fetch_rows(con, "SELECT cluster, outlier_score FROM cluster_predict('t', 'm') WHERE id = 5")
    assert cluster is None if algorithm == "hdbscan" else score > 0.99


def test_named_date_is_used_and_accepts_a_timestamp(con, algorithm):
    fit_model(con, algorithm, "DATE '2026-01-01' + (10 * x)::INTEGER AS day, y", f", ['day', 'y']{FITS[algorithm]}")
    con.execute("CREATE TABLE converted AS SELECT day::TIMESTAMP AS day, y FROM t")
    assert adjusted_rand_score(TRUTH, fetch_labels(con)) == 1
    assert (fetch_labels(con, "converted") == fetch_labels(con)).all()


@pytest.mark.parametrize("sql_type", ["DECIMAL(9, 2)", "FLOAT", "VARCHAR"])
def test_labeling_accepts_a_compatible_type(con, algorithm, sql_type):
    fit_model(con, algorithm, "x::INTEGER AS x, y")
    con.execute(f"CREATE TABLE converted AS SELECT x::{sql_type} AS x, y FROM t")
    assert (fetch_labels(con, "converted") == fetch_labels(con)).all()


def test_cluster_columns_reports_every_column(con, algorithm):
    fit_model(con, algorithm, f"id, noise, {DIRTY_COLUMNS['na_text_cell']}")
    rows = fetch_rows(con, "SELECT column_name, role, weight, missing_count, reason FROM cluster_columns('m')")
    roles, weights, missing_counts, reasons = ({row[0]: row[index] for row in rows} for index in range(1, 5))
    assert roles == {"id": "excluded", "noise": "numeric", "x": "numeric", "y": "numeric"}
    assert reasons["id"] == "identifier"
    assert (missing_counts["x"], missing_counts["y"]) == (1, 0)
    assert weights["noise"] < weights["y"]


def test_noise_has_one_cluster(con, algorithm):
    fit_model(con, algorithm, "id, noise, x - 15 * (id % 3) AS x", "")
    assert set(fetch_labels(con)) == {1}
