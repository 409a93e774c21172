"""The default columns of the box fits and of the index, which read only numeric types."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import decode_array, get_validity_mask, to_arrow
from duckclust.core import Array, InputError
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job
from duckclust.execution.sql_types import is_text_type
from duckclust.features.profile import MAX_INSPECTED_ROWS, SourceProfile, profile_source
from duckclust.features.reading import is_temporal_type, read_numbers
from duckclust.features.roles import BOOLEAN_REASON, ColumnDecision, infer_role, reject_formatted_numbers
from duckclust.features.vectors import VectorColumns

TIME_REASON = "time, which a predicate cannot bound exactly; convert it to a number"
MAX_EXAMPLE_LENGTH = 40  # Keeps an error message short.


class _NonNumberFinder:
    """A reducer that finds a column's first text, in sort order, that is no number."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.examples: list[str] = []

    def add(self, rows: pa.StructArray) -> None:
        texts = decode_array(rows.field(self.name))
        is_unparsed = get_validity_mask(texts) & np.isnan(read_numbers(texts))
        unparsed = texts.take(to_arrow(np.flatnonzero(is_unparsed))).unique()
        reject_formatted_numbers(self.name, unparsed)
        self.examples = sorted(self.examples + unparsed.to_pylist())[:1]

    def merge(self, other: Self) -> None:
        self.examples = sorted(self.examples + other.examples)[:1]

    def create_error(self) -> InputError:
        cause, remedy = "numbers stored as text", "cast it"
        if self.examples:
            example = repr(self.examples[0][:MAX_EXAMPLE_LENGTH])
            cause, remedy = f"numbers and the text {example}", f"pass read_csv's nullstr := {example}, use try_cast"
        return InputError(f'column "{self.name}" holds {cause}; {remedy}, or list the columns to use')


def profile_default_columns(call: Call, sample_size: int) -> Job[SourceProfile]:
    """Like `profile_source`, for columns that a predicate can compare. Numbers stored as text are an error."""
    reserved = dict.fromkeys(call.filter_columns(is_temporal_type), TIME_REASON)
    profile = yield from profile_source(call, ["numeric"], sample_size, reserved=reserved)
    for name in profile.get_columns("numeric"):
        if is_text_type(call.column_types[name]):
            # The sample may lack the one cell that made the column text.
            raise (yield from scan_batches(partial(_NonNumberFinder, name))).create_error()
    return profile


def reject_numeric_text(call: Call, rows: pa.StructArray, text_columns: Sequence[str], order: Array) -> None:
    """Raises if a text column holds numbers, which the index would drop. `order` sorts the source's `rows` by id."""
    for name in text_columns:
        texts = rows.field(name).take(to_arrow(order[:: -(-len(rows) // MAX_INSPECTED_ROWS)]))
        if infer_role(name, call.column_types[name], texts, np.ones(len(texts)), False).role == "numeric":
            finder = _NonNumberFinder(name)
            finder.add(rows)
            raise finder.create_error()


def describe_given_columns(call: Call, vectors: VectorColumns) -> list[ColumnDecision]:
    """Returns the decisions for named columns, or for a list column."""
    reasons = {name: BOOLEAN_REASON if call.column_types[name] == "BOOLEAN" else "number" for name in vectors.columns}
    reasons = dict.fromkeys(reasons, "list of numbers") if vectors.is_list else reasons
    unused_reason = "a list column is used alone" if vectors.is_list else "not named in columns"
    return [ColumnDecision(name, "numeric", reason) for name, reason in reasons.items()] + [
        ColumnDecision(name, "excluded", unused_reason) for name in call.column_types if name not in vectors.columns
    ]
