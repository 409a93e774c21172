"""Cells for the code layout: a few of Lloyd's iterations on a sample, with distances estimated from 8-bit codes.

`core.kmeans` minimizes the SSQ in float64, at many times the cost. Exact results do not depend on the partition.
"""

import math
from functools import partial

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.progress import track_progress
from duckclust.core.simd import LANES, allocate_aligned_zeros, compare_less_equal, load, splat
from duckclust.subspace.bitmaps import count_trailing_zeros
from duckclust.subspace.search.code_layout import (
    CodeLayout,
    QueryCodes,
    ScoreSpace,
    build_code_layout,
    compute_leaf_products,
)
from duckclust.subspace.search.code_products import LEAF_SIZE, TILE_QUERIES, get_tile_words
from duckclust.subspace.search.kd_partition import group_by_label, split_into_cells
from duckclust.subspace.search.leaves import Metric

MIN_MEAN_CELL_ROWS = 128  # A scan pads each cell by 8 rows on average.
SAMPLE_ROWS_PER_CELL = 48  # Estimates a center to a seventh of its cell's radius.
SAMPLE_FRACTIONS = (0.25, 0.25, 0.5, 0.5, 1, 1)  # For each iteration. The first ones move the centers only roughly.
MIN_SIZE_RATIO = 0.125  # Of the mean. A smaller cell, as around an outlier, is mostly padding and wastes a probe.
SPLIT_STEP = 0.02  # Toward a member. So near its cell's mean, a new center takes about half of the cell.
ROWS_PER_TASK = 1024  # Their float32 vectors stay in the CPU cache at common widths.


@nonallocating_kernel
def _fill_nearest_centers(
    centers: CodeLayout, rows: QueryCodes, row_indices: Array, sums: Array, labels: Array, scores: Array
) -> None:
    """`centers` has one cell, whose cost the scores omit. `row_indices` is padded to whole tiles."""
    for start in range(0, len(labels), TILE_QUERIES):
        words = get_tile_words(rows.words, row_indices[start:])
        for leaf in range(len(centers.leaf_bounds)):
            compute_leaf_products(centers, leaf, words, sums)
            for row in range(start, min(start + TILE_QUERIES, len(labels))):
                weight = np.float32(2 * centers.leaf_bounds[leaf, 0] * rows.bounds[row, 0])
                offset, center_bits = (row - start) * LEAF_SIZE, 0
                for lane in range(0, LEAF_SIZE, LANES):
                    estimates = load(centers.biases, leaf * LEAF_SIZE + lane) - splat(weight) * load(
                        sums, offset + lane
                    )
                    center_bits |= compare_less_equal(estimates, splat(scores[row])) << lane
                center_bits &= centers.leaves.masks[leaf]
                while center_bits:
                    lane = count_trailing_zeros(center_bits)
                    score = centers.biases[leaf * LEAF_SIZE + lane] - weight * sums[offset + lane]
                    if score < scores[row]:
                        labels[row], scores[row] = leaf * LEAF_SIZE + lane, score
                    center_bits &= center_bits - 1


@nonallocating_kernel
def _add_by_label(vectors: Array, labels: Array, sums: Array) -> None:
    for row in range(len(labels)):
        vector, total = vectors[row], sums[labels[row]]
        for j in range(len(vector)):
            total[j] += vector[j]


def _encode_centers(centers: Array) -> CodeLayout:
    identity = ScoreSpace(False, np.zeros(centers.shape[1]), 1.0)
    return build_code_layout(centers, np.arange(len(centers)), np.array([len(centers)]), Metric.EUCLIDEAN, identity)


def _find_nearest_centers(centers: CodeLayout, rows: QueryCodes) -> tuple[Array, Array]:
    row_count = len(rows.words)
    labels, scores = np.zeros(row_count, np.int64), np.full(row_count, np.inf, np.float32)
    row_indices = np.minimum(np.arange(row_count + TILE_QUERIES), row_count - 1)
    _fill_nearest_centers(centers, rows, row_indices, allocate_aligned_zeros(TILE_QUERIES * LEAF_SIZE), labels, scores)
    return labels, scores


def _fit_centers(points: Array, space: ScoreSpace, sample_rows: Array, center_count: int) -> CodeLayout:
    """`sample_rows` are in random order."""
    sample = np.empty((len(sample_rows), points.shape[1]), np.float32)

    def encode_rows(part: slice) -> QueryCodes:
        sample[part] = space.transform(points[sample_rows[part]])
        return QueryCodes.from_vectors(sample[part])

    parts = parallel_map(encode_rows, split_range(len(sample), ROWS_PER_TASK))
    centers = sample[:center_count].copy()
    for iteration in track_progress(range(len(SAMPLE_FRACTIONS)), "fitting cells"):
        used_parts = parts[: math.ceil(SAMPLE_FRACTIONS[iteration] * len(parts))]
        results = parallel_map(partial(_find_nearest_centers, _encode_centers(centers)), used_parts)
        labels, sums = np.concatenate([labels for labels, _ in results]), np.zeros(centers.shape)
        _add_by_label(sample, labels, sums)
        sizes = np.bincount(labels, minlength=len(centers))
        means = (sums / np.maximum(sizes, 1)[:, None]).astype(np.float32)
        centers = means[sizes > MIN_SIZE_RATIO * len(labels) / center_count]
        if iteration < len(SAMPLE_FRACTIONS) - 1:  # Each dropped center splits a large cell.
            rows = np.flatnonzero(sizes[labels] >= sizes[labels].mean())[iteration:][: center_count - len(centers)]
            centers = np.vstack([centers, (1 - SPLIT_STEP) * means[labels[rows]] + SPLIT_STEP * sample[rows]])
    return _encode_centers(centers)


def partition_by_kmeans(points: Array, metric: Metric, training_rows: Array) -> list[Array]:
    """Returns each cell's row indices, by ascending residual norm, so that a leaf's rows suit one quantization step.

    The centers are fitted on a prefix of `training_rows`, which are row indices in random order.
    """
    center_count = max(min(round(2 * len(points) ** 0.5), len(points) // MIN_MEAN_CELL_ROWS), 1)
    space = ScoreSpace.from_points(points, Metric.COSINE if metric == Metric.COSINE else Metric.EUCLIDEAN)
    centers = _fit_centers(points, space, training_rows[: center_count * SAMPLE_ROWS_PER_CELL], center_count)

    def assign_rows(part: slice) -> tuple[Array, Array]:
        vectors = space.transform(points[part])
        rows = QueryCodes.from_vectors(vectors)
        labels, scores = _find_nearest_centers(centers, rows)
        return labels, scores + rows.bounds[:, 1] ** 2 - 2 * np.einsum("ij,j->i", vectors, centers.means[0])

    results = parallel_map(assign_rows, split_range(len(points), ROWS_PER_TASK))
    labels, scores = map(np.concatenate, zip(*results, strict=True))
    return [
        cell[np.argsort(scores[cell], kind="stable")]
        for group in group_by_label(labels)
        for cell in split_into_cells(points, group)
    ]
