import numpy as np
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows


def test_means_skip_non_finite_values(con):
    labels = np.repeat([1, 2, 3], 40)
    amounts = 1e9 + labels + np.random.default_rng(0).normal(size=120)
    amounts[[0, 50]] = np.nan, np.inf
    create_table(
        con, "t", {"cluster": labels, "amount": amounts, "flat": np.full(120, 0.1), "cluster_distance": amounts}
    )
    is_finite, expected = np.isfinite(amounts), []
    for label in (1, 2, 3):
        mean, overall = amounts[is_finite & (labels == label)].mean(), amounts[is_finite].mean()
        score = pytest.approx((mean - overall) / amounts[is_finite].std(), abs=1e-4)
        expected.append((label, 40, "amount", None, *(pytest.approx(x, abs=1e-4) for x in (mean, overall)), score))
        expected.append((label, 40, "flat", None, pytest.approx(0.1), pytest.approx(0.1), 0))
    assert fetch_rows(con, "FROM cluster_profile('t')") == expected


def test_categories_report_most_overrepresented_values(con):
    pets = ["it's", "it's", "NULL", "cat", None, "cat", "cat", "cat", "dog"]
    create_table(con, "t", {"Segment": ["a"] * 5 + [None] * 4, 'a "pet"': pets, "vec": [[1.0]] * 9})
    profile = """SELECT cluster, n, value, in_cluster, overall
        FROM cluster_profile('t', cluster_column := 'segment', top := {})"""
    expected = [
        ("a", 5, "it's", 0.5, 0.25),
        ("a", 5, "NULL", 0.25, 0.125),
        (None, 4, "cat", 0.75, 0.5),
        (None, 4, "dog", 0.25, 0.125),
    ]
    assert fetch_rows(con, profile.format(3)) == expected
    assert fetch_rows(con, profile.format(1)) == expected[::2]


def test_lists_are_profiled_by_position_or_by_item(con):
    vectors, baskets = [[1, 10], [3], None, [5, 40]], [["a", "b", "a"], ["a", None], [], ["b"]]
    create_table(con, "t", {"cluster": [1, 1, 2, 2], "vec": vectors, "basket": baskets})
    assert fetch_rows(con, "SELECT * EXCLUDE (score) FROM cluster_profile('t', ['vec', 'basket'])") == [
        (1, 2, "vec[1]", None, 2, 3),
        (1, 2, "vec[2]", None, 10, 25),
        (1, 2, "basket", "a", 1, 2 / 3),
        (2, 2, "vec[1]", None, 5, 3),
        (2, 2, "vec[2]", None, 40, 25),
        (2, 2, "basket", "b", 1, 2 / 3),
    ]


def test_result_is_independent_of_row_order(con):
    random = np.random.default_rng(0)
    create_table(con, "t", {"cluster": random.integers(20, size=3000), "x": random.standard_cauchy(3000)})
    con.execute("CREATE TABLE sorted AS FROM t ORDER BY x")
    assert fetch_rows(con, "FROM cluster_profile('t')") == fetch_rows(con, "FROM cluster_profile('sorted')")


def test_variance_overflow_is_rejected(con):
    create_table(con, "t", {"cluster": [1, 2], "x": [0, 1e300]})
    assert_query_fails(con, "FROM cluster_profile('t')", "cluster_profile: ", '"x" is too large')


def test_a_stream_is_read_once_and_columns_keep_the_order_given(con):
    create_table(con, "t", {"cluster": [1, 2], "x": [1, 3], "flag": [True, False]})
    reader = con.table("t").to_arrow_table().to_reader()  # noqa: F841
    actual = con.execute("SELECT attr, value, score FROM cluster_profile('reader', ['FLAG', 'x'])").fetchall()
    assert actual == [("flag", "true", 1), ("x", None, -1), ("flag", "false", 1), ("x", None, 1)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("['typo']", '"typo"'),
        ("['grid']", '"grid" is'),
        ("cluster_column := 'k'", '"k"'),
        ("top := 0", "top"),
        ("NULL", "besides"),
    ],
)
def test_invalid_arguments_are_rejected(con, arguments, cause):
    create_table(con, "t", {"cluster": [1], "vec": [[1.0]], "grid": [[[1.0]]]})
    assert_query_fails(con, f"FROM cluster_profile('t', {arguments})", "cluster_profile: ", cause)
