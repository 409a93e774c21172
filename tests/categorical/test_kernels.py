"""Compares each kernel with a brute-force reference implementation."""

from collections import Counter
from itertools import combinations, product

import numpy as np
import pyarrow as pa
import pytest

from duckclust.categorical import cactus_summaries, overlaps
from duckclust.categorical.cactus_full_space import CandidateSearch, is_maximal
from duckclust.categorical.cactus_summaries import PairCounts
from duckclust.categorical.code_lookup import CodeLookup, find_codes
from duckclust.categorical.encoding import MISSING, UNKNOWN, Domains, EncodedRows
from duckclust.categorical.jaccard import JaccardIndex
from duckclust.categorical.jobs.formatting import hash_texts
from duckclust.categorical.mixture import PartitionSearch
from duckclust.categorical.mixture_scoring import SIZE_WEIGHT, Mixture, MixtureClassifier
from duckclust.categorical.pair_counting import PairCounter
from duckclust.categorical.region_matching import MatchCounts, RegionMatcher, compute_match_bits
from duckclust.categorical.rock import NeighborGraph, build_dendrogram
from duckclust.categorical.stirr import make_nonlinear_update
from duckclust.core.hashing import hash_bytes
from duckclust.core.ragged import Ragged

parametrize_seeds = pytest.mark.parametrize("seed", range(3))
DOMAINS = Domains.from_sizes([3, 5, 2, 4])


def make_random_codes(rng, row_count=60, missing_fraction=0.1):
    codes = rng.integers(DOMAINS.offsets[:-1], DOMAINS.offsets[1:], (row_count, DOMAINS.column_count)).T
    return np.ascontiguousarray(np.where(rng.random(codes.shape) < missing_fraction, MISSING, codes), np.int32)


def to_ragged(sets):
    return Ragged.from_rows([np.array(sorted(items), np.int32) for items in sets])


def count_links(sets, theta, multiplicities=None):
    multiplicities = np.ones(len(sets)) if multiplicities is None else multiplicities
    return NeighborGraph(to_ragged(sets), multiplicities, 100, theta).count_links(np.arange(len(sets)))


def test_text_hash_depends_only_on_its_bytes():
    texts = ["a" * length + end for length in range(20) for end in ("", "b", "\0")]
    hashes = hash_texts(pa.array(texts)).tolist()
    assert len(set(hashes)) == len(texts)
    assert hashes == [hash_bytes(np.frombuffer(text.encode(), np.uint8)) for text in texts]
    assert hash_texts(pa.array(["x", None, *texts[::-1]])[1:]).tolist() == [0, *hashes[::-1]]


def test_lookup_separates_columns_and_resolves_collisions():
    hashes, domains = np.array([1, 3, 5, 3], np.uint64), Domains.from_sizes([3, 1])
    lookup = CodeLookup.from_hashes(hashes, domains, np.zeros(2, bool), np.empty((2, 0)))
    assert find_codes(lookup, np.empty((0, 0)), np.array([[5, 3, 0], [3, 5, 0]], np.uint64), 3).tolist() == [
        [2, 1, MISSING],
        [3, UNKNOWN, MISSING],
    ]


@pytest.mark.parametrize("row_count", [2, 6, 60], ids=["sparse", "mixed", "dense"])
def test_pair_counter_counts_each_pair_once(row_count):
    rows = EncodedRows(make_random_codes(np.random.default_rng(0), row_count), np.full(row_count, 2.0))
    first, second = (PairCounter(DOMAINS, 2 * row_count) for _ in range(2))
    first.add(rows.take_rows(np.arange(0, row_count, 2)))
    second.add(rows.take_rows(np.arange(1, row_count, 2)))
    first.merge(second)
    expected = Counter(pair for row in rows.codes.T for pair in combinations(row[row >= 0], 2))
    assert sorted(zip(*first.to_pair_counts(), strict=True)) == sorted((*pair, 2 * n) for pair, n in expected.items())


def test_overlaps_equal_the_matrix_product(monkeypatch):
    monkeypatch.setattr(overlaps, "WORDS_PER_TASK", 5000)
    rng = np.random.default_rng(0)
    masks, weights = rng.random((40, 200)) < 0.3, rng.integers(0, 1000, 200)
    assert (overlaps.count_overlaps(masks, weights) == (masks * weights) @ masks.T).all()


def test_descending_parts_form_the_stable_order(monkeypatch):
    monkeypatch.setattr(cactus_summaries, "PAIR_BLOCK_SIZE", 200)
    scores = np.random.default_rng(0).poisson(5, 3000).astype(float)
    order = np.concatenate([*cactus_summaries.iterate_descending(scores)])
    assert (order == np.argsort(-scores, kind="stable")).all()


def test_regions_match_rows_that_satisfy_every_condition():
    rng = np.random.default_rng(0)
    codes, regions = make_random_codes(rng), rng.random((150, DOMAINS.code_count)) < 0.4

    def is_match(region, row):
        return all(
            not region[DOMAINS.get_code_slice(j)].any() or (code >= 0 and region[code]) for j, code in enumerate(row)
        )

    matcher = RegionMatcher.from_masks(regions, DOMAINS)
    expected = np.array([[is_match(region, row) for region in regions] for row in codes.T])
    assert matcher.match_rows(codes).tolist() == expected.tolist()
    groups = MatchCounts(compute_match_bits(matcher, codes), np.ones(len(expected))).merge_duplicates()
    assert sorted(groups.counts) == sorted(np.unique(expected, axis=0, return_counts=True)[1])
    assert groups.compute_supports(150).tolist() == expected.sum(0).tolist()
    assert [groups.counts[groups.get_group_mask(i)].sum() for i in range(150)] == expected.sum(0).tolist()


@parametrize_seeds
def test_candidate_search_finds_every_maximal_biclique(seed):
    connected = np.random.default_rng(seed).random((6, 6)) < 0.6
    a, b = np.nonzero(connected)
    actual = CandidateSearch(PairCounts(a, b + 6, np.ones(len(a))), Domains.from_sizes([6, 6]), 6, 2).find_candidates()
    expected = set()
    for left in map(np.array, product([False, True], repeat=6)):
        right = connected[left].all(0)
        if left.sum() > 1 and right.sum() > 1 and (connected[:, right].all(1) == left).all():
            expected.add((*left, *right))
    assert expected and set(map(tuple, actual[is_maximal(actual)])) == expected


@parametrize_seeds
def test_jaccard_of_common_and_rare_items(seed):
    rng = np.random.default_rng(seed)
    sets = [set(rng.zipf(1.3, 6) % 100) for _ in range(120)]
    actual = np.vstack(
        JaccardIndex(to_ragged(sets), 100).map_similarity_blocks(to_ragged(sets), lambda _, block: block)
    )
    np.testing.assert_allclose(actual, [[len(p & q) / len(p | q) for q in sets] for p in sets], rtol=1e-6)


def test_links_of_the_papers_example():
    sets = [*combinations([1, 2, 3, 4, 5], 3), *combinations([1, 2, 6, 7], 3)]
    links = count_links(sets, 0.5)[sets.index((1, 2, 6))]
    assert (links[sets.index((1, 2, 7))], links[sets.index((1, 2, 3))]) == (5, 3)


def test_non_neighbors_can_be_linked():
    links = count_links([{1, 2}, {2, 3}, {3, 4}], 0.3)
    assert (links[0, 2], links[0, 1]) == (1, 0)


@parametrize_seeds
def test_multiplicities_give_the_same_links_as_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    sets, multiplicities = list(combinations(range(6), 3)), rng.integers(1, 4, 20)
    rows = np.repeat(np.arange(20), multiplicities)
    adjacency = np.array([[len({*sets[p]} & {*sets[q]}) >= 2 for q in rows] for p in rows]) & ~np.eye(
        len(rows), dtype=bool
    )
    paths = np.eye(20)[:, rows] @ adjacency
    off_diagonal = ~np.eye(20, dtype=bool)
    assert (count_links(sets, 0.5, multiplicities.astype(float))[off_diagonal] == (paths @ paths.T)[off_diagonal]).all()


@parametrize_seeds
def test_merges_are_ordered_by_goodness(seed):
    links = np.random.default_rng(seed).random((15, 15))
    links += links.T
    dendrogram, exponent = build_dendrogram(links.copy(), np.ones(15), 0.5), 1 + 2 / 3
    clusters, expected = [[node] for node in range(15)], []

    def compute_goodness(pair):
        p, q = map(len, pair)
        return links[np.ix_(*pair)].sum() / ((p + q) ** exponent - p**exponent - q**exponent)

    while len(clusters) > 1:
        best = max(combinations(clusters, 2), key=compute_goodness)
        expected.append(compute_goodness(best))
        clusters = [cluster for cluster in clusters if cluster not in best] + [best[0] + best[1]]
    np.testing.assert_allclose(dendrogram.goodness, expected)


@pytest.mark.parametrize(
    ("combine", "reference"),
    [("product", np.prod), ("sp", lambda w: np.cbrt((w**3).sum())), ("max", lambda w: w[np.abs(w).argmax()])],
)
def test_nonlinear_stirr_update_matches_reference(combine, reference):
    rng = np.random.default_rng(0)
    codes, basin = make_random_codes(rng, missing_fraction=0), rng.normal(size=DOMAINS.code_count)
    basin /= np.abs(basin).max()
    expected = np.zeros(DOMAINS.code_count)
    for row, column in product(codes.T, range(DOMAINS.column_count)):
        expected[row[column]] += reference(basin[np.delete(row, column)])
    np.testing.assert_allclose(make_nonlinear_update(EncodedRows(codes, np.ones(60)), combine, 3)(basin), expected)


@parametrize_seeds
def test_classifier_selects_the_most_likely_cluster(seed):
    rng = np.random.default_rng(seed)
    codes, probabilities, weights = make_random_codes(rng), rng.random((DOMAINS.code_count, 5)), rng.random(5)
    labels, distances = MixtureClassifier.from_mixture(Mixture(probabilities, weights)).classify_rows(codes)
    for row, label, distance in zip(codes.T, labels, distances, strict=True):
        logs = np.log(probabilities[row[row >= 0]])
        assert label == np.argmax(logs.sum(0) + SIZE_WEIGHT * np.log(weights))
        assert distance == pytest.approx(-logs[:, label].mean())


@parametrize_seeds
def test_each_merge_has_the_highest_evidence(seed):
    rng = np.random.default_rng(seed)
    codes = make_random_codes(rng)
    search = PartitionSearch.from_rows(EncodedRows(codes, rng.uniform(1, 3, codes.shape[1])), DOMAINS)
    labels = previous = np.arange(codes.shape[1]) % 6
    for merged_into in search.iterate_merges(labels):
        candidates = [np.where(previous == b, a, previous) for a, b in combinations(np.unique(previous), 2)]
        previous = merged_into[labels]
        assert search.compute_evidence(previous) == pytest.approx(max(map(search.compute_evidence, candidates)))
