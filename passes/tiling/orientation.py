"""Which axis of a tensor is cut into tiles.

Its rows are its first axis longer than 1. So a tile is contiguous in memory, and networks over
time need no case of their own. The exception is an image whose channels come first, as between
the TRANSPOSEs of a model from PyTorch.
"""

from collections import defaultdict
from dataclasses import dataclass, fields, replace

from microtwin.interpreter import Graph, Node, Trait
from microtwin.schema import Op, Tensor

_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_PLANAR_ROWS = 2
_KEEP_LAYOUT = (Op.PAD, Op.PADV2, Op.CONCATENATION)


@dataclass(frozen=True, slots=True, eq=False)
class Planar(Tensor):
    """An image with its channels first. Its tiles are scattered, so they are always copied."""


def row_axis(tensor: Tensor) -> int:
    if isinstance(tensor, Planar):
        return _PLANAR_ROWS
    return next((axis for axis, extent in enumerate(tensor.shape) if extent > 1), 0)


def height(tensor: Tensor) -> int:
    return tensor.shape[row_axis(tensor)] if tensor.shape else 1


def keeps_layout(node: Node) -> bool:
    return Trait.ELEMENTWISE in node.traits or node.operator.opcode in _KEEP_LAYOUT


def oriented(graph: Graph) -> Graph:
    """Return the graph with its channels-first tensors marked as `Planar`."""
    pending: list[Tensor] = []
    neighbours: dict[int, list[Tensor]] = defaultdict(list)
    for node in graph.nodes[0]:
        operands = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.data is None]
        if keeps_layout(node):
            for tensor in operands:
                neighbours[tensor.index] += operands
        elif node.operator.opcode == Op.TRANSPOSE and (order := node.known(1)) is not None:
            pending += [node.output] * (order.tolist() == _TO_CHANNELS_FIRST)
            pending += [node.input(0)] * (order.tolist() == _TO_CHANNELS_LAST)
    model, marked = graph.stored_model, {}
    while pending:
        tensor = model.main.tensors[pending.pop().index]
        is_image = len(tensor.shape) == 4 and min(tensor.shape[1:3]) > 1 and tensor.data is None
        if is_image and tensor.index not in marked:
            given = {f.name: getattr(tensor, f.name) for f in fields(tensor) if f.init}
            marked[tensor.index] = Planar(**given)
            pending += neighbours[tensor.index]
    if not marked:
        return graph
    main = replace(model.main, tensors=tuple(marked.get(t.index, t) for t in model.main.tensors))
    return Graph(replace(model, subgraphs=(main, *model.subgraphs[1:])), limits=graph.limits)
