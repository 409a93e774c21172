"""Clustering the UCR archive's sets, with train and test combined and the true k. Labels are used only for scoring."""

import time
from functools import partial

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, rand_score
from sklearn.preprocessing import StandardScaler
lazy from aeon.clustering import KShape
lazy from aeon.transformations.collection.convolution_based import MiniRocket

from benchmarks.harness import DATA_DIRECTORY, connect, print_row, print_table, run_benchmarks

SEEDS = range(5)
AUTO_SEEDS = range(3)
# The RLS paper's Table 2: the Rand index of brute force and of RLS, then their seconds.
TABLE_2 = {
    "Trace": (1.0, 1.0, 3898, 107),
    "SyntheticControl": (0.8992, 0.9875, 623, 403),
    "GunPoint": (0.7437, 0.7587, 847, 124),
    "CBF": (0.7787, 0.9267, 3181, 352),
    "Coffee": (0.9299, 0.9823, 990, 27),
    "ECGFiveDays": (0.5021, 0.9363, 4353, 497),
    "FaceFour": (0.7735, 1.0, 7078, 126),
    "Lightning2": (0.5083, 0.5632, 44885, 136),
    "Fish": (0.8480, 0.8832, 44494, 326),
    "Lightning7": (0.7195, 0.8356, 12279, 154),
    "OSULeaf": (0.8072, 0.8353, 21495, 397),
    "SwedishLeaf": (0.9257, 0.9295, 4412, 336),
    "TwoLeadECG": (0.5081, 0.8678, 1425, 252),
    "MedicalImages": (0.6743, 0.6931, 1713, 375),
    "ItalyPowerDemand": (0.8491, 0.8653, 189, 179),
    "Beef": (0.6712, 0.7049, 5235, 56),
    "Plane": (0.9973, 0.9945, 1087, 153),
}
# Its Table 5 has only RLS. The full Mallat and StarLightCurves are not among the data.
TABLE_5 = {
    "FaceAll": (None, 0.9264, None, 3468),
    "FacesUCR": (None, 0.9238, None, 3236),
    "Symbols": (None, 0.9731, None, 1129),
}
# Not used to tune the clustering or the selection. Those of the paper were used for the score of k.
HELD_OUT = [
    *["CBF", "Coffee", "Lightning2", "Lightning7", "MedicalImages", "OSULeaf", "Plane", "TwoLeadECG"],
    *["BeetleFly", "CricketX", "Crop_TRAIN", "DodgerLoopDay", "GesturePebbleZ1", "Ham", "Mallat_TRAIN"],
    *["ProximalPhalanxTW", "ShakeGestureWiimoteZ", "ShapeletSim", "ToeSegmentation1", "Wine"],
]
METHODS = ["brute_force", "rls", "sush", "random", "auto"]

con = connect()


def load_data_set(name):
    """Fills the table t, and returns its labels and k."""
    con.execute(
        "CREATE OR REPLACE TABLE t AS FROM read_parquet(?)", [str(next(DATA_DIRECTORY.glob(f"ucr*/{name}.parquet")))]
    )
    truth = con.sql("SELECT label FROM t").fetchnumpy()["label"]
    return truth, len(set(truth))


def is_rectangular(name):
    load_data_set(name)
    return con.sql("SELECT min(list_count(series)) = max(len(series)) FROM t").fetchall()[0][0]


def run_duckclust(_, k, seed, method="auto"):
    result = con.execute(
        "SELECT coalesce(cluster, 0) AS c FROM ushapelet_cluster('t', ?, ?, seed := ?)", [k, method, seed]
    )
    return result.fetchnumpy()["c"]


def run_selection(_, k, seed, selection):
    con.execute("CREATE OR REPLACE TABLE s AS FROM rls_ushapelets('t', seed := ?, selection := ?)", [seed, selection])
    distances = np.stack(con.sql("SELECT distances FROM ushapelet_distances('t', 's')").fetchnumpy()["distances"])
    return KMeans(k, n_init=10, random_state=seed).fit_predict(distances)


def run_r_clustering(series, k, seed):
    features = MiniRocket(n_kernels=500, n_jobs=-1, random_state=seed).fit_transform(series)
    pca = PCA(min(32, len(series) - 1), random_state=seed)
    scores = pca.fit_transform(StandardScaler().fit_transform(features))
    count = max(np.count_nonzero(pca.explained_variance_ratio_ > 0.01), 1)
    return KMeans(k, n_init=10, random_state=seed).fit_predict(scores[:, :count])


def run_k_shape(series, k, seed):
    return KShape(k, n_init=1, random_state=seed).fit_predict(series)


def evaluate_method(name, run_method, seeds=SEEDS):
    """Returns the mean Rand index, ARI and seconds over `seeds`."""
    truth, k = load_data_set(name)
    series, results = con.sql("SELECT series FROM t").fetchnumpy()["series"], []
    if run_method in (run_r_clustering, run_k_shape):
        series = np.stack(series).astype(float)[:, None]
    for seed in seeds:
        start = time.perf_counter()
        labels = run_method(series, k, seed)
        results.append([time.perf_counter() - start, rand_score(truth, labels), adjusted_rand_score(truth, labels)])
    return np.roll(np.mean(results, 0), -1)


def list_more_data_sets():
    return [path.stem for path in sorted(DATA_DIRECTORY.glob("ucr_more/*.parquet"))]


def split_by_tuning(title, names):
    return {
        title: list(names),
        "Of those, tuned on": [name for name in names if name not in HELD_OUT],
        "Of those, held out": [name for name in names if name in HELD_OUT],
    }


def compare_methods(methods, groups, seeds=AUTO_SEEDS):
    print_table(["Sets", "Method", "Rand", "ARI", "Total seconds"], [], end="")
    for title, run_method in methods.items():
        evaluate_method("Coffee", run_method, [0])
        results = {
            name: evaluate_method(name, run_method, seeds)
            for name in dict.fromkeys([*names for names in groups.values()])
        }
        for group, names in groups.items():
            rand, ari, total = np.mean([results[name] for name in names], 0) * [1, 1, len(names)]
            print_row([f"{group} ({len(names)})", title, f"{rand:.3f}", f"{ari:.3f}", total])
    print()


def benchmark_accuracy():
    compare_methods({"true k": run_duckclust}, split_by_tuning("The paper's", TABLE_2))
    names = list_more_data_sets()
    compare_methods(
        {"true k": run_duckclust, "k omitted": lambda series, _, seed: run_duckclust(series, None, seed)},
        split_by_tuning("ucr_more", names) | {"Of those, equal length": list(filter(is_rectangular, names))},
    )


def benchmark_selection():
    """Scores scikit-learn's k-means on the distances to the shapelets of rls_ushapelets."""
    methods = {selection: partial(run_selection, selection=selection) for selection in ("auto", "gap")}
    compare_methods(methods, split_by_tuning("The paper's", TABLE_2))


def benchmark_against_r_clustering():
    groups = {"The paper's": TABLE_2, "ucr_more, equal length": list(filter(is_rectangular, list_more_data_sets()))}
    compare_methods({"R-Clustering": run_r_clustering}, groups, SEEDS)


def benchmark_against_k_shape():
    """Uses one seed and one initialization, and omits the largest set, because k-Shape is slow."""
    names = [name for name in filter(is_rectangular, list_more_data_sets()) if name != "Crop_TRAIN"]
    compare_methods({"auto": run_duckclust, "k-Shape": run_k_shape}, {"ucr_more, equal length": names}, [0])


def benchmark_rules():
    results = []
    for name in TABLE_2:
        _, k = load_data_set(name)
        for seed in SEEDS:
            start = time.perf_counter()
            con.execute("CREATE OR REPLACE TABLE m AS FROM ushapelet_fit('t', ?, seed := ?)", [k, seed])
            elapsed_seconds = time.perf_counter() - start
            cases = " ".join(
                f"WHEN {predicate} THEN {label}"
                for label, predicate in con.sql("SELECT cluster, predicate FROM cluster_rules('m')").fetchall()
            )
            [(agreement, split_count)] = con.sql(
                f"""SELECT avg((cluster = CASE {cases} ELSE 0 END)::INTEGER),
                           (SELECT count(DISTINCT split.number) FROM m, unnest(shapelets) _(split))
                    FROM cluster_predict('t', 'm')"""
            ).fetchall()
            assert split_count <= 2 * k
            results.append([agreement, split_count / k, elapsed_seconds])
    print_table(
        ["Rules' agreement with the labels", "Shapelets per cluster", "Seconds per fit"], [np.mean(results, 0).tolist()]
    )


def benchmark_paper():
    """Prints the Rand index, with seconds in brackets. Brute force samples no candidates, so it runs once."""
    for published in (TABLE_2, TABLE_5):
        methods = METHODS if published is TABLE_2 else METHODS[1:]
        print_table(
            ["Set", *(["Printed brute force"] if published is TABLE_2 else []), "Printed RLS", *methods], [], end=""
        )
        table = []
        for name, (brute, rls, brute_seconds, rls_seconds) in published.items():
            row = [(brute, brute_seconds)] * (published is TABLE_2) + [(rls, rls_seconds)]
            for method in methods:
                seeds = {"brute_force": [0], "auto": AUTO_SEEDS}.get(method, SEEDS)
                row.append(evaluate_method(name, lambda *arguments: run_duckclust(*arguments, method), seeds)[::2])  # noqa: B023
            table.append(row)
            print_row([name, *map(format_cell, row)])
        print_row(["Mean", *map(format_cell, np.mean(table, 0))])
        print()


def format_cell(result):
    rand, elapsed_seconds = result
    return f"{rand:.3f} ({elapsed_seconds:,.0f})" if elapsed_seconds >= 10 else f"{rand:.3f} ({elapsed_seconds:.2g})"


if __name__ == "__main__":
    run_benchmarks(
        benchmark_accuracy,
        benchmark_selection,
        benchmark_against_r_clustering,
        benchmark_against_k_shape,
        benchmark_rules,
        benchmark_paper,
    )
