import numpy as np
import pyarrow as pa

from tests.support import Case

FEATURES = ("color", "shape", "grade", "origin")


def make_category_table():
    """Returns three clusters, each with two exclusive values in every column."""
    rng = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [200, 150, 100])
    color, shape, grade, origin = 2 * truth + rng.integers(2, size=(4, len(truth)))
    return pa.table(
        {
            "id": np.arange(len(truth)),
            "truth": truth,
            "color": np.array(["red", "rosé", "a rather long shade of green", "teal", "blue", ""])[color],
            "shape": [f"shape {code}" for code in shape],
            "grade": grade,
            "origin": origin / 4,
        }
    )


def make_basket_table():
    rng = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [150, 100, 50])
    items = [[f"item {7 * group + item}" for item in rng.choice(8, 5, replace=False)] for group in truth]
    return pa.table({"id": np.arange(len(truth)), "truth": truth, "basket": items})


CASES = [
    Case("cactus", make_category_table, FEATURES, f"columns := {list(FEATURES)}", has_distances=False),
    Case("categorical", make_category_table, FEATURES, f"columns := {list(FEATURES)}"),
    Case("rock", make_category_table, FEATURES, f"columns := {list(FEATURES)}, k := 3, theta := 0.3"),
    Case("rock", make_basket_table, ("basket",), "columns := ['basket']"),
]
