"""Running a stack of samples, on several threads where that pays."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from microtwin.interpreter.custom import Kernel, is_shipped
from microtwin.interpreter.registry import FALLBACK, NATIVE
from microtwin.interpreter.runtime.base import Runtime
from microtwin.schema.tensor import Array

# Threads overlap only while compiled code runs. Below this, they just fight over the GIL.
_SHORTEST_SHARED_RUN_SECONDS = 30e-6
_PROBES = 3


class Batcher:
    """Keeps one runtime for each thread, from one batch to the next."""

    def __init__(
        self, runtime: Runtime, build: Callable[[], Runtime], build_seconds: float
    ) -> None:
        self._runtimes = [runtime]
        self._build = build
        self._build_seconds = build_seconds
        self._independent = _samples_are_independent(runtime)

    def run(self, stacks: Sequence[Array], count: int, workers: int | None) -> list[Array]:
        first = self._runtimes[0]
        tensors = (first.entry.tensors[index] for index in first.entry.outputs)
        results = [np.empty((count, *tensor.shape), tensor.dtype) for tensor in tensors]
        pending, stop = iter(range(count)), threading.Event()

        def run_sample(runtime: Runtime, sample: int) -> None:
            outputs = runtime.run([stack[sample, ...] for stack in stacks])
            for result, output in zip(results, outputs, strict=True):
                result[sample] = output

        def drain(runtime: Runtime) -> None:
            try:
                for sample in pending:
                    if stop.is_set():
                        return
                    run_sample(runtime, sample)
            except BaseException:
                stop.set()
                raise

        if not self._independent:
            workers = 1
        elif workers is None:
            seconds = [_timed(run_sample, first, next(pending)) for _ in range(min(count, _PROBES))]
            workers = self._worthwhile_workers(min(seconds, default=0), count)
        workers = max(min(workers, count), 1)
        self._runtimes += (self._build() for _ in range(len(self._runtimes), workers))
        with ThreadPoolExecutor(workers) as pool:
            others = [pool.submit(drain, runtime) for runtime in self._runtimes[1:workers]]
            drain(first)
            for other in others:
                other.result()
        return results

    def _worthwhile_workers(self, run_seconds: float, count: int) -> int:
        if run_seconds < _SHORTEST_SHARED_RUN_SECONDS:
            return 1
        # With n workers, one more saves 1/n - 1/(n + 1) of the time and costs one preparation.
        affordable = int((run_seconds * count / self._build_seconds) ** 0.5 + 0.5)
        return min(os.cpu_count() or 1, max(affordable, len(self._runtimes)))


def _timed(run: Callable[[Runtime, int], None], runtime: Runtime, sample: int) -> float:
    start = time.perf_counter()
    run(runtime, sample)
    return time.perf_counter() - start


def _samples_are_independent(runtime: Runtime) -> bool:
    """A user's kernel may keep state that we cannot see, unless it says that it is pure."""
    for step in (step for steps in runtime.steps for step in steps):
        kernel = step.node.params
        if step.target not in (FALLBACK, NATIVE):
            return False
        if isinstance(kernel, Kernel) and not (kernel.pure or is_shipped(type(kernel))):
            return False
    return not runtime.graph.state
