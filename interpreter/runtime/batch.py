"""Running a stack of samples, on several threads where that pays."""

import os
import threading
import time
from collections.abc import Callable

import numpy as np

from microtwin.interpreter.core.custom import UserKernel
from microtwin.interpreter.core.registry import FALLBACK, NATIVE
from microtwin.interpreter.runtime.base import Arrays, Runtime
from microtwin.interpreter.runtime.static import StaticRuntime
from microtwin.schema import Array
from microtwin.static_alloc import align

# Threads overlap only while compiled code runs. Below this, they just fight over the GIL.
_SHORTEST_SHARED_RUN_SECONDS = 30e-6
_PROBES = 3
_LONGEST_SPAN_SECONDS = 0.02
"""How long a thread works between two looks at Ctrl-C."""
_SHORTEST_SPAN_SECONDS = 300e-6
"""A span lasts at least ten times what it costs to begin one."""
_ROUND_SPAN = 64
"""Compiled code may run up to this many samples at once, and a remainder one by one."""


class Batcher:
    """Keeps one runtime for each thread, from one batch to the next."""

    def __init__(
        self, runtime: Runtime, build: Callable[[], Runtime], build_seconds: float
    ) -> None:
        self._runtimes = [runtime]
        self._build = build
        self._build_seconds = build_seconds
        self._independent = _samples_are_independent(runtime)
        self._outputs = [runtime.entry.tensors[index] for index in runtime.entry.outputs]
        self._samples = 0
        self._seconds = 1.0
        """The least that a sample has taken."""

    def run(self, stacks: Arrays, count: int, workers: int | None) -> list[Array]:
        first = self._runtimes[0]
        results = [np.empty((count, *tensor.shape), tensor.dtype) for tensor in self._outputs]
        if workers == 1 and count * self._seconds < _LONGEST_SPAN_SECONDS:
            first.run_many(stacks, results, count)
            return results

        def run_span(runtime: Runtime, span: slice) -> None:
            inputs, outputs = ([stack[span] for stack in side] for side in (stacks, results))
            start, samples = time.perf_counter(), span.stop - span.start
            runtime.run_many(inputs, outputs, samples)
            self._seconds = min(self._seconds, (time.perf_counter() - start) / samples)

        probes = min(count, max(_PROBES - self._samples, 0))
        for sample in range(probes):
            run_span(first, slice(sample, sample + 1))
        seconds, self._samples = self._seconds, self._samples + count
        if not self._independent:
            workers = 1
        workers = max(min(workers or self._worthwhile_workers(seconds, count), count - probes), 1)
        pending = iter(_spans(probes, count, workers, seconds))
        if workers == 1:
            for span in pending:
                run_span(first, span)
            return results
        stop = threading.Event()

        def drain(runtime: Runtime) -> None:
            try:
                for span in pending:
                    if stop.is_set():
                        return
                    run_span(runtime, span)
            except BaseException:
                stop.set()
                raise

        from concurrent.futures import ThreadPoolExecutor  # It loads all of logging.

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
    """Return the threads' shares. They shrink towards the end, so that all finish together."""
    spans = []
    while start < count:
        share = (count - start) / (2 * workers - 1)
        share = max(share, _SHORTEST_SPAN_SECONDS / run_seconds)
        length = max(int(min(share, _LONGEST_SPAN_SECONDS / run_seconds)), 1)
        length = length if length < _ROUND_SPAN else align(length, _ROUND_SPAN)
        spans.append(slice(start, min(start + length, count)))
        start += length
    return spans


def _samples_are_independent(runtime: Runtime) -> bool:
    """Return whether no state links samples. A user's kernel may hide some, unless it is pure."""
    for step in (step for steps in runtime.steps for step in steps):
        primitive = step.node.primitive
        if step.target not in (FALLBACK, NATIVE):
            return False
        if isinstance(primitive, UserKernel) and not primitive.kernel.pure:
            return False
    return not runtime.graph.state
