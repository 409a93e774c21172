"""The job behind `mixture_fit`."""

from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, to_arrow
from duckclust.categorical.jobs.codebook import list_categories
from duckclust.categorical.jobs.mixed_columns import MixedEncoder, MixedSample, encode_sample
from duckclust.categorical.jobs.mixed_model import MixedLabeler
from duckclust.categorical.jobs.mixture import build_shares
from duckclust.categorical.jobs.model import build_categorical_model_table
from duckclust.categorical.mixed_fitting import fit_mixed_mixture
from duckclust.categorical.mixed_scoring import MixedMixture
from duckclust.categorical.mixture import DEFAULT_MAX_K
from duckclust.core import Array, InputError
from duckclust.core.outliers import OutlierScale
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.k_range import KRange
from duckclust.features.profile import ALL_ROLES, NUMERIC_ROLES, get_weight_column, profile_source, read_row_weights
from duckclust.features.roles import is_feature_type
from duckclust.models.cluster_sample import LabeledRows
from duckclust.models.profiles import ClusterProfiles
from duckclust.models.summaries import summarize_clusters

SAMPLE_SIZE = 20_000  # Distinct rows. More give more accurate parameters, and slower refinement.
MAX_K = 200  # Time grows with the square of k, and the model stores k covariance matrices.
MAX_COLUMNS = 2000  # The sample then still has 4,000 rows.


class _SizeReducer:
    """Sums the weights of each cluster's rows."""

    def __init__(self, labeler: MixedLabeler, weight_column: str | None) -> None:
        self.labeler, self.weight_column = labeler, weight_column
        self.sizes = np.zeros(len(labeler.parameters.cluster_numbers))

    def add(self, rows: pa.StructArray) -> None:
        weights = read_row_weights(rows, self.weight_column)
        self.sizes += np.bincount(self.labeler.label_rows(rows).cluster, weights, len(self.sizes))

    def merge(self, other: Self) -> None:
        self.sizes += other.sizes


def _to_lists(values: Array) -> pa.Array:
    """Returns a list for each index of the first axis. The lists may be empty."""
    return build_list_array(to_arrow(values.ravel()), [values[0].size] * len(values))


def _compute_centers(sample: MixedSample, mixture: MixedMixture) -> Array:
    """Returns a row for each cluster, with the numeric and temporal columns in their order. A flag gets its mean."""
    encoder = sample.encoder
    centers = dict(
        zip(encoder.vectors.columns, encoder.scale.inverse_transform(mixture.gaussians.means).T, strict=True)
    )
    names = [decision.name for decision in sample.decisions if decision.role in NUMERIC_ROLES]
    for column, attribute in enumerate(encoder.attributes):
        if attribute.name in names:
            probabilities = mixture.probabilities[encoder.domains.get_code_slice(column)]
            centers[attribute.name] = np.einsum("i,ij->j", np.array(attribute.values, float), probabilities)
    return np.array([centers[name] for name in names]).reshape(len(names), len(mixture.weights)).T


def _summarize_mixture(header: dict[str, Any], encoder: MixedEncoder, means: Array, labeled: LabeledRows) -> Table:
    """Counts each value's share in the labeled rows, because the mixture's probabilities include a prior."""
    group_count, code_count = len(means) + 1, encoder.domains.code_count + 2
    counts, offsets = np.zeros(group_count * code_count), labeled.labels * code_count + 2
    for codes in labeled.rows.codes:
        counts += np.bincount(offsets + codes, labeled.weights, len(counts))
    sizes = np.bincount(labeled.labels, labeled.weights, group_count)[1:]
    shares = counts.reshape(group_count, -1)[1:, 2:].T / np.where(sizes > 0, sizes, 1)
    categories, centers = list_categories(encoder.attributes, shares, {}), encoder.scale.inverse_transform(means)
    profiles = ClusterProfiles.from_header(header, encoder.vectors.columns, encoder.scale, centers, categories)
    return summarize_clusters(profiles, labeled)


def fit_mixed_model(call: Call) -> Job[Table]:
    k_range, seed = KRange.from_call(call, MAX_K, DEFAULT_MAX_K), call.get_seed()
    candidates = call.get_named_columns("columns") if call.is_set("columns") else call.filter_columns(is_feature_type)
    if len(candidates) > MAX_COLUMNS:
        raise InputError(f"there are {len(candidates)} columns, and the limit is {MAX_COLUMNS}; name fewer")
    profile = yield from profile_source(call, ALL_ROLES, SAMPLE_SIZE)
    sample = encode_sample(call, profile)
    k_range.require_distinct_rows(len(sample.rows.weights))
    mixture, selection, dominant_column = fit_mixed_mixture(
        sample.rows, sample.encoder.domains, sample.encoder.column_weights, sample.is_automatic, *k_range[1:], seed
    )
    if dominant_column is not None:
        sample = sample.lower_column_weight(dominant_column)

    encoder, k = sample.encoder, len(mixture.weights)
    labeler = MixedLabeler.from_mixture(encoder, mixture, np.arange(1, k + 1))
    clusters, distances = labeler.label_features(features := encoder.read_features(profile.sample.rows))
    if profile.sample.is_complete:
        sizes = np.bincount(clusters, profile.weights, k + 1)[1:]
    else:
        sizes = (yield from scan_batches(partial(_SizeReducer, labeler, get_weight_column(call)))).sizes[1:]
    header = {
        "columns": [decision.name for decision in sample.decisions if decision.role != "excluded"],
        **encoder.to_json(),
        "decisions": [decision.to_json() for decision in sample.decisions],
        **({} if k_range.k else {"k_scores": selection.to_json()}),
        **profile.sample.header_counts,
        "variant_columns": [name for name, *_ in encoder.attributes if call.column_types[name] == "VARIANT"],
        "settings": {"k": k, "seed": seed},
        "outliers": OutlierScale.fit(np.asarray(distances), profile.weights).to_json(),
    }
    table = {
        "n": sizes.round().astype(np.int64),
        "center": _to_lists(_compute_centers(sample, mixture)),
        "weight": mixture.weights,
        "shares": build_shares(encoder.attributes, mixture.probabilities),
        "means": _to_lists(mixture.gaussians.means),
        "variances": _to_lists(mixture.gaussians.variances),
        "residual_variances": _to_lists(mixture.gaussians.residual_variances),
        "coefficients": _to_lists(mixture.gaussians.coefficients),
    }
    if call.arguments["is_summarized"]:
        labeled = LabeledRows(features, profile.weights, clusters)
        table |= _summarize_mixture(header, encoder, mixture.gaussians.means, labeled)
    return build_categorical_model_table("mixture", header, table["n"], table)
