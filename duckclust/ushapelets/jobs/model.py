"""Writes and reads the columns of a u-shapelet model table."""

from collections.abc import Callable
from itertools import groupby

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, to_arrow, to_float64_lists
from duckclust.core import Array
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.ragged import Ragged
from duckclust.execution.call import Call
from duckclust.execution.protocol import Table
from duckclust.execution.quoting import quote_name
from duckclust.models.prediction import Labels
from duckclust.models.storage import Model
from duckclust.ushapelets.decision_tree import Condition, Leaf
from duckclust.ushapelets.embedding import DistanceEmbedding, Embedding, LinearEmbedding
from duckclust.ushapelets.exact_distance import z_normalize_rows
from duckclust.ushapelets.features import FEATURES_PER_SHAPELET, SeriesView, ShapeletBank, ShapeletGroup
from duckclust.ushapelets.jobs.inputs import read_series_set, resolve_series_columns
from duckclust.ushapelets.preprocessing import Preprocessing
from duckclust.ushapelets.series_set import SeriesSet, Shapelets

RULE_COLUMNS = ("cluster", "predicate", "description", "rule_precision", "rule_recall")


def build_features_column(embedding: Embedding, k: int) -> pa.Array:
    """Returns the `features` column. All clusters use one embedding, so only the first row stores it."""
    heights: Array
    if isinstance(embedding, DistanceEmbedding):
        channels, shapelets = embedding.shapelets
        views = np.column_stack([channels, np.ones_like(channels), np.zeros_like(channels)])
        heights, mean, deviation, weights = np.ones(len(views)), *[np.empty((len(views), 0))] * 3
    else:
        bank = embedding.bank
        views, heights = bank.views.repeat(np.diff(bank.offsets), axis=0), bank.heights
        shapelets = Ragged.from_rows([*group.shapelets for group in bank.groups])
        mean, deviation, weights = (
            values.reshape(bank.size, -1)
            for values in (embedding.mean, embedding.standard_deviation, embedding.weights.T)
        )
    features = {
        "channel": views[:, 0] + 1,
        "stride": views[:, 1],
        "differenced": views[:, 2] == 1,
        "shapelet": shapelets,
        "height": heights,
        "mean": mean,
        "spread": deviation,
        "weights": weights,
    }
    return build_list_array(to_arrow(features), [len(views)] + [0] * (k - 1))


def _read_embedding(model: Model) -> Embedding:
    features = Model(model.header, model.get_column("features").flatten())
    shapelets = Shapelets(features.get_integers("channel") - 1, features.get_lists("shapelet"))
    if model.header["settings"]["method"] != "auto":
        return DistanceEmbedding(shapelets)
    views = np.column_stack(
        [
            shapelets.channels,
            features.get_integers("stride"),
            features.get_integers("differenced"),
            shapelets.values.lengths,
        ]
    ).tolist()
    heights, groups = features.get_floats("height"), []
    for view, group_indices in groupby(range(len(views)), views.__getitem__):
        indices = np.fromiter(group_indices, np.int64)
        values = shapelets.values.take(indices).values.reshape(len(indices), -1)
        groups.append(ShapeletGroup(SeriesView(*view), values, heights[indices]))
    mean, deviation, weights = (
        features.get_lists(key).values.astype(np.float32) for key in ("mean", "spread", "weights")
    )
    weights = weights.reshape(len(views) * FEATURES_PER_SHAPELET, -1).T.copy()
    preprocessing = Preprocessing.from_json(model.header.get("preprocessing", {}))
    return LinearEmbedding(ShapeletBank(groups), mean, deviation, weights, preprocessing)


def build_rule_columns(leaves: list[Leaf], labels: Array, weights: Array, columns: list[str], k: int) -> Table:
    """Returns the columns that describe each cluster's rule, which is the disjunction of its leaves."""
    leaves_by_cluster = [[leaf for leaf in leaves if leaf.label == label] for label in range(k)]
    predicted_positives, true_positives = np.zeros(k), np.zeros(k)
    for label, _, rows in leaves:
        predicted_positives[label] += weights[rows].sum()
        true_positives[label] += weights[rows][labels[rows] == label].sum()
    conditions_by_cluster = [_list_distinct_conditions(cluster_leaves) for cluster_leaves in leaves_by_cluster]
    conditions = [*cluster_conditions for cluster_conditions in conditions_by_cluster]
    shapelets = {
        "number": np.array([condition.split_number for condition in conditions], np.int64),
        "is_near": np.array([condition.is_near for condition in conditions], bool),
        "threshold": np.array([condition.split.threshold for condition in conditions]),
        "shapelet": Ragged.from_rows([condition.split.shapelet.values.values for condition in conditions]),
        "channel": [columns[condition.split.shapelet.channels[0]] for condition in conditions],
    }
    return {
        "rule_precision": true_positives / np.where(predicted_positives > 0, predicted_positives, np.nan),
        "rule_recall": true_positives / np.bincount(labels + 1, weights, k + 1)[1:],
        "predicate": [_format_predicate(cluster_leaves, columns) for cluster_leaves in leaves_by_cluster],
        "shapelets": build_list_array(to_arrow(shapelets), list(map(len, conditions_by_cluster))),
    }


def _list_distinct_conditions(leaves: list[Leaf]) -> list[Condition]:
    conditions = [*leaf.conditions for leaf in leaves]
    return list({(condition.split_number, condition.is_near): condition for condition in conditions}.values())


def _format_predicate(leaves: list[Leaf], columns: list[str]) -> str:
    if not leaves:
        return "false"

    def format_condition(condition: Condition) -> str:
        channels, shapelet = condition.split.shapelet
        series, operator = quote_name(columns[channels[0]]), "<" if condition.is_near else ">="
        return f"sdist({shapelet.values.tolist()}, {series}) {operator} {condition.split.threshold}"

    conjunctions = [" AND ".join(map(format_condition, leaf.conditions)) or "true" for leaf in leaves]
    return conjunctions[0] if len(conjunctions) == 1 else f"(({') OR ('.join(conjunctions)}))"


def _select_typical_shapelets(embedding: Embedding, centers: Array) -> Ragged:
    """Returns, for each center, the long shapelet whose distance is furthest below that of any other center."""
    if isinstance(embedding, DistanceEmbedding):
        curves, distances = embedding.shapelets.values.to_rows(), centers
        is_eligible = np.ones(len(curves), bool)
    else:
        groups = embedding.bank.groups
        views = [group.view for group in groups for _ in group.shapelets]
        curves = [
            np.interp((np.arange(view.span) + 0.5) / view.stride - 0.5, np.arange(view.point_count), shapelet)
            for view, shapelet in zip(views, [*group.shapelets for group in groups], strict=True)
        ]
        distances = (centers @ np.linalg.pinv(embedding.weights).T)[:, ::FEATURES_PER_SHAPELET]
        max_span = max(view.span for view in views if not view.difference_order)
        is_eligible = np.array([not view.difference_order and 2 * view.span >= max_span for view in views])
    lowest = np.sort(distances, axis=0)[:2]
    margins = distances - np.where(distances == lowest[0], lowest[-1], lowest[0])
    best = np.where(is_eligible, margins, np.inf).argmin(1)
    return z_normalize_rows(Ragged.from_rows([curves[index] for index in best]))


class SeriesModel:
    """Reads a model table of `ushapelet_fit`."""

    def __init__(self, model: Model) -> None:
        self.model = model.sort_by_precedence()

    def get_centers(self) -> Table:
        """Returns each prototype with its channels concatenated. Format 1 has none, so a shapelet stands in."""
        if self.model.header["format"] == 1:
            centers = _select_typical_shapelets(_read_embedding(self.model), self.model.get_matrix("center"))
        else:
            values, offsets = to_float64_lists(self.model.get_column("prototype").flatten())
            centers = Ragged(values, offsets[:: len(self.model.header["columns"])])
        return {"cluster": self.model.get_column("cluster"), "n": self.model.get_column("n"), "center": centers}

    def get_rules(self) -> Table:
        return {name: self.model.get_column(name) for name in RULE_COLUMNS}

    def read_examples(self) -> SeriesSet:
        """Returns the stored series, from each cluster in turn, so that any prefix represents all clusters."""
        examples, channel_count = self.model.get_column("examples"), len(self.model.header["columns"])
        order = np.argsort(np.concatenate(list(map(np.arange, get_list_lengths(examples)))), kind="stable")
        curves = to_float64_lists(examples.flatten().flatten())
        return SeriesSet([curves.take(order * channel_count + channel) for channel in range(channel_count)])

    def list_rule_shapelets(self) -> pa.StructArray:
        """Returns the rules' distinct shapelets, with the columns of a search result."""
        conditions = Model(self.model.header, self.model.get_column("shapelets").flatten())
        distinct = conditions.take(np.unique(conditions.get_integers("number"), return_index=True)[1])
        columns = {name: distinct.get_column(name) for name in ("shapelet", "threshold", "channel")}
        return to_arrow({"rank": distinct.get_column("number"), **columns})

    def create_labeler(self, call: Call) -> Callable[[pa.StructArray], Labels]:
        columns = resolve_series_columns(call, self.model.header["columns"])
        embedding, centers = _read_embedding(self.model), self.model.get_matrix("center")
        cluster_numbers = np.append(0, self.model.get_integers("cluster"))

        def label_rows(rows: pa.StructArray) -> Labels:
            indices, squared_distances = find_nearest_centers(
                embedding.embed_series(read_series_set(columns, rows)), centers
            )
            return Labels(cluster_numbers[indices + 1], np.sqrt(squared_distances))

        return label_rows
