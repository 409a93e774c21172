"""A fitted latent-class model, and the kernels that label rows by it."""

from typing import NamedTuple

import numpy as np

from duckclust.categorical.code_lookup import CodeLookup, find_codes
from duckclust.categorical.encoding import MISSING, UNKNOWN
from duckclust.core import Array
from duckclust.core.jit import kernel, nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range

SCORES_PER_CALL = 50_000_000  # Rows x columns x clusters: tens of milliseconds between checks for cancellation.
SIZE_WEIGHT = 0.5  # Of ln(cluster size). At 1, a table with little structure gives one dominant cluster.


def build_log_table(probabilities: Array) -> Array:
    """Returns ln(probabilities), followed by two rows of zeros for the negative codes."""
    logs = np.zeros((len(probabilities) + 2, probabilities.shape[1]))
    np.log(probabilities, out=logs[:-2])
    return logs


class Mixture(NamedTuple):
    probabilities: Array  # Shape (codes, clusters).
    weights: Array  # The fraction of rows in each cluster.


class MixtureClassifier(NamedTuple):
    """The clusters are in blocks of four, whose scores fit in registers. Padding clusters have a prior of 0."""

    logs: Array  # For each block, four values per code, starting with the two negative codes.
    log_priors: Array

    @classmethod
    def from_mixture(cls, mixture: Mixture) -> MixtureClassifier:
        logs, padding = build_log_table(mixture.probabilities), (0, -len(mixture.weights) % 4)
        logs[UNKNOWN] = logs.min()
        blocks = np.pad(np.roll(logs, 2, 0), ((0, 0), padding)).reshape(len(logs), -1, 4).transpose(1, 0, 2)
        return cls(
            blocks.reshape(len(blocks), -1).copy(),
            np.pad(SIZE_WEIGHT * np.log(mixture.weights), padding, constant_values=-np.inf),
        )

    def classify_rows(self, codes: Array) -> tuple[Array, Array]:
        """Returns each row's most likely cluster (-1 without a valid code) and its mean -ln(probability) there."""
        spans = split_range(max(codes.shape[1], 1), SCORES_PER_CALL // (len(codes) * len(self.log_priors)))
        parts = parallel_map(lambda span: _classify_codes(self, np.ascontiguousarray(codes[:, span])), spans)
        labels, distances = map(np.concatenate, zip(*parts, strict=True))
        return labels, distances


@nonallocating_kernel
def _find_best_clusters(classifier: MixtureClassifier, codes: Array, labels: Array, best_scores: Array) -> None:
    """Updates `labels` and `best_scores` wherever a cluster has a higher log posterior."""
    for block in range(len(classifier.logs)):
        logs, priors = classifier.logs[block], classifier.log_priors[4 * block :]
        for row in range(len(labels)):
            first, second, third, fourth = priors[0], priors[1], priors[2], priors[3]
            for column in range(len(codes)):
                start = 4 * np.int64(np.uint32(codes[column, row] + 2))
                first, second = first + logs[start], second + logs[start + 1]
                third, fourth = third + logs[start + 2], fourth + logs[start + 3]
            label, best_score = labels[row], best_scores[row]
            for index, score in enumerate((first, second, third, fourth)):
                label += (score > best_score) * (4 * block + index - label)  # A branch would be unpredictable.
                best_score = max(best_score, score)
            labels[row], best_scores[row] = label, best_score


@kernel
def _classify_codes(classifier: MixtureClassifier, codes: Array) -> tuple[Array, Array]:
    labels, scores = np.zeros(codes.shape[1], np.int64), np.full(codes.shape[1], -np.inf)
    _find_best_clusters(classifier, codes, labels, scores)
    present_counts, valid_counts = np.zeros(len(labels), np.int32), np.zeros(len(labels), np.int32)
    for column in range(len(codes)):
        for row in range(len(labels)):
            present_counts[row] += codes[column, row] != MISSING
            valid_counts[row] += codes[column, row] >= 0
    for row in range(len(labels)):
        scores[row] -= classifier.log_priors[labels[row]]
    for row in range(len(labels)):
        labels[row] = labels[row] if valid_counts[row] else -1
        scores[row] = np.rint(-1e9 * scores[row] / max(present_counts[row], 1)) / 1e9 + 0.0  # To 9 decimals.
    return labels, scores


@kernel
def label_by_likelihood(
    parameters: tuple[CodeLookup, MixtureClassifier, Array],
    numbers: Array,
    hashes: Array,
    row_count: int,
    clusters: Array,
    distances: Array,
) -> None:
    """A `LabelKernel` function. The last parameter has each cluster's number, and then 0."""
    lookup, classifier, cluster_numbers = parameters
    labels, scores = _classify_codes(classifier, find_codes(lookup, numbers, hashes, row_count))
    for row in range(row_count):
        clusters[row], distances[row] = cluster_numbers[labels[row]], scores[row]
