"""Column roles, missing values, noise and compatible types, through SQL."""

import numpy as np
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

parametrize_fits = pytest.mark.parametrize("fit", ["cactus_fit", "categorical_fit", "rock_fit"])


def create_answers(con, group_count=3, row_count=600, **extra_columns):
    """Creates labelled, and its view t without truth: six columns that have the group's value in 85% of the rows."""
    rng = np.random.default_rng(1)
    truth = np.arange(row_count) % group_count
    is_random = rng.random((6, row_count)) < (0.15 if group_count > 1 else 1)
    codes = np.where(is_random, rng.integers(4, size=is_random.shape), truth)
    columns = {f"a{index}": np.array(list("wxyz"))[column] for index, column in enumerate(codes)}
    create_table(con, "labelled", {"truth": truth, **columns, **extra_columns})
    con.execute("CREATE VIEW t AS SELECT * EXCLUDE (truth) FROM labelled")


def fetch_agreement(con, source="labelled"):
    sql = f"SELECT adjusted_rand_index(truth, coalesce(cluster, 0)) FROM cluster_predict('{source}', 'm')"
    return fetch_value(con, sql)


@pytest.mark.parametrize("fit", ["categorical_fit", "rock_fit"])
def test_unusable_columns_are_excluded_with_a_reason(con, fit):
    rng = np.random.default_rng(0)
    create_answers(
        con,
        order_id=np.arange(600),
        country=["fr"] * 600,
        remark=[f"the customer called about parcel number {index}" for index in range(600)],
        agent=[f"agent {code}" for code in rng.integers(60, size=600)],
        amount=["n/a" if index % 40 == 0 else f"{index % 3 * 50 + rng.random():.3f}" for index in range(600)],
    )
    con.execute(f"CREATE TABLE m AS FROM {fit}('t', k := 3)")
    assert dict(fetch_rows(con, "SELECT column_name, reason FROM cluster_columns('m') WHERE role = 'excluded'")) == {
        "order_id": "identifier",
        "country": "constant",
        "remark": "free text",
        "agent": "many values, independent of the other columns",
    }
    binned = "SELECT column_name, missing_count FROM cluster_columns('m') WHERE transform = 'binned'"
    assert fetch_rows(con, binned) == [("amount", 15)]
    assert fetch_agreement(con) > 0.9


@parametrize_fits
@pytest.mark.parametrize(
    "expression",
    [
        "['1', '2', '1,2', '3,4'][1 + i % 4]",
        "if(i % 40 = 0, '1,2,3', i % 40 || ',' || i % 40 + 1)",
        "(i % 40 / 2)::VARCHAR",
        "if(i % 2 = 0, 'x', NULL)",
        "1000 + i % 40",
    ],
)
def test_answers_flags_and_foreign_keys_stay_categories(con, fit, expression):
    name = "store_id" if expression.startswith("1000") else "answer"
    con.execute(f"CREATE TABLE t AS SELECT {expression} AS {name}, i % 2 AS x, x AS y, x AS z FROM range(400) _(i)")
    con.execute(f"CREATE TABLE m AS FROM {fit}('t')")
    decision = f"SELECT role, transform FROM cluster_columns('m') WHERE column_name = '{name}'"
    assert fetch_rows(con, decision) == [("categorical", None)]


@pytest.mark.parametrize("prices", [["1,5", "9,5"], ["1,50", "2,99"], ["0,5", "1"], ["1,200", "800"]])
def test_few_numbers_with_commas_are_not_taken_for_answers(con, prices):
    create_answers(con, price=prices * 300)
    assert_query_fails(con, "FROM categorical_fit('t')", '"price"', "decimal_separator")


def test_named_identifier_is_used(con):
    create_answers(con, token=[f"t{index}" for index in range(600)])
    con.execute("CREATE TABLE m AS FROM categorical_fit('t', ['a0', 'a1', 'token'], k := 3)")
    assert fetch_value(con, "SELECT role FROM cluster_columns('m') WHERE column_name = 'token'") == "categorical"


DATE = "DATE '2026-03-01' + (i % 2)::INTEGER"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (DATE, f"({DATE})::TIMESTAMP"),
        (f"({DATE})::TIMESTAMP_NS", f"({DATE})::VARCHAR"),
        ("i % 2 = 0", "1 - i % 2"),
        ("i % 2 = 0", "(1 - i % 2)::DOUBLE"),
        ("i % 2 = 0", "['True', 'False'][1 + i % 2]"),
        ("i % 2 + 1", "(i % 2 + 1)::DOUBLE::VARCHAR"),
        ("(i % 2 / 2)::DOUBLE", "(i % 2 / 2)::DECIMAL(4, 2)::VARCHAR"),
        ("['p', 'q'][1 + i % 2]", "['p', 'q'][1 + i % 2]::ENUM('q', 'p')"),
    ],
)
def test_compatible_types_get_equal_labels(con, first, second):
    for fitted, labelled in [(first, second), (second, first)]:
        for name, expression in [("t", fitted), ("new", labelled)]:
            con.execute(f"CREATE OR REPLACE TABLE {name} AS SELECT i, {expression} AS x, x AS y FROM range(200) _(i)")
        con.execute("CREATE OR REPLACE TABLE m AS FROM cactus_fit('t', ['x', 'y'])")
        labels = "SELECT list(cluster ORDER BY i) FROM cluster_predict('{}', 'm')"
        expected = fetch_value(con, labels.format("t"))
        assert set(expected) == {1, 2}
        assert fetch_value(con, labels.format("new")) == expected


def test_binned_column_accepts_text_but_not_decimal_commas(con):
    create_answers(con, amount=np.arange(600) % 3 * 50 + np.arange(600) / 64)
    con.execute("CREATE TABLE m AS FROM categorical_fit('t', k := 3)")
    con.execute("CREATE VIEW texts AS SELECT * REPLACE (amount::VARCHAR AS amount) FROM t")
    con.execute("CREATE VIEW commas AS SELECT * REPLACE (replace(amount, '.', ',') AS amount) FROM texts")
    labels = "SELECT cluster, cluster_distance FROM cluster_predict('{}', 'm') ORDER BY amount::DOUBLE"
    assert fetch_rows(con, labels.format("texts")) == fetch_rows(con, labels.format("t"))
    assert_query_fails(con, "FROM cluster_predict('commas', 'm')", '"amount"', "decimal_separator")


@parametrize_fits
def test_rules_omit_a_value_of_one_row(con, fit):
    create_answers(con, 2, 80)
    con.execute(f"INSERT INTO labelled VALUES (0{", 'typo'" * 6}), (0, 'tpyo'{", 'w'" * 5})")
    rules = fetch_value(con, f"SELECT string_agg(description || predicate) FROM {fit}('t')")
    assert "typo" not in rules
    assert "tpyo" not in rules


@pytest.mark.parametrize("arguments", ["", ", k := 3", ", k := 3, theta := 0.7"])
def test_rock_does_not_group_rows_by_their_gaps(con, arguments):
    create_answers(con)
    con.execute("UPDATE labelled SET a0 = NULL, a1 = NULL, a2 = NULL WHERE rowid < 250")
    con.execute(f"CREATE TABLE m AS FROM rock_fit('t'{arguments})")
    assert fetch_agreement(con) > 0.8


def test_rock_labels_new_rows_from_the_values_that_they_have(con):
    create_answers(con)
    con.execute("CREATE TABLE m AS FROM rock_fit('t', k := 3)")
    con.execute("UPDATE labelled SET a0 = NULL, a1 = NULL, a2 = NULL")
    assert fetch_agreement(con) > 0.75


@pytest.mark.parametrize("k", ["NULL", 3])
@pytest.mark.parametrize(("tag_count", "lengths"), [(4, [2]), (5, [3]), (5, [1, 2, 3]), (10, [2, 3, 4])])
def test_rock_default_theta_joins_overlapping_tag_lists(con, k, tag_count, lengths):
    rng, truth = np.random.default_rng(0), np.arange(450) % 3
    tags = [[f"{group}-{tag}" for tag in rng.permutation(tag_count)[: rng.choice(lengths)]] for group in truth]
    create_table(con, "labelled", {"truth": truth, "tags": tags})
    con.execute(f"CREATE TABLE m AS FROM rock_fit('labelled', k := {k})")
    assert fetch_agreement(con) > 0.9


@pytest.mark.parametrize("has_gaps", [False, True])
def test_independent_columns_give_one_cluster_and_no_region(con, has_gaps):
    create_answers(con, 1)
    con.execute(f"UPDATE labelled SET a0 = NULL, a1 = NULL, a2 = NULL WHERE rowid < 300 AND {has_gaps}")
    assert fetch_value(con, "SELECT count(*) FROM rock_fit('t')") == 1
    assert fetch_value(con, "SELECT count(*) FROM cactus_fit('t')") == 0


def test_independent_tags_give_one_cluster(con):
    rng = np.random.default_rng(0)
    create_table(con, "t", {"tags": [[f"tag {tag}" for tag in rng.permutation(30)[:3]] for _ in range(500)]})
    assert fetch_value(con, "SELECT count(*) FROM rock_fit('t')") == 1
