"""Tables modeled on the CACTUS paper's experiments: a uniform background, and regions with extra rows."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

PAPER_ARGUMENTS = "expect := 'uniform', alpha := 3, subspace := false, min_values := 2"

a, b, c, overlapping = (frozenset(range(start, start + 10)) for start in (0, 10, 20, 7))

# Each case is (generated regions, regions that CACTUS must report).
REGION_CASES = {
    "A": ([(a, a, a), (b, b, b)],) * 2,
    "B": ([(a, a, a), (overlapping, b, b)],) * 2,
    "C": ([(a, a, a), (b, b, b), (a, b, c)],) * 2,
    "D": ([(a, a), (b, b), (a, b)], [(a, a | b), (a | b, b)]),
    "E": ([(a, a, b), (a, b, a), (b, a, a)], [(a, a, a | b), (a, a | b, a), (a | b, a, a)]),
}


class ShuffledTable(NamedTuple):
    rows: pa.Table
    value_mappings: dict  # Per column, in unshuffled order: from each text value to its original integer.

    def decode_region(self, region):
        return tuple(
            frozenset(mapping[value] for value in region[name]) for name, mapping in self.value_mappings.items()
        )


def make_paper_table(regions, seed):
    """Returns 200,000 uniform rows over 100 values plus 10,000 per region, with rows, columns and values shuffled."""
    rng = np.random.default_rng(seed)
    extra = [[rng.choice(sorted(values), 10_000) for values in region] for region in regions]
    codes = rng.permutation(np.hstack([rng.integers(100, size=(len(regions[0]), 200_000)), *extra]), axis=1)
    names = [f"c{index}" for index in rng.permutation(len(codes))]
    value_names = [[f"v{number}" for number in rng.permutation(100)] for _ in codes]
    columns = {
        name: pa.array(texts).take(column) for name, texts, column in zip(names, value_names, codes, strict=True)
    }
    value_mappings = {
        name: dict(zip(texts, range(100), strict=True)) for name, texts in zip(names, value_names, strict=True)
    }
    return ShuffledTable(pa.table(columns).select(sorted(names)), value_mappings)
