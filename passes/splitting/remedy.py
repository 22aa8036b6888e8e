"""What `optimize` could do for a model that is over its budget, found without a search."""

from dataclasses import dataclass

from microtwin.devices import Device, allocations_of, measure_arena
from microtwin.interpreter import Graph
from microtwin.passes.folding import store_shapes
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.planner import Planner, Request
from microtwin.passes.planning.sharing import find_needs
from microtwin.passes.splitting.floor import least_head
from microtwin.passes.splitting.network import Network
from microtwin.static_alloc import ALIGNMENT

_EFFORT = 0.01
_FLAGS = {Level.PACK: "", Level.INPLACE: "--inplace", Level.OVERLAP: "--overlap"}


@dataclass(frozen=True, slots=True)
class Remedy:
    flags: str | None
    """Those of `microtwin optimize` to use; None if none can fit."""
    minimum: int
    """If `proved`, an arena that they reach. Otherwise one that no flag can go below."""
    proved: bool

    def __str__(self) -> str:
        command, size = f"microtwin optimize {self.flags}".rstrip(), f"{self.minimum:,} bytes"
        if self.flags is None:
            return f"No flag of microtwin optimize can fit it: none goes below {size}"
        if self.proved:
            return f"{command} fits it, in at most {size}"
        return f"{command} may fit it, as its search will tell; no flag goes below {size}"


def find_remedy(graph: Graph, device: Device, ram: int) -> Remedy:
    """For a graph that has no unsupported part."""
    levels = [Level.PACK, Level.INPLACE, Level.OVERLAP][
        : 2 + bool(device.build.library.aliasing.lead)
    ]
    floor = _floor(graph, device, levels[-1])
    if floor > ram:
        return Remedy(None, floor, proved=False)
    remedy, tail = (
        Remedy(f"--split --ram {ram}", floor, proved=False),
        measure_arena(graph, device).tail,
    )
    for level in reversed(levels):
        planner = Planner(graph, Request(device, level), _EFFORT)
        if planner.placement.size + tail > ram or (found := planner.finish().arena.minimum) > ram:
            break
        remedy = Remedy(_FLAGS[level], found, proved=True)
    return remedy


def _floor(graph: Graph, device: Device, level: Level) -> int:
    """The least head, and the tail that no rewrite removes."""
    if (stored := store_shapes(graph, ())).changes:
        graph = Graph(stored.model, limits=graph.limits)
    needs = find_needs(graph, device, level, copies=True)
    network = Network(graph, needs, range(len(graph.nodes[0])))
    sizes, arena = device.build.abi.sizes, measure_arena(graph, device)
    # A PAD goes with its result and its margins, and padding may come out otherwise.
    pads = [
        allocations_of(layer.nodes[0], device.build) for layer in network.layers if layer.nodes[1:]
    ]
    removable = sum(pad.tail + sizes.node + 2 * sizes.tensor for pad in pads) + 4 * ALIGNMENT
    for subgraph in graph.model.subgraphs:
        used = {index for op in subgraph.operators for index in (*op.inputs, *op.outputs)}
        unused = [tensor for tensor in subgraph.tensors if tensor.index not in used]
        removable += sum(sizes.tensor + tensor.is_variable * tensor.nbytes for tensor in unused)
    return min(least_head(network, needs), arena.head) + max(arena.tail - removable, 0)
