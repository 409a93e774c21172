"""The time to the first result in a new process, with an empty kernel cache and with a filled one."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.harness import DATA_DIRECTORY, print_table, run_benchmarks

MIXED_ROWS = """WITH t AS (
    SELECT i % 3 * 10 + hash(i) % 100 / 50 AS x, i % 3 + hash(i, 1) % 100 / 50 AS y,
        'v' || i % 3 AS a, 'w' || i % 3 AS b
    FROM range(200) _(i)
)"""
TRACE_PATH = DATA_DIRECTORY / "ucr/Trace.parquet"
QUERIES = {
    "kmeans_cluster": f"{MIXED_ROWS} FROM kmeans_cluster('t', ['x', 'y'])",
    "mixture_cluster": f"{MIXED_ROWS} FROM mixture_cluster('t')",
    "rls_ushapelets": f"FROM rls_ushapelets('{TRACE_PATH}')",
    "ushapelet_cluster": f"FROM ushapelet_cluster('{TRACE_PATH}', 4)",
}
SCRIPT = """
import sys, time
start = time.perf_counter()
import duckclust
con = duckclust.connect(config={"autoinstall_known_extensions": False})
registered, imported_numba = time.perf_counter(), "numba" in sys.modules
con.execute(sys.argv[1]).fetchall()
print(registered - start, time.perf_counter() - start, int(imported_numba))
"""


def benchmark_startup():
    results = []
    for name, query in QUERIES.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            command, environment = (
                [sys.executable, "-c", SCRIPT, query],
                {**os.environ, "NUMBA_CACHE_DIR": cache_directory},
            )
            outputs = [subprocess.check_output(command, env=environment) for _ in range(4)]
        first, *later = np.array([text.split()[-3:] for text in outputs], float)
        assert not first[2], "register imported numba"
        results.append([name, np.min(later, 0)[0], first[1], np.min(later, 0)[1]])
    print_table(["Query", "import and register, s", "To the result, first process, s", "Later processes, s"], results)


if __name__ == "__main__":
    run_benchmarks(benchmark_startup)
