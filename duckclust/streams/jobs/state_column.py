"""The `state` column: what only an update needs, stored on one row.

It holds the length of a JSON text as 8 little-endian bytes, that text, the arrays that it lists, and the row history.
"""

import hashlib
import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.core import Array
from duckclust.core.row_history import RowHistory
from duckclust.models.storage import create_corruption_error

_WORD_BYTES = 8  # The size of every array element.


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def pack_state(history: RowHistory, arrays: dict[str, Array]) -> bytes:
    stored_history, hashes = history.serialize()
    arrays = {name: array.astype(f"<{array.dtype.kind}8") for name, array in arrays.items()}
    layouts = [{"name": name, "type": array.dtype.str, "shape": array.shape} for name, array in arrays.items()]
    text = json.dumps({"arrays": layouts, "history": stored_history}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD_BYTES)  # Aligns the arrays.
    return b"".join(
        [len(text).to_bytes(_WORD_BYTES, "little"), text, *(array.tobytes() for array in arrays.values()), hashes]
    )


def verify_state(state_blob: Any, digest: str) -> bytes:
    if not isinstance(state_blob, bytes) or compute_digest(state_blob) != digest:
        raise create_corruption_error('its "state" was edited or is missing')
    return state_blob


def unpack_state(state_blob: bytes) -> tuple[RowHistory, dict[str, Array]]:
    offset = _WORD_BYTES + int.from_bytes(state_blob[:_WORD_BYTES], "little")
    stored, arrays = json.loads(state_blob[_WORD_BYTES:offset]), {}
    for layout in stored["arrays"]:
        array = np.frombuffer(state_blob, layout["type"], math.prod(layout["shape"]), offset)
        arrays[layout["name"]], offset = array.reshape(layout["shape"]).copy(), offset + array.nbytes
    return RowHistory.deserialize(stored["history"], memoryview(state_blob)[offset:]), arrays


def build_first_row_column(value: str | bytes | None, row_count: int) -> pa.Array:
    """Returns a text or binary column that is NULL after its first row."""
    arrow_type = pa.large_string() if isinstance(value, str) else pa.large_binary()
    if value is None:
        return pa.nulls(row_count, arrow_type)
    data = value.encode() if isinstance(value, str) else value
    first_row = pa.Array.from_buffers(arrow_type, 1, [None, pa.py_buffer(np.array([0, len(data)])), pa.py_buffer(data)])
    return pa.concat_arrays([first_row, pa.nulls(row_count - 1, arrow_type)])
