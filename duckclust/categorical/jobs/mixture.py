"""The job behind `categorical_fit`, and its model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_list_lengths, to_arrow, to_float64
from duckclust.categorical.jobs.codebook import Attribute, Codebook
from duckclust.categorical.jobs.column_inference import MAX_SMALL_DOMAIN, get_multiplicities, select_columns
from duckclust.categorical.jobs.model import CategoricalModel, build_entry_lists, to_entry_lists
from duckclust.categorical.jobs.partitions import build_partition_table
from duckclust.categorical.mixture import DEFAULT_MAX_K, fit_mixture
from duckclust.categorical.mixture_scoring import Mixture, MixtureClassifier, label_by_likelihood
from duckclust.core import Array
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.k_range import KRange
from duckclust.models.prediction import Labeler
from duckclust.models.storage import Model
lazy from duckclust.categorical.jobs.export import build_latent_class_expression
lazy from duckclust.models.export.writer import SqlWriter

SAMPLE_SIZE = 20_000  # Distinct rows. More give more accurate frequencies, and slower refinement.
MAX_K = 500  # Merging is quadratic in k, and the model stores k probabilities per value.


def fit_categorical(call: Call) -> Job[Table]:
    k_range, seed = KRange.from_call(call, MAX_K, DEFAULT_MAX_K), call.get_seed()
    selection = yield from select_columns(call, SAMPLE_SIZE, max_unbinned_values=MAX_SMALL_DOMAIN)
    codebook, domains = selection.codebook, selection.codebook.domains
    rows = selection.encode_sample(get_multiplicities(selection.sample))
    k_range.require_distinct_rows(len(rows.weights))
    mixture, k_selection = fit_mixture(rows, domains, k_range.min_k, k_range.max_k, seed)
    k = len(mixture.weights)
    header = {**selection.header, "settings": {"k": k, "seed": seed}}
    if k_range.k is None:
        header["k_scores"] = k_selection.to_json()
    table = {"weight": mixture.weights, "shares": build_shares(codebook.attributes, mixture.probabilities)}
    return (
        yield from build_partition_table(
            codebook.create_formatter(call),
            "categorical",
            header,
            table,
            selection.sample,
            codebook,
            MixtureClassifier.from_mixture(mixture).classify_rows,
            k,
        )
    )


def build_shares(attributes: Sequence[Attribute], probabilities: Array) -> pa.Array:
    """Returns each cluster's entries of a map from column to value to probability."""
    k = probabilities.shape[1]
    names = to_arrow([attribute.name for attribute in attributes] * k).cast(pa.string())
    values = to_arrow([value for attribute in attributes for value in attribute.values] * k).cast(pa.string())
    sizes = [len(attribute.values) for attribute in attributes] * k
    return build_entry_lists(names, build_entry_lists(values, probabilities.T.ravel(), sizes), [len(attributes)] * k)


def read_shares(model: Model, columns: list[str]) -> tuple[dict[str, list[str]], Array]:
    """Returns the values of each of `columns`, and the probabilities, of shape (codes, clusters)."""
    _, value_entries = to_entry_lists(model.get_column("shares")).flatten().flatten()
    values, probabilities = to_entry_lists(value_entries).flatten().flatten()
    # Every cluster lists the same values in the same order.
    ends = np.cumsum(get_list_lengths(to_entry_lists(value_entries))[: len(columns)])
    parts = np.split(np.array(values[: ends[-1]].to_pylist(), object), ends[:-1])
    values_by_column = {name: part.tolist() for name, part in zip(columns, parts, strict=True)}
    return values_by_column, to_float64(probabilities).reshape(len(model.rows), -1).T


class MixtureModel(CategoricalModel):
    def read_shares(self) -> tuple[dict[str, list[str]], Array]:
        return read_shares(self.model, self.model.header["columns"])

    def _read_classifier(self) -> tuple[dict[str, list[str]], MixtureClassifier]:
        """Also returns the values of each column."""
        values_by_column, probabilities = self.read_shares()
        return values_by_column, MixtureClassifier.from_mixture(Mixture(probabilities, self.model.get_floats("weight")))

    def build_expression(self, writer: SqlWriter) -> str:
        clusters = self.cluster_numbers[:-1].tolist()
        return build_latent_class_expression(writer, self.model.header, *self._read_classifier(), clusters)

    def create_labeler(self, call: Call) -> Labeler:
        values_by_column, classifier = self._read_classifier()
        codebook = Codebook.from_model(self.model.header, values_by_column, call)
        return codebook.compile_labeler(label_by_likelihood, classifier, self.cluster_numbers, has_distances=True)
