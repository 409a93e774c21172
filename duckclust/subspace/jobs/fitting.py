"""The jobs behind `subspace_fit`, `mafia_fit` and `clique_fit`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import stack_float64_columns
from duckclust.core import Array, InputError
from duckclust.core.parallel import split_range
from duckclust.core.scaling import Scale, require_squarable
from duckclust.execution.call import Call, format_names
from duckclust.execution.protocol import Job, Table, scan_rows
from duckclust.execution.sampling import draw_sample
from duckclust.execution.sql_types import is_numeric_type
from duckclust.features.encoder import SCALE_METHODS, merge_points
from duckclust.features.profile import SourceProfile
from duckclust.features.roles import ColumnDecision
from duckclust.features.vectors import VectorColumns, compute_sample_keys, get_complete_mask
from duckclust.models.storage import build_model_table
from duckclust.subspace.box_search import MAX_SAMPLE_ROWS, find_box_clusters, get_sample_size
from duckclust.subspace.boxes import ROWS_PER_BATCH, Cluster, is_integer_valued
from duckclust.subspace.grids import find_clique_clusters, find_mafia_clusters
from duckclust.subspace.jobs.columns import describe_given_columns, profile_default_columns
from duckclust.subspace.jobs.model import ClusterSizeReducer, build_cluster_table

MAX_CLUSTERS = 500  # Bounds the redundancy filter, which is quadratic in the box count.
MAX_XI = 256  # Each interval takes one bit per row, so the bitmaps stay within 4 times the size of the data.
MAX_GRID_SAMPLE_ROWS = 200_000  # Estimates a unit with 1% of the rows to a relative standard error of about 2%.
MAX_GRID_VALUES = 16_000_000  # 128 MB of float64.
ASSUMED_LIST_WIDTH = 128  # A list's width is unknown before the first pass; a high guess errs toward sampling.


class TrainingData(NamedTuple):
    """The complete, unweighted rows that a fit runs on."""

    vectors: VectorColumns
    columns: Array
    source_columns: Array | None = None  # Including incomplete rows. None if the source was sampled.


class _ColumnCollector:
    """A reducer that retains each chunk as a matrix of shape (dimensions, rows)."""

    def __init__(self, vectors: VectorColumns) -> None:
        self.vectors = vectors
        self.chunks: list[Array] = []

    def add(self, rows: pa.StructArray) -> None:
        if self.vectors.is_list:
            # A chunk of only NULL lists has no width to compare with the other chunks.
            self.chunks += [] if np.isnan(points := self.vectors.read_points(rows)).all() else [points.T]
        else:
            self.chunks.append(stack_float64_columns([rows.field(name) for name in self.vectors.columns]))

    def merge(self, other: Self) -> None:
        self.chunks += other.chunks


def _read_all_data(call: Call, vectors: VectorColumns) -> Job[TrainingData]:
    """Reads every row, in nondeterministic order, which does not affect a grid's counts."""
    chunks = (yield from scan_rows(partial(_ColumnCollector, vectors))).chunks
    require_complete_rows(vectors, len(chunks))
    if len(widths := {len(chunk) for chunk in chunks}) > 1:
        raise InputError(
            f'column "{vectors.columns[0]}" has lists of {sorted(widths)} numbers; all must be of one length'
        )
    shape = len(chunks[0]), sum(chunk.shape[1] for chunk in chunks)
    source_columns = np.concatenate(chunks, axis=1, out=np.empty(shape))
    complete_mask = get_complete_mask(source_columns.T)
    complete_count = int(complete_mask.sum())
    require_complete_rows(vectors, complete_count)
    columns = source_columns if complete_mask.all() else np.compress(complete_mask, source_columns, axis=1)
    return TrainingData(vectors._replace(width=len(columns)), columns, source_columns)


def read_sampled_data(
    call: Call,
    vectors: VectorColumns,
    max_rows: int,
    max_rows_for_width: Callable[[int], int],
    profile: SourceProfile | None = None,
) -> Job[TrainingData]:
    """Samples rows up to both limits, in a random order that depends only on their content and the seed.

    The sample of a `profile` saves the scan.
    """
    if profile:
        points, weights, sample = merge_points(vectors, profile, False, call.get_seed())
    else:
        sample = yield from draw_sample(partial(compute_sample_keys, vectors, call.get_seed(), max_rows, 1))
        require_complete_rows(vectors, sample.used_count)
        points, weights = vectors.read_points(sample.rows), sample.weights
    row_count = min(sample.used_count, max_rows, max_rows_for_width(points.shape[1]))
    if not sample.is_complete:
        row_count = min(row_count, round(sample.used_count / sample.weights.min()))
    # Systematic resampling turns weights into duplicate rows.
    indices = np.searchsorted(np.cumsum(weights), (np.arange(row_count) + 0.5) * (weights.sum() / row_count))
    indices = np.random.default_rng(call.get_seed()).permutation(indices)
    return TrainingData(vectors._replace(width=points.shape[1]), points[indices].T.copy())


def require_complete_rows(vectors: VectorColumns, complete_count: int) -> None:
    if not complete_count:
        raise InputError(
            f"every row lacks a value in {format_names(vectors.columns)}; impute the missing values, or omit a column"
        )


def _select_columns(call: Call, sample_size: int) -> Job[tuple[VectorColumns, SourceProfile | None]]:
    """Returns a profile too, unless the columns are named or are one list."""
    if call.is_set("columns") or VectorColumns.find_list_column(call):
        vectors, profile = VectorColumns.from_arguments(call), None
        call.require_rows()
    else:
        profile = yield from profile_default_columns(call, sample_size)
        vectors = VectorColumns.from_scalar_columns(profile.get_columns("numeric"))
    call.used_columns = vectors.columns
    return vectors, profile


def _read_search_data(call: Call) -> Job[tuple[TrainingData, SourceProfile | None]]:
    vectors, profile = yield from _select_columns(call, MAX_SAMPLE_ROWS)
    return (yield from read_sampled_data(call, vectors, MAX_SAMPLE_ROWS, get_sample_size, profile)), profile


def _read_grid_data(call: Call) -> Job[tuple[TrainingData, SourceProfile | None]]:
    """Reads every row, or a sample if the source has more than `MAX_GRID_VALUES` values."""
    may_be_sampled = call.row_count * len(call.filter_columns(is_numeric_type)) > MAX_GRID_VALUES
    vectors, profile = yield from _select_columns(call, MAX_GRID_SAMPLE_ROWS if may_be_sampled else MAX_SAMPLE_ROWS)
    if call.row_count * (vectors.width or ASSUMED_LIST_WIDTH) <= MAX_GRID_VALUES:
        return (yield from _read_all_data(call, vectors)), profile
    data = yield from read_sampled_data(
        call, vectors, MAX_GRID_SAMPLE_ROWS, lambda width: MAX_GRID_VALUES // width, profile
    )
    return data, profile


def _build_decisions(
    decisions: list[ColumnDecision], size_reducer: ClusterSizeReducer, scale_method: str
) -> list[list[Any]]:
    """Adds the transform, the weight and the missing count of each used column."""
    vectors, counts = size_reducer.vectors, size_reducer.missing_counts.tolist()
    missing_counts = dict(zip(vectors.columns, [max(counts)] if vectors.is_list else counts, strict=True))
    return [
        decision._replace(transform=scale_method, weight=1.0, missing_count=missing_counts[decision.name]).to_json()
        if decision.name in missing_counts
        else decision.to_json()
        for decision in decisions
    ]


def _fit_box_model(
    call: Call,
    algorithm: str,
    settings: dict[str, Any],
    read_data: Callable[[Call], Job[tuple[TrainingData, SourceProfile | None]]],
    find_clusters: Callable[[Array], list[Cluster]],
) -> Job[Table | None]:
    """Returns the model table with row counts over the whole source, or None if there is no cluster."""
    # Boxes are invariant to linear scaling.
    scale_method = "log" if call.get_choice("scale", SCALE_METHODS) == "log" else "none"
    settings = {**settings, "scale": scale_method, "seed": call.get_seed()}
    data, profile = yield from read_data(call)
    scale = Scale(scale_method, np.zeros(1), np.ones(1))  # One column's scale, applied to every value.
    scaled_columns = np.ascontiguousarray(scale.transform(data.columns))
    require_squarable(max(scaled_columns.max(), -scaled_columns.min()))
    clusters = [
        Cluster(dimensions, *(scale.inverse_transform(bound[..., None])[..., 0] for bound in bounds))
        for dimensions, *bounds in find_clusters(scaled_columns)
    ]
    if not clusters:
        return None
    if data.source_columns is None:
        size_reducer = yield from scan_rows(partial(ClusterSizeReducer, data.vectors, clusters))
    else:
        size_reducer = ClusterSizeReducer(data.vectors, clusters)
        for batch in split_range(data.source_columns.shape[1], ROWS_PER_BATCH):
            size_reducer.add_columns(data.source_columns[:, batch])
    decisions = profile.decisions if profile else describe_given_columns(call, data.vectors)
    bounded_dimensions = sorted({*cluster.dimensions.tolist() for cluster in clusters})
    integer_dimensions = [j for j in bounded_dimensions if is_integer_valued(data.columns[j])]
    header = {
        **data.vectors.to_json(),
        "fitted_rows": size_reducer.complete_count,
        "missing_rows": call.row_count - size_reducer.complete_count,
        "settings": settings,
        "integer_dimensions": integer_dimensions,
        "decisions": _build_decisions(decisions, size_reducer, scale_method),
    }
    return build_model_table(algorithm, header, build_cluster_table(call, clusters, size_reducer, integer_dimensions))


def fit_subspace(call: Call) -> Job[Table | None]:
    max_clusters = call.get_integer("max_clusters", maximum=MAX_CLUSTERS)
    find_clusters = partial(find_box_clusters, max_clusters=max_clusters, seed=call.get_seed())
    return _fit_box_model(call, "subspace", {"max_clusters": max_clusters}, _read_search_data, find_clusters)


def fit_mafia(call: Call) -> Job[Table | None]:
    alpha, beta = (
        call.get_number("alpha", minimum=1, maximum=10**6),
        call.get_number("beta", minimum=0, exclusive_maximum=1),
    )
    find_clusters = partial(find_mafia_clusters, alpha=alpha, beta=beta)
    return _fit_box_model(call, "mafia", {"alpha": alpha, "beta": beta}, _read_grid_data, find_clusters)


def fit_clique(call: Call) -> Job[Table | None]:
    xi = call.get_integer("xi", minimum=2, maximum=MAX_XI)
    tau = call.get_number("tau", exclusive_minimum=0, maximum=1) if call.is_set("tau") else None
    find_clusters = partial(find_clique_clusters, xi=xi, tau=tau)
    return _fit_box_model(call, "clique", {"xi": xi, "tau": tau}, _read_grid_data, find_clusters)
