"""Kernels that map decoded values to codes: a text by its hash, and a number by its value or its bin."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckclust.categorical.encoding import MISSING, UNKNOWN, Domains
from duckclust.core import Array
from duckclust.core.hashing import hash_bytes, hash_short_bytes, mix_bits
from duckclust.core.jit import inline_kernel, kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.ragged import Ragged, compute_offsets


@nonallocating_kernel
def _hash_byte_strings(data: Array, words: Array, offsets: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        start, size = offsets[row], to_runtime_int(offsets[row + 1] - offsets[row])
        if size < 8 and start < len(words):
            hashes[row] = hash_short_bytes(words[np.uintp(start)], size)
        else:
            hashes[row] = hash_bytes(data[start : start + size])


def hash_byte_strings(data: Array, offsets: Array, hashes: Array) -> None:
    """Writes `hash_bytes` of each string `data[offsets[i] : offsets[i + 1]]` to `hashes[i]`."""
    # With a stride of 1, words[i] is the 8 bytes from byte i. At least two words give numba one array layout.
    data = data if len(data) > 8 else np.frombuffer(data.tobytes() + bytes(9), np.uint8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=1)
    data.flags.writeable = words.flags.writeable = offsets.flags.writeable = False
    _hash_byte_strings(data, words, offsets, hashes)


@nonallocating_kernel
def hash_number(value: float) -> np.uint64:
    """Returns an odd hash of `value`, or 0 for NaN."""
    return np.uint64(0) if np.isnan(value) else mix_bits(np.float64(value).view(np.uint64)) | np.uint64(1)


class CodeLookup(NamedTuple):
    """The cut points of each binned column, and for each other column a hash table from a value's hash to its code."""

    text_columns: Array  # The column of each row of the `hashes` that `find_codes` receives.
    numeric_columns: Array  # The same for `numbers`.
    cuts: Ragged  # By column; empty unless it is binned.
    code_offsets: Array
    table_offsets: Array
    slot_keys: Array
    slot_codes: Array

    @classmethod
    def from_hashes(cls, hashes: Array, domains: Domains, is_numeric: Array, cuts: Sequence[Array]) -> CodeLookup:
        """Each row of `hashes` has a hash for each code, or 0 for none. A later row takes precedence; at most 7 fit."""
        # Power-of-two capacities with a load factor below 1/8 for each row, so that most lookups take one probe.
        table_offsets = compute_offsets([8 << size.bit_length() for size in np.diff(domains.offsets).tolist()])
        lookup = cls(
            np.flatnonzero(~is_numeric),
            np.flatnonzero(is_numeric),
            Ragged.from_rows(cuts),
            domains.offsets,
            table_offsets,
            np.zeros(table_offsets[-1], np.uint64),
            np.full(table_offsets[-1], UNKNOWN, np.int32),
        )
        for row in np.atleast_2d(hashes):
            _insert_codes(lookup, row)
        return lookup


@inline_kernel
def _find_slot(keys: Array, key: np.uint64) -> np.uint64:
    """Returns the slot of `key`, or else an empty one, by linear probing."""
    slot_mask = np.uint64(len(keys) - 1)
    slot = (key >> np.uint64(32)) & slot_mask
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + np.uint64(1)) & slot_mask
    return slot


@inline_kernel
def _get_table(lookup: CodeLookup, column: int) -> tuple[Array, Array]:
    start, end = lookup.table_offsets[column], lookup.table_offsets[column + 1]
    return lookup.slot_keys[start:end], lookup.slot_codes[start:end]


@nonallocating_kernel
def _insert_codes(lookup: CodeLookup, hashes: Array) -> None:
    for column in range(len(lookup.code_offsets) - 1):
        keys, codes = _get_table(lookup, column)
        for code in range(lookup.code_offsets[column], lookup.code_offsets[column + 1]):
            if hashes[code]:
                slot = _find_slot(keys, hashes[code])
                keys[slot], codes[slot] = hashes[code], code


@nonallocating_kernel
def _look_up_hashes(lookup: CodeLookup, column: int, hashes: Array, output: Array) -> None:
    keys, codes = _get_table(lookup, column)
    for row in range(len(output)):
        output[row] = codes[_find_slot(keys, hashes[row])] if hashes[row] else MISSING


@nonallocating_kernel
def _find_bins(cuts: Array, first_code: int, values: Array, output: Array) -> None:
    for row in range(len(output)):
        output[row] = first_code
    for cut in cuts:  # There are few, and this vectorizes.
        for row in range(len(output)):
            output[row] += values[row] >= cut
    for row in range(len(output)):
        output[row] = output[row] if np.isfinite(values[row]) else MISSING


@kernel
def find_codes(lookup: CodeLookup, numbers: Array, hashes: Array, row_count: int) -> Array:
    """Returns codes of shape (columns, rows). `numbers` and `hashes` are as a `LabelKernel` receives them."""
    codes = np.empty((len(lookup.code_offsets) - 1, row_count), np.int32)
    for index, column in enumerate(lookup.text_columns):
        _look_up_hashes(lookup, column, hashes[index], codes[column])
    number_hashes = np.empty(row_count, np.uint64)
    for index, column in enumerate(lookup.numeric_columns):
        cuts = lookup.cuts.values[lookup.cuts.offsets[column] : lookup.cuts.offsets[column + 1]]
        if len(cuts):
            _find_bins(cuts, lookup.code_offsets[column], numbers[index], codes[column])
        else:
            for row in range(row_count):
                number_hashes[row] = hash_number(numbers[index, row])
            _look_up_hashes(lookup, column, number_hashes, codes[column])
    return codes
