"""Kernel alignment: the cosine between the Gram matrix of the series' distances to some shapelets, and a target's."""

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled

MIN_RELATIVE_GAIN = 0.001  # A shapelet that raises the alignment less only lengthens the list.


def center_distances(distances: Array) -> Array:
    """Returns each row less its mean, in float32. A NaN becomes 0, so that it adds nothing to a Gram matrix."""
    is_missing = np.isnan(distances)
    centered = np.where(is_missing, 0, distances).astype(np.float32)
    centered -= centered.sum(1, keepdims=True) / np.maximum((~is_missing).sum(1, keepdims=True, dtype=np.float32), 1)
    centered[is_missing] = 0
    return centered


def select_aligned_rows(target: Array, candidates: Array, max_count: int) -> Array:
    """Returns indices of `candidates`, each of which raises the alignment of the earlier ones most.

    A row of `candidates` holds centered distances to the series. The target Gram matrix is `target @ target.T`.
    """
    own_products = np.square(candidates @ target).sum(1, dtype=float)
    # For each candidate, the two terms of the alignment if it were added next.
    inner_products, squared_norms = own_products.copy(), np.square(candidates).sum(1, dtype=float) ** 2
    indices: list[int] = []
    best_alignment = selected_squared_norm = 0.0
    for _ in range(min(max_count, len(candidates))):
        raise_if_cancelled()
        alignments = inner_products / np.sqrt(selected_squared_norm + squared_norms + 1e-30)
        alignments[indices] = -np.inf
        best = int(alignments.argmax())
        if indices and alignments[best] <= best_alignment * (1 + MIN_RELATIVE_GAIN):
            break
        indices.append(best)
        best_alignment, selected_squared_norm = alignments[best], selected_squared_norm + squared_norms[best]
        inner_products += own_products[best]
        squared_norms += 2 * np.square(np.einsum("ij,j->i", candidates, candidates[best]), dtype=float)
    return np.array(indices, np.int64)
