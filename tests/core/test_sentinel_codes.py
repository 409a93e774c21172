import numpy as np

from duckclust.core.sentinels import is_run_of_nines


def test_runs_of_nines_are_codes_as_doubles_and_as_floats():
    codes = np.array([99, -99.9, 999.99, -9999, 9_999_999])
    assert is_run_of_nines(codes).all() and is_run_of_nines(codes.astype(np.float32).astype(float)).all()
    assert not is_run_of_nines(np.array([0, 9, 9.9, 100, 989, 99.98, 1e7, 1e14, 1e300, np.inf, np.nan])).any()
