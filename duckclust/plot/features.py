"""Reads a sample's columns as numbers or as sets of categories, for maps and profiles."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from duckclust.arrow.conversion import get_list_lengths, get_validity_mask, is_list_array, to_float64, to_float64_lists
from duckclust.arrow.formatting import format_values
from duckclust.core import Array
from duckclust.execution.call import find_name
from duckclust.execution.quoting import quote_name
from duckclust.features.reading import read_numbers
from duckclust.plot.common import get_dimension_names
from duckclust.plot.queries import LoadedModel, fetch_table
from duckclust.plot.sampling import Sample

MAX_DEVIATIONS = 4  # Standardized values are clipped here, so that a few extreme rows do not decide a picture.
SERIES_PROBE_COUNT = 48  # Windows whose distances place a series on a map; more hardly change it.
PROBE_LENGTH_FRACTIONS = (0.1, 0.2, 0.4)  # Of a series; the range in which fits find shapelets.
MAX_MAGNITUDE = 1e300  # Larger values are drawn as this, so that their differences stay finite.
TAIL_FRACTION = 0.001  # The part of each tail that the standard deviation ignores, for the same reason.


class NumericFeature(NamedTuple):
    name: str
    values: Array  # NaN if missing. A time is in days since 1970.
    is_temporal: bool = False
    log_unit: float = 0.0  # The magnitude below which a logarithmic axis is linear; 0 for a linear axis.
    weight: float = 1.0

    def take(self, indices: Array) -> NumericFeature:
        return self._replace(values=self.values[indices])

    def compress(self, values: Array) -> Array:
        return np.arcsinh(values / self.log_unit) if self.log_unit else values

    def standardize(self, row_weights: Array) -> Array:
        """Returns the values in standard deviations from the source's mean, with NaN for the missing ones."""
        if not (is_present := ~np.isnan(self.values)).any():
            return self.values
        values = self.compress(self.values)
        central = values[is_present].clip(*np.quantile(values[is_present], [TAIL_FRACTION, 1 - TAIL_FRACTION]))
        unit = np.abs(central).max() or 1  # Keeps the squares finite.
        mean = np.average(central / unit, weights=row_weights[is_present])
        deviation = np.sqrt(np.average((central / unit - mean) ** 2, weights=row_weights[is_present]))
        with np.errstate(over="ignore"):
            return ((values / unit - mean) / max(deviation, 1e-12)).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)


class CategoricalFeature(NamedTuple):
    """Row `row_indices[i]` has the value `labels[codes[i]]`. A basket has several values."""

    name: str
    labels: list[str]
    row_indices: Array
    codes: Array
    is_basket: bool
    weight: float = 1.0


type Feature = NumericFeature | CategoricalFeature


def read_features(connection: DuckDBPyConnection, sample: Sample, model: LoadedModel) -> list[Feature]:
    """Returns the model's columns for the rows of `sample.random`. Each element of a vector is a feature."""
    if model.is_series:
        return _compute_series_features(connection, sample, model)
    decisions = {column["column_name"]: column for column in model.columns}
    features: list[Feature] = []
    for name in model.header["columns"]:
        array, decision = sample.random.rows.field(name), decisions[name]
        weight = decision["weight"] or 1.0
        if decision["role"] == "categorical" and name not in model.header.get("cuts", {}):
            features.append(_read_categories(name, array, weight))
        elif is_list_array(array):
            features += map(
                NumericFeature,
                get_dimension_names(model.header),
                read_vectors(array, model.header["width"]).T,
                strict=True,
            )
        elif (
            np.isin(values := read_numbers(array).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), [0, 1]).sum()
            == np.isfinite(values).sum()
        ):
            features.append(_read_categories(name, array, weight))  # The quartiles of a flag say little.
        else:
            log_unit = np.quantile(np.abs(values[np.abs(values) > 0]), 0.1) if decision["transform"] == "log" else 0.0
            features.append(NumericFeature(name, values, pa.types.is_temporal(array.type), log_unit, weight))
    return features


def read_vectors(lists: pa.Array, width: int) -> Array:
    """Returns a matrix with NaN for each missing value, and a row of them for a NULL or empty list."""
    ragged, points = to_float64_lists(lists), np.full((len(lists), width), np.nan, order="F")
    points[ragged.lengths > 0] = ragged.values.reshape(-1, width)
    return np.where(np.isfinite(points), points.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), np.nan)


def _read_categories(name: str, array: pa.Array, weight: float) -> CategoricalFeature:
    row_indices = np.arange(len(array))
    if is_basket := is_list_array(array):
        array, row_indices = array.flatten(), np.repeat(row_indices, get_list_lengths(array))
    encoded = format_values(array).dictionary_encode()
    is_present, labels = get_validity_mask(encoded), encoded.dictionary.to_pylist()
    row_indices, codes = row_indices[is_present], to_float64(encoded.indices)[is_present].astype(np.int64)
    if is_basket:  # An item counts once, however often a basket lists it.
        row_indices, codes = np.divmod(np.unique(row_indices * len(labels) + codes), max(len(labels), 1))
    return CategoricalFeature(name, labels, row_indices, codes, is_basket, weight)


def _compute_series_features(connection: DuckDBPyConnection, sample: Sample, model: LoadedModel) -> list[Feature]:
    """Returns each series' sdist to the shapelets of the model's rules, and to random windows."""
    probes = {
        (str(find_name(condition["channel"], sample.columns.features)), tuple(condition["shapelet"])): None
        for conditions in model.table["shapelets"].to_pylist()
        for condition in conditions
    }
    generator, rows = np.random.default_rng(0), sample.random.rows
    for _ in range(SERIES_PROBE_COUNT - len(probes)):
        channel = str(generator.choice(sample.columns.features))
        values = to_float64_lists(rows.field(channel).slice(generator.integers(len(rows)), 1)).values
        length = max(int(len(values) * generator.choice(PROBE_LENGTH_FRACTIONS)), 3)
        window = values[generator.integers(max(len(values) - length, 0) + 1) :][:length]
        if len(window) == length and np.isfinite(window).all():
            probes[channel, tuple(window.tolist())] = None
    selected = list(probes)[:SERIES_PROBE_COUNT]
    distances = ", ".join(
        f"sdist($probe{index}::DOUBLE[], {quote_name(channel)}::DOUBLE[])"
        for index, (channel, _) in enumerate(selected)
    )
    table = fetch_table(
        connection,
        f"SELECT {distances or 'NULL::DOUBLE'} FROM query_table($source)",
        source=sample.random.to_table(),
        **{f"probe{index}": list(window) for index, (_, window) in enumerate(selected)},
    )
    return [NumericFeature("", to_float64(column.combine_chunks())) for column in table.columns]
