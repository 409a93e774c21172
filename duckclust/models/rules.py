"""The job of `cluster_rules`."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.arrow.hashing import hash_arrow_rows
from duckclust.core import InputError
from duckclust.core.regions import Condition, Range, ValueSet
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.execution.sampling import SampleKeys, draw_sample
from duckclust.features.profile import MAX_SAMPLE_VALUES
from duckclust.models.cluster_sample import ClusterSample, LabeledRows
from duckclust.models.descriptions import Contrasts
from duckclust.models.formatting import describe_regions
from duckclust.models.predicates import PredicateFormatter
from duckclust.models.prediction import load_predictor, sort_by_cluster
from duckclust.models.profiles import ClusterProfiles, has_statistics, read_statistics
from duckclust.models.rule_learning import MAX_RULE_CLUSTERS, Rule, learn_rules
from duckclust.models.storage import Model, read_model

SAMPLE_SIZE = 200_000  # Distinct rows of `source`. They measure a rule for 1% of a larger table to about 0.01.


def list_rules(call: Call) -> Job[Table | None]:
    if (model := read_model(call.payload)) is None:
        return None
    predictor = load_predictor(model, "create_labeler", "has no rules; pass the result of a _fit function")
    if hasattr(predictor, "get_rules"):
        if call.is_set("source"):
            raise InputError(f"a {model.algorithm} model stores its own rules; omit source")
        return sort_by_cluster(predictor.get_rules())
    if len(model.rows) > MAX_RULE_CLUSTERS:
        raise InputError(f"the model has {len(model.rows)} clusters, and the limit for rules is {MAX_RULE_CLUSTERS}")
    model, profiles = model.sort_by_precedence(), predictor.get_profiles()
    if call.is_set("source"):
        rules = yield from _learn_from_source(call, model, predictor, profiles)
    elif has_statistics(model):
        rules = read_statistics(model)
    else:
        raise InputError(
            "the model is of format 1 or lacks statistics, so it has no rules; name its rows in source := ..."
        )
    predicates, descriptions = zip(*(_format_rule(model.header, profiles, rule) for rule in rules), strict=True)
    table = {"cluster": model.get_column("cluster"), "predicate": predicates, "description": descriptions}
    measures = {f"rule_{key}": np.array([rule[key] for rule in rules], float) for key in ("precision", "recall")}
    return sort_by_cluster(table | measures)


def _compute_sample_keys(columns: list[str], sample_size: int, rows: pa.StructArray) -> SampleKeys:
    hashes = hash_arrow_rows([rows.field(name) for name in columns], is_exact=True)
    return SampleKeys(hashes, np.ones(len(rows), bool), sample_size)


def _learn_from_source(call: Call, model: Model, predictor: Any, profiles: ClusterProfiles) -> Job[list[Rule]]:
    call.require_rows()
    label_rows, read_features = predictor.create_labeler(call), predictor.create_feature_reader(call)
    call.used_columns = columns = [*map(call.resolve_column, model.header["columns"])]
    sample_size = min(SAMPLE_SIZE, MAX_SAMPLE_VALUES // (profiles.width + len(profiles.categories)))
    sample = yield from draw_sample(partial(_compute_sample_keys, columns, sample_size))
    labels = model.index_clusters()[label_rows(sample.rows).cluster] + 1
    labeled = LabeledRows(read_features(sample.rows), sample.weights, labels).to_kernel_types()
    drawn = ClusterSample.draw(profiles, labeled)
    return learn_rules(profiles, labeled, drawn, Contrasts.compute(profiles, drawn))


def _format_rule(header: dict[str, Any], profiles: ClusterProfiles, rule: Rule) -> tuple[str, str]:
    """Returns the predicate and its description."""
    if rule["conditions"] is None:
        return "FALSE", "no rows"
    region: list[Condition] = []
    column_types, values_by_column = {}, {}
    for stored in sorted(rule["conditions"], key=lambda stored: stored["feature"]):
        if (j := stored["feature"]) >= profiles.width:
            name, values_by_column[name], *_ = category = profiles.categories[j - profiles.width]
            region.append(ValueSet(name, tuple(category.values[code] for code in stored["codes"])))
            # JSON stands for any type that may hold text, and is cast before a binary comparison.
            column_types[name] = "VARIANT" if name in header.get("variant_columns", []) else "JSON"
            continue
        name = profiles.columns[0 if profiles.is_list else j]
        low, high, is_flag = stored.get("low", -np.inf), stored.get("high", np.inf), stored.get("is_flag")
        if is_flag and not profiles.is_list:
            region.append(ValueSet(name, (profiles.format_flag(j, low == 1),)))
        else:
            region.append(Range(name, low, high, j + 1 if profiles.is_list else None))
        # A list of flags may be of BOOLEAN, which needs a cast as text does.
        needs_cast = name in profiles.text_columns or (
            profiles.is_list and (is_flag or column_types.get(name) == "VARCHAR[]")
        )
        sql_type = "TIMESTAMP" if name in profiles.temporal_columns else "VARCHAR" if needs_cast else "DOUBLE"
        column_types[name] = sql_type + "[]" * profiles.is_list
    formatter = PredicateFormatter(Call({}, column_types, 0, None), values_by_column, header.get("metric") == "cosine")
    integer_names = [profiles.get_feature_name(each["feature"]) for each in rule["conditions"] if "is_integer" in each]
    regions = [tuple(region)]
    return formatter.format_regions(regions), describe_regions(regions, profiles.temporal_columns, integer_names)
