"""`mixture_cluster` through SQL, compared with scikit-learn's k-means on standardized and one-hot columns."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.cluster import KMeans
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness import (
    DATA_DIRECTORY,
    connect,
    measure_peak_megabytes,
    measure_query_seconds,
    measure_seconds,
    print_table,
    run_benchmarks,
)

DIRTY_CELL_FRACTION = 0.01
EXTREME_ROW_COUNT = 3
SILHOUETTE_K_VALUES = range(2, 11)
SILHOUETTE_ROWS = 2000
SPEED_K = 5


def load_tables():
    """Yields each table's name, features and labels, and whether it was set aside during tuning: every third."""
    for index, path in enumerate(sorted((DATA_DIRECTORY / "tables").glob("*.parquet"))):
        table = pq.read_table(path)
        labels = np.unique(table["label"].to_pylist(), return_inverse=True)[1]
        yield path.stem, table.drop_columns(["label"]), labels, index % 3 == 2


def make_dirty_table(table):
    """Adds a text id, a noise column, missing and mistyped cells, and extreme rows."""
    rng, row_count, columns = np.random.default_rng(0), len(table), {"id": table["id"]}
    extreme_rows = rng.choice(row_count, EXTREME_ROW_COUNT, replace=False)
    for name in table.drop_columns(["id"]).column_names:
        values, is_text = table[name].to_pylist(), pa.types.is_string(table[name].type)
        if not is_text:
            magnitude = max(abs(value or 0) for value in values)
            for row in extreme_rows[rng.random(EXTREME_ROW_COUNT) < 0.5]:
                values[row] = 1000 * magnitude
        for row in np.flatnonzero(rng.random(row_count) < DIRTY_CELL_FRACTION):
            values[row] = None if rng.random() < 0.5 else f"{values[row]}x" if is_text else "n/a"
        if "n/a" in values:  # As a CSV reader would return the column.
            values = [None if value is None else str(value) for value in values]
        columns[name] = values
    columns["reference"] = [f"R-{number:06}" for number in rng.permutation(row_count)]
    return pa.table(columns | {"noise": rng.normal(size=row_count)})


def encode_for_kmeans(frame):
    return make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        (OneHotEncoder(), make_column_selector(dtype_exclude="number")),
        sparse_threshold=0,
    ).fit_transform(frame)


def fit_kmeans(points, k):
    if k:
        return KMeans(k, n_init=10, random_state=0).fit_predict(points)
    candidates = [KMeans(k, n_init=3, random_state=0).fit_predict(points) for k in SILHOUETTE_K_VALUES]
    return max(candidates, key=partial(silhouette_score, points, sample_size=SILHOUETTE_ROWS, random_state=0))


def score_mixture(con, table, labels):
    """Returns the adjusted Rand index with the true k and with k omitted, and the selected k."""
    con.from_arrow(table).query("source", "CREATE OR REPLACE TABLE t AS FROM source")
    sql = "SELECT coalesce(cluster, 0) AS cluster FROM mixture_cluster('t', k := {})"
    given, selected = (con.sql(sql.format(k)).fetchnumpy()["cluster"] for k in (labels.max() + 1, "NULL"))
    return [adjusted_rand_score(labels, given), adjusted_rand_score(labels, selected), int(selected.max())]


def score_kmeans(table, labels):
    points = encode_for_kmeans(table.drop_columns(["id"]).to_pandas())
    return [adjusted_rand_score(labels, fit_kmeans(points, k)) for k in (labels.max() + 1, None)]


def print_scores(headings, compute_scores):
    names, scores, is_set_aside = [], [], []
    for name, table, labels, flag in load_tables():
        names.append(name + " (set aside)" * flag)
        scores.append(compute_scores(table, labels))
        is_set_aside.append(flag)
    mask = np.array(is_set_aside)
    groups = {"Mean": slice(None), "Mean, tuning tables": ~mask, "Mean, set-aside tables": mask}
    means = [np.array(scores)[rows].mean(0).tolist() for rows in groups.values()]
    rows = [
        [name, *(round(score, 3) for score in row)] for name, row in zip([*names, *groups], scores + means, strict=True)
    ]
    print_table(["Table", *headings], rows)


def benchmark_accuracy():
    print_scores(["True k", "k omitted", "Selected k"], partial(score_mixture, connect()))


def benchmark_dirty_accuracy():
    con = connect()
    headings = ["True k", "k omitted", "Selected k"]
    print_scores(headings, lambda table, labels: score_mixture(con, make_dirty_table(table), labels))


def benchmark_sklearn_accuracy():
    print_scores(["True k", "k by silhouette"], score_kmeans)


def create_mixed_table(con, row_count):
    """Creates t with six numeric and four text columns, and SPEED_K groups."""
    uniform = "(hash(hash(i + {}e10)) % 1000000 / 1e6)".format
    numbers = [f"hash(i % {SPEED_K}, {j}) % 4 + {uniform(j)} + {uniform(j + 10)} AS x{j}" for j in range(6)]
    texts = [
        f"'value ' || if({uniform(j + 20)} < 0.7, (i % {SPEED_K} + {j}) % 6, floor(6 * {uniform(j + 30)})::INT) AS c{j}"
        for j in range(4)
    ]
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {', '.join(numbers + texts)} FROM range({row_count}) _(i)")


def benchmark_speed():
    con = connect()
    create_mixed_table(con, 1_000_000)
    baseline = measure_seconds(
        lambda: KMeans(SPEED_K, random_state=0).fit_predict(encode_for_kmeans(con.table("t").df()))
    )
    rows = [["Fetch and scikit-learn, k given", baseline, 1.0]]
    for name, k in [("k given", SPEED_K), ("k omitted", "NULL")]:
        seconds = measure_query_seconds(con, f"SELECT cluster FROM mixture_cluster('t', k := {k})")
        rows.append([f"mixture_cluster, {name}", seconds, seconds / baseline])
    print_table(["A million rows", "Seconds", "Ratio"], rows)


def benchmark_memory():
    con, rows = connect(), []
    sql = f"SELECT max(cluster) FROM mixture_cluster('t', k := {SPEED_K})"
    for row_count in (250_000, 1_000_000, 4_000_000):
        create_mixed_table(con, row_count)
        con.execute(sql).fetchall()  # Compiling must not count.
        rows.append([f"{row_count:,}", measure_peak_megabytes(lambda: con.execute(sql).fetchall())])
    print_table(["Rows", "Peak MB outside DuckDB"], rows)


if __name__ == "__main__":
    run_benchmarks(
        benchmark_accuracy, benchmark_dirty_accuracy, benchmark_sklearn_accuracy, benchmark_speed, benchmark_memory
    )
