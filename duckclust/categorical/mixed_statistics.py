"""The kernels of EM's M step: weighted sums for each cluster, and the regressions that a covariance matrix implies."""

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel


@nonallocating_kernel
def add_cluster_sums(
    points: Array, codes: Array, masses: Array, sums: Array, squares: Array, products: Array, counts: Array
) -> None:
    """`masses` has shape (rows, clusters). `products` gets the lower triangles, unless its last axis is empty."""
    for row in range(len(masses)):
        point = points[row]
        for cluster in range(masses.shape[1]):
            mass = masses[row, cluster]
            if mass > 0:
                for j in range(len(point)):
                    sums[cluster, j] += mass * point[j]
                    squares[cluster, j] += mass * point[j] * point[j]
                for j in range(products.shape[2]):
                    factor, output = mass * point[j], products[cluster, j]
                    for i in range(j):
                        output[i] += factor * point[i]
                for column in range(codes.shape[1]):
                    counts[codes[row, column], cluster] += mass


def compute_regressions(variances: Array, covariances: Array) -> tuple[Array, Array]:
    """Returns the residual variances and coefficients of each column on those before it, by Gram-Schmidt.

    Only the part of `covariances` below the diagonal is read. LAPACK would start threads of its own.
    """
    residual_variances, coefficients = variances.copy(), np.zeros(covariances.shape)
    _fill_regressions(covariances, residual_variances, coefficients)
    return residual_variances, coefficients


@nonallocating_kernel
def _fill_regressions(covariances: Array, residual_variances: Array, coefficients: Array) -> None:
    for cluster in range(len(residual_variances)):
        for j in range(covariances.shape[2]):
            for i in range(j):
                covariance = covariances[cluster, j, i]  # Becomes that of column j and the residual of column i.
                for earlier in range(i):
                    covariance -= coefficients[cluster, i, earlier] * covariances[cluster, j, earlier]
                slope = covariance / residual_variances[cluster, i]
                residual_variances[cluster, j] -= slope * covariance
                coefficients[cluster, j, i] += slope
                for earlier in range(i):
                    coefficients[cluster, j, earlier] -= slope * coefficients[cluster, i, earlier]
