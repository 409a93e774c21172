import numpy as np
import pyarrow as pa

from tests.support import Case

COLUMN_NAMES = ("a", "b", "c", "d", "e")


def make_column_table():
    random = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [260, 200, 140])
    points = random.random((600, 5))
    points[truth == 0, :3] = 0.22 + points[truth == 0, :3] * 0.06
    points[truth == 1, 2:] = 0.72 + points[truth == 1, 2:] * 0.06
    return pa.table({"id": np.arange(600), "truth": truth, **dict(zip(COLUMN_NAMES, points.T * 100, strict=True))})


def make_list_table():
    table = make_column_table()
    return table.select(["id", "truth"]).append_column(
        "vec", pa.array(list(np.column_stack(table.select(COLUMN_NAMES))))
    )


CASES = [
    Case("subspace", make_column_table, COLUMN_NAMES, f"columns := {list(COLUMN_NAMES)}", has_distances=False),
    Case("mafia", make_column_table, COLUMN_NAMES, f"columns := {list(COLUMN_NAMES)}", has_distances=False),
    Case("clique", make_list_table, ("vec",), "columns := ['vec'], tau := 0.2", has_distances=False),
]
