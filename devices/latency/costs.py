"""What each layer costs in one inference, before any clock comes in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from microtwin.devices.build import MEASURED_AS, Device
from microtwin.devices.latency.runs import LoopCount, count_loops
from microtwin.devices.loading import load_device
from microtwin.devices.reference import REFERENCE, REFERENCE_FORMULAS
from microtwin.devices.tail import configured_nodes
from microtwin.devices.work import Formulas, data_of, kernel_name, stored_bytes, term_value
from microtwin.interpreter import Graph, Node
from microtwin.schema import Array, Op

UNMEASURED = "no such kernel was measured, so its cost may be far higher"

_WITH_FPU, _WITHOUT_FPU = "cortex-m4", "cortex-m0plus"
_ROUGH = 0.25
"""The error beyond which a formula is reported as rough."""
_GUESSED_INSTRUCTIONS = {"call": 500, "element": 50, "multiply-add": 8}
_GUESSED_CYCLES_PER_INSTRUCTION = 3
"""The cycles for each instruction of the M4's reference kernels, as an int8 ADD has them."""


@dataclass(frozen=True, slots=True)
class Cost:
    node: Node
    kernel: str
    library: str
    units: float
    """The cost of one execution: instructions, or cycles if the build's library counts those."""
    runs: float = 1
    flash_bytes: int = 0
    guess: str | None = None
    """Why the cost is a guess; None if it was measured."""
    rough: str | None = None
    """Why it may be far off, though its kernel was measured."""
    doubt: str | None = None
    """Why `runs` may be wrong."""
    slow: str | None = None

    @property
    def total(self) -> float:
        return self.units * self.runs


def costed_as(device: Device) -> Device:
    """Return the device, with its chip's usual library in place of one that states no costs."""
    build = device.build
    if build.library.formulas or build.library.cycles or not device.chip:
        return device
    usual = load_device(device.chip).build.library
    return replace(device, build=replace(build, library=usual, promises_fit=False))


def measured_core(device: Device) -> str:
    """Return the emulated core whose instruction counts stand for this device's."""
    return MEASURED_AS.get(device.core or "", _WITH_FPU if device.fpu else _WITHOUT_FPU)


def is_float(node: Node) -> bool:
    """Return whether the node computes with floats, or moves them."""
    return any(tensor and tensor.type == "float32" for tensor in (data_of(node), *node.outputs))


def _guessed(node: Node, library: str) -> Cost:
    elements = max((t.size for t in (*node.inputs, *node.outputs) if t.data is None), default=0)
    counts = {"call": 1, "element": elements, "multiply-add": node.multiply_adds}
    units = sum(_GUESSED_INSTRUCTIONS[name] * count for name, count in counts.items())
    return Cost(node, kernel_name(node, ""), library, units, guess=UNMEASURED)


def _by_formula(node: Node, formulas: Formulas, library: str, core: str) -> Cost:
    work = formulas.work(node)
    kernel = kernel_name(node, work.path)
    formula = formulas.find(core, kernel)
    if formula is None:
        return _guessed(node, library)
    counts, error = work.counts(), formula["error"]
    units = sum(weight * term_value(term, counts) for term, weight in formula["terms"].items())
    rough = f"its formula misses by up to {error:.0%}" if error > _ROUGH else work.rough
    return Cost(node, kernel, library, units, rough=rough, slow=work.slow)


def _stand_in(node: Node, library: str, core: str, why: str) -> Cost:
    cost = _by_formula(node, REFERENCE_FORMULAS, library, core)
    return cost if cost.guess == UNMEASURED else replace(cost, guess=why)


def _instructions(node: Node, device: Device) -> Cost:
    library, core = device.build.library_of(node), measured_core(device)
    if is_float(node) and not device.fpu and core != _WITHOUT_FPU:
        why = "software floating point was counted on a Cortex-M0+ only"
        return _stand_in(node, library.name, _WITHOUT_FPU, why)
    if library.formulas is None:
        return _stand_in(node, library.name, core, "the reference kernel stands in for this one")
    return _by_formula(node, library.formulas, library.name, core)


def layer_cost(node: Node, device: Device, all_weights: int) -> Cost:
    """Estimate the cost of executing a configured node once."""
    device = costed_as(device)
    build = device.build
    if build.library.cycles is None or node.name in build.own_kernels:
        return _instructions(node, device)
    cycles, library = build.library.cycles.cost(node, all_weights), build.library_of(node).name
    if cycles.count is not None:
        cost = Cost(node, kernel_name(node, cycles.path), library, cycles.count)
    else:
        why = "no published time has such a layer"
        cost = _stand_in(node, REFERENCE.name, measured_core(device), why)
        cost = replace(cost, units=cost.units * _GUESSED_CYCLES_PER_INSTRUCTION)
    return replace(cost, flash_bytes=cycles.flash_bytes, slow=cycles.slow)


def layer_costs(graph: Graph, device: Device) -> dict[Node, Cost]:
    """Estimate the cost of executing each node once."""
    device, configured = costed_as(device), set(configured_nodes(graph))
    all_weights = sum(map(stored_bytes, graph.all_nodes))
    return {
        node: layer_cost(node, device, all_weights) if node in configured else _guessed(node, "")
        for node in graph.all_nodes
    }


def compiled_costs(layers: Sequence[tuple[Node, int]], device: Device) -> list[Cost]:
    """Return the costs of compiled layers, which are given with their instructions."""
    formula, weights = device.build.library.cycles, sum(stored_bytes(node) for node, _ in layers)
    return [
        Cost(node, kernel_name(node, ""), "compiled", instructions, flash_bytes=flash)
        for node, instructions in layers
        for flash in [formula.cost(node, weights).flash_bytes if formula else 0]
    ]


def model_costs(graph: Graph, device: Device, inputs: Sequence[Array] | None = None) -> list[Cost]:
    """Estimate each cost in a whole run after the first. An IF takes its costlier branch."""
    once = layer_costs(graph, device)
    merged: dict[Node, Cost] = {}
    for cost in _walk(graph, graph.entry, once, count_loops(graph, inputs)):
        earlier = merged[cost.node].runs if cost.node in merged else 0
        merged[cost.node] = replace(cost, runs=cost.runs + earlier) if earlier else cost
    return list(merged.values())


def _repeated(cost: Cost, times: float, doubt: str | None) -> Cost:
    return replace(cost, runs=cost.runs * times, doubt=doubt or cost.doubt)


def _walk(
    graph: Graph, subgraph: int, once: Mapping[Node, Cost], loops: Mapping[Node, LoopCount]
) -> Iterator[Cost]:
    for node in graph.nodes[subgraph]:
        if node in loops:
            loop, (condition, body) = loops[node], node.operator.callees
            tests = [once[node], *_walk(graph, condition, once, loops)]
            yield from (_repeated(cost, loop.iterations + 1, loop.doubt) for cost in tests)
            for cost in _walk(graph, body, once, loops):
                yield _repeated(cost, loop.iterations, loop.doubt)
            continue
        yield once[node]
        if node.operator.opcode == Op.IF:
            branches = [list(_walk(graph, callee, once, loops)) for callee in node.operator.callees]
            yield from max(branches, key=lambda costs: sum(cost.total for cost in costs))
