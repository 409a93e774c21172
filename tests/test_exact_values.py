"""Column names match as in DuckDB, and ids and labels keep their exact values."""

import pytest

from tests.support import assert_query_fails, fetch_rows, fetch_value

# Each pair is equal under hash(), a cast to DOUBLE, or the default collation NOCASE. The first is the smaller.
CLOSE_VALUES = [
    "[9007199254740992, 9007199254740993]::BIGINT[]",
    "[0, 18446744073709551617]::HUGEINT[]",
    "['1.00000000000000000001', '1.00000000000000000002']::DECIMAL(38, 20)[]",
    "[INTERVAL 1 DAY, INTERVAL 1 MONTH]",
    "['KEY', 'key']",
]


@pytest.mark.parametrize("collation", ["", "nocase.noaccent"])
@pytest.mark.parametrize(("other", "name"), [("Ä", "ä"), ("\N{KELVIN SIGN}", "k"), ("é", "e")])
def test_names_ignore_only_ascii_case(con, other, name, collation):
    con.execute(f"""SET default_collation = '{collation}';
        CREATE TABLE t AS SELECT i AS x, 50 + i AS "{other}_id", i AS "{name}_id" FROM range(2) _(i)""")
    column = f"'{name}_ID'"
    assert fetch_value(con, f"SELECT series FROM to_series('t', NULL, 'X', {column})") == [0, 1]
    assert fetch_value(con, f"SELECT center FROM kmeans_fit('t', {column}, 1)") == [0.5]
    assert fetch_value(con, f"SELECT first_id FROM subspace_index('t', {column}, 'x')") == 0
    assert fetch_rows(con, f"SELECT cluster FROM cluster_profile('t', 'x', {column})") == [(0,), (1,)]
    profile = f"SELECT overall FROM cluster_profile('t', ['{other}_id', {column}], 'x') WHERE cluster = 0"
    assert fetch_rows(con, profile) == [(50.5,), (0.5,)]


def test_name_that_differs_in_non_ascii_case_is_reported(con):
    con.execute('CREATE TABLE t AS SELECT i AS x, i AS "Ä" FROM range(2) _(i)')
    assert_query_fails(con, "FROM to_series('t', NULL, 'x', 'ä')", 'no column "ä"')


@pytest.mark.parametrize("values", CLOSE_VALUES)
def test_close_ids_and_labels_stay_distinct(con, values):
    con.execute(f"""SET default_collation = 'nocase';
        CREATE TABLE t AS SELECT ({values})[i % 2 + 1] AS id, i // 2 AS step, i % 2 AS x FROM range(4) _(i);
        CREATE TABLE items AS FROM t WHERE step = 0;
        CREATE TABLE item_index AS FROM subspace_index('items', 'id', 'x')""")
    first, second = fetch_value(con, f"SELECT {values}")
    assert fetch_rows(con, "SELECT id, series FROM to_series('t', 'id', 'step', 'x')") == [
        (first, [0, 0]),
        (second, [1, 1]),
    ]
    assert fetch_rows(con, "SELECT cluster, in_cluster FROM cluster_profile('t', 'x', 'id')") == [
        (first, 0),
        (second, 1),
    ]
    assert fetch_rows(con, "SELECT neighbor_id FROM subspace_search('items', 'item_index', 1)") == [(first,), (second,)]
    # Every series occurs under both ids, and a shapelet names the smaller.
    con.execute(f"""CREATE TABLE signals AS
        SELECT ({values})[2 - i // 8] AS id, [sin(j * (1 + i % 2) + i % 8) FOR j IN range(30)] AS series
        FROM range(16) _(i)""")
    assert set(fetch_rows(con, "SELECT source_id FROM rls_ushapelets('signals', id := 'id', r := 10)")) == {(first,)}


@pytest.mark.parametrize("collation", ["", "noaccent"])
def test_column_collation_groups_ids_and_labels_but_not_values(con, collation):
    con.execute(f"""SET default_collation = '{collation}';
        CREATE TABLE t (id VARCHAR COLLATE NOCASE, step INTEGER, word VARCHAR);
        INSERT INTO t VALUES ('a', 0, 'w'), ('A', 1, 'W')""")
    assert fetch_rows(con, "SELECT series FROM to_series('t', 'id', 'step', 'step')") == [([0, 1],)]
    assert fetch_rows(con, "SELECT n, value FROM cluster_profile('t', ['id', 'word'], 'id')") == [
        (2, value) for value in "AaWw"
    ]
