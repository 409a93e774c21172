from tests.kmeans.cases import create_blob_table, create_list_blob_table
from tests.support import Case

CASES = [
    Case("fuzzy", create_blob_table, ("age", "income"), "columns := ['age', 'income'], k := 3"),
    Case("fuzzy", create_list_blob_table, ("vec",), "columns := ['vec']"),
]
