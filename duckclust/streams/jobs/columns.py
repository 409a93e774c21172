"""The stored decisions and options of a stream's columns."""

from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.features.encoder import NOISE_REASON, NOISE_WEIGHT
from duckclust.features.profile import get_weight_column
from duckclust.features.roles import ColumnDecision
from duckclust.features.sentinel_imputation import Sentinel, describe_sentinels
from duckclust.features.vectors import VectorColumns
from duckclust.streams.jobs.row_reader import RowReader
from duckclust.streams.scale_options import ScaleOptions

_NOISE_SUFFIX = f"; {NOISE_REASON}"


class StreamColumns(NamedTuple):
    decisions: list[ColumnDecision]  # The used columns in their order, then the others.
    options: ScaleOptions
    missing: str  # How a model labels a row with some missing values: 'use' or 'skip'.
    sentinels: list[Sentinel]
    weight_column: str | None

    @classmethod
    def from_json(cls, stored: dict[str, Any], names: list[str], scale: Scale) -> StreamColumns:
        """Format 1 stored only `names` and `scale`."""
        options = ScaleOptions.from_json(stored.get("scale_options"), scale)
        decisions = [ColumnDecision(name, "numeric", "used", scale.method, 1.0) for name in names]
        if "decisions" in stored:
            decisions = [
                decision._replace(reason=decision.reason.removesuffix(_NOISE_SUFFIX))
                for decision in map(ColumnDecision.from_json, stored["decisions"])
            ]
        sentinels = [Sentinel(*pair) for pair in stored.get("sentinels", [])]
        return cls(decisions, options, stored.get("missing", "skip"), sentinels, stored.get("weight_column"))

    def to_json(self, is_noise: Array | None = None) -> dict[str, Any]:
        """`is_noise` is that of a `FinalScale`."""
        decisions = self.decisions.copy()
        for index, decision in enumerate(self.used_decisions):
            if is_noise is not None and is_noise[index]:
                decisions[index] = decision._replace(weight=NOISE_WEIGHT, reason=decision.reason + _NOISE_SUFFIX)
            else:
                decisions[index] = decision._replace(weight=float(self.options.weights.take(index, mode="clip")))
        return {
            "decisions": [decision.to_json() for decision in decisions],
            "scale_options": self.options.to_json(),
            "missing": self.missing,
            "sentinels": self.sentinels,
            "weight_column": self.weight_column,
        }

    @property
    def used_decisions(self) -> list[ColumnDecision]:
        return [decision for decision in self.decisions if decision.role != "excluded"]

    def get_explicit_log_units(self, width: int) -> Array:
        """Returns 1 for each dimension whose `scale` is 'log', and 0 for the others."""
        is_logarithmic = np.array([decision.transform == "log" for decision in self.used_decisions])
        return np.ones(width) * (is_logarithmic & ~self.options.is_auto)

    @property
    def missing_counts(self) -> Array:
        return np.array([decision.missing_count or 0 for decision in self.used_decisions])

    def _replace_used(self, used: list[ColumnDecision]) -> StreamColumns:
        return self._replace(decisions=used + self.decisions[len(used) :])

    def replace_missing_counts(self, counts: Array | int) -> StreamColumns:
        """A count that format 1 did not record stays unknown."""
        used = self.used_decisions
        return self._replace_used(
            [
                decision if decision.missing_count is None else decision._replace(missing_count=count)
                for decision, count in zip(used, np.broadcast_to(counts, len(used)).tolist(), strict=True)
            ]
        )

    def mark_skewed_columns(self, scale: Scale) -> StreamColumns:
        return self._replace_used(
            [
                decision._replace(transform="log", reason=f"{decision.reason}; skewed")
                if log_unit and decision.transform != "log"
                else decision
                for decision, log_unit in zip(self.used_decisions, scale.log_units, strict=False)
            ]
        )

    def add_sentinels(self, sentinels: list[Sentinel]) -> StreamColumns:
        return self._replace(
            decisions=describe_sentinels(self.decisions, sentinels), sentinels=sorted({*self.sentinels, *sentinels})
        )

    def create_reader(self, header: dict[str, Any], call: Call) -> RowReader:
        """Finds the columns in the call's source."""
        vectors = VectorColumns.from_model(header | self.to_json(), call)
        call.arguments["weight_column"] = self.weight_column
        return RowReader(vectors, header["settings"]["seed"], weight_column=get_weight_column(call))
