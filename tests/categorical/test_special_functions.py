import numpy as np
import pytest
from scipy import special

from duckclust.categorical.special_functions import compute_log_gamma, compute_normal_quantiles, multiply_by_log

VALUES = np.array([[0, 1e-300, 0.5], [1, 2, 3.25], [171.5, 1e6, 1e15]])


@pytest.mark.parametrize("values", [VALUES, VALUES.T, VALUES[::2, 1], np.arange(4), 2.5])
def test_log_gamma_equals_scipy(values):
    np.testing.assert_allclose(compute_log_gamma(values), special.gammaln(values), rtol=1e-14, strict=True)


def test_multiply_by_log_equals_scipy():
    np.testing.assert_allclose(multiply_by_log(VALUES), special.xlogy(VALUES, VALUES), rtol=1e-14)


@pytest.mark.parametrize("count", [0, 1, 2, 1001])
def test_normal_quantiles_equal_scipy(count):
    expected = special.ndtri((np.arange(count) + 0.5) / count)
    np.testing.assert_allclose(compute_normal_quantiles(count), expected, rtol=1e-13, strict=True)
