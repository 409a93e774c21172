"""ROCK on rows with missing values. Plain Jaccard similarity makes rows that lack the same columns more similar."""

import numpy as np

from duckclust.categorical.encoding import MISSING, Domains, EncodedRows
from duckclust.categorical.jaccard import JaccardIndex, to_item_sets
from duckclust.core import Array
from duckclust.core.jit import kernel

MIN_BLOCK_FRACTION = 0.1  # Of the columns. Rows that share a smaller gap gain too little similarity to form a cluster.
MIN_BLOCK_ROWS_FRACTION = 0.05  # Fewer rows share a gap by chance.
MAX_PARTIAL_SIMILARITY = np.float32(0.999)  # Only an equal row takes a member's cluster without a count of neighbors.


def has_flag_columns(domains: Domains) -> bool:
    """True if most columns have one value, so that NULL means that an item is absent, not that it is unknown."""
    return bool(2 * np.count_nonzero(np.diff(domains.offsets) == 1) > domains.column_count)


def has_only_scattered_gaps(rows: EncodedRows) -> bool:
    """True if some values are missing, but no considerable part of the rows lacks the same block of columns."""
    patterns = EncodedRows((rows.codes == MISSING).astype(np.int32), rows.weights).merge_duplicates()
    is_block = patterns.codes.mean(0) >= MIN_BLOCK_FRACTION
    is_common = patterns.weights >= MIN_BLOCK_ROWS_FRACTION * rows.weights.sum()
    return bool(patterns.codes.any() and not (is_block & is_common).any())


@kernel
def _copy_from_donors(similarities: Array, sizes: Array, donors: Array, starts: Array, rows: Array) -> None:
    """Fills each gap in `rows` from the donor that shares the most values. `starts` breaks ties at random."""
    for row in range(len(rows)):
        gaps = np.flatnonzero(rows[row] == MISSING)
        best_overlaps, min_overlap, size = np.zeros(len(gaps), np.int64), 0, rows.shape[1] - len(gaps)
        for step in range(len(donors)):
            donor = starts[row] + step - (len(donors) if starts[row] + step >= len(donors) else 0)
            similarity = similarities[row, donor]
            overlap = int(similarity * (size + sizes[donor]) / (1 + similarity) + 0.5)
            if overlap > min_overlap:
                min_overlap = size
                for gap in range(len(gaps)):
                    if overlap > best_overlaps[gap] and donors[donor, gaps[gap]] != MISSING:
                        best_overlaps[gap], rows[row, gaps[gap]] = overlap, donors[donor, gaps[gap]]
                    min_overlap = min(min_overlap, best_overlaps[gap])


def impute_codes(rows: EncodedRows, code_count: int, seed: int) -> EncodedRows:
    """Nearest-neighbor hot-deck imputation. A gap stays if no row with a value in common can fill it."""
    donors = np.ascontiguousarray(rows.codes.T)
    incomplete = np.flatnonzero((donors == MISSING).any(1))
    if not len(incomplete):
        return rows
    sets, filled = to_item_sets(rows.codes), donors[incomplete]
    index, starts = JaccardIndex(sets, code_count), np.random.default_rng(seed).integers(len(donors), size=len(filled))
    index.map_similarity_blocks(
        sets.take(incomplete),
        lambda block, values: _copy_from_donors(values, index.set_sizes, donors, starts[block], filled[block]),
    )
    donors = donors.copy()
    donors[incomplete] = filled
    return EncodedRows(donors.T, rows.weights).merge_duplicates()


@kernel
def restrict_to_present_columns(similarities: Array, row_sizes: Array, member_sizes: Array, column_count: int) -> None:
    """Converts the Jaccard `similarities` of each incomplete row to those over the columns that it has."""
    for row in range(len(similarities)):
        size = np.float32(row_sizes[row])
        if 0 < size < column_count:
            for member in range(len(member_sizes)):
                similarity = similarities[row, member]
                if similarity < 1:
                    overlap = np.rint(similarity * (size + member_sizes[member]) / (np.float32(1) + similarity))
                    union = np.float32(2) * min(size, member_sizes[member]) - overlap
                    similarities[row, member] = min(overlap / union, MAX_PARTIAL_SIMILARITY)
