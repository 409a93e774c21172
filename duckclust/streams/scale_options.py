"""What the arguments `scale` and `column_weights` request for each column of a stream."""

from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.scaling import Scale


class ScaleOptions(NamedTuple):
    """Each array has one value per column, so that of a list column broadcasts over its elements."""

    is_auto: Array  # Only these columns have extreme values. The others follow the plain algorithm.
    is_standardized: Array
    given_weights: Array  # 0 where `column_weights` gives none.

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None, scale: Scale) -> ScaleOptions:
        """Format 1 stored no options, and applied its scale as an explicit one."""
        stored = stored or {"auto": [False], "standardized": [scale.method != "none"], "weights": [0]}
        return cls(np.array(stored["auto"]), np.array(stored["standardized"]), np.array(stored["weights"], float))

    def to_json(self) -> dict[str, Any]:
        return {key: array.tolist() for key, array in zip(("auto", "standardized", "weights"), self, strict=True)}

    @property
    def is_adjustable(self) -> Array:
        """Only these columns have skew, sentinel codes, flags or noise. A list's elements have none."""
        return self.is_auto & self.is_standardized

    @property
    def weights(self) -> Array:
        return np.where(self.given_weights > 0, self.given_weights, 1.0)

    def create_identity_scale(self, log_units: Array) -> Scale:
        """Returns the scale that gives summary units, with the method that its fitted version needs."""
        offset, divisor = np.zeros(len(log_units)), np.ones(len(log_units))
        if not self.is_standardized.any() and not self.given_weights.any():
            return Scale("none", offset, divisor)
        if self.is_standardized.all() and not log_units.any():
            return Scale("standard", offset, divisor)
        return Scale("log", offset, divisor) if (log_units == 1).all() else Scale("auto", offset, divisor, log_units)

    def replace_moments(self, scale: Scale, mean: Array, deviations: Array) -> Scale:
        """Returns an unweighted scale that standardizes the columns that need it."""
        return scale._replace(
            offset=np.where(self.is_standardized, mean, 0.0), divisor=np.where(self.is_standardized, deviations, 1.0)
        )

    def apply_weights(self, scale: Scale) -> Scale:
        return scale._replace(divisor=scale.divisor / self.weights)

    def remove_weights(self, scale: Scale) -> Scale:
        return scale._replace(divisor=scale.divisor * self.weights)
