"""`X_cluster` may number its clusters from the sample, and must still agree with the exact sizes."""

import numpy as np
import pytest

from duckclust.execution.runner import JobRunner
from tests.support import create_table, fetch_rows


@pytest.mark.parametrize("call", ["kmeans_cluster('t', k := 3)", "hdbscan_cluster('t')"])
@pytest.mark.parametrize(
    ("sizes", "scan_count"), [([15_000, 40_000, 25_000], 1), ([27_000, 27_001, 26_000], 2)], ids=["apart", "close"]
)
def test_rows_are_counted_only_if_the_sample_cannot_order_the_sizes(con, monkeypatch, call, sizes, scan_count):
    truth, finish_scan, scans = np.repeat(np.arange(3), sizes), JobRunner.finish_scan, []
    create_table(con, "t", {"x": 10 * truth + np.random.default_rng(0).uniform(size=len(truth))})
    monkeypatch.setattr(JobRunner, "finish_scan", lambda runner: scans.append(finish_scan(runner)))
    counts = fetch_rows(con, f"SELECT count(*) FROM {call} WHERE cluster > 0 GROUP BY cluster ORDER BY cluster")
    assert np.ravel(counts).tolist() == sorted(sizes, reverse=True)
    assert len(scans) == scan_count
