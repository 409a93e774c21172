"""Edge cases of column types, names and values, for every fit function."""

import json

import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

parametrize_fits = pytest.mark.parametrize("fit", ["cactus_fit", "categorical_fit", "rock_fit"])


def assert_rules_select_their_clusters(con):
    rules = fetch_rows(con, "SELECT cluster, predicate FROM cluster_rules('m')")
    assert len(rules) > 1
    con.execute("CREATE TABLE labelled AS FROM cluster_predict('t', 'm')")
    for cluster, sql in rules:
        assert fetch_value(
            con, f"SELECT bool_and(coalesce(cluster = {cluster}, false) = coalesce({sql}, false)) FROM labelled"
        )


@parametrize_fits
def test_names_and_values_stay_text(con, fit):
    texts = ["it's", 'a "b", c', "é;--", "NULL", "\\", ""] * 50
    create_table(con, "t", {'it\'s "x";--': texts, "sélect, 1": texts[::-1], "from": texts})
    con.execute(f"CREATE TABLE m AS FROM {fit}('t')")
    assert fetch_value(con, "SELECT sum(n) FROM m") == 300
    assert_rules_select_their_clusters(con)


@parametrize_fits
@pytest.mark.parametrize(
    "expression",
    [
        "i % 2 = 0",
        "['a', 'b'][i % 2 + 1]::ENUM('a', 'b')",
        "DATE '2026-01-01' + (i % 2)::INTEGER",
        "TIMESTAMP '2026-01-01 10:00:00.25' + to_hours(i % 2)",
        "(i % 2 / 10)::DECIMAL(5, 2)",
        "(i % 2 / 10)::FLOAT",
        "md5((i % 2)::VARCHAR)::UUID",
    ],
)
def test_types_need_no_encoding(con, fit, expression):
    con.execute(f"""CREATE TABLE t AS
        SELECT {expression} AS x, {expression} AS y, 'same' AS one, NULL::VARCHAR AS blank FROM range(200) _(i)""")
    con.execute(f"CREATE TABLE m AS FROM {fit}('t')")
    assert_rules_select_their_clusters(con)


@parametrize_fits
def test_continuous_columns_are_binned_and_identifiers_excluded(con, fit):
    con.execute("""CREATE TABLE t AS SELECT i AS id, md5(i::VARCHAR) AS token, i % 2 * 100 + i / 70 AS amount,
        'kind ' || i % 2 AS kind, i % 2 AS odd FROM range(600) _(i)""")
    con.execute(f"CREATE TABLE m AS FROM {fit}('t')")
    header = json.loads(fetch_value(con, "SELECT any_value(model) FROM m"))
    assert (list(header["cuts"]), header["left_out"]) == (["amount"], {"id": "identifier", "token": "identifier"})
    assert fetch_value(con, "SELECT purity(kind, cluster) FROM cluster_predict('t', 'm')") == 1


@parametrize_fits
def test_bins_far_from_zero_have_distinct_descriptions(con, fit):
    con.execute("CREATE TABLE t AS SELECT 1.7e12 + i % 2 * 100 + i / 70 AS x, x AS y, x AS z FROM range(600) _(i)")
    descriptions = [description for (description,) in fetch_rows(con, f"SELECT description FROM {fit}('t')")]
    assert len(set(descriptions)) == len(descriptions) > 1


@parametrize_fits
def test_unique_times_are_binned_only_if_named(con, fit):
    con.execute("""CREATE TABLE t AS SELECT TIMESTAMP '2026-01-01' + to_days(i % 2 * 900) + to_seconds(i * i) AS at,
        i % 2 AS x, x AS y, x AS z FROM range(400) _(i)""")
    con.execute(f"CREATE TABLE unnamed AS FROM {fit}('t'); CREATE TABLE m AS FROM {fit}('t', ['at', 'x', 'y', 'z'])")
    decision = "SELECT role, transform FROM cluster_columns('{}') WHERE column_name = 'at'"
    assert fetch_rows(con, decision.format("unnamed")) == [("excluded", None)]
    assert fetch_rows(con, decision.format("m")) == [("temporal", "binned")]
    assert fetch_value(con, "SELECT purity(x, cluster) FROM cluster_predict('t', 'm')") == 1


def test_regions_of_times_and_numeric_text_select_their_support(con):
    con.execute("""CREATE TABLE t AS SELECT TIMESTAMP '2026-01-01' + to_days(i % 2 * 900) + to_seconds(i * i) AS at,
        if(i % 50 = 0, 'n/a', (i % 2 * 100 + i / 70)::VARCHAR) AS amount, i % 2 AS x FROM range(400) _(i)""")
    regions = fetch_rows(con, "SELECT predicate, description, support FROM cactus_fit('t', ['at', 'amount', 'x'])")
    assert "TRY_CAST" in regions[0][0]
    assert "at from 202" in regions[0][1] or "at before 202" in regions[0][1]
    for predicate, _, support in regions:
        assert fetch_value(con, f"SELECT count(*) FROM t WHERE {predicate}") == support


@parametrize_fits
def test_unseen_values_match_nothing(con, fit):
    con.execute("CREATE TABLE t AS SELECT 'v' || i % 2 AS x, x AS y, x AS z FROM range(200) _(i)")
    con.execute(f"CREATE TABLE m AS FROM {fit}('t'{', theta := 0.4' * (fit == 'rock_fit')})")
    con.execute("CREATE TABLE new AS FROM (VALUES ('v0', 'v0', 'v0'), ('v0', 'v0', '?'), ('?', '?', '?')) _(x, y, z)")
    [(seen_label,), (partial_label,), (unseen_label,)] = fetch_rows(
        con, "SELECT cluster FROM cluster_predict('new', 'm')"
    )
    assert seen_label is not None
    assert (partial_label, unseen_label) == (None if fit == "cactus_fit" else seen_label, None)


@pytest.mark.parametrize("function", ["cactus_fit", "cactus_inter", "stirr", "categorical_fit", "rock_fit"])
def test_errors_name_unusable_columns(con, function):
    con.execute("CREATE TABLE t AS SELECT md5(i::VARCHAR) AS token, i % 2 AS x, {'a': 1} AS s FROM range(99) _(i)")
    for columns, cause in [
        ("x", 'only "x"'),
        ("x typo", '"typo"'),
        ("x s", '"s" is STRUCT'),
    ]:
        assert_query_fails(con, f"FROM {function}('t', {columns.split()})", f"{function}: ", cause)


def test_too_many_columns_are_rejected(con):
    create_table(con, "t", {f"c{j}": [1] for j in range(501)})
    assert_query_fails(con, "FROM cactus_fit('t')", "limit is 500")
