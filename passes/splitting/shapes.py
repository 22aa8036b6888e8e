"""Storing the shapes that a graph computes, since a SHAPE needs its input whole."""

from collections.abc import Collection

from microtwin.interpreter import Graph
from microtwin.passes.rewrite import Change, Rewrite
from microtwin.schema import Editor

_MOST_NUMBERS = 16


def store_shapes(graph: Graph, kept: Collection[int]) -> Rewrite:
    """Converters compute them for a batch size that is left open, though TFLM never changes it."""
    editor, lasting = Editor(graph.stored_model), {*graph.model.main.outputs, *kept}
    stored = [
        node
        for node in graph.nodes[0]
        if node.folded
        and all(t.type in ("int32", "int64") and 0 < t.size <= _MOST_NUMBERS for t in node.outputs)
        and lasting.isdisjoint(node.operator.outputs)
    ]
    if not stored:
        return Rewrite.unchanged(graph.stored_model)
    for node in stored:
        editor.main.remove(node.operator)
        for tensor in node.outputs:
            values = graph.known(0, tensor.index)
            assert values is not None
            data = memoryview(values.tobytes())
            editor.main.update(tensor, shape=tensor.shape, data=data, buffer=0)
    change = Change("store-shapes", f"stored the results of {len(stored)} operators on shapes")
    return Rewrite.of(editor, [change])
