"""The mapping between the values of a source and their codes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow, to_float64
from duckclust.arrow.formatting import format_values
from duckclust.categorical.binning import format_bin_names, get_bin_bounds
from duckclust.categorical.code_lookup import CodeLookup, find_codes, hash_number
from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.categorical.jobs.compatible_types import ValueKind, get_value_kind, list_spellings, parse_numbers
from duckclust.categorical.jobs.formatting import hash_texts
from duckclust.categorical.region_matching import RegionMatcher
from duckclust.categorical.rule_learning import learn_conjunction
from duckclust.core import Array
from duckclust.core.ragged import compute_offsets
from duckclust.core.regions import Range, Region, ValueSet
from duckclust.execution.call import Call
from duckclust.execution.chunk_kernel import LabelKernel
from duckclust.execution.sql_types import is_text_type
from duckclust.features.reading import is_text_array, to_numeric_array
from duckclust.features.roles import is_feature_type, reject_formatted_numbers
from duckclust.models.formatting import describe_regions, format_alternatives, format_range
from duckclust.models.predicates import PredicateFormatter
from duckclust.models.prediction import CompiledLabeler, Labels
from duckclust.models.profiles import Category


class Attribute(NamedTuple):
    """A column and its values, in code order."""

    name: str
    values: list[str]
    cuts: list[float] | None = None  # Set for a binned column, whose `values` are then the bin names.

    @classmethod
    def from_cut_points(cls, name: str, cuts: list[float]) -> Attribute:
        return cls(name, format_bin_names(cuts), cuts)

    def hash_values(self, fitted_kind: ValueKind, sql_type: str) -> tuple[list[Array], bool]:
        """Returns the hashes of each spelling of the values in a column of `sql_type`, and whether they are numbers."""
        if self.cuts is not None:
            return [np.zeros(len(self.values), np.uint64)], True
        if (numbers := parse_numbers(self.values, fitted_kind, sql_type)) is not None:
            return [np.fromiter(map(hash_number, numbers), np.uint64)], True
        spellings = [*list_spellings(self.values, fitted_kind, sql_type), self.values]
        return [hash_texts(format_values(to_arrow(texts))) for texts in spellings], False

    def to_category(self, shares: Array, is_temporal: bool = False, is_region: bool = False) -> Category:
        """`shares` has shape (values, clusters)."""
        bins = get_bin_bounds(self.cuts) if self.cuts else []
        values = [format_range(*bounds, is_temporal) for bounds in bins] or self.values
        texts = [self._format_region(column > 0, is_temporal) for column in shares.T] if is_region else None
        return Category(self.name, values, shares.T, texts)

    def _format_region(self, code_mask: Array, is_temporal: bool) -> str:
        return " or ".join(
            format_range(part.low, part.high, is_temporal)
            if isinstance(part, Range)
            else format_alternatives(part.values)
            for (part,) in self.to_regions(code_mask)
        )

    def to_regions(self, code_mask: Array) -> list[Region]:
        """Returns regions whose union selects the values in `code_mask`. Adjacent bins are merged."""
        if self.cuts is None:
            return [(ValueSet(self.name, tuple(self.values[index] for index in np.flatnonzero(code_mask))),)]
        runs = groupby(zip(code_mask, get_bin_bounds(self.cuts), strict=True), lambda pair: pair[0])
        spans = [[bounds for _, bounds in run] for is_selected, run in runs if is_selected]
        return [(Range(self.name, span[0][0], span[-1][1]),) for span in spans]


class Codebook:
    """The RowEncoder of scalar columns. A rule is a conjunction with one set of values per column."""

    def __init__(
        self,
        attributes: Sequence[Attribute],
        column_types: Mapping[str, str],
        kinds: Mapping[str, ValueKind] | None = None,
    ) -> None:
        """`kinds` describes the columns that the values come from, if those are not `column_types`."""
        self.attributes = attributes
        self.domains = Domains.from_sizes([len(attribute.values) for attribute in attributes])
        self.values = [value for attribute in attributes for value in attribute.values]
        types = {attribute.name: column_types.get(attribute.name, "") for attribute in attributes}
        self.kinds = {name: get_value_kind(types[name]) for name in types} if kinds is None else kinds
        spellings, is_numeric = zip(
            *(attribute.hash_values(self.kinds[attribute.name], types[attribute.name]) for attribute in attributes),
            strict=True,
        )
        hashes = np.zeros((max(map(len, spellings)), self.domains.code_count), np.uint64)
        for column, column_hashes in enumerate(spellings):
            hashes[: len(column_hashes), self.domains.get_code_slice(column)] = column_hashes
        cuts = [np.array(attribute.cuts or [], float) for attribute in attributes]
        self.lookup = CodeLookup.from_hashes(hashes, self.domains, np.array(is_numeric), cuts)
        self._numeric_columns = [attributes[column].name for column in self.lookup.numeric_columns]
        self._text_columns = [attributes[column].name for column in self.lookup.text_columns]

    @classmethod
    def from_model(cls, header: dict[str, Any], values: dict[str, list[str]], call: Call) -> Codebook:
        """Returns a codebook of the model's `values`, under the column names of the source of `call`."""
        attributes, kinds = [], {}
        for attribute in read_attributes(header, values):
            name = call.resolve_column(attribute.name)
            kinds[name] = header.get("kinds", {}).get(attribute.name)
            attributes.append(attribute._replace(name=name))
            if attribute.cuts is not None:
                expected = "a date or timestamp" if kinds[name] == "time" else "a number"
                call.require_type([name], partial(_can_be_binned, kinds[name]), f"{expected}, as in the model")
            else:
                call.require_type([name], _is_category_or_null_type, "a category, as in the model")
        return cls(attributes, call.column_types, kinds)

    @property
    def header(self) -> dict[str, Any]:
        return {
            "columns": [attribute.name for attribute in self.attributes],
            "cuts": {attribute.name: attribute.cuts for attribute in self.attributes if attribute.cuts is not None},
            "kinds": {name: kind for name, kind in self.kinds.items() if kind},
        }

    def _decode_rows(self, rows: pa.StructArray) -> tuple[Array, Array]:
        """Returns the numbers and the hashes that a `LabelKernel` receives."""
        numbers = np.empty((len(self._numeric_columns), len(rows)))
        hashes = np.empty((len(self._text_columns), len(rows)), np.uint64)
        for name, column in zip(self._numeric_columns, numbers, strict=True):
            column[:] = to_float64(to_numeric_array(field := rows.field(name)))
            if is_text_array(field) and (is_unparsed := np.isnan(column)).any():
                reject_formatted_numbers(name, field.take(to_arrow(np.flatnonzero(is_unparsed))))
        for name, output in zip(self._text_columns, hashes, strict=True):
            hash_texts(format_values(rows.field(name)), output)
        return numbers, hashes

    def encode_rows(self, rows: pa.StructArray) -> Array:
        """Returns codes of shape (columns, rows)."""
        return find_codes(self.lookup, *self._decode_rows(rows), len(rows))

    def compile_labeler(self, fill_labels: Callable[..., None], *model: Any, has_distances: bool) -> CompiledLabeler:
        """Returns a labeler that runs the `LabelKernel` function `fill_labels` with the lookup and `model`."""
        parameters = (self.lookup, *model)

        def label_rows(rows: pa.StructArray) -> Labels:
            clusters, distances = np.empty(len(rows), np.int32), np.empty(len(rows))
            fill_labels(parameters, *self._decode_rows(rows), len(rows), clusters, distances)
            return Labels(clusters, distances if has_distances else None)

        kernel = LabelKernel(fill_labels, parameters, self._numeric_columns, self._text_columns)
        return CompiledLabeler(label_rows, kernel)

    def split_by_column(self, values_by_code: Array) -> list[Array]:
        return np.split(values_by_code, self.domains.offsets[1:-1])

    def to_value_dicts(self, values_by_code: Array) -> list[dict[str, Any]]:
        """Returns one dict per column, from each value to its entry in `values_by_code`."""
        columns = zip(self.attributes, self.split_by_column(values_by_code), strict=True)
        return [dict(zip(attribute.values, entries.tolist(), strict=True)) for attribute, entries in columns]

    def decode_values(self, codes: Array) -> pa.Array:
        """Returns the text of each code, or NULL for a negative code."""
        return to_arrow(self.values).take(to_arrow(codes, codes >= 0))

    def get_column_names(self, columns: Array) -> pa.Array:
        return to_arrow([attribute.name for attribute in self.attributes]).take(to_arrow(columns))

    def decode_column_names(self, codes: Array) -> pa.Array:
        return self.get_column_names(self.domains.column_by_code[codes])

    def learn_rules(self, codes: Array, weights: Array, labels: Array, k: int) -> Array:
        return np.array(
            [learn_conjunction(EncodedRows(codes, weights), labels == cluster, self.domains) for cluster in range(k)]
        )

    def make_rule_matcher(self, rules: Array) -> Callable[[Array], Array]:
        return RegionMatcher.from_masks(rules, self.domains).match_rows

    def create_formatter(self, call: Call) -> PredicateFormatter:
        return PredicateFormatter(call, {attribute.name: attribute.values for attribute in self.attributes})

    def format_rule(self, formatter: PredicateFormatter, code_mask: Array) -> tuple[str, str]:
        """Returns the SQL predicate and the description of `code_mask`."""
        return " AND ".join(map(formatter.format_regions, self._list_terms(code_mask))), self.describe_rule(code_mask)

    def describe_rule(self, code_mask: Array) -> str:
        times = [name for name, kind in self.kinds.items() if kind == "time"]
        terms = self._list_terms(code_mask)
        return ", ".join(" or ".join(describe_regions([region], times) for region in term) for term in terms)

    def _list_terms(self, code_mask: Array) -> list[list[Region]]:
        masks = zip(self.attributes, self.split_by_column(code_mask), strict=True)
        return [attribute.to_regions(mask) for attribute, mask in masks if mask.any()] or [[()]]


def list_categories(
    attributes: Sequence[Attribute], shares: Array, header: dict[str, Any], is_region: bool = False
) -> list[Category]:
    """`shares` has shape (codes, clusters), and `header` is that of a codebook."""
    kinds, offsets = header.get("kinds", {}), compute_offsets([len(attribute.values) for attribute in attributes])
    return [
        attribute.to_category(shares[start:stop], kinds.get(attribute.name) == "time", is_region)
        for attribute, (start, stop) in zip(attributes, pairwise(offsets), strict=True)
    ]


def read_attributes(header: dict[str, Any], values: Mapping[str, list[str]]) -> list[Attribute]:
    """Returns a model's columns, under their fitted names."""
    cuts = header["cuts"]
    return [
        Attribute.from_cut_points(name, cuts[name]) if name in cuts else Attribute(name, values.get(name, []))
        for name in header["columns"]
    ]


def _can_be_binned(fitted_kind: ValueKind, sql_type: str) -> bool:
    kind = get_value_kind(sql_type)
    return kind == "time" if fitted_kind == "time" else kind == "number" or is_text_type(sql_type)


def _is_category_or_null_type(sql_type: str) -> bool:
    return is_feature_type(sql_type) or sql_type == '"NULL"'
