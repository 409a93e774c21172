"""Labels the training series for `method := 'auto'`: shapelet features, then PCA, k-means and LDA.

docs/series.md gives the reason for each step.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.k_selection import KSelection
from duckclust.ushapelets.bank_sampling import compute_auto_length_range, sample_shapelet_bank
from duckclust.ushapelets.cluster_count import ScoredClustering, has_separate_groups, score_each_k
from duckclust.ushapelets.embedding import compute_feature_moments, standardize_features
from duckclust.ushapelets.features import FEATURES_PER_SHAPELET, FREQUENCY_FEATURE, ShapeletBank
from duckclust.ushapelets.lda_clustering import ScoreSpace
from duckclust.ushapelets.pca import PrincipalComponents, compute_principal_components, remove_nuisances
from duckclust.ushapelets.preprocessing import Preprocessing, profile_recording
from duckclust.ushapelets.series_set import MIN_WINDOW_LENGTH, SeriesSet, resolve_length_range
from duckclust.ushapelets.white_noise import has_one_shifted_shape, has_only_noise

MIN_FEATURE_DEVIATION = 2e-3  # Standardizing a feature that varies less would amplify rounding error.
MIN_FEATURE_RANGE = 0.1  # If no standardized feature has this range, the series differ only by rounding error.
MIN_COMPONENT_COUNT = 32  # More components retain more variance, and make each LDA iteration slower.
EXTRA_COMPONENT_COUNT = 8  # Added to a large k: its centers alone span up to k - 1 dimensions.
K_SELECTION_SAMPLE_SIZE = 1000  # The neighbor graph's time and memory are quadratic in this.
NOISE_TEST_SAMPLE_SIZE = 300  # From here, the test's tolerance exceeds its sampling error.


class AutoConfig(NamedTuple):
    shapelet_count: int
    k_values: range
    seed: int
    min_length: int | None = None
    max_length: int | None = None

    @property
    def component_count(self) -> int:
        return max(MIN_COMPONENT_COUNT, self.k_values.start + EXTRA_COMPONENT_COUNT)


class TrainingFeatures(NamedTuple):
    preprocessing: Preprocessing
    bank: ShapeletBank
    mean: Array
    deviation: Array
    is_valid: Array  # For each series, whether enough shapelets fit it.
    values: Array  # Standardized, with a row for each valid series.


class ShapeClustering(NamedTuple):
    """The clusterings under one preprocessing."""

    features: TrainingFeatures
    components: PrincipalComponents | None  # None if all series are alike.
    space: ScoreSpace  # Has a row for each valid series.
    scored_rows: Array  # The rows of `space` that the labels of `results_by_k` belong to.
    results_by_k: dict[int, ScoredClustering]  # Only k itself, if it is given.

    @property
    def best_score(self) -> float:
        return max((result.score for result in self.results_by_k.values()), default=-np.inf)


def cluster_by_shape(series_set: SeriesSet, config: AutoConfig) -> ShapeClustering:
    """Returns the clusterings under the preprocessing that gives the best one.

    Only the clusters can tell whether a flat stretch is an outage, and whether a longer series is the same shape at
    a higher rate.
    """
    profile = profile_recording(series_set)

    def select_best(preprocessings: list[Preprocessing], *earlier: ShapeClustering) -> ShapeClustering:
        results = [
            _cluster_features(_compute_features(series_set, preprocessing, config), profile.nuisances, config)
            for preprocessing in preprocessings
        ]
        return max([*earlier, *results], key=lambda result: result.best_score)

    outage_options = [True, False] if profile.has_common_outages else [True]
    if (config.min_length or MIN_WINDOW_LENGTH) > profile.max_masked_length:
        outage_options = [False]
    best = select_best([Preprocessing(True, masks_outages) for masks_outages in outage_options])
    if not profile.common_lengths or config.min_length or config.max_length:  # These count the source's points.
        return best
    return select_best([best.features.preprocessing._replace(resampled_lengths=profile.common_lengths)], best)


def select_cluster_count(series_set: SeriesSet, clustering: ShapeClustering, config: AutoConfig) -> KSelection:
    """Returns the k with the best score, or 1 if the series differ only by noise and a continuous shift."""
    scores = {k: result.score for k, result in clustering.results_by_k.items()}
    selection = KSelection.from_scores(scores, min(max(config.k_values.start, 2), config.k_values[-1]))
    if config.k_values.start > 1 or selection.k == 1:
        return selection
    space = clustering.space.take(clustering.scored_rows)
    rows = np.flatnonzero(clustering.features.is_valid)[clustering.scored_rows[:NOISE_TEST_SAMPLE_SIZE]]
    tested = clustering.features.preprocessing.mask_artifacts(series_set.take(rows))
    labelings = [clustering.results_by_k[k].clustering.labels for k in sorted({2, selection.k} & {*scores})]
    is_noise = has_only_noise(tested) and not any(has_separate_groups(space, labels) for labels in labelings)
    is_noise = is_noise or (bool(labelings) and has_one_shifted_shape(tested, labelings[-1]))
    return KSelection.from_scores({1: selection.scores[selection.k] + 1 if is_noise else 0.0, **selection.scores}, 1)


def _compute_features(series_set: SeriesSet, preprocessing: Preprocessing, config: AutoConfig) -> TrainingFeatures:
    series_set = preprocessing.transform_series(series_set)
    length_range = resolve_length_range(
        series_set, config.min_length, config.max_length, compute_auto_length_range(series_set)
    )
    bank = sample_shapelet_bank(series_set, length_range, config.shapelet_count, np.random.default_rng(config.seed))
    values = bank.compute_features(series_set)
    mean, deviation = compute_feature_moments(values)
    deviation = np.maximum(deviation, MIN_FEATURE_DEVIATION)
    is_valid = standardize_features(values, mean, deviation)
    return TrainingFeatures(
        preprocessing, bank, mean, deviation, is_valid, values if is_valid.all() else values[is_valid]
    )


def _cluster_features(features: TrainingFeatures, nuisances: Array, config: AutoConfig) -> ShapeClustering:
    rng, nuisances = np.random.default_rng([config.seed, 1]), nuisances[features.is_valid]
    rows = np.arange(len(nuisances))
    if not len(rows) or np.ptp(features.values, axis=0).max() < MIN_FEATURE_RANGE:
        return ShapeClustering(features, None, ScoreSpace(np.zeros((len(rows), 1)), [], nuisances), rows, {})
    components = compute_principal_components(features.values, config.component_count, rng)
    space = ScoreSpace(components.scores, _project_components(features.bank, components, nuisances), nuisances)
    if len(config.k_values) == 1:
        clustering = space.fit_clustering(config.k_values.start, config.seed)
        results = {config.k_values.start: ScoredClustering(clustering, clustering.penalized_silhouette)}
    else:
        rows = rng.permutation(rows)[:K_SELECTION_SAMPLE_SIZE]
        results = score_each_k(space.take(rows), config.k_values, config.seed)
    return ShapeClustering(features, components, space, rows, results)


def _project_components(bank: ShapeletBank, components: PrincipalComponents, nuisances: Array) -> list[Array]:
    """Returns projections of all features, of the shorter shapelets' and of the frequencies of matches.

    Long shapelets and best matches also respond to a pattern's position and to noise, which can mask its shape.
    """
    spans = np.repeat([group.view.span for group in bank.groups], np.diff(bank.offsets) * FEATURES_PER_SHAPELET)
    subsets = [spans > 0, spans <= np.median(spans), np.arange(len(spans)) % FEATURES_PER_SHAPELET == FREQUENCY_FEATURE]
    variants = [components]
    if nuisances.size:
        variants.append(components._replace(scores=remove_nuisances(components.scores, nuisances)))
    return [variant.project_to_unit_sphere(subset) for variant in variants for subset in subsets]
