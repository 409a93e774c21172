"""EM for a mixture of Gaussian numbers and multinomial categories. Either kind of column may be absent."""

from copy import copy
from typing import NamedTuple

import numpy as np

from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.categorical.mixed_scoring import (
    BLOCK_ROWS,
    Gaussians,
    MixedMixture,
    MixedScorer,
    fill_responsibilities,
)
from duckclust.categorical.mixed_statistics import add_cluster_sums, compute_regressions
from duckclust.categorical.mixture_scoring import SIZE_WEIGHT
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.imputation import impute_missing_values
from duckclust.core.parallel import parallel_map, split_range

MAX_FULL_COVARIANCE_WIDTH = 64  # Wider rows get diagonal covariances, whose cost is linear in the width.
POOLED_FRACTION = 0.4  # Of each covariance. Free ones fit the shape of one group instead of finding another.
PRIOR_ROWS_PER_COLUMN = 1.0  # A cluster with fewer rows than this times the width has mostly the pooled covariance.
MIN_RIDGE = 0.002  # Of a column's variance. Resolves groups that are a twentieth as wide as the table.
TIE_RIDGE = 0.3  # Times the chance that two rows tie, so that no cluster collapses onto a frequent value such as 0.
CORRELATION_PRIOR_ROWS = 0.1  # For each column. Keeps correlations from a few rows below 1.
PRIOR_ROWS_PER_VALUE = (
    0.25  # Smooths a column of many values more, so that a row's own value cannot hold it in a cluster.
)
TOLERANCE = 2e-4  # Gain in log-likelihood per row, below which labels hardly change.
WORK_PER_TASK = 10_000_000  # Multiplications: some milliseconds between checks for cancellation.


class MixedRows(NamedTuple):
    """Distinct rows in random order. The arrays of two axes have a row for each column."""

    numbers: Array  # Scaled, with NaN for a missing value.
    codes: Array
    weights: Array
    points: Array  # `numbers` transposed, with missing values taken from similar rows, for the M step.

    @classmethod
    def from_scaled(cls, scaled: Array, codes: Array, weights: Array) -> MixedRows:
        return cls(
            scaled.T.copy(), np.ascontiguousarray(codes, np.int32), weights, impute_missing_values(scaled.copy())
        )

    def take_rows(self, indices: Array, weights: Array) -> MixedRows:
        return MixedRows(self.numbers.take(indices, 1), self.codes.take(indices, 1), weights, self.points[indices])


class MixtureFit(NamedTuple):
    mixture: MixedMixture
    responsibilities: Array  # Shape (rows, clusters).
    log_likelihood: float  # Per unit of weight.

    def count_clusters(self) -> int:
        """Returns how many clusters are the most likely one for some row."""
        return int(np.count_nonzero(np.bincount(self.responsibilities.argmax(1))))


class MixtureEstimator:
    """Fits mixtures to a fixed set of rows. `column_weights` has the numeric columns, then the categorical ones."""

    def __init__(self, rows: MixedRows, domains: Domains, column_weights: Array) -> None:
        self.rows, self.domains, self.column_weights = rows, domains, column_weights
        self.row_count, self.width = rows.points.shape
        self.full_width = self.width if self.width <= MAX_FULL_COVARIANCE_WIDTH else 0
        self.row_major_codes = np.ascontiguousarray(rows.codes.T)
        self.fractions = rows.weights / rows.weights.sum()
        self.mean = np.einsum("i,ij->j", self.fractions, rows.points)
        self.centered = rows.points - self.mean
        variances = np.einsum("i,ij,ij->j", self.fractions, self.centered, self.centered)
        self.variances = np.where(variances > 1e-200, variances, 1.0)
        self.ties = np.array([_compute_tie_probability(values, rows.weights) for values in rows.numbers])
        self.ridge = self._compute_ridge(TIE_RIDGE)
        counts = EncodedRows(rows.codes, rows.weights).count_codes(domains.code_count) + 1e-3  # No probability is 0.
        self.frequencies = counts / domains.sum_by_column(counts)[domains.column_by_code]
        self.prior_rows = np.maximum(PRIOR_ROWS_PER_VALUE * np.diff(domains.offsets), 1)[domains.column_by_code]

    def _compute_ridge(self, tie_ridge: float) -> Array:
        return self.variances * (MIN_RIDGE + tie_ridge * self.ties)

    def with_tie_ridge(self, tie_ridge: float) -> MixtureEstimator:
        estimator = copy(self)
        estimator.ridge = self._compute_ridge(tie_ridge)
        return estimator

    def split_rows(self, cluster_count: int) -> list[slice]:
        row_work = cluster_count * (self.full_width**2 // 2 + 4 * self.width + self.domains.column_count + 8)
        return split_range(self.row_count, max(WORK_PER_TASK // row_work, BLOCK_ROWS))

    def estimate_mixture(self, responsibilities: Array) -> MixedMixture:
        """The M step. Every cluster must have some responsibility."""
        masses, k = responsibilities * self.rows.weights[:, None], responsibilities.shape[1]
        sums, squares = np.zeros((2, k, self.width))
        products, counts = np.zeros((k, self.width, self.full_width)), np.zeros((self.domains.code_count + 2, k))
        for span in self.split_rows(min(k, 8)):  # A row has mass in few clusters.
            raise_if_cancelled()
            add_cluster_sums(
                self.centered[span], self.row_major_codes[span], masses[span], sums, squares, products, counts
            )
        sizes = np.einsum("ij->j", masses)
        means, weights = sums / sizes[:, None], sizes / sizes.sum()
        own_fractions = (1 - POOLED_FRACTION) * sizes / (sizes + PRIOR_ROWS_PER_COLUMN * max(self.full_width, 2))

        def shrink_to_pooled(moments: Array) -> Array:
            pooled = np.einsum("k,k...->...", weights, moments)
            return pooled + np.einsum("k,k...->k...", own_fractions, moments - pooled)

        variances = shrink_to_pooled(np.maximum(squares / sizes[:, None] - means**2, 0)) + self.ridge
        covariances = products / sizes[:, None, None] - means[:, :, None] * means[:, None, : self.full_width]
        covariances = shrink_to_pooled(covariances) * (
            sizes.sum() / (sizes.sum() + CORRELATION_PRIOR_ROWS * self.width)
        )
        gaussians = Gaussians(means + self.mean, variances, *compute_regressions(variances, covariances))
        probabilities = counts[:-2] + (self.prior_rows * self.frequencies)[:, None]
        if len(probabilities):
            probabilities /= np.add.reduceat(probabilities, self.domains.offsets[:-1])[self.domains.column_by_code]
        return MixedMixture(gaussians, probabilities, weights)

    def evaluate_mixture(self, mixture: MixedMixture, size_weight: float = SIZE_WEIGHT) -> MixtureFit:
        """The E step. The likelihood is that of a proper density only at a `size_weight` of 1."""
        scorer, k = (
            MixedScorer.from_mixture(mixture, self.domains, self.column_weights, size_weight),
            len(mixture.weights),
        )
        outputs = np.empty((self.row_count, k)), np.empty(self.row_count)
        parallel_map(
            lambda span: fill_responsibilities(
                scorer, self.rows.numbers, self.rows.codes, span.start, span.stop, *outputs
            ),
            self.split_rows(k),
        )
        return MixtureFit(mixture, outputs[0], float(np.einsum("i,i->", self.fractions, outputs[1])))

    def run_em(self, responsibilities: Array, max_iterations: int) -> MixtureFit:
        """Stops early rather than let a cluster lose its last row."""
        responsibilities = responsibilities.compress(responsibilities.any(0), 1)
        fit = self.evaluate_mixture(self.estimate_mixture(responsibilities))
        for _ in range(max_iterations - 1 if responsibilities.shape[1] > 1 and _has_no_empty_cluster(fit) else 0):
            previous, fit = fit, self.evaluate_mixture(self.estimate_mixture(fit.responsibilities))
            if not _has_no_empty_cluster(fit):
                return previous
            if abs(fit.log_likelihood - previous.log_likelihood) < TOLERANCE:
                break
        return fit


def _has_no_empty_cluster(fit: MixtureFit) -> bool:
    return fit.count_clusters() == len(fit.mixture.weights)


def _compute_tie_probability(values: Array, weights: Array) -> float:
    is_present = ~np.isnan(values)
    totals = np.bincount(np.unique(values[is_present], return_inverse=True)[1], weights[is_present])
    return float(((totals / totals.sum()) ** 2).sum())


def to_responsibilities(labels: Array) -> Array:
    return np.eye(labels.max() + 1)[labels]
