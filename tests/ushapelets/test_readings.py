"""Clusters follow the shape of a series, and not how it was recorded."""

import numpy as np
import pytest

from duckclust.core.ragged import Ragged
from duckclust.ushapelets.artifacts import MeasuredSeries
from duckclust.ushapelets.preprocessing import resample_to_length
from duckclust.ushapelets.series_set import SeriesSet
from duckclust.ushapelets.white_noise import has_one_shifted_shape
from tests.support import create_table, fetch_rows, fetch_value, get_data_path

TIMES = np.arange(240)
PROFILES = [(TIMES % 24 < 9) * 1.0, np.exp(-((TIMES % 24 - 12) ** 2) / 4), TIMES % 24 / 24]


def replace_slice(values, start, length, replacement):
    values = values.copy()
    values[start : start + length] = replacement
    return values


DEFECTS = {
    "sentinel": lambda x, i: replace_slice(x, i, 1, -9999),
    "sentinel_run": lambda x, i: replace_slice(x, i, 15, 32767),
    "glitch": lambda x, i: replace_slice(x, i, 2, 4321.5),
    "missing_outage": lambda x, i: replace_slice(x, i, 100, np.nan),
    "interpolated_outage": lambda x, i: replace_slice(x, i, 100, np.linspace(x[i], x[i + 99], 100)),
    "zero_outage": lambda x, i: replace_slice(x, i, 40, 0),
    "sparse_readings": lambda x, _: np.where(TIMES % 3, np.nan, x),
    "held_readings": lambda x, _: x[::2].repeat(2),
    "lower_rate": lambda x, _: x[::2],
    "shorter_record": lambda x, _: x[:72],
}


def create_meters(con, name, defect=lambda x, _: x, seed=0):
    """Creates 48 series of two daily profiles. Every third has the defect."""
    rng, truth = np.random.default_rng(seed), np.arange(48) % 2
    series = [10 + PROFILES[label] + rng.normal(0, 0.1, len(TIMES)) for label in truth]
    create_table(con, name, {"truth": truth, "series": [x if i % 3 else defect(x, i) for i, x in enumerate(series)]})


def compute_ari(con, call):
    return fetch_value(con, f"SELECT adjusted_rand_index(truth, coalesce(cluster, 0)) FROM {call}")


@pytest.mark.parametrize("k", ["2", "NULL"])
@pytest.mark.parametrize("defect", DEFECTS)
def test_defect_does_not_decide_the_clusters(con, defect, k):
    create_meters(con, "t", DEFECTS[defect])
    assert compute_ari(con, f"ushapelet_cluster('t', {k})") == 1


@pytest.mark.parametrize(
    ("training_defect", "defect"),
    [(None, "sentinel"), (None, "zero_outage"), (None, "interpolated_outage"), ("lower_rate", "lower_rate")],
)
def test_stored_model_ignores_defects_of_new_series(con, training_defect, defect):
    create_meters(con, "t", DEFECTS.get(training_defect, lambda x, _: x))
    create_meters(con, "new", DEFECTS[defect], seed=1)
    con.execute("CREATE TABLE m AS FROM ushapelet_fit('t', 2)")
    assert compute_ari(con, "cluster_predict('new', 'm')") == 1


def test_prototypes_have_no_sentinels(con):
    create_meters(con, "t")
    con.execute("UPDATE t SET series = [if(i = 5 + rowid, -9999, x) FOR x, i IN series]")
    assert fetch_value(con, "SELECT min(list_min(flatten(prototype))) FROM ushapelet_fit('t', 2)") > 9


@pytest.mark.parametrize("k", ["3", "NULL"])
def test_shapes_that_also_differ_in_length_keep_their_clusters(con, k):
    rng, truth = np.random.default_rng(0), np.arange(60) % 3
    series = [PROFILES[label][: 60 << label] + rng.normal(0, 0.1, 60 << label) for label in truth]
    create_table(con, "t", {"truth": truth, "series": series})
    assert compute_ari(con, f"ushapelet_cluster('t', {k})") == 1


NOISES = {
    "normal": lambda rng: rng.normal(size=(120, 48)),
    "few": lambda rng: rng.normal(size=(12, 200)),
    "counts": lambda rng: rng.poisson(2, (300, 24)),
    "random_walks": lambda rng: rng.normal(size=(80, 100)).cumsum(1),
    "one_shape": lambda rng: np.sin(np.arange(60) / 5) + rng.normal(0, 0.3, (80, 60)),
    "two_lengths": lambda rng: [rng.normal(size=40 + 200 * (i % 2)) for i in range(80)],
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_has_one_cluster(con, noise):
    create_table(con, "t", {"series": list(NOISES[noise](np.random.default_rng(0)))})
    assert fetch_value(con, "SELECT max(cluster) FROM ushapelet_cluster('t')") == 1


def generate_peaks(positions, widths=4):
    return 2 * np.exp(-(((np.arange(120) - positions) / widths) ** 2))


GROUPS = np.arange(150)[:, None] % 2
SHIFTED_SHAPES = {
    "peak": (1, lambda u: generate_peaks(15 + 90 * u)),
    "cycle": (1, lambda u: np.sin(np.arange(120) / 4 + 2 * np.pi * u)),
    "step": (1, lambda u: np.arange(120) > 20 + 80 * u),
    "two_positions": (2, lambda u: generate_peaks(35 + 30 * GROUPS + 15 * u)),
    "two_phases": (2, lambda u: np.sin(np.arange(120) / 4 + 2 * GROUPS + u)),
    "two_widths": (2, lambda u: generate_peaks(20 + 80 * u, 3 + 4 * GROUPS)),
}


@pytest.mark.parametrize("name", SHIFTED_SHAPES)
def test_position_divides_series_only_if_it_has_groups(con, name):
    (expected, generate_curves), rng = SHIFTED_SHAPES[name], np.random.default_rng(0)
    series = generate_curves(rng.random((150, 1))) + rng.normal(0, 0.2, (150, 120))
    series[:5, 30] = np.nan
    create_table(con, "t", {"series": list(series)})
    assert fetch_value(con, "SELECT max(cluster) FROM ushapelet_cluster('t')") == expected


def test_faint_shapes_at_random_positions_are_not_one_shape():
    rng = np.random.default_rng(0)
    series = generate_peaks(20 + 80 * rng.random((150, 1)), 1 + GROUPS / 4) / 4 + rng.normal(size=(150, 120))
    assert not has_one_shifted_shape(SeriesSet([Ragged.from_rows(series)]), GROUPS.ravel())


def test_min_k_divides_noise(con):
    create_table(con, "t", {"series": list(NOISES["normal"](np.random.default_rng(0)))})
    assert fetch_value(con, "SELECT max(cluster) FROM ushapelet_cluster('t', min_k := 2)") >= 2
    con.execute("CREATE TABLE m AS FROM ushapelet_fit('t')")
    assert fetch_rows(con, "SELECT k, is_selected FROM cluster_k_scores('m') ORDER BY score DESC")[0] == (1, True)


@pytest.mark.parametrize("name", ["Coffee", "Lightning2"])
def test_overlapping_real_classes_are_not_noise(con, name):
    assert fetch_value(con, f"SELECT max(cluster) FROM ushapelet_cluster('{get_data_path(f'ucr/{name}.parquet')}')") > 1


NOISE = np.random.default_rng(0).random(100)
mask_sentinels, mask_outages = MeasuredSeries.mask_sentinels, MeasuredSeries.mask_outages


@pytest.mark.parametrize(
    ("mask", "values", "expected"),
    [
        (mask_sentinels, replace_slice(NOISE, 3, 3, [-9999, np.float32(-999.9), 9999]), [3, 4, 5]),
        (mask_sentinels, replace_slice(NOISE, 0, 60, -999), [*range(60)]),
        (mask_sentinels, replace_slice(NOISE, 99, 1, 1e30), [99]),
        (mask_sentinels, replace_slice(900 + 98 * NOISE, 3, 1, 999), []),
        (mask_sentinels, replace_slice(NOISE, 3, 1, 20), []),
        (mask_sentinels, replace_slice(NOISE, 3, 3, 1000), []),
        (mask_sentinels, replace_slice(np.zeros(100), 3, 1, 500), []),
        (mask_outages, replace_slice(NOISE, 90, 10, 0), [*range(90, 100)]),
        (mask_outages, replace_slice(NOISE, 0, 20, np.linspace(2, 3, 20, dtype=np.float32)), [*range(20)]),
        (mask_outages, replace_slice(NOISE, 50, 7, 0), []),
        (mask_outages, np.abs(np.arange(100.0) - 50), []),
        (mask_outages, 1e9 + np.sin(np.arange(100) / 9), []),
    ],
)
def test_only_artifacts_are_masked(mask, values, expected):
    masked = mask(MeasuredSeries.from_series(Ragged.from_rows([np.empty(0), values, np.ones(1)]))).series.get_row(1)
    assert np.flatnonzero(masked != values).tolist() == expected


def test_reading_count_omits_missing_interpolated_and_held_values():
    rows = [
        NOISE,
        np.where(NOISE < 0.5, NOISE, np.nan),
        NOISE.repeat(3),
        np.interp(np.arange(199) / 2, range(100), NOISE),
    ]
    counts = MeasuredSeries.from_series(Ragged.from_rows(rows)).count_readings()
    assert counts.tolist() == [100, (NOISE < 0.5).sum(), 100, 100]


@pytest.mark.parametrize("length", [30, 100, 170])
def test_resampling_equals_numpy_interpolation(length):
    expected = np.interp(np.arange(length) * 100 / length, range(100), NOISE)
    assert resample_to_length(Ragged.from_rows([NOISE]), length).values == pytest.approx(expected)
