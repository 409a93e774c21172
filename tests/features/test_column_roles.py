"""Numeric codes are no quantities, identifiers are no fallback, and a logarithm does not depend on an offset."""

import numpy as np
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

ROW_COUNT = 900
TRUTH = np.arange(ROW_COUNT) % 3


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_codes(rng):
    """Returns sparse codes in two distant ranges, which as numbers would form two clusters."""
    return rng.choice(np.append(rng.integers(10_000, 12_000, 20), rng.integers(90_000, 92_000, 20)), ROW_COUNT)


def fetch_role(con, fit, name):
    return fetch_value(
        con, f"WITH m AS (FROM {fit}) SELECT role FROM cluster_columns('m') WHERE column_name = '{name}'"
    )


@pytest.mark.parametrize("name", ["zip", "PostalCode", "store", "route_no", "accountNumber", "SKU"])
def test_code_is_a_category(con, rng, name):
    create_table(con, "t", {"truth": TRUTH, name: draw_codes(rng), "spend": rng.normal(10 * TRUTH)})
    con.execute("CREATE VIEW source AS SELECT * EXCLUDE truth FROM t")
    for function, role in [("mixture_fit", "categorical"), ("kmeans_fit", "excluded")]:
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM {function}('source', k := 3)")
        assert fetch_value(con, f"SELECT role FROM cluster_columns('m') WHERE column_name = '{name}'") == role
        assert fetch_value(con, "SELECT adjusted_rand_index(truth, cluster) FROM cluster_predict('t', 'm')") == 1


def test_quantity_with_a_similar_name_stays_a_number(con, rng):
    columns = {name: draw_codes(rng) for name in ("price", "lines_of_code", "stores", "votes_no")}
    columns |= {"store": rng.poisson(30, ROW_COUNT), "phone": rng.poisson(3, ROW_COUNT), "code": rng.random(ROW_COUNT)}
    create_table(con, "t", columns | {"outlet": rng.integers(1, 50_000, ROW_COUNT)})
    query = "WITH m AS (FROM kmeans_fit('t', k := 2)) SELECT DISTINCT role FROM cluster_columns('m')"
    assert fetch_rows(con, query) == [("numeric",)]


def test_unique_code_is_an_identifier_and_a_small_key_a_category(con, rng):
    phones = rng.integers(2 * 10**9, 10**10, ROW_COUNT)
    create_table(con, "t", {"home_phone": phones, "shop_id": TRUTH + 1, "spend": rng.normal(10 * TRUTH)})
    assert fetch_role(con, "mixture_fit('t', k := 3)", "home_phone") == "excluded"
    assert fetch_role(con, "mixture_fit('t', k := 3)", "shop_id") == "categorical"


def test_arguments_make_a_code_a_number(con, rng):
    create_table(con, "t", {"zip": draw_codes(rng), "spend": rng.normal(10 * TRUTH)})
    assert fetch_role(con, "kmeans_fit('t', ['zip', 'spend'], 2)", "zip") == "numeric"
    assert fetch_role(con, "mixture_fit('t', ['zip', 'spend'], 2)", "zip") == "categorical"
    assert fetch_role(con, "mixture_fit('t', k := 2, scale := {'zip': 'standard'})", "zip") == "numeric"


@pytest.mark.parametrize("function", ["kmeans_fit", "hdbscan_fit", "fuzzy_fit", "stream_fit", "subspace_fit"])
@pytest.mark.parametrize("name", ["id", "line"])
def test_identifier_beside_categories_is_an_error(con, function, name):
    con.execute(f"CREATE TABLE t AS SELECT i AS {name}, 'plan ' || i % 3 AS plan FROM range(300) _(i)")
    assert_query_fails(con, f"FROM {function}('t')", f'"{name}" (identifier)', "use mixture_fit")


def test_sequence_is_used_only_if_it_is_alone_and_not_named_like_a_key(con):
    con.execute("CREATE TABLE a AS SELECT i AS x FROM range(300) _(i); CREATE TABLE b AS SELECT x AS id FROM a")
    assert fetch_value(con, "SELECT list(n) FROM kmeans_fit('a', k := 1)") == [300]
    assert_query_fails(con, "FROM kmeans_fit('b', k := 1)", '"id" (identifier)')


@pytest.mark.parametrize("algorithm", ["mixture", "kmeans"])
@pytest.mark.parametrize("offset", [200, 10**6])
def test_skewed_groups_far_from_zero(con, rng, algorithm, offset):
    amounts = 100 * rng.lognormal(1.2 * TRUTH, 0.35)
    create_table(con, "t", {"truth": TRUTH, "x": offset + amounts, "y": rng.normal(5 * TRUTH)})
    con.execute(f"CREATE TABLE m AS FROM {algorithm}_fit('t', ['x', 'y'])")
    assert fetch_value(con, "SELECT adjusted_rand_index(truth, cluster) FROM cluster_predict('t', 'm')") > 0.97
    centers = sorted(fetch_value(con, "SELECT list(center[1]) FROM m"))
    assert np.array(centers) - offset == pytest.approx(100 * np.exp(1.2 * np.arange(3)), rel=0.1)


def test_unequal_groups_far_from_zero_stay_linear(con, rng):
    levels = rng.choice([1000, 1006, 1012], ROW_COUNT, p=[0.75, 0.17, 0.08])
    create_table(con, "t", {"x": rng.normal(levels)})
    query = "WITH m AS (FROM kmeans_fit('t', k := 3)) SELECT transform FROM cluster_columns('m')"
    assert fetch_value(con, query) == "standard"


def test_correlated_columns_do_not_hide_the_groups_of_another(con, rng):
    others = dict(zip("abc", rng.normal(size=ROW_COUNT) + rng.normal(size=(3, ROW_COUNT)), strict=True))
    create_table(con, "t", {"truth": TRUTH, "x": rng.normal(30 * TRUTH), **others})
    query = "SELECT adjusted_rand_index(truth, cluster) FROM mixture_cluster('t', ['x', 'a', 'b', 'c'])"
    assert fetch_value(con, query) == 1


@pytest.mark.parametrize(("k", "has_joint_groups"), [(3, True), (2, False)])
def test_one_column_decides_only_without_joint_groups(con, rng, k, has_joint_groups):
    batches, noise = rng.integers(2, size=ROW_COUNT), rng.normal(size=ROW_COUNT)
    answers = np.where(rng.random((3, ROW_COUNT)) < 0.6, TRUTH, rng.integers(3, size=(3, ROW_COUNT)))
    others = np.array(list("abc"))[answers] if has_joint_groups else noise + rng.normal(size=(3, ROW_COUNT))
    columns = {"x": rng.normal(30 * batches), **dict(zip("abc", others, strict=True))}
    create_table(con, "t", columns | {"expected": TRUTH if has_joint_groups else batches})
    con.execute(f"CREATE TABLE m AS FROM mixture_fit('t', {list(columns)}, {k})")
    agreement = fetch_value(con, "SELECT adjusted_rand_index(expected, cluster) FROM cluster_predict('t', 'm')")
    weight = fetch_value(con, "SELECT weight FROM cluster_columns('m') WHERE column_name = 'x'")
    assert (agreement > 0.5, weight) == (True, 0.2 if has_joint_groups else 1)


@pytest.mark.parametrize("algorithm", ["kmeans", "stream"])
def test_separate_groups_of_equal_width_keep_their_arithmetic_means(con, rng, algorithm):
    groups = [rng.normal(mean, 12, count) for mean, count in [(40, 900), (220, 800), (600, 300)]]
    create_table(con, "t", {"x": np.concatenate(groups)})
    centers = fetch_rows(con, f"SELECT center[1] FROM {algorithm}_fit('t', k := 3) ORDER BY 1")
    np.testing.assert_allclose(np.ravel(centers), [group.mean() for group in groups])
