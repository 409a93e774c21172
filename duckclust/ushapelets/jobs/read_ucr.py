"""`read_ucr`."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from duckclust.arrow.conversion import get_list_lengths, to_arrow, to_float64
from duckclust.core import Array, InputError
from duckclust.core.ragged import Ragged, compute_offsets
from duckclust.execution.call import Call
from duckclust.execution.protocol import RowMapper, Table
from duckclust.ushapelets.jobs.ucr_formats import LineParser, create_line_parser, parse_delimited_line

_MISSING_FIELDS = ("", "?", "na", "null")


def _try_to_parse(fields: pa.Array) -> Array | None:
    with suppress(pa.ArrowInvalid):
        return to_float64(fields)
    return None


def _parse_series(channels: list[str], describe_row: Callable[[int], str]) -> Ragged:
    """Parses comma-separated numbers, and drops the missing values that pad the end of a series."""
    lists = pc.split_pattern(to_arrow(channels), ",")
    fields, offsets = lists.flatten(), compute_offsets(get_list_lengths(lists))
    if any("?" in channel or " " in channel for channel in channels) or (values := _try_to_parse(fields)) is None:
        fields = pc.ascii_trim_whitespace(fields)
        is_missing = pc.is_in(pc.ascii_lower(fields), to_arrow(_MISSING_FIELDS))
        fields = pc.if_else(is_missing, pa.nulls(len(fields), fields.type), fields)
        values = _try_to_parse(fields)
    if values is None:
        start, stop = 0, len(fields)
        while stop - start > 1:  # Arrow does not report the index.
            middle = (start + stop) // 2
            start, stop = (start, middle) if _try_to_parse(fields[start:middle]) is None else (middle, stop)
        raise InputError(
            f'{describe_row(int(np.searchsorted(offsets, start, "right")) - 1)} has "{fields[start].as_py()[:40]}" '
            "where a number should be; the file must be delimited text without a header row, .ts or ARFF"
        )
    series, is_present = Ragged(values, offsets), ~np.isnan(values)
    if is_present[offsets[1:] - 1].all():
        return series
    ends = np.maximum.reduceat(is_present * np.arange(1, len(values) + 1), offsets[:-1])
    return series.take_slices(np.arange(len(channels)), 0, np.maximum(ends - offsets[:-1], 0))


def _select_channel(channels: list[str], channel: int | None) -> str:
    if channel is None and len(channels) != 1:
        raise InputError(f"has {len(channels)} channels; choose one, as in channel := 1")
    if channel and channel > len(channels):
        raise InputError(f"has no channel {channel}; the last is {len(channels)}")
    return channels[(channel or 1) - 1]


def create_line_mapper(call: Call) -> RowMapper:
    """Returns a mapper from a line to its label and series. The payload has the header of each file that has one."""
    channel = call.get_integer("channel") if call.is_set("channel") else None
    parsers: dict[bytes, LineParser] = {}
    for header in call.payload.to_pylist():
        try:
            parsers[header["file"]] = create_line_parser(header["lines"])
        except InputError as error:
            raise InputError(f"'{header['file'].decode()}' {error}") from None

    def parse_lines(rows: pa.StructArray) -> Table:
        files, labels, channels = rows.field("file").to_pylist(), [], []

        def describe_row(row: int) -> str:
            return f"series {rows.field('id')[row]}, in '{files[row].decode()}',"

        for row, line in enumerate(rows.field("text").to_pylist()):
            try:
                label, line_channels = parsers.get(files[row], parse_delimited_line)(line.strip(" \r"))
                channels.append(_select_channel(line_channels, channel))
            except InputError as error:
                raise InputError(f"{describe_row(row)} {error}") from None
            labels.append(label)
        has_label = np.array([label is not None for label in labels])
        return {
            "label": to_arrow([label or "" for label in labels], has_label),
            "series": _parse_series(channels, describe_row),
        }

    return parse_lines
