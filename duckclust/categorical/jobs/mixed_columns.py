"""Decides how a mixed mixture reads each column, and encodes the sample."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_float64
from duckclust.arrow.formatting import format_values
from duckclust.categorical.code_lookup import CodeLookup
from duckclust.categorical.encoding import MISSING, Domains
from duckclust.categorical.jobs.codebook import Attribute, Codebook
from duckclust.categorical.mixed_em import MixedRows
from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.hashing import hash_rows, to_hash_words
from duckclust.core.ragged import Ragged
from duckclust.core.relevance import MAX_CODES, NOISE_WEIGHT
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call, format_names
from duckclust.features.encoder import NOISE_REASON, fit_scale, get_scale_methods
from duckclust.features.profile import ALL_ROLES, NUMERIC_ROLES, SourceProfile, get_column_options, get_scaled_columns
from duckclust.features.roles import MAX_SMALL_DOMAIN, ColumnDecision
from duckclust.features.vectors import VectorColumns
from duckclust.models.profiles import FeatureRows

MAX_VALUES = 500  # Of a column. Rarer ones have too few sampled rows to tell the clusters apart.
MAX_TOTAL_VALUES = 20_000  # Bounds the size of a model of many categorical columns.
MAX_FLAG_MAGNITUDE = 2**53  # Above this, float64 cannot tell whole numbers apart.
MIN_ROWS_FOR_NOISE = 100  # In fewer rows, the test also misses the dependence of most informative columns.
DOMINANT_REASON = "would decide the clusters alone, and hide the groups of the other columns"


class MixedEncoder(NamedTuple):
    vectors: VectorColumns  # The Gaussian columns, by descending weight.
    scale: Scale
    codebook: Codebook | None  # The categories, and the numeric flags. None if there are neither.
    column_weights: Array  # For the columns of `vectors`, then those of `codebook`.

    @property
    def attributes(self) -> list[Attribute]:
        return list(self.codebook.attributes) if self.codebook else []

    @property
    def domains(self) -> Domains:
        return self.codebook.domains if self.codebook else Domains(np.zeros(1, np.int64), np.zeros(0, np.int64))

    @property
    def lookup(self) -> CodeLookup:
        if self.codebook:
            return self.codebook.lookup
        indices, offsets = np.zeros(0, np.int64), np.zeros(1, np.int64)
        cuts = Ragged(np.zeros(0), offsets)
        return CodeLookup(indices, indices, cuts, offsets, offsets, np.zeros(0, np.uint64), np.zeros(0, np.int32))

    def read_features(self, rows: pa.StructArray) -> FeatureRows:
        return FeatureRows(_read_points(self.vectors, rows), self.read_codes(rows))

    def read_codes(self, rows: pa.StructArray) -> Array:
        return _read_codes(self.codebook, rows)

    def to_json(self) -> dict[str, Any]:
        return {
            "gaussian_columns": self.vectors.columns,
            "scale": self.scale.to_json(),
            "categories": self.codebook and self.codebook.header,
            "column_weights": self.column_weights,
        }


class MixedSample(NamedTuple):
    encoder: MixedEncoder
    rows: MixedRows
    decisions: list[ColumnDecision]
    is_automatic: Array  # For each Gaussian column: whether the call leaves its scale and its weight to the fit.

    def lower_column_weight(self, index: int) -> MixedSample:
        """Records that the fit gave the Gaussian column `index` the weight of noise."""
        name, weights = self.encoder.vectors.columns[index], self.encoder.column_weights.copy()
        weights[index] *= NOISE_WEIGHT
        decisions = [
            decision._replace(weight=decision.weight * NOISE_WEIGHT, reason=f"{decision.reason}; {DOMINANT_REASON}")
            if decision.name == name
            else decision
            for decision in self.decisions
        ]
        return self._replace(encoder=self.encoder._replace(column_weights=weights), decisions=decisions)


def replace_flag_types(call: Call, flag_columns: list[str]) -> Call:
    """Returns a call whose flags are integers, so that a codebook finds them by number in any numeric type or text."""
    return Call(call.arguments, call.column_types | dict.fromkeys(flag_columns, "BIGINT"), call.row_count, None)


def _read_points(vectors: VectorColumns, rows: pa.StructArray) -> Array:
    return vectors.view_points(rows) if vectors.columns else np.empty((len(rows), 0))


def _read_codes(codebook: Codebook | None, rows: pa.StructArray) -> Array:
    return codebook.encode_rows(rows) if codebook else np.empty((0, len(rows)), np.int32)


def _list_frequent_values(name: str, profile: SourceProfile, max_count: int) -> Attribute:
    raise_if_cancelled()
    encoded = format_values(profile.sample.rows.field(name)).dictionary_encode()
    indices, values = to_float64(encoded.indices), encoded.dictionary.to_pylist()
    is_present = ~np.isnan(indices)
    totals = np.bincount(indices[is_present].astype(np.intp), profile.weights[is_present], len(values))
    ranked = sorted(zip((-totals).tolist(), values, strict=True))
    return Attribute(name, sorted(value for _, value in ranked[:max_count]))


def _merge_equal_rows(points: Array, codes: Array, weights: Array, seed: int) -> tuple[Array, Array]:
    """Returns an index and the total weight of each distinct row that has a value, in the order of their hashes."""
    words = to_hash_words(np.where(np.isfinite(points), points, np.inf))
    hashes = hash_rows(np.ascontiguousarray(np.hstack([words, codes.T.astype(np.uint64)])), seed)
    usable = np.flatnonzero((np.isfinite(points).any(1) | (codes >= 0).any(0)) & (weights > 0))
    _, first_indices, inverse = np.unique(hashes[usable], return_index=True, return_inverse=True)
    return usable[first_indices], np.bincount(inverse, weights[usable])


def _find_flag_values(values: Array) -> list[str]:
    """Returns the values of a column of two whole numbers, or else none. A Gaussian would isolate a rare one."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    is_flag = low < high and not ((values > low) & (values < high)).any() and max(-low, high) < MAX_FLAG_MAGNITUDE
    return [str(int(low)), str(int(high))] if is_flag and low.is_integer() and high.is_integer() else []


def _standardize_columns(scale: Scale, scaled: Array, indices: list[int]) -> tuple[Scale, Array]:
    """Returns some columns with mean 0 and deviation 1, which removes the column weights from their scale."""
    scaled, offset, divisor = scaled[:, indices], np.zeros(len(indices)), np.ones(len(indices))
    for index, values in enumerate(scaled.T):
        if len(present := values[~np.isnan(values), None]):
            _, [offset[index]], [divisor[index]], *_ = Scale.fit("standard", present, np.ones(len(present)))
    old_divisor = scale.divisor[indices]
    logs = scale.log_units[indices], scale.log_origins[indices]
    combined = Scale("auto", scale.offset[indices] + offset * old_divisor, divisor * old_divisor, *logs)
    return combined, (scaled - offset) / divisor


def encode_sample(call: Call, profile: SourceProfile) -> MixedSample:
    """Reads the arguments `scale`, `column_weights` and `seed`."""
    sample, explicit_scales = profile.sample, get_scaled_columns(call)
    profile = profile._replace(
        decisions=[
            decision._replace(role="categorical", reason="boolean")
            if decision.role == "numeric"
            and call.column_types[decision.name] == "BOOLEAN"
            and decision.name not in explicit_scales
            else decision
            for decision in profile.decisions
        ]
    )
    category_columns = profile.get_columns("categorical")
    max_values = int(np.clip(MAX_TOTAL_VALUES // max(len(category_columns), 1), MAX_SMALL_DOMAIN, MAX_VALUES))
    attributes = [_list_frequent_values(name, profile, max_values) for name in category_columns]
    vectors = VectorColumns.from_scalar_columns(profile.get_columns(*NUMERIC_ROLES))
    codebook = Codebook(attributes, call.column_types) if attributes else None
    points, codes = _read_points(vectors, sample.rows), _read_codes(codebook, sample.rows)
    # The priors count rows, so a sampled row weighs about 1, and small weights are scaled up to that.
    weights = profile.weights if sample.is_complete else profile.weights / np.median(sample.weights)
    indices, weights = _merge_equal_rows(points, codes, weights / min(weights.mean(), 1), call.get_seed())
    if not len(indices):
        names = format_names(profile.get_columns(*ALL_ROLES))
        raise InputError(f"every row lacks a value in {names}; fill the gaps, or name other columns")
    points = np.where(np.isfinite(points[indices]), points[indices], np.nan)
    codes_by_name = dict(zip(category_columns, codes[:, indices], strict=True))
    methods = dict(zip(vectors.columns, get_scale_methods(call, vectors), strict=True))
    scale, scaled, decision_list = fit_scale(call, vectors, profile.decisions, points, weights, codes_by_name)

    decisions = {decision.name: decision for decision in decision_list}
    value_counts = {attribute.name: len(attribute.values) for attribute in attributes}
    for name, decision in decisions.items():
        if (
            weights.sum() < MIN_ROWS_FOR_NOISE
            and NOISE_REASON in decision.reason
            and value_counts.get(name, 0) <= MAX_CODES
        ):
            decisions[name] = decision._replace(weight=1.0, reason=decision.reason.removesuffix(f"; {NOISE_REASON}"))
    flag_columns, gaussian_indices = [], []
    for index, name in enumerate(vectors.columns):
        values = _find_flag_values(np.where(np.isnan(scaled[:, index]), np.nan, points[:, index]))
        if values and decisions[name].role == "numeric" and name not in explicit_scales:
            attributes.append(Attribute(name, values))
            flag_columns.append(name)
            decisions[name] = decisions[name]._replace(transform="flag", reason=f"{decisions[name].reason}; two values")
        else:
            gaussian_indices.append(index)
    for attribute in attributes:
        if not attribute.values:
            decisions[attribute.name] = decisions[attribute.name].exclude("no values")
    attributes = [attribute for attribute in attributes if attribute.values]
    # A column is regressed on those before it, so a light one must not explain away a heavy one.
    gaussian_indices.sort(key=lambda index: -decisions[vectors.columns[index]].weight)
    vectors = VectorColumns.from_scalar_columns([vectors.columns[index] for index in gaussian_indices])
    scale, scaled = _standardize_columns(scale, scaled, gaussian_indices)
    codebook = Codebook(attributes, replace_flag_types(call, flag_columns).column_types) if attributes else None
    column_weights = np.array(
        [decisions[name].weight for name in [*vectors.columns, *(name for name, *_ in attributes)]]
    )
    encoder = MixedEncoder(vectors, scale, codebook, column_weights / min(column_weights.max(), 1))
    codes = np.maximum(encoder.read_codes(sample.rows)[:, indices], MISSING)
    indices, weights = _merge_equal_rows(scaled, codes, weights, call.get_seed())
    given_weights = get_column_options(call, "column_weights")
    is_automatic = np.array([methods[name] == "auto" and name not in given_weights for name in vectors.columns], bool)
    rows = MixedRows.from_scaled(scaled[indices], codes[:, indices], weights)
    return MixedSample(encoder, rows, [*decisions.values()], is_automatic)
