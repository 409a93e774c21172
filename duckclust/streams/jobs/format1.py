"""Migration of format 1 tables, which identified a row by the hash of its time and features only."""

from typing import Any

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.hashing import hash_points
from duckclust.core.parallel import split_range
from duckclust.core.row_history import SEGMENT_ROWS, TIME_ORDINAL, Digest, RowHistory, Segment, create_hash_pairs
from duckclust.streams.clock import Clock
from duckclust.streams.hierarchy import StreamHierarchy

MIN_SINGLETONS = 16  # A row occurs exactly once by chance with probability about 1/e at most; e^-16 is 1e-7.


def migrate_snapshot_state(
    ledger: dict[str, Any], state_blob: bytes, clock: Clock
) -> tuple[RowHistory, dict[str, Array]]:
    """Returns what `unpack_state` does for a current snapshot table."""
    offsets, newest = np.cumsum(ledger["state"]["sizes"])[:-1], ledger["newest"]
    cluster_words, latest, recent, sampled = np.split(np.frombuffer(state_blob, "<u8"), offsets)
    unrecorded_until = None
    if len(latest) < newest["rows"]:
        unrecorded_until = float(np.nextafter(newest["time"], np.inf))
    elif len(recent) < ledger["fitted_rows"]:
        unrecorded_until = newest["time"]
    # The lists overlap, and a row's multiplicity must come from only one of them.
    hashes = np.concatenate([recent[~np.isin(recent, latest)], latest])
    pairs = create_hash_pairs(np.concatenate([sampled[~np.isin(sampled, hashes)], hashes]))
    bounds = {TIME_ORDINAL: (float(clock.start_time), float(clock.latest_time))}
    history = RowHistory(
        segments=[Segment(pairs[rows], bounds) for rows in split_range(len(pairs), SEGMENT_ROWS)],
        batches=[(fingerprint, None) for fingerprint in ledger["batches"]],
        latest_time=newest["time"],
        latest_digest=Digest(newest["rows"], newest["checksum"]),
        unrecorded_until=unrecorded_until,
    )
    return history, {"micro_clusters": cluster_words.view("<f8")}


def migrate_stream_state(header: dict[str, Any], hierarchy: StreamHierarchy) -> tuple[RowHistory, dict[str, Array]]:
    """Returns what `unpack_state` does for a current STREAM model."""
    history = RowHistory(batches=[(fingerprint, None) for fingerprint in header["batches"]], latest_time=0)
    hashes = hash_points(hierarchy.levels[0].mean, hierarchy.seed)[0]
    # A small model retains every row. If some are equal, a new row that equals one is no sign of a repeat.
    if not hierarchy.scale.log_units.any() and len(np.unique(hashes)) == header["fitted_rows"]:
        history.segments.append(Segment(create_hash_pairs(hashes), {}))
        return history, {}
    return history, {"witnesses": np.array(header["witnesses"], np.uint64).reshape(-1, 2)}


def reject_witnessed_rows(witnesses: Array, batch_hashes: Array) -> None:
    """Looks for a STREAM model's witnesses in a batch: the 64 smallest hashes of its format 1 rows, with their counts.

    They cannot be part of the history, because dropping the rows that match would count the other repeats twice.
    """
    (hashes, multiplicities), batch_hashes = witnesses.T, np.sort(batch_hashes)
    match_counts = np.searchsorted(batch_hashes, hashes, "right") - np.searchsorted(batch_hashes, hashes)
    is_singleton = multiplicities == 1
    has_all = (match_counts >= multiplicities).all() and (match_counts[is_singleton] == 1).all()
    if (is_singleton.all() and match_counts.any()) or (is_singleton.sum() >= MIN_SINGLETONS and has_all):
        raise InputError(
            "the source repeats rows that were already counted in format 1, which recorded too few to drop them; "
            "filter it to its new rows, or pass repeats := 'absorb' to count all"
        )
