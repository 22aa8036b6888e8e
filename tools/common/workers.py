"""Working through items on threads or on a Dask cluster, in order and only a few at a time."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from microtwin.interpreter import Interpreter, load_plugin
from microtwin.schema import Model, UsageError
from microtwin.tools.common.cluster import Pool, dask_pool
from microtwin.tools.common.setup import Setup

Item = TypeVar("Item")
Result = TypeVar("Result")
_kept = threading.local()


def map_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, scheduler: str | None
) -> Iterator[Result]:
    """Yield `work(item)` for each item. For Dask, all of these must pickle."""
    if workers < 1:
        raise UsageError(f"workers is {workers}, but must be at least 1")
    with dask_pool(work, scheduler) if scheduler else _threads(work, workers) as (start, width):
        pending: deque[Callable[[], Result]] = deque()
        for item in items:
            pending.append(start(item))
            if len(pending) > 2 * width:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


class WorkerModels:
    """A job's models, for which each thread or Dask worker builds its own interpreters once."""

    def __init__(self, models: Iterable[Model], setup: Setup) -> None:
        self._key, self._models, self._plugins = secrets.token_hex(8), list(models), setup.plugins
        self._settings: dict[str, Any] = {"target": setup.target, "limits": setup.limits}
        self._settings["arithmetic"] = setup.arithmetic or "tflm"

    def interpreters(self) -> list[Interpreter]:
        if getattr(_kept, "key", None) != self._key:
            for plugin in self._plugins:
                load_plugin(plugin)
            built = [Interpreter(model, **self._settings) for model in self._models]
            _kept.interpreters, _kept.key = built, self._key
        return list(_kept.interpreters)


@contextmanager
def _threads(work: Callable[[Item], Result], workers: int) -> Iterator[Pool]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield lambda item: pool.submit(work, item).result, workers
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The caller may first have to stop them.
