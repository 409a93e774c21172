"""Synthetic data sets with known clusters."""

import numpy as np
import pyarrow as pa

from tests.support import create_table


def create_vector_table(con, name, points, ids=None):
    vectors = pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(points).ravel(), points.shape[1])
    create_table(con, name, {"id": np.arange(len(points)) if ids is None else ids, "vec": vectors})


def create_column_table(con, name, points):
    create_table(con, name, {f"x{j + 1}": np.ascontiguousarray(values) for j, values in enumerate(points.T)})


def generate_boxes(row_count, width, *boxes, seed=0):
    """Returns uniform points. Each box (rows, 1-based positions, low, side length) bounds the next rows."""
    points, start = np.random.default_rng(seed).random((row_count, width)), 0
    for box_rows, positions, low, side_length in boxes:
        block = np.ix_(range(start, start + box_rows), np.array(positions) - 1)
        points[block], start = low + points[block] * side_length, start + box_rows
    return points


def generate_two_boxes(row_count=20_000, shift=0.0):
    box_rows = row_count * 3 // 10
    return generate_boxes(
        row_count, 10, (box_rows, [2, 5, 8], 0.2 + shift, 0.1), (box_rows, [3, 5, 9, 10], 0.6 + shift, 0.1)
    )


def generate_embeddings(row_count, width=64, seed=0):
    """Returns float32 vectors around 60 overlapping topics, with a common mean and unequal lengths."""
    random = np.random.default_rng(seed)
    topics = random.normal(size=(60, width)) * 0.6 + 0.3
    points = topics[random.integers(len(topics), size=row_count)] + random.normal(size=(row_count, width))
    return (points * random.uniform(0.8, 1.2, (row_count, 1))).astype(np.float32)
