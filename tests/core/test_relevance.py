import numpy as np

from duckclust.core.relevance import find_noise_columns


def test_weakly_correlated_column_is_not_noise_and_independent_one_is():
    flags = []
    for seed in range(40):
        factor, close, weak, independent = np.random.default_rng(seed).normal(size=(4, 200))
        flags.append(find_noise_columns([factor, factor + close / 2, factor + 2.5 * weak, independent]))
    rates = np.mean(flags, axis=0)
    assert rates[:3].max() <= 0.05
    assert rates[3] >= 0.95
