import numpy as np
import pytest
from scipy.stats import multivariate_normal

from duckclust.categorical.encoding import Domains
from duckclust.categorical.mixed_em import MixedRows, MixtureEstimator, to_responsibilities
from duckclust.categorical.mixed_scoring import Gaussians, MixedMixture
from duckclust.categorical.mixed_statistics import compute_regressions

NO_DOMAINS = Domains(np.zeros(1, np.int64), np.zeros(0, np.int64))


@pytest.mark.parametrize("present_count", [4, 3, 1])
def test_log_likelihood_equals_scipy_marginal_density(present_count):
    rng = np.random.default_rng(0)
    factors, means, weights = rng.normal(size=(2, 4, 6)), rng.normal(size=(2, 4)), np.array([0.7, 0.3])
    covariances = factors @ factors.transpose(0, 2, 1)
    variances = np.einsum("kjj->kj", covariances).copy()
    probabilities = rng.dirichlet(np.ones(3), 2).T.copy()
    gaussians = Gaussians(means, variances, *compute_regressions(variances, covariances))
    points, codes = rng.normal(size=(300, 4)), rng.integers(-1, 3, (1, 300))
    points[:, present_count:] = np.nan
    estimator = MixtureEstimator(
        MixedRows.from_scaled(points, codes, np.ones(300)), Domains.from_sizes([3]), np.ones(5)
    )
    fit = estimator.evaluate_mixture(MixedMixture(gaussians, probabilities, weights), size_weight=1.0)

    present = slice(present_count)
    densities = np.column_stack(
        [
            multivariate_normal(means[k, present], covariances[k, present, present]).pdf(points[:, present])
            for k in (0, 1)
        ]
    )
    densities *= weights * np.where(codes.T >= 0, probabilities[codes[0]], 1)
    constant = present_count * np.log(2 * np.pi) / 2
    assert fit.log_likelihood - constant == pytest.approx(np.log(densities.sum(1)).mean(), abs=1e-4)
    assert fit.responsibilities == pytest.approx(densities / densities.sum(1, keepdims=True), abs=1e-3)


def test_m_step_matches_weighted_numpy_moments():
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 3)) + 5, rng.integers(1, 4, 2000).astype(float)
    estimator = MixtureEstimator(MixedRows.from_scaled(points, np.empty((0, 2000)), weights), NO_DOMAINS, np.ones(3))
    gaussians = estimator.estimate_mixture(to_responsibilities(np.zeros(2000, int))).gaussians
    covariance = np.cov(points.T, aweights=weights, bias=True) + np.diag(estimator.ridge)
    assert gaussians.means[0] == pytest.approx(np.average(points, axis=0, weights=weights))
    assert gaussians.variances[0] == pytest.approx(np.diag(covariance))
    assert gaussians.coefficients[0, 2, :2] == pytest.approx(
        np.linalg.solve(covariance[:2, :2], covariance[:2, 2]), 0.02
    )
