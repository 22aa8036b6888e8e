"""Compiling a model for a job's device, as `compile` and the `@compiled` devices do."""

from dataclasses import dataclass, replace

from microtwin.codegen import (
    CompiledCost,
    Core,
    Program,
    Target,
    compile_graph,
    estimate_cost,
    graph_for_compiling,
)
from microtwin.interpreter import UnsupportedModelError, unsupported_model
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
    program: Program
    """Of the model after its exact simplifications."""
    origins: Origins
    """Which of the original's operators and tensors the program's are."""
    cost: CompiledCost


def compile_for_device(
    model: Model,
    setup: Setup,
    name: str = "model",
    *,
    ram: int | None = None,
    small: bool = False,
    input_rows: bool = False,
) -> Compiled:
    """Raise an UnsupportedModelError that lists whatever cannot be compiled."""
    arithmetic, core = setup.arithmetic or "tflm", setup.device.core if setup.device_name else None
    simplified = simplify_model(model, unroll=True, arithmetic=arithmetic, limits=setup.limits)
    graph = graph_for_compiling(simplified.model, arithmetic, setup.limits)
    target = Target(_CORES.get(core, "portable"), setup.chip.fpu, small)
    try:
        program = compile_graph(graph, name, target, ram=ram, input_rows=input_rows)
    except UnsupportedModelError as error:
        found = [replace(f, location=simplified.trace(f.location)) for f in error.findings]
        raise unsupported_model(model.source, found) from None
    return Compiled(program, simplified.origins, estimate_cost(program, core))
