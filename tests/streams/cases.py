import numpy as np
import pyarrow as pa

from tests.kmeans.cases import create_blob_table, create_list_blob_table
from tests.support import Case


def create_timed_blobs():
    """Returns create_blob_table with ten rows per timestamp, which tests the order of rows with equal times."""
    minutes = np.random.default_rng(0).permutation(300) // 10
    return create_blob_table().append_column(
        "ts", pa.array(np.datetime64("2026-03-02", "us") + minutes.astype("m8[m]"))
    )


CASES = [
    Case(
        "clustream",
        create_timed_blobs,
        ("age", "income"),
        "'ts', ['age', 'income'], q := 20",
        to_model="FROM clustream_horizon('fitted', k := 3)",
    ),
    Case("stream", create_blob_table, ("age", "income"), "columns := ['age', 'income'], k := 3"),
    Case("stream", create_list_blob_table, ("vec",), "columns := ['vec'], objective := 'median'"),
]
