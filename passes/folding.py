"""Constant folding: storing what the graph computes without reading any input's values."""

from microtwin.interpreter import Node
from microtwin.passes.builder import GraphBuilder
from microtwin.schema import Op, Tensor

_SMALL_BYTES = 1024


def can_fold(node: Node) -> bool:
    """Return whether the node's outputs never change, and a file can store them."""
    return node.folded and all(t.size and t.type not in ("resource", "int4") for t in node.outputs)


def is_shape_arithmetic(node: Node) -> bool:
    """Return whether it is a foldable operator such as converters emit for an open batch size."""
    if not can_fold(node) or sum(tensor.nbytes for tensor in node.outputs) > _SMALL_BYTES:
        return False
    if node.output.type not in ("int32", "int64"):
        return node.operator.opcode in (Op.FILL, Op.ZEROS_LIKE)
    is_copy = node.operator.opcode == Op.RESHAPE and node.data.is_constant
    return not (is_copy and node.output.index in node.graph.model.subgraphs[node.subgraph].outputs)


def folded_outputs(b: GraphBuilder, node: Node | None = None) -> list[Tensor] | None:
    """Return constants that can replace a node's outputs, by default those of the builder's."""
    node = node or b.node
    if not can_fold(node):
        return None
    known = node.graph.known
    return [b.constant(known(node.subgraph, t.index), t.quantization) for t in node.outputs]
