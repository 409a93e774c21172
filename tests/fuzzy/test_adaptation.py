"""Stationary data changes nothing; converging classes, small groups and untypical first batches do."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from tests.fuzzy.scenarios import fit_model, generate_blobs, store_points, update_model
from tests.support import fetch_rows, fetch_value


@pytest.fixture
def random():
    return np.random.default_rng(0)


def pad_centers(centers, dimension_count):
    return np.pad(np.array(centers, float), [(0, 0), (0, dimension_count - len(centers[0]))])


def fetch_centers(con):
    return np.array(fetch_value(con, "SELECT list(center ORDER BY cluster) FROM m"))


def fetch_header(con):
    return json.loads(fetch_value(con, "SELECT model FROM m LIMIT 1"))


def fetch_later_events(con):
    return {event for (event,) in fetch_rows(con, "SELECT event FROM fuzzy_history('m') WHERE cycle > 0")}


@pytest.mark.parametrize(
    ("dimension_count", "distance", "decay"), [(2, 2, 0), (2, 3, 0), (2, 3, 0.2), (12, 4, 0), (30, 5, 0)]
)
def test_fifty_stationary_cycles_match_the_fit_on_all_rows(con, random, dimension_count, distance, decay):
    centers = distance * pad_centers([[0, 0], [1, 0], [0, 1.2]], dimension_count)
    batches = [generate_blobs(random, centers, [500, 250, 120]) for _ in range(51)]
    fit_model(con, batches[0], "k := 3")
    start, m = fetch_centers(con), fetch_header(con)["settings"]["m"]
    for batch in batches[1:]:
        update_model(con, batch, f"decay := {decay}")
    assert fetch_later_events(con) == {"moved"}
    actual = fetch_centers(con)
    fit_model(con, np.vstack(batches), f"m := {m}, start := {start.tolist()}")
    assert cdist(actual, fetch_centers(con)).min(1).max() < 0.15


@pytest.mark.parametrize("dimension_count", [1, 2, 20])
@pytest.mark.parametrize(("sizes", "moving_fraction"), [([200, 200], 0.5), ([400, 80], 1), ([80, 400], 1)])
def test_converging_classes_merge_and_keep_every_row(con, random, dimension_count, sizes, moving_fraction):
    def generate_batch(distance):
        centers = [[(1 - moving_fraction) * (12 - distance)], [12 - moving_fraction * (12 - distance)], [-30]]
        return generate_blobs(random, pad_centers(centers, dimension_count), [*sizes, 60])

    fit_model(con, generate_batch(12), "k := 3")
    for distance in (distances := [10, 8, 6, 4, 2, 0, 0, 0, 0]):
        update_model(con, generate_batch(distance))
    [(cycle, cluster, successor)] = fetch_rows(
        con, "SELECT cycle, cluster, merged_into FROM fuzzy_history('m') WHERE event = 'merged'"
    )
    assert distances[cycle - 1] <= 2
    assert {cluster, successor} == {1, 2}
    assert fetch_rows(con, "SELECT cluster, n FROM m") == [(successor, 10 * sum(sizes)), (3, 600)]


def test_classes_that_stop_short_of_each_other_do_not_merge(con, random):
    fit_model(con, generate_blobs(random, [[0, 0], [12, 0]], 200), "k := 2")
    for distance in [10, 8, 6, *[4] * 12]:
        update_model(con, generate_blobs(random, [[0, 0], [distance, 0]], 200))
    assert fetch_later_events(con) == {"moved"}


@pytest.mark.parametrize("row_count", [40, 400])
def test_parts_of_one_stationary_group_do_not_merge(con, random, row_count):
    fit_model(con, random.normal(size=(row_count, 2)), "k := 3")
    for _ in range(25):
        update_model(con, random.normal(size=(row_count, 2)))
    assert "merged" not in fetch_later_events(con)


@pytest.mark.parametrize(
    ("dimension_count", "distance", "size", "deviation"),
    [(2, 30, 10, 1), (2, 9, 40, 1), (20, 15, 20, 1), (2, 60, 20, 3), (3, 1e7, 10, 1)],
)
def test_small_far_group_becomes_a_class_and_stays(con, random, dimension_count, distance, size, deviation):
    centers = pad_centers([[0, 0], [10, 0], [0, distance]], dimension_count)
    fit_model(con, generate_blobs(random, centers[:2], 1000), "k := 2")
    for _ in range(5):
        outliers = random.uniform(-80, 80, (30, dimension_count))
        update_model(con, np.vstack([generate_blobs(random, centers, [5000, 5000, size], [1, 1, deviation]), outliers]))
    assert fetch_rows(con, "SELECT cycle, event FROM fuzzy_history('m') WHERE cluster > 2") == [
        (1, "created"),
        *((cycle, "moved") for cycle in range(2, 6)),
    ]
    assert fetch_centers(con)[2] == pytest.approx(centers[2], abs=0.6 * deviation)


@pytest.mark.parametrize("dimension_count", [1, 2, 10])
@pytest.mark.parametrize("noise", ["student", "lognormal", "uniform"])
def test_tails_and_scattered_outliers_create_no_class(con, random, dimension_count, noise):
    def generate_batch(outlier_count):
        shape = 10_000, dimension_count
        points = random.lognormal(size=shape) if noise == "lognormal" else random.standard_t(2.5, shape)
        points[::2, 0] += 40
        return np.vstack([points, random.uniform(-300, 300, (outlier_count * (noise == "uniform"), dimension_count))])

    fit_model(con, generate_batch(0), "k := 2")
    for _ in range(6):
        update_model(con, generate_batch(100))
    assert fetch_later_events(con) == {"moved"}


def generate_customers(random, count, spend_deviation=1000.0, spend_mean=5000.0):
    """Returns two groups that differ only in column 0."""
    return generate_blobs(random, [[0, 0], [10, 0]], count) * [1, spend_deviation] + [0, spend_mean]


@pytest.mark.parametrize(
    ("first_count", "first_deviation", "first_mean", "later_deviation"),
    [
        (1, 1000, 5000, 1000),
        (3, 1000, 5000, 1000),
        (200, 0, 5000, 1000),
        (200, 0, 4000, 1000),
        (200, 0, 5000, 0.001),
        (2000, 10, 5000, 1000),
        (200, 200, 5000, 1000),
    ],
)
def test_untypical_first_batch_is_corrected(con, random, first_count, first_deviation, first_mean, later_deviation):
    first = generate_customers(random, first_count, first_deviation, first_mean)
    fit_model(con, first, f"start := [[0, {first_mean}], [10, {first_mean}]]", as_list=False)
    for _ in range(5):
        update_model(con, generate_customers(random, 200, later_deviation), as_list=False)
    assert fetch_later_events(con) == {"moved"}
    header = fetch_header(con)
    divisors = np.array(header["scale"]["spread"])
    weights = fetch_value(con, "SELECT list(weight ORDER BY column_name) FROM cluster_columns('m')")
    assert np.abs(np.log(divisors * weights / [5.1, later_deviation])).max() < np.log(2)
    assert np.abs(np.log(divisors * header["deviations"] / [1, later_deviation])).max() < np.log(2)
    store_points(con, generate_customers(random, 200, later_deviation), as_list=False)
    labels, scores = zip(*fetch_rows(con, "SELECT cluster, outlier_score FROM cluster_predict('t', 'm')"), strict=True)
    assert adjusted_rand_score(np.repeat([0, 1], 200), labels) > 0.95
    assert np.mean(scores) == pytest.approx(0.5, abs=0.1)


def test_scale_none_is_kept_while_deviations_adapt(con, random):
    fit_model(con, generate_customers(random, 200, 0), "k := 2, scale := 'none'", as_list=False)
    for _ in range(3):
        update_model(con, generate_customers(random, 200, 2), as_list=False)
    assert fetch_header(con)["scale"]["spread"] == [1, 1]
    assert fetch_header(con)["deviations"] == pytest.approx([1, 2], rel=0.2)


def test_far_group_and_outlier_do_not_change_the_scale(con, random):
    fit_model(con, generate_customers(random, 200), "k := 2", as_list=False)
    expected = fetch_header(con)["scale"]
    far_group = generate_customers(random, 200)[:200] + np.array([1e4, 0])
    update_model(con, np.vstack([generate_customers(random, 200), far_group, [[0, 1e12]]]), as_list=False)
    assert fetch_header(con)["scale"] == expected
    assert len(fetch_centers(con)) == 3
