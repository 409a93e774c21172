"""Models with centers or boxes, on rows that the fit did not see."""

import itertools
import math
import sys

import numpy as np
import pytest

from tests.export.comparison import assert_equals_prediction, fetch_expression, fit_model
from tests.support import assert_query_fails, create_table, fetch_rows

SPECIAL_NUMBERS = [
    None, math.nan, math.inf, -math.inf, 0.0, -0.0, 5e-324, -1e-310, 1e-170, 1e-30, 1.0, -3.5, 9.0, 1e6, -1e18, 1e60,
    1e120, -1e145, 1e154, -1.3e154, 1e200, sys.float_info.max, -sys.float_info.max,
]  # fmt: skip
NUMERIC_TEXTS = [
    None, "", " ", "NA", "nan", "inf", "-Infinity", "9", " 9 ", "\t9\n", "\v9\f", "+9", "-9", "9.", ".9e1", "9E0",
    "009", "9e", "e9", "9x", "0x9", "9_0", "+-9", "--9", "9 9", ".", "1e999", "1e-999", "9e+000000", "1e9999999",
    "true", "٩",
]  # fmt: skip


def create_groups(con, unit=1.0):
    generator = np.random.default_rng(1)
    points = np.repeat([[0, 0, 0], [9, 1, 4], [3, 9, 8]], 100, axis=0) + generator.normal(0, 0.7, (300, 3))
    a, b, c = (points * unit).T
    skewed = np.exp(points[:, 2] / 2) / 100
    create_table(con, "fitted", {"id": np.arange(300), "a": a, "b": b + a / 2, "c": c, "skewed": skewed})


def create_special_rows(con):
    a, b = zip(*itertools.product(SPECIAL_NUMBERS, repeat=2), strict=True)
    create_table(con, "special", {"id": 1000 + np.arange(len(a)), "a": a, "b": b, "c": b, "skewed": a[::-1]})
    con.execute("CREATE TABLE source AS FROM fitted UNION ALL FROM special")


@pytest.mark.parametrize(
    "fit",
    [
        "kmeans_fit('fitted', ['a', 'b', 'skewed'], 3)",
        "kmeans_fit('fitted', ['a', 'b'], 3, missing := 'skip', scale := 'none')",
        "kmeans_fit('fitted', ['a', 'skewed'], 3, missing := 'skip', scale := 'log')",
        "kmeans_fit('fitted', ['a', 'b'], 5, column_weights := {'a': 1e6, 'b': 1e-6})",
        "mixture_fit('fitted', ['a', 'b', 'skewed'], 3)",
        "clique_fit('fitted', ['a', 'b'])",
        "fuzzy_fit('fitted', ['a', 'skewed'], 3)",
        "stream_fit('fitted', ['a', 'skewed'], 3)",
    ],
)
def test_missing_and_extreme_values(con, databases, fit):
    create_groups(con)
    create_special_rows(con)
    fit_model(con, fit)
    assert_equals_prediction(con, databases)


@pytest.mark.parametrize("function", ["kmeans_fit", "mixture_fit"])
def test_logarithm_from_a_minimum(con, databases, function):
    create_groups(con)
    con.execute("UPDATE fitted SET skewed = 1000 + exp(c / 2 + sin(id))")
    create_special_rows(con)
    fit_model(con, f"{function}('fitted', ['a', 'skewed'], 3)")
    assert fetch_rows(con, "SELECT transform FROM cluster_columns('model') WHERE column_name = 'skewed'") == [("log",)]
    assert_equals_prediction(con, databases)


@pytest.mark.parametrize("options", ["metric := 'cosine'", "scale := 'none'", "scale := 'standard'", "scale := 'log'"])
def test_lists(con, list_databases, options):
    create_groups(con)
    create_special_rows(con)
    con.execute("CREATE TABLE lists AS SELECT id, [a, b, c] AS v FROM fitted")
    fit_model(con, f"kmeans_fit('lists', ['v'], 3, {options})")
    con.execute("INSERT INTO lists SELECT id, [a, b, c] FROM special UNION ALL VALUES (-1, NULL), (-2, [])")
    assert_equals_prediction(con, list_databases, "FROM lists")


def test_boxes_of_a_list(con, list_databases):
    create_groups(con)
    create_special_rows(con)
    con.execute("CREATE TABLE lists AS SELECT id, [a, b, c]::FLOAT[3] AS v FROM fitted")
    fit_model(con, "clique_fit('lists', ['v'])")
    con.execute("INSERT INTO lists SELECT id, [TRY_CAST(a AS FLOAT), 0, 0] FROM special")
    assert_equals_prediction(con, list_databases, "FROM lists")


@pytest.mark.parametrize("fit", ["kmeans_fit", "mixture_fit"])
@pytest.mark.parametrize("scale", ["none", "standard", "log"])
def test_ties(con, databases, fit, scale):
    """Permuted centers tie wherever two columns are equal, and a fused multiply-add rounds those sums differently."""
    corners = np.array(list(itertools.permutations([0.1, 1.3, 7.7])) * 20)
    create_table(con, "fitted", dict(zip("abc", corners.T, strict=True)))
    fit_model(con, f"{fit}('fitted', ['a', 'b', 'c'], 6, scale := '{scale}')")
    grid = np.array(list(itertools.product([np.nan, 0.1, 0.7, 1.3, 2.9, 3.9, 4.5, 7.7], repeat=3)))
    create_table(con, "source", {"id": np.arange(len(grid)), **dict(zip("abc", grid.T, strict=True))})
    assert_equals_prediction(con, databases, min_cluster_count=6)


def test_midpoints_between_centers(con, databases):
    create_groups(con)
    fit_model(con, "kmeans_fit('fitted', ['a', 'b', 'c'], 12, scale := 'standard')")
    con.execute("""
        CREATE TABLE source AS SELECT 100 * p.cluster + q.cluster AS id, (p.center[1] + q.center[1]) / 2 AS a,
            (p.center[2] + q.center[2]) / 2 AS b, (p.center[3] + q.center[3]) / 2 AS c
        FROM model p, model q""")
    assert_equals_prediction(con, databases, min_cluster_count=12)


def test_rows_on_the_bounds_of_boxes(con, databases):
    create_groups(con)
    fit_model(con, "clique_fit('fitted', ['a'], xi := 20, tau := 0.05)")
    bounds = np.array(fetch_rows(con, "SELECT unnest(flatten(low) || flatten(high)) FROM model")).ravel()
    values = np.concatenate([bounds, np.nextafter(bounds, np.inf), np.nextafter(bounds, -np.inf)])
    create_table(con, "source", {"id": np.arange(len(values)), "a": values})
    decimals = "SELECT id, TRY_CAST(a::VARCHAR AS DECIMAL(38, 30)) AS a FROM source"
    assert_equals_prediction(con, databases, "FROM source", decimals)


@pytest.mark.parametrize("fit", ["kmeans_fit", "mixture_fit"])
def test_any_type_of_number(con, databases, fit):
    create_groups(con)
    fit_model(con, f"{fit}('fitted', ['a', 'b'], 8)")
    types = ["TINYINT", "BIGINT", "FLOAT", "DECIMAL(6, 2)", "DECIMAL(38, 20)", "VARCHAR", "BOOLEAN"]
    sources = [f"SELECT id, a::{sql_type} AS a, b FROM fitted" for sql_type in types]
    create_table(con, "source", {"id": np.arange(len(NUMERIC_TEXTS)), "a": NUMERIC_TEXTS})
    assert_equals_prediction(con, databases, *sources, "SELECT *, NULL::DOUBLE AS b FROM source")


@pytest.mark.parametrize("fit", ["kmeans_fit", "mixture_fit", "categorical_fit"])
def test_any_type_of_time(con, databases, fit):
    create_groups(con)
    con.execute("SET TimeZone = 'UTC'")
    con.execute("""
        CREATE TABLE times AS
        SELECT id, if(id % 9 > 0, TIMESTAMP '1969-12-29' + to_microseconds((a * 86400e6)::BIGINT), NULL) AS t, b
        FROM fitted""")
    fit_model(con, f"{fit}('times', ['t', 'b'], 5)")
    sources = [f"SELECT id, t::{sql_type} AS t, b FROM times" for sql_type in ["TIMESTAMP", "DATE", "TIMESTAMPTZ"]]
    assert_equals_prediction(con, databases, *sources)


@pytest.mark.parametrize("value", ["'infinity'::DATE", "'-infinity'::TIMESTAMP", "'900000-01-01'::DATE"])
def test_extreme_times(con, value):
    con.execute("CREATE TABLE fitted AS SELECT DATE '2026-01-01' + (i % 2 * 99)::INTEGER AS t FROM range(40) _(i)")
    fit_model(con, "kmeans_fit('fitted', ['t'], 2)")
    con.execute(f"CREATE TABLE source AS SELECT {value} AS t")
    query = f"SELECT {fetch_expression(con, 'duckdb')}, cluster FROM cluster_predict('source', 'model')"
    [(actual, expected)] = fetch_rows(con, query)
    assert actual == expected


def test_logarithm_of_small_values(con, databases):
    create_groups(con, unit=1e-15)
    fit_model(con, "kmeans_fit('fitted', ['a', 'b'], 9, scale := 'log')")
    assert_equals_prediction(con, databases, "FROM fitted", min_cluster_count=9)


def test_postgres_rejects_centers_whose_squares_underflow(con):
    create_groups(con, unit=1e-100)
    fit_model(con, "kmeans_fit('fitted', ['a', 'b'], 3, scale := 'none')")
    assert_query_fails(con, "FROM cluster_sql('model', 'postgres')", "underflow", "scale := 'standard'")


def test_aligned_model(con, databases):
    create_groups(con)
    create_special_rows(con)
    con.execute("CREATE TABLE previous AS FROM kmeans_fit('fitted', ['a', 'b'], 9)")
    for fit in ["kmeans_fit", "mixture_fit", "categorical_fit", "rock_fit"]:
        con.execute(f"CREATE OR REPLACE TABLE refit AS FROM {fit}('fitted', ['a', 'b'], 3)")
        fit_model(con, "cluster_align('fitted', 'refit', 'previous')")
        assert fetch_rows(con, "SELECT max(cluster) > count(*) FROM model") == [(True,)]
        assert_equals_prediction(con, databases)


@pytest.mark.parametrize(
    ("fit", "k", "width"),
    [("kmeans_fit", 50, 50), ("kmeans_fit", 150, 2), ("kmeans_fit", 2, 150), ("mixture_fit", 2, 70)],
)
def test_large_models(con, databases, fit, k, width):
    """A mixture of over 64 columns has diagonal covariances."""
    points = np.random.default_rng(2).normal(size=(width, 200))
    points[:, :20][np.random.default_rng(3).random((width, 20)) < 0.3] = np.nan
    create_table(con, "source", {"id": np.arange(200), **{f"x{j}": column for j, column in enumerate(points)}})
    fit_model(con, f"{fit}('source', k := {k}, scale := 'standard')")
    assert_equals_prediction(con, databases, min_cluster_count=k)


@pytest.mark.parametrize("dialect", ["duckdb", "sqlite", "postgres", "snowflake"])
def test_length_is_linear_in_k(con, dialect):
    create_groups(con)
    lengths = []
    for k in (20, 80):
        fit_model(con, f"kmeans_fit('fitted', ['a', 'b', 'c'], {k})")
        lengths.append(len(fetch_expression(con, dialect)))
    assert lengths[1] < 4.3 * lengths[0]
