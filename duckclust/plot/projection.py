"""Projects rows onto the plane in which their clusters are farthest apart."""

import numpy as np

from duckclust.core import Array
from duckclust.plot.features import CategoricalFeature, Feature, NumericFeature
from duckclust.plot.formatting import shorten_text

MAX_CATEGORY_VALUES = 30  # Per column; rarer values hardly move a projection.
MAX_PROJECTED_COLUMNS = 400  # The eigendecomposition then takes under 50 ms.
# The rows' own variance counts this little, so it decides only the directions that the cluster means leave open.
ROW_VARIANCE_WEIGHT = 0.05
SEARCH_DIMENSIONS, SEARCH_ITERATIONS = 10, 30  # Of the search for a plane, which then takes a few milliseconds.
MAX_SEPARATED_CLUSTERS = 60  # The search is quadratic in this, and no plane separates more.
JITTER = 0.05  # In standard deviations of the first direction; shows how many rows share a point.
MIN_DISTINCT_FRACTION = 0.9  # With fewer distinct points, they get jitter.
MIN_NAMED_LOADING = 0.15  # An axis label names a column that has this fraction of the squared loadings.
MAX_NAME_LENGTH = 18  # Two names fit along an axis.


def project_rows(features: list[Feature], row_weights: Array, clusters: Array, indices: Array) -> list[NumericFeature]:
    """Returns two coordinates for the rows at the sorted `indices`, named after the features that contribute most."""
    blocks = [_encode_feature(feature, row_weights, indices) * feature.weight for feature in features]
    points = np.hstack([*blocks, np.zeros((len(indices), 1))])  # A plane needs a second column.
    owners = np.repeat(np.arange(len(blocks) + 1), [*(block.shape[1] for block in blocks), 1])
    points -= points.mean(0)
    directions = _find_plane(points, clusters[indices])
    coordinates = directions @ points.T
    if len(np.unique(coordinates[0].round(9))) < MIN_DISTINCT_FRACTION * len(indices):
        coordinates += np.random.default_rng(0).normal(0, JITTER * (coordinates[0].std() or 1), coordinates.shape)
    axes = []
    for number, (direction, values) in enumerate(zip(directions, coordinates, strict=True), 1):
        loadings = np.bincount(owners, direction**2)[:-1]
        leading = [features[index].name for index in np.argsort(-loadings)[:2] if loadings[index] >= MIN_NAMED_LOADING]
        names = " and ".join(shorten_text(name, MAX_NAME_LENGTH) for name in leading if name)
        axes.append(NumericFeature(f"mainly {names}" if names else f"direction {number}", values))
    return axes


def _find_plane(points: Array, clusters: Array) -> Array:
    """Returns two orthonormal directions for centered `points`.

    The principal components of the cluster means show distant clusters well, and may merge near ones. So they are only
    the start of a search that maximizes the sum of the logarithms of the distances between the means.
    """
    numbers, sizes = np.unique(clusters, return_counts=True)
    means = (numbers[:, None] == clusters) @ points / sizes[:, None]
    spreads = np.vstack([means * np.sqrt(sizes)[:, None], np.sqrt(ROW_VARIANCE_WEIGHT) * points])
    kept = np.argsort(-np.square(spreads).sum(0), kind="stable")[:MAX_PROJECTED_COLUMNS]
    basis = np.zeros((points.shape[1], min(len(kept), SEARCH_DIMENSIONS)))
    basis[kept] = _find_principal_axes(spreads[:, kept], SEARCH_DIMENSIONS)
    plane, centers = np.eye(basis.shape[1], 2), means[numbers > 0][:MAX_SEPARATED_CLUSTERS] @ basis
    if len(centers) > 3:  # Three means always lie in the first plane.
        differences = (centers[:, None] - centers).reshape(-1, basis.shape[1])
        floor = ROW_VARIANCE_WEIGHT * np.square(centers).sum(1).mean() + 1e-12
        for _ in range(SEARCH_ITERATIONS):
            squares = np.square(differences @ plane).sum(1, keepdims=True)
            left, _, right = np.linalg.svd(differences.T @ (differences @ plane / (squares + floor)), False)
            plane = left @ right
        plane = plane @ _find_principal_axes(centers @ plane, 2)
    directions = (basis @ plane).T
    return directions * np.sign(np.take_along_axis(directions, np.abs(directions).argmax(1, keepdims=True), 1))


def _find_principal_axes(points: Array, count: int) -> Array:
    return np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :count]


def _encode_feature(feature: Feature, row_weights: Array, indices: Array) -> Array:
    """Returns a matrix with one standardized column, or with an indicator column for each frequent value."""
    if not isinstance(feature, CategoricalFeature):
        return np.nan_to_num(feature.take(indices).standardize(row_weights[indices]))[:, None]
    limit = MAX_PROJECTED_COLUMNS if feature.is_basket else MAX_CATEGORY_VALUES
    is_selected = np.isin(feature.row_indices, indices)
    row_indices, codes = feature.row_indices[is_selected], feature.codes[is_selected]
    frequent_codes = np.argsort(-np.bincount(codes, minlength=1), kind="stable")[:limit]
    entries, columns = np.nonzero(codes[:, None] == frequent_codes)
    indicators = np.zeros((len(indices), len(frequent_codes)))
    indicators[np.searchsorted(indices, row_indices[entries]), columns] = np.sqrt(2)  # As far apart as a flag's values.
    return indicators
