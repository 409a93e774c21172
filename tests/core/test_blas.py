from contextlib import ExitStack

from threadpoolctl import ThreadpoolController

from duckclust.core.blas import use_serial_blas


def test_last_of_overlapping_users_restores_the_thread_count():
    libraries = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in libraries.info()}

    with libraries.limit(limits=2), ExitStack() as first, ExitStack() as second:
        original_counts = get_thread_counts()
        first.enter_context(use_serial_blas())
        second.enter_context(use_serial_blas())
        first.close()
        assert 1 in get_thread_counts() or not original_counts
        second.close()
        assert get_thread_counts() == original_counts
