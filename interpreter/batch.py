"""Running a stack of samples, on several threads where that pays."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from microtwin.interpreter.custom import Kernel, is_shipped
from microtwin.interpreter.registry import FALLBACK, NATIVE
from microtwin.interpreter.runtime.base import Runtime
from microtwin.interpreter.runtime.static import StaticRuntime
from microtwin.schema.tensor import Array

# Threads overlap only while compiled code runs. Below this, they just fight over the GIL.
_SHORTEST_SHARED_RUN_SECONDS = 30e-6
_PROBES = 3
_LONGEST_SPAN_SECONDS = 0.02
"""How long a thread works between two looks at Ctrl-C."""
_SHORTEST_SPAN_SECONDS = 300e-6
"""Ten times what it costs to begin a span."""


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

        def run_span(runtime: Runtime, span: slice) -> None:
            inputs, outputs = ([stack[span] for stack in side] for side in (stacks, results))
            runtime.run_many(inputs, outputs, span.stop - span.start)

        probes = min(count, _PROBES)
        timings = (_timed(partial(run_span, first, slice(i, i + 1))) for i in range(probes))
        seconds = min(timings, default=1)
        if not self._independent:
            workers = 1
        workers = max(min(workers or self._worthwhile_workers(seconds, count), count - probes), 1)
        pending, stop = iter(_spans(probes, count, workers, seconds)), threading.Event()

        def drain(runtime: Runtime) -> None:
            try:
                for span in pending:
                    if stop.is_set():
                        return
                    run_span(runtime, span)
            except BaseException:
                stop.set()
                raise

        self._runtimes += (self._build() for _ in range(len(self._runtimes), workers))
        with ThreadPoolExecutor(workers) as pool:
            others = [pool.submit(drain, runtime) for runtime in self._runtimes[1:workers]]
            drain(first)
            for other in others:
                other.result()
        return results

    def _worthwhile_workers(self, run_seconds: float, count: int) -> int:
        first = self._runtimes[0]
        compiled = isinstance(first, StaticRuntime) and first.whole_program
        if run_seconds < _SHORTEST_SHARED_RUN_SECONDS and not compiled:
            return 1
        # With n workers, one more saves 1/n - 1/(n + 1) of the time and costs one preparation.
        affordable = int((run_seconds * count / self._build_seconds) ** 0.5 + 0.5)
        return min(os.cpu_count() or 1, max(affordable, len(self._runtimes)))


def _spans(start: int, count: int, workers: int, run_seconds: float) -> list[slice]:
    """Spans shrink towards the end, so that the threads finish together."""
    spans = []
    while start < count:
        share = max((count - start) / (2 * workers), _SHORTEST_SPAN_SECONDS / run_seconds)
        length = max(int(min(share, _LONGEST_SPAN_SECONDS / run_seconds)), 1)
        spans.append(slice(start, min(start + length, count)))
        start += length
    return spans


def _timed(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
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
