"""The internal functions reject tokens and rows that the macros would never pass."""

from contextlib import suppress

import duckdb
import pytest

from duckclust.execution.registry import job_registry
from duckclust.udf.callbacks import UdfKind, get_udfs
from tests.support import assert_query_fails, fetch_rows, fetch_value

ROW_FUNCTIONS = [udf.name for udf in get_udfs() if udf.kind in (UdfKind.MAPPER, UdfKind.LABELER, UdfKind.SCAN)]
SCHEMA = "'STRUCT(x DOUBLE)'"
FIT_ARGUMENTS = "{columns: ['x'], k: 2, scale: 'none', seed: 0, metric: 'euclidean'}"
JOBS = {
    "labeler": f"_dc_start('test', 'cluster_predict', NULL, {SCHEMA}, -1, (SELECT list(m) FROM centers m))",
    "fit": f"_dc_start('test', 'kmeans_fit', {FIT_ARGUMENTS}, {SCHEMA}, 1)",
}
WRONG_ROWS = [
    *["NULL", "i", "'text'", "[i]", "row(i)", "{y: i}", "{x: 'text'}", "{x: [i]}", "{x: {x: i}}", "{x: NULL}"],
    *["{x: DATE '2026-01-01'}", "{x: i::HUGEINT}", "if(i % 3 = 0, NULL, {x: i})", "union_value(x := i)"],
]


@pytest.fixture(autouse=True)
def create_model(con):
    con.execute("""CREATE TEMP TABLE points AS SELECT i::DOUBLE AS x FROM range(7000) _(i);
                   CREATE TEMP TABLE centers AS FROM kmeans_fit('points', ['x'], 2)""")


def build_query(job, function, token="_dc_token", row="{x: i::DOUBLE}"):
    call = f"{function}({token}, {row})"
    value = f"count({call})"
    if function == "_dc_feed_rows":  # A scan returns its errors, and buffers the rows of mixed chunks until its end.
        value = f"_dc_finish_scan(any_value(_dc_token), count(error({call})))"
    return f"""WITH job AS MATERIALIZED (FROM {JOBS[job]}),
                    output AS MATERIALIZED (SELECT {value} AS value FROM range(7000) _(i), job)
               SELECT {"_dc_raise_on_error(value)" if function == "_dc_feed_rows" else "value"} FROM output"""


@pytest.mark.parametrize(("job", "function"), [("labeler", "_dc_labels"), ("fit", "_dc_feed_rows")])
def test_invalid_token_in_a_later_chunk_is_an_error(con, job, function):
    assert fetch_value(con, build_query(job, function)) == (7000 if job == "labeler" else True)
    stale_token = fetch_value(con, f"SELECT _dc_token FROM {JOBS[job]}")
    for token in [stale_token, "NULL", 0, -1, 2**63 - 1]:
        for condition in ["true", "i = 6000"]:
            query = build_query(job, function, f"if({condition}, {token}, _dc_token)::BIGINT")
            assert_query_fails(con, query, "has expired")


@pytest.mark.parametrize(("job", "function"), [("labeler", "_dc_labels"), ("fit", "_dc_feed_rows")])
def test_wrong_row_type_leaves_the_connection_usable(con, job, function):
    for row in WRONG_ROWS:
        with suppress(duckdb.InvalidInputException):
            fetch_rows(con, build_query(job, function, row=row))
    assert fetch_value(con, "SELECT count(cluster) FROM cluster_predict('points', 'centers')") == 7000


@pytest.mark.parametrize("job", JOBS)
def test_token_of_another_kind_of_job_leaves_the_connection_usable(con, job):
    for function in set(ROW_FUNCTIONS) - {"_dc_labels" if job == "labeler" else "_dc_feed_rows"}:
        with suppress(duckdb.InvalidInputException, duckdb.BinderException, duckdb.ConversionException):
            fetch_rows(con, build_query(job, function))
    assert fetch_value(con, "SELECT count(cluster) FROM cluster_predict('points', 'centers')") == 7000


def test_control_functions_reject_unknown_tokens(con):
    for call in ["_dc_poll_job({})", "_dc_finish_scan({}, 0)", "_dc_resume_job({}, 0)", "_dc_get_kmeans_model({})"]:
        for token in ["NULL", "0", "-1", "'text'"]:
            assert_query_fails(con, f"SELECT {call.format(token)}", "has expired")


def test_two_jobs_in_one_chunk_label_their_own_rows(con):
    con.execute("CREATE TEMP TABLE one_center AS FROM kmeans_fit('points', ['x'], 1)")
    query = f"""
        WITH two AS MATERIALIZED (FROM {JOBS["labeler"]}),
             one AS MATERIALIZED (FROM {JOBS["labeler"].replace("centers", "one_center")})
        SELECT i > 5000 AND i % 2 = 0 AS is_second,
               count(DISTINCT _dc_labels(if(is_second, one._dc_token, two._dc_token), {{x: i % 3 * 7000}}).cluster)
        FROM range(7000) _(i), one, two GROUP BY ALL ORDER BY ALL"""
    assert fetch_rows(con, query) == [(False, 2), (True, 1)]


@pytest.mark.parametrize("con", ["native"], indirect=True)
@pytest.mark.parametrize("call", ["cluster_predict('failing', 'centers')", "kmeans_cluster('failing', ['x'], 2)"])
def test_error_in_mid_query_releases_the_jobs(con, call):
    tokens = set(job_registry._jobs)
    con.execute("CREATE TEMP VIEW failing AS SELECT if(x = 6500, error('bad row'), x) AS x FROM points")
    assert_query_fails(con, f"SELECT count(cluster) FROM {call}", "bad row")
    assert set(job_registry._jobs) <= tokens
