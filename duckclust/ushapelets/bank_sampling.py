"""Chooses the shapelets of `method := 'auto'`: samples a bank at several scales, and prunes it."""

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.exact_distance import z_normalize_rows
from duckclust.ushapelets.features import (
    FEATURES_PER_SHAPELET,
    SeriesView,
    ShapeletBank,
    ShapeletGroup,
    get_match_heights,
)
from duckclust.ushapelets.series_set import MIN_WINDOW_LENGTH, ROW, LengthRange, SeriesSet, drop_short_lengths

SCALE_COUNT = 10  # More scales sample the length range more finely, but leave fewer shapelets at each.
TARGET_POINT_COUNT = 16  # Shapelets are downsampled to about this size, so that cost does not grow with length.
LENGTH_QUANTILE = 0.1  # Shapelet lengths derive from this quantile, so that they fit at least 90% of the series.
MAX_LENGTH_FRACTION = 0.85  # Below 1, so that the longest shapelet still has several offsets to match at.
DEFAULT_MIN_LENGTH = 6  # Shorter shapelets detect finer detail, but match noise more often.


def compute_auto_length_range(series_set: SeriesSet) -> LengthRange:
    """Returns the default range of shapelet lengths for `method := 'auto'`."""
    length = int(np.quantile(drop_short_lengths(series_set.gap_free_lengths), LENGTH_QUANTILE, method="lower"))
    return LengthRange(min(DEFAULT_MIN_LENGTH, length // 2), int(MAX_LENGTH_FRACTION * length + 0.5))


def sample_shapelet_bank(
    series_set: SeriesSet, length_range: LengthRange, shapelet_count: int, rng: np.random.Generator
) -> ShapeletBank:
    """Samples about `shapelet_count` windows, divided evenly among the channels, scales and differencing orders."""
    views: dict[SeriesView, None] = {}
    for channel in range(len(series_set.channels)):
        for span in np.geomspace(*length_range, SCALE_COUNT).round().astype(int).tolist():
            stride = max(round(span / TARGET_POINT_COUNT), 1)
            views[SeriesView(channel, stride, 0, span // stride)] = None
            if span // stride > MIN_WINDOW_LENGTH:
                views[SeriesView(channel, stride, 1, span // stride - 1)] = None
    count_per_view = -(-shapelet_count // len(views))
    groups = []
    for view in views:
        lengths, channels = np.full(count_per_view, view.span), np.full(count_per_view, view.channel)
        windows = series_set.sample_windows(lengths, rng, channels)
        if len(windows):
            values = z_normalize_rows(series_set.extract_shapelets(windows).values).values.reshape(len(windows), -1)
            shapelets = view.transform_windows(values)
            shapelets = z_normalize_rows(Ragged.from_rows(shapelets.round(9))).values.reshape(shapelets.shape)
            # A shapelet's best match in its source series is itself, which gives its height.
            bank = ShapeletBank([ShapeletGroup(view, shapelets, np.ones(len(shapelets)))])
            source_features = bank.compute_features(series_set.take(windows[:, ROW]))
            groups.append(ShapeletGroup(view, shapelets, get_match_heights(source_features).diagonal().copy()))
    if not groups:
        raise InputError("every series is flat, so there are no shapelets; use kmeans_cluster to cluster by level")
    return ShapeletBank(groups)


def prune_bank(bank: ShapeletBank, features: Array, labels: Array, fraction: float) -> tuple[ShapeletBank, Array]:
    """Returns the `fraction` of each group with the largest between-cluster variance, and its feature columns."""
    sizes = np.bincount(labels)
    totals = np.eye(len(sizes), dtype=np.float32)[labels].T @ features
    variances = (totals**2 / sizes[:, None]).sum(0).reshape(-1, FEATURES_PER_SHAPELET).sum(1)
    groups, selected = [], []
    for offset, group in zip(bank.offsets[:-1], bank.groups, strict=True):
        count = len(group.shapelets)
        selected_count = 2 * max(round(count * fraction / 2), 1)  # Even, because the kernel processes pairs.
        best = np.sort(np.argsort(-variances[offset : offset + count])[:selected_count])
        groups.append(group.take(best))
        selected.append(offset + best)
    columns = np.concatenate(selected)[:, None] * FEATURES_PER_SHAPELET + np.arange(FEATURES_PER_SHAPELET)
    return ShapeletBank(groups), columns.ravel()
