"""Hashes formatted values, and tells lists of items from other columns."""

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import (
    get_validity_mask,
)
from duckclust.categorical.code_lookup import hash_byte_strings
from duckclust.core import Array
from duckclust.execution.sql_types import get_element_type
from duckclust.features.roles import is_feature_type


def is_basket_type(sql_type: str) -> bool:
    return is_feature_type(get_element_type(sql_type))


def hash_texts(texts: pa.Array, output: Array | None = None) -> Array:
    """Returns `hash_bytes` of each of `texts`, or 0 for NULL, in `output` if that is given."""
    hashes = np.empty(len(texts), np.uint64) if output is None else output
    if len(texts):
        _, offset_buffer, data = texts.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, len(texts) + 1, 4 * texts.offset)
        hash_byte_strings(np.frombuffer(data or b"", np.uint8), offsets, hashes)
        if texts.null_count:
            hashes *= get_validity_mask(texts)
    return hashes
