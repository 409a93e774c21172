"""Feature scaling, which a fit determines and its model stores."""

import math
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.jit import inline_kernel, nonallocating_kernel

MAX_MAGNITUDE = 1e140  # Sums of squares must stay finite.
FOLDED_ROWS = 32  # numpy reduces a matrix one row at a time, which is slow unless this many narrow rows form one.


class Scale(NamedTuple):
    """Maps the source's units to the space where distances are measured: (compress(x) - offset) / divisor."""

    method: str  # 'none', 'standard' or 'log' for all columns alike, or 'auto'.
    offset: Array
    divisor: Array  # A column's weight is part of this.
    column_log_units: Array | None = None  # For 'auto'; see `log_units`.
    column_log_origins: Array | None = None  # Likewise.

    @classmethod
    def fit(cls, method: str, points: Array, weights: Array) -> Scale:
        """Fits 'none', 'standard' or 'log'. `points` has no missing value."""
        if method == "log":
            points = apply_signed_log(points)
        low, high = compute_column_bounds(points)
        magnitudes = np.maximum(high, -low)
        if method == "none":
            require_squarable(magnitudes.max())
            return cls(method, np.zeros(len(low)), np.ones(len(low)))
        units = np.ldexp(1.0, np.frexp(magnitudes)[1] - 1)  # Powers of two, which keep the squares in range exactly.
        points, fractions = points / units, weights / weights.sum()
        mean = np.where(low == high, low / units, np.einsum("i,ij->j", fractions, points))
        deviation = np.sqrt(np.einsum("i,ij->j", fractions, (points - mean) ** 2))
        return cls(method, mean * units, np.where(deviation > 0, deviation * units, 1.0))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Scale:
        logs = (np.array(stored[key], float) if key in stored else None for key in ("log_units", "log_origins"))
        return cls(stored["kind"], np.array(stored["shift"], float), np.array(stored["spread"], float), *logs)

    def to_json(self) -> dict[str, Any]:
        stored = {"kind": self.method, "shift": self.offset.tolist(), "spread": self.divisor.tolist()}
        stored |= {} if self.column_log_units is None else {"log_units": self.column_log_units.tolist()}
        return stored | {"log_origins": self.log_origins.tolist()} if self.log_origins.any() else stored

    @property
    def log_units(self) -> Array:
        """For each column, the unit that `compress_value` takes; 0 for a linear column."""
        if self.column_log_units is None:
            return np.full(len(self.offset), float(self.method == "log"))
        return self.column_log_units

    @property
    def log_origins(self) -> Array:
        """For each column, the value from which its logarithm is taken; 0 for a linear column."""
        return np.zeros(len(self.offset)) if self.column_log_origins is None else self.column_log_origins

    def transform(self, points: Array) -> Array:
        if self.method == "none":
            return points
        scaled, width = np.empty(points.shape), len(self.offset)
        rows = np.ascontiguousarray(points, np.float64).reshape(-1, width)
        _scale_rows(rows, self.log_units, self.log_origins, self.offset, self.divisor, scaled.reshape(-1, width))
        return scaled

    def inverse_transform(self, scaled: Array) -> Array:
        points, log_units = scaled * self.divisor + self.offset, self.log_units
        if (is_logarithmic := log_units > 0).any():
            compressed = points[..., is_logarithmic]
            points[..., is_logarithmic] = np.sign(compressed) * np.expm1(np.abs(compressed)) * log_units[is_logarithmic]
            if self.column_log_origins is not None:
                points += self.column_log_origins
        return points


def compute_column_bounds(points: Array) -> Array:
    """Returns each column's minimum and maximum, apart from NaN, as two rows. They are infinite for no value."""
    bounds, split = [], len(points) // FOLDED_ROWS * FOLDED_ROWS
    for function, initial in ((np.fmin, np.inf), (np.fmax, -np.inf)):
        rows = points
        if split > FOLDED_ROWS**2 and points.size and points.flags.c_contiguous:
            folded = function.reduce(points[:split].reshape(split // FOLDED_ROWS, -1)).reshape(FOLDED_ROWS, -1)
            rows = np.vstack([folded, points[split:]])
        bounds.append(function.reduce(rows, initial=initial))
    return np.array(bounds)


def require_squarable(magnitude: float) -> None:
    if magnitude > MAX_MAGNITUDE:
        raise InputError(f"the value {magnitude:g} is too large to square; divide its column, or use scale := 'log'")


@inline_kernel
def compress_value(value: float, log_unit: float, log_origin: float) -> float:
    """Returns sign(x) log(1 + |x| / log_unit) of x = value - log_origin; `value` itself if `log_unit` is 0."""
    return math.copysign(math.log1p(abs(value - log_origin) / log_unit), value - log_origin) if log_unit else value


@nonallocating_kernel
def _scale_rows(
    points: Array, log_units: Array, log_origins: Array, offset: Array, divisor: Array, scaled: Array
) -> None:
    for row in range(len(points)):
        for j in range(len(offset)):
            scaled[row, j] = (compress_value(points[row, j], log_units[j], log_origins[j]) - offset[j]) / divisor[j]


def to_unit_length(points: Array) -> Array:
    """Returns each row divided by its length, without overflow or underflow; NaN for a zero row."""
    with np.errstate(invalid="ignore"):
        points = points / np.abs(points).max(1, keepdims=True)
        return points / np.sqrt(np.einsum("ij,ij->i", points, points))[:, None]


def apply_signed_log(points: Array) -> Array:
    """Returns sign(x) log(1 + |x|)."""
    return np.sign(points) * np.log1p(np.abs(points))
