"""What a call costs on a device. Each is given to the `CostModel` as a graph of one operator."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol
from zlib import crc32

import numpy as np

from microtwin.devices import Device, allocations_of, node_defects, stored_bytes
from microtwin.devices.latency import layer_cost
from microtwin.interpreter import Graph, Node
from microtwin.passes import calls
from microtwin.passes.builder import node_alone
from microtwin.passes.calls import NEW, OpCall, call_of, join_call, resized, slice_call
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.sharing import overlaps_of
from microtwin.passes.tiling.layers import RowLayer, Rows, TileCalls, TilePadding
from microtwin.passes.tiling.orientation import Planar, row_axis
from microtwin.schema import Op, Shape, Tensor
from microtwin.static_alloc import align, shared_size

_PROPORTIONAL = "multiply_adds", "saving", "saved_input", "work"
_MANY_ROWS = 128


class Impossible(Exception):
    """The rewrite needs an operator that cannot be, or that the device gets wrong."""


class CallCost(NamedTuple):
    tail: int
    """The runtime's bookkeeping in the arena, with that for its result."""
    multiply_adds: int
    sound: bool
    """Whether the device has no finding on it."""
    scratch: int = 0
    saving: int = 0
    """How many bytes of its result can alias an input of `saved_input` bytes, if that dies."""
    saved_input: int = 0
    copies_onto_itself: bool = False
    work: int = 0
    """Instructions, or cycles where the device has only those."""
    constants: tuple[Hashable, ...] = ()


class CostModel(Protocol):
    """All that the search knows of a runtime."""

    tensor_bytes: int
    """The runtime's bookkeeping for each tensor."""
    has_slice: bool
    """Whether the firmware registers SLICE. Otherwise tiles are cut with STRIDED_SLICE."""

    def cost_of(self, node: Node) -> CallCost: ...


class TflmCosts:
    """The costs under a device's build of TFLM, for a model with these nodes."""

    def __init__(self, nodes: Iterable[Node], device: Device, level: Level) -> None:
        self._device, self._level = device, level
        self._weights = sum(map(stored_bytes, nodes))
        self.tensor_bytes = device.build.abi.sizes.tensor
        firmware = device.build.firmware
        self.has_slice = not firmware or Op.SLICE.name in firmware.operators

    def cost_of(self, node: Node) -> CallCost:
        if node.graph.findings:
            return CallCost(0, 0, sound=False)
        build, savings = self._device.build, [(0, 0)]
        aliasing, taken = build.library_of(node).aliasing, allocations_of(node, build)
        for overlap in overlaps_of(node, aliasing, self._level):
            source = node.graph.tensors[0][overlap.source[1]].nbytes
            savings.append((shared_size(node.output.nbytes, source, overlap.safe_offset), source))
        return CallCost(
            taken.tail + build.abi.sizes.node + self.tensor_bytes,
            node.multiply_adds,
            not node_defects(node, self._device),
            sum(map(align, taken.scratch)),
            *max(savings),
            aliasing.copies_onto_itself(node),
            round(layer_cost(node, self._device, self._weights).total),
        )


def total(costs: Sequence[CallCost]) -> CallCost:
    """Add up the costs of calls in one model, which share their equal constants."""
    tails, multiply_adds, sound, *_, work, constants = zip(*costs, strict=True)
    shared = tuple(set().union(*constants))
    return CallCost(sum(tails), sum(multiply_adds), all(sound), work=sum(work), constants=shared)


class CostCache:
    """Finds the cheapest sound calls for each tile, and asks the model once for equal calls."""

    def __init__(self, graph: Graph, model: CostModel) -> None:
        self._graph, self.model = graph, model
        self.known: dict[Hashable, tuple[CallCost, int]] = {}
        """Each cost that the model gave, with the size of that call's result."""
        self.form, self.slice, self.join = cache(self._form), cache(self._slice), cache(self._join)
        self.as_it_is = cache(self._as_it_is)

    def first_sound(self, ways: Iterable[Sequence[OpCall]]) -> list[tuple[OpCall, CallCost]]:
        for way in ways:
            costed = [(call, self.cost(call)) for call in way]
            if all(cost.sound for _, cost in costed):
                return costed
        raise Impossible

    def _as_it_is(self, layer: RowLayer) -> CallCost:
        return total([self.cost(call_of(node)) for node in layer.nodes])

    def _form(
        self, layer: RowLayer, rows: Rows, padding: TilePadding
    ) -> tuple[TileCalls, list[CallCost]]:
        for form in layer.forms(rows, padding):
            form = form._replace(calls=tuple(map(self._spelt, form.calls)))
            costs = list(map(self.cost, form.calls))
            if all(cost.sound for cost in costs):
                return form, costs
        raise Impossible

    def _slice(
        self, tensor: Tensor, length: int, start: int, extent: int
    ) -> tuple[OpCall, CallCost]:
        axis = row_axis(tensor)
        call = slice_call(resized(tensor, axis, length), axis, start, extent)
        return self._copy(self._spelt(call), tensor)

    def _join(self, tensor: Tensor, lengths: tuple[int, ...]) -> tuple[OpCall, CallCost]:
        axis = row_axis(tensor)
        return self._copy(join_call([resized(tensor, axis, n) for n in lengths], axis), tensor)

    def _spelt(self, call: OpCall) -> OpCall:
        """Return a new SLICE as a STRIDED_SLICE if the firmware needs that."""
        if self.model.has_slice or call.opcode != Op.SLICE or call.original:
            return call
        source, begin, _ = filter(None, call.operands)
        taken = calls.box(np.asarray(begin.values()).tolist(), call.result.shape)
        return replace(calls.strided_call(source, taken), results=call.results)

    def _copy(self, call: OpCall, tensor: Tensor) -> tuple[OpCall, CallCost]:
        """Cost a slice or a concatenation. Which rows it copies makes no difference."""
        key = call.opcode, len(call.operands), tensor.index, _rough(call.result.shape)
        cost = self.cost(call, key)
        if not cost.sound:
            raise Impossible
        shares = cost.copies_onto_itself and not isinstance(tensor, Planar)
        return call, cost._replace(saving=0, copies_onto_itself=shares)

    def cost(self, call: OpCall, key: Hashable = None) -> CallCost:
        key = key or _signature(call)
        if key not in self.known:
            self.known[key] = self.model.cost_of(node_alone(self._graph, call)), call.result.size
        cost, size = self.known[key]
        if size != call.result.size:
            scaled = {key: getattr(cost, key) * call.result.size // size for key in _PROPORTIONAL}
            cost = cost._replace(**scaled)
        constants = (tensor for tensor in call.operands if tensor and tensor.is_constant)
        return cost._replace(constants=tuple(map(_constant_key, constants)))


def _constant_key(tensor: Tensor) -> Hashable:
    if tensor.index != NEW:
        return tensor.index
    return tensor.shape, crc32(tensor.data or b"")


def _signature(call: OpCall) -> Hashable:
    """Return a key that is equal for calls with equal or proportional costs."""
    owner = call.original.index if call.original else call.result.index
    shapes = tuple(_rough(tensor.shape) for tensor in (*call.operands, call.result) if tensor)
    return call.opcode, owner, shapes, tuple(call.options.items())


def _rough(shape: Shape) -> Hashable:
    """Keep only the magnitude and parity of many rows, since tiles have countless heights."""
    rows = (
        n if n < _MANY_ROWS else (n.bit_length(), n >> n.bit_length() - 3, n % 2)
        for n in shape[:-1]
    )
    return *rows, shape[-1:]
