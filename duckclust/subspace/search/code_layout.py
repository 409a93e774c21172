"""The code layout: each row's residual from its cell's mean as 8-bit codes, with a bound on their error.

It suits dense vectors, where no box prunes. Scores are computed in a *score space*, in which float32 cannot overflow:
rows, as unit vectors for cosine, relative to `origin` and divided by `unit`. With a query q, a cell's mean c and a
residual r in that space, the score is

    |q - c|^2 + (|r|^2 + 2 c.r) - 2 q.r    for Euclidean and cosine, and
    2 - 2 q.c                   - 2 q.r    for dot, where q has unit length.

The first term is the cell's cost, the second is the row's bias, and the codes estimate the last.
"""

from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.simd import allocate_aligned_zeros
from duckclust.subspace.search.box_layout import CENTER_SAMPLE_ROWS, VALUES_PER_TASK, estimate_median
from duckclust.subspace.search.code_products import (
    CODE_OFFSET,
    LEAF_SIZE,
    MAX_QUERY_CODE,
    MAX_ROW_CODE,
    compute_code_step,
    compute_tile_products,
    count_query_words,
    pack_query_words,
    quantize_vector,
    row_reduction_kernel,
)
from duckclust.subspace.search.leaves import Leaves, Metric

MIN_UNIT = 1e-100  # Distances that underflow in float64 then also score 0, so their ties are found.
MAX_QUERY_NORM = 1e15  # In score space. The square of a larger norm could overflow float32.


class ScoreSpace(NamedTuple):
    is_normalized: bool
    origin: Array
    unit: float

    @classmethod
    def from_points(cls, points: Array, metric: int) -> ScoreSpace:
        origin = np.zeros(points.shape[1])
        if metric == Metric.COSINE:
            sample = cls(True, origin, 1.0).transform(points[:: len(points) // CENTER_SAMPLE_ROWS + 1].copy())
            return cls(True, sample.mean(0, np.float64), 1.0)
        if metric == Metric.EUCLIDEAN:
            origin[:] = estimate_median(points)
        parts = split_range(len(points), VALUES_PER_TASK // points.shape[1])
        max_square = max(parallel_map(lambda part: _find_max_squared_norm(points[part], origin), parts))
        return cls(False, origin, max(float(np.sqrt(max_square)), MIN_UNIT))

    def transform(self, points: Array) -> Array:
        vectors = np.empty(points.shape, np.float32)
        _fill_residuals(points, self, np.zeros(points.shape[1], np.float32), vectors)
        return vectors


class CodeLayout(NamedTuple):
    """Norms and steps are in score space."""

    metric: int
    leaves: Leaves
    space: ScoreSpace
    codes: Array  # Leaf after leaf, each of shape (pairs of dimensions, rows). A vector load may read past the last.
    biases: Array  # By slot. Likewise.
    leaf_bounds: Array  # For each leaf: its quantization step, its largest residual norm and its largest error norm.
    means: Array  # Of each cell, in float32.
    cell_norms: Array  # For each cell: the norm of its mean, and the largest and the RMS norm of its residuals.


class QueryCodes(NamedTuple):
    words: Array
    bounds: Array  # For each query: its quantization step, its norm and its error norm.

    @classmethod
    def from_vectors(cls, vectors: Array) -> QueryCodes:
        """Encodes float32 vectors in score space."""
        row_count, width = vectors.shape
        encoded = cls(np.empty((row_count, count_query_words(width)), np.int32), np.empty((row_count, 3)))
        codes = np.zeros(width + width % 2, np.int8)
        _encode_queries(vectors, codes, codes.view(np.int16), encoded)
        return encoded


@row_reduction_kernel
def _find_max_squared_norm(points: Array, origin: Array) -> float:
    max_square = 0.0
    for row in range(len(points)):
        square = 0.0
        for j in range(len(origin)):
            square += (points[row, j] - origin[j]) * (points[row, j] - origin[j])
        max_square = max(max_square, square)
    return max_square


@row_reduction_kernel
def _compute_inverse_norm(point: Array) -> float:
    square = 0.0
    for j in range(len(point)):
        square += np.float64(point[j]) * point[j]
    return 1 / np.sqrt(square)


@nonallocating_kernel
def _fill_residuals(points: Array, space: ScoreSpace, mean: Array, residuals: Array) -> None:
    """Not a reduction kernel, because reordering the subtractions would lose the residual of a distant origin."""
    origin, inverse_unit = space.origin, 1 / space.unit
    for row in range(len(points)):
        point, residual = points[row], residuals[row]
        factor = _compute_inverse_norm(point) if space.is_normalized else 1.0
        for j in range(len(point)):
            residual[j] = (point[j] * factor - origin[j]) * inverse_unit - mean[j]


@row_reduction_kernel
def _encode_queries(vectors: Array, codes: Array, pairs: Array, encoded: QueryCodes) -> None:
    for query in range(len(vectors)):
        step = compute_code_step(vectors[query], np.float64(MAX_QUERY_CODE))
        norm, error = quantize_vector(vectors[query], step, codes)
        encoded.bounds[query, 0], encoded.bounds[query, 1], encoded.bounds[query, 2] = step, norm, error
        pack_query_words(pairs, encoded.words[query])


@row_reduction_kernel
def _encode_leaf(layout: CodeLayout, leaf: int, mean: Array, residuals: Array, codes: Array, pairs: Array) -> float:
    """Returns the sum of the squared residual norms. `pairs` is the scratch array `codes`, viewed as int16."""
    first_slot, step, max_norm, max_error, total = layout.leaves.first_slots[leaf], 0.0, 0.0, 0.0, 0.0
    for residual in residuals:
        step = max(step, compute_code_step(residual, np.float64(MAX_ROW_CODE)))
    for lane in range(len(residuals)):
        residual, product = residuals[lane], np.float32(0)
        norm, error = quantize_vector(residual, step, codes)
        max_norm, max_error, total = max(max_norm, norm), max(max_error, error), total + norm * norm
        row_codes = layout.codes[first_slot * len(pairs) + lane :]
        for pair in range(len(pairs)):
            row_codes[np.uintp(pair * len(residuals))] = pairs[pair] ^ (CODE_OFFSET * 0x101)
        for j in range(len(mean)):
            product += mean[j] * residual[j]
        layout.biases[first_slot + lane] = 0 if layout.metric == Metric.DOT else norm * norm + 2 * product
    layout.leaf_bounds[leaf, 0], layout.leaf_bounds[leaf, 1], layout.leaf_bounds[leaf, 2] = step, max_norm, max_error
    return total


@row_reduction_kernel
def _encode_cells(
    layout: CodeLayout, points: Array, cells: Array, residuals: Array, sums: Array, codes: Array, pairs: Array
) -> None:
    """`cells` has each cell's index and row count. The arguments after it are scratch arrays."""
    leaves = layout.leaves
    for index in range(len(cells)):
        cell, row_count = cells[index, 0], cells[index, 1]
        mean, first_leaf = layout.means[cell], leaves.leaf_offsets[cell]
        cell_points = points[leaves.first_slots[first_leaf] :][:row_count]
        for j in range(len(mean)):
            sums[j] = 0
        for start in range(0, row_count, LEAF_SIZE):
            _fill_residuals(cell_points[start : start + LEAF_SIZE], layout.space, mean, residuals)  # The mean is 0.
            for lane in range(min(LEAF_SIZE, row_count - start)):
                for j in range(len(mean)):
                    sums[j] += residuals[lane, j]
        mean_square = max_norm = total = 0.0
        for j in range(len(mean)):
            mean[j] = sums[j] / row_count
            mean_square += np.float64(mean[j]) * mean[j]
        for start in range(0, row_count, LEAF_SIZE):
            leaf, leaf_points = first_leaf + start // LEAF_SIZE, cell_points[start : start + LEAF_SIZE]
            _fill_residuals(leaf_points, layout.space, mean, residuals)
            total += _encode_leaf(layout, leaf, mean, residuals[: len(leaf_points)], codes, pairs)
            max_norm = max(max_norm, layout.leaf_bounds[leaf, 1])
        norms = layout.cell_norms[cell]
        norms[0], norms[1], norms[2] = np.sqrt(mean_square), max_norm, np.sqrt(total / row_count)


@inline_kernel
def compute_leaf_products(layout: CodeLayout, leaf: int, words: Any, sums: Array) -> None:
    """Applies `compute_tile_products` to a leaf."""
    first_slots, pair_count = layout.leaves.first_slots, (layout.means.shape[1] + 1) >> 1
    start = first_slots[np.uintp(leaf)]
    stop = first_slots[np.uintp(leaf + 1)] if leaf + 1 < len(first_slots) else len(layout.leaves.id_ranks)
    compute_tile_products(layout.codes, start * pair_count, pair_count, stop - start, words, sums)


def build_code_layout(
    points: Array, id_ranks: Array, cell_sizes: Array, metric: Metric, space: ScoreSpace | None = None
) -> CodeLayout:
    """Lays out `points`, which are in cell order, and keeps a reference to them. No cell may be empty."""
    leaves, width = Leaves.from_cells(points, id_ranks, cell_sizes, LEAF_SIZE), points.shape[1]
    leaf_count, pair_count = len(leaves.masks), -(-width // 2)
    layout = CodeLayout(
        int(metric),
        leaves,
        space or ScoreSpace.from_points(points, metric),
        allocate_aligned_zeros(len(points) * pair_count // 2 + LEAF_SIZE).view(np.uint16),
        np.zeros(len(points) + LEAF_SIZE, np.float32),
        np.empty((leaf_count, 3), np.float32),
        np.zeros((len(cell_sizes), width), np.float32),
        np.empty((len(cell_sizes), 3)),
    )

    def encode_cells(cells: Array) -> None:
        residuals, codes = np.empty((LEAF_SIZE, width), np.float32), np.zeros(2 * pair_count, np.int8)
        _encode_cells(layout, points, cells, residuals, np.empty(width), codes, codes.view(np.int16))

    cells = np.column_stack([np.arange(len(cell_sizes)), cell_sizes])
    parallel_map(encode_cells, np.array_split(cells, min(-(-points.size // VALUES_PER_TASK), len(cells))))
    return layout
