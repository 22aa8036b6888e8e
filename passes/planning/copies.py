"""The tensors of the main subgraph that are plain copies of stretches of others.

A plan may lay such a copy on what it copies, if the kernel is known to survive that.
"""

from collections.abc import Callable, Iterator, Mapping
from math import prod

from microtwin.devices import Aliasing
from microtwin.interpreter import Graph, Node
from microtwin.interpreter.core.primitives import Concatenation
from microtwin.passes.planning.protection import state_tensors
from microtwin.schema import Op, Tensor
from microtwin.static_alloc import ALIGNMENT, BufferKey, Content, TensorKey, excerpt, joined, units

_Stretch = tuple[Tensor, int, int]
"""A source, where its bytes start in it, and how many they are."""


def find_contents(graph: Graph, aliasing: Mapping[Node, Aliasing]) -> dict[BufferKey, Content]:
    state, numbered = state_tensors(graph.model), 0
    contents: dict[BufferKey, Content] = {}

    def fresh(nbytes: int) -> Content:
        nonlocal numbered
        numbered += units(nbytes)
        return (range(numbered - units(nbytes), numbered),)

    for node in graph.nodes[0]:
        find = _STRETCHES.get(node.operator.opcode)
        if not (find and aliasing[node].copies_onto_itself(node)):
            continue
        if TensorKey(0, node.output.index) in state:
            continue
        runs: list[range] = []
        written = 0
        for source, start, nbytes in find(node):
            key, end = TensorKey(0, source.index), written + nbytes
            # A last unit that is not full would be shared with the next stretch.
            ends_well = end == node.output.nbytes or not end % ALIGNMENT
            aligned = ends_well and not start % ALIGNMENT and not written % ALIGNMENT
            if aligned and source.data is None and key not in state:
                runs += fresh(written - ALIGNMENT * sum(map(len, runs)))
                whole = contents[key] = contents.get(key) or fresh(source.nbytes)
                runs += excerpt(whole, units(start), units(start + nbytes))
            written = end
        if runs:
            runs += fresh(max(written - ALIGNMENT * sum(map(len, runs)), 0))
            contents[TensorKey(0, node.output.index)] = joined(runs)
    return contents


def _whole(node: Node) -> Iterator[_Stretch]:
    yield node.input(0), 0, node.output.nbytes


def _slice(node: Node) -> Iterator[_Stretch]:
    source, begin, shape = node.input(0), node.known(1), node.output.shape
    cut_axes = [axis for axis, extent in enumerate(shape) if extent != source.shape[axis]]
    if begin is not None and prod(shape[: max(cut_axes, default=0)]) == 1:
        skipped = sum(at * prod(source.shape[i + 1 :]) for i, at in enumerate(begin.tolist()))
        yield source, skipped * source.dtype.itemsize, node.output.nbytes


def _concatenation(node: Node) -> Iterator[_Stretch]:
    join = node.primitive_as(Concatenation)
    if prod(node.output.shape[: join.axis]) == 1 and not join.requantizes:
        yield from ((source, 0, source.nbytes) for source in node.inputs)


_STRETCHES: dict[int, Callable[[Node], Iterator[_Stretch]]] = {
    **dict.fromkeys((Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS), _whole),
    Op.CONCATENATION: _concatenation,
    Op.SLICE: _slice,
}
"""What the output is made of, in order. Nothing if it is interleaved."""
