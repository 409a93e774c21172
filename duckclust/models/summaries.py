"""The columns `statistics` and `description`, which a fit or an update adds to a model with centers."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.core import Array
from duckclust.core.assignment import CenterParameters, assign_to_centers
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.scaling import Scale
from duckclust.execution.protocol import Table
from duckclust.features.synthetic_rows import draw_synthetic_rows
from duckclust.models.cluster_sample import ClusterSample, LabeledRows
from duckclust.models.descriptions import Contrasts, describe_clusters
from duckclust.models.profiles import ClusterProfiles, FeatureRows, has_statistics, read_statistics
from duckclust.models.rule_learning import MAX_RULE_CLUSTERS, Rule, learn_rules
from duckclust.models.storage import SUMMARY_COLUMNS, Model

CORRELATION_UNIT = 1000  # Correlations are stored as integers, which take less space and time.
ESTIMATE_DECIMALS = 2  # A precision or recall on synthetic rows is off by a few hundredths.
SYNTHETIC_VALUES = 20_000  # Drawing them takes about half a millisecond.
SYNTHETIC_ROWS_PER_CLUSTER = 100  # At least this many, on average, so that wide rows still give usable quantiles.


def summarize_clusters(
    profiles: ClusterProfiles, labeled: LabeledRows, uses_medians: bool = False, is_synthetic: bool = False
) -> Table:
    """`uses_medians` describes the clusters by their medians, for a model whose centers need not be central."""
    labeled = labeled.to_kernel_types()
    sample = ClusterSample.draw(profiles, labeled)
    contrasts = Contrasts.compute(profiles, sample)
    has_rules = len(profiles.centers) <= MAX_RULE_CLUSTERS
    rules = learn_rules(profiles, labeled, sample, contrasts) if has_rules else [{}] * len(profiles.centers)
    if is_synthetic and has_rules:
        rules = [*map(_mark_as_estimate, rules)]
    spreads, correlations = sample.spreads[1:], np.rint(sample.correlations[1:] * CORRELATION_UNIT).astype(int)
    statistics = [
        {"spreads": [float(f"{spread:.3g}") for spread in cluster_spreads], "correlations": pairs, **rule}
        for cluster_spreads, pairs, rule in zip(spreads.tolist(), correlations.tolist(), rules, strict=True)
    ]
    if uses_medians:
        medians = profiles.scale.transform(sample.quantiles[2])
        is_known = ~np.isnan(medians) & ~sample.is_flag & (np.arange(len(medians)) > 0)[:, None]
        sample = sample._replace(centers=np.where(is_known, medians, sample.centers))
        contrasts = Contrasts.compute(profiles, sample)
    return {
        "statistics": [json.dumps(entry, separators=(",", ":")) for entry in statistics],
        "description": describe_clusters(profiles, sample, contrasts),
    }


def _mark_as_estimate(rule: Rule) -> Rule:
    measures = {key: rule[key] and round(rule[key], ESTIMATE_DECIMALS) for key in ("precision", "recall")}
    return rule | measures | {"is_estimate": True}


def summarize_points(
    header: dict[str, Any],
    centers: Array,
    points: Array,
    weights: Array,
    labels: Array | None = None,
    is_synthetic: bool = False,
) -> Table:
    """For a model that assigns a row to the nearest of `centers`. `labels`, if known, count those from 1."""
    profiles = ClusterProfiles.from_header(header, header["columns"], Scale.from_json(header["scale"]), centers)
    if labels is None:
        scale, uses_incomplete_rows = profiles.scale, header.get("missing") == "use"
        parameters = CenterParameters.from_scale(scale, scale.transform(centers), None, uses_incomplete_rows)
        labels = assign_to_centers(points, parameters)[0]
    labeled = LabeledRows(FeatureRows.from_points(points), weights, labels)
    return summarize_clusters(profiles, labeled, is_synthetic=is_synthetic)


def copy_summaries(model: Model) -> Table:
    """For an update that changes nothing. Format 1 has none."""
    nulls = pa.nulls(len(model.rows), pa.string())
    if has_statistics(model):
        read_statistics(model)  # The result may get a new checksum.
    return {name: model.get_column(name) if model.has_column(name) else nulls for name in SUMMARY_COLUMNS}


def summarize_features(header: dict[str, Any], centers: Array, features: ClusterFeatures) -> Table:
    """For a model that has kept only scaled cluster features of its rows."""
    scale = Scale.from_json(header["scale"])
    count = max(SYNTHETIC_VALUES // centers.shape[1], SYNTHETIC_ROWS_PER_CLUSTER * len(centers))
    points = scale.inverse_transform(draw_synthetic_rows(scale, features, count, header["settings"]["seed"]))
    return summarize_points(header, centers, points, np.ones(len(points)), is_synthetic=True)
