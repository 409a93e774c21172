"""Valid arguments for every SQL function on the demo tables. Tests override one argument at a time."""

from duckclust.execution.declarations import load_declarations
from tests.support import create_demo_tables

MODELS = {
    "centers": "kmeans_fit('customers', ['age', 'spend'], max_k := 3)",
    "shapes": "ushapelet_fit('trace', 2, r := 50)",
    "shapelets": "rls_ushapelets('trace', r := 10, max_shapelets := 2)",
    "segments": "cactus_fit('orders')",
    "fuzzy": "fuzzy_fit('customers', ['age', 'spend'], 3)",
    "stream": "stream_fit('customers', ['age', 'spend'], 3)",
    "snapshots": "clustream_fit('events', 'ts', q := 5)",
    "boxes": "subspace_fit('items', ['vec'])",
    "item_index": "subspace_index('items', 'id', ['vec'])",
}
NUMERIC_ARGUMENTS = {"source": "'customers'", "columns": "['age', 'spend']"}
CATEGORICAL_ARGUMENTS = {"source": "'orders'", "columns": "['channel', 'payment']"}
VECTOR_ARGUMENTS = {"source": "'items'", "columns": "['vec']"}
SERIES_ARGUMENTS = {"source": "'trace'", "series": "'series'", "r": "10", "max_shapelets": "2"}
TABLE_PARAMETERS = {
    "source",
    "labelled",
    "queries",
    "model",
    "snapshots",
    "parts",
    "shapelets",
    "index",
    "among",
    "previous",
}
CLUSTER_FEATURE = "{n: 2, center: [1], scatter: [2]}"
# A function uses the first entry whose key is a prefix of its name.
ARGUMENTS_BY_PREFIX = {
    "cluster_predict": {"source": "'customers'", "model": "'centers'"},
    "cluster_align": {"source": "'customers'", "model": "'centers'", "previous": "'fuzzy'"},
    ("cluster_centers", "cluster_sql", "cluster_columns", "cluster_k_scores"): {"model": "'centers'"},
    "cluster_explain": {"source": "'customers'", "model": "'centers'"},
    "cluster_rules": {"model": "'shapes'"},
    "cluster_regions": {"source": "'orders'", "model": "'segments'"},
    "cluster_": {"labelled": "'labelled'", "columns": "['age', 'spend']"},
    "sdist": {"shapelet": "[1, 2, 4]", "series": "[3, 1, 4, 1, 5]"},
    ("ushapelet_distances", "ushapelet_matches"): {"source": "'trace'", "shapelets": "'shapelets'"},
    "ushapelet_anomalies": {"source": "'trace'", "model": "'shapes'"},
    ("rls_", "ushapelets"): {**SERIES_ARGUMENTS, "id": "'id'"},
    "ushapelet_": {**SERIES_ARGUMENTS, "k": "2"},
    "to_series": {"source": "'readings'", "id": "'sensor'", "time_column": "'ts'", "value_column": "'value'"},
    ("cactus", "rock", "stirr", "categorical"): CATEGORICAL_ARGUMENTS,
    "clustream_fit": {"source": "'events'", "time_column": "'ts'", "columns": "['latency', 'kilobytes']", "q": "5"},
    ("clustream_update", "clustream_part"): {"source": "'new_events'", "snapshots": "'snapshots'"},
    "clustream_merge": {"parts": "'snapshots'"},
    "clustream_": {"snapshots": "'snapshots'", "horizon": "INTERVAL 1 HOUR"},
    "cf_": {"a": "{n: 5, center: [1], scatter: [9]}", "b": CLUSTER_FEATURE},
    "stream_update": {"source": "'new_customers'", "model": "'stream'"},
    "fuzzy_history": {"model": "'fuzzy'"},
    ("fuzzy_update", "fuzzy_memberships"): {"source": "'new_customers'", "model": "'fuzzy'"},
    ("kmeans", "stream", "fuzzy"): NUMERIC_ARGUMENTS,
    "hdbscan": NUMERIC_ARGUMENTS,
    "mixture": NUMERIC_ARGUMENTS,
    "subspace_select": {"source": "'items'", "model": "'boxes'", "max_clusters": "1"},
    "subspace_index_update": {"source": "'items'", "index": "'item_index'"},
    "subspace_index": {**VECTOR_ARGUMENTS, "id": "'id'"},
    "subspace_search": {"queries": "'queries'", "index": "'item_index'"},
    ("subspace", "mafia", "clique"): VECTOR_ARGUMENTS,
    "purity": {"truth": "1", "cluster": "1"},
    ("rand", "adjusted", "nmi"): {"a": "1", "b": "1"},
    "duckclust_functions": {},
}
CALLS = {
    macro.name: next(arguments for prefix, arguments in ARGUMENTS_BY_PREFIX.items() if macro.name.startswith(prefix))
    for macro in load_declarations().public_macros
    if macro.name != "read_ucr"
}


def create_call_tables(con):
    """Creates the tables that CALLS reads: truncated demo tables, and the models in MODELS."""
    create_demo_tables(con)
    con.execute("DELETE FROM trace WHERE id > 24; DELETE FROM items WHERE id > 900; DELETE FROM orders WHERE id > 300")
    con.execute(
        "DELETE FROM events WHERE ts < '2026-03-15 18:00'; DELETE FROM new_events WHERE ts > '2026-03-16 02:00'"
    )
    for name, fit in MODELS.items():
        con.execute(f"CREATE TABLE {name} AS FROM {fit}")
    con.execute("CREATE TABLE labelled AS FROM cluster_predict('customers', 'centers')")


def build_call_sql(name, **overrides):
    """Returns a query that calls the function `name` with its arguments from CALLS, updated by `overrides`."""
    arguments = ", ".join(f'"{parameter}" := {sql}' for parameter, sql in {**CALLS[name], **overrides}.items())
    return f"{'FROM' if load_declarations().macros[name].returns_table else 'SELECT'} {name}({arguments})"
