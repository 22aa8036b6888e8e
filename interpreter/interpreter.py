"""The public Interpreter."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, Literal

from microtwin.interpreter.core.custom import Kernel, KernelSource, add_custom_op
from microtwin.interpreter.core.findings import Finding, Verdict, unsupported_model
from microtwin.interpreter.core.fixed_point import find_arithmetic
from microtwin.interpreter.core.graph import Graph
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import FALLBACK, NATIVE
from microtwin.interpreter.extensions.targets import Step, TargetChoice, TargetSelector
from microtwin.interpreter.runtime.arguments import match_inputs
from microtwin.interpreter.runtime.base import Observer, Runtime
from microtwin.interpreter.runtime.batch import Batcher
from microtwin.interpreter.runtime.dynamic import DynamicRuntime
from microtwin.interpreter.runtime.static import StaticRuntime
from microtwin.schema import (
    DEFAULT_LIMITS,
    Array,
    InputError,
    Limits,
    Location,
    Model,
    ModelSource,
    Tensor,
    UsageError,
    collector_paused,
    load_model,
)
from microtwin.static_alloc import Plan, Planner, plan_greedy, plan_shared

Allocator = Literal["static", "dynamic"]

_A_PLANNER = "a function such as microtwin.static_alloc.plan_compact"

# Rough costs, only to judge whether a job repays loading LLVM and packing the weights.
_NATIVE_START_SECONDS = 0.15
_FALLBACK_SECONDS_PER_OPERATOR = 40e-6
_FALLBACK_SECONDS_PER_ELEMENT = 25e-9
_FALLBACK_SECONDS_PER_WEIGHT = 15e-9
"""The time to make a float of a weight, once. That also takes over ten bytes for each."""


class Interpreter:
    """Runs a TFLite or Circle model with TFLM's arithmetic. Threads that share one take turns.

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
        for name, value, fits, expected in (
            ("inplace", inplace, inplace in (True, False, None), "True or False"),
            ("target", target, isinstance(target, str | Mapping | None), "a name, or a dict"),
            ("arithmetic", arithmetic, isinstance(arithmetic, str), "a name"),
            ("operators", operators, _is_names(operators), "a list of operators' names"),
            ("signature", signature, isinstance(signature, str | None), "a name"),
            ("planner", planner, planner is None or callable(planner), _A_PLANNER),
            ("limits", limits, isinstance(limits, Limits), "a microtwin.schema.Limits"),
            ("expected_runs", expected_runs, isinstance(expected_runs, Real | None), "a number"),
        ):
            if not fits:
                raise UsageError(f"{name} cannot be {value!r}", fix=f"Pass {expected}")
        find_arithmetic(arithmetic)
        self._model = load_model(model, limits=limits)
        self._targets = TargetSelector(target)
        self._entry = _entry_subgraph(self._model, signature)
        self._settings: dict[str, Any] = {
            "model": self._model,
            "allocator": allocator,
            "inplace": inplace,
            "target": self._targets.choices,
            "arithmetic": arithmetic,
            "operators": operators,
            "signature": signature,
            "planner": planner,
            "limits": limits,
            "expected_runs": expected_runs,
        }
        """The arguments that make an equal interpreter."""
        self._custom_ops: dict[str, type[Kernel]] = {}
        self._prepared: Runtime | None = None
        self._batcher: Batcher | None = None
        self._turn = threading.RLock()
        subgraph = self._model.subgraphs[self._entry]
        self._inputs = tuple(subgraph.tensors[index] for index in subgraph.inputs)
        self._input_forms = [(tensor.shape, tensor.dtype) for tensor in self._inputs]

    def __repr__(self) -> str:
        takes, gives = (", ".join(t.describe() for t in ts) for ts in (self.inputs, self.outputs))
        return f"<Interpreter of {self._model.source or 'bytes'}: {takes} -> {gives}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the model, the settings and the state, but not the arena."""
        with self._turn:
            state = self.graph.state.save() if self._prepared and self.is_stateful else []
            return _revive, (type(self), self._settings, self._kernels(), state)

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
    def graph(self) -> Graph:
        """The configured graph, for microtwin's own tools. It may change in any release."""
        return self._runtime.graph

    @property
    def findings(self) -> list[Finding]:
        """Where TFLM would refuse this model or miscompute it."""
        return list(self._runtime.graph.findings)

    @property
    def is_stateful(self) -> bool:
        """Whether a run can depend on earlier ones."""
        return bool(self._runtime.graph.state)

    @property
    def is_compiled(self) -> bool:
        """Whether any operator runs on the `native` target."""
        return any(step.target == NATIVE for steps in self._runtime.steps for step in steps)

    def register_custom_op(self, name: str, kernel: KernelSource) -> None:
        """Register `fn(inputs, outputs, userdata)` or a Kernel for this interpreter alone."""
        if self._prepared:
            message = f"the custom operator {name!r} comes too late: the model is already prepared"
            fix = "Register it before prepare or run"
            raise UsageError(message, Location(self._model.source), fix)
        add_custom_op(self._custom_ops, name, kernel)

    def prepare(self) -> None:
        """Configure every operator and allocate. The first run does this otherwise."""
        with self._turn:
            if self._prepared is None:
                start = time.perf_counter()
                runtime = self._build()
                self._build_seconds = time.perf_counter() - start
                self._model, self._prepared = runtime.graph.model, runtime

    def run(self, *inputs: Any) -> list[Array]:
        """Run one inference. The inputs are left as they are, and the outputs are the caller's."""
        runtime = self._prepared or self._runtime
        forms = self._input_forms
        try:
            if len(inputs) == 1 == len(forms):  # The usual case, a tenth of a microsecond sooner.
                ready = (inputs[0].shape, inputs[0].dtype) == forms[0]
            else:
                ready = [(array.shape, array.dtype) for array in inputs] == forms
        except AttributeError:
            ready = False
        arrays = inputs if ready else match_inputs(inputs, self._inputs, self._model.source)
        with self._turn:
            return runtime.run(arrays)

    def run_batch(self, *stacks: Any, workers: int | None = None) -> list[Array]:
        """Run a sample for each index of the inputs' first axis, and stack the outputs likewise.

        A stateless model uses `workers` threads; by default as many as pay.
        """
        source = self._model.source
        arrays = match_inputs(stacks, self._inputs, source, batched=True)
        counts = sorted({len(array) for array in arrays})
        if len(counts) != 1:
            message = f"each input needs the same number of samples: {counts}"
            raise InputError(message, Location(source))
        if workers is not None and workers < 1:
            raise UsageError(f"workers is {workers}, but must be at least 1")
        runtime = self._runtime
        with self._turn:
            self._batcher = self._batcher or Batcher(runtime, self._build, self._build_seconds)
            return self._batcher.run(arrays, counts[0], workers)

    def trace(self, *inputs: Any) -> dict[int, Array]:
        """Run one inference, and return {tensor index: values} for the inputs and every output."""
        arrays = match_inputs(inputs, self._inputs, self._model.source)
        values = {t.index: array.copy() for t, array in zip(self._inputs, arrays, strict=True)}

        def record(step: Step, io: Operands, execute: Callable[[], None]) -> None:
            try:
                execute()
            finally:  # An operator that ends the run early has written its outputs.
                for tensor, array in zip(step.node.outputs, io.outputs, strict=True):
                    if tensor.type != "resource":
                        values[tensor.index] = array.copy()

        self.observe(arrays, record)
        return values

    def reset(self) -> None:
        """Put all state back as it was after `prepare`."""
        with self._turn:
            self.graph.state.reset()

    def clone(self) -> "Interpreter":
        """Return another interpreter with the same model and settings, and state of its own."""
        return _revive(type(self), self._settings, self._kernels(), [])

    def observe(self, inputs: list[Array], observer: Observer) -> list[Array]:
        """Run one inference in which `observer(step, io, execute)` runs each operator."""
        with self._turn:
            return self._runtime.run(inputs, observer)

    def _kernels(self) -> dict[str, KernelSource]:
        """Return the custom operators in the form in which they were registered."""
        return {name: getattr(k, "wrapped", k) for name, k in self._custom_ops.items()}

    @property
    def _runtime(self) -> Runtime:
        if self._prepared is None:
            self.prepare()
        assert self._prepared is not None
        return self._prepared

    @collector_paused()
    def _build(self) -> Runtime:
        settings = self._settings
        options = {name: settings[name] for name in ("arithmetic", "operators", "limits")}
        graph = Graph(self._model, custom_ops=self._custom_ops, entry=self._entry, **options)
        if unsupported := graph.findings_of(Verdict.UNSUPPORTED):
            raise unsupported_model(self._model.source, unsupported)
        default = NATIVE if _repays_native(graph, settings["expected_runs"]) else FALLBACK
        steps = [[self._targets.step(node, default) for node in nodes] for nodes in graph.nodes]
        aliases = graph.inplace_aliases() if settings["inplace"] else {}
        if settings["allocator"] == "dynamic":
            return DynamicRuntime(graph, steps, aliases)
        planner: Planner | None = settings["planner"]
        plan = plan_shared(graph.buffers(offline=planner is None), aliases, planner or plan_greedy)
        return StaticRuntime(graph, steps, plan)


def _revive(
    kind: type[Interpreter],
    settings: dict[str, Any],
    kernels: dict[str, KernelSource],
    state: list[Array],
) -> Interpreter:
    interpreter = kind.__new__(kind)
    Interpreter.__init__(interpreter, **settings)
    for name, kernel in kernels.items():
        interpreter.register_custom_op(name, kernel)
    if state:
        interpreter.graph.state.restore(state)
    return interpreter


def _is_names(names: object) -> bool:
    return names is None or (isinstance(names, Collection) and not isinstance(names, str))


def _entry_subgraph(model: Model, signature: str | None) -> int:
    if signature is None:
        return 0
    subgraphs = {entry.key: entry.subgraph for entry in model.signatures}
    if signature not in subgraphs:
        message = f"has no signature {signature!r}, only {list(subgraphs)}"
        raise UsageError(message, Location(model.source))
    return subgraphs[signature]


def _repays_native(graph: Graph, runs: int | None) -> bool:
    if runs is None or "microtwin.interpreter.backends.llvm" in sys.modules:
        return True
    elements = sum(tensor.size for node in graph.all_nodes for tensor in node.outputs)
    seconds = len(graph.all_nodes) * _FALLBACK_SECONDS_PER_OPERATOR
    seconds += elements * _FALLBACK_SECONDS_PER_ELEMENT
    weights = sum(tensor.size for tensor in graph.model.main.tensors if tensor.data is not None)
    return runs * seconds + weights * _FALLBACK_SECONDS_PER_WEIGHT > _NATIVE_START_SECONDS
