"""What a call would cost on the device. Each is put to the device as a model of one operator."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from zlib import crc32

from microtwin.devices import Device, allocations_of, node_defects
from microtwin.devices.esp_nn import stored_bytes
from microtwin.devices.latency import layer_cost
from microtwin.interpreter import Graph
from microtwin.passes.calls import NEW, Call, call_of, join_call, resized, slice_call
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.sharing import overlaps_of
from microtwin.passes.splitting.layers import Edges, Form, Layer, Rows
from microtwin.passes.splitting.orientation import Planar, row_axis
from microtwin.schema import ABSENT, Operator, Subgraph, Tensor, make_options
from microtwin.static_alloc import align, shared_size


class Impossible(Exception):
    """The rewrite needs an operator that cannot be, or that the device gets wrong."""


class Price(NamedTuple):
    tail: int
    """With the record of its result."""
    multiply_adds: int
    sound: bool
    """Whether the device has no finding on it."""
    scratch: int = 0
    saving: int = 0
    """How much of its result can lie on an input, which has `saved_input` bytes, if that dies."""
    saved_input: int = 0
    copies_onto_itself: bool = False
    work: int = 0
    """Instructions, or cycles where the device has only those."""
    constants: tuple[Hashable, ...] = ()


def total(prices: Sequence[Price]) -> Price:
    """Of calls in one model, which share their equal constants."""
    tails, multiply_adds, sound, *_, work, constants = zip(*prices, strict=True)
    shared = tuple(set().union(*constants))
    return Price(sum(tails), sum(multiply_adds), all(sound), work=sum(work), constants=shared)


class Pricer:
    def __init__(self, graph: Graph, device: Device, level: Level) -> None:
        self._graph, self._device, self._level = graph, device, level
        self._prices: dict[Hashable, Price] = {}
        self.tensor_record = device.build.abi.sizes.tensor
        self.probes = 0
        self._weights = sum(map(stored_bytes, graph.all_nodes))
        self.form, self.slice, self.join = cache(self._form), cache(self._slice), cache(self._join)
        self.as_it_is = cache(self._as_it_is)

    def first_sound(self, ways: Iterable[Sequence[Call]]) -> list[tuple[Call, Price]]:
        for calls in ways:
            priced = [(call, self.price(call)) for call in calls]
            if all(price.sound for _, price in priced):
                return priced
        raise Impossible

    def _as_it_is(self, layer: Layer) -> Price:
        return total([self.price(call_of(node)) for node in layer.nodes])

    def _form(self, layer: Layer, rows: Rows, edges: Edges) -> tuple[Form, list[Price]]:
        for form in layer.forms(rows, edges):
            prices = list(map(self.price, form.calls))
            if all(price.sound for price in prices):
                return form, prices
        raise Impossible

    def _slice(self, tensor: Tensor, length: int, start: int, extent: int) -> tuple[Call, Price]:
        axis = row_axis(tensor)
        call = slice_call(resized(tensor, axis, length), axis, start, extent)
        return self._copy(call, tensor)

    def _join(self, tensor: Tensor, lengths: tuple[int, ...]) -> tuple[Call, Price]:
        axis = row_axis(tensor)
        return self._copy(join_call([resized(tensor, axis, n) for n in lengths], axis), tensor)

    def _copy(self, call: Call, tensor: Tensor) -> tuple[Call, Price]:
        """Which rows are copied makes no difference to a kernel's needs."""
        price = self.price(call, (call.opcode, len(call.operands), tensor.index, call.result.shape))
        if not price.sound:
            raise Impossible
        shares = price.copies_onto_itself and not isinstance(tensor, Planar)
        return call, price._replace(saving=0, copies_onto_itself=shares)

    def price(self, call: Call, key: Hashable = None) -> Price:
        key = key or _signature(call)
        if key not in self._prices:
            self._prices[key] = self._probe(call)
        constants = (t for t in call.operands if t and t.data is not None)
        return self._prices[key]._replace(constants=tuple(map(constant_key, constants)))

    def _probe(self, call: Call) -> Price:
        self.probes += 1
        graph = self._alone(call)
        (node,) = graph.all_nodes
        if graph.findings:
            return Price(0, 0, sound=False)
        build, savings = self._device.build, [(0, 0)]
        aliasing, taken = build.library_of(node).aliasing, allocations_of(node, build)
        for overlap in overlaps_of(node, aliasing, self._level):
            source = graph.tensors[0][overlap.source[1]].nbytes
            savings.append((shared_size(call.result.nbytes, source, overlap.lead), source))
        return Price(
            taken.tail + build.abi.sizes.node + self.tensor_record,
            node.multiply_adds,
            not node_defects(node, self._device),
            sum(map(align, taken.scratch)),
            *max(savings),
            aliasing.copies_onto_itself(node),
            round(layer_cost(node, self._device, self._weights).total),
        )

    def _alone(self, call: Call) -> Graph:
        operands = [*call.operands, call.result]
        tensors = tuple(replace(t, index=i) for i, t in enumerate(filter(None, operands)))
        numbers = iter(range(len(tensors)))
        *inputs, output = (next(numbers) if tensor else ABSENT for tensor in operands)
        options = {**(call.original.options if call.original else {}), **call.options}
        op = Operator(0, call.opcode, tuple(inputs), (output,), make_options(call.opcode, options))
        sources = tuple(tensor.index for tensor in tensors[:-1] if tensor.data is None)
        main = Subgraph(0, "", tensors, (op,), sources, (output,))
        model = replace(self._graph.model, subgraphs=(main,), metadata={}, signatures=())
        return Graph(model, limits=self._graph.limits)


def constant_key(tensor: Tensor) -> Hashable:
    if tensor.index != NEW:
        return tensor.index
    return tensor.shape, crc32(tensor.data or b"")


def _signature(call: Call) -> Hashable:
    """Calls with the same one have the same needs."""
    owner = call.original.index if call.original else call.result.index
    shapes = tuple(tensor.shape for tensor in (*call.operands, call.result) if tensor)
    return call.opcode, owner, shapes, tuple(call.options.items())
