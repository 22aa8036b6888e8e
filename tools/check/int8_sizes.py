"""Sizing a float model as int8, by measuring a copy with int8 types and made-up scales."""

import numpy as np

from microtwin.interpreter import Graph, Verdict, roles_of
from microtwin.schema import Array, Editor, Op, Quantization, SubgraphEditor, Tensor

_ACTIVATION = 1 / 128, 0
_FIXED_OUTPUTS: dict[int, tuple[float, int]] = {
    Op.SOFTMAX: (1 / 256, -128),
    Op.LOGISTIC: (1 / 256, -128),
    Op.LOG_SOFTMAX: (1 / 16, 127),
}


def as_int8(graph: Graph) -> Graph | None:
    """Return a graph with the sizes, but not the numbers, that the converter would give.

    It is None if some operator has no int8 form that is this simple.
    """
    editor = Editor(graph.stored_model)
    for subgraph in editor.subgraphs:
        old = subgraph.old
        for tensor in old.tensors:
            writer = old.writer(tensor.index)
            scale, zero = _FIXED_OUTPUTS.get(writer.opcode if writer else -1, _ACTIVATION)
            _retype(subgraph, tensor, "int8", np.full(1, scale), zero)
        for op in old.operators:
            roles, inputs = roles_of(op.opcode), dict(enumerate(old.inputs_of(op)))
            weights, bias = inputs.get(roles.weights or -1), inputs.get(roles.bias or -1)
            if weights and (values := weights.values()) is not None and values.ndim > 1:
                axis = 3 if op.opcode == Op.DEPTHWISE_CONV_2D else 0
                others = tuple(set(range(values.ndim)) - {axis})
                scales = np.abs(values).max(others, initial=1e-6) / 127
                _retype(subgraph, weights, "int8", scales, axis=axis)
                if bias and bias.size == len(scales):
                    _retype(subgraph, bias, "int32", scales * _ACTIVATION[0])
    result = Graph(editor.finish()[0], limits=graph.limits)
    return None if result.findings_of(Verdict.UNSUPPORTED) else result


def _retype(
    editor: SubgraphEditor, tensor: Tensor, type: str, scales: Array, zero: int = 0, axis: int = 0
) -> None:
    if tensor.type != "float32":
        return
    zeros, data = np.full(len(scales), zero), tensor.data
    if (values := tensor.values()) is not None:
        steps = np.swapaxes(np.atleast_1d(values), axis, -1) / scales
        stored = np.nan_to_num(steps).clip(-127, 127).swapaxes(axis, -1).astype(type)
        data = memoryview(stored.tobytes())
    quantization = Quantization(scales.astype(np.float32), zeros, axis)
    editor.update(tensor, type=type, quantization=quantization, data=data)
