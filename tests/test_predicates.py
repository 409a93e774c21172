"""A predicate selects exactly the rows that were counted. DuckDB's evaluation of it is the reference."""

import random
from decimal import Decimal

import numpy as np
import pytest

from duckclust.arrow.conversion import normalize_array, to_float64
from duckclust.core.regions import Range
from duckclust.execution.call import Call
from duckclust.models.predicates import PredicateFormatter
from tests.support import connect, fetch_rows, fetch_value


def assert_predicates_match_regions(con):
    con.execute("CREATE OR REPLACE TABLE labeled AS FROM cluster_regions('t', 'm')")
    rules = fetch_rows(con, "SELECT cluster, predicate FROM cluster_rules('m')")
    assert rules
    for cluster, predicate in rules:
        query = f"SELECT bool_and(list_contains(clusters, {cluster}) = coalesce({predicate}, false)) FROM labeled"
        assert fetch_value(con, query), predicate


@pytest.mark.parametrize(
    ("sql_type", "maximum", "scale"),
    [
        *[(f"DECIMAL({p}, {s})", 10**p - 1, s) for p, s in [(4, 1), (18, 6), (18, 17), (38, 0), (38, 18), (38, 37)]],
        ("BIGINT", 2**63 - 1, 0),
        ("HUGEINT", 2**127 - 1, 0),
        ("BIGNUM", 10**60, 0),
    ],
)
def test_ranges_select_by_nearest_float(con, sql_type, maximum, scale):
    rng = random.Random(0)
    anchors = [maximum, -maximum, *(rng.randint(-maximum, maximum) // 10 ** rng.randint(0, 30) for _ in range(12))]
    # Neighbors at every distance up to two ulps, and beyond.
    integers = [n + rng.randint(-(2**bits), 2**bits) for n in anchors for bits in range(max(n.bit_length() - 50, 3))]
    texts = [format(Decimal(f"{n}e-{scale}"), "f") for n in anchors + integers if abs(n) <= maximum]
    con.execute(f"CREATE TABLE t AS SELECT unnest(?::VARCHAR[])::{sql_type} AS x", [texts])
    values = np.array([float(text) for text in texts])
    assert to_float64(normalize_array(con.table("t").to_arrow_table()["x"])).tolist() == values.tolist()
    formatter = PredicateFormatter(Call({}, {"x": sql_type}, len(texts), None))
    for bound in [*values[: len(anchors)], *np.nextafter(values[: len(anchors)], np.inf), 2 * values[1]]:
        above, below = (
            formatter.format_regions([(Range("x", *pair),)]) for pair in [(bound, np.inf), (-np.inf, bound)]
        )
        counts = fetch_rows(con, f"SELECT (SELECT count(*) FROM t WHERE {above}), count_if({below}) FROM t")
        assert counts == [((values >= bound).sum(), (values < bound).sum())], above


@pytest.mark.parametrize("fit", ["clique_fit", "mafia_fit", "subspace_fit", "cactus_fit"])
@pytest.mark.parametrize(
    "expression",
    [
        "(v / 100)::DECIMAL(18, 6)",
        "(v::DECIMAL(38, 0) * 0.01)::DECIMAL(38, 30)",
        "(v / 100)::FLOAT",
        "4611686018427387904 + 700 * v",
    ],
)
def test_numeric_predicates_match_regions(con, fit, expression):
    con.execute(f"""CREATE TABLE t AS SELECT min(x) FILTER (j = 0) AS a, min(x) FILTER (j = 1) AS b FROM (
        SELECT i, j, if(i % 2 = 0, 30, 0) + md5_number_lower(i || ',' || j) % if(i % 2 = 0, 5, 101) AS v0,
               v0::BIGINT AS v, {expression} AS x FROM range(3000) _(i), range(2) sides(j)) GROUP BY i""")
    con.execute(f"CREATE TABLE m AS FROM {fit}('t')")
    assert_predicates_match_regions(con)


@pytest.mark.parametrize("columns", ["i % 5 > 0 AS a, i % 5 > 1 AS b", "[i % 5 > 0, i % 5 > 1] AS flags"])
def test_boolean_predicates_match_regions(con, columns):
    con.execute(f"CREATE TABLE t AS SELECT {columns} FROM range(500) _(i); CREATE TABLE m AS FROM clique_fit('t')")
    assert_predicates_match_regions(con)


@pytest.mark.parametrize(
    ("sql_type", "default_collation"),
    [
        *[(f"VARCHAR COLLATE {name}", "") for name in ("nocase", "noaccent", "nfc", "de", "nocase.noaccent")],
        ("VARCHAR", "nocase"),
        ("ENUM('é', 'É', 'e', 'e\u0301')", "nocase"),
    ],
)
def test_predicates_ignore_collations(sql_type, default_collation):
    with connect() as con:
        con.execute(f"""SET default_collation = '{default_collation}'; CREATE TABLE t (a {sql_type}, b {sql_type});
            INSERT INTO t SELECT ['é', 'É', 'e', 'e\u0301'][i % 4 + 1] AS a, a FROM range(200) _(i);
            CREATE VIEW baskets AS SELECT [a] AS basket FROM t""")
        for table, fit in [
            ("t", "cactus_fit('t')"),
            ("t", "categorical_fit('t', k := 4)"),
            ("t", "rock_fit('t', theta := 0.5)"),
            ("baskets", "rock_fit('baskets', theta := 0.5)"),
        ]:
            predicates = fetch_rows(con, f"SELECT predicate FROM {fit}")
            counts = [fetch_value(con, f"SELECT count(*) FROM {table} WHERE {sql}") for (sql,) in predicates]
            assert counts == [50] * 4, predicates
        if default_collation:
            return
        # Here the fitted values have no duplicates under the column's collation, and only new rows have one.
        con.execute("""INSERT INTO t SELECT 'x', 'x' FROM range(50);
            CREATE VIEW fitted AS FROM t WHERE encode(a::VARCHAR) IN (encode('é'), encode('x'));
            CREATE VIEW fitted_baskets AS SELECT [a] AS basket FROM fitted""")
        for source, table in [("fitted", "t"), ("fitted_baskets", "baskets")]:
            predicates = fetch_rows(con, f"SELECT predicate FROM rock_fit('{source}', theta := 0.5)")
            counts = [fetch_value(con, f"SELECT count(*) FROM {table} WHERE {sql}") for (sql,) in predicates]
            assert counts == [50, 50], predicates


def test_predicates_ignore_a_later_default_collation():
    with connect() as con:
        con.execute("""CREATE TABLE t AS SELECT ['red', 'RED'][i % 2 + 1] AS a, a AS b FROM range(100) _(i);
            CREATE TABLE m AS FROM cactus_fit('t'); SET default_collation = 'nocase'""")
        assert_predicates_match_regions(con)


def test_ordinary_columns_have_plain_predicates(con):
    con.execute("CREATE TABLE t AS SELECT 'v' || i % 2 AS a, (i % 2 / 2)::DECIMAL(9, 2) AS b FROM range(100) _(i)")
    assert fetch_value(con, "SELECT max(predicate) FROM cactus_fit('t')") == """"a" IN ('v1') AND "b" IN ('0.5')"""
