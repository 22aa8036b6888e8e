"""Working through items on threads or on a Dask cluster, in order and only a few at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, cast

from microtwin.interpreter import load_plugin
from microtwin.schema import UsageError
from microtwin.tools.common.cluster import Pool, dask_pool

Job = TypeVar("Job")
Item = TypeVar("Item")
Result = TypeVar("Result")
_kept = threading.local()


def map_in_order(
    function: Callable[[Job, Item], Result],
    job: Job,
    items: Iterable[Item],
    workers: int = 1,
    scheduler: str | None = None,
) -> Iterator[Result]:
    """Gives `function(job, item)` for each item. For Dask, all of these must pickle."""
    if workers < 1:
        raise UsageError(f"workers is {workers}, but must be at least 1")
    work = partial(function, job)
    with dask_pool(work, scheduler) if scheduler else _threads(work, workers) as (start, width):
        pending: deque[Callable[[], Result]] = deque()
        for item in items:
            pending.append(start(item))
            if len(pending) > 2 * width:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


def once_per_thread(key: str, plugins: Iterable[str], build: Callable[[], Result]) -> Result:
    """What a worker needs for the job with this key. It is kept until another job comes."""
    if getattr(_kept, "key", None) != key:
        for plugin in plugins:
            load_plugin(plugin)
        _kept.value, _kept.key = build(), key
    return cast(Result, _kept.value)


@contextmanager
def _threads(work: Callable[[Item], Result], workers: int) -> Iterator[Pool]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield lambda item: pool.submit(work, item).result, workers
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The caller may first have to stop them.
