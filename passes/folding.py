"""Constant folding: storing what the graph computes without reading any input's values."""

from collections.abc import Collection

import numpy as np

from microtwin.interpreter import Graph, Node
from microtwin.passes.builder import GraphBuilder, GraphEdit
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.schema import Op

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


def fold(edit: GraphEdit, node: Node) -> None:
    """Replace a foldable node by its results."""
    editor, b = edit.editor.subgraphs[node.subgraph], GraphBuilder(edit, node)
    pairs = [(t, np.asarray(edit.graph.known(node.subgraph, t.index))) for t in node.outputs]
    if edit.lasting[node.subgraph].isdisjoint(node.operator.outputs):
        for tensor, values in pairs:
            data = memoryview(values.tobytes())
            editor.update(tensor, shape=tensor.shape, shape_signature=None, data=data, buffer=0)
        editor.remove(node.operator)
        edit.taken.add(node)
    else:  # The firmware expects its outputs in the arena.
        b.commit([b.constant(values, tensor.quantization) for tensor, values in pairs])


def store_shapes(graph: Graph, kept: Collection[int]) -> Rewrite:
    """Fold the main subgraph's shape arithmetic, since a SHAPE needs its input whole."""
    edit = GraphEdit(graph, kept)
    nodes = [
        n
        for n in graph.nodes[0]
        if is_shape_arithmetic(n) and edit.lasting[0].isdisjoint(n.operator.outputs)
    ]
    if not nodes:
        return Rewrite.unchanged(graph.stored_model)
    for node in nodes:
        fold(edit, node)
    return edit.finish(
        [Change("store-shapes", f"stored the results of {len(nodes)} operators on shapes")]
    )
