"""The model of `subspace_fit`, `mafia_fit` and `clique_fit`."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, to_arrow, to_float64_lists
from duckclust.core import Array
from duckclust.core.ragged import Ragged
from duckclust.core.regions import Condition, Range, ValueSet
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.execution.chunk_kernel import LabelKernel
from duckclust.execution.protocol import Table
from duckclust.execution.quoting import quote_name
from duckclust.features.vectors import VectorColumns, get_complete_mask
from duckclust.models.formatting import describe_regions
from duckclust.models.predicates import PredicateFormatter
from duckclust.models.prediction import CompiledLabeler, Labeler, Labels
from duckclust.models.profiles import ClusterProfiles, FeatureReader, create_point_reader
from duckclust.models.regions import Matcher
from duckclust.models.storage import Model
from duckclust.subspace.boxes import BoxSet, Cluster, label_by_boxes
lazy from duckclust.models.export.writer import SqlWriter
lazy from duckclust.subspace.jobs.export import build_box_expression

ALGORITHMS = ("subspace", "mafia", "clique")
METRICS = ("euclidean", "manhattan")


class ClusterSizeReducer:
    """Counts the complete rows in each cluster."""

    def __init__(self, vectors: VectorColumns, clusters: Sequence[Cluster]) -> None:
        self.vectors, self.box_set = vectors, BoxSet(clusters)
        self.sizes = np.zeros(len(clusters), np.int64)
        # Per cluster and dimension, whether a row within the cluster's boxes has a missing value there.
        self.has_missing = np.zeros((len(clusters), vectors.width or 0), bool)
        self.complete_count, self.missing_counts = 0, np.zeros(vectors.width or 0, np.int64)

    def add(self, rows: pa.StructArray) -> None:
        self.add_columns(self.vectors.view_points(rows).T)

    def add_columns(self, columns: Array) -> None:
        membership, complete_mask = self.box_set.compute_membership(columns), get_complete_mask(columns.T)
        self.complete_count += int(np.count_nonzero(complete_mask))
        if not complete_mask.all():
            is_missing = ~np.isfinite(columns[:, ~complete_mask].T)
            self.has_missing |= membership[:, ~complete_mask] @ is_missing
            self.missing_counts += is_missing.sum(0)
            membership &= complete_mask
        self.sizes += np.array([np.count_nonzero(is_member) for is_member in membership], np.int64)

    def merge(self, other: Self) -> None:
        self.sizes += other.sizes
        self.has_missing |= other.has_missing
        self.complete_count += other.complete_count
        self.missing_counts += other.missing_counts


def build_cluster_table(
    call: Call, clusters: Sequence[Cluster], size_reducer: ClusterSizeReducer, integer_dimensions: Sequence[int] = ()
) -> Table:
    """Returns the model's rows, by descending cluster size."""
    order = np.argsort(-size_reducer.sizes, kind="stable")
    clusters, vectors = [clusters[i] for i in order.tolist()], size_reducer.vectors

    def make_range(dimension: int, low: float = -np.inf, high: float = np.inf) -> Range:
        if vectors.is_list:
            return Range(vectors.columns[0], low, high, int(dimension) + 1)
        return Range(vectors.columns[dimension], low, high)

    def make_condition(dimension: int, low: float = -np.inf, high: float = np.inf) -> Condition:
        side = make_range(dimension, low, high)
        if call.column_types[side.column] != "BOOLEAN":
            return side
        return ValueSet(
            side.column, tuple(text for number, text in enumerate(["false", "true"]) if low <= number < high)
        )

    format_predicate = PredicateFormatter(call).format_regions
    integer_names = {make_range(j).name for j in integer_dimensions}
    predicates, descriptions = [], []
    for cluster, has_missing in zip(clusters, size_reducer.has_missing[order], strict=True):
        regions = [
            tuple(map(make_condition, cluster.dimensions, low, high, strict=True))
            for low, high in zip(cluster.low, cluster.high, strict=True)
        ]
        # A row with a missing value is in no cluster, so the predicate must exclude it too.
        not_missing = tuple(map(make_condition, np.flatnonzero(has_missing).tolist()))
        predicates.append(
            " AND ".join([format_predicate(regions), *([format_predicate([not_missing])] if not_missing else [])])
        )
        descriptions.append(describe_regions(regions, integer_names=integer_names))
    dimension_names = [make_range(j).name for cluster in clusters for j in cluster.dimensions]
    box_counts = [len(cluster.low) for cluster in clusters]
    return {
        "cluster": np.arange(1, len(clusters) + 1),
        "n": size_reducer.sizes[order],
        "dimensions": build_list_array(to_arrow(dimension_names), [len(cluster.dimensions) for cluster in clusters]),
        "predicate": predicates,
        "description": descriptions,
        "positions": [cluster.dimensions + 1 for cluster in clusters],
        "low": build_list_array(to_arrow([*cluster.low for cluster in clusters]), box_counts),
        "high": build_list_array(to_arrow([*cluster.high for cluster in clusters]), box_counts),
    }


class BoxModel:
    """A stored model whose clusters are unions of boxes."""

    def __init__(self, model: Model) -> None:
        self.model = model.sort_by_precedence()
        self.cluster_ids = self.model.get_integers("cluster")  # Not consecutive after `subspace_select`.
        position_lists = self.model.get_lists("positions").to_rows()
        lows, highs = self._read_bounds("low"), self._read_bounds("high")
        self.clusters = [
            Cluster(positions.astype(np.int64) - 1, low.reshape(-1, len(positions)), high.reshape(-1, len(positions)))
            for positions, low, high in zip(position_lists, lows, highs, strict=True)
        ]
        self.box_set = BoxSet(self.clusters, self.cluster_ids)

    def _read_bounds(self, column_name: str) -> list[Array]:
        """Returns the concatenated bounds of each cluster's boxes."""
        boxes = self.model.get_column(column_name)
        values, offsets = to_float64_lists(boxes.flatten())
        return Ragged(values, offsets[np.append(0, np.cumsum(get_list_lengths(boxes)))]).to_rows()

    def create_labeler(self, call: Call) -> Labeler:
        vectors = VectorColumns.from_model(self.model.header, call)

        def label_rows(rows: pa.StructArray) -> Labels:
            return Labels(self.box_set.label_rows(vectors.view_points(rows).T))

        if vectors.is_list:
            return label_rows
        return CompiledLabeler(label_rows, LabelKernel(label_by_boxes, self.box_set.boxes, vectors.columns))

    def build_expression(self, writer: SqlWriter) -> str:
        order = self.box_set.priority_order
        return build_box_expression(
            writer, self.model.header, [self.clusters[i] for i in order], self.cluster_ids[order]
        )

    def create_matcher(self, call: Call) -> Matcher:
        vectors = VectorColumns.from_model(self.model.header, call)

        def match_rows(rows: pa.StructArray) -> Array:
            points = vectors.view_points(rows)
            return (self.box_set.compute_membership(points.T) & get_complete_mask(points)).T

        return match_rows

    def get_profiles(self) -> ClusterProfiles:
        """A cluster counts as uniform in the bounding box of its boxes."""
        header = self.model.header
        centers, spreads = np.full((2, len(self.clusters), header["width"]), np.nan)
        is_integer = np.zeros(header["width"], bool)
        is_integer[header["integer_dimensions"] if "integer_dimensions" in header else self._find_booleans()] = True
        for index, (dimensions, lows, highs) in enumerate(self.clusters):
            low, high = (
                np.where(is_integer[dimensions], np.ceil(bound) - 0.5, bound) for bound in (lows.min(0), highs.max(0))
            )
            centers[index, dimensions], spreads[index, dimensions] = low / 2 + high / 2, (high - low) / np.sqrt(12)
        scale = Scale("none", np.zeros(header["width"]), np.ones(header["width"]))
        return ClusterProfiles.from_header(header, header["columns"], scale, centers)._replace(spreads=spreads)

    def _find_booleans(self) -> list[int]:
        """Format 1 stores no types, but its predicates list values only for a BOOLEAN."""
        predicates = " ".join(self.model.get_column("predicate").to_pylist())
        return [j for j, name in enumerate(self.model.header["columns"]) if f"{quote_name(name)} IN (" in predicates]

    def create_feature_reader(self, call: Call) -> FeatureReader:
        return create_point_reader(self.model, call)

    def get_rules(self) -> Table:
        """Returns the stored predicates. They define the clusters, so their precision and recall are 1."""
        columns = {name: self.model.get_column(name) for name in ("cluster", "predicate", "description")}
        return {**columns, "rule_precision": np.ones(len(self.clusters)), "rule_recall": np.ones(len(self.clusters))}
