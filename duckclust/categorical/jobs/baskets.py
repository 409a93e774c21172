"""A list column, read as one set of items for each row."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, to_arrow
from duckclust.arrow.formatting import format_values
from duckclust.categorical.code_lookup import find_codes
from duckclust.categorical.jaccard import MAX_ITEMS
from duckclust.categorical.jobs.codebook import Attribute, Codebook
from duckclust.categorical.jobs.formatting import hash_texts
from duckclust.categorical.rule_learning import learn_disjunction
from duckclust.core import Array, InputError
from duckclust.core.hashing import hash_segments
from duckclust.core.ragged import Ragged, compute_offsets
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job
from duckclust.execution.sampling import Sample, SampleKeys, draw_sample
from duckclust.models.predicates import PredicateFormatter
from duckclust.models.profiles import Category, score_shares

MAX_SAMPLE_ITEMS = 5_000_000  # Bounds the sample's memory: long lists give fewer sampled rows.
MIN_SAMPLE_ROWS = 2000  # So that one very long list cannot make the sample too small to cluster.


def _hash_items(lists: pa.Array) -> Ragged:
    """Returns the sorted, distinct hashes of each list's non-NULL items."""
    hashes = hash_texts(format_values(lists.flatten()))
    rows = np.repeat(np.arange(len(lists)), get_list_lengths(lists))
    hashes = hashes[np.lexsort([hashes, rows])]
    is_retained = (hashes != 0) & ((np.diff(hashes, prepend=np.uint64(0)) != 0) | (np.diff(rows, prepend=-1) != 0))
    return Ragged(hashes[is_retained], compute_offsets(np.bincount(rows[is_retained], minlength=len(lists))))


def _compute_sampling_keys(name: str, seed: int, sample_size: int, rows: pa.StructArray) -> SampleKeys:
    items = _hash_items(rows.field(name))
    if (max_length := int(items.lengths.max(initial=1))) > MAX_ITEMS:
        raise InputError(
            f'a list in column "{name}" has {max_length} items, and the limit is {MAX_ITEMS}; filter it out'
        )
    return SampleKeys(
        hash_segments(*items, seed),
        items.lengths > 0,
        min(sample_size, max(MAX_SAMPLE_ITEMS // max_length, MIN_SAMPLE_ROWS)),
    )


class BasketEncoder:
    """The RowEncoder of a list column. A rule matches the lists that contain any of its items."""

    def __init__(self, name: str, items: list[str]) -> None:
        self.name, self.codebook = name, Codebook([Attribute(name, items)], {})

    def encode_rows(self, rows: pa.StructArray) -> Ragged:
        hashes, offsets = _hash_items(rows.field(self.name))
        return Ragged(find_codes(self.codebook.lookup, np.empty((0, 0)), hashes[None], len(hashes))[0], offsets)

    def explain_rows(self, category: Category, top: int, rows: pa.StructArray, clusters: Array) -> pa.Array:
        """An `Explainer`, whose reasons are the items that are rarest in the row's cluster."""
        lists = rows.field(self.name)
        items, row_indices = format_values(lists.flatten()), np.repeat(np.arange(len(rows)), get_list_lengths(lists))
        hashes = hash_texts(items)
        codes = find_codes(self.codebook.lookup, np.empty((0, 0)), hashes[None], len(hashes))[0]
        shares = np.where(codes >= 0, category.shares[clusters[row_indices], np.maximum(codes, 0)], 0)
        scores = score_shares(shares, category.shares.max(1)[clusters[row_indices]])
        order = np.lexsort([hashes, -scores, row_indices])
        is_repeated = (np.diff(hashes[order], prepend=np.uint64(0)) == 0) & (np.diff(row_indices, prepend=-1) == 0)
        order = order[~is_repeated & (hashes[order] != 0) & (scores[order] > 0) & (clusters[row_indices] >= 0)]
        totals, counts = (np.bincount(row_indices[order], weights, len(rows)) for weights in (scores[order], None))
        order = order[np.arange(len(order)) - np.repeat(compute_offsets(counts)[:-1], counts) < top]
        reasons = {
            "column_name": to_arrow([self.name]).take(to_arrow(np.zeros(len(order), int))),
            "value": items.take(to_arrow(order)),
            "typical": self.codebook.decode_values(category.shares.argmax(1)[clusters[row_indices[order]]]),
            "contribution": scores[order] / totals[row_indices[order]],
        }
        return build_list_array(to_arrow(reasons), np.minimum(counts, top), clusters >= 0)

    def learn_rules(self, baskets: Ragged, weights: Array, labels: Array, k: int) -> Array:
        return np.array(
            [
                learn_disjunction(baskets, weights, labels == cluster, self.codebook.domains.code_count)
                for cluster in range(k)
            ]
        )

    def make_rule_matcher(self, rules: Array) -> Callable[[Ragged], Array]:
        return partial(_match_any_item, np.pad(rules, ((0, 0), (0, 2))))

    def format_rule(self, formatter: PredicateFormatter, code_mask: Array) -> tuple[str, str]:
        items = [self.codebook.values[code] for code in np.flatnonzero(code_mask)]
        return formatter.format_any_item(self.name, items), f"{self.name} has {' or '.join(items)}"


def _match_any_item(rules: Array, baskets: Ragged) -> Array:
    rows = np.repeat(np.arange(baskets.row_count), baskets.lengths)
    return np.column_stack([np.bincount(rows[rule[baskets.values]], minlength=baskets.row_count) > 0 for rule in rules])


def sample_baskets(call: Call, name: str, sample_size: int) -> Job[tuple[BasketEncoder, Sample]]:
    call.require_rows()
    call.used_columns = [name]
    sample = yield from draw_sample(partial(_compute_sampling_keys, name, call.get_seed(), sample_size))
    if not sample.used_count:
        raise InputError(f'every list in column "{name}" is empty; name another column')
    items = format_values(sample.rows.field(name).flatten()).unique().drop_null().to_pylist()
    return BasketEncoder(name, sorted(items)), sample
