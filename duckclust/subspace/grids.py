"""CLIQUE (Agrawal et al. 1998) and MAFIA (Goil, Nagesh and Choudhary 1999), which differ only in their grids."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.progress import track_progress
from duckclust.subspace.batching import map_in_batches
from duckclust.subspace.bitmaps import pack_bits
from duckclust.subspace.boxes import Cluster, is_integer_valued
from duckclust.subspace.dense_units import find_maximal_units

MAX_CLUSTERS = 5_000  # Bounds the fringe filter, which is quadratic in the cluster count.
WINDOW_COUNT = 20  # GPUMAFIA's default.
MAX_BINS_PER_WINDOW = 50  # Gives GPUMAFIA's default of 1,000 bins.
MIN_ROWS_PER_BIN = 20  # A window is represented by its largest bin, which is noisy with fewer rows.
UNIFORM_INTERVAL_COUNT = 5  # GPUMAFIA's split of a dimension whose windows all merge.
MIN_CONTINUOUS_BIN_WIDTH = 10  # From this many integers per bin, one more or less changes a count by at most 10%.
EDGE_DIGITS = 6  # Edges are rounded to about a millionth of the range, so that predicates stay short.

type Subspace = tuple[int, ...]
type Unit = tuple[int, ...]  # One interval index per dimension of a subspace.
type Component = tuple[Subspace, set[Unit]]


class GridAxis(NamedTuple):
    edges: Array
    min_counts: Array  # The row count from which each interval is dense.


def find_clique_clusters(columns: Array, xi: int, tau: float | None) -> list[Cluster]:
    """Runs CLIQUE with `xi` intervals per dimension and a density threshold of `tau` times the row count.

    If `tau` is None, the threshold is significantly above 1 / `xi`, and an axis may shift by half an interval.
    """
    row_count = columns.shape[1]
    min_count = _compute_significant_count(row_count / xi) if tau is None else tau * row_count

    def build_axis(values: Array) -> GridAxis:
        low, high = values.min(), values.max()
        is_shifted = tau is None and low < high and _is_mode_split((values - low) / (high - low), xi)
        cuts = np.clip(np.arange(xi + 2) - 0.5, 0, xi) if is_shifted else np.arange(xi + 1)
        return GridAxis(_compute_edges(low, high, cuts), np.full(len(cuts) - 1, min_count))

    axes = map_in_batches(build_axis, list(columns), row_count)
    return _find_grid_clusters(columns, axes, "raise tau, or use fewer columns")


def _is_mode_split(normalized_values: Array, xi: int) -> bool:
    """Returns whether shifting the grid by half an interval significantly raises the largest interval count."""
    half_counts = np.bincount(np.minimum((normalized_values * (2 * xi)).astype(np.intp), 2 * xi - 1))
    pair_counts = half_counts[:-1] + half_counts[1:]
    return bool(pair_counts[1::2].max() > _compute_significant_count(int(pair_counts[::2].max())))


def find_mafia_clusters(columns: Array, alpha: float, beta: float) -> list[Cluster]:
    """Runs MAFIA with the density factor `alpha` and the window merge threshold `beta`."""
    axes = map_in_batches(lambda values: _build_adaptive_axis(values, alpha, beta), list(columns), columns.shape[1])
    return _find_grid_clusters(columns, axes, "raise alpha or beta, or use fewer columns")


def _compute_significant_count(expected_count: Array | float) -> Array:
    """Returns a count that a Poisson variable with this mean exceeds with a probability of about 1e-6."""
    return expected_count + 5 * np.sqrt(expected_count) + 3


def _compute_edges(low: float, high: float, cuts: Array) -> Array:
    """Maps `cuts` linearly to rounded edges that enclose [low, high]. A constant column has no edges."""
    if low == high:
        return np.empty(0)
    digits = EDGE_DIGITS - math.floor(math.log10(high - low))
    edges = np.array([round(edge, digits) for edge in (low + (high - low) * (cuts / cuts[-1])).tolist()])
    if edges[0] > low:
        edges[0] = min(round(float(low) - 10.0**-digits, digits), low)
    edges[-1] = max(round(float(high) + 10.0**-digits, digits), np.nextafter(high, np.inf))
    return edges


def _build_adaptive_axis(values: Array, alpha: float, beta: float) -> GridAxis:
    low, high = values.min(), values.max()
    if low == high:
        return GridAxis(np.empty(0), np.empty(0))
    bin_count = WINDOW_COUNT * min(max(len(values) // (WINDOW_COUNT * MIN_ROWS_PER_BIN), 1), MAX_BINS_PER_WINDOW)
    if high - low < MIN_CONTINUOUS_BIN_WIDTH * bin_count and is_integer_valued(values):
        # Each bin must span equally many integers, or aliasing would make the non-empty bins look dense.
        bin_width = int(high - low) // bin_count + 1
        cuts = _find_adaptive_cuts(np.bincount((values - low).astype(np.intp) // bin_width), beta)
        edges = np.minimum(low + cuts * bin_width, high + 1)
    else:
        histogram = np.bincount(np.minimum(((values - low) / (high - low) * bin_count).astype(np.intp), bin_count - 1))
        edges = _compute_edges(low, high, _find_adaptive_cuts(histogram, beta))
    expected_counts = len(values) * (np.diff(edges) / (edges[-1] - edges[0]))
    return GridAxis(edges, np.maximum(alpha * expected_counts, _compute_significant_count(expected_counts)))


def _find_adaptive_cuts(histogram: Array, beta: float) -> Array:
    """Returns interval boundaries as bin indices. Adjacent windows merge if their maxima differ by at most `beta`."""
    window_starts = np.unique(np.arange(WINDOW_COUNT) * len(histogram) // WINDOW_COUNT)
    window_maxima = np.maximum.reduceat(histogram, window_starts).tolist()
    cuts, interval_maxima = [0], [window_maxima[0]]
    for start, maximum in zip(window_starts.tolist(), window_maxima, strict=True):
        if abs(maximum - interval_maxima[-1]) > beta * max(maximum, interval_maxima[-1]):
            cuts.append(start)
            interval_maxima.append(maximum)
        interval_maxima[-1] = max(interval_maxima[-1], maximum)
    if len(cuts) == 1:
        return np.unique(np.arange(UNIFORM_INTERVAL_COUNT + 1) * len(histogram) // UNIFORM_INTERVAL_COUNT)
    # An unaligned cluster fills its outer windows partly. Their sparse bins would raise its threshold, so trim them.
    cuts.append(len(histogram))
    for i in range(1, len(interval_maxima)):
        is_rising = interval_maxima[i] > interval_maxima[i - 1]
        dense_bins = histogram[cuts[i] : cuts[i + 1]] if is_rising else histogram[cuts[i - 1] : cuts[i]][::-1]
        max_shift = min(len(histogram) // WINDOW_COUNT, len(dense_bins) - 1)
        deficits = [min(interval_maxima[i - 1 : i + 1]) - count for count in dense_bins[:max_shift].tolist()]
        totals = [*accumulate(deficits, initial=0)]
        cuts[i] += totals.index(max(totals)) * (1 if is_rising else -1)
    return np.array(cuts)


def _find_grid_clusters(columns: Array, axes: list[GridAxis], error_hint: str) -> list[Cluster]:
    """Returns the connected components of the grid's maximal dense units, each as a union of boxes."""

    def build_interval_bitmaps(dimension: int) -> Array:
        cumulative = pack_bits(columns[dimension] < axes[dimension].edges[:, None])
        return cumulative[1:] & ~cumulative[:-1]

    bitmaps = map_in_batches(build_interval_bitmaps, range(len(axes)), columns.shape[1])
    interval_counts = [len(axis_bitmaps) for axis_bitmaps in bitmaps]
    dimensions = np.repeat(np.arange(len(axes)), interval_counts)
    indices_in_axis = np.concatenate([np.arange(count) for count in interval_counts])
    min_counts = np.concatenate([axis.min_counts[:count] for axis, count in zip(axes, interval_counts, strict=True)])
    min_counts = np.maximum(np.ceil(min_counts.round(6)), 1).astype(np.int64)  # 0.07 * 100 > 7 in float64.
    subspace_units: dict[Subspace, set[Unit]] = defaultdict(set)
    for intervals in find_maximal_units(np.concatenate(bitmaps), min_counts, dimensions, error_hint):
        subspace_units[tuple(dimensions[intervals].tolist())].add(tuple(indices_in_axis[intervals].tolist()))
    components = [
        (subspace, units)
        for subspace in sorted(subspace_units)
        for units in _pop_connected_components(subspace_units[subspace])
    ]
    if len(components) > MAX_CLUSTERS:
        raise InputError(f"the grid has {len(components)} clusters, and the limit is {MAX_CLUSTERS}; {error_hint}")

    def build_cluster(subspace: Subspace, units: set[Unit]) -> Cluster:
        corners: Array = np.array(_cover_with_boxes(units))
        bounds = np.stack([axes[dimension].edges[corners[..., j]] for j, dimension in enumerate(subspace)], axis=-1)
        return Cluster(np.array(subspace), bounds[:, 0], bounds[:, 1])

    components = _drop_fringe_components(components, len(axes))
    return [build_cluster(*component) for component in track_progress(components, "building clusters")]


def _shift_unit(unit: Unit, axis: int, step: int) -> Unit:
    return (*unit[:axis], unit[axis] + step, *unit[axis + 1 :])


def _pop_connected_components(units: set[Unit]) -> Iterator[set[Unit]]:
    """Yields each set of units that is connected through common faces, and removes it from `units`."""
    for start in sorted(units):
        if start in units:
            units.remove(start)
            component = [start]
            for unit in component:
                adjacent = units & {_shift_unit(unit, axis, step) for axis in range(len(unit)) for step in (-1, 1)}
                units -= adjacent
                component += adjacent
            yield set(component)


def _drop_fringe_components(components: list[Component], width: int) -> list[Component]:
    """Drops each component that lies within one interval of the projection of a component with more dimensions.

    A cluster that straddles grid lines has such a fringe, which is dense in only some of the cluster's dimensions.
    """
    minima, maxima = np.full((width, len(components)), np.inf), np.full((width, len(components)), -np.inf)
    for i, (subspace, units) in enumerate(components):
        minima[subspace, i], maxima[subspace, i] = np.min(list(units), 0), np.max(list(units), 0)
    dimension_counts = np.array([len(subspace) for subspace, _ in components])

    def is_fringe(i: int) -> bool:
        raise_if_cancelled()
        enclosing = np.flatnonzero(dimension_counts > dimension_counts[i])
        for j in components[i][0]:
            is_enclosed = (minima[j, enclosing] - 1 <= minima[j, i]) & (maxima[j, i] <= maxima[j, enclosing] + 1)
            enclosing = enclosing[is_enclosed]
        return len(enclosing) > 0

    return [component for i, component in enumerate(components) if not is_fringe(i)]


def _cover_with_boxes(units: set[Unit]) -> list[tuple[Array, Array]]:
    """Returns a greedy cover of exactly `units`. Each box is a pair of interval indices: start and exclusive stop."""
    boxes: list[set[Unit]] = []
    cover_counts = dict.fromkeys(units, 0)
    for start in sorted(units):
        if not cover_counts[start]:
            boxes.append(_grow_maximal_box(start, units))
            cover_counts.update({unit: cover_counts[unit] + 1 for unit in boxes[-1]})
    required_boxes = []
    for box in sorted(boxes, key=len):
        if all(cover_counts[unit] > 1 for unit in box):
            cover_counts.update({unit: cover_counts[unit] - 1 for unit in box})
        else:
            required_boxes.append((np.array(min(box)), np.array(max(box)) + 1))
    return required_boxes[::-1]


def _grow_maximal_box(start: Unit, units: set[Unit]) -> set[Unit]:
    """Extends `start` along one axis after another, as far as the box stays a subset of `units`."""
    box = {start}
    for axis in range(len(start)):
        cross_section = set(box)
        for step in (-1, 1):
            face = cross_section
            while (face := {_shift_unit(unit, axis, step) for unit in face}) <= units:
                box |= face
    return box
