"""The scale in which a stream's first batch is summarized."""

from functools import partial

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.parallel import parallel_map
from duckclust.core.scaling import MAX_MAGNITUDE, Scale
from duckclust.execution.protocol import Job
from duckclust.execution.sampling import draw_sample
from duckclust.features.profile import read_row_weights
from duckclust.features.sentinel_imputation import find_sentinels, impute_sentinels
from duckclust.features.vectors import compute_sample_keys
from duckclust.streams.jobs.adaptive_scale import add_logarithms, discount_extreme_rows, sample_features
from duckclust.streams.jobs.batches import SCALE_SAMPLE_SIZE, SortedBatch
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.summary_scaling import require_finite_square, to_summary_units


def fit_initial_scale(
    batch: SortedBatch, columns: StreamColumns, compresses_skew: bool = True
) -> Job[tuple[Scale, StreamColumns]]:
    """Returns the scale of all rows, or of a sample of a large batch, and `columns` with its decisions.

    With `compresses_skew`, a skewed column whose scale is 'auto' gets a logarithm.
    """
    options, statistics = columns.options, batch.new_rows.reducer
    scale = options.create_identity_scale(columns.get_explicit_log_units(min(statistics.widths)))
    require_finite_square(scale, statistics.max_magnitude)
    if not options.is_standardized.any():
        return options.apply_weights(scale), columns
    # The buffer's size follows memory_limit, so it must not decide whether to sample.
    rows = None if statistics.scale_sample.expected_size else batch.buffered_rows
    if rows is None:
        points, weights = yield from _draw_scale_sample(batch)
    else:
        points = rows.points[np.concatenate([indices[:: len(batch.block_indices)] for indices in batch.block_indices])]
        points, weights = _weight_sample(batch, points)
    if not batch.reader.vectors.is_list:
        _require_nonzero_squares(batch.reader.vectors.columns, to_summary_units(scale.log_units, points))
    columns = columns.add_sentinels(find_sentinels(points, options.is_adjustable, []))
    points = impute_sentinels(points, columns.sentinels)
    explicit_scale = scale
    if compresses_skew:
        scale = add_logarithms(scale, options.is_adjustable, points, weights)
    _, mean, deviations, *_ = Scale.fit("standard", to_summary_units(scale.log_units, points), weights)
    if rows is not None and len(points) < len(rows.points):  # A sample can miss the few rows in which a column varies.
        is_exact = scale.log_units == explicit_scale.log_units
        is_exact[[sentinel.column_index for sentinel in columns.sentinels]] = False
        moments = _compute_moments(explicit_scale, batch, rows.points)
        mean, deviations = np.where(is_exact, moments, (mean, deviations))
    scale = options.replace_moments(scale, mean, deviations)
    if options.is_auto.any():
        scale = discount_extreme_rows(scale, sample_features(scale, points, weights), options.is_auto)
    return options.apply_weights(scale), columns.mark_skewed_columns(scale)


def _require_nonzero_squares(names: list[str], points: Array) -> None:
    """Summaries hold squares in the source's units, where such a column would count as constant."""
    for name, magnitude in zip(names, np.abs(points).max(0).tolist(), strict=True):
        if 0 < magnitude < 1 / MAX_MAGNITUDE:
            raise InputError(f'the values of "{name}", such as {magnitude:g}, are too small to square; multiply them')


def _compute_moments(scale: Scale, batch: SortedBatch, points: Array) -> tuple[Array, Array]:
    """Returns the means and deviations in summary units, with a deviation of 1 for a constant column."""

    def summarize_block(indices: Array) -> ClusterFeatures:
        block = points.take(indices, axis=0)
        features = to_summary_units(scale.log_units, batch.reader.get_features(block))
        return ClusterFeatures.from_groups(features, np.zeros_like(indices), 1, batch.reader.get_weights(block))

    blocks = parallel_map(summarize_block, batch.block_indices)
    [n], [mean], [scatter] = ClusterFeatures.concatenate(blocks).sum_by_group(np.zeros(len(blocks), np.int64), 1)
    return mean, np.where(scatter > 0, np.sqrt(scatter / n), 1.0)


def _weight_sample(batch: SortedBatch, points: Array) -> tuple[Array, Array]:
    """Returns the features of a uniform sample of the batch, and weights that represent all its rows."""
    factor = batch.new_rows.reducer.complete_count / len(points)
    return batch.reader.get_features(points), batch.reader.get_weights(points) * factor


def _draw_scale_sample(batch: SortedBatch) -> Job[tuple[Array, Array]]:
    """Returns points and their weights."""
    statistics, vectors = batch.new_rows.reducer, batch.reader.vectors
    if statistics.scale_sample.size and (points := statistics.scale_sample.release_points()) is not None:
        return _weight_sample(batch, points)
    compute_keys = partial(compute_sample_keys, vectors, batch.reader.seed, SCALE_SAMPLE_SIZE, 1)
    sample = yield from draw_sample(partial(compute_keys, weight_column=batch.reader.weight_column))
    return vectors.read_points(sample.rows), sample.weights * read_row_weights(sample.rows, batch.reader.weight_column)
