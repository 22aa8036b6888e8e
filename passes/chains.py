"""Finds chains of element-wise operators that are together a function of one 8-bit tensor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter import Graph, Node
from microtwin.interpreter.core.primitives import Evaluator, Map, every_value
from microtwin.schema import Array, Tensor


@dataclass(frozen=True, eq=False)
class Chain:
    source: Tensor
    table: Array
    """The result for each value of the source, by its byte read as uint8.

    If it depends on the channel too, it has a row for each."""
    nodes: frozenset[Node]
    """The operators that the table replaces."""


def find_chains(
    graph: Graph, nodes: Sequence[Node] | None = None, kept: Collection[int] = (), channels: int = 1
) -> dict[int, Chain]:
    """Return, by tensor index, the chain that ends in each result that is needed elsewhere.

    Chains are made of `nodes`, by default all. A constant may differ between so many `channels`.
    """
    main, everything = graph.model.subgraphs[graph.entry], graph.nodes[graph.entry]
    nodes = everything if nodes is None else nodes
    longest = _follow(nodes, set(), channels)
    inner = {node for chain in longest.values() for node in chain.nodes}
    read_outside = (t.index for node in everything if node not in inner for t in node.inputs)
    needed = {*main.outputs, *kept, *read_outside}
    # A tensor that is kept anyway starts a new chain, so that the old source can die.
    chains = longest | _follow(nodes, needed, channels)
    return {index: chain for index, chain in chains.items() if index in needed}


def _follow(nodes: Sequence[Node], starts: set[int], channels: int) -> dict[int, Chain]:
    chains: dict[int, Chain] = {}
    for node in nodes:
        if chain := _extended(node, chains, starts, channels):
            chains[node.output.index] = chain
    return chains


def _extended(
    node: Node, chains: dict[int, Chain], starts: set[int], channels: int
) -> Chain | None:
    """Return the chain that ends in this node, if it is a function of one 8-bit tensor."""
    primitive = node.primitive
    if node.folded or not isinstance(primitive, Map) or primitive.failure:
        return None
    if node.output.is_variable or any(x.operation == "array" for x in primitive.expression.nodes()):
        return None
    links: dict[int, Chain] = {}
    values: dict[int, Array] = {}
    for position in primitive.expression.inputs():
        tensor, constant = node.input(position), node.known(position)
        if constant is not None and constant.size and np.all(constant == constant.flat[0]):
            values[position] = constant.reshape(-1)[:1]
        elif constant is not None and 1 < constant.size <= channels:
            if not primitive.shapes[position][-1] == node.output.shape[-1] == constant.size:
                return None
            values[position] = constant.reshape(-1, 1)
        elif constant is not None or tensor.size != node.output.size or tensor.is_variable:
            return None
        elif tensor.index in chains and not (tensor.index in starts and _is_byte(tensor)):
            links[position] = chains[tensor.index]
        elif _is_byte(tensor):
            links[position] = Chain(tensor, every_value(tensor.dtype), frozenset())
        else:
            return None
    if len({link.source.index for link in links.values()}) != 1:
        return None
    values |= {position: link.table for position, link in links.items()}
    with np.errstate(all="ignore"):
        table = Evaluator(primitive.expression)(*(values.get(i, 0) for i in range(max(values) + 1)))
    members = frozenset({node}).union(*(link.nodes for link in links.values()))
    return Chain(next(iter(links.values())).source, table, members)


def _is_byte(tensor: Tensor) -> bool:
    return tensor.type in ("int8", "uint8")
