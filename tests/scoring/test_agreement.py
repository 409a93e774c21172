import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from tests.support import create_table, fetch_rows

SCORE_EXPRESSIONS = "rand_index(a, b), adjusted_rand_index(a, b), nmi(a, b), purity(a, b)"


def compute_expected_scores(a, b):
    a, b = (np.array([repr(label) for label in labels]) for labels in (a, b))
    purity = metrics.cluster.contingency_matrix(a, b).max(0).sum() / len(a)
    reference_metrics = metrics.rand_score, metrics.adjusted_rand_score, metrics.normalized_mutual_info_score
    return pytest.approx((*(metric(a, b) for metric in reference_metrics), purity), abs=1e-12)


def test_groups_with_nulls_match_scikit_learn(con):
    random = np.random.default_rng(0)
    groups, a = random.integers(0, 40, 6000), random.integers(0, 5, 6000)
    b = np.where(random.random(6000) < groups / 40, a, random.integers(0, 8, 6000))
    create_table(con, "t", {"g": groups, "a": pa.array(a.astype(str), mask=a == 0), "b": pa.array(b, mask=b == 1)})
    assert fetch_rows(con, f"SELECT {SCORE_EXPRESSIONS} FROM t") == [compute_expected_scores(a, b)]
    assert fetch_rows(con, f"SELECT {SCORE_EXPRESSIONS} FROM t GROUP BY g ORDER BY g") == [
        compute_expected_scores(a[groups == g], b[groups == g]) for g in range(40)
    ]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1], [2]),
        ([1, 1, 1], [2, 2, 2]),
        ([1, 2, 3], [4, 5, 6]),
        ([1, 1, 1], [1, 2, 3]),
        ([1, 2, 3], [1, 1, 1]),
        ([0, 0, 1, 1], [0, 1, 0, 1]),
        ([None, None, None], [None, 0, 0]),
        (["NULL", None, "", ""], [1.5, 1.5, None, None]),
    ],
)
def test_degenerate_labelings_match_scikit_learn(con, a, b):
    create_table(con, "t", {"a": a, "b": b})
    assert fetch_rows(con, f"SELECT {SCORE_EXPRESSIONS} FROM t") == [compute_expected_scores(a, b)]


def test_many_cells_match_scikit_learn(con):
    """Equal labels are found by two stable sorts, which must stay stable on a long list."""
    a, b = np.random.default_rng(0).integers(0, 400, (2, 100_000))
    create_table(con, "t", {"a": a, "b": b})
    assert fetch_rows(con, f"SELECT {SCORE_EXPRESSIONS} FROM t") == [compute_expected_scores(a, b)]


def test_no_rows_give_null(con):
    assert fetch_rows(con, f"SELECT {SCORE_EXPRESSIONS} FROM (SELECT 1 AS a, 1 AS b) WHERE a = 2") == [(None,) * 4]


def test_pair_counts_do_not_overflow(con):
    a, b = np.arange(300_000) % 2, np.arange(300_000) % 4
    create_table(con, "t", {"a": a, "b": b})
    assert fetch_rows(con, "SELECT adjusted_rand_index(a, b) FROM t") == [
        (pytest.approx(metrics.adjusted_rand_score(a, b)),)
    ]


@pytest.mark.parametrize(
    "label",
    [
        "['a', 'B', 'A', 'b', NULL][i % 5 + 1] COLLATE nocase",
        "[['a', 'B', 'A', 'b', NULL][i % 5 + 1] COLLATE nocase]",
        "['é', 'e\u0301', 'E'][i % 3 + 1] COLLATE de",
        "['é', 'f', 'e\u0301'][i % 3 + 1] COLLATE nfc",
        "[INTERVAL 30 DAY, INTERVAL 1 DAY, INTERVAL 1 MONTH, INTERVAL 24 HOUR][i % 4 + 1]",
        "[1::VARIANT, '1'::VARIANT, 1.0::VARIANT, 2::VARIANT][i % 4 + 1]",
        "['0', '-0', 'nan', '-nan', NULL][i % 5 + 1]::DOUBLE",
        "[0, -1, 18446744073709551617][i % 3 + 1]::HUGEINT",
        "[[], NULL, [NULL], [0]][i % 4 + 1]",
    ],
)
def test_labels_are_equal_as_in_group_by(con, label):
    con.execute(f"CREATE TABLE t AS SELECT i, {label} AS a, i % 10 // 3 AS b FROM range(60) _(i)")
    groups = [indices for (indices,) in fetch_rows(con, "SELECT list(i) FROM t GROUP BY a")]
    a = [next(min(group) for group in groups if i in group) for i in range(60)]
    expected = compute_expected_scores(a, [i % 10 // 3 for i in range(60)])
    assert fetch_rows(con, f"SELECT {SCORE_EXPRESSIONS} FROM t") == [expected]
