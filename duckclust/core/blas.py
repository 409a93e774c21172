"""Keeps numpy's matrix products on the calling thread."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np  # noqa: F401  Loads the BLAS library before threadpoolctl searches for it.
from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)
_lock, _limit = threading.Lock(), ExitStack()
_user_count = 0


@contextmanager
def use_serial_blas() -> Iterator[None]:
    """Limits BLAS to one thread. Its own threads ignore DuckDB's `threads`, and spin on the cores that kernels need.

    The limit is process-wide, so the last of several overlapping users restores it.
    """
    global _user_count
    with _lock:
        if not _user_count:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _limit.close()
