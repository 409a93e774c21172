"""The job of `cluster_align`, which renumbers a model by optimal assignment."""

from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
lazy from scipy.optimize import linear_sum_assignment  # Slow to import.

from duckclust.arrow.conversion import to_arrow
from duckclust.core import Array, InputError
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.models.prediction import Labeler, load_label_predictor
from duckclust.models.storage import Model, format_header, read_model

MAX_CLUSTER_PAIRS = 4_000_000  # 32 MB of counts for each thread, and about a second for the assignment.


class _ContingencyReducer:
    """Counts the rows of each pair of clusters. Index 0 is for the rows without a label."""

    def __init__(self, labelers: list[Labeler], models: list[Model]) -> None:
        self.labelers, self.positions = labelers, [model.index_clusters() + 1 for model in models]
        self.counts = np.zeros([len(model.rows) + 1 for model in models], np.int64)

    def add(self, rows: pa.StructArray) -> None:
        first, second = (
            positions[label_rows(rows).cluster]
            for label_rows, positions in zip(self.labelers, self.positions, strict=True)
        )
        np.add.at(self.counts.ravel(), first * self.counts.shape[1] + second, 1)

    def merge(self, other: Self) -> None:
        self.counts += other.counts


def align_model(call: Call) -> Job[Table | None]:
    """Returns each cluster's old and new number, and the new header. The macro applies them to the model's rows."""
    model, previous = (_read_argument(call, name) for name in ("model", "previous"))
    if model is None:
        return None
    predictor, numbers = load_label_predictor(model), model.get_integers("cluster")
    previous_numbers, new_numbers, next_number = np.empty(0, np.int64), numbers.copy(), _get_next_number(model)
    if previous is not None:
        previous_predictor = load_label_predictor(previous)
        previous_numbers, next_number = previous.get_integers("cluster"), _get_next_number(previous)
        if len(numbers) * len(previous_numbers) > MAX_CLUSTER_PAIRS:
            raise InputError(
                f"the models have {len(numbers)} and {len(previous_numbers)} clusters, and the limit for their "
                f"product is {MAX_CLUSTER_PAIRS:,}; fit with a lower k"
            )
        call.require_rows()
        labelers = [predictor.create_labeler(call), previous_predictor.create_labeler(call)]
        call.used_columns = {call.resolve_column(name) for part in (model, previous) for name in part.header["columns"]}
        reducer = yield from scan_batches(partial(_ContingencyReducer, labelers, [model, previous]))
        new_numbers = _match_clusters(reducer.counts[1:, 1:], numbers, previous_numbers)
        unmatched = np.flatnonzero(new_numbers == 0)
        new_numbers[unmatched] = next_number + np.arange(len(unmatched))
        next_number += len(unmatched)

    header = dict(model.header)
    if (new_numbers != numbers).any() or next_number > _get_next_number(model):
        mapping = dict(zip(numbers.tolist(), new_numbers.tolist(), strict=True))
        header |= {
            "precedence": [mapping[number] for number in model.sort_by_precedence().get_integers("cluster").tolist()],
            "next_cluster": next_number,
        }
        if hasattr(predictor, "renumber_header"):
            header = predictor.renumber_header(header, mapping)
    return {"old": numbers, "new": new_numbers, "model": [_sign_header(header, model, new_numbers)] * len(numbers)}


def _read_argument(call: Call, name: str) -> Model | None:
    try:
        model = read_model(call.payload.field(name).flatten())
    except InputError as error:
        raise InputError(f"in the argument {name}, {error}") from None
    return model and model.sort_by("cluster")


def _get_next_number(model: Model) -> int:
    """Returns the lowest number above all that the model, or one that it was aligned with, has used."""
    return max(model.header.get("next_cluster", 1), int(model.get_integers("cluster").max()) + 1)


def _match_clusters(counts: Array, numbers: Array, previous_numbers: Array) -> Array:
    """Returns each cluster's match in `previous_numbers`, or 0. Among optimal assignments, it changes the fewest."""
    keeps_number = (numbers[:, None] == previous_numbers) & (counts > 0)
    rows, columns = linear_sum_assignment(counts * (len(numbers) + 1) + keeps_number, maximize=True)
    matches = np.zeros(len(numbers), np.int64)
    matches[rows] = previous_numbers[columns] * (counts[rows, columns] > 0)
    return matches


def _sign_header(header: dict[str, Any], model: Model, new_numbers: Array) -> str:
    names = header["table"]["columns"]
    columns = [to_arrow(new_numbers) if name == "cluster" else model.get_column(name) for name in names]
    return format_header(header, columns)
