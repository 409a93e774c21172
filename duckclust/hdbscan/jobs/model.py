"""The model of `hdbscan_fit`."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.core import Array
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.execution.chunk_kernel import LabelKernel
from duckclust.execution.protocol import Table
from duckclust.features.vectors import VectorColumns
from duckclust.hdbscan.hierarchy import DensityClusters
from duckclust.hdbscan.labeling import LabelParameters, label_by_nearest_point, label_points
from duckclust.models.centers import CenterProfiler
from duckclust.models.cluster_sample import LabeledRows
from duckclust.models.prediction import CompiledLabeler, Labeler, Labels
from duckclust.models.profiles import ClusterProfiles
from duckclust.models.storage import build_model_table
from duckclust.models.summaries import summarize_clusters


def build_density_model(
    header: dict[str, Any], scale: Scale, clusters: DensityClusters, sizes: Array, labeled: LabeledRows | None
) -> Table:
    """Without `labeled`, the model only labels rows."""
    points, labels, reachabilities, max_distances = clusters
    members = [np.flatnonzero(labels == number) for number in range(1, len(sizes) + 1)]
    table: Table = {
        "cluster": np.arange(1, len(sizes) + 1),
        "n": sizes,
        "center": scale.inverse_transform(points[[rows[reachabilities[rows].argmin()] for rows in members]]),
        "max_distance": max_distances,
        "points": [points[rows].ravel() for rows in members],
        "reachabilities": [reachabilities[rows] for rows in members],
        "noise_points": [points[labels == 0].ravel(), *[np.empty(0)] * (len(sizes) - 1)],
    }
    if labeled:
        profiles = ClusterProfiles.from_header(header, header["columns"], scale, table["center"])
        table |= summarize_clusters(profiles, labeled, uses_medians=True)
    return build_model_table("hdbscan", header, table)


class DensityModel(CenterProfiler):
    """Reads the table that `build_density_model` writes. It has centers, but labels a row by its nearest point."""

    def _read_clusters(self) -> DensityClusters:
        values = [self.model.get_lists(name).values for name in ("points", "noise_points")]
        points = np.concatenate(values).reshape(-1, self.model.header["width"])
        reachabilities = self.model.get_lists("reachabilities")
        labels = np.repeat(numbers := self.model.get_integers("cluster"), reachabilities.lengths)
        padding = 0, len(points) - len(labels)
        max_distances = np.bincount(numbers - 1, self.model.get_floats("max_distance"))  # Numbers may have gaps.
        return DensityClusters(points, np.pad(labels, padding), np.pad(reachabilities.values, padding), max_distances)

    def create_labeler(self, call: Call) -> Labeler:
        header = self.model.header
        vectors, scale = VectorColumns.from_model(header, call), Scale.from_json(header["scale"])
        parameters = LabelParameters.from_clusters(scale, self._read_clusters(), header["missing"] == "use")

        def label_rows(rows: pa.StructArray) -> Labels:
            return Labels(*label_points(vectors.view_points(rows), parameters))

        if vectors.is_list:
            return label_rows
        return CompiledLabeler(label_rows, LabelKernel(label_by_nearest_point, parameters, vectors.columns))
