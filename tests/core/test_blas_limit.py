"""The BLAS thread limit under calls that overlap in several threads."""

from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from hsiclean.core.parallel import create_thread_pool


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_limit_lasts_until_the_last_overlapping_pool_exits():
    # The limits are set in a thread that exits, because threadpoolctl lets one live thread at a time control OpenBLAS.
    with ThreadPoolExecutor(1) as executor:
        limiter = executor.submit(threadpool_limits, 2, "blas").result()
    first_pool, second_pool = create_thread_pool(1), create_thread_pool(1)
    try:
        with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
            first_thread.submit(first_pool.__enter__).result()
            second_thread.submit(second_pool.__enter__).result()
            first_thread.submit(first_pool.__exit__, None, None, None).result()
            assert second_thread.submit(get_blas_thread_counts).result() == {1}
            second_thread.submit(second_pool.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {2}
    finally:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(limiter.restore_original_limits).result()
