"""The arguments `k`, `min_k` and `max_k`."""

from typing import Any, NamedTuple

from duckclust.core import Array, InputError
from duckclust.core.k_selection import DEFAULT_MAX_K, find_best_k
from duckclust.execution.call import MAX_K, Call

MAX_SEARCHED_K = 500  # The search fits every k up to `max_k`, which takes seconds at this limit.


class KRange(NamedTuple):
    k: int | None  # None if the fit is to select it. Otherwise both bounds equal it.
    min_k: int
    max_k: int

    @classmethod
    def from_call(cls, call: Call, maximum: int = MAX_K, default_max_k: int = DEFAULT_MAX_K) -> KRange:
        """A bound that is NULL, or that the macro does not pass, has its default."""
        k = call.get_k(maximum)
        limit = maximum if k else min(maximum, MAX_SEARCHED_K)
        min_k, max_k = (
            None if call.arguments.get(name) is None else call.get_integer(name, maximum=limit)
            for name in ("min_k", "max_k")
        )
        min_k = min_k or 1
        if max_k and min_k > max_k:
            raise InputError(f"min_k is {min_k}, which is above max_k, {max_k}; lower min_k, or raise max_k")
        if k is None:
            return cls(None, min_k, max_k or min(max(default_max_k, 2 * min_k), limit))
        if not min_k <= k <= (max_k or k):
            raise InputError(f"k is {k}, which is outside min_k and max_k; pass either k or those bounds")
        return cls(k, k, k)

    def require_distinct_rows(self, distinct_count: int) -> None:
        if self.min_k > distinct_count:
            name = "k" if self.k else "min_k"
            rows = "1 distinct row" if distinct_count == 1 else f"{distinct_count} distinct rows"
            raise InputError(
                f"{name} is {self.min_k}, but the source has only {rows} to cluster; lower {name}, or leave it NULL"
            )

    def select_k(self, points: Array, weights: Array, seed: int) -> tuple[int, dict[str, Any]]:
        """Returns k, and keys for the model's header: `k_scores`, unless k is given. `points` are distinct."""
        self.require_distinct_rows(len(points))
        if self.k:
            return self.k, {}
        selection = find_best_k(points, weights, seed, self.min_k, self.max_k)
        return selection.k, {"k_scores": selection.to_json()}
