import numpy as np
import pyarrow as pa

from tests.support import Case

FEATURES = ("age", "spend", "plan", "is_member", "joined")


def make_mixed_table(sizes=(150, 100, 50), seed=0):
    """Returns three clusters that differ in a number, a skewed amount, a category, a boolean and a date."""
    rng = np.random.default_rng(seed)
    truth = np.repeat([0, 1, 2], sizes)
    count = len(truth)
    plan = np.where(rng.random(count) < 0.85, truth, rng.integers(3, size=count))
    days = np.array([18_000, 19_500, 18_700])[truth] + rng.normal(0, 150, count).astype(int)
    return pa.table(
        {
            "id": np.arange(count),
            "truth": truth,
            "age": rng.normal(np.array([25, 45, 65])[truth], 3),
            "spend": rng.lognormal(np.array([3, 6, 4.5])[truth], 0.4),
            "plan": np.array(["basic", "a rather long plan name", "café"])[plan],
            "is_member": rng.random(count) < np.array([0.1, 0.9, 0.5])[truth],
            "joined": days.astype("M8[D]"),
        }
    )


CASES = [
    Case("mixture", make_mixed_table, FEATURES, f"columns := {list(FEATURES)}"),
    Case("mixture", make_mixed_table, ("age",), "columns := ['age'], k := 3"),
]
