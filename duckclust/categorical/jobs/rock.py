"""The job behind `rock_fit`, and its model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, to_arrow, to_float64_lists
from duckclust.categorical.incomplete_rows import has_flag_columns, has_only_scattered_gaps, impute_codes
from duckclust.categorical.independence import MAX_TEST_ITEMS, has_dependent_items
from duckclust.categorical.jaccard import to_item_sets
from duckclust.categorical.jobs.baskets import BasketEncoder, sample_baskets
from duckclust.categorical.jobs.codebook import Codebook, read_attributes
from duckclust.categorical.jobs.column_inference import select_columns
from duckclust.categorical.jobs.formatting import is_basket_type
from duckclust.categorical.jobs.model import CategoricalModel, ValueMaps, build_value_maps
from duckclust.categorical.jobs.partitions import build_partition_table, create_code_labeler
from duckclust.categorical.rock import RockClassifier, estimate_theta, fit_rock, search_theta
from duckclust.core import Array, InputError
from duckclust.core.ragged import Ragged
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.k_range import KRange
from duckclust.features.profile import draw_unweighted_rows, get_multiplicities
from duckclust.features.roles import MAX_SMALL_DOMAIN
from duckclust.models.prediction import Labels
lazy from duckclust.categorical.jobs.export_rock import build_rock_expression
lazy from duckclust.models.export.writer import SqlWriter

SAMPLE_SIZE = 10_000  # Distinct rows. The neighbor graph is quadratic in this, and labeling is linear.
MAX_K = 1000  # Leaves an average of 10 sampled rows per cluster.
MIN_TESTED_ROWS = 50  # Fewer rows cannot show that their groups are significant.
MIN_TESTED_LENGTH = 1.5  # Mean items. Shuffling rows of one item changes nothing.


def _find_basket_column(call: Call) -> str | None:
    columns = call.get_named_columns("columns") if call.is_set("columns") else call.filter_columns(is_basket_type)
    return columns[0] if len(columns) == 1 and is_basket_type(call.column_types[columns[0]]) else None


def _ensure_item_sets(encoded: Ragged | Array) -> Ragged:
    return encoded if isinstance(encoded, Ragged) else to_item_sets(encoded)


def _classify_rows(classifier: RockClassifier, encoded: Ragged | Array) -> tuple[Array, Array]:
    return classifier.classify_rows(_ensure_item_sets(encoded))


def _create_classifier(
    members: Ragged, multiplicities: Ragged, codebook: Codebook, header: dict[str, Any]
) -> RockClassifier:
    domains, theta = codebook.domains, header["settings"]["theta"]
    column_count = domains.column_count if header.get("imputes") else 0
    return RockClassifier(members, multiplicities, domains.code_count, theta, column_count)


def _has_groups(sets: Ragged, weights: Array, codebook: Codebook, seed: int) -> bool:
    if weights.sum() < MIN_TESTED_ROWS or np.average(sets.lengths, weights=weights) < MIN_TESTED_LENGTH:
        return True
    max_rows = max(int(MAX_TEST_ITEMS / sets.lengths.mean()), MIN_TESTED_ROWS)
    return has_dependent_items(sets.take(draw_unweighted_rows(weights, max_rows)), codebook.domains, seed)


def fit_rock_model(call: Call) -> Job[Table]:
    k, seed = call.get_k(MAX_K), call.get_seed()
    theta = call.get_number("theta", minimum=0, exclusive_maximum=1) if call.is_set("theta") else None
    min_size = call.get_integer("min_size") if call.is_set("min_size") else None
    encoder: BasketEncoder | Codebook
    imputes = False
    if name := _find_basket_column(call):
        encoder, sample = yield from sample_baskets(call, name, SAMPLE_SIZE)
        codebook, header = encoder.codebook, {**encoder.codebook.header, **sample.header_counts}
        sets, weights = encoder.encode_rows(sample.rows), get_multiplicities(sample)
        observed = sets, weights
    else:
        selection = yield from select_columns(call, SAMPLE_SIZE, max_unbinned_values=MAX_SMALL_DOMAIN)
        encoder, sample, codebook, header = selection.codebook, selection.sample, selection.codebook, selection.header
        rows = selection.encode_sample(get_multiplicities(sample))
        observed = to_item_sets(rows.codes), rows.weights
        # A given theta means the paper's similarity, unless that would group the rows by their gaps.
        imputes = not has_flag_columns(codebook.domains) and (theta is None or not has_only_scattered_gaps(rows))
        codes, weights = impute_codes(rows, codebook.domains.code_count, seed) if imputes else rows
        sets = to_item_sets(codes)
    KRange(k, k or 1, k or MAX_K).require_distinct_rows(sets.row_count)
    has_one_cluster = k == 1 or (k is None and not _has_groups(*observed, codebook, seed))
    code_count, row_count = codebook.domains.code_count, weights.sum()
    # The default drops groups of outliers: 1% of a small sample, 5 rows of a medium one, 0.05% of a large one.
    default_min_size = max(min(row_count / 100, 5), row_count / 2000)
    sample_min_size = math.ceil(min_size * row_count / sample.used_count if min_size else default_min_size)
    fit_clusters = partial(
        fit_rock, sets, weights, code_count, k=1 if has_one_cluster else k, min_size=sample_min_size, seed=seed
    )
    initial_theta = estimate_theta(sets, weights, code_count, seed) if theta is None else theta
    if theta is None and not has_one_cluster:
        theta, clusters = search_theta(fit_clusters, weights, initial_theta, k)
    else:
        theta, clusters = initial_theta, fit_clusters(initial_theta)
    if not clusters:
        raise InputError(f"too few rows have neighbours at theta = {theta} to form a cluster; lower theta or min_size")
    if has_one_cluster and k is None:
        clusters = [np.concatenate(clusters)]

    nodes = Ragged.from_rows(clusters)
    members, multiplicities = sets.take(nodes.values), Ragged(weights[nodes.values], nodes.offsets)
    items = [np.unique(codes, return_inverse=True) for codes in _group_items_by_cluster(members, nodes.offsets)]
    positions = Ragged(np.concatenate([indices + 1 for _, indices in items]), members.offsets)
    settings = {"k": k, "theta": theta, "min_size": min_size, "seed": seed}
    header = {**header, "is_list": name is not None, "imputes": imputes, "settings": settings}
    table = {
        "items": build_value_maps(codebook, [codes for codes, _ in items]),
        "members": build_list_array(to_arrow(positions), nodes.lengths),
        "copies": multiplicities,
    }
    classify = partial(_classify_rows, _create_classifier(members, multiplicities, codebook, header))
    formatter = codebook.create_formatter(call)
    return (
        yield from build_partition_table(formatter, "rock", header, table, sample, encoder, classify, len(clusters))
    )


def _group_items_by_cluster(members: Ragged, cluster_offsets: Array) -> list[Array]:
    """Returns the concatenated items of each cluster's `members`."""
    return Ragged(members.values, members.offsets[cluster_offsets]).to_rows()


class RockModel(CategoricalModel):
    def read_shares(self) -> tuple[dict[str, list[str]], Array]:
        stored, members = ValueMaps(self.model.get_column("items")), self.model.get_column("members")
        multiplicities, positions = self.model.get_lists("copies"), to_float64_lists(members.flatten())
        item_weights = Ragged(np.repeat(multiplicities.values, positions.lengths), positions.offsets)
        shares = [
            np.bincount(indices.astype(int) - 1, weights) / copies.sum()
            for indices, weights, copies in zip(
                _group_items_by_cluster(positions, multiplicities.offsets),
                _group_items_by_cluster(item_weights, multiplicities.offsets),
                multiplicities.to_rows(),
                strict=True,
            )
        ]
        return stored.values, stored.count_codes(self.model.header, shares)

    def create_basket_explainer(self, call: Call, top: int) -> Callable[[pa.StructArray, Array], pa.Array]:
        [category] = self.get_profiles().categories
        return partial(BasketEncoder(call.resolve_column(category.name), category.values).explain_rows, category, top)

    def create_labeler(self, call: Call) -> Callable[[pa.StructArray], Labels]:
        header, stored = self.model.header, ValueMaps(self.model.get_column("items"))
        encoder: BasketEncoder | Codebook
        if header["is_list"]:
            name = call.resolve_column(header["columns"][0])
            call.require_type([name], is_basket_type, "a list of items, as in the model")
            encoder = BasketEncoder(name, stored.values[header["columns"][0]])
            codebook = encoder.codebook
        else:
            encoder = codebook = Codebook.from_model(header, stored.values, call)
        classify = partial(_classify_rows, self._read_members(stored, codebook)[1])
        return create_code_labeler(encoder, classify, self.cluster_numbers)

    def build_expression(self, writer: SqlWriter) -> str:
        header, stored = self.model.header, ValueMaps(self.model.get_column("items"))
        codebook, clusters = Codebook(read_attributes(header, stored.values), {}), self.cluster_numbers[:-1].tolist()
        return build_rock_expression(writer, header, codebook, *self._read_members(stored, codebook), clusters)

    def _read_members(self, stored: ValueMaps, codebook: Codebook) -> tuple[Ragged, RockClassifier]:
        """Returns the codes of each member, and their classifier."""
        header = self.model.header
        multiplicities, positions = (
            self.model.get_lists("copies"),
            to_float64_lists(self.model.get_column("members").flatten()),
        )
        clusters = zip(
            stored.to_code_lists(codebook, header),
            _group_items_by_cluster(positions, multiplicities.offsets),
            strict=True,
        )
        members = Ragged(
            np.concatenate([codes[indices.astype(int) - 1] for codes, indices in clusters]), positions.offsets
        )
        return members, _create_classifier(members, multiplicities, codebook, header)
