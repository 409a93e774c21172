import platform

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duckclust.core.ragged import Ragged
from duckclust.ushapelets.decision_tree import find_best_thresholds
from duckclust.ushapelets.distances import OUTPUT_TOLERANCE, ZERO_TOLERANCE, find_best_matches
from duckclust.ushapelets.exact_distance import find_rowwise_matches
from duckclust.ushapelets.features import (
    COMPRESSION_OFFSET,
    DEVIATION_EPSILON,
    FEATURES_PER_SHAPELET,
    SeriesView,
    ShapeletBank,
    ShapeletGroup,
)
from duckclust.ushapelets.gap_score import find_best_splits
from duckclust.ushapelets.series_set import SeriesSet
from duckclust.ushapelets.sush import compute_sax_words
from tests.support import run_python
from tests.ushapelets import reference

seeds = st.integers(0, 2**32)


def generate_edge_case_series(rng, length):
    """Returns a series with a random subset of: a constant run, a spike, a gap, a large offset and an extreme scale."""
    values = rng.normal(size=length).cumsum() if rng.random() < 0.5 else rng.integers(3, size=length) * 0.1
    if length and rng.random() < 0.3:
        start = rng.integers(length)
        values[start : start + rng.integers(1, length + 1)] = 0.1
    if length and rng.random() < 0.2:
        values[rng.integers(length)] = rng.choice([1e7, np.nan, np.inf])
    return (values + rng.choice([0, 0, 1e8])) * rng.choice([1, 1, 1e-150, 1e150])


def generate_shapelets(rng, series, count):
    shapelets = []
    for _ in range(count):
        source = series[rng.integers(len(series))]
        start = rng.integers(len(source) + 1)
        shapelets.append(
            source[start : start + rng.integers(1, 150)]
            if rng.random() < 0.6
            else generate_edge_case_series(rng, rng.integers(60))
        )
    return shapelets


@given(seeds, st.sampled_from([12, 70, 170]))
def test_distance_matrix_equals_reference(seed, max_length):
    rng = np.random.default_rng(seed)
    series = [
        generate_edge_case_series(rng, rng.integers(max_length))
        for _ in range(rng.integers(1, 20 if max_length < 100 else 5))
    ]
    shapelets = generate_shapelets(rng, series, 3)
    expected = np.array([[reference.compute_sdist(shapelet, values) for values in series] for shapelet in shapelets])
    exact = find_best_matches(Ragged.from_rows(shapelets), Ragged.from_rows(series), ZERO_TOLERANCE)
    np.testing.assert_allclose(exact.distances, expected, atol=1e-7)
    np.testing.assert_allclose(
        find_best_matches(Ragged.from_rows(shapelets), Ragged.from_rows(series), OUTPUT_TOLERANCE).distances,
        expected,
        atol=1e-4,
    )
    distances, starts = find_rowwise_matches(Ragged.from_rows([shapelets[0]] * len(series)), Ragged.from_rows(series))
    np.testing.assert_allclose(distances, expected[0], atol=1e-7)
    is_valid = ~np.isnan(distances)
    assert starts[is_valid].tolist() == exact.starts[0, is_valid].tolist()


@pytest.mark.parametrize("length", [255, 256, 275, 500, 1024, 1030, 2100])
def test_distances_equal_reference_at_each_fft_size(length):
    rng = np.random.default_rng(length)
    series = [rng.normal(size=length).cumsum(), rng.normal(size=length)]
    shapelets = [series[0][-length // 2 :], series[1][: length // 5], rng.normal(size=40)]
    expected = [[reference.compute_sdist(shapelet, values) for values in series] for shapelet in shapelets]
    np.testing.assert_allclose(
        find_best_matches(Ragged.from_rows(shapelets), Ragged.from_rows(series), OUTPUT_TOLERANCE).distances,
        expected,
        atol=1e-4,
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU names are x86-64")
@pytest.mark.parametrize(
    ("cpu", "features", "instruction"),
    [("haswell", "+avx,+avx2,+fma", r"vfmadd\d+ps.*ymm"), ("generic", "", r"mulps.*xmm")],
)
def test_kernel_is_correct_and_vectorized_without_avx512(cpu, features, instruction, tmp_path):
    script = """
        import re, sys, numpy as np
        from duckclust.core.ragged import Ragged
        from duckclust.ushapelets import distances, dot_products
        from tests.ushapelets import reference
        series = list(np.random.default_rng(0).normal(size=(19, 140)).cumsum(1))
        shapelets = [series[0][5:14], series[1][:12], series[2][20:80], series[3][:70]]
        arguments = Ragged.from_rows(shapelets), Ragged.from_rows(series), distances.OUTPUT_TOLERANCE
        actual = distances.find_best_matches(*arguments).distances
        expected = [[reference.compute_sdist(shapelet, row) for row in series] for shapelet in shapelets]
        print(np.abs(actual - expected).max())
        callee = dot_products.compute_direct_dot_products
        callee.compile(*callee._callee.signatures)  # So far, only its caller has machine code.
        codes = [*callee.inspect_asm().values(), *distances._match_rows.inspect_asm().values()]
        print(min(len(re.findall(sys.argv[1], code)) for code in codes), "".join(codes).count("zmm"))
    """
    output = run_python(
        script, instruction, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path)
    )
    error, vector_products, wide_registers = map(float, output.split())
    assert error < 1e-4
    assert vector_products >= 12
    assert wide_registers == 0


def test_gap_equals_known_example():
    splits = find_best_splits(np.array([[0, 0.1, 0.2, 0.9, 1.0, 1.1]]), 0.2)
    np.testing.assert_allclose(np.ravel(splits), [0.7367, 0.55, 0.1816, 3, 3], atol=1e-4)


@given(seeds, st.integers(1, 40), st.sampled_from([0, 0.2, 0.6]))
def test_gap_equals_reference(seed, count, balance):
    distances = np.random.default_rng(seed).random(count).round(seed % 3 + 1)
    assert find_best_splits(distances[None], balance).gap[0] == pytest.approx(
        reference.find_best_split(distances, balance)[0], abs=1e-7
    )


@given(seeds)
def test_best_threshold_maximizes_gini_decrease(seed):
    rng = np.random.default_rng(seed)
    distances, labels = np.sort(rng.permutation(100)[:30]) / 100, rng.integers(3, size=30)

    def compute_impurity(subset):
        return len(subset) - (np.bincount(subset) ** 2).sum() / len(subset)

    decreases = [
        compute_impurity(labels) - compute_impurity(labels[:index]) - compute_impurity(labels[index:])
        for index in range(1, 30)
    ]
    shuffled = rng.permutation(30)
    gain = find_best_thresholds(distances[None, shuffled], labels[shuffled], np.ones(3))[0, 0]
    assert gain == pytest.approx((decreases * (1 + 0.1 * np.diff(distances))).max())


@given(seeds, st.integers(3, 50))
def test_sax_word_has_a_symbol_for_each_segment_mean(seed, length):
    window = reference.z_normalize(np.random.default_rng(seed).normal(size=length))
    segments = min(16, length)
    means = window.repeat(segments).reshape(segments, length).mean(1)
    symbols = [sum(mean >= boundary for boundary in (-0.67, 0, 0.67)) for mean in means]
    assert compute_sax_words(window[None])[0] == sum(int(symbol) * 4**index for index, symbol in enumerate(symbols))


def compute_reference_features(view, shapelet, height, series):
    means = np.convolve(series - np.nanmean(series), np.ones(view.stride) / view.stride, "valid")
    smoothed = means[view.stride :] - means[: -view.stride] if view.difference_order else means
    smoothed = smoothed / np.sqrt(np.nanmean(smoothed**2))
    starts = range(0, len(series) - view.span + 1, max(view.stride // 3, 1))
    windows = np.array([smoothed[start :: view.stride][: view.point_count] for start in starts])
    windows = windows[~np.isnan(windows).any(1)]
    if not len(windows):
        return [np.nan] * FEATURES_PER_SHAPELET
    dot_products, deviations = windows @ shapelet / view.point_count, windows.std(1)
    correlations = dot_products / (deviations + DEVIATION_EPSILON)
    similarities = 2 * height * dot_products / (deviations**2 + height**2 + DEVIATION_EPSILON**2)
    distance, height_distance = (np.sqrt(2 - 2 * values.max()) for values in (correlations, similarities))
    occurrence = np.sqrt(np.mean(correlations.clip(0) ** 4))
    match_height = deviations[correlations.argmax()]
    return [
        (distance + COMPRESSION_OFFSET) ** 0.25,
        (height_distance + COMPRESSION_OFFSET) ** 0.25,
        occurrence,
        (match_height + COMPRESSION_OFFSET) ** 0.25,
    ]


@given(seeds, st.integers(1, 7), st.integers(0, 1), st.integers(5, 9))
def test_features_equal_reference(seed, stride, difference_order, point_count):
    rng = np.random.default_rng(seed)
    view = SeriesView(0, stride, difference_order, point_count)
    series = [rng.normal(size=rng.integers(70, 120)).cumsum() for _ in range(18)]
    series[0][35] = np.nan
    shapelets, heights = (
        np.array([reference.z_normalize(rng.normal(size=point_count)) for _ in range(3)]),
        rng.random(3),
    )
    actual = ShapeletBank([ShapeletGroup(view, shapelets, heights)]).compute_features(
        SeriesSet([Ragged.from_rows(series)])
    )
    expected = [
        np.ravel([compute_reference_features(view, *pair, values) for pair in zip(shapelets, heights, strict=True)])
        for values in series
    ]
    np.testing.assert_allclose(actual, expected, atol=2e-3)
