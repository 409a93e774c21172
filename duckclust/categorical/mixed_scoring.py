"""A fitted mixture of numbers and categories, and the kernels that score rows by it.

A Gaussian is stored as one regression for each numeric column on the columns before it, so a row's cost is a plain sum:

    cost = -ln(weight) + sum of w[j] (r[j]^2 / v[j] + ln v[j]) over its numbers + sum of -2 w[c] ln(p) over its codes
    r[j] = z[j] - sum of b[j, i] z[i],  where z is the deviation from the cluster's mean, and 0 if missing
    v[j] = the residual variance of j + sum of b[j, i]^2 variance[i] over the missing i
"""

import math
from typing import NamedTuple

import numpy as np

from duckclust.categorical.code_lookup import CodeLookup, find_codes
from duckclust.categorical.encoding import MISSING, UNKNOWN, Domains
from duckclust.categorical.mixture_scoring import SIZE_WEIGHT, build_log_table
from duckclust.core import Array
from duckclust.core.jit import kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.scaling import compress_value

BLOCK_ROWS = 256  # 2 KB for each column, so that a block of a typical table stays in the L1 cache.
MAX_SCALED_VALUE = 1e100  # Keeps a squared residual finite.
TIE_COST = 1e-10  # Far above the rounding error of a cost, and far below any evidence.
MAX_UNKNOWN_PROBABILITY = 1e-4  # An unseen value is at least this surprising, however few rows were fitted.


class Gaussians(NamedTuple):
    """Each array has a row for each cluster, and a column for each numeric column."""

    means: Array
    variances: Array
    residual_variances: Array
    coefficients: Array  # [cluster, j, i] is b[j, i]. The last axis is empty if the covariances are diagonal.


class MixedMixture(NamedTuple):
    gaussians: Gaussians
    probabilities: Array  # Shape (codes, clusters).
    weights: Array  # The fraction of rows in each cluster.

    def take_clusters(self, indices: Array) -> MixedMixture:
        gaussians = Gaussians(*(part[indices] for part in self.gaussians))
        return MixedMixture(gaussians, self.probabilities[:, indices], self.weights[indices])


class MixedScorer(NamedTuple):
    gaussians: Gaussians
    numeric_weights: Array
    code_costs: Array  # Shape (clusters, 2 + codes), starting with the two negative codes.
    code_distances: Array  # Twice the log of how much less likely a code is than its column's mode.
    category_weights: Array
    prior_costs: Array

    @classmethod
    def from_mixture(
        cls, mixture: MixedMixture, domains: Domains, column_weights: Array, size_weight: float = SIZE_WEIGHT
    ) -> MixedScorer:
        """`column_weights` has the numeric columns, then the categorical ones."""
        width = mixture.gaussians.means.shape[1]
        numeric_weights, category_weights = column_weights[:width], column_weights[width:]
        costs = -2 * build_log_table(mixture.probabilities)
        distances = costs.copy()
        for column in range(domains.column_count):
            span = domains.get_code_slice(column)
            distances[span] -= costs[span].min(0, initial=np.inf)
        distances[UNKNOWN] = costs.max(initial=-2 * math.log(MAX_UNKNOWN_PROBABILITY))
        codes = np.arange(-2, len(costs) - 2)
        code_costs, code_distances = costs.T.take(codes, 1), distances.T.take(codes, 1)
        gaussians = Gaussians(*(np.array(part, float, order="C") for part in mixture.gaussians))
        prior_costs = -2 * size_weight * np.log(mixture.weights)
        return cls(gaussians, numeric_weights.copy(), code_costs, code_distances, category_weights.copy(), prior_costs)

    def add_tie_costs(self) -> MixedScorer:
        """Makes the first of equally likely clusters win on every CPU, and in the expression of cluster_sql."""
        return self._replace(prior_costs=self.prior_costs + TIE_COST * np.arange(len(self.prior_costs)))


class _Block(NamedTuple):
    """Scratch space, with a column for each row of a block."""

    deviations: Array
    is_missing: Array  # As float64, for multiplying.
    has_missing: Array  # For each numeric column.
    residuals: Array
    variances: Array
    costs: Array  # Shape (clusters, rows).
    squares: Array  # The same; the part of `costs` from squared residuals.


@kernel
def _allocate_block(scorer: MixedScorer) -> _Block:
    width, cluster_count = len(scorer.numeric_weights), len(scorer.prior_costs)
    return _Block(
        np.empty((width, BLOCK_ROWS)),
        np.empty((width, BLOCK_ROWS)),
        np.empty(width),
        np.empty(BLOCK_ROWS),
        np.empty(BLOCK_ROWS),
        np.empty((cluster_count, BLOCK_ROWS)),
        np.empty((cluster_count, BLOCK_ROWS)),
    )


@nonallocating_kernel
def _add_column_costs(scorer: MixedScorer, block: _Block, cluster: int, j: int, count: int) -> None:
    """Adds the terms of numeric column `j`. The deviations up to that column must be filled."""
    deviations, is_missing, has_missing, residuals, variances, costs, squares = block
    variance, weight = scorer.gaussians.residual_variances[cluster, j], scorer.numeric_weights[j]
    for row in range(count):
        residuals[row], variances[row] = deviations[j, row], variance
    has_missing_predictor = False
    for i in range(min(j, scorer.gaussians.coefficients.shape[2])):
        coefficient = scorer.gaussians.coefficients[cluster, j, i]
        for row in range(count):
            residuals[row] -= coefficient * deviations[i, row]
        if has_missing[i]:
            has_missing_predictor, increase = True, coefficient * coefficient * scorer.gaussians.variances[cluster, i]
            for row in range(count):
                variances[row] += increase * is_missing[i, row]
    log_variance = math.log(variance)
    for row in range(count):
        row_weight = weight * (1 - is_missing[j, row])
        squares[cluster, row] += row_weight * residuals[row] * residuals[row] / variances[row]
        costs[cluster, row] += row_weight * log_variance
    for row in range(count if has_missing_predictor else 0):
        if variances[row] != variance and not is_missing[j, row]:
            costs[cluster, row] += weight * math.log(variances[row] / variance)


@nonallocating_kernel
def _fill_costs(scorer: MixedScorer, numbers: Array, codes: Array, start: int, count: int, block: _Block) -> None:
    for j in range(len(numbers)):
        values, missing_count = numbers[j, start:], 0
        for row in range(count):
            block.is_missing[j, row] = np.isnan(values[row])
            missing_count += np.isnan(values[row])
        block.has_missing[j] = missing_count
    for cluster in range(len(scorer.prior_costs)):
        costs, squares, code_costs = block.costs[cluster], block.squares[cluster], scorer.code_costs[cluster]
        for row in range(count):
            costs[row], squares[row] = scorer.prior_costs[cluster], 0.0
        for j in range(len(numbers)):
            values, mean = numbers[j, start:], scorer.gaussians.means[cluster, j]
            for row in range(count):
                block.deviations[j, row] = 0.0 if np.isnan(values[row]) else values[row] - mean
            _add_column_costs(scorer, block, cluster, j, count)
        for column in range(len(codes)):
            column_codes, weight = codes[column, start:], scorer.category_weights[column]
            for row in range(count):
                costs[row] += weight * code_costs[np.uint32(column_codes[row] + 2)]
        for row in range(count):
            costs[row] += squares[row]


@kernel
def fill_responsibilities(
    scorer: MixedScorer, numbers: Array, codes: Array, start: int, stop: int, output: Array, log_likelihoods: Array
) -> None:
    """Writes each cluster's posterior for rows `start` to `stop`. `numbers` and `codes` have a row for each column."""
    block = _allocate_block(scorer)
    for block_start in range(start, stop, BLOCK_ROWS):
        count = min(BLOCK_ROWS, stop - block_start)
        _fill_costs(scorer, numbers, codes, block_start, count, block)
        for row in range(count):
            min_cost, total, posteriors = np.inf, 0.0, output[block_start + row]
            for cluster in range(len(posteriors)):
                min_cost = min(min_cost, block.costs[cluster, row])
            for cluster in range(len(posteriors)):
                exponent = (min_cost - block.costs[cluster, row]) / 2
                posteriors[cluster] = math.exp(exponent) if exponent > -9 else 0.0  # Zeros are skipped when summing.
                total += posteriors[cluster]
            for cluster in range(len(posteriors)):
                posteriors[cluster] /= total
            log_likelihoods[block_start + row] = math.log(total) - min_cost / 2


@nonallocating_kernel
def _fill_labels(
    scorer: MixedScorer, numbers: Array, codes: Array, block: _Block, labels: Array, distances: Array
) -> None:
    """Writes the index of each row's cheapest cluster, or -1 if it has no known value, and its distance from it."""
    for start in range(0, len(labels), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(labels) - start)
        _fill_costs(scorer, numbers, codes, start, count, block)
        for row in range(count):
            label, min_cost = 0, block.costs[0, row]
            for cluster in range(1, len(scorer.prior_costs)):
                label += (block.costs[cluster, row] < min_cost) * (cluster - label)  # A branch would be unpredictable.
                min_cost = min(min_cost, block.costs[cluster, row])
            square, present_weight, has_value = block.squares[label, row], 0.0, False
            for j in range(len(numbers)):
                present_weight += scorer.numeric_weights[j] * (1 - block.is_missing[j, row])
                has_value |= not block.is_missing[j, row]
            for column in range(len(codes)):
                code, weight = codes[column, start + row], scorer.category_weights[column]
                square += weight * scorer.code_distances[label, np.uint32(code + 2)]
                present_weight += weight * (code != MISSING)
                has_value |= code >= 0
            labels[start + row] = label if has_value else -1
            distances[start + row] = math.sqrt(square / present_weight) if has_value else np.inf


class LabelParameters(NamedTuple):
    scorer: MixedScorer
    lookup: CodeLookup
    log_units: Array
    log_origins: Array
    offset: Array
    divisor: Array
    cluster_numbers: Array  # int32: 0, then the number of each cluster.


@kernel
def label_encoded_rows(
    parameters: LabelParameters, numbers: Array, codes: Array, clusters: Array, distances: Array
) -> None:
    """Writes cluster numbers, or 0 for none. `numbers` is in the source's units, with a row for each column."""
    scaled = np.empty((len(numbers), len(clusters)))
    for j in range(len(numbers)):
        log_unit, log_origin = parameters.log_units[j], parameters.log_origins[j]
        offset, divisor = parameters.offset[j], parameters.divisor[j]
        for row in range(len(clusters)):
            value = (compress_value(numbers[j, row], log_unit, log_origin) - offset) / divisor
            value = min(max(value, -MAX_SCALED_VALUE), MAX_SCALED_VALUE)
            scaled[j, row] = value if np.isfinite(numbers[j, row]) else np.nan
    _fill_labels(parameters.scorer, scaled, codes, _allocate_block(parameters.scorer), clusters, distances)
    for row in range(len(clusters)):
        clusters[row] = parameters.cluster_numbers[clusters[row] + 1]


@kernel
def label_by_mixture(
    parameters: LabelParameters, numbers: Array, hashes: Array, row_count: int, clusters: Array, distances: Array
) -> None:
    """A `LabelKernel` function. `numbers` has the lookup's numeric columns, and then the Gaussian ones."""
    codes = find_codes(parameters.lookup, numbers, hashes, row_count)
    first = to_runtime_int(len(parameters.lookup.numeric_columns))
    label_encoded_rows(parameters, numbers[first:], codes, clusters[:row_count], distances[:row_count])
