"""Naive reference implementations of the kernels, and a generator of labeled series."""

import numpy as np
import pyarrow as pa


def z_normalize(window):
    window = np.asarray(window, np.longdouble)
    if (np.abs(np.diff(window)) <= 2.0**-50 * np.abs(window[1:])).all():
        return np.zeros(len(window))
    window = window - window[0]
    return ((window - window.mean()) / window.std()).astype(float)


def compute_window_distances(shapelet, series):
    """Returns the distance to each window, or NaN if the window has a non-finite value."""
    if not len(shapelet) or not np.isfinite(shapelet).all():
        return np.empty(0)
    normalized = z_normalize(shapelet)
    windows = [series[start : start + len(shapelet)] for start in range(len(series) - len(shapelet) + 1)]
    return np.array(
        [np.sqrt(np.mean((normalized - z_normalize(w)) ** 2)) if np.isfinite(w).all() else np.nan for w in windows]
    )


def compute_sdist(shapelet, series):
    distances = compute_window_distances(np.asarray(shapelet, float), np.asarray(series, float))
    return np.nanmin(distances) if np.isfinite(distances).any() else np.nan


def find_best_split(distances, balance=0.2):
    """Returns the gap, the threshold, theta, the near count and the far count."""
    sorted_distances, best = np.sort(distances), (-np.inf,) * 5
    for near_count in range(2, len(sorted_distances) - 1):
        near, far = sorted_distances[:near_count], sorted_distances[near_count:]
        theta = near.mean() + near.std()
        gap = far.mean() - far.std() - theta
        if min(len(near), len(far)) > balance * max(len(near), len(far)) and far[0] - near[-1] > 1e-6 and gap > best[0]:
            best = (gap, (near[-1] + far[0]) / 2, theta, len(near), len(far))
    return best


def generate_sine_series(sizes=(20, 20, 20), lengths=(128,), seed=0):
    """Returns noise series, each with a 32-point sine of 1, 3 or 6 periods, by class, at a random offset."""
    rng = np.random.default_rng(seed)
    truth, series = np.repeat(np.arange(len(sizes)), sizes), []
    for label in truth:
        values = rng.normal(0, 0.3, rng.choice(lengths))
        start = rng.integers(len(values) - 31)
        values[start : start + 32] += 2 * np.sin(np.arange(32) * [1, 3, 6][label] * np.pi / 16)
        series.append(values)
    return pa.table({"id": np.arange(len(truth)), "truth": truth, "series": series})
