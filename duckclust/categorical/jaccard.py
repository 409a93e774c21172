"""Jaccard similarities between sets of codes."""

from collections.abc import Callable

import numpy as np

from duckclust.categorical.encoding import MISSING
from duckclust.core import Array
from duckclust.core.jit import kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import Ragged, compute_offsets

MAX_ITEMS = 10_000  # Per indexed set. Intersection sizes are counted in 16 bits.
BLOCK_CELLS = 250_000  # 1 MB of float32 similarities per task, so a block can stay in the CPU cache.
DENSE_ITEM_FRACTION = 1 / 40  # For a more frequent item, adding a 0/1 vector is faster than walking a posting list.


def to_item_sets(codes: Array) -> Ragged:
    """Converts `codes` of shape (columns, rows) to one set per row. UNKNOWN adds to the size but matches nothing."""
    is_present = codes.T != MISSING
    return Ragged(codes.T[is_present], compute_offsets(is_present.sum(1)))


@kernel
def _compute_similarities(
    items: Array, offsets: Array, postings: Ragged, dense_indices: Array, indicators: Array, sizes: Array, out: Array
) -> None:
    overlaps = np.zeros(len(sizes), np.uint16)
    for row in range(len(out)):
        for item in items[offsets[row] : offsets[row + 1]]:
            if item >= 0 and dense_indices[item] >= 0:
                has_item = indicators[dense_indices[item]]
                for other in range(len(overlaps)):
                    overlaps[other] += has_item[other]
            elif item >= 0:
                for other in postings.values[postings.offsets[item] : postings.offsets[item + 1]]:
                    overlaps[other] += 1
        size, similarities = np.float32(offsets[row + 1] - offsets[row]), out[row]
        for other in range(len(overlaps)):
            similarities[other] = np.float32(overlaps[other]) / (size + sizes[other] - np.float32(overlaps[other]))
            overlaps[other] = 0


class JaccardIndex:
    """An inverted index over non-empty sets: posting lists for rare items, indicator vectors for frequent ones."""

    def __init__(self, sets: Ragged, code_count: int) -> None:
        self.set_sizes = sets.lengths.astype(np.float32)
        has_code = sets.values >= 0
        items, set_indices = sets.values[has_code], np.repeat(np.arange(sets.row_count), sets.lengths)[has_code]
        counts = np.bincount(items, minlength=code_count)
        is_dense = counts > DENSE_ITEM_FRACTION * sets.row_count
        self.dense_indices = np.where(is_dense, np.cumsum(is_dense) - 1, -1)
        self.indicators = np.zeros((is_dense.sum(), sets.row_count), np.uint8)
        is_dense_entry = is_dense[items]
        self.indicators[self.dense_indices[items[is_dense_entry]], set_indices[is_dense_entry]] = 1
        order = np.argsort(items[~is_dense_entry])
        self.postings = Ragged(set_indices[~is_dense_entry][order], compute_offsets(counts * ~is_dense))

    def map_similarity_blocks[T](self, sets: Ragged, callback: Callable[[slice, Array], T]) -> list[T]:
        """Returns `callback(block, similarities)` for each block of `sets`, compared with all the indexed sets."""

        def compare_block(block: slice) -> T:
            out = np.empty((block.stop - block.start, len(self.set_sizes)), np.float32)
            offsets = sets.offsets[block.start :]
            _compute_similarities(
                sets.values, offsets, self.postings, self.dense_indices, self.indicators, self.set_sizes, out
            )
            return callback(block, out)

        return parallel_map(compare_block, split_range(sets.row_count, BLOCK_CELLS // len(self.set_sizes)))
