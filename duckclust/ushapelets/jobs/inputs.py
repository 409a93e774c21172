"""Reads and samples the source's series, and parses the arguments that all search methods take."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow, to_float64_lists
from duckclust.core import Array, InputError
from duckclust.execution.call import Call, format_names
from duckclust.execution.protocol import Job
from duckclust.execution.sampling import Sample, SampleKeys, draw_sample
from duckclust.execution.sql_types import is_numeric_list_type
from duckclust.ushapelets.searches import SearchConfig, plan_search
from duckclust.ushapelets.series_set import (
    MIN_WINDOW_LENGTH,
    LengthRange,
    SeriesSet,
    compute_paper_length_range,
    resolve_length_range,
)
from duckclust.ushapelets.sort_keys import compute_sampling_keys, compute_sort_keys

MAX_CHANNELS = 100  # Each channel adds up to 20 views, and `method := 'auto'` needs a shapelet for each.
MAX_SERIES_LENGTH = 100_000  # At this length, the smallest sample takes 160 MB per channel.
MAX_R = 1_000_000  # 1,000 times the paper's value; the candidate windows take 32 MB.
MAX_RADIUS = 20  # The neighbor count is quadratic in the radius: 1,256 at 20.
MAX_SHAPELETS = 1000  # Each shapelet costs one search round, and one stored distance for each series.
MAX_SAMPLE_SIZE = 2500  # A larger sample represents small clusters better, at a proportional cost in fit time.
MIN_SAMPLE_SIZE = 200  # Overrides MAX_SAMPLE_POINTS, which would leave too few long series to cluster.
MAX_SAMPLE_POINTS = 3_000_000  # Limits the sample to 24 MB, and the fit's time with it.
DEFAULT_BALANCE = 0.2  # The value in Ulanova's code.


def select_series_columns(call: Call) -> list[str]:
    """Returns the columns that the `series` argument names, or else the source's only numeric list column."""
    if call.is_set("series"):
        columns = call.get_named_columns("series")
    elif len(columns := call.filter_columns(is_numeric_list_type)) > 1:
        raise InputError(
            f"the source has several lists of numbers, {format_names(columns)}; choose with series := 'name'"
        )
    elif not columns:
        schema = ", ".join(f'"{name}" {sql_type}' for name, sql_type in list(call.column_types.items())[:12])
        raise InputError(f"the source has no list of numbers to use as series, only {schema}; to_series makes one")
    if len(columns) > MAX_CHANNELS:
        raise InputError(f"series names {len(columns)} channels, and the limit is {MAX_CHANNELS}; use fewer")
    return resolve_series_columns(call, columns)


def resolve_series_columns(call: Call, names: list[str]) -> list[str]:
    """Returns `names` in the source's letter case. Raises InputError unless each is a numeric list column."""
    columns = [call.resolve_column(name) for name in names]
    call.require_type(columns, is_numeric_list_type, "a list of numbers")
    return columns


def read_series_set(columns: list[str], rows: pa.StructArray) -> SeriesSet:
    return SeriesSet([to_float64_lists(rows.field(name)) for name in columns])


def require_length_limit(series_set: SeriesSet) -> None:
    if (length := int(series_set.lengths.max(initial=0))) > MAX_SERIES_LENGTH:
        raise InputError(f"a series has {length:,} values, and the limit is {MAX_SERIES_LENGTH:,}; use a coarser step")


def _compute_max_sample_size(series_set: SeriesSet) -> int:
    return min(MAX_SAMPLE_SIZE, MAX_SAMPLE_POINTS // max(int(series_set.lengths.sum(0).max()), 1))


def _compute_chunk_keys(columns: list[str], seed: int, min_sample_size: int, rows: pa.StructArray) -> SampleKeys:
    """Returns each row's sampling key, whether it has enough values, and the sample size for series this long."""
    series_set = read_series_set(columns, rows)
    require_length_limit(series_set)
    keys, finite_counts = compute_sampling_keys(series_set, seed)
    sample_size = max(_compute_max_sample_size(series_set), MIN_SAMPLE_SIZE, min_sample_size)
    return SampleKeys(keys, finite_counts >= MIN_WINDOW_LENGTH, sample_size)


class SampledSeries(NamedTuple):
    """The training series. A duplicate series occurs in proportion to its count in the source."""

    series_set: SeriesSet
    keys: Array
    weights: Array
    sample: Sample


def sample_series(call: Call, columns: list[str], min_sample_size: int = 0) -> Job[SampledSeries]:
    """Samples the source, and sorts the sample by content so that the source's row order has no effect."""
    call.require_rows()
    sample = yield from draw_sample(partial(_compute_chunk_keys, columns, call.get_seed(), min_sample_size))
    if not sample.used_count:
        raise InputError(
            f"no series in {format_names(columns)} has {MIN_WINDOW_LENGTH} values; fill the gaps, or use longer series"
        )
    distinct = read_series_set(columns, sample.rows)
    sample_size = max(len(sample.rows), _compute_max_sample_size(distinct))
    multiplicities = np.maximum((sample.weights * min(sample_size / sample.used_count, 1)).round(), 1).astype(np.int64)
    order = np.argsort(compute_sort_keys(distinct)[0], kind="stable")
    rows = order.repeat(multiplicities[order])
    series_set = read_series_set(columns, sample.rows.take(to_arrow(rows)))
    return SampledSeries(series_set, sample.hashes[rows], (sample.weights / multiplicities)[rows], sample)


class SearchArguments(NamedTuple):
    method: str
    candidate_count: int
    min_length: int | None
    max_length: int | None
    radius: float
    balance: float
    max_shapelets: int
    seed: int

    @classmethod
    def from_call(cls, call: Call, methods: list[str], k: int | None = None) -> SearchArguments:
        method = call.get_choice("method", methods)
        min_length, max_length = (
            call.get_integer(name, minimum=MIN_WINDOW_LENGTH) if call.is_set(name) else None
            for name in ("min_length", "max_length")
        )
        if min_length and max_length and min_length > max_length:
            raise InputError(f"min_length is {min_length}, above max_length of {max_length}; swap them")
        # Separating one of k equal clusters needs a balance below 1 / (k - 1).
        default_balance = min(DEFAULT_BALANCE, 0.8 / (k or 1))
        balance = (
            call.get_number("balance", minimum=0, exclusive_maximum=1) if call.is_set("balance") else default_balance
        )
        return cls(
            method,
            call.get_integer("r", maximum=MAX_R),
            min_length,
            max_length,
            call.get_number("radius", minimum=0, maximum=MAX_RADIUS),
            balance,
            call.get_integer("max_shapelets", maximum=MAX_SHAPELETS),
            call.get_seed(),
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the header's `settings`. The keys are part of the stored format."""
        return {
            "method": self.method,
            "r": self.candidate_count,
            "min_length": self.min_length,
            "max_length": self.max_length,
            "radius": self.radius,
            "balance": self.balance,
            "max_shapelets": self.max_shapelets,
            "seed": self.seed,
        }

    def resolve_lengths(self, series_set: SeriesSet, default: LengthRange) -> LengthRange:
        return resolve_length_range(series_set, self.min_length, self.max_length, default)

    def to_search_config(self, series_set: SeriesSet) -> SearchConfig:
        length_range = self.resolve_lengths(series_set, compute_paper_length_range(series_set))
        config = SearchConfig(self.method, length_range, self.candidate_count, self.radius, self.balance)
        return plan_search(config, series_set)
