"""Tables with known clusters."""

import numpy as np
import pyarrow as pa

from tests.support import create_table

PLANS = np.array(["basic", "plus", "pro's"])


def create_customers(con, name="t", row_count=1500, seed=0):
    """Three groups, which differ in a normal, a skewed, a date and a text column."""
    random = np.random.default_rng(seed)
    truth = random.choice(3, row_count, p=[0.5, 0.3, 0.2])
    columns = {
        "id": np.arange(row_count),
        "age": np.array([25, 45, 65])[truth] + 4 * random.standard_normal(row_count),
        "spend": np.array([300, 600, 2400])[truth] * np.exp(0.25 * random.standard_normal(row_count)),
        "signup": pa.array((19_000 + 300 * truth + random.integers(0, 200, row_count)).astype(np.int32), pa.date32()),
        "plan": PLANS[truth],
    }
    create_table(con, name, columns)
    return truth
