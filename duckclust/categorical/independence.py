"""A permutation test of whether sets of items have any group structure."""

import numpy as np
from scipy import sparse

from duckclust.categorical.encoding import Domains
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.ragged import Ragged

MAX_TEST_ITEMS = 100_000  # Each iteration is linear in this.
PERMUTATION_COUNT = 12  # Enough for a mean and a rough standard deviation.
POWER_ITERATIONS = 15  # A singular value that stands out converges in fewer.
MIN_DEVIATIONS = 3.5  # Above the permutations' mean. Independent items reach this in about 1% of tables.


def has_dependent_items(sets: Ragged, code_domains: Domains, seed: int) -> bool:
    """Compares the first axis of a correspondence analysis with those of `sets` with each column's items shuffled."""
    rng = np.random.default_rng(seed)
    columns = code_domains.column_by_code[sets.values]
    positions, shuffled = np.argsort(columns, kind="stable"), sets.values.copy()
    null_values = []
    for _ in range(PERMUTATION_COUNT):
        raise_if_cancelled()
        shuffled[positions] = sets.values[np.argsort(columns + rng.random(len(columns)))]
        null_values.append(_compute_top_eigenvalue(Ragged(shuffled, sets.offsets), code_domains, rng))
    threshold = np.mean(null_values) + MIN_DEVIATIONS * np.std(null_values, ddof=1)
    return bool(_compute_top_eigenvalue(sets, code_domains, rng) > threshold)


def _compute_top_eigenvalue(sets: Ragged, domains: Domains, rng: np.random.Generator) -> float:
    counts = np.bincount(sets.values, minlength=domains.code_count)
    # Smoothing keeps a few rows with rare items from giving the largest possible eigenvalue.
    scales = 1 / np.sqrt(counts + np.sqrt(sets.row_count))
    row_scales = np.repeat(1 / np.sqrt(sets.lengths), sets.lengths)
    matrix = sparse.csr_array((row_scales, sets.values, sets.offsets), shape=(sets.row_count, domains.code_count))
    frequencies = counts / np.maximum(domains.sum_by_column(counts), 1)[domains.column_by_code]
    vector, eigenvalue = rng.normal(size=domains.code_count), 0.0
    for _ in range(POWER_ITERATIONS):
        # Centering within each column removes the item frequencies, and which columns a row has.
        scores: Array = vector * scales
        scores -= domains.sum_by_column(scores * frequencies)[domains.column_by_code]
        totals = matrix.T @ (matrix @ scores)
        vector = scales * (totals - frequencies * domains.sum_by_column(totals)[domains.column_by_code])
        eigenvalue = float(np.sqrt((vector**2).sum()))
        vector /= eigenvalue or 1
    return eigenvalue
