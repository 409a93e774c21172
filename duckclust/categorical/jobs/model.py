"""The model table format and base class of the three categorical models."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, to_arrow, view_map_entries
from duckclust.categorical.jobs.codebook import Codebook, list_categories, read_attributes
from duckclust.core import Array
from duckclust.core.kmeans import argsort_descending
from duckclust.core.ragged import compute_offsets
from duckclust.execution.call import Call
from duckclust.execution.protocol import Table
from duckclust.models.profiles import ClusterProfiles, FeatureReader, FeatureRows
from duckclust.models.storage import Model, build_model_table


def build_categorical_model_table(algorithm: str, header: dict[str, Any], sizes: Array, table: Table) -> Table:
    """Numbers the clusters by descending `sizes`. The header's `precedence` stores the original order, for ties."""
    order = argsort_descending(sizes)
    columns = {name: to_arrow(column).take(to_arrow(order)) for name, column in table.items()}
    header = {**header, "precedence": np.argsort(order) + 1}
    return build_model_table(algorithm, header, {"cluster": np.arange(1, len(order) + 1), **columns})


class CategoricalModel:
    has_regions = False

    def __init__(self, model: Model) -> None:
        self.model = model.sort_by_precedence()
        self.cluster_numbers = np.append(model.header["precedence"], 0)  # Index -1, for an unassigned row, gives 0.

    def read_shares(self) -> tuple[dict[str, list[str]], Array]:
        """Returns each column's values, and their shares in each cluster, of shape (codes, clusters)."""
        raise NotImplementedError

    def get_profiles(self) -> ClusterProfiles:
        (values, shares), header = self.read_shares(), self.model.header
        attributes = read_attributes(header, values)
        return ClusterProfiles.from_categories(list_categories(attributes, shares, header, self.has_regions))

    def create_feature_reader(self, call: Call) -> FeatureReader:
        codebook = Codebook.from_model(self.model.header, self.read_shares()[0], call)
        return lambda rows: FeatureRows.from_codes(codebook.encode_rows(rows))

    def get_rules(self) -> Table:
        names = ("cluster", "predicate", "description", "rule_precision", "rule_recall")
        return {name: self.model.get_column(name) for name in names}


def build_entry_lists(keys: pa.Array, values: Any, lengths: Array | Sequence[int]) -> pa.Array:
    """Returns lists of key-value structs, which SQL converts to maps."""
    return build_list_array(to_arrow({"key": keys, "value": values}), lengths)


def to_entry_lists(maps: pa.Array) -> pa.Array:
    """Returns `maps` as lists of key-value structs. Under some Arrow settings they already have that type."""
    return view_map_entries(maps) if pa.types.is_map(maps.type) else maps


def build_value_maps(codebook: Codebook, code_lists: Sequence[Array]) -> pa.Array:
    """Converts each sorted list of codes to the entries of a map from column name to values."""
    domains = codebook.domains
    sizes = np.array(
        [np.bincount(domains.column_by_code[codes], minlength=domains.column_count) for codes in code_lists]
    )
    values = build_list_array(codebook.decode_values(np.concatenate(code_lists)), sizes[sizes > 0])
    return build_entry_lists(codebook.get_column_names(np.nonzero(sizes)[1]), values, np.count_nonzero(sizes, axis=1))


class ValueMaps:
    """Parses a column written by `build_value_maps`. `values` has the sorted union of each column's values."""

    def __init__(self, maps: pa.Array) -> None:
        lists = to_entry_lists(maps)
        entries = list(zip(*(part.to_pylist() for part in lists.flatten().flatten()), strict=True))
        self.maps = [entries[start:end] for start, end in pairwise(compute_offsets(get_list_lengths(lists)))]
        value_sets: dict[str, set[str]] = {}
        for name, values in entries:
            value_sets.setdefault(name, set()).update(values)
        self.values = {name: sorted(values) for name, values in value_sets.items()}

    def to_code_lists(self, codebook: Codebook, header: dict[str, Any]) -> list[Array]:
        codes = dict(
            zip(header["columns"], codebook.to_value_dicts(np.arange(codebook.domains.code_count)), strict=True)
        )
        return [np.array([codes[name][value] for name, values in entries for value in values]) for entries in self.maps]

    def count_codes(self, header: dict[str, Any], weights: Sequence[Array | float]) -> Array:
        """Returns a matrix of shape (codes, clusters) with each cluster's `weights` at the codes of its values."""
        attributes = read_attributes(header, self.values)
        codes = {
            pair: code for code, pair in enumerate((name, value) for name, values, _ in attributes for value in values)
        }
        counts = np.zeros((len(codes), len(self.maps)))
        for cluster, entries in enumerate(self.maps):
            counts[[codes[name, value] for name, values in entries for value in values], cluster] = weights[cluster]
        return counts
