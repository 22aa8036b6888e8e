"""Replacing a chain of 8-bit functions of one value, such as SiLU, by a table of its results."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from microtwin.devices.latency import layer_cost
from microtwin.interpreter import MOST_CONCATENATED, Graph, Node, Trait, with_extent
from microtwin.passes.builder import GraphBuilder, Result, graph_of
from microtwin.passes.calls import shaped, with_values
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.planner import Request
from microtwin.passes.planning.sharing import find_needs
from microtwin.passes.tiling.orientation import height, row_axis
from microtwin.schema import Array, Op, Operator, Subgraph, Tensor, is_per_channel, make_options

_MOST_CHANNELS = 256
"""A constant for each channel needs a table for each, of 256 bytes of flash."""
_LEAST_GAIN = 1.25
"""How many times costlier than its table a chain must be."""


class TableRule:
    """The rule for one graph. It cuts a lookup into as few tiles as keep the arena's peak."""

    def __init__(self, graph: Graph, request: Request) -> None:
        device, level, kept = request.device, request.level, request.kept
        self._graph, self._device, self._level = graph, device, level
        self._loads = find_needs(graph, device, Level.PACK, kept).loads(graph.model)
        self._peak = max(
            find_needs(graph, device, level, kept, copies=request.copies)
            .loads(graph.model)
            .values(),
            default=0,
        )
        self._roots: dict[int, Tensor] = {}
        """For each tensor that is a function of one int8 tensor, value by value: that tensor."""
        faulty = {(f.location.subgraph, f.location.operator) for f in graph.findings}
        for node in graph.nodes[0]:
            sources = (self._roots.get(t.index, t) for t in node.inputs if not t.is_constant)
            root, *others = dict.fromkeys(sources) or [None]
            if root and not others and (0, node.operator.index) not in faulty and _maps(node, root):
                self._roots[node.output.index] = root

    def __call__(self, b: GraphBuilder) -> Result:
        node = b.node
        if node.subgraph or not self._ends_chain(b, node) or node.output.type != "int8":
            return None
        chain, root = self._chain(node), self._roots[node.output.index]
        replaced = {node}
        for link in reversed(chain[:-1]):
            if link.output.index not in b.edit.lasting[0] and replaced >= {*b.readers(link.output)}:
                replaced.add(link)
        count = self._tile_count(node, root)
        if self._work(replaced) <= _LEAST_GAIN * self._cost(root, count):
            return None
        table, axis, tiles = self._tabulated(chain, root), row_axis(root), []
        if table.ndim > 1 and axis == len(root.shape) - 1:
            count = 1
        for rows in np.array_split(range(height(root)), count):
            tile = b.sliced(root, axis, int(rows[0]), len(rows)) if count > 1 else root
            tiles.append(b.looked_up(tile, table, shaped(node.output, tile.shape)))
        return b.concatenated(tiles, axis)

    def _ends_chain(self, b: GraphBuilder, node: Node) -> bool:
        if not node.outputs or node.output.index not in self._roots:
            return False
        inner = (r.outputs and r.output.index in self._roots for r in b.readers(node.output))
        return node.output.index in b.edit.lasting[0] or not all(inner)

    def _chain(self, last: Node) -> list[Node]:
        """Return the nodes that lead from a root to this one, in order."""
        chain = [last]
        for node in chain:
            writers = (self._graph.writer(0, t) for t in node.inputs if t.index in self._roots)
            chain += {writer for writer in writers if writer and writer not in chain}
        return sorted(chain, key=lambda node: node.operator.index)

    def _tile_count(self, node: Node, root: Tensor) -> int:
        """Return the fewest tiles that fit under the peak. A lookup takes two int32 tensors."""
        own = sum(t.nbytes for t in {*node.inputs, node.output} if not t.is_constant)
        room = (self._peak - self._loads[node.operator.index] + own) / root.size
        lookup = 8 if self._level == Level.PACK else 5
        if room >= lookup:
            return 1
        # Beside a tile's lookup lie the input and the results of the tiles before it.
        counts = range(2, min(MOST_CONCATENATED, height(root)) + 1)
        return next((n for n in counts if 2 + (lookup - 2) / n <= room), max(counts, default=1))

    def _cost(self, root: Tensor, count: int) -> float:
        """Return what the lookups cost on the device, in so many tiles."""
        shape = (
            with_extent(root.shape, row_axis(root), height(root) // count)
            if count > 1
            else root.shape
        )
        kinds = "int8", "int32", "int32", "int8"
        tensors = [Tensor(index, "", shape, kind) for index, kind in enumerate(kinds)]
        constants: list[Array] = [np.array(128, np.int32), np.zeros(256, np.int8)]
        tensors += (
            replace(with_values(tensors[0], v), index=i) for i, v in enumerate(constants, 4)
        )
        steps = (Op.CAST, (0,)), (Op.ADD, (1, 4)), (Op.GATHER, (5, 2))
        operators = (
            Operator(i, op, t, (i + 1,), make_options(op, {})) for i, (op, t) in enumerate(steps)
        )
        probe = graph_of(self._graph, Subgraph(0, "", tuple(tensors), tuple(operators), (0,), (3,)))
        return count * self._work(probe.all_nodes)

    def _work(self, nodes: Iterable[Node]) -> float:
        return sum(layer_cost(node, self._device, 0).total for node in nodes)

    def _tabulated(self, chain: list[Node], root: Tensor) -> Array:
        """Run the chain on every byte. Return 256 results, or 256 for each channel."""
        tensors = list(self._graph.tensors[0])
        constants = {t.index: _by_channel(t) for n in chain for t in n.inputs if t.is_constant}
        channels = max((len(values) for values in constants.values()), default=1)
        every = np.arange(256, dtype=np.uint8).view(np.int8)[:, None].repeat(channels, 1)
        for index, values in {**constants, root.index: every}.items():
            tensors[index] = replace(with_values(tensors[index], values), index=index)
        for node in chain:
            tensors[node.output.index] = shaped(node.output, every.shape)
        operators = tuple(replace(node.operator, index=i) for i, node in enumerate(chain))
        graph = graph_of(self._graph, Subgraph(0, "", tuple(tensors), operators, (), ()))
        table = np.asarray(graph.known(0, chain[-1].output.index)).T
        return table if channels > 1 else table[0]


def _by_channel(constant: Tensor) -> Array:
    """Return a constant's one value, or else its values in one row."""
    values = np.asarray(constant.values()).reshape(-1)
    return values[:1] if (values == values[0]).all() else values


def _maps(node: Node, root: Tensor) -> bool:
    """Return whether each output value follows from the root's value there and from its channel.

    Floats are left out, since a device's maths library may round them otherwise than ours.
    """
    if Trait.ELEMENTWISE not in node.traits or node.folded or root.type != "int8":
        return False
    if (
        root.is_variable
        or node.output.is_variable
        or node.output.shape != root.shape
        or root.size < 2
    ):
        return False
    if any(t.dtype.kind not in "ib" or is_per_channel(t) for t in (*node.inputs, node.output)):
        return False
    varying = (t for t in node.inputs if t.is_constant and len(_by_channel(t)) > 1)
    return all(t.size == t.shape[-1] <= _MOST_CHANNELS for t in varying)
