"""Piecewise linear templates of named shapes, and their least-squares fit at every position of some series."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import kernel
from duckclust.core.ragged import Ragged, compute_offsets

POSITIONS_PER_LENGTH_STEP = 10  # A fit is far more sensitive to the position of a sudden edge than to its length.
SMOOTH_POSITIONS_PER_LENGTH_STEP = 4  # Without such an edge or an oscillation, it is less so.

type Zones = tuple[tuple[float, float], ...]


class Shape(NamedTuple):
    """A function on [0, 1], which is 0 before that interval and `tail` after it."""

    names: tuple[str, str]  # With a positive amplitude, and with a negative one.
    knots: tuple[float, ...]
    levels: tuple[float, ...]
    high_zones: Zones  # A series has the shape if its mean in each of these exceeds its mean in each low zone.
    low_zones: Zones
    min_length: int
    gain_weight: float = 1.0  # Below 1 for a shape that must fit clearly better than a simpler one to be named.
    tail: float = 0.0
    period_count: int = 1

    def evaluate(self, offsets: Array, lengths: Array | int) -> Array:
        """Returns the template of `lengths` points at `offsets` from its first point."""
        inside = np.interp((offsets + 1) / (lengths + 1), self.knots, self.levels)
        return np.where(offsets < 0, 0, np.where(offsets >= lengths, self.tail, inside))


def _create_oscillation(period_count: int) -> Shape:
    extrema = ((np.arange(2 * period_count) + 0.5) / (2 * period_count)).tolist()
    zones = tuple((extremum - 0.1 / period_count, extremum + 0.1 / period_count) for extremum in extrema)
    knots, levels = (0, *extrema, 1), (0, *(0.5, -0.5) * period_count, 0)
    names = ("an oscillation", "an oscillation")
    return Shape(names, knots, levels, zones[::2], zones[1::2], 4 * period_count, 0.8, period_count=period_count)


PEAK = Shape(("a peak", "a dip"), (0, 0.5, 1), (0, 1, 0), ((0.4, 0.6),), ((-0.15, 0.1), (0.9, 1.15)), 1)
PLATEAU = Shape(
    ("a plateau", "a flat dip"),
    (0, 1),
    (1, 1),
    ((0.1, 0.35), (0.35, 0.65), (0.65, 0.9)),
    ((-0.3, -0.05), (1.05, 1.3)),
    3,
)
DECAY = Shape(
    ("a sudden rise then a slow decay", "a sudden drop then a slow recovery"),
    (0, 0.35, 1), (1, 0.55, 0), ((0.03, 0.2),), ((-0.2, 0), (0.8, 1.1)), 6, 0.9,
)  # fmt: skip
BUILDUP = Shape(
    ("a slow rise then a sudden drop", "a slow fall then a sudden recovery"),
    (0, 0.65, 1), (0, 0.55, 1), ((0.8, 0.97),), ((-0.1, 0.2), (1, 1.2)), 6, 0.9,
)  # fmt: skip
RAMP = Shape(("a rise", "a fall"), (0, 1), (0, 1), ((0.95, 1.3),), ((-0.3, 0.05),), 0, tail=1)
SHAPES = (PEAK, PLATEAU, DECAY, BUILDUP, RAMP, _create_oscillation(3), _create_oscillation(5))


class Templates(NamedTuple):
    """One shape at several lengths. Second differences are sparse, so a fit's cost is independent of its length."""

    lengths: Array
    strides: Array
    sums: Array
    square_sums: Array
    tap_offsets: Ragged
    tap_weights: Array
    tail: float


@lru_cache(256)
def build_templates(shape: Shape, min_length: int, max_length: int, resolution: int) -> Templates:
    """Returns `resolution` templates for each factor of e in length, and more for an oscillation."""
    count = 2 + int(np.log((max_length + 1) / (min_length + 1)) * resolution * max(shape.period_count / 2, 1))
    lengths = np.unique(np.rint((min_length + 1) * ((max_length + 1) / (min_length + 1)) ** np.linspace(0, 1, count)))
    lengths = lengths.astype(np.int64) - 1
    # All templates in one array, each with two points before and after it.
    bounds = compute_offsets(lengths + 4)
    offsets, repeated_lengths = np.arange(bounds[-1]) - bounds[:-1].repeat(lengths + 4), lengths.repeat(lengths + 4)
    values = shape.evaluate(offsets - 2, repeated_lengths)
    differences, inside = np.diff(values, 2), np.where(offsets < repeated_lengths + 2, values, 0)
    taps = np.flatnonzero((np.abs(differences) > 1e-12) & (offsets < repeated_lengths + 2)[:-2])
    is_smooth = shape.period_count == 1 and shape.levels[0] == 0 and shape.levels[-1] == shape.tail
    position_count = SMOOTH_POSITIONS_PER_LENGTH_STEP if is_smooth else POSITIONS_PER_LENGTH_STEP
    return Templates(
        lengths,
        np.maximum(lengths // (position_count * resolution), 1),
        np.add.reduceat(inside, bounds[:-1]),
        np.add.reduceat(inside**2, bounds[:-1]),
        Ragged(offsets[taps], np.searchsorted(taps, bounds)),
        differences[taps],
        float(shape.tail),
    )


def integrate_twice(residuals: Array) -> Array:
    """Returns the input of `fit_templates`. Each row of `residuals` must sum to 0, and be 0 past its series' end."""
    integrals = np.zeros((residuals.shape[1] + 2, len(residuals)))
    integrals[2:] = residuals.T.cumsum(0).cumsum(0)
    return integrals


def fit_templates(
    templates: Templates, integrals: Array, series_lengths: Array, centers: tuple[float, float] = (0.0, np.inf)
) -> tuple[Array, Array]:
    """Returns the best fit's reduction in squared error, and its start, by sign, template and series.

    Only windows whose center is in the range `centers` are tried.
    """
    gains = np.zeros((2, len(templates.lengths), len(series_lengths)))
    starts = np.zeros(gains.shape, np.int64)
    _scan_positions(
        templates, integrals, series_lengths.astype(float), *centers, np.empty(gains.shape[2]), gains, starts
    )
    return gains, starts


@kernel
def _scan_positions(
    templates: Templates,
    integrals: Array,
    series_lengths: Array,
    min_center: float,
    max_center: float,
    products: Array,
    gains: Array,
    starts: Array,
) -> None:
    margin = 0 if templates.tail else 1  # A shape that returns to its baseline needs a point on either side.
    for index, length in enumerate(templates.lengths):
        template_sum, square_sum = templates.sums[index], templates.square_sums[index]
        for start in range(margin, len(integrals) - 1 - length - margin, templates.strides[index]):
            if not min_center <= start + length / 2 <= max_center:
                continue
            for row in range(len(products)):
                products[row] = 0
            for tap in range(templates.tap_offsets.offsets[index], templates.tap_offsets.offsets[index + 1]):
                weight, point = templates.tap_weights[tap], np.uintp(start + templates.tap_offsets.values[tap])
                for row in range(len(products)):
                    products[row] += weight * integrals[point, row]
            for row in range(len(products)):
                remaining = series_lengths[row] - (start + length)
                total = template_sum + templates.tail * remaining
                norm = square_sum + templates.tail * remaining - total * total / series_lengths[row]
                is_valid = (remaining >= margin) & (norm > 1e-6)
                products[row] = products[row] * abs(products[row]) / norm if is_valid else 0.0
            for row in range(len(products)):
                starts[0, index, row] = start if products[row] > gains[0, index, row] else starts[0, index, row]
                gains[0, index, row] = max(gains[0, index, row], products[row])
            for row in range(len(products)):
                starts[1, index, row] = start if -products[row] > gains[1, index, row] else starts[1, index, row]
                gains[1, index, row] = max(gains[1, index, row], -products[row])
