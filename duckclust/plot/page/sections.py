"""Builds the report's content, as the variables of its template."""

import re
from typing import Any

from duckdb import DuckDBPyConnection

from duckclust.arrow.conversion import normalize_array
from duckclust.arrow.formatting import format_values
from duckclust.features.reading import NUMBER_PATTERN
from duckclust.plot.features import Feature, NumericFeature, read_features
from duckclust.plot.formatting import format_share
from duckclust.plot.page import figures, series_charts
from duckclust.plot.page.model_queries import read_explanations, read_expression, read_reasons
from duckclust.plot.page.profiles import Profiles
from duckclust.plot.page.row_tables import MAX_FEATURE_COLUMNS, RowFormatter
from duckclust.plot.queries import LoadedModel
from duckclust.plot.sampling import TYPICAL_ROW_COUNT, UNUSUAL_ROW_COUNT, Sample

MAX_CARDS = 60  # The largest clusters get a card, of about 10 kB.
MAX_LISTED_CLUSTERS = 300  # Above the largest k of most families; a row takes about 1 kB.
MAX_LISTED_COLUMNS = 200  # For the same reason.
MAX_PREDICATES_LENGTH = 50_000  # Characters, of all rules together; longer ones are not for reading.
MAX_TIMELINE_DIMENSIONS = 3  # With the shares, two rows of two figures.
METHOD_NAMES = {
    "cactus": "CACTUS regions",
    "categorical": "categorical mixture model",
    "clique": "CLIQUE regions",
    "clustream_horizon": "CluStream",
    "fuzzy": "fuzzy c-means",
    "hdbscan": "HDBSCAN",
    "kmeans": "k-means",
    "mafia": "MAFIA regions",
    "mixture": "mixture model",
    "rock": "ROCK",
    "stream": "STREAM",
    "subspace": "subspace regions",
    "ushapelet": "u-shapelets",
}


class SectionBuilder:
    def __init__(self, cursor: DuckDBPyConnection, sample: Sample, model: LoadedModel) -> None:
        self.cursor, self.sample, self.model = cursor, sample, model
        self.features, self.explanations = (
            read_features(cursor, sample, model),
            read_explanations(cursor, sample, model),
        )
        columns = [] if model.is_series else self.features  # The features of series serve only the map.
        self.profiles = Profiles(sample, columns)
        self.numeric_features = {each.name: each for each in columns if isinstance(each, NumericFeature)}
        self.is_basket = model.header.get("is_list", False) and not self.numeric_features
        self.formatter = RowFormatter(sample, columns, model.header.get("is_list", False) and not self.is_basket)
        self.by_size = sorted(model.cluster_numbers, key=lambda cluster: -sample.sizes[cluster])
        self.card_clusters = sorted(cluster for cluster in self.by_size[:MAX_CARDS] if sample.sizes[cluster])
        self.main_features = self.profiles.rank_features(self.by_size, MAX_FEATURE_COLUMNS)

    def build_variables(self) -> dict[str, Any]:
        cursor, sample, model = self.cursor, self.sample, self.model
        noun, (expression, expression_error) = "series" if model.is_series else "row", read_expression(cursor, model)
        timeline_features = self.profiles.rank_features(self.by_size, MAX_TIMELINE_DIMENSIONS)
        unassigned = sample.random.take_cluster(0, UNUSUAL_ROW_COUNT)
        return {
            "sample": sample,
            "model": model,
            "noun": noun,
            "cluster_count": len(self.by_size),
            "listed_clusters": sorted(self.by_size[:MAX_LISTED_CLUSTERS]),
            "explanations": self.explanations,
            "comparison": self._build_comparison(),
            "map": figures.render_map(sample, self.features, noun),
            "k_scores": figures.render_k_scores(cursor, model),
            "timelines": figures.render_timelines(cursor, sample, model, timeline_features),
            "cards": self._build_cards(),
            "unusual": self._build_unusual_series() if model.is_series else self._build_unusual_rows(),
            "key_name": sample.columns.identifier or "row",
            "step": series_charts.format_step(cursor, sample),
            "is_basket": self.is_basket,
            "unassigned": self.formatter.build_table(unassigned, _get_names(self.main_features)),
            "method": METHOD_NAMES.get(model.header["algorithm"], model.header["algorithm"]),
            "window": self._format_window(),
            "column_limit": MAX_LISTED_COLUMNS,
            "predicates": self._select_predicates(),
            "expression": expression,
            "expression_error": expression_error,
        }

    def _build_comparison(self) -> dict[str, Any] | None:
        """Returns each cluster's typical values, each with its score if it is a number."""
        values, scores = self.explanations.typical_values, self.profiles.scores
        features = [feature for feature in self.main_features if any(feature.name in each for each in values.values())]
        if not features or len(self.card_clusters) < 2:
            return None
        cells = {
            cluster: [
                (
                    self._format_typical(each.name, values[cluster].get(each.name)),
                    scores[each.name][cluster] if isinstance(each, NumericFeature) else 0,
                )
                for each in features
            ]
            for cluster in self.card_clusters
        }
        return {"names": _get_names(features), "cells": cells}

    def _build_cards(self) -> list[dict[str, Any]]:
        sample, clusters, cards = self.sample, self.card_clusters, []
        charts = (
            series_charts.build_cluster_charts(self.cursor, sample, self.model, clusters)
            if self.model.is_series
            else {}
        )
        rows = sample.typical if len(sample.typical.clusters) else sample.random  # Regions have no distances.
        for cluster in clusters:
            names = _get_names(self.profiles.rank_features([cluster], MAX_FEATURE_COLUMNS))
            table = self.formatter.build_table(rows.take_cluster(cluster, TYPICAL_ROW_COUNT), names)
            profile = self.profiles.build_rows(cluster)
            cards.append({"number": cluster, "profile": profile, "charts": charts.get(cluster), "rows": table})
        return cards

    def _build_unusual_rows(self) -> list[dict[str, Any]]:
        """Returns for each row its cluster, its key, its reasons and its other values."""
        rows, main_names = self.sample.unusual, _get_names(self.main_features)
        reason_lists = read_reasons(self.cursor, rows, self.model)
        reason_names = [reason["column_name"] for reasons in reason_lists for reason in reasons]
        table = self.formatter.build_table(rows, list(dict.fromkeys([*main_names, *reason_names])))
        records = []
        for cluster, (key, *texts), reasons in zip(rows.clusters.tolist(), table.rows, reason_lists, strict=True):
            cells = dict(zip(table.names[1:], texts, strict=True))
            for reason in reasons:
                reason["typical"] = self._format_typical(name := reason["column_name"], reason["typical"])
                if name in self.numeric_features:
                    reason["value"] = cells[name]
            explained = [reason["column_name"] for reason in reasons if not self.is_basket]
            others = {name: cells[name] for name in main_names if name not in explained}
            records.append({"cluster": cluster, "key": key, "reasons": reasons, "others": others})
        return records

    def _build_unusual_series(self) -> list[dict[str, Any]]:
        rows, records = series_charts.find_unusual_series(self.cursor, self.sample, self.model)
        keys = self.formatter.build_table(rows, []).rows
        return [record | {"key": key} for record, (key,) in zip(records, keys, strict=True)]

    def _format_typical(self, name: str, text: str | None) -> str | None:
        """Rounds a typical number as the profiles do, and gives a flag's mean as a share."""
        if not text or not re.match(NUMBER_PATTERN, text):
            return text
        if name in self.numeric_features:
            return self.profiles.format_value(self.numeric_features[name], float(text))
        is_flag = any(column["column_name"] == name and column["role"] == "numeric" for column in self.model.columns)
        return f"{format_share(float(text))} true" if is_flag and 0 <= float(text) <= 1 else text

    def _select_predicates(self) -> dict[int, str]:
        """Returns the predicates of the clusters that have a card, or none if they are too long for the page."""
        rules = self.explanations.rules
        predicates = {cluster: rules[cluster]["predicate"] for cluster in self.card_clusters if cluster in rules}
        return predicates if sum(map(len, predicates.values())) <= MAX_PREDICATES_LENGTH else {}

    def _format_window(self) -> str:
        """Returns the time range of a horizon model, or ""."""
        if "window_start" not in (table := self.model.table).column_names:
            return ""
        times = (format_values(normalize_array(table[name]))[0] for name in ("window_start", "window_end"))
        return " to ".join(str(time).removesuffix(" 00:00:00") for time in times)


def _get_names(features: list[Feature]) -> list[str]:
    return [feature.name for feature in features]
