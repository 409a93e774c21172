"""The model that `mixture_fit` returns."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.categorical.encoding import Domains
from duckclust.categorical.jobs.codebook import Codebook, list_categories, read_attributes
from duckclust.categorical.jobs.mixed_columns import MixedEncoder, replace_flag_types
from duckclust.categorical.jobs.mixture import read_shares
from duckclust.categorical.mixed_scoring import (
    BLOCK_ROWS,
    Gaussians,
    LabelParameters,
    MixedMixture,
    MixedScorer,
    label_by_mixture,
    label_encoded_rows,
)
from duckclust.categorical.mixture_scoring import SCORES_PER_CALL
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import split_range
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.execution.chunk_kernel import LabelKernel
from duckclust.execution.protocol import Table
from duckclust.features.vectors import VectorColumns
from duckclust.models.prediction import CompiledLabeler, Labeler, Labels
from duckclust.models.profiles import ClusterProfiles, FeatureReader, FeatureRows
from duckclust.models.storage import Model
lazy from duckclust.categorical.jobs.export import build_mixed_expression
lazy from duckclust.models.export.writer import SqlWriter


class MixedLabeler(NamedTuple):
    encoder: MixedEncoder
    parameters: LabelParameters

    @classmethod
    def from_mixture(cls, encoder: MixedEncoder, mixture: MixedMixture, cluster_numbers: Array) -> MixedLabeler:
        scorer, scale = MixedScorer.from_mixture(mixture, encoder.domains, encoder.column_weights), encoder.scale
        numbers = np.append(0, cluster_numbers).astype(np.int32)
        return cls(
            encoder,
            LabelParameters(
                scorer.add_tie_costs(),
                encoder.lookup,
                scale.log_units,
                scale.log_origins,
                scale.offset,
                scale.divisor,
                numbers,
            ),
        )

    def label_rows(self, rows: pa.StructArray) -> Labels:
        return self.label_features(self.encoder.read_features(rows))

    def label_features(self, rows: FeatureRows) -> Labels:
        numbers, codes, row_count = rows.points.T, rows.codes, len(rows.points)
        clusters, distances = np.empty(row_count, np.int32), np.empty(row_count)
        gaussians = self.parameters.scorer.gaussians
        row_work = gaussians.coefficients.size + len(gaussians.means) * (len(numbers) + len(codes))
        for span in split_range(row_count, max(SCORES_PER_CALL // row_work, BLOCK_ROWS)):
            raise_if_cancelled()
            inputs = numbers[:, span].copy(), np.ascontiguousarray(codes[:, span])
            label_encoded_rows(self.parameters, *inputs, clusters[span], distances[span])
        return Labels(clusters, distances)

    def compile_labeler(self) -> CompiledLabeler:
        names, lookup = [attribute.name for attribute in self.encoder.attributes], self.parameters.lookup
        numeric_columns = [*(names[column] for column in lookup.numeric_columns), *self.encoder.vectors.columns]
        text_columns = [names[column] for column in lookup.text_columns]
        return CompiledLabeler(
            self.label_rows, LabelKernel(label_by_mixture, self.parameters, numeric_columns, text_columns)
        )


class MixedModel:
    def __init__(self, model: Model) -> None:
        self.model = model.sort_by_precedence()

    def get_centers(self) -> Table:
        return {"center": self.model.get_column("center")}

    def get_profiles(self) -> ClusterProfiles:
        header, (values_by_column, mixture), categories = self.model.header, self._read_mixture(), []
        if stored := header["categories"]:
            categories = list_categories(read_attributes(stored, values_by_column), mixture.probabilities, stored)
        scale, means = Scale.from_json(header["scale"]), mixture.gaussians.means
        return ClusterProfiles.from_header(
            header, header["gaussian_columns"], scale, scale.inverse_transform(means), categories
        )

    def create_feature_reader(self, call: Call) -> FeatureReader:
        return self._bind_encoder(call, self._read_mixture()[0]).read_features

    def _read_mixture(self) -> tuple[dict[str, list[str]], MixedMixture]:
        """Also returns the values of each categorical column."""
        header, k = self.model.header, len(self.model.rows)
        values_by_column, probabilities = (
            read_shares(self.model, header["categories"]["columns"]) if header["categories"] else ({}, np.empty((0, k)))
        )
        width = len(header["gaussian_columns"])
        means, variances, residual_variances, coefficients = (
            self.model.get_lists(name).values for name in ("means", "variances", "residual_variances", "coefficients")
        )
        gaussians = Gaussians(
            means.reshape(k, width),
            variances.reshape(k, width),
            residual_variances.reshape(k, width),
            coefficients.reshape(k, width, width if len(coefficients) else 0),
        )
        return values_by_column, MixedMixture(gaussians, probabilities, self.model.get_floats("weight"))

    def build_expression(self, writer: SqlWriter) -> str:
        header, (values_by_column, mixture) = self.model.header, self._read_mixture()
        domains = Domains.from_sizes([len(values) for values in values_by_column.values()])
        scorer = MixedScorer.from_mixture(mixture, domains, np.array(header["column_weights"], float))
        return build_mixed_expression(writer, header, values_by_column, scorer.add_tie_costs(), header["precedence"])

    def create_labeler(self, call: Call) -> Labeler:
        values_by_column, mixture = self._read_mixture()
        encoder, numbers = self._bind_encoder(call, values_by_column), np.array(self.model.header["precedence"])
        return MixedLabeler.from_mixture(encoder, mixture, numbers).compile_labeler()

    def _bind_encoder(self, call: Call, values_by_column: dict[str, list[str]]) -> MixedEncoder:
        header = self.model.header
        numeric_header = {**header, "is_list": False, "width": None}
        VectorColumns.from_model(numeric_header, call)  # Checks the types of the flags too.
        vectors = VectorColumns.from_model({**numeric_header, "columns": header["gaussian_columns"]}, call)
        codebook = None
        if header["categories"]:
            flags = [call.resolve_column(name) for name, _, transform, *_ in header["decisions"] if transform == "flag"]
            codebook = Codebook.from_model(header["categories"], values_by_column, replace_flag_types(call, flags))
        return MixedEncoder(
            vectors, Scale.from_json(header["scale"]), codebook, np.array(header["column_weights"], float)
        )
