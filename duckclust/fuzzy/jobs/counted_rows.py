"""Applies the shared rule for row identity to fuzzy models, and stores its record."""

import json
import zlib
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import pyarrow as pa

from duckclust.core import Array, InputError
from duckclust.core.row_history import RowHistory
from duckclust.core.row_matching import MIN_ROWS_FOR_FEATURE_RETRY, Policy
from duckclust.execution.call import Call, find_name
from duckclust.execution.protocol import Job, ScanRequest
from duckclust.execution.sampling import Sample
from duckclust.features.encoder import FeatureEncoder
from duckclust.features.row_identity import NewRows, RowIdentity, scan_new_rows
from duckclust.features.vectors import hash_usable_points
from duckclust.fuzzy.jobs.history import History
from duckclust.models.storage import Model, create_corruption_error

FINGERPRINT_MODULUS = 2**52  # Format 1 stored the sum of a batch's feature hashes, modulo this.


class NewBatch(NamedTuple):
    sample: Sample  # Of the rows that the model has not yet counted.
    rows: NewRows[Any]


def create_row_identity(call: Call, encoder: FeatureEncoder) -> RowIdentity:
    return RowIdentity.from_call(call, encoder.vectors.columns, partial(_hash_features, encoder))


def _hash_features(encoder: FeatureEncoder, rows: pa.StructArray) -> tuple[Array, Array, None]:
    return *hash_usable_points(encoder.vectors.view_points(rows), 0, encoder.uses_incomplete_rows), None


def sample_new_rows(
    call: Call, encoder: FeatureEncoder, sampling: Job[Sample], counted: RowHistory, history: History, policy: Policy
) -> Job[NewBatch | None]:
    """Runs `sampling` on the rows that are not in `counted`. Returns None for a retry, or if no usable row is new."""
    identity, first_scan = create_row_identity(call, encoder), cast(ScanRequest, next(sampling))
    rows = yield from scan_new_rows(call, identity, first_scan.create_reducer, counted, policy, "repeats")
    if rows is None:
        return None
    sample = yield from rows.restrict_scans(_resume_job(sampling, rows.reducer))
    digests = rows.history.batches[-1]
    fingerprint = rows.format1_checksum % FINGERPRINT_MODULUS
    if policy != "absorb" and sample.used_count and fingerprint in history.batch_fingerprint:
        if policy == "auto" and sample.used_count < MIN_ROWS_FOR_FEATURE_RETRY:
            raise InputError(
                "the source has the features of a batch that was counted in format 1, which stored no other columns; "
                "if it was delivered again, pass repeats := 'skip'; if it is new, pass repeats := 'absorb'"
            )
        return None
    # The shared rule keeps only the latest digests, but a retry of any cycle must be recognized.
    batches = [*counted.with_schema(identity.schema).batches, digests]
    return (
        NewBatch(sample, rows._replace(history=replace(rows.history, batches=batches))) if sample.used_count else None
    )


def _resume_job[T](job: Job[T], response: Any) -> Job[T]:
    """Runs the rest of a job whose pending request has this response."""
    try:
        while True:
            response = yield job.send(response)
    except StopIteration as stop:
        return stop.value


def serialize_counted_rows(counted: RowHistory) -> bytes:
    stored, hashes = counted.serialize()
    return json.dumps(stored, separators=(",", ":")).encode() + b"\n" + hashes


def read_counted_rows(model: Model) -> RowHistory:
    """Returns the record of a model, which must be sorted by precedence."""
    if "counted_checksum" not in model.header:  # Format 1.
        return RowHistory()
    record = model.get_column("counted")[0].as_py() if find_name("counted", model.rows.type.names) else None
    if not isinstance(record, bytes) or zlib.crc32(record) != model.header["counted_checksum"]:
        raise create_corruption_error('its column "counted" was edited or removed')
    text, _, hashes = record.partition(b"\n")
    return RowHistory.deserialize(json.loads(text), hashes)
