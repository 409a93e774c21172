"""Exact counts of every value and pair of values, with the rare values of very large domains pooled.

A pooled value counts toward the domain size, but has no code and matches nothing.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from duckclust.arrow.formatting import format_values
from duckclust.categorical.cactus_summaries import PairCounts
from duckclust.categorical.encoding import UNKNOWN
from duckclust.categorical.jobs.code_scans import reduce_source, scan_codes
from duckclust.categorical.jobs.codebook import Attribute, Codebook
from duckclust.categorical.jobs.column_inference import (
    MAX_SMALL_DOMAIN,
    MAX_VALUES,
    ColumnSelection,
    select_columns,
    sort_values,
)
from duckclust.categorical.jobs.row_cache import RowBatch
from duckclust.categorical.pair_counting import MAX_CODES, PairCounter
from duckclust.core import Array, InputError
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job

MAX_UNSAMPLED_VALUES = 500_000  # Per column. They are counted in a Python dict, so this bounds its memory.
MAX_PAIRS = 12_000_000  # Bounds the memory of the pair counts. Values are pooled until no more pairs are possible.
CACHE_MEMORY_FRACTION = 0.1  # Of memory_limit. DuckDB cannot evict the row cache, and leaves a fifth of RAM free.
MAX_CACHE_BYTES = 1 << 30  # Bounds the row cache where memory_limit is very large or unset.


class ValueCounts(NamedTuple):
    selection: ColumnSelection  # Its codebook has the most frequent values of each column.
    counts: Array  # By code.
    domain_sizes: Array  # Including the pooled values.

    @property
    def header(self) -> dict[str, Any]:
        columns = zip(self.selection.codebook.attributes, self.domain_sizes.tolist(), strict=True)
        pooled = {name: size - len(values) for (name, values, _), size in columns if size > len(values)}
        return {**self.selection.header, "pooled_values": pooled}


def count_values(call: Call, sample_size: int) -> Job[ValueCounts]:
    """Selects the columns, then counts their values."""
    selection = yield from _select_columns(call, sample_size)
    return _pool_rare_values(call, selection, (yield from _scan_values(selection, None)).to_dicts())


def count_values_and_pairs(call: Call, sample_size: int) -> Job[tuple[ValueCounts, PairCounts]]:
    """Like `count_values`. The pairs are counted in the same pass, unless that pass changes the codebook."""
    selection = yield from _select_columns(call, sample_size)
    domains, row_count = selection.codebook.domains, selection.sample.used_count
    sizes = np.diff(domains.offsets)
    may_pool = sizes.max() > MAX_VALUES or _exceeds_size_limits(sizes, row_count)
    reducer = yield from _scan_values(selection, None if may_pool else partial(PairCounter, domains, row_count))
    value_counts, pairs = _pool_rare_values(call, selection, reducer.to_dicts()), reducer.pairs
    if pairs is None:
        selection = value_counts.selection
        pairs = yield from scan_codes(selection, partial(PairCounter, selection.codebook.domains, row_count))
    return value_counts, pairs.to_pair_counts()


def _select_columns(call: Call, sample_size: int) -> Job[ColumnSelection]:
    memory_limit = call.get_number("memory_limit") if call.is_set("memory_limit") else np.inf
    max_cache_bytes = int(min(CACHE_MEMORY_FRACTION * memory_limit, MAX_CACHE_BYTES))
    return select_columns(call, sample_size, max_cache_bytes=max_cache_bytes)


def _scan_values(selection: ColumnSelection, create_pairs: Callable[[], PairCounter] | None) -> Job[_ValueReducer]:
    return reduce_source(selection, partial(_ValueReducer, selection.codebook, create_pairs))


def _pool_rare_values(call: Call, selection: ColumnSelection, counts_by_column: list[dict[str, float]]) -> ValueCounts:
    sample_codebook, sample = selection.codebook, selection.sample
    sizes, max_values = np.array([len(counts) for counts in counts_by_column]), MAX_VALUES
    while max_values > MAX_SMALL_DOMAIN and _exceeds_size_limits(np.minimum(sizes, max_values), sample.used_count):
        max_values = max_values * 3 // 4
    attributes = [
        _keep_most_frequent(attribute, counts, max_values, call)
        for attribute, counts in zip(sample_codebook.attributes, counts_by_column, strict=True)
    ]
    code_counts = [
        counts[value]
        for attribute, counts in zip(attributes, counts_by_column, strict=True)
        for value in attribute.values
    ]
    if attributes != sample_codebook.attributes:
        selection = selection._replace(codebook=Codebook(attributes, call.column_types))
    return ValueCounts(selection, np.array(code_counts), sizes)


def _exceeds_size_limits(sizes: Array, row_count: int) -> bool:
    return sizes.sum() > MAX_CODES or np.triu(np.minimum(np.outer(sizes, sizes), row_count), 1).sum() > MAX_PAIRS


def _keep_most_frequent(attribute: Attribute, counts: dict[str, float], max_values: int, call: Call) -> Attribute:
    if len(attribute.values) == len(counts) <= max_values:
        return attribute
    values = sorted(counts, key=lambda value: (-counts[value], value))[:max_values]
    return Attribute(attribute.name, sort_values(values, call.column_types[attribute.name]))


class _ValueReducer:
    """Counts each value, including those that the sample missed. Such a value discards the pair counts."""

    def __init__(self, codebook: Codebook, create_pairs: Callable[[], PairCounter] | None) -> None:
        self.codebook, self.pairs = codebook, create_pairs() if create_pairs else None
        self.counts = np.zeros(codebook.domains.code_count)
        self.unsampled_counts: list[Counter[str]] = [Counter() for _ in codebook.attributes]

    def add(self, batch: RowBatch) -> None:
        encoded = batch.encode(self.codebook)
        self.counts += encoded.count_codes(len(self.counts))
        if encoded.codes.min() == UNKNOWN:  # Never in the sample, so the weights are 1.
            self.pairs, is_unknown = None, encoded.codes == UNKNOWN
            for column in np.flatnonzero(is_unknown.any(1)).tolist():
                values = batch.take_values(self.codebook.attributes[column].name, np.flatnonzero(is_unknown[column]))
                self._add_unsampled(column, Counter(format_values(values).to_pylist()))
        if self.pairs:
            self.pairs.add(encoded)

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        if self.pairs and other.pairs:
            self.pairs.merge(other.pairs)
        else:
            self.pairs = None
        for column, counts in enumerate(other.unsampled_counts):
            self._add_unsampled(column, counts)

    def _add_unsampled(self, column: int, counts: Counter[str]) -> None:
        self.unsampled_counts[column].update(counts)
        if len(self.unsampled_counts[column]) > MAX_UNSAMPLED_VALUES:
            raise InputError(
                f'column "{self.codebook.attributes[column].name}" has over {MAX_UNSAMPLED_VALUES:,} values, '
                "like an identifier; omit it from columns"
            )

    def to_dicts(self) -> list[dict[str, float]]:
        sampled = self.codebook.to_value_dicts(self.counts)
        return [{**coded, **uncoded} for coded, uncoded in zip(sampled, self.unsampled_counts, strict=True)]
