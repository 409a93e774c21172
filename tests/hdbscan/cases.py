from tests.kmeans.cases import create_blob_table, create_list_blob_table
from tests.support import Case

CASES = [
    Case("hdbscan", create_blob_table, ("age", "income"), "columns := ['age', 'income']"),
    Case("hdbscan", create_list_blob_table, ("vec",), "columns := ['vec'], min_cluster_size := 15"),
]
