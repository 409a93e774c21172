"""The jobs that report on the pair summary: `cactus_inter`, `cactus_intra` and `stirr`."""

from itertools import permutations
from typing import NamedTuple

import numpy as np

from duckclust.categorical.cactus_summaries import (
    IndependenceModel,
    PairCounts,
    count_common_neighbors,
    iterate_descending,
)
from duckclust.categorical.jobs.value_counts import ValueCounts, count_values, count_values_and_pairs
from duckclust.categorical.stirr import compute_basins, make_nonlinear_update
from duckclust.core import InputError
from duckclust.core.progress import track_progress
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table

SAMPLE_SIZE = 50_000  # Distinct rows. Each step of region growth and of nonlinear STIRR is linear in this.
MAX_INTRA_ROWS = 20_000_000  # The result is built in memory, and is quadratic in the domain sizes.
MAX_BASINS = 100  # Gram-Schmidt is quadratic in this.
MAX_ITERATIONS = 10_000  # Bounds the time of a nonlinear combiner that cycles.
MAX_P = 99  # Larger powers underflow, and approximate combine = 'max' anyway.
MAX_ALPHA = 10**9  # Keeps alpha times an expected count far from overflow.
DEFAULT_UNIFORM_ALPHA = 3.0  # The paper uses 2 or 3.
DEFAULT_MARGINAL_ALPHA = 1.1  # A pair's lift is at most 1 / frequency, so 3 would exclude frequent values.


class StrengthSettings(NamedTuple):
    """The arguments that determine whether a pair is strongly connected."""

    expect: str
    alpha: float

    @classmethod
    def from_call(cls, call: Call) -> StrengthSettings:
        expect = call.get_choice("expect", ["marginal", "uniform"])
        default = DEFAULT_UNIFORM_ALPHA if expect == "uniform" else DEFAULT_MARGINAL_ALPHA
        return cls(expect, call.get_number("alpha", minimum=1, maximum=MAX_ALPHA) if call.is_set("alpha") else default)

    def build_independence_model(self, value_counts: ValueCounts) -> IndependenceModel:
        row_count, is_uniform = value_counts.selection.sample.used_count, self.expect == "uniform"
        probabilities = (
            1 / value_counts.domain_sizes[value_counts.selection.codebook.domains.column_by_code]
            if is_uniform
            else value_counts.counts / row_count
        )
        return IndependenceModel(row_count, probabilities, self.alpha, is_uniform)


def summarize_pairs(call: Call, strength: StrengthSettings) -> Job[tuple[ValueCounts, IndependenceModel, PairCounts]]:
    """Runs the CACTUS summarization phase. The returned pairs are the strongly connected ones."""
    value_counts, pairs = yield from count_values_and_pairs(call, SAMPLE_SIZE)
    independence = strength.build_independence_model(value_counts)
    return value_counts, independence, independence.select_strong_pairs(pairs)


def build_inter_summary(call: Call) -> Job[Table]:
    value_counts, independence, strong_pairs = yield from summarize_pairs(call, StrengthSettings.from_call(call))
    selection = value_counts.selection
    strong_pairs = strong_pairs.take_pairs(
        np.concatenate([*iterate_descending(independence.score_pairs(strong_pairs))])
    )
    return {
        "attr_a": selection.codebook.decode_column_names(strong_pairs.a),
        "value_a": selection.codebook.decode_values(strong_pairs.a),
        "attr_b": selection.codebook.decode_column_names(strong_pairs.b),
        "value_b": selection.codebook.decode_values(strong_pairs.b),
        "support": strong_pairs.counts,
        "expected": independence.estimate_pair_counts(strong_pairs),
        "score": independence.score_pairs(strong_pairs),
    }


def build_intra_summary(call: Call) -> Job[Table]:
    value_counts, _, strong_pairs = yield from summarize_pairs(call, StrengthSettings.from_call(call))
    codebook, domains = value_counts.selection.codebook, value_counts.selection.codebook.domains
    adjacency = strong_pairs.to_adjacency_matrix(domains.code_count)
    summaries, via_columns, row_count = [], [], 0
    for column, via in track_progress(list(permutations(range(domains.column_count), 2)), "columns"):
        summaries.append(count_common_neighbors(adjacency, domains, column, via))
        via_columns.append(np.full(len(summaries[-1].a), via))
        if (row_count := row_count + len(summaries[-1].a)) > MAX_INTRA_ROWS:
            raise InputError(
                f"the summary exceeds its limit of {MAX_INTRA_ROWS:,} rows at column "
                f'"{codebook.attributes[column].name}"; omit it from columns, or raise alpha'
            )
    a, b, counts = map(np.concatenate, zip(*summaries, strict=True))
    return {
        "attr": codebook.decode_column_names(a),
        "value_a": codebook.decode_values(a),
        "value_b": codebook.decode_values(b),
        "via": codebook.get_column_names(np.concatenate(via_columns)),
        "similarity": counts,
    }


def run_stirr(call: Call) -> Job[Table]:
    basin_count, max_iterations = (
        call.get_integer("basins", maximum=MAX_BASINS),
        call.get_integer("iterations", maximum=MAX_ITERATIONS),
    )
    combine, p = call.get_choice("combine", ["sum", "product", "sp", "max"]), call.get_integer("p", maximum=MAX_P)
    if p % 2 == 0:
        raise InputError(f"p must be odd, so that weights keep their signs, not {p}")
    if combine == "sum":
        (selection, _, _), pairs = yield from count_values_and_pairs(call, SAMPLE_SIZE)
        update = pairs.to_symmetric_matrix(selection.codebook.domains.code_count, pairs.counts).dot
    else:
        selection = (yield from count_values(call, SAMPLE_SIZE)).selection
        update = make_nonlinear_update(selection.encode_sample(selection.sample.weights), combine, p)
    domains = selection.codebook.domains
    weights = compute_basins(update, domains, basin_count, max_iterations, call.get_seed())
    codes = np.tile(np.arange(domains.code_count), basin_count)
    return {
        "basin": np.repeat(np.arange(1, basin_count + 1), domains.code_count),
        "attr": selection.codebook.decode_column_names(codes),
        "value": selection.codebook.decode_values(codes),
        "weight": weights.ravel(),
    }
