"""Replacing a chain of 8-bit functions of one value, such as SiLU, by a table of its results."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from microtwin.devices.latency import layer_cost
from microtwin.interpreter import MOST_CONCATENATED, Graph, Node, Trait
from microtwin.passes.builder import GraphBuilder, Result, node_alone
from microtwin.passes.calls import OpCall, integers, resized, shaped, with_values
from microtwin.passes.chains import find_chains
from microtwin.passes.planning.levels import Level
from microtwin.passes.planning.planner import Request
from microtwin.passes.rewrite import nodes_with
from microtwin.passes.tiling.orientation import height, row_axis
from microtwin.schema import Op, Tensor

_MOST_CHANNELS = 256
"""A constant for each channel needs a table for each, of 256 bytes of flash."""
_LEAST_GAIN = 1.25
"""How many times costlier than its table a chain must be."""


class TableRule:
    """The rule for one graph. It cuts a lookup into as few tiles as keep the arena's peak."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self._graph, self._device, self._level = graph, request.device, request.level
        self._loads = replace(request, level=Level.PACK).needs(graph).loads(graph.model)
        self._peak = max(request.needs(graph).loads(graph.model).values(), default=0)
        faulty = nodes_with(graph, graph.findings)
        nodes = [node for node in graph.nodes[0] if node not in faulty and _is_exact(node)]
        self._chains = find_chains(graph, nodes, request.kept, _MOST_CHANNELS)

    def __call__(self, b: GraphBuilder) -> Result:
        node = b.node
        if node.subgraph or not node.outputs or not (chain := self._chains.get(node.output.index)):
            return None
        source, replaced = chain.source, {node}
        if (source.type, node.output.type, source.shape) != ("int8", "int8", node.output.shape):
            return None
        for link in sorted(chain.nodes, key=lambda link: -link.operator.index):
            if link.output.index not in b.edit.lasting[0] and replaced >= {*b.readers(link.output)}:
                replaced.add(link)
        axis, tiles = row_axis(source), []
        cuts_channels = chain.table.ndim > 1 and axis == len(source.shape) - 1
        count = 1 if cuts_channels else self._tile_count(node, source)
        if self._work(replaced) <= _LEAST_GAIN * self._cost(source, count):
            return None
        for rows in np.array_split(range(height(source)), count):
            tile = b.sliced(source, axis, int(rows[0]), len(rows)) if count > 1 else source
            tiles.append(b.looked_up(tile, chain.table, shaped(node.output, tile.shape)))
        return b.concatenated(tiles, axis)

    def _tile_count(self, node: Node, source: Tensor) -> int:
        """Return the fewest tiles that fit under the peak. A lookup takes two int32 tensors."""
        own = sum(t.nbytes for t in {*node.inputs, node.output} if not t.is_constant)
        room = (self._peak - self._loads[node.operator.index] + own) / source.size
        lookup = 8 if self._level == Level.PACK else 5
        if room >= lookup:
            return 1
        # Beside a tile's lookup lie the input and the results of the tiles before it.
        counts = range(2, min(MOST_CONCATENATED, height(source)) + 1)
        return next((n for n in counts if 2 + (lookup - 2) / n <= room), max(counts, default=1))

    def _cost(self, source: Tensor, count: int) -> float:
        """Return what the lookups cost on the device, in so many tiles."""
        tile = resized(source, row_axis(source), height(source) // count) if count > 1 else source
        narrow, wide = (Tensor(0, "", tile.shape, kind) for kind in ("int8", "int32"))
        lookup = (
            OpCall(Op.CAST, (narrow,), (wide,)),
            OpCall(Op.ADD, (wide, integers(128)), (wide,)),
            OpCall(Op.GATHER, (with_values(narrow, np.zeros(256, np.int8)), wide), (narrow,)),
        )
        return count * self._work(node_alone(self._graph, call) for call in lookup)

    def _work(self, nodes: Iterable[Node]) -> float:
        return sum(layer_cost(node, self._device, 0).total for node in nodes)


def _is_exact(node: Node) -> bool:
    """Return whether it is element-wise on integers. A device may round floats otherwise."""
    integral = all(t.dtype.kind in "ib" and t.size for t in (*node.inputs, *node.outputs))
    return integral and Trait.ELEMENTWISE in node.traits
