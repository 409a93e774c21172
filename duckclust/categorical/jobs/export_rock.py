"""The expression of a ROCK model, which counts a row's neighbors among the stored members of each cluster."""

from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any

import numpy as np

from duckclust.categorical.incomplete_rows import MAX_PARTIAL_SIMILARITY
from duckclust.categorical.jobs.codebook import Codebook
from duckclust.categorical.jobs.export_codes import FIRST_CODE, MISSING_CODE, read_codes
from duckclust.categorical.rock import RockClassifier
from duckclust.core.ragged import Ragged
from duckclust.models.export.writer import SqlWriter, format_case

MAX_EXACT_COUNT = 2**24  # The kernel sums neighbors in float32, in any order.
EQUAL_MEMBER_WEIGHT = "1e30"  # A row that equals a member takes its cluster, whatever the other counts.


def build_rock_expression(
    writer: SqlWriter,
    header: dict[str, Any],
    codebook: Codebook,
    members: Ragged,
    classifier: RockClassifier,
    clusters: list[int],
) -> str:
    if classifier.cluster_sizes.max() > MAX_EXACT_COUNT:
        raise writer.create_error(
            f"a cluster counts over {MAX_EXACT_COUNT:,} copies of its members, which ROCK rounds",
            "use categorical_fit, or fit on a sample",
        )
    spans, weights = [slice(*span) for span in pairwise(classifier.offsets)], classifier.weights.astype(np.int64)

    def select_max(counts: Iterable[str]) -> str:
        expected = map(writer.format_number, classifier.expected_neighbors.tolist())
        costs = (f"-{writer.cast_double(count)} / {divisor}" for count, divisor in zip(counts, expected, strict=True))
        return writer.select_min(chain(["0e0"], costs), [None, *clusters])

    def compute_term(values: list[str]) -> str:
        return _weigh_member(writer, classifier, *values)

    if header["is_list"]:
        writer.require_parameter_count(len(members.values))
        baskets = [[codebook.values[code] for code in codes] for codes in members.to_rows()]
        return writer.bind(
            [writer.read_items(writer.quote_column(header["columns"][0]))],
            lambda names: select_max(
                writer.sum_over_baskets(names[0], baskets[span], weights[span], compute_term) for span in spans
            ),
        )

    domains = codebook.domains
    writer.require_parameter_count(members.row_count * domains.column_count)
    columns = domains.column_by_code[members.values]
    table = np.zeros((members.row_count, domains.column_count), np.int64)  # 0 matches no code.
    table[np.repeat(np.arange(members.row_count), members.lengths), columns] = (
        members.values - domains.offsets[columns] + FIRST_CODE
    )
    table = np.column_stack([table, members.lengths, weights])

    def select_by_codes(codes: list[str], size: str) -> str:
        def compare_member(member: list[str]) -> str:
            overlap = writer.add(writer.count_true(f"{code} = {member[index]}") for index, code in enumerate(codes))
            return writer.bind([overlap], lambda names: compute_term([*names, size, *member[-2:]]))

        return select_max(writer.sum_over_rows(table[span], compare_member) for span in spans)

    def count_values(codes: list[str]) -> str:
        size = writer.add(writer.count_true(f"{code} <> {MISSING_CODE}") for code in codes)
        return writer.bind([size], lambda names: select_by_codes(codes, *names))

    return writer.bind(read_codes(writer, header, codebook.attributes), count_values)


def _weigh_member(
    writer: SqlWriter, classifier: RockClassifier, overlap: str, size: str, member_size: str, weight: str
) -> str:
    """Returns the member's weight if its Jaccard similarity, rounded to float32, is at least theta."""
    theta = classifier.theta
    # A ratio rounds to theta or more if it exceeds this midpoint, whose products with small integers are exact.
    threshold = writer.format_number((float(theta) + float(np.nextafter(theta, np.float32(0)))) / 2)
    branches: list[tuple[str, object]] = [(f"{overlap} = {size} AND {overlap} = {member_size}", EQUAL_MEMBER_WEIGHT)]
    if classifier.column_count:  # See restrict_to_present_columns.
        union = f"2 * {writer.call('LEAST', size, member_size)} - {overlap}"
        partial_weight = format_case([(f"{overlap} >= {threshold} * ({union})", weight)], 0)
        is_partial = f"{size} > 0 AND {size} < {classifier.column_count}"
        branches.append((is_partial, partial_weight if theta <= MAX_PARTIAL_SIMILARITY else 0))
    return format_case([*branches, (f"{overlap} >= {threshold} * ({size} + {member_size} - {overlap})", weight)], 0)
