"""The function behind the agreement aggregates, and the job behind `cluster_quality`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_list_lengths, get_validity_mask, to_arrow, to_float64, view_values
from duckclust.arrow.encodings import normalize_intervals
from duckclust.arrow.hashing import hash_arrow_rows
from duckclust.core import Array, InputError
from duckclust.core.agreement import MEASURES, Contingency
from duckclust.core.ragged import compute_offsets
from duckclust.core.scaling import Scale, require_squarable
from duckclust.execution.call import Call, find_name, format_names
from duckclust.execution.protocol import Job, Table, scan_rows
from duckclust.execution.sampling import Sample, SampleKeys, draw_sample
from duckclust.features.encoder import get_column_weights, get_scale_methods, sample_points
from duckclust.features.vectors import VectorColumns, compute_sample_keys, get_complete_mask
from duckclust.models.prediction import LABEL_COLUMNS
from duckclust.scoring.quality import ClusterSums, compute_davies_bouldin, compute_silhouette

SAMPLE_SIZE = 20_000  # Distinct rows. Each silhouette value costs one distance per sampled row.
MIN_SAMPLE_SIZE = 1000  # Very wide rows get a smaller sample, but mean distances still need this many.
SUM_BOUND_FACTOR = 64  # Sums stay exact up to this multiple of the sample's estimate, at a cost of 6 bits.

type TermFunction = Callable[[Array, Array], Array]  # Maps label hashes and points to a row of terms for each point.


def _number_labels(orders: pa.Array, offsets: Array) -> Array:
    """Returns a label number for each cell, from the result of `_dc_grade_labels`. `offsets` delimit SQL groups.

    Equal labels keep their order in both sorts, so they share the difference of their two positions, and no others do.
    """
    starts = np.repeat(offsets[:-1], np.diff(offsets))
    ascending, descending = (view_values(lists.flatten()) - 1 + starts for lists in orders.flatten().flatten())
    differences = np.empty(len(starts), np.int64)
    differences[ascending] = positions = np.arange(len(starts))
    differences[descending] -= positions
    return differences


def _build_contingency(first_labels: Array, second_labels: Array, counts: Array) -> Contingency:
    """Merges the cells that `histogram` separated although their labels are equal."""
    first, second = first_labels - first_labels.min(), second_labels - second_labels.min()
    cells, inverse = np.unique(first * (width := second.max() + 1) + second, return_inverse=True)
    return Contingency.from_cells(*np.divmod(cells, width), np.bincount(inverse, counts))


def compute_agreement(measures: pa.Array, first_orders: pa.Array, second_orders: pa.Array, counts: pa.Array) -> Array:
    """Returns one score per SQL group, from its row counts by pair of labels. An empty group gets NaN."""
    offsets = compute_offsets(get_list_lengths(counts))
    cells = _number_labels(first_orders, offsets), _number_labels(second_orders, offsets), to_float64(counts.flatten())
    scores = np.full(len(counts), np.nan)
    for group, measure in enumerate(measures.to_pylist()):
        if (start := offsets[group]) < (end := offsets[group + 1]):
            scores[group] = MEASURES[measure](_build_contingency(*(column[start:end] for column in cells)))
    return scores


def _hash_labels(labels: pa.Array, seed: int = 0) -> Array:
    if pa.types.is_interval(labels.type):  # 30 days and 1 month are one label.
        labels = to_arrow(normalize_intervals(labels))
    return hash_arrow_rows([labels], seed, is_exact=True)


class _LabeledSource(NamedTuple):
    """The feature columns and the label column of a source."""

    vectors: VectorColumns
    label_column: str

    def compute_sample_keys(self, seed: int, rows: pa.StructArray) -> SampleKeys:
        hashes, is_valid, sample_size, _ = compute_sample_keys(self.vectors, seed, SAMPLE_SIZE, MIN_SAMPLE_SIZE, rows)
        labels = rows.field(self.label_column)
        return SampleKeys(hashes ^ _hash_labels(labels, seed), is_valid & get_validity_mask(labels), sample_size)

    def read_labeled_points(self, rows: pa.StructArray) -> tuple[Array, Array, Array]:
        """Returns the label hashes and points of the rows that have a label and all features, and their mask."""
        labels, points = rows.field(self.label_column), self.vectors.read_points(rows)
        is_valid = get_complete_mask(points) & get_validity_mask(labels)
        return _hash_labels(labels)[is_valid], points[is_valid], is_valid


class _TermSumReducer(ClusterSums):
    """Sums `compute_terms` of the scaled points by label."""

    def __init__(self, source: _LabeledSource, scale: Scale, compute_terms: TermFunction, bounds: Array) -> None:
        super().__init__(bounds)
        self.source, self.scale, self.compute_terms = source, scale, compute_terms

    def add(self, rows: pa.StructArray) -> None:
        labels, points, _ = self.source.read_labeled_points(rows)
        self.add_values(labels, self.compute_terms(labels, self.scale.transform(points)))


def _compute_moment_terms(_labels: Array, points: Array) -> Array:
    require_squarable(float(np.abs(points).max(initial=0)))
    return np.column_stack([np.ones(len(points)), points, points**2])


def _compute_distance_terms(center_labels: Array, centers: Array, labels: Array, points: Array) -> Array:
    """Returns each point's distance and squared distance to its center. `center_labels` must be sorted."""
    squared_distances = ((points - centers[np.searchsorted(center_labels, labels)]) ** 2).sum(1)
    return np.column_stack([np.sqrt(squared_distances), squared_distances])


def _sample_labeled_rows(call: Call) -> Job[tuple[_LabeledSource, Sample, Scale | None]]:
    """Also returns the scale that a fit would give separate columns."""
    label_column, seed = call.get_named_column("cluster_column"), call.get_seed()
    names = filter(None, [label_column, *(find_name(name, call.column_types) for name in LABEL_COLUMNS)])
    reserved = dict.fromkeys(names, "label column")
    if (vectors := VectorColumns.find_list_column(call, tuple(reserved))) is None:
        points = yield from sample_points(call, SAMPLE_SIZE, MIN_SAMPLE_SIZE, reserved, key_column=label_column)
        return _LabeledSource(points.vectors, label_column), points.sample, points.scale
    call.require_rows()
    sample = yield from draw_sample(partial(_LabeledSource(vectors, label_column).compute_sample_keys, seed))
    return _LabeledSource(vectors._replace(width=vectors.read_points(sample.rows).shape[1]), label_column), sample, None


def compute_quality(call: Call) -> Job[Table]:
    """Returns one row: the silhouette of a sample, and the Davies-Bouldin index and SSQ of all rows."""
    source, sample, fit_scale = yield from _sample_labeled_rows(call)
    labels, points, is_valid = source.read_labeled_points(sample.rows)
    if not len(weights := sample.weights[is_valid]):
        raise InputError(
            f'no row has both a label in "{source.label_column}" and values in '
            f"{format_names(source.vectors.columns)}; check cluster_column"
        )

    def sum_terms(scale: Scale, compute_terms: TermFunction) -> Job[_TermSumReducer]:
        bounds = SUM_BOUND_FACTOR * np.einsum(
            "i,ij->j", weights, np.abs(compute_terms(labels, scale.transform(points)))
        )
        return scan_rows(partial(_TermSumReducer, source, scale, compute_terms, bounds))

    [method, *other_methods] = set(get_scale_methods(call, source.vectors))
    if fit_scale and (method == "auto" or other_methods):
        scale, moments = fit_scale, (yield from sum_terms(fit_scale, _compute_moment_terms))
        correction = np.ones(points.shape[1])
    else:
        # Moments of standardized values avoid cancellation. The requested scale is then derived from them.
        scale = Scale.fit("log" if method == "log" else "standard", points, weights)
        moments = yield from sum_terms(scale, _compute_moment_terms)
        means, mean_squares = np.split(moments.sums[:, 1:].sum(0) / moments.sums[:, 0].sum(), 2)
        variances = mean_squares - means**2
        correction = 1 / scale.divisor if method == "none" else np.sqrt(np.where(variances > 0, variances, 1))
        given_weights = get_column_weights(call, source.vectors.columns)
        correction = correction / [given_weights.get(name, 1.0) for name in source.vectors.columns]
    scale, sizes = scale._replace(divisor=scale.divisor * correction), moments.sums[:, 0]
    centers = moments.sums[:, 1 : 1 + points.shape[1]] / sizes[:, None] / correction

    distance_sums = (yield from sum_terms(scale, partial(_compute_distance_terms, moments.labels, centers))).sums
    row_weight = 1.0 if sample.is_complete else float(weights.min())
    scores = {
        "silhouette": compute_silhouette(scale.transform(points), weights, labels, row_weight, call.get_seed()),
        "davies_bouldin": compute_davies_bouldin(centers, distance_sums[:, 0] / sizes),
        "ssq": distance_sums[:, 1].sum(),
    }
    return {name: np.array([score]) for name, score in scores.items()}
