"""What is typical of each cluster, in one form for every table model."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_validity_mask, to_arrow
from duckclust.core import Array
from duckclust.core.ragged import compute_offsets
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.features.roles import ColumnDecision
from duckclust.features.vectors import VectorColumns
from duckclust.models.formatting import format_time
from duckclust.models.storage import Model, compute_text_checksum, create_corruption_error

TYPICAL_DIGITS = 4  # Significant digits of a typical value: readable, and within 0.05% of the center.
MIN_SHARE = 1e-4  # An unseen value scores as one this rare: like a number 4.3 standard deviations away.
MIN_DAYS_FOR_DATES = 3  # In a column that varies less, the time of day tells the clusters apart.


class Category(NamedTuple):
    name: str
    values: list[str]
    shares: Array  # Shape (clusters, values). Zero for a cluster that does not constrain the column.
    region_texts: list[str] | None = None  # For each cluster that is a region, and so has no single mode.

    def format_typical_value(self, cluster: int) -> str | None:
        if not (shares := self.shares[cluster]).any():
            return None
        return self.region_texts[cluster] if self.region_texts else self.values[shares.argmax()]


class ClusterProfiles(NamedTuple):
    """The clusters are in order of precedence. The features are the numeric dimensions, and then the categories."""

    columns: list[str]  # The source columns of the numeric dimensions.
    is_list: bool
    scale: Scale
    centers: Array  # In the source's units. NaN where a cluster does not constrain a dimension.
    categories: Sequence[Category] = ()
    temporal_columns: Collection[str] = ()
    boolean_columns: Collection[str] = ()
    text_columns: Collection[str] = ()  # Numbers stored as text.
    spreads: Array | None = None  # Scaled standard deviations, if the model defines them without its `statistics`.

    @classmethod
    def from_header(
        cls,
        header: dict[str, Any],
        columns: list[str],
        scale: Scale,
        centers: Array,
        categories: Sequence[Category] = (),
    ) -> ClusterProfiles:
        decisions = [*map(ColumnDecision.from_json, header.get("decisions", []))]
        return cls(
            columns,
            header.get("is_list", False),
            scale,
            centers,
            categories,
            temporal_columns={decision.name for decision in decisions if decision.role == "temporal"},
            boolean_columns={decision.name for decision in decisions if decision.is_boolean},
            text_columns={decision.name for decision in decisions if decision.is_numeric_text},
        )

    @classmethod
    def from_categories(cls, categories: Sequence[Category]) -> ClusterProfiles:
        scale = Scale("none", np.empty(0), np.empty(0))
        return cls([], False, scale, np.empty((len(categories[0].shares), 0)), categories)

    @property
    def width(self) -> int:
        return self.centers.shape[1]

    @property
    def code_offsets(self) -> Array:
        return compute_offsets([len(category.values) for category in self.categories])

    def get_feature_name(self, feature: int) -> str:
        if feature >= self.width:
            return self.categories[feature - self.width].name
        return f"{self.columns[0]}[{feature + 1}]" if self.is_list else self.columns[feature]

    def format_flag(self, dimension: int, value: bool) -> str:
        return str(value).lower() if self.get_feature_name(dimension) in self.boolean_columns else str(int(value))

    def list_feature_names(self) -> list[str]:
        return [*map(self.get_feature_name, range(self.width + len(self.categories)))]

    def format_typical_values(self) -> pa.Array:
        """Returns a text for each cluster and feature, cluster by cluster; NULL for an unconstrained feature."""
        k, ranges = len(self.centers), np.fmax.reduce(self.centers) - np.fmin.reduce(self.centers)
        # A column far from zero needs more digits to tell its clusters apart.
        units = np.fmin(np.abs(self.centers), np.where(ranges > 0, 10 * ranges, np.inf))
        units = np.fmax(units, np.fmax(ranges / 1000, np.abs(self.centers) * 1e-10))  # Below this is rounding error.
        with np.errstate(all="ignore"):
            digits = np.clip(TYPICAL_DIGITS - 1 - np.floor(np.log10(units)), 0, 300)
            rounded = np.round(self.centers * 10**digits) / 10**digits + 0.0
        numbers = to_arrow(np.where(np.isfinite(rounded), rounded, self.centers).T.ravel()).cast(pa.large_string())
        parts = [numbers[j * k : (j + 1) * k] for j in range(self.width)]
        for j, name in enumerate(self.columns):
            if name in self.temporal_columns:
                is_date = max(ranges[j], self.scale.divisor[j]) >= MIN_DAYS_FOR_DATES
                times = [None if np.isnan(days) else format_time(days, is_date) for days in self.centers[:, j].tolist()]
                parts[j] = _to_text_array(times)
        parts += [_to_text_array([*map(category.format_typical_value, range(k))]) for category in self.categories]
        return pa.concat_arrays(parts).take(to_arrow(np.arange(k * len(parts)).reshape(-1, k).T.ravel()))

    def build_feature_entries(self, column_order: list[str]) -> pa.Array:
        """Returns each cluster's entries of a map from feature name to typical value."""
        names, k = self.list_feature_names(), len(self.centers)
        ranks = {name: rank for rank, name in enumerate(column_order)}
        order = np.argsort([ranks.get(name, 0) for name in names], kind="stable")
        values = self.format_typical_values().take(to_arrow((np.arange(k)[:, None] * len(names) + order).ravel()))
        entries = to_arrow({"key": to_arrow(names).take(to_arrow(np.tile(order, k))), "value": values})
        is_valid = get_validity_mask(values)
        return build_list_array(entries.take(to_arrow(np.flatnonzero(is_valid))), is_valid.reshape(k, -1).sum(1))


def score_shares(shares: Array, modal_shares: Array) -> Array:
    """Returns twice the logarithm of how much rarer a value is than the mode, which compares with a squared deviation.

    It is NaN where `modal_shares` is 0.
    """
    modal_shares = np.where(modal_shares > 0, np.maximum(modal_shares, MIN_SHARE), np.nan)
    return 2 * np.log(modal_shares / np.maximum(shares, MIN_SHARE))


def _to_text_array(texts: list[str | None]) -> pa.Array:
    return to_arrow([text or "" for text in texts], np.array([text is not None for text in texts]))


class FeatureRows(NamedTuple):
    points: Array  # Shape (rows, dimensions), in the source's units.
    codes: Array  # Shape (categories, rows), numbered through all categories; -1 if missing, and -2 if unknown.

    @classmethod
    def from_points(cls, points: Array) -> FeatureRows:
        return cls(points, np.empty((0, len(points)), np.int32))

    @classmethod
    def from_codes(cls, codes: Array) -> FeatureRows:
        return cls(np.empty((codes.shape[1], 0)), codes)

    def to_kernel_types(self) -> FeatureRows:
        """Kernels are compiled again for each layout, and for read-only arrays."""
        return FeatureRows(
            np.require(self.points, np.float64, ["C", "W"]), np.require(self.codes, np.int32, ["C", "W"])
        )


type FeatureReader = Callable[[pa.StructArray], FeatureRows]


class ProfiledPredictor(Protocol):
    def get_profiles(self) -> ClusterProfiles: ...

    def create_feature_reader(self, call: Call) -> FeatureReader:
        """Finds the features of `get_profiles` in the call's source."""
        ...


def create_point_reader(model: Model, call: Call) -> FeatureReader:
    vectors = VectorColumns.from_model(model.header, call)
    return lambda rows: FeatureRows.from_points(vectors.view_points(rows))


def has_statistics(model: Model) -> bool:
    """False in format 1, for a model without centers, and for one that was stored without the column."""
    if "statistics_checksum" not in model.header or not model.has_column("statistics"):
        return False
    return model.get_column("statistics").null_count < len(model.rows)


def read_statistics(model: Model) -> list[dict[str, Any]]:
    """Returns what `summarize_clusters` stored for each cluster, in order of precedence."""
    texts = model.sort_by_precedence().get_column("statistics").to_pylist()
    if compute_text_checksum(texts) != model.header["statistics_checksum"]:
        raise create_corruption_error('its "statistics" were edited')
    return [*map(json.loads, texts)]
