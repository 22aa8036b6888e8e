"""Compiling a model for a job's device, as `compile` and the `@compiled` devices do."""

from dataclasses import dataclass, replace
from functools import cached_property

from microtwin import codegen
from microtwin.codegen import CompiledCost, Core, Program
from microtwin.devices import ArenaSize, Device, Footprint
from microtwin.devices.latency import Latency, estimate_latency
from microtwin.interpreter import ARITHMETICS, Graph, UnsupportedModelError, unsupported_model
from microtwin.passes import simplify_model
from microtwin.schema import Model, Origins
from microtwin.tools.common.setup import Setup

_CORES: dict[str | None, Core] = {
    "cortex-m0plus": "cortex-m0",
    "cortex-m4": "dsp",
    "cortex-m7": "dsp",
    "cortex-m33": "dsp",
    "cortex-m55": "helium",
    "cortex-m85": "helium",
}


@dataclass(frozen=True, eq=False)
class Compiled:
    """A model as C, with its estimated cost."""

    program: Program
    """The C of the model after its exact simplifications."""
    origins: Origins
    """Which of the original's operators and tensors the program's are."""
    core: str | None
    """The core that the cost is estimated for."""

    @cached_property
    def cost(self) -> CompiledCost:
        return codegen.estimate_cost(self.program, self.core)

    @property
    def arena(self) -> ArenaSize:
        size = self.program.arena
        return ArenaSize(size, 0, size, size)

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.cost.code, 0, self.cost.stack, self.cost.basis, estimated=True)

    def origin(self, subgraph: int, operator: int) -> int:
        """Return the index in the original of one of the program's operators, if it has one."""
        found = self.origins.operators[subgraph][operator]
        return operator if found is None else found

    def latency(self, device: Device, mhz: float | None) -> Latency:
        pairs = zip(self.program.layers, self.cost.layers, strict=True)
        layers = [(layer.node, instructions) for layer, instructions in pairs if layer.node]
        found = estimate_latency(self.program.graph, device, mhz, compiled=layers)
        named = (replace(op, index=self.origin(op.subgraph, op.index)) for op in found.operators)
        return replace(found, operators=tuple(named))


class Compilations:
    """One model on many devices. Those whose C differs only in its constants share a program."""

    def __init__(self, graph: Graph) -> None:
        self._model = graph.stored_model
        operands = (tensor for node in graph.all_nodes for tensor in (*node.inputs, *node.outputs))
        self._has_floats = any(tensor.dtype.kind in "fc" for tensor in operands)
        self._has_sums = any(node.name in ("MEAN", "SUM") for node in graph.all_nodes)
        self._programs: dict[object, Compiled | UnsupportedModelError] = {}
        self._on_core: dict[object, Compiled] = {}

    def for_device(self, setup: Setup) -> Compiled | UnsupportedModelError:
        core, arithmetic = setup.device.core, ARITHMETICS[setup.arithmetic or "tflm"]
        sums_in_float = self._has_sums and arithmetic.reduces_in_float
        uses_fpu = setup.device.fpu and (self._has_floats or sums_in_float)
        key = _CORES.get(core), uses_fpu, sums_in_float, arithmetic.rounding
        if key not in self._programs:
            try:
                self._programs[key] = compile_for_device(self._model, setup)
            except UnsupportedModelError as error:
                self._programs[key] = error
        if isinstance(found := self._programs[key], UnsupportedModelError):
            return found
        return self._on_core.setdefault((key, core), replace(found, core=core))


def compile_for_device(
    model: Model,
    setup: Setup,
    name: str = "model",
    *,
    ram: int | None = None,
    small: bool = False,
    input_rows: bool = False,
) -> Compiled:
    """Simplify and compile a model. An UnsupportedModelError lists what cannot be compiled."""
    arithmetic, core = setup.arithmetic or "tflm", setup.device.core if setup.device_name else None
    simplified = simplify_model(model, unroll=True, arithmetic=arithmetic, limits=setup.limits)
    graph = codegen.graph_for_compiling(simplified.model, arithmetic, setup.limits)
    target = codegen.Target(_CORES.get(core, "portable"), setup.chip.fpu, small)
    origins = simplified.origins.operators[0]
    try:
        program = codegen.compile_graph(
            graph, name, target, ram=ram, input_rows=input_rows, origins=origins
        )
    except UnsupportedModelError as error:
        found = [replace(f, location=simplified.trace(f.location)) for f in error.findings]
        raise unsupported_model(model.source, found) from None
    return Compiled(program, simplified.origins, core)
