from datetime import timedelta

import numpy as np
import pytest
from scipy.stats import kstest

from benchmarks.series_faults import FAULTS, is_located, plant_fault
from duckclust.ushapelets.window_join import WindowJoin
from tests.stored.test_stored import load_stored_tables
from tests.support import assert_query_fails, connect, create_table, fetch_rows, fetch_value

RESULT = "anomaly_start, anomaly_length, anomaly_score"


def generate_cycles(count, seed, lengths=(120,)):
    """Returns noisy sines and sawtooth waves, of any phase, level and scale."""
    rng, series = np.random.default_rng(seed), []
    for index in range(count):
        phases = (np.arange(rng.choice(lengths)) / 24 + rng.random()) % 1
        curve = (np.sin(2 * np.pi * phases), 2 * phases)[index % 2] + rng.normal(0, 0.05, len(phases))
        series.append(100 * rng.random() + curve * rng.uniform(1, 9))
    return series


def fit_model(con, columns, arguments="r := 50"):
    create_table(con, "training", columns)
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM ushapelet_fit('training', 2, {arguments})")


def find_anomalies(con, series):
    """Returns the zero-based starts, the lengths and the scores."""
    create_table(con, "t", {"series": series})
    starts, lengths, scores = np.array(fetch_rows(con, f"SELECT {RESULT} FROM ushapelet_anomalies('t', 'm')"), float).T
    return starts - 1, lengths, scores


def plant_faults(series, faults):
    rng = np.random.default_rng(0)
    planted = [plant_fault(values, faults[index % len(faults)], rng) for index, values in enumerate(series)]
    faulty, starts, lengths = zip(*planted, strict=True)
    return list(faulty), np.array(starts), np.array(lengths)


@pytest.fixture(scope="module")
def fitted():
    with connect() as con:
        fit_model(con, {"series": generate_cycles(300, 0)})
        yield con


def test_join_equals_its_definition():
    rng = np.random.default_rng(0)
    examples, queries = rng.normal(size=(7, 40)), rng.normal(size=(3, 50))
    examples[2, 5] = queries[1, 20] = np.nan

    def list_windows(values, stride):
        means = [values[start : start + 16].reshape(8, 2).mean(1) for start in range(0, len(values) - 15, stride)]
        return np.array([window - window.mean() for window in means])

    references = [list_windows(values, 1) for values in examples]
    typical_energy = np.nanmedian(np.square(references).sum(2)) + 1e-3
    actual = WindowJoin.from_examples(examples, 2, 8).compute_distances(queries, np.array([-1, 0, 6]))
    for row, excluded in enumerate([-1, 0, 6]):
        for index, query in enumerate(list_windows(queries[row], 4)):
            squares = [np.square(r - query).sum(1) / (1 + np.square(r).sum(1) / typical_energy) for r in references]
            nearest = np.sort([np.fmin.reduce(values) for i, values in enumerate(squares) if i != excluded])
            assert actual[row, index] == pytest.approx(np.sqrt(nearest[1]), rel=1e-4, nan_ok=True)


def test_abandoning_windows_keeps_the_highest_ratio():
    rng = np.random.default_rng(0)
    join, queries = WindowJoin.from_examples(rng.normal(size=(30, 60)), 1, 8), rng.normal(size=(50, 60))
    queries[3, 10], queries[4] = np.nan, np.nan
    exact = join.compute_distances(queries, np.full(50, -1))
    factors = rng.uniform(0.8, 1.2, exact.shape[1])
    bounds = join.compute_distances(queries, np.full(50, -1), lambda distances: distances * factors)
    np.testing.assert_array_equal(np.fmax.reduce(bounds * factors, 1), np.fmax.reduce(exact * factors, 1))
    assert not (bounds < exact).any() and (bounds > exact).mean() > 0.2


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_located(fitted, fault):
    faulty, *faults = plant_faults(generate_cycles(60, 1), [fault])
    starts, lengths, scores = find_anomalies(fitted, faulty)
    assert is_located(starts, lengths, *faults).mean() >= 0.95
    assert np.mean(scores > 0.95) >= 0.95
    assert lengths.max() <= 30
    assert len(set(scores)) == 60


@pytest.mark.parametrize("seed", [0, 2], ids=["fitted", "new"])
def test_normal_series_have_uniform_scores(fitted, seed):
    assert kstest(find_anomalies(fitted, generate_cycles(300, seed))[2], "uniform").statistic < 0.12


@pytest.mark.parametrize("arguments", ["r := 50", "method := 'random', r := 20, max_shapelets := 2"])
def test_faults_among_the_fitted_series_rank_first_despite_gaps_and_lengths(con, arguments):
    series, rng = generate_cycles(120, 0, (90, 120, 200)), np.random.default_rng(1)
    series[:12], *faults = plant_faults(series[:12], FAULTS)
    for values in series[::3]:
        values[rng.integers(len(values), size=3)] = np.nan
    for values in series[13::10]:
        values[40:60] = np.nan
    fit_model(con, {"series": series}, arguments)
    starts, lengths, scores = find_anomalies(con, series)
    assert is_located(starts[:12], lengths[:12], *faults).all()
    assert scores[:12].min() > 0.85


def test_usual_shape_at_an_unusual_time_is_located(con):
    rng, hours = np.random.default_rng(0), np.arange(96) / 4
    series = [np.exp(-((hours - rng.normal(19, 0.3)) ** 2)) + rng.normal(0, 0.03, 96) for _ in range(80)]
    fit_model(con, {"series": series[:60]})
    starts, lengths, scores = find_anomalies(con, [values + np.exp(-((hours - 4) ** 2)) for values in series[60:]])
    assert is_located(starts, lengths, 10, 12).all()
    assert scores.min() > 0.95


def test_result_names_the_channel_and_the_time(con):
    x, y = generate_cycles(40, 0), generate_cycles(40, 1, (70,))
    fit_model(con, {"x": x, "y": y}, "series := ['x', 'y'], r := 50")
    x[0][100] = y[1][30] = -9999
    create_table(con, "t", {"Y": y[:2], "x": x[:2]})
    result = con.sql("""WITH timed AS (SELECT *, TIMESTAMP '2026-01-01' AS start_time, INTERVAL 1 HOUR AS step FROM t)
        SELECT * EXCLUDE (x, y, step) FROM ushapelet_anomalies('timed', 'm')""")
    for (start_time, start, length, _, channel, time), (expected, index) in zip(
        result.fetchall(), [("x", 101), ("Y", 31)], strict=True
    ):
        assert (channel, time) == (expected, start_time + timedelta(hours=start - 1))
        assert start <= index < start + length


def test_result_is_independent_of_other_rows_and_of_scale(fitted):
    series = generate_cycles(30, 3, (50, 119, 120, 300))
    expected = np.array(find_anomalies(fitted, series))
    np.testing.assert_array_equal(np.array(find_anomalies(fitted, series[::-4])), expected[:, ::-4])
    np.testing.assert_allclose(find_anomalies(fitted, [1e200 * (values - 7) for values in series]), expected, atol=1e-3)


def test_series_without_a_window_get_null(fitted):
    unusable = [None, [], [1.0], [np.nan] * 50, [np.inf, 1, np.nan, np.nan, np.nan, 2]]
    results = np.array(find_anomalies(fitted, [*unusable, [5.0] * 120]))
    assert np.isnan(results[:, :-1]).all()
    assert results[2, -1] > 0.99
    query = (
        "WITH e AS (FROM m LIMIT 0) SELECT count(*) - count(anomaly_score) FROM ushapelet_anomalies('training', 'e')"
    )
    assert fetch_value(fitted, query) == 300


@pytest.mark.parametrize(
    ("source", "model", "message"),
    [
        ("SELECT *, 1 AS anomaly_score FROM training", "FROM m", "RENAME (anomaly_score"),
        ("SELECT 1 AS id", "FROM m", 'no column "series"'),
        ("SELECT range(100001) AS series", "FROM m", "limit is 100,000"),
        ("FROM training", "FROM kmeans_fit('training', 'series', 1)", "needs a ushapelet model"),
        ("FROM training LIMIT 3", "FROM ushapelet_fit('a', 1, r := 20)", "has 3 series, and 4 are needed"),
    ],
)
def test_invalid_input_is_rejected(fitted, source, model, message):
    query = f"WITH a AS ({source}), b AS ({model}) SELECT max(anomaly_start) FROM ushapelet_anomalies('a', 'b')"
    assert_query_fails(fitted, query, "ushapelet_anomalies: ", message)


def test_format1_model_must_be_fitted_again(con):
    load_stored_tables(con, "format1/ushapelet")
    assert_query_fails(con, "FROM ushapelet_anomalies('source', 'model')", "run ushapelet_fit again")


def test_spikes_that_all_series_have_are_usual(con):
    rng, series = np.random.default_rng(0), generate_cycles(120, 0)
    for values in series:
        values[rng.integers(120)] += 500 * values.std()
    fit_model(con, {"series": series[:60]})
    assert 0.25 < np.median(find_anomalies(con, series[60:])[2]) < 0.75
