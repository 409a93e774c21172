"""Reads and writes the model table, which has a row for each current class with its state, summary and history."""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, to_arrow
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.ragged import compute_offsets
from duckclust.core.row_history import RowHistory
from duckclust.execution.protocol import Table
from duckclust.fuzzy.class_summaries import ClassSummary
from duckclust.fuzzy.classes import ClassStructure, FuzzyClass
from duckclust.fuzzy.extents import Extent
from duckclust.fuzzy.jobs.counted_rows import serialize_counted_rows
from duckclust.fuzzy.jobs.history import History
from duckclust.models.centers import CenterModel
from duckclust.models.profiles import has_statistics
from duckclust.models.storage import FORMAT_VERSION, Model, build_model_table
from duckclust.models.summaries import copy_summaries, summarize_features


class FuzzyModel(CenterModel):
    def renumber_header(self, header: dict[str, Any], mapping: dict[int, int]) -> dict[str, Any]:
        """`cluster_align` cannot rewrite the `history` column, so the header maps its numbers until the next update.

        A class that has ended gets an unused number, so that it is not mistaken for a cluster of the other model.
        """
        used_numbers = np.unique(History.from_model(self.model).cluster).tolist()
        ended = [number for number in used_numbers if number not in mapping]
        mapping = mapping | {number: header["next_cluster"] + index for index, number in enumerate(ended)}
        pairs = header.get("history_numbers", zip(used_numbers, used_numbers, strict=True))
        return header | {
            "history_numbers": [[stored, mapping[current]] for stored, current in pairs],
            "next_cluster": header["next_cluster"] + len(ended),
        }


def read_structure(model: Model, history: History) -> ClassStructure:
    """Returns the classes of a model, in the order of its rows."""
    state = Model(model.header, model.get_column("state"))
    memory = Model(model.header, model.get_column("memory").flatten())
    features = ClusterFeatures(memory.get_floats("n"), memory.get_matrix("mean"), memory.get_matrix("scatter"))
    summary = ClassSummary(features, memory.get_floats("recent"))
    offsets = compute_offsets(get_list_lengths(model.get_column("memory")))
    classes = map(
        FuzzyClass,
        state.get_matrix("center"),
        state.get_matrix("position"),
        map(Extent, state.get_floats("radius"), state.get_floats("reach"), strict=True),
        (summary.select_features(slice(*offsets[c : c + 2])) for c in range(len(model.rows))),
        state.get_floats("weight"),
        state.get_floats("share"),
        model.get_integers("idle"),
        state.get_floats("missed"),
        np.isin(model.get_integers("cluster"), history.cluster[history.cycle == 0]),
        strict=True,
    )
    return ClassStructure(list(classes), model.header["settings"]["m"], np.array(model.header["deviations"]))


def build_fuzzy_table(
    header: dict[str, Any],
    structure: ClassStructure,
    latest: History,
    history: History,
    counted: RowHistory,
    summaries: Table,
) -> Table:
    """Returns the model table. `latest` has the last history entry of each class in `structure`."""
    classes, (features, recent_counts) = structure.classes, structure.summary
    state = {
        "center": structure.centers,
        "position": structure.positions,
        "weight": np.array([fuzzy_class.weight for fuzzy_class in classes], float),
        "share": structure.batch_fractions,
        "missed": np.array([fuzzy_class.missed_rows for fuzzy_class in classes], float),
        "radius": structure.radii,
        "reach": structure.outer_radii,
    }
    memory = {"n": features.n, "mean": features.mean, "scatter": features.scatter, "recent": recent_counts}
    # An eliminated or merged class has no row, so row 0 stores its entries.
    row_by_cluster = np.zeros(history.cluster.max() + 1, np.intp)
    row_by_cluster[latest.cluster] = np.arange(len(classes))
    entry_rows = row_by_cluster[history.cluster]
    entries = history.select_entries(np.argsort(entry_rows, kind="stable")).to_columns()
    record = serialize_counted_rows(counted)
    table = {
        "cluster": latest.cluster,
        "n": latest.row_count,
        "center": latest.center,
        "age": latest.age,
        "idle": np.array([fuzzy_class.idle_cycles for fuzzy_class in classes]),
        "state": state,
        "memory": build_list_array(
            to_arrow(memory), [len(fuzzy_class.summary.recent_counts) for fuzzy_class in classes]
        ),
        "history": build_list_array(to_arrow(entries), np.bincount(entry_rows)),
        "counted": _build_first_row_blob(record, len(classes)),
        **summaries,
    }
    # The record has its own checksum, which only an update verifies, so that predictions do not hash it.
    header = {
        **{key: value for key, value in header.items() if key != "history_numbers"},
        "format": FORMAT_VERSION,
        "deviations": structure.deviations,
        "counted_checksum": zlib.crc32(record),
    }
    if "precedence" in header:
        header["precedence"], order = latest.cluster, to_arrow(np.argsort(latest.cluster))
        table = {name: to_arrow(column).take(order) for name, column in table.items()}
    return build_model_table("fuzzy", header, table, unchecked_columns=["counted"])


def _build_first_row_blob(value: bytes, row_count: int) -> pa.Array:
    """Returns a BLOB column with `value` in row 0, and empty values in the other rows."""
    offsets = np.append(0, np.full(row_count, len(value), np.int64))
    return pa.Array.from_buffers(pa.large_binary(), row_count, [None, pa.py_buffer(offsets), pa.py_buffer(value)])


def copy_fuzzy_table(model: Model, history: History, counted: RowHistory) -> Table:
    """Returns a model, which must be sorted by precedence, in the current format and otherwise unchanged."""
    latest = history.select_latest_entries(model.get_integers("cluster"))
    structure = read_structure(model, history)
    summaries = (
        copy_summaries(model)
        if has_statistics(model)
        else summarize_features(model.header, latest.center, structure.summary.features)
    )
    return build_fuzzy_table(model.header, structure, latest, history, counted, summaries)
