"""The contract that every X_fit and X_cluster function satisfies."""

import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import adjusted_rand_score

from duckclust.execution.declarations import load_declarations
from tests.support import assert_query_fails, connect, create_table, fetch_rows, fetch_value, load_cases

CASES = load_cases()
LABEL_COLUMNS = "id, cluster, cluster_distance, outlier_score"


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.algorithm)


for_each_fit = parametrize_cases(CASES)
for_each_cluster_function = parametrize_cases(
    [case for case in CASES if f"{case.algorithm}_cluster" in load_declarations().macros]
)


@pytest.fixture
def con(con, case):
    create_table(con, "t", case.table())
    return con


def fetch_fit_rows(con, case, source="t"):
    return fetch_rows(con, f"FROM {case.format_call('fit', source)} ORDER BY ALL")


def fetch_labels(con, model="m", source="t"):
    return fetch_rows(con, f"SELECT {LABEL_COLUMNS} FROM cluster_predict('{source}', '{model}')")


def store_model(con, case, name="m", source="t"):
    con.execute(f"CREATE OR REPLACE TABLE {name} AS {case.format_model_query(source)}")


@parametrize_cases(CASES[:1])
def test_every_fit_has_a_case(con, case):
    fits = fetch_rows(con, "SELECT name FROM duckclust_functions() WHERE ends_with(name, '_fit')")
    assert {name for (name,) in fits} == {f"{case.algorithm}_fit" for case in CASES}


@for_each_fit
def test_labels_recover_planted_clusters(con, case):
    store_model(con, case)
    truth, labels = zip(
        *fetch_rows(con, "SELECT truth, coalesce(cluster, 0) FROM cluster_predict('t', 'm')"), strict=True
    )
    assert adjusted_rand_score(truth, labels) >= case.min_agreement
    [(text,)] = fetch_rows(con, "SELECT DISTINCT model FROM m")
    header = json.loads(text)
    assert header["format"] == 2
    assert {"algorithm", "settings"} <= header.keys()
    assert header["columns"] == list(case.features)


@for_each_cluster_function
def test_cluster_equals_predict_of_fit_in_source_order(con, case):
    con.execute("CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(id)")
    store_model(con, case)
    labeled = con.sql(f"FROM {case.format_call('cluster', 't')}")
    assert labeled.columns == [*con.table("t").columns, "cluster", "cluster_distance", "outlier_score"]
    assert labeled.fetchall() == fetch_rows(con, "FROM cluster_predict('t', 'm')")
    assert [row[:-3] for row in labeled.fetchall()] == fetch_rows(con, "FROM t")


@for_each_cluster_function
def test_clusters_are_numbered_from_one_by_descending_size(con, case):
    sizes = fetch_rows(
        con, f"SELECT cluster, count(*) FROM {case.format_call('cluster', 't')} WHERE cluster > 0 GROUP BY 1 ORDER BY 1"
    )
    assert [cluster for cluster, _ in sizes] == list(range(1, len(sizes) + 1))
    assert [n for _, n in sizes] == sorted((n for _, n in sizes), reverse=True)


@for_each_cluster_function
def test_outlier_score_is_the_fraction_of_nearer_rows(con, case):
    labeled = [
        row for row in fetch_rows(con, f"SELECT {LABEL_COLUMNS} FROM {case.format_call('cluster', 't')}") if row[1]
    ]
    for _, _, distance, score in labeled:
        if case.has_distances:
            assert score == pytest.approx(sum(other[2] < distance for other in labeled) / len(labeled), abs=0.02)
        else:
            assert (distance, score) == (None, None)


@for_each_fit
def test_every_source_type_gives_the_same_model(con, case, tmp_path):
    expected, table = fetch_fit_rows(con, case), case.table()
    con.execute("SET python_scan_all_frames = true; CREATE VIEW v AS FROM t; CREATE TEMP TABLE temporary_t AS FROM t")
    for part in (0, 1):
        con.execute(f"COPY (FROM t WHERE id % 2 = {part}) TO '{tmp_path}/part {part}.parquet'")
    variables = {
        "arrow_table": table,
        "arrow_reader": pa.RecordBatchReader.from_batches(table.schema, table.to_batches(37)),
        "pandas_frame": table.to_pandas(types_mapper=pd.ArrowDtype),
        "polars_frame": pl.from_arrow(table),
    }
    for source in ["v", "temporary_t", f"{tmp_path}/part*.parquet", *variables]:
        sql = f"FROM {case.format_call('fit', source)} ORDER BY ALL"
        assert eval("con.execute(sql).fetchall()", {**variables, "con": con, "sql": sql}) == expected, source
    assert fetch_rows(con, f"WITH c AS (FROM t) FROM {case.format_call('fit', 'c')} ORDER BY ALL") == expected


@for_each_cluster_function
def test_source_is_evaluated_once(con, case):
    con.execute("CREATE SEQUENCE read_counter; CREATE VIEW counted AS FROM t WHERE nextval('read_counter') > 0")
    assert fetch_rows(con, f"FROM {case.format_call('cluster', 'counted')} WHERE cluster = 1")
    assert fetch_value(con, "SELECT currval('read_counter')") == fetch_value(con, "SELECT count(*) FROM t")
    reader = case.table().to_reader()  # noqa: F841
    assert len(con.execute(f"FROM {case.format_call('cluster', 'reader')}").fetchall()) == len(case.table())


@for_each_fit
def test_results_are_independent_of_row_order_and_thread_count(con, case):
    con.execute("INSERT INTO t SELECT * REPLACE (-id - 1 AS id) FROM t WHERE id % 7 = 0")
    expected = fetch_fit_rows(con, case)
    store_model(con, case)
    labels = sorted(fetch_labels(con))
    for threads in (1, 5):
        con.execute(f"SET threads = {threads}; CREATE OR REPLACE TABLE t AS FROM t ORDER BY hash(id, {threads})")
        assert fetch_fit_rows(con, case) == expected
        assert sorted(fetch_labels(con)) == labels


@for_each_fit
def test_column_matching_ignores_case_and_order(con, case):
    store_model(con, case)
    uppercase = ", ".join(f'"{name}" AS "{name.upper()}"' for name in reversed(con.table("t").columns))
    con.execute(f"CREATE TABLE uppercase AS SELECT uuid() AS u, 1::VARIANT AS v, {{'a': [1]}} AS s, {uppercase} FROM t")
    assert fetch_labels(con, source="uppercase") == fetch_labels(con)
    store_model(con, case, "uppercase_model", "uppercase")
    assert fetch_labels(con, "uppercase_model") == fetch_labels(con)


@for_each_fit
def test_results_are_independent_of_arrow_settings(con, case):
    store_model(con, case)
    expected = fetch_fit_rows(con, case), fetch_labels(con)
    con.execute("SET arrow_output_version = '1.5'; SET arrow_lossless_conversion = true")
    for setting in ("arrow_large_buffer_size", "produce_arrow_string_view", "arrow_output_list_view"):
        con.execute(f"SET {setting} = true")
        assert (fetch_fit_rows(con, case), fetch_labels(con)) == expected, setting


@for_each_cluster_function
def test_all_null_row_gets_null_labels(con, case):
    con.execute("INSERT INTO t (id) VALUES (-1), (-2)")
    labeled = fetch_rows(con, f"SELECT {LABEL_COLUMNS} FROM {case.format_call('cluster', 't')}")
    assert labeled[-2:] == [(-1, None, None, None), (-2, None, None, None)]
    assert adjusted_rand_score(case.table()["truth"], [row[1] or 0 for row in labeled[:-2]]) >= case.min_agreement


@for_each_fit
def test_model_round_trips_through_database_file_and_shuffled_parquet(con, case, tmp_path):
    store_model(con, case)
    expected = fetch_labels(con)
    with connect(tmp_path / "stored.duckdb") as first:
        create_table(first, "t", case.table())
        store_model(first, case)
        first.execute(f"COPY (FROM m ORDER BY hash(m)) TO '{tmp_path}/m.parquet'")
    with connect(tmp_path / "stored.duckdb", read_only=True) as second:
        assert fetch_labels(second) == expected
        assert fetch_labels(second, f"{tmp_path}/m.parquet") == expected


@for_each_cluster_function
def test_model_round_trips_through_data_frames(con, case):
    store_model(con, case)
    for frame in (con.table("m").df(), con.table("m").pl()):
        assert fetch_labels(con.register("frame", frame), "frame") == fetch_labels(con)


@for_each_cluster_function
def test_lateral_fits_each_group_independently(con, case):
    con.execute("CREATE TABLE grouped AS SELECT g, t.* FROM t, range(3) _(g) WHERE id % 5 <> g ORDER BY id")
    actual = fetch_rows(
        con,
        f"""SELECT n, {LABEL_COLUMNS} FROM range(3) groups(n),
            LATERAL (WITH p AS (FROM grouped WHERE g = groups.n) FROM {case.format_call("cluster", "p")})
            ORDER BY n, id""",
    )
    group_query = "WITH p AS (FROM grouped WHERE g = {0}) SELECT g, {1} FROM {2} ORDER BY id"
    assert actual == [
        row
        for g in range(3)
        for row in fetch_rows(con, group_query.format(g, LABEL_COLUMNS, case.format_call("cluster", "p")))
    ]


@for_each_fit
def test_empty_model_gives_null_labels(con, case):
    store_model(con, case)
    con.execute("DELETE FROM m")
    assert {row[1:] for row in fetch_labels(con)} == {(None, None, None)}


@for_each_fit
def test_predict_on_empty_source_returns_no_rows(con, case):
    store_model(con, case)
    con.execute("DELETE FROM t")
    assert fetch_labels(con) == []


@for_each_fit
def test_invalid_sources_are_rejected(con, case):
    con.execute(
        "CREATE TABLE empty AS FROM t LIMIT 0;"
        f' CREATE TABLE missing_column AS SELECT * EXCLUDE ("{case.features[0]}") FROM t'
    )
    assert_query_fails(con, f"FROM {case.format_call('fit', 'empty')}", f"{case.algorithm}_fit: ", "no rows")
    assert_query_fails(
        con, f"FROM {case.format_call('fit', 'missing_column')}", f"{case.algorithm}_fit: ", case.features[0]
    )
    store_model(con, case)
    assert_query_fails(
        con, "SELECT count(*) FROM cluster_predict('missing_column', 'm')", "cluster_predict: ", case.features[0]
    )


@for_each_cluster_function
def test_source_with_a_label_column_is_rejected(con, case):
    con.execute("ALTER TABLE t ADD COLUMN Cluster INTEGER")
    assert_query_fails(
        con, f"SELECT cluster FROM {case.format_call('cluster', 't')}", f"{case.algorithm}_cluster: ", "RENAME (Cluster"
    )


@for_each_fit
@pytest.mark.parametrize(
    ("corruption_sql", "expected_message"),
    [
        ("INSERT INTO m FROM m", "stacked"),
        ("INSERT INTO m FROM other", "stacked"),
        ("DELETE FROM m WHERE rowid = 0", "damaged"),
        ("UPDATE m SET cluster = cluster + 1", "damaged"),
        ("""UPDATE m SET model = json_merge_patch(model, '{"columns": ["id"]}')""", "damaged"),
        ("""UPDATE m SET model = json_merge_patch(model, '{"format": 99}')""", "format 99"),
        ("UPDATE m SET model = 'sedan'", "does not hold a duckclust model"),
        ("CREATE OR REPLACE TABLE m AS FROM t", 'no "model" column'),
    ],
)
def test_invalid_models_are_rejected(con, case, corruption_sql, expected_message):
    store_model(con, case)
    if "other" in corruption_sql:
        con.execute("CREATE TABLE subset AS FROM t WHERE id % 5 > 0")
        store_model(con, case, "other", "subset")
    con.execute(corruption_sql)
    assert_query_fails(con, "FROM cluster_predict('t', 'm')", "cluster_predict: ", expected_message)
