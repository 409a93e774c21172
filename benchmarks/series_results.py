"""`ushapelet_anomalies` against stumpy's matrix profile, on series with planted faults."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.stats import kstest
lazy import stumpy

from benchmarks.harness import DATA_DIRECTORY, connect, measure_query_seconds, print_table, run_benchmarks
from benchmarks.series_faults import FAULTS, is_located, plant_fault
from duckclust.arrow.conversion import to_float64_lists

MAX_TRAINING_SERIES = 300
SERIES_PER_FAULT = 40
PEER_SERIES_PER_FAULT = 2  # stumpy's joins are too slow for all of them.
PEER_REFERENCE_POINTS = 5000  # As many as each of our joins has reference windows.


def generate_synthetic_sets():
    """Yields named sets: series with a cycle at a random phase, and daily curves."""
    rng = np.random.default_rng(0)
    for length, period in [(168, 24), (500, 50), (3000, 100)]:
        phases = (np.arange(length) / period + rng.random((200, 1))) % 1
        shapes = [np.sin(2 * np.pi * phases), 2 * phases, 2 * np.exp(-50 * (phases - 0.5) ** 2)]
        yield f"cycles of {length}", np.choose(np.arange(200)[:, None] % 3, shapes) + rng.normal(0, 0.1, phases.shape)
    hours = np.arange(96) / 4 + rng.normal(0, 0.5, (400, 1))
    homes, offices = np.exp(-((hours - 7) ** 2)) + 2 * np.exp(-((hours - 19) ** 2) / 4), np.abs(hours - 13) < 5
    yield "daily curves", np.where(np.arange(400)[:, None] % 2, homes, offices) + rng.normal(0, 0.05, hours.shape)


def read_sets(directory):
    for path in sorted((DATA_DIRECTORY / directory).glob("*.parquet")):
        table = pq.read_table(path)
        yield path.stem, to_float64_lists(table["series"].combine_chunks()).to_rows()


def list_groups():
    return {"Synthetic": generate_synthetic_sets(), "ucr": read_sets("ucr"), "ucr_more": read_sets("ucr_more")}


def split_and_plant(series, count):
    """Returns the training series, the other series, and `count` of those with each fault, as columns."""
    rng = np.random.default_rng(0)
    series = [series[index] for index in rng.permutation(len(series))]
    training, normal = series[: min(len(series) // 2, MAX_TRAINING_SERIES)], series[len(series) // 2 :][:300]
    faulty, starts, lengths = zip(
        *(plant_fault(row, fault, rng) for fault in FAULTS for row in normal[:count]), strict=True
    )
    return training, normal, faulty, np.array(starts), np.array(lengths)


def store_series(con, name, series):
    con.register("arrow_input", pa.table({"series": list(series)}))
    con.execute(f"CREATE OR REPLACE TABLE {name} AS FROM arrow_input")


def fit_model(con, training):
    store_series(con, "training", training)
    con.execute("CREATE OR REPLACE TABLE m AS FROM ushapelet_fit('training', k := 2, r := 100)")


def find_anomalies(con, series):
    """Returns the zero-based starts, the lengths and the scores."""
    store_series(con, "source", series)
    query = "SELECT anomaly_start - 1, anomaly_length, anomaly_score FROM ushapelet_anomalies('source', 'm')"
    return np.array(con.sql(query).fetchall(), float).T


def benchmark_accuracy():
    """The fraction of faults located, and the Kolmogorov-Smirnov distance of unseen normal series' scores."""
    con, rows = connect(), []
    for group, sets in list_groups().items():
        results = []
        for name, series in sets:
            training, normal, faulty, *faults = split_and_plant(series, SERIES_PER_FAULT)
            fit_model(con, training)
            starts, lengths, scores = find_anomalies(con, faulty)
            located = is_located(starts, lengths, *faults).reshape(len(FAULTS), -1).mean(1)
            normal_scores = find_anomalies(con, normal)[2]
            calibration = [np.mean(normal_scores > 0.9), kstest(normal_scores, "uniform").statistic]
            results.append(
                [
                    *located,
                    located.mean(),
                    np.mean(lengths / list(map(len, faulty))),
                    np.mean(scores > 0.9),
                    *calibration,
                ]
            )
            if located.mean() < 0.95:
                rows.append([f"{group}: {name}", *results[-1]])
        rows.append([f"**{group}** ({len(results)})", *np.mean(results, axis=0)])
    headings = ["Sets", *FAULTS, "All", "Window / series", "Faulty above 0.9", "Normal above 0.9", "KS"]
    print_table(headings, rows)


def locate_with_stumpy(series, window_length, reference, normalize):
    """Returns the start of the top discord of a self-join, or of a join with `reference`."""
    profile = stumpy.stump(series, window_length, reference, ignore_trivial=reference is None, normalize=normalize).P_
    return np.where(np.isfinite(profile), profile, -1).argmax()


def concatenate_reference(training):
    return np.concatenate([np.append(row, np.nan) for row in training])[:PEER_REFERENCE_POINTS]


PEER_VARIANTS = {
    "stumpy, self-join": (False, True),
    "stumpy, join with normal series": (True, True),
    "stumpy, the same without normalizing": (True, False),
}


def benchmark_against_stumpy():
    """The fraction of faults located. stumpy is given the faults' length as its window."""
    con, results, groups = connect(), {}, list_groups()
    del groups["ucr_more"]  # Its long series would take stumpy minutes.
    for group, sets in groups.items():
        for _, series in sets:
            training, _, faulty, *faults = split_and_plant(series, PEER_SERIES_PER_FAULT)
            fit_model(con, training)
            found = {"ushapelet_anomalies": find_anomalies(con, faulty)[:2]}
            lengths, reference = np.array([max(len(row) // 10, 4) for row in faulty]), concatenate_reference(training)
            for name, (has_reference, normalize) in PEER_VARIANTS.items():
                arguments = reference if has_reference else None, normalize
                starts = [
                    locate_with_stumpy(row, length, *arguments) for row, length in zip(faulty, lengths, strict=True)
                ]
                found[name] = np.array(starts), lengths
            for name, windows in found.items():
                results.setdefault(name, {}).setdefault(group, []).append(is_located(*windows, *faults).mean())
    print_table(["Method", *groups], [[name, *map(np.mean, row.values())] for name, row in results.items()])


def benchmark_speed():
    """Milliseconds per series. Ours includes the calibration of each call."""
    con, rows = connect(), []
    for name, series in generate_synthetic_sets():
        training, _, faulty, _, _ = split_and_plant(series, 100)
        fit_model(con, training)
        store_series(con, "source", faulty)
        row = [name, 1000 * measure_query_seconds(con, "FROM ushapelet_anomalies('source', 'm')") / len(faulty)]
        for has_reference, normalize in PEER_VARIANTS.values():
            arguments = len(faulty[0]) // 10, concatenate_reference(training) if has_reference else None, normalize
            times = []
            for values in faulty[:5]:  # The minimum omits compilation.
                start = time.perf_counter()
                locate_with_stumpy(values, *arguments)
                times.append(time.perf_counter() - start)
            row.append(1000 * min(times))
        rows.append(row)
    print_table(["Set", "ushapelet_anomalies", *PEER_VARIANTS], rows)


if __name__ == "__main__":
    run_benchmarks(benchmark_accuracy, benchmark_against_stumpy, benchmark_speed)
