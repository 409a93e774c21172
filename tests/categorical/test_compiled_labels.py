"""Compiled labeling gives the labels that the same values get as text, through Python."""

import pytest

from duckclust.udf.native import executors
from tests.support import fetch_rows

LABELS = "SELECT cluster, cluster_distance, outlier_score FROM cluster_predict('{}', 'model') ORDER BY id"


@pytest.mark.parametrize("fit", ["categorical_fit('training', k := 5)", "cactus_fit('training')"])
@pytest.mark.parametrize("first_code", [-2, 2**53 - 2], ids=["exact", "beyond_float64"])
def test_compiled_labels_equal_labels_of_text(con, monkeypatch, fit, first_code):
    con.execute(f"""
        CREATE TABLE t AS SELECT i AS id, if(i % 11, repeat('é', i % 5 * 3), NULL) AS word,
            if(i % 13, {first_code} + i % 5 + (i > 9000)::INTEGER, NULL) AS code, if(i % 7, i % 5 < 2, NULL) AS flag,
            CASE i % 17 WHEN 0 THEN NULL WHEN 1 THEN 'inf'::DOUBLE ELSE i % 5 + hash(i) % 100 / 100 END AS amount
        FROM range(20000) _(i);
        CREATE VIEW training AS SELECT * EXCLUDE (id) FROM t WHERE id < 3000;
        CREATE VIEW texts AS SELECT * REPLACE (code::VARCHAR AS code, flag::VARCHAR AS flag) FROM t;
        CREATE TABLE model AS FROM {fit}""")
    monkeypatch.setattr(executors, "WARMUP_CHUNKS", 10**9)
    expected = fetch_rows(con, LABELS.format("texts"))
    assert len({cluster for cluster, _, _ in expected}) > 3
    monkeypatch.setattr(executors, "WARMUP_CHUNKS", 1)
    assert fetch_rows(con, LABELS.format("t")) == expected
    assert fetch_rows(con, LABELS.format("texts")) == expected


def test_integer_matches_only_its_canonical_text(con):
    con.execute("""
        CREATE TABLE training AS SELECT ['1', '02', '3.0'][i % 3 + 1] AS a, i % 3 AS b FROM range(300) _(i);
        CREATE TABLE model AS FROM cactus_fit('training');
        CREATE TABLE t AS SELECT i AS id, i + 1 AS a, i AS b FROM range(3) _(i)""")
    assert [cluster is not None for cluster, _, _ in fetch_rows(con, LABELS.format("t"))] == [True, False, False]
