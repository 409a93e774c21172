"""The kernel of `cluster_explain`: how far each feature of a row lies from its cluster."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import kernel, nonallocating_kernel
from duckclust.core.scaling import compress_value

MISSING_CODE = -1
MAX_DEVIATION = 1e100  # Keeps a sum of squares finite.
MIN_MASKING_SCORE = 9.0  # Three standard deviations. Such a value would make its correlated features look wrong too.
MAX_MASKED_FEATURES = 3  # Each takes time in proportion to the square of the width.
MATCH_REWARD = 1.5  # About ln(1 + 1.9^2): a feature within that many deviations speaks for a cluster.


class DeviationModel(NamedTuple):
    log_units: Array
    log_origins: Array
    offset: Array
    divisor: Array
    centers: Array  # Scaled; NaN for an unconstrained dimension.
    inverse_spreads: Array
    precisions: Array  # Each cluster's inverse correlation matrix. Empty if the model has none.
    code_scores: Array  # Shape (clusters, codes). NaN in an unconstrained category.
    unknown_scores: Array  # Shape (clusters, categories).


@nonallocating_kernel
def _fill_scores(
    model: DeviationModel, cluster: int, scaled: Array, codes: Array, row: int, deviations: Array, scores: Array
) -> None:
    """Scores each feature on its own. A missing or unconstrained one gets NaN."""
    for j in range(len(scaled)):
        deviation = (scaled[j] - model.centers[cluster, j]) * model.inverse_spreads[cluster, j]
        deviations[j] = deviation if not abs(deviation) > MAX_DEVIATION else math.copysign(MAX_DEVIATION, deviation)
        scores[j] = deviations[j] * deviations[j]
    for index in range(len(codes)):
        code = codes[index, row]
        score = model.code_scores[cluster, code] if code >= 0 else model.unknown_scores[cluster, index]
        scores[len(scaled) + index] = np.nan if code == MISSING_CODE else score


@nonallocating_kernel
def _marginalize(source: Array, j: int, residuals: Array, output: Array) -> None:
    """Removes dimension `j` from a precision matrix, and from its product with the deviations. It may work in place."""
    for i in range(len(residuals)):
        if i != j:
            factor = source[i, j] / source[j, j]
            residuals[i] -= factor * residuals[j]
            for other in range(len(residuals)):
                output[i, other] = source[i, other] - factor * source[j, other]


@nonallocating_kernel
def _add_conditional_scores(
    precision: Array, deviations: Array, residuals: Array, scratch: Array, scores: Array
) -> None:
    """Raises each score to the squared deviation from what the other dimensions predict, if that is larger."""
    width = len(deviations)
    for i in range(width):
        residuals[i] = 0.0
    for j in range(width):
        for i in range(0 if np.isnan(deviations[j]) else width):
            residuals[i] += precision[j, i] * deviations[j]
    for j in range(width):
        if np.isnan(deviations[j]):
            _marginalize(precision, j, residuals, scratch)
            precision = scratch
    for _ in range(MAX_MASKED_FEATURES):
        worst, worst_score = -1, MIN_MASKING_SCORE
        for j in range(width):
            if not np.isnan(deviations[j]) and residuals[j] * residuals[j] > worst_score * precision[j, j]:
                worst, worst_score = j, residuals[j] * residuals[j] / precision[j, j]
        if worst < 0:
            break
        scores[worst], deviations[worst] = max(scores[worst], worst_score), np.nan
        _marginalize(precision, worst, residuals, scratch)
        precision = scratch
    for j in range(width):
        if not np.isnan(deviations[j]):
            scores[j] = max(scores[j], residuals[j] * residuals[j] / precision[j, j])


@nonallocating_kernel
def _find_nearest_cluster(
    model: DeviationModel, scaled: Array, codes: Array, row: int, deviations: Array, scores: Array
) -> int:
    """Returns -1 for a row without a value. The logarithm keeps one extreme value from deciding."""
    nearest, lowest_cost = -1, np.inf
    for cluster in range(len(model.centers)):
        _fill_scores(model, cluster, scaled, codes, row, deviations, scores)
        cost, has_value = 0.0, False
        for score in scores:
            if not np.isnan(score):
                cost, has_value = cost + math.log1p(score) - MATCH_REWARD, True
        if has_value and cost < lowest_cost:
            nearest, lowest_cost = cluster, cost
    return nearest


@kernel
def find_reasons(
    model: DeviationModel, points: Array, codes: Array, clusters: Array, counts: Array, features: Array, shares: Array
) -> int:
    """Writes each row's up to `len(features) / len(clusters)` highest-scoring features, and returns their total count.

    `clusters` has indices, and a row with -1 gets its nearest cluster there. `shares` gets fractions of a row's score.
    """
    width, top, total_count = points.shape[1], len(features) // len(clusters), 0
    scaled, deviations, residuals = np.empty(width), np.empty(width), np.empty(width)
    scores, scratch = np.empty(width + len(codes)), np.zeros(model.precisions.shape[1:])
    for row in range(len(clusters)):
        for j in range(width):
            value = compress_value(points[row, j], model.log_units[j], model.log_origins[j])
            value = (value - model.offset[j]) / model.divisor[j]
            scaled[j] = value if np.isfinite(points[row, j]) else np.nan
        if clusters[row] < 0:
            clusters[row] = _find_nearest_cluster(model, scaled, codes, row, deviations, scores)
        counts[row], total = 0, 0.0
        if clusters[row] < 0:
            continue
        _fill_scores(model, clusters[row], scaled, codes, row, deviations, scores)
        if len(scratch):
            _add_conditional_scores(model.precisions[clusters[row]], deviations, residuals, scratch, scores)
        for j in range(len(scores)):
            scores[j] = scores[j] if scores[j] > 0 else 0.0
            total += scores[j]
        for _ in range(top):
            best, best_score = 0, 0.0
            for j in range(len(scores)):
                best, best_score = (j, scores[j]) if scores[j] > best_score else (best, best_score)
            if not best_score:
                break
            features[total_count], shares[total_count], scores[best] = best, best_score / total, 0.0
            counts[row], total_count = counts[row] + 1, total_count + 1
    return total_count
