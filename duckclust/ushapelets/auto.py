"""`method := 'auto'`: clusters the training series, and fits a small linear embedding that reproduces their labels."""

import numpy as np

from duckclust.core import Array
from duckclust.core.blas import use_serial_blas
from duckclust.core.lloyd import compute_group_means, find_nearest_centers
from duckclust.ushapelets.bank_sampling import prune_bank
from duckclust.ushapelets.embedding import EmbeddedClustering, LinearEmbedding, project_features
from duckclust.ushapelets.features import ShapeletBank
from duckclust.ushapelets.lda_clustering import Discriminant
from duckclust.ushapelets.pca import PrincipalComponents, compute_principal_components
from duckclust.ushapelets.series_set import SeriesSet
from duckclust.ushapelets.shape_clustering import AutoConfig, TrainingFeatures, cluster_by_shape, select_cluster_count

# (fraction of the bank, fraction of the labels that it must reproduce, series needed to measure that). Smallest first,
# because labeling time is proportional to the bank's size.
PRUNING_STAGES = ((1 / 24, 0.999, 2000), (1 / 8, 0.98, 0), (1 / 4, 0.98, 0))


@use_serial_blas()
def fit_linear_embedding(series_set: SeriesSet, config: AutoConfig) -> EmbeddedClustering:
    """Clusters with `config.shapelet_count` shapelets, then prunes them to a subset that reproduces the labels."""
    clustering = cluster_by_shape(series_set, config)
    features = clustering.features
    if clustering.components is None:
        weights = np.zeros((1, len(features.mean)), np.float32)
        embedding = LinearEmbedding(features.bank, features.mean, features.deviation, weights, features.preprocessing)
        return EmbeddedClustering(embedding, np.zeros((1, 1)), embedding.embed_series(series_set))
    selection = select_cluster_count(series_set, clustering, config)
    if len(config.k_values) == 1:
        labels = clustering.results_by_k[selection.k].clustering.labels
    else:
        labels = clustering.space.fit_clustering(selection.k, config.seed).labels
    rng = np.random.default_rng([config.seed, 2])
    for fraction, min_agreement, min_series_count in PRUNING_STAGES:
        if len(labels) < min_series_count:
            continue
        bank, columns = prune_bank(features.bank, features.values, labels, fraction)
        subset = _select_features(features, bank, columns)
        pruned = _fit_to_labels(
            subset, compute_principal_components(subset.values, config.component_count, rng), labels
        )
        if (
            np.mean(find_nearest_centers(pruned.points[features.is_valid], pruned.centers)[0] == labels)
            >= min_agreement
        ):
            return pruned._replace(k_selection=selection)
    return _fit_to_labels(features, clustering.components, labels)._replace(k_selection=selection)


def _select_features(features: TrainingFeatures, bank: ShapeletBank, columns: Array) -> TrainingFeatures:
    return features._replace(
        bank=bank,
        mean=features.mean[columns],
        deviation=features.deviation[columns],
        values=features.values.take(columns, axis=1),
    )


def _fit_to_labels(features: TrainingFeatures, components: PrincipalComponents, labels: Array) -> EmbeddedClustering:
    """Returns the embedding that whitens the clusters of `labels`."""
    whitening = Discriminant.from_scores(components.scores).whiten_clusters(labels)[0]
    weights = np.ascontiguousarray(whitening.T @ components.loadings, np.float32)
    valid_points, points = (
        np.empty((len(labels), len(weights))),
        np.full((len(features.is_valid), len(weights)), np.nan),
    )
    project_features(features.values, weights, valid_points)
    points[features.is_valid] = valid_points
    centers = compute_group_means(valid_points, np.ones(len(labels)), labels, labels.max() + 1)
    embedding = LinearEmbedding(features.bank, features.mean, features.deviation, weights, features.preprocessing)
    return EmbeddedClustering(embedding, centers, points)
