"""Recognizes a header line that a CSV reader returned as a data row. Nothing here parses a file."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from duckclust.arrow.conversion import to_float64, view_values
from duckclust.core import Array, InputError
from duckclust.execution.call import format_names
from duckclust.features.reading import read_numbers

CSV_HINT = "In a CSV, look for a title or a ragged line, or pass read_csv's delim"
MAX_REPORTED_VALUES = 4  # Enough to recognize the line.

_GENERATED_NAME = re.compile(r"column\d+")


def reject_header_row(types: Mapping[str, str], columns: Sequence[str], rows: pa.StructArray, counts: Array) -> None:
    """Raises if the reader generated the column names, and one of the sampled `rows` looks like the real ones.

    DuckDB does that below a title line, and where every line of an all-text file ends in a separator.
    """
    generated_count = sum(bool(_GENERATED_NAME.fullmatch(name)) for name in types)
    if len(columns) < 2 or 2 * generated_count < len(types) or any(types[name] != "VARCHAR" for name in columns):
        return
    is_header = np.ones(len(rows), bool)
    for name in columns:
        texts = rows.field(name)
        codes = view_values(texts.dictionary_encode(null_encoding="encode").indices)
        is_word = np.isnan(read_numbers(texts)) & (to_float64(pc.binary_length(texts)) > 0)
        is_header &= is_word & (np.bincount(codes, counts)[codes] == 1)
    if is_header.sum() == 1:
        values = [rows.field(name)[int(is_header.argmax())].as_py()[:40] for name in columns[:MAX_REPORTED_VALUES]]
        raise InputError(
            f"the header line with {format_names(values)} was read as a data row, as happens below a title or with "
            "trailing separators; use read_csv with header := true and skip := the number of lines above the header, "
            "or list the columns to use"
        )
