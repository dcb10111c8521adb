"""Thread-parallel loops. Threads are joined before each call returns, so forking is safe."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from numbers import Integral

from marginboost.utils.errors import make_parameter_error


def resolve_n_threads(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`: None and -1 mean all cores, -2 all but one, and so on.

    The count is capped at the number of cores, because extra threads only add contention.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise make_parameter_error("n_jobs", "a nonzero integer", n_jobs)
    if n_jobs is not None and n_jobs > 0:
        return 1 if n_jobs == 1 else min(int(n_jobs), get_max_threads())
    core_count = _count_usable_cores()
    # joblib sets this in its worker processes to divide the cores among them.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal():
        core_count = min(core_count, int(limit))
    return max(1, core_count + 1 + (n_jobs or -1))


def get_max_threads() -> int:
    """Return the cap on threads. Tests patch it to check results with many threads."""
    return _count_usable_cores()


@cache
def _count_usable_cores() -> int:
    """Count the cores available to this process, respecting a container's CPU quota."""
    import joblib

    return int(joblib.cpu_count())


def map_in_order[Item, Result](
    task: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> Iterator[Result]:
    """Yield `task(item)` in the order of `items`, with a bounded number of pending results."""
    if n_threads == 1 or len(items) <= 1:
        yield from map(task, items)
        return
    pool = ThreadPoolExecutor(n_threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(task, item))
            if len(pending) > 2 * n_threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_for_each[Item](
    task: Callable[[Item], object], items: Sequence[Item], n_threads: int
) -> None:
    """Run `task` on every item and discard the results."""
    deque(map_in_order(task, items, n_threads), maxlen=0)


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, producing the next one on a background thread. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, items, None)
            yield item
