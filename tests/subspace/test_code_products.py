"""The 8-bit products against integer arithmetic, with this CPU's instructions and with the portable ones."""

import numba
import numpy as np
import pytest

from duckclust.subspace.search import code_products
from duckclust.subspace.search.code_layout import QueryCodes
from duckclust.subspace.search.code_products import LEAF_SIZE, MAX_ROW_CODE, compute_code_step, compute_tile_products


@pytest.mark.parametrize("has_avx2", sorted({False, code_products.HAS_AVX2}))
def test_products_are_exact_at_the_limits_of_the_codes(monkeypatch, has_avx2):
    monkeypatch.setattr(code_products, "HAS_AVX2", has_avx2)
    multiply = numba.njit(
        lambda codes, width, rows, words, sums: compute_tile_products(codes, 0, width // 2, rows, words, sums)
    )
    random = np.random.default_rng(0)
    for width, row_count in [(2, 32), (128, 5), (130, 16), (700, 17), (384, 32)]:
        # Parallel and opposite vectors have the largest sums, and two large neighbors the largest pair.
        extremes = [np.ones(width), -np.ones(width), np.arange(width) < 2, random.normal(size=width)]
        vectors = np.vstack([extremes, random.normal(size=(row_count - 4, width))]).astype(np.float32)
        queries = QueryCodes.from_vectors(vectors[:4])
        query_codes = np.rint(vectors[:4] * (1 / queries.bounds[:, :1]).astype(np.float32))
        row_codes = np.array([np.rint(vector / compute_code_step(vector, float(MAX_ROW_CODE))) for vector in vectors])
        pairs = (row_codes + 128).astype(np.uint8).view(np.uint16)
        sums = np.zeros((4, LEAF_SIZE), np.float32)
        multiply(np.pad(pairs.T.ravel(), (0, LEAF_SIZE)), width, row_count, tuple(queries.words), sums)
        assert sums[:, :row_count].tolist() == (query_codes.astype(int) @ row_codes.astype(int).T).tolist()
