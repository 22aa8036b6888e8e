"""What keeps a split model from being smaller, and what could help a model that is over budget."""

from dataclasses import dataclass
from typing import Literal

from microtwin.devices import Device, allocations_of, measure_arena
from microtwin.interpreter import Graph
from microtwin.passes.calls import per_tensor
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.planner import OfflinePlanner, Request
from microtwin.passes.planning.sharing import find_needs
from microtwin.passes.rewrite import Rewrite
from microtwin.passes.simplify.on_device import DeviceSimplifier
from microtwin.passes.splitting.network import Network, least_head
from microtwin.passes.splitting.splitter import Splitter
from microtwin.schema import Editor, Model, Op, Operator
from microtwin.static_alloc import ALIGNMENT, ScratchKey

_MOST = 0.8
"""The share of the head that makes the inputs or the outputs its bottleneck."""
_EFFORT = 0.01
_FLAGS = {Level.PACK: "", Level.INPLACE: "--inplace", Level.OVERLAP: "--overlap"}
_NOTICEABLE = 0.98


@dataclass(frozen=True, slots=True)
class Bottleneck:
    """What bounds the arena of a split model."""

    kind: Literal["input", "output", "operator", "scratch", "extra-work", "tail", "stripes"]
    message: str


def find_bottleneck(splitter: Splitter) -> Bottleneck:
    best = splitter.best
    network, arena = best.network, best.planned.arena
    tail = Bottleneck("tail", f"TFLM's overhead of {arena.tail:,} bytes, which each layer raises")
    if arena.tail >= 2 * arena.head:
        return tail
    if network.borders[0] >= _MOST * arena.head:
        message = f"the input's {network.borders[0]:,} bytes, which are whole when a run starts"
        return Bottleneck("input", message)
    if network.borders[-1] >= _MOST * arena.head:
        return Bottleneck("output", f"the {network.borders[-1]:,} bytes that outlast a run")
    regions = [option.explorer.region for option in best.options]
    rewritten = {layer for region in regions for layer in region.layers}
    for layer, load in zip(network.layers, network.loads, strict=True):
        if not (layer.can_tile or layer in rewritten) and load >= _NOTICEABLE * arena.head:
            where = splitter.base.trace(layer.node.location())
            message = f"operator {where.operator} ({where.opcode}), which cannot run in tiles"
            return Bottleneck("operator", message)
    scratch = max((b.size for b in arena.plan.buffers if isinstance(b.key, ScratchKey)), default=0)
    if 2 * scratch >= arena.head:
        return Bottleneck("scratch", f"a kernel's scratch buffer of {scratch:,} bytes")
    if splitter.gain_without_limit() < _NOTICEABLE:
        return Bottleneck("extra-work", "the limit on added work: raise --extra-work")
    if arena.tail >= arena.head:
        return tail
    return Bottleneck("stripes", "its tiles: smaller ones would cost more overhead than they save")


def with_int8_inputs(model: Model) -> Rewrite | None:
    """Return the model with int8 for its float32 inputs, if any. It serves only to be measured."""
    editor, main = Editor(model), model.main
    floats = [main.tensors[i] for i in main.inputs if main.tensors[i].type == "float32"]
    editor.signatures = []
    widened: dict[Operator, list[tuple[int, int]]] = {}
    for tensor in floats:
        readers = [op for op in main.operators if tensor.index in op.inputs]
        if not readers:
            continue
        if len(readers) == 1 and readers[0].opcode == Op.QUANTIZE:
            editor.main.remove(readers[0])
            narrow = readers[0].outputs[0]
        else:
            narrow = editor.main.tensor(tensor, type="int8", quantization=per_tensor(1, 0)).index
            widened.setdefault(readers[0], []).append((narrow, tensor.index))
        editor.main.inputs = [narrow if i == tensor.index else i for i in editor.main.inputs]
    for reader, pairs in widened.items():
        with editor.main.replacing(reader):
            for narrow, wide in pairs:
                editor.main.add(Op.DEQUANTIZE, [narrow], [wide])
            editor.main.copy(reader)
    return Rewrite.of(editor) if floats else None


@dataclass(frozen=True, slots=True)
class Remedy:
    flags: str | None
    """The flags of `microtwin optimize` to use, or None if none can make the model fit."""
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
    """Say, without a search, what `optimize` could do for a runnable model over its budget."""
    levels = list(Level) if device.build.library.aliasing.safe_offset else list(Level)[:-1]
    floor = _floor(graph, device, levels[-1])
    if floor > ram:
        return Remedy(None, floor, proved=False)
    remedy = Remedy(f"--split --ram {ram}", floor, proved=False)
    tail = measure_arena(graph, device).tail
    for level in reversed(levels):
        planner = OfflinePlanner(graph, Request(device, level)).search(_EFFORT)
        if planner.placement.size + tail > ram or (found := planner.finish().arena.minimum) > ram:
            break
        remedy = Remedy(_FLAGS[level], found, proved=True)
    return remedy


def _floor(graph: Graph, device: Device, level: Level) -> int:
    """Return the least head, plus the tail that no rewrite removes."""
    simplifier = DeviceSimplifier(graph, Request(device, level, build=device.build.name))
    simplifier.make_free()
    graph = simplifier.current.graph
    needs = find_needs(graph, device, level, copies=True)
    network = Network(graph, needs, range(len(graph.nodes[0])))
    sizes, arena = device.build.abi.sizes, measure_arena(graph, device)
    # A PAD goes with its result and its constant, and alignment may come out otherwise.
    pads = [allocations_of(pad, device.build) for each in network.layers for pad in each.nodes[:-1]]
    removable = sum(pad.tail + sizes.node + 2 * sizes.tensor for pad in pads) + 4 * ALIGNMENT
    for subgraph in graph.model.subgraphs:
        used = {index for op in subgraph.operators for index in (*op.inputs, *op.outputs)}
        unused = [tensor for tensor in subgraph.tensors if tensor.index not in used]
        removable += sum(sizes.tensor + tensor.is_variable * tensor.nbytes for tensor in unused)
    return min(least_head(network, needs), arena.head) + max(arena.tail - removable, 0)
