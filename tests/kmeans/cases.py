import numpy as np
import pyarrow as pa

from tests.support import Case


def create_blob_table():
    random = np.random.default_rng(0)
    truth = np.repeat([0, 1, 2], [150, 100, 50])
    points = np.array([[25, 20_000], [45, 90_000], [65, 40_000]])[truth] + random.normal(size=(300, 2)) * [2, 3000]
    return pa.table({"id": np.arange(300), "truth": truth, "age": points[:, 0], "income": points[:, 1]})


def create_list_blob_table():
    table = create_blob_table()
    vectors = np.column_stack([table["age"], table["income"].to_numpy() / 1500])
    return table.select(["id", "truth"]).append_column("vec", pa.array(list(vectors)))


CASES = [
    Case("kmeans", create_blob_table, ("age", "income"), "columns := ['age', 'income'], k := 3"),
    Case("kmeans", create_list_blob_table, ("vec",), "columns := ['vec']"),
]
