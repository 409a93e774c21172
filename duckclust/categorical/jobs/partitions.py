"""What ROCK and mixture models add after clustering: cluster sizes, an outlier scale and a rule per cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from duckclust.categorical.jobs.model import build_categorical_model_table
from duckclust.core import Array
from duckclust.core.outliers import OutlierScale
from duckclust.execution.protocol import Job, Table, scan_rows
from duckclust.execution.sampling import Sample
from duckclust.models.predicates import PredicateFormatter
from duckclust.models.prediction import Labels

type ClassifyRows = Callable[[Any], tuple[Array, Array]]
"""Maps encoded rows to their cluster indices (-1 if unassigned) and distances."""


class RowEncoder(Protocol):
    """Encodes rows, and learns, evaluates and formats rules on them. A rule is a mask over the codes."""

    def encode_rows(self, rows: pa.StructArray) -> Any: ...

    def learn_rules(self, encoded: Any, weights: Array, labels: Array, k: int) -> Array: ...

    def make_rule_matcher(self, rules: Array) -> Callable[[Any], Array]: ...

    def format_rule(self, formatter: PredicateFormatter, code_mask: Array) -> tuple[str, str]: ...


class _RuleCountReducer:
    """Counts, per cluster, the rows that it labels, that its rule matches, and that satisfy both."""

    def __init__(self, encoder: RowEncoder, classify: ClassifyRows, rules: Array) -> None:
        self.encoder, self.classify, self.match = encoder, classify, encoder.make_rule_matcher(rules)
        self.counts = np.zeros((3, len(rules)))

    def add(self, rows: pa.StructArray) -> None:
        encoded = self.encoder.encode_rows(rows)
        self.add_labeled_rows(encoded, self.classify(encoded)[0], np.ones(len(rows)))

    def add_labeled_rows(self, encoded: Any, labels: Array, weights: Array) -> None:
        is_match, bin_count = self.match(encoded), self.counts.shape[1] + 1
        self.counts[0] += np.bincount(labels + 1, weights, bin_count)[1:]
        self.counts[1] += np.einsum("i,ij->j", weights, is_match)
        self.counts[2] += np.bincount(labels + 1, weights * is_match[np.arange(len(labels)), labels], bin_count)[1:]

    def merge(self, other: Self) -> None:
        self.counts += other.counts


def build_partition_table(
    formatter: PredicateFormatter,
    algorithm: str,
    header: dict[str, Any],
    table: Table,
    sample: Sample,
    encoder: RowEncoder,
    classify: ClassifyRows,
    k: int,
) -> Job[Table]:
    """Returns the model: `table` plus `n` and the rules. Makes one pass, unless `sample` covers the source."""
    encoded = encoder.encode_rows(sample.rows)
    labels, distances = classify(encoded)
    rules = encoder.learn_rules(encoded, sample.weights, labels, k)
    if sample.is_complete:
        reducer = _RuleCountReducer(encoder, classify, rules)
        reducer.add_labeled_rows(encoded, labels, sample.weights)
    else:
        reducer = yield from scan_rows(partial(_RuleCountReducer, encoder, classify, rules))
    sizes, match_counts, true_positives = reducer.counts
    predicates, descriptions = zip(*map(partial(encoder.format_rule, formatter), rules), strict=True)
    outliers = OutlierScale.fit(distances[labels >= 0], sample.weights[labels >= 0])
    table = {
        "n": sizes,
        "predicate": predicates,
        "description": descriptions,
        "rule_precision": true_positives / np.maximum(match_counts, 1),
        "rule_recall": true_positives / np.maximum(sizes, 1),
        **table,
    }
    return build_categorical_model_table(algorithm, {**header, "outliers": outliers.to_json()}, sizes, table)


def create_code_labeler(
    encoder: RowEncoder, classify: ClassifyRows, cluster_numbers: Array
) -> Callable[[pa.StructArray], Labels]:
    def label_rows(rows: pa.StructArray) -> Labels:
        indices, distances = classify(encoder.encode_rows(rows))
        return Labels(cluster_numbers[indices], distances)

    return label_rows
