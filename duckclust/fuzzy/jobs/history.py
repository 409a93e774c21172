"""The entries of `fuzzy_history`."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.scaling import Scale
from duckclust.execution.call import find_name
from duckclust.fuzzy.merging import Trajectory
from duckclust.models.storage import Model

NO_FINGERPRINT = -1


class History(NamedTuple):
    """An entry for each class in each cycle, sorted by cycle and cluster."""

    cycle: Array
    cluster: Array
    event: Array  # An index into `update_cycle.EVENT_NAMES`.
    center: Array  # In the source's units.
    row_count: Array  # Over all cycles so far.
    age: Array
    new_row_count: Array
    has_drifted: Array
    batch_fingerprint: Array  # Of a batch that was counted in format 1, or else NO_FINGERPRINT.
    merged_into: Array  # A cluster, or NaN.

    @classmethod
    def from_model(cls, model: Model) -> History:
        entries = Model(model.header, model.get_column("history").flatten())
        has_merges = find_name("merged_into", entries.rows.type.names)  # Format 1 has none.
        history = cls(
            cycle=entries.get_integers("cycle"),
            cluster=entries.get_integers("cluster"),
            event=entries.get_integers("event"),
            center=entries.get_matrix("center"),
            row_count=entries.get_integers("n"),
            age=entries.get_integers("age"),
            new_row_count=entries.get_integers("n_new"),
            has_drifted=entries.get_floats("drifted") > 0,
            batch_fingerprint=entries.get_integers("batch"),
            merged_into=entries.get_floats("merged_into") if has_merges else np.full(len(entries.rows), np.nan),
        )
        if "history_numbers" in model.header:
            stored, current = np.array(model.header["history_numbers"]).T
            numbers = np.bincount(stored, current)
            is_merged, merged_into = ~np.isnan(history.merged_into), history.merged_into.copy()
            merged_into[is_merged] = numbers[merged_into[is_merged].astype(np.intp)]
            history = history._replace(cluster=numbers[history.cluster].astype(np.int64), merged_into=merged_into)
        return history.select_entries(np.lexsort([history.cluster, history.cycle]))

    def to_columns(self) -> dict[str, Array]:
        """Returns the fields under their stored names."""
        return {
            "cycle": self.cycle,
            "cluster": self.cluster,
            "event": self.event,
            "center": self.center,
            "n": self.row_count,
            "age": self.age,
            "n_new": self.new_row_count,
            "drifted": self.has_drifted,
            "batch": self.batch_fingerprint,
            "merged_into": self.merged_into,
        }

    def select_entries(self, indices: Array) -> History:
        return History(*(column[indices] for column in self))

    def select_latest_entries(self, clusters: Array) -> History:
        """Returns the entry of each of `clusters`, in their order."""
        latest = self.select_entries(self.cycle == self.cycle[-1])
        return latest.select_entries(np.searchsorted(latest.cluster, clusters))

    def get_trajectories(self, clusters: Array, scale: Scale) -> list[Trajectory]:
        order = np.argsort(self.cluster, kind="stable")
        centers, row_counts = scale.transform(self.center[order]), self.new_row_count[order]
        starts, stops = np.searchsorted(self.cluster[order], [clusters, clusters + 1])
        return [Trajectory(centers[part], row_counts[part]) for part in map(slice, starts, stops, strict=True)]

    def concatenate_entries(self, later: History) -> History:
        later = later.select_entries(np.argsort(later.cluster))
        return History(*map(np.concatenate, zip(self, later, strict=True)))
