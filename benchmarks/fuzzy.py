"""Dynamic fuzzy c-means through SQL, on planted changes and compared with scikit-fuzzy."""

from collections import Counter

import numpy as np
import skfuzzy

from benchmarks.harness import connect, measure_query_seconds, measure_seconds, print_row, print_table, run_benchmarks
from tests.fuzzy.scenarios import (
    CONFIGS,
    HELD_OUT_CONFIGS,
    fit_model,
    generate_blobs,
    run_paper_cycles,
    run_scenario,
    store_points,
    sum_event_counts,
)

FIRST_SEED = 50_000  # The rules were developed on far lower seeds.
EVENT_TYPES = ("creation", "move", "elimination")


def benchmark_paper_cycles():
    con = connect()
    settings = ["", "alpha := 0.2, beta := 0.2", "alpha := 0.2, beta := 0.2, strength := 0.5"]
    results = [[arguments or "defaults", *map(", ".join, run_paper_cycles(con, arguments))] for arguments in settings]
    print_table(["Arguments", "Cycle 1", "Cycle 2", "Cycle 3"], results)


def _report_detection_rates(name, configs, count):
    """Runs `count` scenarios, two per config in turn, so that each config runs as a list and as separate columns."""
    con = connect()
    scenario_counts = (run_scenario(con, FIRST_SEED + i, configs[i // 2 % len(configs)]) for i in range(count))
    counts = sum(scenario_counts, Counter())
    planted, detected, false_positives = sum_event_counts(counts)
    rates_by_type = (
        f"{counts[event_type, 'detected']} of {counts[event_type, 'planted']}" for event_type in EVENT_TYPES
    )
    heading = ["Scenarios", "Births", "Moves", "Deaths", "Found", "False events"]
    print_table(heading, [[f"{count}, {name}", *rates_by_type, f"{detected / planted:.1%}", false_positives]])


def benchmark_round_scenarios():
    _report_detection_rates("round groups", [CONFIGS["round"]], 100)


def benchmark_held_out_scenarios():
    _report_detection_rates(", ".join(HELD_OUT_CONFIGS), list(HELD_OUT_CONFIGS.values()), 100)


def benchmark_hard_scenarios():
    configs = {name: config for name, config in CONFIGS.items() if name != "round"}
    _report_detection_rates(", ".join(configs), list(configs.values()), 100)


def benchmark_false_positives():
    con, results = connect(), []
    for index, (name, config) in enumerate({**CONFIGS, **HELD_OUT_CONFIGS}.items()):
        counts = run_scenario(con, FIRST_SEED + index, config, with_changes=False, cycle_count=50)
        results.append([name, *(counts[event_type, "false_positive"] for event_type in EVENT_TYPES)])
    print_table(["50 cycles without change", "Created", "Drifted", "Eliminated"], results)


def benchmark_against_scikit_fuzzy():
    con, random, results = connect(), np.random.default_rng(0), []
    for dimension_count, k, m in [(2, 4, 2), (10, 8, 2), (10, 8, 1.3), (5, 3, 3)]:
        true_centers = 4 * random.normal(size=(k, dimension_count))
        points = generate_blobs(random, true_centers, 500)
        start = true_centers + random.normal(size=true_centers.shape)
        fit_model(con, points, f"m := {m}, start := {start.tolist()}")
        initial_memberships = skfuzzy.cmeans_predict(points.T, start, m, 0, 1)[0]
        centers, memberships, *_ = skfuzzy.cmeans(points.T, k, m, 1e-11, 5000, init=initial_memberships)
        our_centers = np.array([center for (center,) in con.sql("SELECT center FROM m ORDER BY cluster").fetchall()])
        order = [np.linalg.norm(centers - center, axis=1).argmin() for center in our_centers]
        our_memberships = con.sql("SELECT map_values(memberships) FROM fuzzy_memberships('t', 'm')").fetchall()
        errors = (
            np.abs(our_centers - centers[order]).max(),
            np.abs(np.array(our_memberships)[:, 0] - memberships[order].T).max(),
        )
        results.append([f"{len(points):,} x {dimension_count}, k = {k}, m = {m}", *errors])
    print_table(["Largest difference from scikit-fuzzy", "Centres", "Memberships"], results)


def benchmark_speed():
    con, random = connect(), np.random.default_rng(0)
    print_row(
        ["Rows x 10, k = 8", "fuzzy_cluster, s", "scikit-fuzzy, s", "Its iterations", "Speed-up", "Objective ratio"]
    )
    print_row(["---"] * 6)
    for count in (200, 1_000_000):
        points = random.permutation(generate_blobs(random, 4 * random.normal(size=(8, 10)), count // 8))
        fit_model(con, points, "k := 8, m := 2, scale := 'none'", as_list=False)
        our_seconds = measure_query_seconds(
            con, "SELECT cluster FROM fuzzy_cluster('t', k := 8, m := 2, scale := 'none')"
        )
        runs = []

        def run_reference(points=points, runs=runs):
            _, memberships, _, _, objectives, iterations, _ = skfuzzy.cmeans(points.T, 8, 2, 0.005, 1000, seed=0)
            runs.append((memberships.argmax(0), objectives[-1], iterations))

        reference_seconds = measure_seconds(run_reference, repeats=1, warm_up=False)
        centers = np.array([center for (center,) in con.sql("SELECT center FROM m").fetchall()])
        objective = (1 / sum(1 / ((points - center) ** 2).sum(1) for center in centers)).sum()
        speedup, objective_ratio = reference_seconds / our_seconds, objective / runs[0][1]
        print_row([f"{count:,}", our_seconds, reference_seconds, runs[0][2], speedup, f"{objective_ratio:.4f}"])
    print()


def benchmark_long_run():
    con, random, times, results = connect(), np.random.default_rng(0), [], []
    true_centers = 4 * random.normal(size=(8, 10))
    fit_model(con, generate_blobs(random, true_centers, 125), "k := 8")
    for cycle in range(1, 201):
        store_points(con, generate_blobs(random, true_centers, 125))
        sql = "CREATE OR REPLACE TABLE m AS FROM fuzzy_update('t', 'm')"
        times.append(measure_seconds(lambda sql=sql: con.execute(sql), repeats=1, warm_up=False))
        if cycle in (20, 100, 200):
            sizes = con.sql("SELECT count(*), sum(len(memory)), sum(len(history)) FROM m").fetchall()[0]
            results.append([cycle, 1000 * np.median(times[-19:]), *sizes])
    print_table(["Cycle", "Update of 1,000 rows, ms", "Classes", "Features in memory", "History entries"], results)


if __name__ == "__main__":
    run_benchmarks(
        benchmark_paper_cycles,
        benchmark_round_scenarios,
        benchmark_held_out_scenarios,
        benchmark_hard_scenarios,
        benchmark_false_positives,
        benchmark_against_scikit_fuzzy,
        benchmark_speed,
        benchmark_long_run,
    )
