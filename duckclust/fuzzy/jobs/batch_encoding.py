"""Prepares a batch for an update cycle: completes its rows, and refits a model that has too few rows for a scale."""

from typing import Any

import numpy as np
lazy from scipy.optimize import linear_sum_assignment  # Slow to import, and only a refit needs it.

from duckclust.core import Array
from duckclust.core.assignment import CenterParameters, assign_to_centers
from duckclust.core.imputation import impute_missing_values
from duckclust.core.k_selection import DEFAULT_MAX_K
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.features.encoder import FeatureEncoder, fit_scale
from duckclust.features.k_range import KRange
from duckclust.features.roles import ColumnDecision
from duckclust.features.sentinel_imputation import (
    CODE_TOLERANCE,
    CountedPoints,
    Sentinel,
    describe_sentinels,
    find_sentinels,
    mark_sentinels,
)
from duckclust.fuzzy.classes import ClassStructure, build_initial_structure
from duckclust.fuzzy.rescaling import MIN_RELIABLE_ROWS


def add_sentinels(header: dict[str, Any], points: Array, get_counted: CountedPoints | None = None) -> dict[str, Any]:
    """Returns `header` with the codes of `points`. Format 1 applied its scale as an explicit one, and so has none."""
    known = [Sentinel(*pair) for pair in header.get("sentinels", [])]
    if sentinels := find_sentinels(points, np.array(header.get("is_auto", False)), known, get_counted):
        decisions = describe_sentinels([*map(ColumnDecision.from_json, header["decisions"])], sentinels)
        header = header | {"decisions": [decision.to_json() for decision in decisions]}
    return header | {"sentinels": sentinels}


def mask_sentinels(header: dict[str, Any], structure: ClassStructure, points: Array) -> tuple[dict[str, Any], Array]:
    """Returns the header with the batch's codes, and the points with NaN for each code or missing value."""
    scale, (n, means, _) = Scale.from_json(header["scale"]), structure.summary.features
    header = add_sentinels(header, points, lambda: (scale.inverse_transform(means), n))
    return header, np.where(np.isfinite(points) & ~mark_sentinels(points, header["sentinels"]), points, np.nan)


def complete_points(scale: Scale, structure: ClassStructure, points: Array) -> Array:
    """Returns unscaled `points` with each NaN taken from the class that is nearest in the other columns."""
    if (is_present := ~np.isnan(points)).all():
        return points
    parameters = CenterParameters.from_scale(scale, structure.positions, uses_incomplete_rows=True)
    labels = assign_to_centers(points, parameters)[0]
    # A row of only codes has the label 0, and no similar class. Such rows are spread over the classes.
    indices = np.where(labels > 0, labels - 1, np.arange(len(labels)) % len(structure.classes))
    return np.where(is_present, points, scale.inverse_transform(structure.positions)[indices])


def is_provisional(header: dict[str, Any], batch_row_count: int) -> bool:
    """True if the model had too few rows for the automatic scale, and has enough with the batch."""
    row_count = header["fitted_rows"]
    return any(header.get("is_auto", [])) and row_count < MIN_RELIABLE_ROWS <= row_count + batch_row_count


def refit_provisional_model(
    header: dict[str, Any], encoder: FeatureEncoder, structure: ClassStructure, points: Array, weights: Array
) -> tuple[dict[str, Any], ClassStructure]:
    """Fits the scale and the classes to the model's few rows and the batch. The classes keep their total weight.

    Each class takes the nearest group. The cycle creates classes for any others.
    """
    (n, means, _), seed, columns = structure.summary.features, header["settings"]["seed"], encoder.vectors.columns
    counted_points = encoder.scale.inverse_transform(means)
    counted_points[mark_sentinels(counted_points, header["sentinels"], CODE_TOLERANCE)] = np.nan
    points, inverse = np.unique(np.vstack([points, counted_points]), axis=0, return_inverse=True)
    order = np.random.default_rng(seed).permutation(len(points))  # A fit expects its rows in random order.
    points, weights = points[order], np.bincount(inverse, np.append(weights, n))[order]
    if len(points) < (class_count := len(structure.classes)):
        return header, structure
    decisions = [*map(ColumnDecision.from_json, header["decisions"])]
    used = list(zip(columns, decisions, header["is_auto"], strict=False))
    arguments = {
        "scale": {name: "auto" if is_auto else decision.transform for name, decision, is_auto in used},
        "column_weights": {name: decision.weight for name, decision, _ in used if decision.weight != 1},
    }
    call, vectors = Call(arguments, dict.fromkeys(columns, "DOUBLE"), 0, None), encoder.vectors
    renamed = [decision._replace(name=name) for name, decision, _ in used]  # The source may have another letter case.
    scale, scaled, renamed = fit_scale(call, vectors, renamed, points, weights)
    decisions[: len(used)] = [new._replace(name=old.name) for new, old in zip(renamed, decisions, strict=False)]
    scaled = impute_missing_values(scaled)
    k = KRange(None, class_count, max(class_count, DEFAULT_MAX_K)).select_k(scaled, weights, seed)[0]
    centers = fit_kmeans(scaled, weights, k, seed).centers
    if len(centers) < class_count:
        return header, structure
    refitted = build_initial_structure(scaled, weights * (n.sum() / weights.sum()), centers, structure.m, seed)
    old_centers = scale.transform(encoder.scale.inverse_transform(structure.centers))
    matches = linear_sum_assignment(((old_centers[:, None] - centers) ** 2).sum(2))[1]
    header = header | {"scale": scale.to_json(), "decisions": [decision.to_json() for decision in decisions]}
    return header, refitted._replace(classes=[refitted.classes[match] for match in matches])
