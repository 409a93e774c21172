"""CluStream's online step: assigns each arriving row to a micro-cluster, and maintains at most q of them."""

import math
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.cluster_features import ClusterFeatures, merge_by_ward_cost
from duckclust.core.jit import inline_kernel, nonallocating_kernel, reduction_kernel
from duckclust.core.parallel import split_range
from duckclust.core.scaling import Scale
from duckclust.core.simd import DOUBLE_LANES, load, splat_double, store

BOUNDARY_FACTOR = 2.0  # The paper's t, in RMS radii. Covers 95% of a normal cluster in one dimension.
RECENT_MEMBER_COUNT = 100  # The paper's m. A larger value makes relevance stamps less noisy, but slower to rise.
SCALAR_FIELD_COUNT = 5  # The fields of MicroClusters before `centers`.
WORK_PER_CANCELLATION_CHECK = 50_000_000  # In rows x slots x dimensions: tens of milliseconds.
SLOT_BLOCK_SIZE = 4 * DOUBLE_LANES  # Four sums in registers hide the latency of an addition.
_INDEX_MASK = (1 << 13) - 1  # The low bits of a float64 that hold a slot index. q is at most 5,000.

_ZERO: Any = np.int64(0)  # numba would compile an extra specialization of each kernel that is passed a literal 0.


class MicroClusters(NamedTuple):
    """q slots, filled from index 0; n is 0 in a free slot. A row's arrival time is the number of earlier rows."""

    ids: Array
    n: Array
    scatter: Array  # Summed over the dimensions.
    arrival_mean: Array
    arrival_scatter: Array
    centers: Array  # One column per slot, so that the nearest-center search reads contiguous memory.

    @classmethod
    def from_matrix(cls, rows: Array, q: int) -> MicroClusters:
        columns = np.zeros((rows.shape[1], q))
        columns[:, : len(rows)] = rows.T
        ids, n, scatter, arrival_mean, arrival_scatter = columns[:SCALAR_FIELD_COUNT]
        return cls(ids.astype(np.int64), n, scatter, arrival_mean, arrival_scatter, columns[SCALAR_FIELD_COUNT:])

    @classmethod
    def create_empty(cls, q: int, width: int) -> MicroClusters:
        return cls.from_matrix(np.empty((0, SCALAR_FIELD_COUNT + width)), q)

    def copy_arrays(self) -> MicroClusters:
        return MicroClusters(*(array.copy() for array in self))

    def to_matrix(self) -> Array:
        """Returns one row per micro-cluster, with the fields in order. Snapshot tables store this layout."""
        return np.vstack(self).T[self.n > 0]

    def rescale(self, old: Scale, new: Scale) -> MicroClusters:
        """Converts to the units of `new`. The scatter becomes a lower bound, since it is not stored per dimension."""
        if not np.array_equal(old.log_units, new.log_units):
            centers = new.transform(old.inverse_transform(self.centers.T)).T.copy()
            return self._replace(scatter=np.zeros(len(self.n)), centers=centers)
        ratios, shifts = old.divisor / new.divisor, (old.offset - new.offset) / new.divisor
        centers = self.centers * ratios[:, None] + shifts[:, None]
        return self._replace(scatter=self.scatter * ratios.min() ** 2, centers=centers)

    def merge_with(self, other: MicroClusters) -> MicroClusters:
        """Returns the union with `other`, reduced to q by Ward's method. The ids must be disjoint."""
        matrix = np.vstack([self.to_matrix(), other.to_matrix()])
        ids, n, scatter, arrival_mean, arrival_scatter = matrix.T[:SCALAR_FIELD_COUNT]
        centers = matrix[:, SCALAR_FIELD_COUNT:]
        roots, groups = merge_by_ward_cost(n, centers, len(self.n))
        scatters = np.zeros((len(n), 1 + len(self.centers)))
        scatters[:, 0], scatters[:, 1] = arrival_scatter, scatter
        sums = ClusterFeatures(n.copy(), np.column_stack([arrival_mean, centers]), scatters).sum_by_group(
            groups, len(roots)
        )
        fields = ids[roots], sums.n, sums.scatter[:, 1:].sum(1), sums.mean[:, 0], sums.scatter[:, 0], sums.mean[:, 1:]
        return MicroClusters.from_matrix(np.column_stack(fields), len(self.n))


@nonallocating_kernel
def compute_relevance_stamp(n: float, arrival_mean: float, arrival_scatter: float) -> float:
    """Estimates the mean arrival time of the last RECENT_MEMBER_COUNT members, assuming normal arrival times."""
    if n < 2 * RECENT_MEMBER_COUNT:
        return arrival_mean
    # The upper normal quantile, by Abramowitz and Stegun's 26.2.23.
    t = math.sqrt(-2 * math.log(RECENT_MEMBER_COUNT / (2 * n)))
    quantile = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308)))
    return arrival_mean + quantile * math.sqrt(arrival_scatter / n)


class _SearchCache(NamedTuple):
    """Lower bounds for each slot, which prune the searches of `_free_slot`. Zeros are always valid."""

    distance_bounds: Array  # The squared distance between two centers is at least the smaller of their bounds.
    stamp_bounds: Array  # A relevance stamp that was computed earlier; new members raise it.


@inline_kernel
def find_min_index(values: Array, count: int) -> int:
    """Returns the index of the minimum of the nonnegative `values[:count]`. Values within 2e-12 of it may tie.

    Nonnegative floats sort as integers, so with the index in the low bits this is one vectorized reduction.
    """
    min_key: Any = np.int64(0x7FFF_FFFF_FFFF_FFFF)
    for c in range(count):
        min_key = min(min_key, np.float64(values[c]).view(np.int64) & ~_INDEX_MASK | c)
    return min_key & _INDEX_MASK


@inline_kernel
def _add_square(total: Any, centers: Array, index: int, value: Any) -> Any:
    difference = load(centers, index) - value
    return total + difference * difference


@inline_kernel
def _fill_slot_distances(centers: Array, points: Array, row: int, squared_distances: Array) -> None:
    """`centers` has a multiple of SLOT_BLOCK_SIZE columns, with infinity in the unused ones."""
    width, slot_count = centers.shape
    for start in range(0, slot_count, SLOT_BLOCK_SIZE):
        a = b = c = d = splat_double(0)
        for j in range(width):
            value, index = splat_double(points[row, j]), j * slot_count + start
            a, b = _add_square(a, centers, index, value), _add_square(b, centers, index + DOUBLE_LANES, value)
            c = _add_square(c, centers, index + 2 * DOUBLE_LANES, value)
            d = _add_square(d, centers, index + 3 * DOUBLE_LANES, value)
        store(squared_distances, start, a)
        store(squared_distances, start + DOUBLE_LANES, b)
        store(squared_distances, start + 2 * DOUBLE_LANES, c)
        store(squared_distances, start + 3 * DOUBLE_LANES, d)


@inline_kernel
def _find_second_min(values: Array, count: int, min_index: int) -> float:
    min_value, values[min_index] = values[min_index], np.inf
    second_min = values[find_min_index(values, count)]
    values[min_index] = min_value
    return second_min


@nonallocating_kernel
def _find_nearest_neighbor(
    centers: Array, slot: int, point_buffer: Array, squared_distances: Array, distance_bounds: Array
) -> int:
    """Returns the slot nearest to `slot`. Fills `squared_distances`, and makes `distance_bounds[slot]` exact."""
    for j in range(len(centers)):
        point_buffer[0, j] = centers[j, slot]
    _fill_slot_distances(centers, point_buffer, _ZERO, squared_distances)
    squared_distances[slot] = np.inf
    for c in range(len(distance_bounds)):
        distance_bounds[c] = min(distance_bounds[c], squared_distances[c])
    neighbor = find_min_index(squared_distances, len(squared_distances))
    distance_bounds[slot] = squared_distances[neighbor]
    return neighbor


def assign_points(
    clusters: MicroClusters,
    points: Array,
    weights: Array,
    first_arrival: int,
    next_id: int,
    stale_age: float,
    assigned_ids: Array,
) -> int:
    """Adds scaled `points` to `clusters` in place, and fills `assigned_ids`. Returns the next unused id.

    A micro-cluster may be deleted once its relevance stamp is more than `stale_age` rows old.
    """
    width, q = clusters.centers.shape
    cache, centers = _SearchCache(np.zeros(q), np.zeros(q)), np.full((width, q + -q % SLOT_BLOCK_SIZE), np.inf)
    centers[:, :q] = np.where(clusters.n > 0, clusters.centers, np.inf)
    padded = clusters._replace(centers=centers)
    for rows in split_range(len(points), WORK_PER_CANCELLATION_CHECK // (q * (width + 4))):
        raise_if_cancelled()
        arrival = first_arrival + rows.start
        next_id = _assign_rows(
            padded, cache, points[rows], weights[rows], arrival, next_id, stale_age, assigned_ids[rows]
        )
    clusters.centers[:] = np.where(clusters.n > 0, centers[:, :q], 0)
    return next_id


@reduction_kernel
def _assign_rows(
    clusters: MicroClusters,
    cache: _SearchCache,
    points: Array,
    weights: Array,
    first_arrival: int,
    next_id: int,
    stale_age: float,
    assigned_ids: Array,
) -> int:
    ids, n, scatter, arrival_mean, arrival_scatter, centers = clusters
    distance_bounds, stamp_bounds = cache
    width, q = len(centers), len(n)
    used_count = _ZERO
    while used_count < q and n[used_count] > 0:
        used_count += 1
    squared_distances, point_buffer = np.empty(centers.shape[1]), np.empty((1, width))
    # Only `slot` is within `second_distance` of `points[searched_row]`, so nearby points can skip the search.
    slot, searched_row, second_distance = _ZERO, 0, -1.0

    for row in range(len(points)):
        now = float(first_arrival + row)
        squared_distance = squared_shift = 0.0
        if second_distance > 0:
            for j in range(width):
                squared_distance += (points[row, j] - centers[j, slot]) ** 2
                squared_shift += (points[row, j] - points[searched_row, j]) ** 2
        if used_count and math.sqrt(squared_distance) + math.sqrt(squared_shift) >= second_distance:
            _fill_slot_distances(centers, points, row, squared_distances)
            previous_slot, slot = slot, find_min_index(squared_distances, len(squared_distances))
            squared_distance, searched_row, second_distance = squared_distances[slot], row, -1.0
            if slot == previous_slot:  # Only a run of similar rows repays this second search.
                second_distance = math.sqrt(_find_second_min(squared_distances, len(squared_distances), slot))

        if used_count < q:
            is_absorbed = used_count > 0 and squared_distance == 0
        elif scatter[slot] > 0:
            is_absorbed = squared_distance * n[slot] <= BOUNDARY_FACTOR**2 * scatter[slot]
        elif squared_distance == 0:
            is_absorbed = True
        else:  # The boundary of a micro-cluster of radius 0 is the distance to its nearest neighbor.
            neighbor = _find_nearest_neighbor(centers, slot, point_buffer, squared_distances, distance_bounds)
            is_absorbed = squared_distance <= squared_distances[neighbor]

        if is_absorbed:
            fraction = weights[row] / (n[slot] + weights[row])
            for j in range(width):
                centers[j, slot] += (points[row, j] - centers[j, slot]) * fraction
            scatter[slot] += squared_distance * n[slot] * fraction
            arrival_scatter[slot] += (now - arrival_mean[slot]) ** 2 * n[slot] * fraction
            arrival_mean[slot] += (now - arrival_mean[slot]) * fraction
            n[slot] += weights[row]
            bound = math.sqrt(distance_bounds[slot]) - 2 * math.sqrt(squared_distance) * fraction
            distance_bounds[slot] = max(bound, 0.0) ** 2
        else:
            if used_count < q:
                slot, used_count = used_count, used_count + 1
            else:
                slot = _free_slot(clusters, cache, now - stale_age, point_buffer, squared_distances)
            for j in range(width):
                centers[j, slot] = points[row, j]
            ids[slot], n[slot], scatter[slot] = next_id, weights[row], 0
            arrival_mean[slot], arrival_scatter[slot] = now, 0
            next_id += 1
            distance_bounds[slot], stamp_bounds[slot], second_distance = 0.0, now, -1.0
        assigned_ids[row] = ids[slot]
    return next_id


@nonallocating_kernel
def _free_slot(
    clusters: MicroClusters,
    cache: _SearchCache,
    stale_before: float,
    point_buffer: Array,
    squared_distances: Array,
) -> int:
    """Deletes the oldest micro-cluster if it is stale, or else merges the closest pair. Returns the freed slot."""
    _, n, scatter, arrival_mean, arrival_scatter, centers = clusters
    distance_bounds, stamp_bounds = cache
    oldest = find_min_index(stamp_bounds, len(n))
    while stamp_bounds[oldest] < stale_before:
        stamp = compute_relevance_stamp(n[oldest], arrival_mean[oldest], arrival_scatter[oldest])
        if not stamp > stamp_bounds[oldest]:
            return oldest
        stamp_bounds[oldest] = stamp
        oldest = find_min_index(stamp_bounds, len(n))

    while True:
        target = find_min_index(distance_bounds, len(n))
        second_bound = _find_second_min(distance_bounds, len(n), target)
        source = _find_nearest_neighbor(centers, target, point_buffer, squared_distances, distance_bounds)
        if not distance_bounds[target] > second_bound * (1 + 1e-11):  # A tie must end the loop.
            break
    squared_distance = squared_distances[source]
    if n[source] > n[target] or (n[source] == n[target] and clusters.ids[source] < clusters.ids[target]):
        target, source = source, target
    fraction = n[source] / (n[target] + n[source])
    for j in range(len(centers)):
        centers[j, target] += (centers[j, source] - centers[j, target]) * fraction
    scatter[target] += scatter[source] + squared_distance * n[target] * fraction
    arrival_difference = arrival_mean[source] - arrival_mean[target]
    arrival_scatter[target] += arrival_scatter[source] + arrival_difference**2 * n[target] * fraction
    arrival_mean[target] += arrival_difference * fraction
    n[target] += n[source]
    stamp_bounds[target] = distance_bounds[target] = 0.0
    return source
