from collections import Counter

import numpy as np
import pytest

from duckclust.fuzzy import update_cycle
from duckclust.fuzzy.change_criteria import meets_change_conditions
from duckclust.fuzzy.class_summaries import MAX_FEATURES_PER_CLASS
from tests.fuzzy.scenarios import (
    CONFIGS,
    PAPER_CENTERS,
    find_nearest_clusters,
    fit_model,
    generate_blobs,
    run_paper_cycles,
    run_scenario,
    store_points,
    sum_event_counts,
    update_model,
)
from tests.support import assert_query_fails, fetch_rows, fetch_value


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def fitted_con(con, random):
    """A connection whose table m models the paper's classes, numbered in the paper's order."""
    fit_model(con, generate_blobs(random, PAPER_CENTERS, [203, 202, 201, 200], 2), "k := 4")
    return con


def fetch_center(con, cluster):
    return np.array(fetch_value(con, f"SELECT center FROM m WHERE cluster = {cluster}"))


def fetch_model_rows(con):
    return fetch_rows(con, "FROM m ORDER BY cluster")


@pytest.mark.parametrize("arguments", ["", "alpha := 0.2, beta := 0.2"])
def test_papers_cycles_move_create_and_eliminate(con, arguments):
    assert run_paper_cycles(con, arguments) == [
        ["moved"] * 3 + ["unchanged"],
        ["unchanged"] * 4 + ["created"],
        ["moved"] * 3 + ["eliminated", "moved"],
    ]
    assert fetch_rows(con, "SELECT age FROM m ORDER BY cluster") == [(4,), (4,), (4,), (2,)]


def test_papers_refit_creates_the_fifth_class(con):
    _, second, third = run_paper_cycles(con, "alpha := 0.2, beta := 0.2, strength := 0.5")
    assert (second[4:], third[3]) == (["created"], "eliminated")
    assert fetch_center(con, 5) == pytest.approx([45, 15], abs=0.5)


def test_move_follows_the_papers_formula(fitted_con, random):
    def compute_assigned_memberships(points, centers):
        inverse = 1 / ((points[:, None] - centers) ** 2).sum(2)
        memberships = inverse / inverse.sum(1, keepdims=True)
        return memberships * (memberships == memberships.max(1, keepdims=True))

    centers = np.array([fetch_center(fitted_con, c) for c in range(1, 5)])
    old_weights = compute_assigned_memberships(
        np.array(fetch_value(fitted_con, "SELECT list(vec) FROM t")), centers
    ).sum(0)
    batch = generate_blobs(random, PAPER_CENTERS + np.array([1, 0]), 100, 2)
    new_memberships = compute_assigned_memberships(batch, centers)
    update_model(fitted_con, batch, "alpha := 0.05")
    fractions = (new_memberships.sum(0) / (old_weights + new_memberships.sum(0)))[:, None]
    targets = new_memberships.T**2 @ batch / (new_memberships**2).sum(0)[:, None]
    assert np.array([fetch_center(fitted_con, c) for c in range(1, 5)]) == pytest.approx(
        (1 - fractions) * centers + fractions * targets
    )


def test_papers_conditions_miss_a_group_to_one_side(random):
    def compute_flagged_fraction(group_center, alpha):
        return meets_change_conditions(generate_blobs(random, [group_center], 500, 2), PAPER_CENTERS, 2.0, alpha).mean()

    assert [compute_flagged_fraction([8, 55], alpha) for alpha in (0.2, 1)] == [0, 1]
    assert [compute_flagged_fraction([45, 15], alpha) for alpha in (0.05, 0.2)] == [0, 1]


@pytest.mark.parametrize("group_center", [[8, 55], [45, 15], [-15, 15], [28, 8], [1e6, -1e6]])
def test_new_group_is_detected_in_any_direction(fitted_con, random, group_center):
    events = update_model(fitted_con, generate_blobs(random, [*PAPER_CENTERS, group_center], [200] * 4 + [40], 2))
    assert events == {1: "moved", 2: "moved", 3: "moved", 4: "moved", 5: "created"}
    assert fetch_center(fitted_con, 5) == pytest.approx(group_center, abs=1)
    assert fetch_center(fitted_con, 2) == pytest.approx(PAPER_CENTERS[1], abs=0.4)


def test_beta_is_the_minimum_changed_fraction_for_creation(fitted_con, random):
    for beta, count in [(0.3, 4), (0.1, 5)]:
        batch = generate_blobs(random, [*PAPER_CENTERS, [50, 50 * count]], 100, 2)
        assert len(update_model(fitted_con, batch, f"beta := {beta}")) == count


def test_new_group_over_the_class_limit_is_rejected(fitted_con, random, monkeypatch):
    monkeypatch.setattr(update_cycle, "MAX_CLASSES", 4)
    store_points(fitted_con, batch := generate_blobs(random, [*PAPER_CENTERS, [45, 15]], 100, 2))
    assert_query_fails(fitted_con, "FROM fuzzy_update('t', 'm')", "fuzzy_update: ", "5 classes", "beta := 1")
    assert len(update_model(fitted_con, batch, "beta := 1")) == 4


def test_one_cycle_adds_two_classes_to_a_single_class(con, random):
    fit_model(con, generate_blobs(random, [[0, 0]], 100), "k := 1")
    batch = generate_blobs(random, [[0, 0], [20, 0], [0, 20]], 50)
    assert update_model(con, batch) == {1: "moved", 2: "created", 3: "created"}


def test_outliers_do_not_prevent_elimination_and_cluster_numbers_are_not_reused(fitted_con, random):
    events = [
        update_model(fitted_con, generate_blobs(random, PAPER_CENTERS, [200, 200, 200, 2], 2))[4] for _ in range(3)
    ]
    assert events == ["unchanged", "unchanged", "eliminated"]
    assert update_model(fitted_con, generate_blobs(random, PAPER_CENTERS, 200, 2))[5] == "created"
    store_points(fitted_con, PAPER_CENTERS)
    assert fetch_rows(fitted_con, "SELECT cluster FROM cluster_predict('t', 'm')") == [(1,), (2,), (3,), (5,)]
    assert fetch_value(fitted_con, "SELECT DISTINCT map_keys(memberships) FROM fuzzy_memberships('t', 'm')") == [
        1,
        2,
        3,
        5,
    ]
    assert fetch_value(fitted_con, "SELECT list(cycle) FROM fuzzy_history('m') WHERE cluster = 4") == [0, 1, 2, 3]


def test_idle_cycles_must_be_consecutive(fitted_con, random):
    counts = [0, 200, 0, 0]
    events = [
        update_model(fitted_con, generate_blobs(random, PAPER_CENTERS, [200] * 3 + [n], 2), "idle_cycles := 2")[4]
        for n in counts
    ]
    assert events == ["unchanged", "moved", "unchanged", "eliminated"]


@pytest.mark.parametrize(("decay", "expected"), [(0, 1.5), (0.9, 2.9)])
def test_decay_reduces_the_lag_of_centers(con, random, decay, expected):
    customers = generate_blobs(random, [[0, 0], [0, 40]], [301, 300], 2)
    fit_model(con, customers, "k := 2")
    start = fetch_center(con, 1)[0]
    for month in (1, 2, 3):
        update_model(con, customers + np.array([month, 0]), f"decay := {decay}")
    assert fetch_center(con, 1)[0] - start == pytest.approx(expected, abs=0.05)


def test_repeated_empty_and_unusable_batches_change_nothing(fitted_con, random):
    first_rows = np.array(fetch_value(fitted_con, "SELECT list(vec) FROM t"))
    batches = [generate_blobs(random, PAPER_CENTERS, 50, 2) for _ in range(2)]
    for batch in batches:
        update_model(fitted_con, batch)
    before = fetch_model_rows(fitted_con)
    for batch in [*batches, batches[0][::-1].copy(), first_rows, np.empty((0, 2)), np.full((3, 2), np.nan)]:
        update_model(fitted_con, batch)
        assert fetch_model_rows(fitted_con) == before


def test_update_is_the_same_from_parquet_in_any_order(fitted_con, random, tmp_path):
    store_points(fitted_con, generate_blobs(random, [*PAPER_CENTERS, [45, 15]], 15_000, 2))
    expected = fetch_rows(fitted_con, "FROM fuzzy_update('t', 'm')")
    assert sum(n for _, n, *_ in expected) == 75_806
    fitted_con.execute(f"COPY (FROM m ORDER BY cluster DESC) TO '{tmp_path}/m.parquet'")
    fitted_con.execute("SET threads = 5; CREATE OR REPLACE TABLE t AS FROM t ORDER BY vec")
    assert fetch_rows(fitted_con, f"FROM fuzzy_update('t', '{tmp_path}/m.parquet')") == expected


def test_fifty_stationary_cycles_change_no_class_and_only_the_history_grows(con):
    counts = run_scenario(con, 1, with_changes=False, cycle_count=50)
    assert counts["creation", "false_positive"] == counts["elimination", "false_positive"] == 0
    assert fetch_rows(con, "SELECT DISTINCT len(memory), len(history) FROM m") == [(MAX_FEATURES_PER_CLASS, 51)]


def test_tiny_batches_neither_create_nor_eliminate(fitted_con, random):
    for _ in range(15):
        update_model(fitted_con, generate_blobs(random, PAPER_CENTERS[random.integers(0, 4, 2)], 1, 2))
    assert find_nearest_clusters(fitted_con, PAPER_CENTERS) == [1, 2, 3, 4]
    assert fetch_value(fitted_con, "SELECT count(*) FROM m") == 4


def test_planted_events_are_detected(con):
    counts = sum((run_scenario(con, seed, config) for seed, config in enumerate(CONFIGS.values())), Counter())
    planted, detected, false_positives = sum_event_counts(counts)
    assert detected >= 0.9 * planted > 30
    assert false_positives <= 0.05 * planted


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("'other', 'm'", 'no column "vec"'),
        ("'wider', 'm'", "list of 3 numbers where 2 are expected"),
        ("'huge', 'm'", "too large"),
        ("'t', 'kmeans_model'", "needs a fuzzy model"),
        ("'t', 'none'", "no rows"),
        ("'t', 'edited'", "damaged"),
        ("'t', 'truncated'", '"counted" was edited'),
        ("'t', 'm', repeats := 'never'", "repeats must be one of"),
        ("'t', 'm', alpha := 2", "alpha must be at most 1"),
        ("'t', 'm', beta := -1", "beta must be at least 0"),
        ("'t', 'm', decay := 'fast'", "decay must be a number"),
        ("'t', 'm', idle_cycles := 0", "idle_cycles must be at least 1"),
    ],
)
def test_invalid_input_is_rejected_and_the_model_is_unchanged(fitted_con, call, message):
    tables = {
        "other": "SELECT 1 AS x",
        "wider": "SELECT [1, 2, 3] AS vec",
        "huge": "SELECT [1e300, 0] AS vec",
        "kmeans_model": "FROM kmeans_fit('t', k := 2)",
        "none": "FROM m LIMIT 0",
        "truncated": "SELECT * REPLACE (counted[:99] AS counted) FROM m",
        "edited": "SELECT * REPLACE (memory[2:] AS memory) FROM m",
    }
    fitted_con.execute(
        ";".join(f"CREATE VIEW {name} AS {sql}" for name, sql in tables.items() if name in call) or "SELECT 1"
    )
    before = fetch_model_rows(fitted_con)
    assert_query_fails(fitted_con, f"CREATE OR REPLACE TABLE m AS FROM fuzzy_update({call})", "fuzzy_update: ", message)
    assert fetch_model_rows(fitted_con) == before
