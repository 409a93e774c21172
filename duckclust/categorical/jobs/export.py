"""The expressions of the categorical models and of the mixed mixture."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from duckclust.categorical.encoding import Domains
from duckclust.categorical.jobs.codebook import read_attributes
from duckclust.categorical.jobs.export_codes import FIRST_CODE, read_codes
from duckclust.categorical.jobs.model import ValueMaps
from duckclust.categorical.mixed_scoring import MAX_SCALED_VALUE, MixedScorer
from duckclust.categorical.mixture_scoring import MixtureClassifier
from duckclust.core import Array
from duckclust.core.scaling import Scale
from duckclust.models.export.features import read_numbers, scale_numbers
from duckclust.models.export.writer import SqlWriter, Vector, format_case


def build_cactus_expression(writer: SqlWriter, header: dict[str, Any], regions: ValueMaps, clusters: list[int]) -> str:
    attributes = [
        attribute for attribute in read_attributes(header, regions.values) if attribute.name in regions.values
    ]
    codes_by_value = {
        name: {value: code for code, value in enumerate(values, FIRST_CODE)} for name, values, _ in attributes
    }

    def select_first_region(codes: list[str]) -> str:
        code_by_column = dict(zip(codes_by_value, codes, strict=True))

        def format_membership(name: str, values: list[str]) -> str:
            return f"{code_by_column[name]} IN ({', '.join(str(codes_by_value[name][value]) for value in values)})"

        conditions = (writer.join("AND", (format_membership(*entry) for entry in region)) for region in regions.maps)
        return format_case(zip(writer.collect(conditions), clusters, strict=True))

    return writer.bind(read_codes(writer, header, attributes), select_first_region)


def _split_by_column(table: Array, sizes: Sequence[int]) -> list[Array]:
    """Splits a matrix of clusters by codes. It starts with the two negative codes, as does each part."""
    domains = Domains.from_sizes(sizes)
    return [np.hstack([table[:, :2], table[:, 2:][:, domains.get_code_slice(column)]]) for column in range(len(sizes))]


def _look_up_codes(tables: Sequence[Vector], codes: Sequence[str]) -> list[str]:
    return [table.look_up(code) for table, code in zip(tables, codes, strict=True)]


def _has_any_value(writer: SqlWriter, numbers: Sequence[str], codes: Sequence[str]) -> str:
    tests = [*(f"{number} IS NOT NULL" for number in numbers), *(f"{code} >= {FIRST_CODE}" for code in codes)]
    return writer.join("OR", tests)


def build_latent_class_expression(
    writer: SqlWriter,
    header: dict[str, Any],
    values: dict[str, list[str]],
    classifier: MixtureClassifier,
    clusters: list[int],
) -> str:
    attributes, k = read_attributes(header, values), len(clusters)
    logs = classifier.logs.reshape(len(classifier.logs), -1, 4).transpose(0, 2, 1)
    costs = -logs.reshape(-1, logs.shape[2])[:k]
    tables = [-classifier.log_priors[:k, None], *_split_by_column(costs, [len(values) for _, values, _ in attributes])]

    def select(codes: list[str]) -> str:
        def compute_cost(vectors: list[Vector]) -> str:
            # One chain, in the kernel's order, so that even the rounding is the same. A fit takes up to 500 columns.
            return " + ".join([vectors[0][0], *_look_up_codes(vectors[1:], codes)])

        return format_case(
            [(_has_any_value(writer, [], codes), writer.select_cheapest(tables, compute_cost, clusters))]
        )

    return writer.bind(read_codes(writer, header, attributes), select)


def build_mixed_expression(
    writer: SqlWriter, header: dict[str, Any], values: dict[str, list[str]], scorer: MixedScorer, clusters: list[int]
) -> str:
    """See `mixed_scoring` for the cost."""
    attributes = read_attributes(header["categories"], values) if header["categories"] else []
    means, variances, residual_variances, coefficients = scorer.gaussians
    writer.require_parameter_count(coefficients.size)
    width, weights = means.shape[1], [writer.format_number(weight) for weight in scorer.numeric_weights.tolist()]
    code_costs = _split_by_column(scorer.code_costs, [len(values) for _, values, _ in attributes])
    groups = {
        "prior": [scorer.prior_costs[:, None]],
        "codes": [weight * costs for weight, costs in zip(scorer.category_weights, code_costs, strict=True)],
        "gaussian": [means, residual_variances, np.log(residual_variances)] if width else [],
        "slopes": [coefficients[:, j, :j] for j in range(1, coefficients.shape[2])],
        "increases": [coefficients[:, j, :j] ** 2 * variances[:, :j] for j in range(1, coefficients.shape[2])],
    }

    def select(scaled: list[str], codes: list[str]) -> str:
        def compute_cost(vectors: list[Vector]) -> str:
            remaining = iter(vectors)
            parameters = {name: [next(remaining) for _ in group] for name, group in groups.items()}
            terms = [parameters["prior"][0][0], *_look_up_codes(parameters["codes"], codes)]
            return writer.add([*terms, _sum_gaussian_costs(writer, scaled, weights, parameters)] if width else terms)

        tables = [table for group in groups.values() for table in group]
        return format_case(
            [(_has_any_value(writer, scaled, codes), writer.select_cheapest(tables, compute_cost, clusters))]
        )

    def label_inputs(inputs: list[str]) -> str:
        if not width:
            return select([], inputs)
        scaled = scale_numbers(writer, inputs[:width], Scale.from_json(header["scale"]), MAX_SCALED_VALUE)
        return writer.bind(scaled, lambda names: select(names, inputs[width:]))

    codes = read_codes(writer, header["categories"], attributes) if attributes else []
    return writer.bind([*read_numbers(writer, header, header["gaussian_columns"]), *codes], label_inputs)


def _sum_gaussian_costs(
    writer: SqlWriter, scaled: list[str], weights: list[str], parameters: dict[str, list[Vector]]
) -> str:
    (means, variances, log_variances), slopes, increases = (
        parameters[name] for name in ("gaussian", "slopes", "increases")
    )

    def format_term(j: int, residual: str, variance: str, log_variance: str) -> str:
        return f"{weights[j]} * ({writer.square(residual)} / {variance} + {log_variance})"

    deviations = [f"{value} - {means[j]}" for j, value in enumerate(scaled)]
    if not slopes:
        terms = (format_term(j, deviation, variances[j], log_variances[j]) for j, deviation in enumerate(deviations))
        return writer.add(f"COALESCE({term}, 0)" for term in terms)

    def sum_terms(names: list[str]) -> str:
        residuals, row_variances = names[: len(scaled)], names[len(scaled) :]
        terms = (format_term(j, residuals[j], v, writer.call("LN", v)) for j, v in enumerate(row_variances))
        return writer.add(
            f"CASE WHEN {value} IS NULL THEN 0 ELSE {term} END" for value, term in zip(scaled, terms, strict=True)
        )

    def regress(names: list[str]) -> str:
        deviations, is_missing, missing_count = names[: len(scaled)], names[len(scaled) : -1], names[-1]
        residuals = (f"{deviations[j]} - {row.multiply(deviations[:j])}" for j, row in enumerate(slopes, 1))
        row_variances = (
            f"{variances[j]} + CASE WHEN {missing_count} = 0 THEN 0 ELSE {row.multiply(is_missing[:j])} END"
            for j, row in enumerate(increases, 1)
        )
        return writer.bind(
            chain([deviations[0]], residuals, [writer.cast_double(variances[0])], row_variances), sum_terms
        )

    is_missing = [f"CASE WHEN {value} IS NULL THEN {writer.cast_double('1')} ELSE 0 END" for value in scaled]
    return writer.bind(
        [*(f"COALESCE({value}, 0)" for value in deviations), *is_missing, writer.add(is_missing)], regress
    )
