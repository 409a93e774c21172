"""A full scan, and queries that compare a search with it."""

import numpy as np

from tests.support import fetch_rows


def scan_nearest(points, ids, query, k, metric):
    """Returns the ids and distances of the k nearest rows. Ties go to the lower id."""

    def sum_in_order(terms):
        return np.cumsum(terms, axis=-1)[..., -1]

    points, query = points.astype(float), query.astype(float)
    if metric == "euclidean":
        distances = np.sqrt(sum_in_order((points - query) ** 2))
    elif metric == "manhattan":
        distances = sum_in_order(np.abs(points - query))
    elif metric == "dot":
        distances = -sum_in_order(points * query)
    else:
        squares, query_square = sum_in_order(points**2), sum_in_order(query**2)
        with np.errstate(over="ignore"):
            products = squares * query_square
        is_representable = (products > 1e-300) & np.isfinite(products)
        norms = np.where(is_representable, np.sqrt(products), np.sqrt(squares) * np.sqrt(query_square))
        distances = 1 - np.clip(sum_in_order(points * query) / norms, -1, 1)
    order = np.lexsort([ids, distances])[:k]
    return ids[order].tolist(), distances[order].tolist()


def fetch_neighbor_ids(con, arguments="", queries="q", index="i"):
    """Returns a list of ids for each query."""
    search = f"subspace_search('{queries}', '{index}' {arguments})"
    return [
        ids
        for (ids,) in fetch_rows(con, f"SELECT list(neighbor_id ORDER BY rank) FROM {search} GROUP BY id ORDER BY id")
    ]


def measure_recall(con, recall, arguments="", queries="q"):
    """Returns the fraction of the exact neighbors that a search with that target finds. Both must have as many."""
    exact, found = (
        fetch_neighbor_ids(con, f", recall := {target} {arguments}", queries) for target in ("NULL", recall)
    )
    assert [*map(len, found)] == [*map(len, exact)]
    return np.mean([len({*a} & {*b}) / len(b) for a, b in zip(found, exact, strict=True)])
