"""The public Interpreter."""

import copy
import sys
import time
from collections.abc import Callable, Collection
from typing import Any, Literal

from microtwin.interpreter.arguments import match_inputs
from microtwin.interpreter.batch import Batcher
from microtwin.interpreter.custom import Kernel, KernelSource, add_custom_op
from microtwin.interpreter.findings import Finding, Verdict, unsupported_model
from microtwin.interpreter.graph import Graph, check_arithmetic
from microtwin.interpreter.operands import Operands
from microtwin.interpreter.registry import FALLBACK, NATIVE
from microtwin.interpreter.runtime.base import Observer, Runtime
from microtwin.interpreter.runtime.dynamic import DynamicRuntime
from microtwin.interpreter.runtime.static import StaticRuntime
from microtwin.interpreter.targets import Step, TargetChoice, TargetSelector
from microtwin.schema import (
    InputError,
    Limits,
    Location,
    Model,
    ModelSource,
    Tensor,
    UsageError,
    load_model,
)
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.tensor import Array
from microtwin.static_alloc import Plan, plan_greedy
from microtwin.static_alloc.inplace import Planner, plan_shared

Allocator = Literal["static", "dynamic"]

# Rough costs, only to judge whether a job repays loading LLVM and packing the weights.
_NATIVE_START_SECONDS = 0.15
_FALLBACK_SECONDS_PER_OPERATOR = 40e-6
_FALLBACK_SECONDS_PER_ELEMENT = 25e-9


class Interpreter:
    """Runs a TFLite or Circle model with TFLM's arithmetic. Use each from one thread at a time.

    `operators` limits it to those names, as a firmware's resolver does. `signature` runs another
    entry point than the main subgraph. `planner` replaces TFLM's greedy planner and the model's
    offline plan. With `expected_runs`, a job too small to repay loading LLVM stays on NumPy.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        allocator: Allocator = "static",
        inplace: bool = False,
        target: TargetChoice = None,
        arithmetic: str = "tflm",
        operators: Collection[str] | None = None,
        signature: str | None = None,
        planner: Planner | None = None,
        limits: Limits = DEFAULT_LIMITS,
        expected_runs: int | None = None,
    ) -> None:
        if allocator not in ("static", "dynamic"):
            raise UsageError(f"unknown allocator {allocator!r}", fix="Use static or dynamic")
        check_arithmetic(arithmetic)
        self._model = load_model(model, limits=limits)
        self._allocator = allocator
        self._inplace = inplace
        self._targets = TargetSelector(target)
        self._arithmetic = arithmetic
        self._operators = operators
        self._entry = _entry_subgraph(self._model, signature)
        self._planner = planner
        self._limits = limits
        self._expected_runs = expected_runs
        self._custom_ops: dict[str, type[Kernel]] = {}
        self._prepared: Runtime | None = None
        self._batcher: Batcher | None = None
        subgraph = self._model.subgraphs[self._entry]
        self._inputs = tuple(subgraph.tensors[index] for index in subgraph.inputs)
        self._input_forms = [(tensor.shape, tensor.dtype) for tensor in self._inputs]

    @property
    def model(self) -> Model:
        """After `prepare`, with the shapes that configuring inferred."""
        return self._model

    @property
    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    @property
    def outputs(self) -> list[Tensor]:
        subgraph = self._model.subgraphs[self._entry]
        return [subgraph.tensors[index] for index in subgraph.outputs]

    @property
    def arena_bytes(self) -> int:
        """The static arena's planned head, or the dynamic allocator's peak so far."""
        return self._runtime.arena_bytes

    @property
    def plan(self) -> Plan | None:
        """The static arena's layout."""
        return self._runtime.plan if isinstance(self._runtime, StaticRuntime) else None

    @property
    def findings(self) -> list[Finding]:
        """Where TFLM would refuse this model or miscompute it."""
        return list(self._runtime.graph.findings)

    @property
    def is_stateful(self) -> bool:
        """Whether a run can depend on earlier ones."""
        return bool(self._runtime.graph.state)

    def register_custom_op(self, name: str, kernel: KernelSource) -> None:
        """For this interpreter alone: `fn(inputs, outputs, userdata)` or a subclass of Kernel."""
        if self._prepared:
            message = f"the custom operator {name!r} comes too late: the model is already prepared"
            raise UsageError(
                message, Location(self._model.source), "Register it before prepare or run"
            )
        add_custom_op(self._custom_ops, name, kernel)

    def prepare(self) -> None:
        """Configure every operator and allocate. The first run does this otherwise."""
        if self._prepared is None:
            start = time.perf_counter()
            self._prepared = self._build()
            self._build_seconds = time.perf_counter() - start
            self._model = self._prepared.graph.model

    def run(self, *inputs: Any) -> list[Array]:
        """One inference. The inputs are left as they are, and the outputs are the caller's."""
        runtime = self._prepared or self._runtime
        try:
            ready = [(array.shape, array.dtype) for array in inputs] == self._input_forms
        except AttributeError:
            ready = False
        return runtime.run(
            inputs if ready else match_inputs(inputs, self._inputs, self._model.source)
        )

    def run_batch(self, *stacks: Any, workers: int | None = None) -> list[Array]:
        """A loop of `run` over the first axis of each input, with the outputs stacked likewise.

        A stateless model uses `workers` threads; by default as many as pay.
        """
        source = self._model.source
        arrays = match_inputs(stacks, self._inputs, source, batched=True)
        counts = sorted({len(array) for array in arrays})
        if len(counts) != 1:
            raise InputError(
                f"each input needs the same number of samples: {counts}", Location(source)
            )
        if workers is not None and workers < 1:
            raise UsageError(f"workers is {workers}, but must be at least 1")
        runtime = self._runtime
        self._batcher = self._batcher or Batcher(runtime, self._build, self._build_seconds)
        return self._batcher.run(arrays, counts[0], workers)

    def trace(self, *inputs: Any) -> dict[int, Array]:
        """One inference, giving {tensor index: values} of the inputs and operators' outputs."""
        arrays = match_inputs(inputs, self._inputs, self._model.source)
        values = {t.index: array.copy() for t, array in zip(self._inputs, arrays, strict=True)}

        def record(step: Step, io: Operands, execute: Callable[[], None]) -> None:
            try:
                execute()
            finally:  # An operator that ends the run early has written its outputs.
                for tensor, array in zip(step.node.outputs, io.outputs, strict=True):
                    if tensor.type != "resource":
                        values[tensor.index] = array.copy()

        self._observe(arrays, record)
        return values

    def reset(self) -> None:
        """Put all state back as it was after `prepare`."""
        self._runtime.graph.state.reset()

    def _twin(self) -> "Interpreter":
        """Another interpreter with the same model and settings, and state of its own."""
        twin = copy.copy(self)
        twin._model, twin._prepared, twin._batcher = self._runtime.graph.stored_model, None, None
        return twin

    def _observe(self, inputs: list[Array], observer: Observer) -> list[Array]:
        return self._runtime.run(inputs, observer)

    @property
    def _runtime(self) -> Runtime:
        if self._prepared is None:
            self.prepare()
        assert self._prepared is not None
        return self._prepared

    def _build(self) -> Runtime:
        graph = Graph(
            self._model,
            arithmetic=self._arithmetic,
            custom_ops=self._custom_ops,
            operators=self._operators,
            limits=self._limits,
            entry=self._entry,
        )
        if unsupported := graph.findings_of(Verdict.UNSUPPORTED):
            raise unsupported_model(self._model.source, unsupported)
        default = NATIVE if _repays_native(graph, self._expected_runs) else FALLBACK
        steps = [[self._targets.step(node, default) for node in nodes] for nodes in graph.nodes]
        takeovers = graph.takeovers() if self._inplace else {}
        if self._allocator == "dynamic":
            return DynamicRuntime(graph, steps, takeovers)
        buffers = graph.buffers(offline=self._planner is None)
        return StaticRuntime(
            graph, steps, plan_shared(buffers, takeovers, self._planner or plan_greedy)
        )


def _entry_subgraph(model: Model, signature: str | None) -> int:
    if signature is None:
        return 0
    subgraphs = {entry.key: entry.subgraph for entry in model.signatures}
    if signature not in subgraphs:
        message = f"has no signature {signature!r}, only {list(subgraphs)}"
        raise UsageError(message, Location(model.source))
    return subgraphs[signature]


def _repays_native(graph: Graph, runs: int | None) -> bool:
    if runs is None or "microtwin.interpreter.native" in sys.modules:
        return True
    elements = sum(tensor.size for node in graph.all_nodes for tensor in node.outputs)
    seconds = (
        len(graph.all_nodes) * _FALLBACK_SECONDS_PER_OPERATOR
        + elements * _FALLBACK_SECONDS_PER_ELEMENT
    )
    return runs * seconds > _NATIVE_START_SECONDS
