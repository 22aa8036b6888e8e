"""Sending work to a Dask cluster, and failing where Dask itself would wait for ever."""

import asyncio
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from microtwin.schema import Location, MicrotwinError, UsageError

Pool = tuple[Callable[[Any], Callable[[], Any]], int]
"""A function that submits an item and returns one to wait with, and the number of threads."""

_CONNECT_SECONDS = 10
_PATIENCE_SECONDS = 30
_LOOK_EVERY_SECONDS = 1


@contextmanager
def dask_pool(work: Callable[[Any], Any], address: str) -> Iterator[Pool]:
    try:
        import distributed
    except ImportError:
        fix = "Install it with: pip install distributed"
        raise UsageError("Dask is not installed", fix=fix) from None
    where = Location(f"the Dask cluster at {address}")
    try:
        with warnings.catch_warnings(action="ignore"):  # Of versions, which we check ourselves.
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot be reached: {error}", where) from None

    def wait(future: Any) -> Any:
        while True:
            try:
                return future.result(_LOOK_EVERY_SECONDS)
            except distributed.KilledWorker:
                raise UsageError("its workers die on this work; see their logs", where) from None
            except (OSError, CancelledError) as error:
                if future.status == "error":  # The work itself raised it.
                    raise
                if not isinstance(error, TimeoutError):
                    raise UsageError(f"has gone, or dropped the work: {error}", where) from None
            watch.look()

    try:
        watch = _Watch(client, where)
        if not (threads := watch.look()):
            raise UsageError("has no workers", where)
        # As a task's result, the work is sent to each worker once and survives the loss of any.
        # Inside a function, neither it nor an item is searched by Dask for tasks.
        shared = client.submit(lambda: work, pure=False)

        def start(item: Any) -> Callable[[], Any]:
            return partial(wait, client.submit(lambda do: do(item), shared, pure=False))

        yield start, threads
    except Exception as error:  # Dask has no one class for a client that lost its scheduler.
        if client.status == "running" or isinstance(error, MicrotwinError):
            raise
        raise UsageError(f"has gone: {error}", where) from None
    finally:
        client.close(_CONNECT_SECONDS)


class _Watch:
    """Checks each worker as it appears, and gives up on a cluster that has lost them all."""

    def __init__(self, client: Any, where: Location) -> None:
        self._client, self._where = client, where
        self._checked: set[str] = set()
        self._last_alive = time.monotonic()

    def look(self) -> int:
        """Check any new workers, and return the number of threads."""
        threads = self._ask(self._client.nthreads)
        if not self._checked >= set(threads):
            # This is answered without running code of ours, which another Python would crash on.
            versions = self._ask(partial(self._client.get_versions, packages=["microtwin"]))
            machines = {f"the worker {name}": found for name, found in versions["workers"].items()}
            for machine, found in (machines | {"the scheduler": versions["scheduler"]}).items():
                theirs, ours = _software(found), _software(versions["client"])
                if theirs != ours:
                    message = f"{machine} has {theirs}, but this computer has {ours}"
                    raise UsageError(message, self._where, "Install the same on all of them")
            self._checked |= set(threads)
        if threads:
            self._last_alive = time.monotonic()
        elif time.monotonic() - self._last_alive > _PATIENCE_SECONDS:
            message = f"has lost all its workers, and none came back in {_PATIENCE_SECONDS} s"
            raise UsageError(message, self._where)
        return int(sum(threads.values()))

    def _ask(self, question: Callable[[], Any]) -> Any:
        async def answer() -> Any:
            return await asyncio.wait_for(question(), _PATIENCE_SECONDS)

        try:
            return self._client.sync(answer)
        except (OSError, RuntimeError, AttributeError):  # A closed client has no scheduler.
            message = f"has gone, or gave no answer in {_PATIENCE_SECONDS} s"
            raise UsageError(message, self._where) from None


def _software(versions: Any) -> str:
    python, ours = versions["packages"]["python"].split(".")[:2], versions["packages"]["microtwin"]
    return f"Python {'.'.join(python)} and {f'microtwin {ours}' if ours else 'no microtwin'}"
