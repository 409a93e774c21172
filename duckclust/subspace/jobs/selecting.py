"""The job behind `subspace_select`."""

from decimal import Decimal

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.vectors import VectorColumns
from duckclust.models.storage import build_model_table, read_model
from duckclust.subspace.jobs.fitting import read_sampled_data
from duckclust.subspace.jobs.model import ALGORITHMS, METRICS, BoxModel
from duckclust.subspace.selection import evaluate_clusters, select_by_min_relevance, solve_knapsack

SAMPLE_ROWS = 30_000  # A cluster with 1% of the rows still fills its member sample of 200.
UNLIMITED = 2**53  # Above any count or total weight, and exact in both int64 and float64.
MAX_DIMENSION_WEIGHT = 1e100  # Sums and products of weights stay finite.
COPIED_COLUMNS = ("cluster", "n", "dimensions", "predicate", "description", "positions", "low", "high")


def select_clusters(call: Call) -> Job[Table | None]:
    max_clusters, budget = (
        call.get_integer(name) if call.is_set(name) else None for name in ("max_clusters", "budget")
    )
    min_relevance = (
        call.get_number("min_relevance", exclusive_minimum=0, maximum=1) if call.is_set("min_relevance") else None
    )
    relevance, metric = call.get_choice("relevance", ["mahalanobis", "rectangle"]), call.get_choice("metric", METRICS)
    if (model := read_model(call.payload, *ALGORITHMS)) is None:
        return None
    box_model, vectors = BoxModel(model), VectorColumns.from_model(model.header, call)
    dimension_relevance = _parse_dimension_relevance(call, model.header["width"])
    scale_method = vectors.get_scale_method(call)
    call.require_rows()
    columns = (yield from read_sampled_data(call, vectors, SAMPLE_ROWS, lambda _: SAMPLE_ROWS)).columns
    scaled_columns = Scale.fit(scale_method, columns.T, np.ones(columns.shape[1])).transform(columns.T).T
    valuation = evaluate_clusters(box_model.clusters, columns, scaled_columns, relevance, dimension_relevance, metric)
    if min_relevance is None:
        selected = solve_knapsack(valuation.values, valuation.weights, max_clusters or UNLIMITED, budget or UNLIMITED)
    else:
        selected = select_by_min_relevance(valuation, min_relevance)
        total_weight = valuation.weights[selected].sum()
        if len(selected) > (max_clusters or UNLIMITED) or total_weight > (budget or UNLIMITED):
            raise InputError(
                f"min_relevance {min_relevance:g} requires {len(selected)} clusters of total weight {total_weight}; "
                "lower it, or raise max_clusters and budget"
            )
    if not len(selected):
        return None
    selection = {
        "max_clusters": max_clusters,
        "budget": budget,
        "min_relevance": min_relevance,
        "relevance": relevance,
        "dimension_relevance": dimension_relevance,
        "metric": metric,
        "scale": scale_method,
        "seed": call.get_seed(),
    }
    submodel = box_model.model.take(selected)
    table = {name: submodel.get_column(name) for name in COPIED_COLUMNS}
    table |= {"value": valuation.values[selected], "weight": valuation.weights[selected]}
    header = {**model.header, "selection": selection}
    if "precedence" in header:
        header["precedence"] = box_model.cluster_ids[np.sort(selected)]
    return build_model_table(model.algorithm, header, table)


def _parse_dimension_relevance(call: Call, width: int) -> str | Array:
    """Returns a method name, or an array of `width` weights."""
    if not isinstance(weights := call.arguments["dimension_relevance"], list):
        return call.get_choice("dimension_relevance", ["size", "spread", "contiguity", "separability"])
    if len(weights) != width or not all(
        isinstance(weight, int | float | Decimal) and 0 <= float(weight) < MAX_DIMENSION_WEIGHT for weight in weights
    ):
        raise InputError(f"a list for dimension_relevance must have {width} numbers of at least 0, one per dimension")
    return np.array(weights, float)
