"""Source rows as table cells."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_list_lengths, is_list_array, to_float64
from duckclust.arrow.formatting import format_values
from duckclust.core.ragged import compute_offsets
from duckclust.plot.features import Feature, NumericFeature, read_vectors
from duckclust.plot.formatting import format_numbers, shorten_text
from duckclust.plot.sampling import LabeledRows, Sample

MAX_FEATURE_COLUMNS = 7  # With an identifier, these fit the width of a printed page.
MAX_CELL_LENGTH, MAX_BASKET_LENGTH = 40, 120  # Two lines and six lines of a cell on a card.
SPREAD_QUANTILES = (0.25, 0.75)  # A number is rounded by its column's interquartile range, which outliers do not widen.


class RowTable(NamedTuple):
    names: list[str]  # The identifier's first.
    rows: list[tuple[str | None, ...]]  # None for a missing value.


class RowFormatter:
    def __init__(self, sample: Sample, features: list[Feature], is_vector: bool) -> None:
        self.columns, self.is_vector, self.features = sample.columns, is_vector, features
        self.indices = {feature.name: index for index, feature in enumerate(features)}
        self.spreads: dict[str, float] = {}

    def build_table(self, rows: LabeledRows, names: list[str]) -> RowTable:
        """Returns the identifier or row number of `rows`, and their values in the features `names`."""
        if identifier := self.columns.identifier:
            keys = _format_texts(rows.rows.field(identifier))
        else:
            keys = [f"{index + 1:,}" for index in rows.row_indices.tolist()]
        columns = [self._format_feature(rows, self.indices[name]) for name in names]
        return RowTable([identifier or "row", *names], list(zip(keys, *columns, strict=True)))

    def _format_feature(self, rows: LabeledRows, index: int) -> list[str | None]:
        feature = self.features[index]
        array = rows.rows.field(self.columns.features[0 if self.is_vector else index])
        if self.is_vector:
            values = read_vectors(array, len(self.features))[:, index]
        elif is_list_array(array):
            items, offsets = _format_texts(array.flatten()), compute_offsets(get_list_lengths(array))
            baskets = (", ".join(filter(None, items[start:end])) for start, end in pairwise(offsets))
            return [shorten_text(basket, MAX_BASKET_LENGTH) or None for basket in baskets]
        elif pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
            values = to_float64(array)
        else:
            return _format_texts(array)
        if not isinstance(feature, NumericFeature):
            return _format_texts(array)
        if feature.name not in self.spreads:
            present = feature.values[np.isfinite(feature.values)]
            self.spreads[feature.name] = np.ptp(np.quantile(present, SPREAD_QUANTILES)) if len(present) else 0
        return format_numbers(values.tolist(), self.spreads[feature.name])


def _format_texts(array: pa.Array) -> list[str | None]:
    return [text and shorten_text(text, MAX_CELL_LENGTH) for text in format_values(array).to_pylist()]
