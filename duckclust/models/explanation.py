"""The job of `cluster_explain`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, get_validity_mask, to_arrow, view_values
from duckclust.arrow.formatting import format_values
from duckclust.core import Array, InputError
from duckclust.core.ragged import compute_offsets
from duckclust.execution.call import Call
from duckclust.execution.chunk_kernel import CompiledMapper
from duckclust.execution.protocol import RowMapper
from duckclust.models.deviations import DeviationModel, find_reasons
from duckclust.models.prediction import create_model_label_mapper, create_null_label_mapper, load_predictor
from duckclust.models.profiles import ClusterProfiles, ProfiledPredictor, has_statistics, read_statistics, score_shares
from duckclust.models.storage import Model, read_model
from duckclust.models.summaries import CORRELATION_UNIT

MAX_TOP = 100  # Selecting takes time in proportion to top times the number of features.
MIN_EIGENVALUE = 0.005  # Of a correlation matrix. Above the stored rounding error, and finite for duplicate columns.
CONSTANT_SPREAD = 0.05  # For a cluster with one value in a dimension, as a fraction of the deviation among all.
CLUSTER_FIELD = "_dc_cluster"
PLAIN_TYPES = ("DOUBLE", "INTEGER", "SMALLINT", "TINYINT")

type Explainer = Callable[[pa.StructArray, Array], pa.Array]
"""Maps rows and their cluster indices, or -1, to lists of reasons."""


def create_explanation_mapper(call: Call) -> RowMapper:
    """The mapper labels rows, and gives reasons for the rows that come back with their label in CLUSTER_FIELD."""
    call.reject_column_conflicts(["reasons"])
    top = call.get_integer("top", maximum=MAX_TOP)
    find_row_reasons: RowMapper
    if (model := read_model(call.payload)) is None:
        label_rows, find_row_reasons = create_null_label_mapper(call), _create_null_reasons
    elif model.algorithm == "ushapelet":
        raise InputError("a series model has no columns to compare; use ushapelet_anomalies")
    else:
        predictor = load_predictor(model, "get_profiles", "cannot label rows; pass the result of a _fit function")
        label_rows = create_model_label_mapper(call, model, predictor)
        find_row_reasons = _create_reason_mapper(call, model.sort_by_precedence(), predictor, top)
    call.used_columns = [*(call.used_columns or ()), CLUSTER_FIELD]

    def map_rows(rows: pa.StructArray) -> Any:
        return find_row_reasons(rows) if rows.type.get_field_index(CLUSTER_FIELD) >= 0 else label_rows(rows)

    return replace(label_rows, map_rows=map_rows) if isinstance(label_rows, CompiledMapper) else map_rows


def _create_null_reasons(rows: pa.StructArray) -> pa.Array:
    return pa.nulls(len(rows))


def _create_reason_mapper(call: Call, model: Model, predictor: Any, top: int) -> RowMapper:
    explain_rows: Explainer
    if model.algorithm == "rock" and model.header["is_list"]:
        explain_rows = predictor.create_basket_explainer(call, top)
    else:
        explain_rows = _FeatureExplainer(call, model, predictor, top)
    cluster_indices = model.index_clusters()

    def find_row_reasons(rows: pa.StructArray) -> pa.Array:
        numbers = rows.field(CLUSTER_FIELD)
        return explain_rows(rows, cluster_indices[view_values(numbers) * get_validity_mask(numbers)])

    return find_row_reasons


def _build_deviation_model(model: Model, profiles: ClusterProfiles) -> DeviationModel:
    scale, (k, width) = profiles.scale, profiles.centers.shape
    centers = np.array(scale.transform(profiles.centers) if width else profiles.centers, order="C")
    spreads, precisions = np.ones((k, width)) if profiles.spreads is None else profiles.spreads, np.empty((k, 0, 0))
    if has_statistics(model) and width:
        statistics = read_statistics(model)
        spreads = np.array([entry["spreads"] for entry in statistics])
        deviations = np.sqrt(centers.var(0) + (spreads**2).mean(0))
        spreads = np.where(spreads > 1e-9 * deviations, spreads, CONSTANT_SPREAD * np.where(deviations, deviations, 1))
        if statistics[0]["correlations"]:
            pairs = np.array([entry["correlations"] for entry in statistics]) / CORRELATION_UNIT
            precisions = _invert_correlations(pairs, width, model.get_floats("n"))
    shares = [np.pad(category.shares, ((0, 0), (0, 1))) for category in profiles.categories]  # With an unknown value.
    scores = [score_shares(part, part.max(1, keepdims=True)) for part in shares]
    code_scores = np.hstack([np.empty((k, 0)), *(part[:, :-1] for part in scores)])
    unknown_scores = np.hstack([np.empty((k, 0)), *(part[:, -1:] for part in scores)])
    return DeviationModel(
        scale.log_units,
        scale.log_origins,
        scale.offset,
        scale.divisor,
        centers,
        1 / spreads,
        precisions,
        code_scores,
        unknown_scores,
    )


def _invert_correlations(pairs: Array, width: int, sizes: Array) -> Array:
    """Shrinks the correlations of a cluster with few rows for each dimension, which are mostly sampling error."""
    matrices = np.tile(np.eye(width), (len(pairs), 1, 1))
    shrinkage = np.minimum((width / np.maximum(sizes, 1)) ** 2 * 4, 1)
    matrices[:, *np.tril_indices(width, -1)] = pairs * (1 - shrinkage[:, None])
    eigenvalues, vectors = np.linalg.eigh(matrices)
    return np.einsum("kie,kje->kij", vectors / np.maximum(eigenvalues, MIN_EIGENVALUE)[:, None], vectors, order="C")


class _FeatureExplainer:
    def __init__(self, call: Call, model: Model, predictor: ProfiledPredictor, top: int) -> None:
        profiles = predictor.get_profiles()
        names = profiles.list_feature_names()
        self.read_features, self.top = predictor.create_feature_reader(call), min(top, len(names))
        self.deviation_model, self.typical = _build_deviation_model(model, profiles), profiles.format_typical_values()
        self.is_list, self.is_cosine = profiles.is_list, model.header.get("metric") == "cosine"
        self.columns = [*map(call.resolve_column, profiles.columns if self.is_list else names)]
        self.names = to_arrow(names if self.is_list else self.columns)
        # Group 0 has the columns whose text is that of their float64, so that one call formats them all.
        is_plain = np.array([call.column_types[name] in PLAIN_TYPES for name in self.columns])
        indices = np.arange(len(self.columns), dtype=np.int16)
        self.groups = np.where(is_plain & (indices < profiles.width), 0, indices + 1)

    def __call__(self, rows: pa.StructArray, clusters: Array) -> pa.Array:
        points, codes = self.read_features(rows).to_kernel_types()
        counts, shares = np.empty(len(rows), np.int64), np.empty(len(rows) * self.top)
        features = np.empty(len(shares), np.int16)
        count = find_reasons(self.deviation_model, points, codes, clusters, counts, features, shares)
        features, row_indices = features[:count], np.repeat(np.arange(len(rows)), counts)
        reasons = {
            "column_name": self.names.take(to_arrow(features)),
            "value": self._format_cells(rows, points, row_indices, features),
            "typical": self.typical.take(to_arrow(clusters[row_indices] * len(self.names) + features)),
            "contribution": shares[:count],
        }
        return build_list_array(to_arrow(reasons), counts, clusters >= 0)

    def _format_cells(self, rows: pa.StructArray, points: Array, row_indices: Array, features: Array) -> pa.Array:
        """Formats only the reported cells, since that takes longer than finding them."""
        if self.is_cosine:  # The typical values are of unit vectors too.
            return format_values(to_arrow(points[row_indices, features].astype(np.float32)))
        if self.is_list:
            lists = rows.field(self.columns[0])
            starts = compute_offsets(get_list_lengths(lists))
            return format_values(lists.flatten().take(to_arrow(starts[row_indices] + features)))
        if not (groups := self.groups[features]).any():
            return format_values(to_arrow(points[row_indices, features]))
        order = np.argsort(groups, kind="stable")
        plain, *others = np.split(order, np.cumsum(np.bincount(groups))[:-1])
        parts = [format_values(to_arrow(points[row_indices[plain], features[plain]]))]
        for name, cells in zip(self.columns, others, strict=False):
            if len(cells):
                parts.append(format_values(rows.field(name).take(to_arrow(row_indices[cells]))))
        positions = np.empty(len(order), np.intp)
        positions[order] = np.arange(len(order))
        return pa.concat_arrays(parts).take(to_arrow(positions))
