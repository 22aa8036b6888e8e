"""Scoring shards on threads or on a Dask cluster, in order and only a few at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from microtwin.schema import UsageError
from microtwin.tools.evaluation.scoring import Job, Scored, score_shard
from microtwin.tools.evaluation.shards import Shard

Pool = tuple[Callable[[Shard], Any], int]
"""What starts a shard and gives its future, and how many it can work on at once."""

_CONNECT_SECONDS = 10


@contextmanager
def _threads(job: Job, workers: int) -> Iterator[Pool]:
    with ThreadPoolExecutor(workers) as pool:
        yield lambda shard: pool.submit(score_shard, job, shard), workers


@contextmanager
def _cluster(job: Job, address: str) -> Iterator[Pool]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(
            "Dask is not installed", fix="Install it with: pip install distributed"
        ) from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None
    with client:
        if not (threads := sum(client.nthreads().values())):
            raise UsageError(f"the Dask scheduler at {address!r} has no workers")
        # As a task's result, the job is sent to each worker once and survives the loss of any.
        shared = client.submit(lambda: job, key=f"microtwin-{job.key}")
        yield (
            lambda shard: client.submit(lambda j: score_shard(j, shard), shared, pure=False),
            threads,
        )


def score_all(
    job: Job, shards: Iterable[Shard], workers: int, scheduler: str | None
) -> Iterator[Scored]:
    with _cluster(job, scheduler) if scheduler else _threads(job, workers) as (submit, width):
        pending: deque[Any] = deque()
        for shard in shards:
            pending.append(submit(shard))
            if len(pending) > 2 * width:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
