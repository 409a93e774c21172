"""The jobs behind `fuzzy_fit` and `fuzzy_update`."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.assignment import assign_to_centers
from duckclust.core.kmeans import argsort_descending, fit_kmeans
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.outliers import OutlierScale
from duckclust.core.row_matching import Policy
from duckclust.core.scaling import MAX_MAGNITUDE, Scale
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.execution.sampling import Sample, draw_sample
from duckclust.features.encoder import FeatureEncoder, PointSample, get_scale_methods, sample_points
from duckclust.features.k_range import KRange
from duckclust.features.profile import add_heavy_rows, get_weight_column, read_row_weights
from duckclust.features.row_identity import NewRows, scan_new_rows
from duckclust.features.vectors import compute_sample_keys
from duckclust.fuzzy.classes import MAX_CLASSES, ClassStructure, build_initial_structure
from duckclust.fuzzy.cmeans import choose_fuzzifier, fit_cmeans
from duckclust.fuzzy.jobs.batch_encoding import (
    add_sentinels,
    complete_points,
    is_provisional,
    mask_sentinels,
    refit_provisional_model,
)
from duckclust.fuzzy.jobs.counted_rows import create_row_identity, read_counted_rows, sample_new_rows
from duckclust.fuzzy.jobs.history import NO_FINGERPRINT, History
from duckclust.fuzzy.jobs.model import build_fuzzy_table, copy_fuzzy_table, read_structure
from duckclust.fuzzy.merging import Trajectory
from duckclust.fuzzy.rescaling import find_correction
from duckclust.fuzzy.update_cycle import CREATED, MERGED, CycleResult, UpdateSettings, run_cycle
from duckclust.models.centers import ClusterSizeReducer, create_size_reducer
from duckclust.models.storage import read_model
from duckclust.models.summaries import summarize_features, summarize_points

SAMPLE_SIZE = 50_000  # Distinct rows. Bounds time and memory; a center's error falls only with its square root.
MIN_ROWS_PER_CLASS = 20  # Enlarges the sample for a large k, so that each center has rows to average.
MAX_FUZZIFIER = 20  # Memberships approach 1/k as m grows, so a larger m is not useful.
FULL_TABLE_TOLERANCE = 1e-10  # Without sampling error, convergence is the only limit on the centers' accuracy.
MAX_CORRECTIONS = 3  # Per update. Wrong units distort a cycle, and so the first correction that it gives.
SAMPLE_TOLERANCE = 1e-3  # The sampling error of the centers exceeds this.


def fit_model(call: Call) -> Job[Table]:
    """Fits fuzzy c-means on a sample, counts each class's rows in the whole source, and returns the model table."""
    k_range, seed = KRange.from_call(call, MAX_CLASSES), call.get_seed()
    m = _read_fuzzifier(call) if call.is_set("m") else None
    points = yield from sample_points(call, SAMPLE_SIZE, MIN_ROWS_PER_CLASS * k_range.max_k, is_updatable=True)
    scale, scaled, weights = points.scale, points.scaled, points.weights
    initial_centers = _read_initial_centers(call, points, k_range.k) if call.is_set("start") else None
    if initial_centers is not None:
        k_range = k_range._replace(k=len(initial_centers), min_k=len(initial_centers))
    k, k_header = k_range.select_k(scaled, weights, seed)
    if initial_centers is None:
        initial_centers = fit_kmeans(scaled, weights, k, seed).centers
    m = m or choose_fuzzifier(scaled, weights, initial_centers, seed)
    tolerance = FULL_TABLE_TOLERANCE if points.sample.is_complete else SAMPLE_TOLERANCE
    centers = scale.inverse_transform(fit_cmeans(scaled, weights, initial_centers, m, tolerance))

    create_reducer = partial(create_size_reducer, points.encoder, centers, weight_column := get_weight_column(call))
    identity, is_complete = create_row_identity(call, points.encoder), points.sample.is_complete
    rows: NewRows[Any] | None = yield from scan_new_rows(
        call, identity, _NullReducer if is_complete else create_reducer
    )
    assert rows is not None  # There is no history that the rows could repeat.
    sizes = _sum_class_weights(create_reducer(), points.points, weights) if is_complete else rows.reducer.sizes
    sizes = sizes.round().astype(np.int64)
    # A refit from earlier centers keeps their numbers.
    order = np.arange(k) if call.is_set("start") else argsort_descending(sizes)
    centers, sizes = centers[order], sizes[order]
    structure = build_initial_structure(scaled, weights, scale.transform(centers), m, seed)
    history = History(
        cycle=np.full(k, 0),
        cluster=np.arange(1, k + 1),
        event=np.full(k, CREATED),
        center=centers,
        row_count=sizes,
        age=np.full(k, 1),
        new_row_count=sizes,
        has_drifted=np.full(k, False),
        batch_fingerprint=np.full(k, NO_FINGERPRINT),
        merged_into=np.full(k, np.nan),
    )
    outliers = _fit_outlier_scale(scaled, weights, structure.centers)
    settings = {"k": k, "m": m, "seed": seed} | ({"weight_column": weight_column} if weight_column else {})
    header = {**points.header, **k_header, "settings": settings, "outliers": outliers.to_json()}
    is_auto = np.array(get_scale_methods(call, points.vectors)) == "auto"
    header = add_sentinels(header | {"is_auto": is_auto.tolist()}, points.points)
    summaries = summarize_points(header, centers, points.points, weights) if call.arguments["is_summarized"] else {}
    return build_fuzzy_table(header, structure, history, history, rows.history, summaries)


class _NullReducer:
    """For a scan that only records the rows. Counting them too would compile a second kernel for a small table."""

    def add(self, rows: Any) -> None: ...

    def merge(self, other: Any) -> None: ...


def _sum_class_weights(reducer: ClusterSizeReducer, points: Array, weights: Array) -> Array:
    """Returns what `reducer` would count, from a sample that has every distinct row."""
    return np.bincount(assign_to_centers(points, reducer.parameters)[0], weights, len(reducer.sizes) + 1)[1:]


def _read_fuzzifier(call: Call) -> float:
    try:
        return call.get_number("m", exclusive_minimum=1, maximum=MAX_FUZZIFIER)
    except InputError as error:
        raise InputError(f"the fuzzifier {error}; try 2, or leave it NULL") from None


def _read_initial_centers(call: Call, points: PointSample, k: int | None) -> Array:
    """Validates the argument `start`, and returns it on the model's scale."""
    try:
        centers = np.array(call.arguments["start"], float)
    except TypeError, ValueError:
        centers = np.empty(0)
    dimension_count = points.scaled.shape[1]
    if centers.shape[1:] != (dimension_count,) or not (np.abs(centers) <= MAX_MAGNITUDE).all():
        raise InputError(f"start must be a list of centers, each a list of {dimension_count} finite numbers")
    if len(centers) > MAX_CLASSES:
        raise InputError(f"start has {len(centers)} centers, and the limit is {MAX_CLASSES}; pass fewer centers")
    if k not in (None, len(centers)):
        raise InputError(f"start has {len(centers)} centers, but k is {k}; omit k")
    return points.scale.transform(centers)


def _fit_outlier_scale(points: Array, weights: Array, centers: Array) -> OutlierScale:
    return OutlierScale.fit(np.sqrt(find_nearest_centers(points, centers)[1]), weights)


def update_model(call: Call) -> Job[Table]:
    """Returns the model table after one cycle on the source. An empty or repeated batch leaves it unchanged."""
    if (model := read_model(call.payload, "fuzzy")) is None:
        raise InputError("the model table has no rows; create a model with fuzzy_fit")
    model, header = model.sort_by_precedence(), model.header
    settings, encoder = _read_update_settings(call, header["settings"]["seed"]), FeatureEncoder.from_model(header, call)
    policy = cast(Policy, call.get_choice("repeats", ["auto", "skip", "absorb"]))
    call.arguments["weight_column"] = header["settings"].get("weight_column")
    weight_column, history, counted = get_weight_column(call), History.from_model(model), read_counted_rows(model)
    sampling = _sample_batch(encoder, weight_column, settings.seed, MIN_ROWS_PER_CLASS * len(model.rows))
    batch = (yield from sample_new_rows(call, encoder, sampling, counted, history, policy)) if call.row_count else None
    if batch is None:
        return copy_fuzzy_table(model, history, counted)
    previous, sample, clusters = read_structure(model, history), batch.sample, model.get_integers("cluster")
    source_points = encoder.vectors.read_points(sample.rows)
    weights = sample.weights * read_row_weights(sample.rows, weight_column)
    header, points = mask_sentinels(header, previous, source_points)
    if (np.abs(encoder.scale.transform(points) / previous.deviations) > MAX_MAGNITUDE).any():
        raise InputError(
            f"the batch has a value that is too large to square (over {MAX_MAGNITUDE:g} after scaling); "
            "filter that row out"
        )
    if settings.corrects_scale and is_provisional(header, sample.used_count):
        header, previous = refit_provisional_model(header, encoder, previous, points, weights)
    cycle_encoder = FeatureEncoder.from_model(header, call)
    points = complete_points(cycle_encoder.scale, previous, points)
    get_trajectories = partial(history.get_trajectories, clusters)
    past_weight = float(model.get_integers("n").sum()) if weight_column else header["fitted_rows"]
    previous, scale, result = _run_corrected_cycle(
        cycle_encoder, previous, get_trajectories, points, weights, past_weight, settings
    )

    centers, uses_incomplete_rows = result.assignment_centers, encoder.uses_incomplete_rows
    create_reducer = partial(ClusterSizeReducer, encoder.vectors, scale, centers, uses_incomplete_rows, weight_column)
    if sample.is_complete:  # Its weights are exact, which saves a scan.
        sizes = _sum_class_weights(create_reducer(), source_points, weights)
    else:
        sizes = (yield from batch.rows.restrict_scans(scan_batches(create_reducer))).sizes
    next_cluster = max(header.get("next_cluster", 1), history.cluster.max() + 1)
    sizes = sizes.round().astype(np.int64)
    entries = _build_cycle_entries(history, clusters, previous.centers, result, sizes, scale, next_cluster)
    retained = result.retained_indices
    structure = result.structure._replace(classes=[result.structure.classes[c] for c in retained])
    batch_outliers = _fit_outlier_scale(scale.transform(points), weights, structure.centers)
    # Distances on an earlier scale are not comparable, so they decay fully.
    outlier_decay = settings.decay if np.array_equal(scale.divisor, encoder.scale.divisor) else 1
    header = _update_header(header, sample, batch_outliers, outlier_decay) | {"scale": scale.to_json()}
    latest, history = entries.select_entries(retained), history.concatenate_entries(entries)
    summaries = summarize_features(header, latest.center, structure.summary.features)
    return build_fuzzy_table(header, structure, latest, history, batch.rows.history, summaries)


def _sample_batch(encoder: FeatureEncoder, weight_column: str | None, seed: int, min_size: int) -> Job[Sample]:
    compute_keys = partial(compute_sample_keys, encoder.vectors, seed, SAMPLE_SIZE, min_size)
    compute_keys = partial(compute_keys, weight_column=weight_column, uses_incomplete_rows=encoder.uses_incomplete_rows)
    sample = yield from draw_sample(compute_keys)
    return (yield from add_heavy_rows(sample, compute_keys, weight_column)) if weight_column else sample


def _run_corrected_cycle(
    encoder: FeatureEncoder,
    previous: ClassStructure,
    get_trajectories: Callable[[Scale], list[Trajectory]],
    source_points: Array,
    weights: Array,
    past_weight: float,
    settings: UpdateSettings,
) -> tuple[ClassStructure, Scale, CycleResult]:
    """Runs the cycle again after each correction of the scale. Also returns `previous` on the final scale."""
    scale, target_deviations, correction = encoder.scale, _get_target_deviations(encoder), None
    for remaining_count in range(MAX_CORRECTIONS * settings.corrects_scale, -1, -1):
        points = scale.transform(source_points)
        result = run_cycle(previous, get_trajectories(scale), points, weights, settings)
        if not remaining_count:
            break
        positions = result.structure.positions
        correction = find_correction(previous, positions, points, weights, past_weight, target_deviations, correction)
        if correction is None:
            break
        previous, scale = correction.apply_to_structure(previous), correction.apply_to_scale(scale)
    return previous, scale, result


def _get_target_deviations(encoder: FeatureEncoder) -> Array:
    """Returns the deviation that the scale is to give each column, which is its weight; NaN for an unscaled one."""
    used = [decision for decision in encoder.decisions if decision.role != "excluded"]
    if encoder.vectors.is_list or not used:
        return np.full(len(encoder.scale.divisor), np.nan if encoder.scale.method == "none" else 1.0)
    return np.array([np.nan if decision.transform == "none" else decision.weight for decision in used])


def _read_update_settings(call: Call, seed: int) -> UpdateSettings:
    alpha, beta, strength, decay = (
        call.get_number(name, minimum=0, maximum=1) if call.is_set(name) else None
        for name in ("alpha", "beta", "strength", "decay")
    )
    return UpdateSettings(alpha, beta, strength, call.get_integer("idle_cycles"), decay or 0.0, seed)


def _build_cycle_entries(
    history: History,
    old_clusters: Array,
    old_centers: Array,
    result: CycleResult,
    sizes: Array,
    scale: Scale,
    next_cluster: int,
) -> History:
    """Returns this cycle's history entries: one for each class in `result`."""
    previous = history.select_latest_entries(old_clusters)
    class_count, old_count = len(result.events), len(old_centers)
    new_count = class_count - old_count
    centers = scale.inverse_transform(result.structure.centers)
    unmoved = np.flatnonzero((result.structure.centers[:old_count] == old_centers).all(1))
    centers[unmoved] = previous.center[unmoved]  # Scaling and unscaling can change the last digit.
    clusters = np.append(previous.cluster, next_cluster + np.arange(new_count))
    row_counts, is_merged = np.pad(previous.row_count, (0, new_count)) + sizes, result.events == MERGED
    row_counts[result.successors[is_merged]] += row_counts[is_merged]
    return History(
        cycle=np.full(class_count, history.cycle[-1] + 1),
        cluster=clusters,
        event=result.events,
        center=centers,
        row_count=row_counts,
        age=np.pad(previous.age, (0, new_count)) + 1,
        new_row_count=sizes,
        has_drifted=result.has_drifted,
        batch_fingerprint=np.full(class_count, NO_FINGERPRINT),
        merged_into=np.where(is_merged, clusters[result.successors], np.nan),
    )


def _update_header(
    header: dict[str, Any], sample: Sample, batch_outliers: OutlierScale, decay: float
) -> dict[str, Any]:
    """Returns `header` with the batch's row counts added, and its distances mixed into the outlier scale."""
    old_outliers = OutlierScale.from_json(header["outliers"])
    fraction = sample.used_count / (header["fitted_rows"] + sample.used_count)
    fraction += decay * (1 - fraction)
    distances = np.union1d(old_outliers.distances, batch_outliers.distances)
    mixture_cdf = (1 - fraction) * old_outliers.compute_scores(distances) + fraction * batch_outliers.compute_scores(
        distances
    )
    outliers = OutlierScale.fit(distances, np.diff(mixture_cdf, append=1))
    row_counts = {name: header[name] + count for name, count in sample.header_counts.items()}
    return {**header, **row_counts, "outliers": outliers.to_json()}
