"""One update cycle: detects changes, creates classes, moves and merges them, and eliminates idle ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.lloyd import find_nearest_centers
from duckclust.fuzzy.change_detection import (
    MIN_ACTIVE_FRACTION,
    MIN_GROUP_ROWS,
    detect_changes,
    detect_small_groups,
    is_outside_classes,
)
from duckclust.fuzzy.class_summaries import compute_feature_limit, summarize_points
from duckclust.fuzzy.classes import MAX_CLASSES, NEW_EXTENT_PRIOR_WEIGHT, ClassStructure, FuzzyClass
from duckclust.fuzzy.cmeans import compute_cmeans_step, compute_membership_range
from duckclust.fuzzy.extents import (
    compute_norms,
    compute_weighted_mean,
    estimate_axis_deviation,
    group_indices_by_label,
)
from duckclust.fuzzy.merging import Trajectory, find_converged_pairs, merge_classes

# SciPy is slow to import, and only `alpha` and `strength` need it.
lazy from duckclust.fuzzy.change_criteria import add_centers_by_strength, meets_change_conditions

EVENT_NAMES = ("created", "moved", "unchanged", "eliminated", "merged")
CREATED, MOVED, UNCHANGED, ELIMINATED, MERGED = range(len(EVENT_NAMES))

DEFAULT_BETA_WITH_ALPHA = 0.2  # The method gives no value. Lower values create classes from fewer changed rows.
MIN_NEW_CLASS_FRACTION = 0.02  # Of the batch. Lower values detect smaller groups, but create more classes from noise.
MIN_NEW_CLASS_SIZE_RATIO = 0.25  # Over the mean class size. Takes over past 12 classes, where 2% is no longer small.
OUTLIER_RADIUS_RATIO = 1.5  # Over the outer radius. Above 1, so that a class's own tail still counts as its rows.
MAX_FIT_RADIUS_RATIO = 5  # Over the outer radius. Skewed tails count for centers as in a fit, but extreme rows do not.
MIN_MISSED_ROWS = 10  # Before elimination. Small batches miss a class by chance, but 10 expected rows only at e^-10.
EXTENT_PRIOR_WEIGHT = 20  # In rows. Keeps a small batch from replacing an established extent.
DRIFT_Z_SCORE = 3  # Beyond the sqrt(dimensions) standard errors that sampling alone causes: a three-sigma rule.
BATCH_FRACTION_SMOOTHING = 0.25  # The latest cycle's weight in the moving average, which so spans about four cycles.
MAX_REFIT_FEATURES = 1000  # Summarizes the batch for a refit. More features are more accurate and slower.


class UpdateSettings(NamedTuple):
    alpha: float | None  # If set, the paper's conditions decide which rows represent change.
    beta: float | None  # The minimum fraction of such rows for creating classes.
    strength: float | None  # If set, classes are created by the paper's refit, with this structure strength weight.
    idle_cycles: int
    decay: float
    seed: int

    @property
    def uses_paper_rules(self) -> bool:
        return self.alpha is not None or self.strength is not None

    @property
    def corrects_scale(self) -> bool:
        """With beta, a group may stay without a class, and would be measured as the deviation of another."""
        return not self.uses_paper_rules and not self.beta


class CycleResult(NamedTuple):
    """Each field lists the old classes in their order, including those just eliminated, and then the new classes."""

    structure: ClassStructure
    assignment_centers: Array  # A row of the batch belongs to the class with the nearest of these.
    events: Array
    has_drifted: Array
    successors: Array  # The index of the class that each has merged into, or else its own.

    @property
    def retained_indices(self) -> Array:
        return np.flatnonzero(~np.isin(self.events, (ELIMINATED, MERGED)))


class _AssignedRows(NamedTuple):
    """Rows of the batch, each with its membership in the class that it is assigned to."""

    points: Array
    weights: Array
    memberships: Array

    def select_rows(self, indices: Array) -> _AssignedRows:
        return _AssignedRows(*(column[indices] for column in self))


def run_cycle(
    previous: ClassStructure, trajectories: list[Trajectory], points: Array, weights: Array, settings: UpdateSettings
) -> CycleResult:
    """Returns the classes after the batch `points`. Does not modify `previous`."""
    old_count, batch_weight = len(previous.classes), weights.sum()
    beta, may_create = _resolve_beta(settings), True
    if beta or settings.uses_paper_rules:
        is_change = _flag_changed_rows(previous, points, settings)
        may_create = bool(is_change.any() and weights[is_change].sum() >= beta * batch_weight * (1 - 1e-12))
    uses_refit = settings.strength is not None
    refitted = _refit_structure(previous, points, weights, settings) if may_create and uses_refit else None
    small_classes: list[FuzzyClass] = []
    if refitted is not None:
        structure, positions = refitted, refitted.centers
    else:
        min_new_fraction = min(MIN_NEW_CLASS_FRACTION, MIN_NEW_CLASS_SIZE_RATIO / old_count, beta or 1)
        positions, new_centers = changes = detect_changes(points, weights, previous, min_new_fraction, settings.seed)
        if not may_create or uses_refit:
            new_centers = new_centers[:0]
        elif not settings.uses_paper_rules:
            small_classes = detect_small_groups(points, weights, previous, changes)
        if (class_count := old_count + len(new_centers) + len(small_classes)) > MAX_CLASSES:
            raise InputError(
                f"the batch's new groups would make {class_count} classes, and the limit is {MAX_CLASSES}; "
                "pass beta := 1 to create none in this cycle, or fit again with a lower k"
            )
        structure = _copy_with_new_classes(previous, new_centers)
        structure.classes.extend(small_classes)
        positions = np.vstack([positions, structure.centers[old_count:]])

    is_center_stale = compute_norms((positions - structure.centers) / structure.deviations) > structure.radii
    centers = np.where(is_center_stale[:, None], positions, structure.centers)
    labels = find_nearest_centers(points, centers)[0]
    batch = _AssignedRows(points, weights, compute_membership_range(points, centers, structure.m)[1])

    events, has_drifted = np.full(len(centers), UNCHANGED), np.zeros(len(centers), bool)
    groups, moves, member_groups, fit_weights = group_indices_by_label(labels, len(centers)), [], [], weights.copy()
    for c, indices in enumerate(groups):
        raise_if_cancelled()
        fuzzy_class, assigned, is_new = structure.classes[c], batch.select_rows(indices), c >= old_count
        expected_weight = fuzzy_class.batch_fraction * batch_weight
        offsets = (assigned.points - positions[c]) / structure.deviations
        distances = compute_norms(offsets)
        # Outliers can outnumber a small class among its nearest rows, so they must not set its extent.
        is_small = c >= len(centers) - len(small_classes) if is_new else _is_small(fuzzy_class, settings)
        if not is_small and (is_new or _has_widened(fuzzy_class, offsets, assigned.weights, expected_weight)):
            prior_weight = NEW_EXTENT_PRIOR_WEIGHT if is_new else EXTENT_PRIOR_WEIGHT
            fuzzy_class.extent = fuzzy_class.extent.blend_with_distances(distances, assigned.weights, prior_weight)
        if settings.alpha is not None and not is_new:
            is_member = ~is_change[indices]
        else:
            is_member = distances <= OUTLIER_RADIUS_RATIO * fuzzy_class.extent.outer_radius
        members = assigned.select_rows(is_member)
        member_groups.append(indices[is_member])
        fit_weights[indices[distances > MAX_FIT_RADIUS_RATIO * fuzzy_class.extent.outer_radius]] = 0

        if _is_active(fuzzy_class, members.weights, distances[is_member], expected_weight):
            has_drifted[c] = not is_new and _has_drifted(fuzzy_class, members, expected_weight, structure)
            moves.append((c, _absorb_members(fuzzy_class, members, batch_weight, structure, settings)))
            events[c] = MOVED
        else:
            fuzzy_class.idle_cycles += 1
            fuzzy_class.missed_rows += expected_weight
            is_absent = fuzzy_class.missed_rows >= MIN_MISSED_ROWS or not fuzzy_class.batch_fraction
            if fuzzy_class.idle_cycles >= settings.idle_cycles and is_absent:
                events[c] = ELIMINATED
            elif refitted is not None:
                events[c] = MOVED
    events[old_count:] = CREATED

    # A fit's centers are the fixed point of this step. The mean of a class's own rows is not, if classes overlap.
    fit_centers = None if settings.uses_paper_rules else compute_cmeans_step(points, fit_weights, centers, structure.m)
    for c, (fraction, target) in moves:
        fuzzy_class = structure.classes[c]
        # The step would pull a small new class toward the large ones, whose rows all have some membership in it.
        if fit_centers is not None and c < old_count and not _is_small(fuzzy_class, settings):
            target = fit_centers[c]
        if refitted is None:
            _move_center(fuzzy_class, target, fraction, structure, settings)

    successors = np.arange(len(centers))
    if not settings.uses_paper_rules:
        for survivor, absorbed in find_converged_pairs(structure, trajectories, points, weights, member_groups):
            indices = np.concatenate([member_groups[survivor], member_groups[absorbed]])
            merge_classes(structure, survivor, absorbed, points[indices], weights[indices])
            events[survivor], events[absorbed], successors[absorbed] = MOVED, MERGED, survivor
    if not np.isin(events, (CREATED, MOVED)).any():  # A batch that matches no class must not empty the model.
        events[:] = UNCHANGED
    return CycleResult(structure, centers, events, has_drifted, successors)


def _resolve_beta(settings: UpdateSettings) -> float:
    if settings.beta is not None:
        return settings.beta
    return 0 if settings.alpha is None else DEFAULT_BETA_WITH_ALPHA


def _flag_changed_rows(structure: ClassStructure, points: Array, settings: UpdateSettings) -> Array:
    """Returns a mask of the rows that represent change."""
    if settings.alpha is None or len(structure.classes) == 1:  # The paper's second condition needs two centers.
        return is_outside_classes(points, structure)
    return meets_change_conditions(points, structure.centers, structure.m, settings.alpha)


def _copy_with_new_classes(structure: ClassStructure, new_centers: Array) -> ClassStructure:
    return structure._replace(classes=[*map(replace, structure.classes), *map(FuzzyClass.from_center, new_centers)])


def _refit_structure(
    previous: ClassStructure, points: Array, weights: Array, settings: UpdateSettings
) -> ClassStructure | None:
    """Creates classes as the paper does, by a new fit to the summarized past rows and the batch. Returns None if that
    adds no class."""
    assert settings.strength is not None
    summary, old_count, seed = previous.summary, len(previous.classes), settings.seed
    features = ClusterFeatures.concatenate(
        [summary.features, summarize_points(points, weights, MAX_REFIT_FEATURES, seed)]
    )
    max_count = min(2 * old_count + 10, MAX_CLASSES)  # Each added class costs a full fit.
    centers = add_centers_by_strength(features, previous.centers, previous.m, settings.strength, max_count, seed)
    if centers is None:
        return None
    structure = _copy_with_new_classes(previous, centers[old_count:])
    labels = find_nearest_centers(summary.features.mean, centers)[0]
    feature_weights = summary.features.n * compute_membership_range(summary.features.mean, centers, previous.m)[1]
    for c, fuzzy_class in enumerate(structure.classes):
        fuzzy_class.center = centers[c]
        fuzzy_class.summary = summary.select_features(labels == c)
        fuzzy_class.weight = feature_weights[labels == c].sum()
    return structure


def _is_small(fuzzy_class: FuzzyClass, settings: UpdateSettings) -> bool:
    """True if an update created the class, and it has a very small fraction of the batches."""
    is_created = not fuzzy_class.is_fitted and not settings.uses_paper_rules
    return is_created and fuzzy_class.batch_fraction < MIN_NEW_CLASS_FRACTION


def _has_widened(fuzzy_class: FuzzyClass, offsets: Array, weights: Array, expected_weight: float) -> bool:
    """True if the class has half its expected rows, centered on its position, but mostly beyond its outer radius."""
    if not len(offsets) or weights.sum() < expected_weight / 2:
        return False
    distances = compute_norms(offsets)
    is_mostly_outside = weights[distances > fuzzy_class.extent.outer_radius].sum() > weights.sum() / 2
    return is_mostly_outside and compute_norms(np.median(offsets, axis=0)) <= np.median(distances) / 2


def _is_active(fuzzy_class: FuzzyClass, weights: Array, distances: Array, expected_weight: float) -> bool:
    """True if the class received `MIN_ACTIVE_FRACTION` of its expected rows, or fewer rows that lie mostly within its
    radius. Noise and a neighbor's tail lie mostly outside it."""
    weight, inner_weight = weights.sum(), weights[distances <= fuzzy_class.extent.radius].sum()
    is_concentrated = inner_weight >= max(MIN_GROUP_ROWS, weight / 2, expected_weight / 100)
    return weight > 0 and (weight >= MIN_ACTIVE_FRACTION * expected_weight or is_concentrated)


def _has_drifted(
    fuzzy_class: FuzzyClass, members: _AssignedRows, expected_weight: float, structure: ClassStructure
) -> bool:
    """True if the mean of `members` is further from the class's last position than sampling error explains."""
    offsets = (members.points - fuzzy_class.position) / structure.deviations
    displacement = compute_weighted_mean(offsets, members.weights * members.memberships**structure.m)
    distance, weight, dimension_count = compute_norms(displacement), members.weights.sum(), len(displacement)
    projections = np.einsum("ij,j->i", offsets - displacement, displacement) / max(distance, 1e-300)
    deviation = max(
        np.sqrt(np.average(projections**2, weights=members.weights)),
        estimate_axis_deviation(fuzzy_class.extent.radius, dimension_count),
    )
    previous_weight = min(expected_weight, fuzzy_class.summary.recent_counts.sum()) or weight
    return distance > (np.sqrt(dimension_count) + DRIFT_Z_SCORE) * deviation * np.sqrt(1 / weight + 1 / previous_weight)


def _absorb_members(
    fuzzy_class: FuzzyClass,
    members: _AssignedRows,
    batch_weight: float,
    structure: ClassStructure,
    settings: UpdateSettings,
) -> tuple[float, Array]:
    """Updates `fuzzy_class` in place, except for its center. Returns the members' fraction of its weight, and their
    mean."""
    points, weights, memberships = members
    mean = compute_weighted_mean(points, weights * memberships**structure.m)
    added_weight, retention = (weights * memberships).sum(), 1 - settings.decay
    fuzzy_class.weight = fuzzy_class.weight * retention + added_weight

    position = fuzzy_class.position + (mean - fuzzy_class.position) * weights.sum() / (weights.sum() + 1)
    distances = compute_norms((points - position) / structure.deviations)
    extent = fuzzy_class.extent.blend_with_distances(distances, weights, EXTENT_PRIOR_WEIGHT)
    fuzzy_class.position, fuzzy_class.extent = position, extent

    feature_limit = compute_feature_limit(structure.centers)
    fuzzy_class.summary = fuzzy_class.summary.absorb_rows(points, weights, retention, feature_limit, settings.seed)
    fraction = weights.sum() / batch_weight
    if fuzzy_class.batch_fraction:
        fraction = (1 - BATCH_FRACTION_SMOOTHING) * fuzzy_class.batch_fraction + BATCH_FRACTION_SMOOTHING * fraction
    fuzzy_class.batch_fraction, fuzzy_class.idle_cycles, fuzzy_class.missed_rows = fraction, 0, 0.0
    return added_weight / fuzzy_class.weight, mean


def _move_center(
    fuzzy_class: FuzzyClass, target: Array, fraction: float, structure: ClassStructure, settings: UpdateSettings
) -> None:
    """As in the paper, moves the center toward `target` by the new rows' fraction of the class's weight."""
    center, position = fuzzy_class.center + (target - fuzzy_class.center) * fraction, fuzzy_class.position
    # A class with a large accumulated weight moves slowly, so its center is clamped to the outer radius of its rows.
    lag, outer_radius = compute_norms((center - position) / structure.deviations), fuzzy_class.extent.outer_radius
    if lag > outer_radius and settings.alpha is None:
        center = position + (center - position) * outer_radius / lag
    fuzzy_class.center = center
