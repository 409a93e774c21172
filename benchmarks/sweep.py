"""Times every SQL function at three row counts, then over other data shapes and source types.

`ONLY=cactus python -m benchmarks.sweep sizes` runs the functions whose names match that regular expression.
"""

import math
import os
import re
import tempfile

import pandas as pd
import pyarrow as pa

from benchmarks.harness import connect, measure_peak_megabytes, measure_seconds, print_row, print_table, run_benchmarks
from duckclust.execution.declarations import load_declarations

ROW_COUNTS = (200, 100_000, 1_000_000)
SHAPES = ("plain", "wide", "long", "skewed", "duplicates", "text ids")
SOURCE_TYPES = ("table", "Parquet", "Arrow", "pandas")
NOISE_MACRO = "CREATE MACRO noise(a, b) AS (hash(hash(a) // 7 + hash(b) // 11) % 1000003 + 1) / 1000004"
SERIES_PER_ROW = 0.1  # A series has many elements, so their large tables have fewer rows.

CENTER_ALGORITHMS = ["kmeans", "fuzzy", "stream"]
REGION_ALGORITHMS = ["mafia", "clique", "subspace"]
KMEANS_FIT, CLUSTREAM_FIT = "kmeans_fit('t', $c, 5)", "clustream_fit('t', 'ts', $c)"
# Function -> (table type, the fit that the query reads as m, query). $c is the list of feature columns.
CALLS = {
    **{
        f"{algorithm}_{verb}": ("numbers", None, f"FROM {algorithm}_{verb}('source', $c, 5)")
        for algorithm in CENTER_ALGORITHMS
        for verb in ("fit", "cluster")
    },
    **{
        f"{algorithm}_{verb}": ("numbers", None, f"FROM {algorithm}_{verb}('source', $c)")
        for algorithm in REGION_ALGORITHMS
        for verb in ("fit", "cluster")
    },
    **{name: ("numbers", None, f"FROM {name}('source', $c)") for name in ("hdbscan_fit", "hdbscan_cluster")},
    **{name: ("numbers", None, f"FROM {name}('source', $c, 5)") for name in ("mixture_fit", "mixture_cluster")},
    "cluster_predict": ("numbers", KMEANS_FIT, "FROM cluster_predict('source', 'm')"),
    "cluster_align": ("numbers", KMEANS_FIT, "FROM cluster_align('source', 'm', 'm')"),
    "cluster_sql": ("numbers", KMEANS_FIT, "FROM cluster_sql('m')"),
    "cluster_explain": ("numbers", KMEANS_FIT, "FROM cluster_explain('source', 'm')"),
    "cluster_centers": ("numbers", KMEANS_FIT, "FROM cluster_centers('m')"),
    "cluster_columns": ("numbers", KMEANS_FIT, "FROM cluster_columns('m')"),
    "cluster_k_scores": ("numbers", "kmeans_fit('t', $c)", "FROM cluster_k_scores('m')"),
    "cluster_quality": ("labelled", None, "FROM cluster_quality('source', $c)"),
    "cluster_profile": ("labelled", None, "FROM cluster_profile('source', $c)"),
    **{
        name: ("labelled", None, f"SELECT {name}(cluster, hash(id) % 9) FROM source")
        for name in ("rand_index", "adjusted_rand_index", "nmi", "purity")
    },
    "duckclust_functions": ("numbers", None, "FROM duckclust_functions()"),
    **{
        name: ("numbers", f"{name.split('_')[0]}_fit('earlier', $c, 5)", f"FROM {name}('source', 'm')")
        for name in ("fuzzy_update", "fuzzy_memberships")
    },
    "stream_update": (
        "numbers",
        "stream_fit('earlier', $c, 5)",
        "FROM stream_update('source', 'm', repeats := 'absorb')",
    ),
    "fuzzy_history": ("numbers", "fuzzy_fit('t', $c, 5)", "FROM fuzzy_history('m')"),
    "clustream_fit": ("numbers", None, "FROM clustream_fit('source', 'ts', $c)"),
    **{
        name: ("numbers", "clustream_fit('earlier', 'ts', $c)", f"FROM {name}('source', 'm')")
        for name in ("clustream_update", "clustream_part")
    },
    "clustream_merge": ("numbers", CLUSTREAM_FIT, "FROM clustream_merge('m')"),
    "clustream_micro": ("numbers", CLUSTREAM_FIT, "FROM clustream_micro('m', INTERVAL 1 MINUTE)"),
    "clustream_horizon": ("numbers", CLUSTREAM_FIT, "FROM clustream_horizon('m', INTERVAL 1 MINUTE, 5)"),
    "clustream_evolution": (
        "numbers",
        CLUSTREAM_FIT,
        "FROM clustream_evolution('m', horizon := INTERVAL 1 MINUTE, k := 5)",
    ),
    "cf_add": ("features", None, "SELECT cf_add(a, b) FROM source"),
    "cf_subtract": ("features", None, "SELECT cf_subtract(a, b) FROM source"),
    "subspace_select": ("numbers", "subspace_fit('t', $c)", "FROM subspace_select('source', 'm', 2)"),
    "subspace_index": ("numbers", None, "FROM subspace_index('source', 'id', $c)"),
    "subspace_index_update": (
        "numbers",
        "subspace_index('earlier', 'id', $c)",
        "FROM subspace_index_update('source', 'm')",
    ),
    "subspace_search": (
        "numbers",
        "subspace_index('t', 'id', $c)",
        "WITH q AS (FROM source LIMIT 100) FROM subspace_search('q', 'm')",
    ),
    **{
        name: ("categories", None, f"FROM {name}('source', $c)")
        for name in ("cactus_inter", "cactus_intra", "cactus_fit", "cactus_cluster", "stirr")
    },
    **{
        f"{algorithm}_{verb}": ("categories", None, f"FROM {algorithm}_{verb}('source', $c, 5)")
        for algorithm in ("rock", "categorical")
        for verb in ("fit", "cluster")
    },
    "cluster_regions": ("categories", "cactus_fit('t', $c)", "FROM cluster_regions('source', 'm')"),
    "cluster_rules": ("categories", "categorical_fit('t', $c, 5)", "FROM cluster_rules('m')"),
    **{
        name: ("series", None, f"SELECT {name}([0, 1, 3, 2, 5, 1, 0, 0], x0) FROM source")
        for name in ("sdist", "sdist_match")
    },
    "rls_ushapelets": ("series", None, "FROM rls_ushapelets('source', $c, 'id')"),
    "ushapelets": ("series", None, "FROM ushapelets('source', 'random', $c)"),
    "ushapelet_matches": ("series", "ushapelets('t', 'random', $c)", "FROM ushapelet_matches('source', 'm')"),
    "ushapelet_anomalies": ("series", "ushapelet_fit('t', 5, series := $c)", "FROM ushapelet_anomalies('source', 'm')"),
    "ushapelet_distances": ("series", "ushapelets('t', 'random', $c)", "FROM ushapelet_distances('source', 'm')"),
    **{
        name: ("series", None, f"FROM {name}('source', 5, series := $c)")
        for name in ("ushapelet_fit", "ushapelet_cluster")
    },
    "to_series": ("readings", None, "FROM to_series('source', 'id', 'ts', 'x0', INTERVAL 1 MINUTE)"),
    "read_ucr": ("archive", None, "FROM read_ucr('$directory/t.tsv')"),
}


def build_table_query(table_type, row_count, shape):
    """Returns a query that generates a table with five clusters, and the list of its feature columns."""
    if table_type in ("series", "archive"):
        row_count = max(int(row_count * SERIES_PER_ROW) // (8 if shape == "long" else 1), 200)
    seed = "i % 100" if shape == "duplicates" else "i"
    group = "floor(5 * pow(noise(s, 'g'), 4))::INTEGER" if shape == "skewed" else "s % 5"
    number = "hash(g || '/' || {0}) % 9 + noise(s, {0}) * 2" + " + 0.05 / noise(s, -1 - {0})" * (shape == "skewed")
    cardinality, random_category = (
        (300, "floor(300 * pow(noise(s, {0}), 5))") if shape == "skewed" else (12, "floor(12 * noise(s, {0}))")
    )
    prefix = "a long name " * 8 * (shape == "long")
    category = f"'{prefix}' || if(noise(s, -1 - {{0}}) < 0.7, (g + {{0}}) % {cardinality}, {random_category})::INTEGER"
    length = {"long": "512", "skewed": "40 + (400 * pow(noise(s, 'n'), 6))::INTEGER"}.get(shape, "64")
    series = f"[sin((j + s) * (g + 1 + {{0}}) / 6) + noise(s, j) FOR j IN range({length})]"
    template, width, wide_width = {
        "categories": (category, 6, 40),
        "series": (series, 1, 4),
        "archive": (series, 1, 1),
    }.get(table_type, (number, 4, 64))
    features = [template.format(index) for index in range(wide_width if shape == "wide" else width)]
    if shape == "long" and table_type == "numbers":
        features = [f"[{number.format('j')} FOR j IN range(128)]::FLOAT[]"]
    feature_names = [f"x{index}" for index in range(len(features))]
    key = f"i // {5000 if shape == 'long' else 100}" if table_type == "readings" else "i"
    columns = [
        f"md5(({key})::VARCHAR) AS id" if shape == "text ids" else f"{key} AS id",
        "TIMESTAMP '2026-01-01' + to_seconds(i) AS ts",
    ]
    columns += ["g + 1 AS cluster"] * (table_type == "labelled") + [
        f"{value} AS {name}" for value, name in zip(features, feature_names, strict=True)
    ]
    if table_type == "features":
        columns += [
            f"{{n: {n}, center: [{', '.join(feature_names)}], scatter: {[n] * len(feature_names)}}} AS {name}"
            for n, name in [(5, "a"), (2, "b")]
        ]
    return (
        f"SELECT {', '.join(columns)} FROM (SELECT i, {seed} AS s, {group} AS g FROM range({row_count}) _(i))",
        feature_names,
    )


def create_tables(con, directory, table_type, row_count, shape="plain"):
    """Creates the tables t and earlier, and returns a function that expands the placeholders of a call."""
    query, feature_names = build_table_query(table_type, row_count, shape)
    con.execute(NOISE_MACRO)
    con.execute(f"CREATE TABLE t AS {query}")
    con.execute("CREATE TABLE earlier AS SELECT * REPLACE (ts - INTERVAL 1 DAY AS ts) FROM t LIMIT 150")
    if table_type == "archive":
        con.execute(f"COPY (SELECT '1 ' || array_to_string(x0, ' ') FROM t) TO '{directory}/t.tsv' (HEADER false)")
    return lambda sql: sql.replace("$c", str(feature_names)).replace("$directory", directory)


def measure_calls(table_type, calls, row_count, shape="plain", source="table", with_memory=False):
    """Returns the seconds to scan the source, and a dict from function name to (seconds, peak megabytes or None)."""
    with connect() as con, tempfile.TemporaryDirectory() as directory:
        expand_placeholders = create_tables(con, directory, table_type, row_count, shape)
        if source == "Parquet":
            con.execute(f"COPY t TO '{directory}/t.parquet'; CREATE VIEW source AS FROM '{directory}/t.parquet'")
        elif source == "table":
            con.execute("CREATE TABLE source AS FROM t")
        else:
            con.register("source", pa.table(con.table("t")) if source == "Arrow" else pd.DataFrame(con.table("t").df()))

        def make_runner(sql):
            return lambda: con.sql(f"SELECT max(hash(COLUMNS(*))) FROM ({expand_placeholders(sql)})").fetchall()

        results = {}
        for name, (_, model, call) in calls.items():
            if model:
                con.execute(f"CREATE OR REPLACE TABLE m AS FROM {expand_placeholders(model)}")
            if shape == "long" and name.startswith("mixture"):  # It takes no list column.
                results[name] = math.nan, None
                continue
            needs_warm_up = row_count < ROW_COUNTS[-1] and (shape, source) == ("plain", "table")
            duration = measure_seconds(make_runner(call), 5 if row_count <= 200 else 1, needs_warm_up)
            results[name] = duration, measure_peak_megabytes(make_runner(call)) if with_memory else None
        return measure_seconds(make_runner("FROM source")), results


def group_calls_by_table_type():
    """Returns (table type, calls) pairs for the functions that match the environment variable ONLY."""
    assert CALLS.keys() == {macro.name for macro in load_declarations().public_macros}, CALLS.keys() ^ {
        m.name for m in load_declarations().public_macros
    }
    groups = {}
    for name, call in CALLS.items():
        if re.search(os.environ.get("ONLY", ""), name):
            groups.setdefault(call[0], {})[name] = call
    return groups.items()


def benchmark_sizes():
    """Prints milliseconds and peak memory at each of ROW_COUNTS."""
    print_table(
        ["Function", "200 rows, ms", "100,000", "1,000,000", "Growth", "Against a scan", "Python's peak, MB"],
        [],
        end="",
    )
    for table_type, calls in group_calls_by_table_type():
        (_, small), (_, large), (scan, largest) = (
            measure_calls(table_type, calls, n, with_memory=n > 200) for n in ROW_COUNTS
        )
        for name in calls:
            times = [1000 * results[name][0] for results in (small, large, largest)]
            memory = f"{large[name][1]:.0f} to {largest[name][1]:.0f}"
            print_row([name, *times, f"{times[2] / times[1]:.1f}", f"{times[2] / 1000 / scan:.0f}", memory])
    print()


def benchmark_variants():
    """Prints milliseconds on 100,000 rows for each of SHAPES and SOURCE_TYPES."""
    print_table(["Function", *SHAPES, *SOURCE_TYPES[1:]], [], end="")
    for table_type, calls in group_calls_by_table_type():
        columns = [measure_calls(table_type, calls, ROW_COUNTS[1], shape) for shape in SHAPES]
        columns += [measure_calls(table_type, calls, ROW_COUNTS[1], source=source) for source in SOURCE_TYPES[1:]]
        print_row([f"*a scan of {table_type}*", *(1000 * scan for scan, _ in columns)])
        for name in calls:
            print_row([name, *(1000 * results[name][0] for _, results in columns)])
    print()


if __name__ == "__main__":
    run_benchmarks(benchmark_sizes, benchmark_variants)
