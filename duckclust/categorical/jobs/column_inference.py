"""Turns the columns that the encoder selects into attributes: lists of values, or bins."""

from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_validity_mask, to_float64
from duckclust.arrow.formatting import format_values
from duckclust.categorical.binning import choose_cut_points, is_associated, is_association_retained
from duckclust.categorical.encoding import EncodedRows
from duckclust.categorical.jobs.codebook import Attribute, Codebook
from duckclust.categorical.jobs.compatible_types import get_value_kind
from duckclust.categorical.jobs.formatting import hash_texts
from duckclust.categorical.jobs.row_cache import RowCache
from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.hashing import hash_rows, to_hash_words
from duckclust.execution.call import Call, format_names
from duckclust.execution.protocol import Job
from duckclust.execution.sampling import Sample, SampleKeys
from duckclust.execution.sql_types import is_text_type
from duckclust.features.file_layout import CSV_HINT
from duckclust.features.profile import ALL_ROLES, MAX_REPORTED_COLUMNS, get_multiplicities, profile_source
from duckclust.features.reading import read_numbers
from duckclust.features.roles import (
    MAX_SMALL_DOMAIN,
    NEAR_UNIQUE_FRACTION,
    ColumnDecision,
    infer_discrete_role,
    is_feature_type,
)

__all__ = ["MAX_SMALL_DOMAIN", "MAX_VALUES", "ColumnSelection", "get_multiplicities", "select_columns", "sort_values"]

MAX_COLUMNS = 500  # Pair counting is quadratic in this.
MAX_SAMPLE_CELLS = 2_000_000  # Rows x columns. Bounds the sample's memory for wide tables.
MAX_VALUES = 5000  # Per column, for CACTUS and STIRR, whose pair counts are quadratic in this.
MAX_COMPARED_COLUMNS = 10  # Bounds the association tests per column, which would be quadratic over a wide table.
MAX_NOISE_TESTS = 2000  # Pairs of columns; about a second. Every pair is tested in a table of up to 45 columns.


class ColumnSelection(NamedTuple):
    codebook: Codebook
    sample: Sample
    decisions: list[ColumnDecision]  # The codebook's columns in their order, then the others.
    cache: RowCache

    @property
    def header(self) -> dict[str, Any]:
        return {
            **self.codebook.header,
            "decisions": [decision.to_json() for decision in self.decisions],
            "left_out": _get_exclusions(self.decisions),
            **self.sample.header_counts,
        }

    def encode_sample(self, weights: Array) -> EncodedRows:
        """Returns the sampled rows that have a valid code, with rows of equal codes merged."""
        codes = self.codebook.encode_rows(self.sample.rows)
        return EncodedRows(codes, weights).take_rows(np.flatnonzero(codes.max(0) >= 0)).merge_duplicates()


def select_columns(
    call: Call, sample_size: int, max_unbinned_values: int = MAX_VALUES, max_cache_bytes: int = 0
) -> Job[ColumnSelection]:
    """Samples the source in up to two passes and builds its codebook. Reads the arguments `columns` and `seed`.

    An integer column with over `max_unbinned_values` values is binned if that retains its association with the others.
    Any other column with so many is excluded if it is independent of the others, unless the call names it.
    """
    is_named = call.is_set("columns")
    candidates = call.get_named_columns("columns") if is_named else call.filter_columns(is_feature_type)
    if len(candidates) > MAX_COLUMNS:
        raise InputError(f"there are {len(candidates)} columns, and the limit is {MAX_COLUMNS}; name fewer")
    sample_size = min(sample_size, MAX_SAMPLE_CELLS // max(len(candidates), 1))
    cache = RowCache(call.row_count, max_cache_bytes if call.row_count > sample_size else 0)
    compute_keys = partial(_compute_sampling_keys, sample_size, cache)
    profile = yield from profile_source(
        call, ALL_ROLES, sample_size, infer=infer_discrete_role, compute_custom_keys=compute_keys
    )
    sample, decisions = profile.sample, {decision.name: decision for decision in profile.decisions}
    attributes = []
    for name in profile.get_columns(*ALL_ROLES):
        attribute = _build_attribute(decisions[name], call.column_types[name], sample)
        if attribute.cuts and decisions[name].role == "temporal" and not is_named:
            decisions[name] = decisions[name].exclude("time, which is used if named")
        else:
            attributes.append(attribute)
    _require_two_columns(attributes, list(decisions.values()))
    attributes = _bin_ordinal_columns(call, attributes, decisions, sample, max_unbinned_values)
    for name in [] if is_named else _find_noise_columns(call, attributes, sample, max_unbinned_values):
        decisions[name] = decisions[name].exclude("many values, independent of the other columns")
    attributes = [attribute for attribute in attributes if decisions[attribute.name].role != "excluded"]

    codebook = Codebook(attributes, call.column_types)
    if not codebook.values:
        raise InputError(
            f"every row lacks a value in {format_names(attribute.name for attribute in attributes)}; name other columns"
        )
    used = [_record_transform(decisions.pop(attribute.name), attribute) for attribute in attributes]
    return ColumnSelection(codebook, sample, [*used, *decisions.values()], cache)


def _record_transform(decision: ColumnDecision, attribute: Attribute) -> ColumnDecision:
    if attribute.cuts:
        return decision._replace(transform="binned", weight=1.0)
    reason = decision.reason if decision.role == "categorical" else "each value is a category"
    return decision._replace(role="categorical", reason=reason, weight=1.0)


def _get_exclusions(decisions: list[ColumnDecision]) -> dict[str, str]:
    return {decision.name: decision.reason for decision in decisions if decision.role == "excluded"}


def _require_two_columns(attributes: list[Attribute], decisions: list[ColumnDecision]) -> None:
    if len(attributes) < 2:
        actual = f"only {format_names([attributes[0].name])}" if attributes else "none"
        exclusions = "".join(
            f'; "{name}" was left out ({reason})'
            for name, reason in list(_get_exclusions(decisions).items())[:MAX_REPORTED_COLUMNS]
        )
        hint = f". {CSV_HINT}" if len(decisions) == 1 else ""
        raise InputError(f"at least two columns are required, but found {actual}{exclusions}; name more{hint}")


def _compute_sampling_keys(
    sample_size: int, cache: RowCache, candidates: list[str], seed: int, rows: pa.StructArray
) -> SampleKeys:
    """Hashes each column on its own, which the cache needs."""
    columns = [field.name for field in rows.type if field.name in candidates]
    columns.sort(key=lambda name: pa.types.is_floating(rows.type.field(name).type))
    words, missing_counts = np.empty((len(rows), len(columns)), np.uint64), {}
    for name, column in zip(columns, words.T, strict=True):
        if pa.types.is_floating((field := rows.field(name)).type):  # Slow to format.
            is_finite = np.isfinite(values := to_float64(field))
            column[:] = np.where(is_finite, ~to_hash_words(values), np.uint64(0))
            missing_counts[name] = len(rows) - int(np.count_nonzero(is_finite))
        else:
            hash_texts(texts := format_values(field), column)
            missing_counts[name] = texts.null_count
    cache.add(rows, columns, words)
    is_usable = words[:, 0] != 0
    counters = np.array([missing_counts[name] for name in candidates])
    return SampleKeys(hash_rows(words, seed), is_usable if is_usable.all() else words.any(1), sample_size, counters)


def _count_distinct_numbers(name: str, sample: Sample) -> tuple[Array, Array]:
    """Returns the sorted, distinct finite values of column `name`, and their counts in `sample`."""
    values = read_numbers(sample.rows.field(name))
    distinct, inverse = np.unique(values[np.isfinite(values)], return_inverse=True)
    return distinct, np.bincount(inverse, get_multiplicities(sample)[np.isfinite(values)])


def _is_ordered(decision: ColumnDecision, sql_type: str, sample: Sample) -> bool:
    """True for numbers that may be binned. Text that is all numbers is not: a cast to VARCHAR keeps the values."""
    if decision.role != "numeric" or not is_text_type(sql_type):
        return decision.role == "numeric"
    texts = sample.rows.field(decision.name)
    return bool((np.isnan(read_numbers(texts)) & get_validity_mask(texts)).any())


def _build_attribute(decision: ColumnDecision, sql_type: str, sample: Sample) -> Attribute:
    """Returns the bins of a continuous column, and the values of any other."""
    name = decision.name
    if decision.role != "categorical":
        values, counts = _count_distinct_numbers(name, sample)
        if len(values) > MAX_SMALL_DOMAIN and (
            len(values) > NEAR_UNIQUE_FRACTION * counts.sum()
            or (_is_ordered(decision, sql_type, sample) and (values != np.round(values)).any())
        ):
            return Attribute.from_cut_points(name, choose_cut_points(values, counts))
    distinct = format_values(sample.rows.field(name)).unique().drop_null()
    return Attribute(name, sort_values(distinct.to_pylist(), sql_type))


def sort_values(values: list[str], sql_type: str) -> list[str]:
    return sorted(values, key=Decimal) if get_value_kind(sql_type) == "number" else sorted(values)


def _bin_ordinal_columns(
    call: Call,
    attributes: list[Attribute],
    decisions: dict[str, ColumnDecision],
    sample: Sample,
    max_unbinned_values: int,
) -> list[Attribute]:
    """Bins the integer columns that are ordinal, such as ages, and not those that are nominal, such as postal codes."""
    binned_attributes = [
        Attribute.from_cut_points(name, bin_cuts)
        if len(values) > max_unbinned_values
        and _is_ordered(decisions[name], call.column_types[name], sample)
        # There are no cut points between values that all round to one float64.
        and (bin_cuts := choose_cut_points(*_count_distinct_numbers(name, sample)))
        else Attribute(name, values, cuts)
        for name, values, cuts in attributes
    ]
    if binned_attributes == attributes:
        return attributes
    value_codes, bin_codes = (
        Codebook(variant, call.column_types).encode_rows(sample.rows) for variant in (attributes, binned_attributes)
    )
    stride = len(attributes) // MAX_COMPARED_COLUMNS + 1

    def is_ordinal(column: int) -> bool:
        other_columns = np.delete(value_codes, column, 0)[::stride]
        return is_association_retained(
            value_codes[column], bin_codes[column], other_columns, get_multiplicities(sample)
        )

    return [
        binned if binned != original and is_ordinal(column) else original
        for column, (original, binned) in enumerate(zip(attributes, binned_attributes, strict=True))
    ]


def _find_noise_columns(call: Call, attributes: list[Attribute], sample: Sample, max_values: int) -> list[str]:
    """Returns the columns with over `max_values` values that depend on no other, if two columns then remain."""
    suspects = [column for column, attribute in enumerate(attributes) if len(attribute.values) > max_values]
    if not suspects:
        return []
    codes, weights = Codebook(attributes, call.column_types).encode_rows(sample.rows), get_multiplicities(sample)
    stride, names = len(suspects) * len(attributes) // MAX_NOISE_TESTS + 1, []
    for column in suspects:
        raise_if_cancelled()
        if not is_associated(codes[column], np.delete(codes, column, 0)[::stride], weights):
            names.append(attributes[column].name)
    return names if len(attributes) - len(names) >= 2 else []
