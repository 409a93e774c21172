"""Principal component analysis of the standardized features."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled

MIN_VARIANCE_FRACTION = 0.01  # k-means ignores smaller components, whose noise the whitening would amplify.
OVERSAMPLING = 6  # Extra basis vectors make the last components more accurate, at a proportional cost.
POWER_ITERATIONS = 2  # Each improves the basis and costs two products with the feature matrix.
RANK_TOLERANCE = 1e-8  # A variance below this fraction of the largest is under float32's resolution.


class PrincipalComponents(NamedTuple):
    scores: Array  # Not centered, so that they equal features @ loadings.T.
    loadings: Array  # Shape (components, features).
    sum_of_squares: float  # Of all features.

    def project_to_unit_sphere(self, is_selected_feature: Array) -> Array:
        """Returns the leading scores of the selected features, half whitened, with each row scaled to norm 1."""
        loadings = self.loadings[:, is_selected_feature].astype(float)
        eigenvalues, axes = np.linalg.eigh(loadings @ loadings.T)
        points = (self.scores - self.scores.mean(0)) @ (axes * np.sqrt(eigenvalues.clip(0)))
        variances, axes = np.linalg.eigh(points.T @ points)
        fractions = variances[::-1].clip(1e-9) / (self.sum_of_squares * is_selected_feature.mean())
        component_count = max(int((fractions > MIN_VARIANCE_FRACTION).sum()), 2)
        points = (points @ axes[:, ::-1] * fractions**-0.25)[:, :component_count]
        return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-9)


def compute_principal_components(
    features: Array, component_count: int, rng: np.random.Generator
) -> PrincipalComponents:
    """Returns up to `component_count` components, by randomized subspace iteration."""
    basis = features @ rng.standard_normal((features.shape[1], component_count + OVERSAMPLING), np.float32)
    for _ in range(POWER_ITERATIONS):
        raise_if_cancelled()
        basis = features @ (features.T @ _orthonormalize_columns(basis))
    reduced = _orthonormalize_columns(basis).T @ features
    variances, eigenvectors = np.linalg.eigh(reduced.astype(float) @ reduced.T)
    selected = np.flatnonzero(variances > RANK_TOLERANCE * variances[-1])[::-1][:component_count]
    loadings = (eigenvectors[:, selected] / np.sqrt(variances[selected])).T.astype(np.float32) @ reduced
    sum_of_squares = float(np.einsum("ij,ij->i", features, features).sum())
    return PrincipalComponents((features @ loadings.T).astype(float), loadings, sum_of_squares)


def _orthonormalize_columns(matrix: Array) -> Array:
    return np.linalg.qr(matrix - matrix.mean(0))[0]


def remove_nuisances(scores: Array, nuisances: Array) -> Array:
    """Returns the residuals of the linear regression of `scores` on `nuisances`, which may have no columns."""
    predictors = np.column_stack([np.ones(len(scores)), nuisances])
    return scores - predictors @ np.linalg.lstsq(predictors, scores, rcond=1e-3)[0]
