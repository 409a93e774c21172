"""Helpers that the benchmarks share. Run one from the repository's root, as in `python -m benchmarks.series`."""

import os
import sys
import time
import tracemalloc
from pathlib import Path

import pyarrow as pa

import duckclust

DATA_DIRECTORY = Path(os.environ.get("DUCKCLUST_DATA", "../shared/data"))
_pools = []  # A pool must outlive its buffers.


def connect(database=":memory:", **config):
    return duckclust.connect(database, config={"autoinstall_known_extensions": False, **config})


def measure_seconds(function, repeats=3, warm_up=True):
    """Returns the shortest time of several runs, after one that compiles and fills caches."""
    if warm_up:
        function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_query_seconds(con, sql, repeats=3, warm_up=True):
    """Times a query whose whole result is fetched as Arrow."""
    return measure_seconds(lambda: con.sql(sql).to_arrow_table(), repeats, warm_up)


def measure_peak_megabytes(function):
    """Returns the most megabytes that Python, numpy and Arrow held at once, beyond what they held before."""
    previous_pool, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    _pools.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        function()
        return (tracemalloc.get_traced_memory()[1] + pool.max_memory()) / 1e6
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(previous_pool)


def print_table(headings, rows, end="\n"):
    """Prints a Markdown table for the docs."""
    for row in [headings, ["---"] * len(headings)]:
        print_row(row)
    for row in rows:
        print_row(row)
    print(end=end)


def print_row(cells):
    texts = (f"{cell:.3g}" if isinstance(cell, float) and abs(cell) < 1000 else cell for cell in cells)
    print("|", " | ".join(f"{text:,.0f}" if isinstance(text, float) else str(text) for text in texts), "|", flush=True)


def run_benchmarks(*benchmarks):
    """Runs the benchmarks named on the command line, or all."""
    by_name = {benchmark.__name__.removeprefix("benchmark_"): benchmark for benchmark in benchmarks}
    for name in sys.argv[1:] or by_name:
        print(f"## {name}\n")
        by_name[name]()
