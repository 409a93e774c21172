"""A model's numeric columns as SQL: the counterpart of `VectorColumns` and `Scale`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from duckclust.core.scaling import Scale
from duckclust.models.export.writer import SqlWriter


def read_numbers(writer: SqlWriter, header: dict[str, Any], columns: Sequence[str]) -> Iterable[str]:
    """Returns each feature as a double in the source's units, which may be NULL, NaN or infinite."""
    if header.get("is_list"):
        return writer.read_list(writer.quote_column(columns[0]), header["width"])
    times = {name for name, role, *_ in header.get("decisions", []) if role == "temporal"}
    return [(writer.read_days if name in times else writer.cast_number)(writer.quote_column(name)) for name in columns]


def scale_numbers(writer: SqlWriter, numbers: Sequence[str], scale: Scale, limit: float) -> Iterator[str]:
    """Returns the scaled features, clipped to ±`limit`. A missing one is NULL."""
    numbers = [writer.standardize(*pair, 1) for pair in zip(numbers, scale.log_origins.tolist(), strict=True)]
    parameters = zip(numbers, scale.log_units.tolist(), scale.offset.tolist(), scale.divisor.tolist(), strict=True)
    return (writer.scale_number(*column, limit) for column in parameters)


def are_all_finite(writer: SqlWriter, numbers: Iterable[str]) -> str:
    return writer.join("AND", map(writer.is_finite, numbers))
