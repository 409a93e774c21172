"""Orders ids by the sort keys of `_dc_create_id_key`."""

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from duckclust.arrow.conversion import view_values
from duckclust.core import Array


def rank_sort_keys(keys: pa.Array) -> Array:
    """Returns each key's rank among the distinct keys, from 0."""
    if (integers := _pack_keys(keys.cast(pa.large_binary()))) is None:
        return view_values(pc.rank(keys, tiebreaker="dense")).astype(np.int64) - 1
    return np.unique_inverse(integers).inverse_indices


def _pack_keys(keys: pa.LargeBinaryArray) -> Array | None:
    """Returns integers that sort alike, and several times faster, if the keys differ within 8 bytes, as numbers do."""
    _, offset_buffer, data = keys.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(keys) + 1, keys.offset * 8)
    if not len(keys) or np.ptp(np.diff(offsets)):
        return None
    matrix = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].reshape(len(keys), -1)
    start = max(matrix.shape[1] - 10, 0)  # A key ends with the two bytes of the empty text.
    window = np.zeros((len(keys), 8), np.uint8)
    window[:, : matrix.shape[1] - 2 - start] = matrix[:, start:-2]
    is_constant = (matrix[:, :start] == matrix[0, :start]).all() and (matrix[:, -2:] == matrix[0, -2:]).all()
    return window.view(">u8").ravel().astype(np.uint64) if is_constant else None


def invert_permutation(permutation: Array) -> Array:
    inverse = np.empty(len(permutation), np.int64)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
