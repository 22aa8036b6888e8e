"""Repairs that change a tensor's type or quantisation, and with it the model's numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin.interpreter import CONFIGURE, Finding, Node, is_scaled
from microtwin.interpreter.core.primitives import Lstm
from microtwin.passes.builder import GraphBuilder, Result, as_int8
from microtwin.passes.calls import with_values
from microtwin.passes.repair.editing import ModelRule, RepairEdit
from microtwin.passes.repair.layers import bias_quantization
from microtwin.schema import Op, Quantization, Tensor, is_per_channel

_INT64_TYPE_CODE = 4
_WEIGHT_LIMIT = 127
_KEEP_UINT8 = (Op.CAST, Op.CUSTOM, Op.IF, Op.WHILE, Op.ASSIGN_VARIABLE, Op.READ_VARIABLE)


def dequantize_weights(b: GraphBuilder) -> Result:
    operands = b.node.operands
    for position, tensor in enumerate(operands):
        if tensor and tensor.quantization and tensor.type in ("int8", "uint8", "int4", "int16"):
            values = b.node.known(position)
            if values is None:
                return None
            if b.edit.graph.model.format == "tflite":  # They are symmetric int8 in any case.
                zeros = np.zeros_like(tensor.quantization.zero_points)
                tensor = replace(
                    tensor, quantization=replace(tensor.quantization, zero_points=zeros)
                )
                values = values.view(np.int8)
            operands[position] = b.dequantized(with_values(tensor, values))
    return b.clone_op(operands)


def widen_biases(b: GraphBuilder) -> Result:
    node, operands = b.node, b.node.operands
    for position in [node.roles.bias] if node.roles.bias else Lstm.BIASES:
        if bias := operands[position]:
            if (values := node.known(position)) is None:
                return None
            operands[position] = b.constant(values.astype(np.int64), bias.quantization)
    declared = node.options.keys() & {"quantized_bias_type"}
    return b.clone_op(operands, None, **dict.fromkeys(declared, _INT64_TYPE_CODE))


def center_weights(b: GraphBuilder) -> Result:
    """Requantise weights that have a zero point, which TFLM's kernels do not subtract."""
    operands = b.node.operands
    return b.clone_op(operands) if _make_symmetric(b, operands) else None


def _make_symmetric(b: GraphBuilder, operands: list[Tensor | None]) -> bool:
    """Requantise a layer's weights to symmetric int8. A channel that fits keeps its values."""
    node, weights_at, bias_at = b.node, b.node.roles.weights, b.node.roles.bias
    if weights_at is None or bias_at is None or node.operator.opcode == Op.SVDF:
        return False
    weights, bias = node.input(weights_at), node.optional_input(bias_at)
    values, found = node.known(weights_at), weights.quantization
    if values is None or found is None or (bias and node.known(bias_at) is None):
        return False
    axis = 3 if node.operator.opcode == Op.DEPTHWISE_CONV_2D else 0
    channels = np.moveaxis(values, axis, -1).astype(np.float64) - found.zero_points
    largest = np.abs(channels).reshape(-1, channels.shape[-1]).max(axis=0)
    stretch = (
        np.maximum(largest / _WEIGHT_LIMIT, 1) if largest.max() > _WEIGHT_LIMIT else np.ones(1)
    )
    scales = (found.scales * stretch).astype(np.float32)
    symmetric = Quantization(scales, np.zeros(len(scales), np.int64), axis * (len(scales) > 1))
    levels = np.moveaxis(np.rint(channels / stretch), -1, axis).astype(np.int8)
    operands[weights_at] = new_weights = b.constant(levels, symmetric)
    if bias:
        shrunk = np.rint(np.asarray(node.known(bias_at)).ravel() / stretch).astype(bias.dtype)
        operands[bias_at] = b.constant(shrunk, bias_quantization(node.data, new_weights))
    return True


@ModelRule
def convert_uint8(edit: RepairEdit, findings: Sequence[Finding]) -> list[Finding]:
    """Convert every uint8 layer to int8. The model's inputs and outputs stay uint8."""
    nodes = [node for node in edit.graph.all_nodes if node not in edit.taken and _can_be_int8(node)]
    converted = set(nodes)
    done = [finding for finding in findings if edit.node_of(finding) in converted]
    twins: dict[tuple[int, int], Tensor] = {}
    for node in nodes if done else ():
        editor, b = edit.editor.subgraphs[node.subgraph], GraphBuilder(edit, node)
        operands = b.node.operands
        if node.weights and node.weights.type == "uint8":
            _make_symmetric(b, operands)
        with editor.replacing(node.operator):
            for position, tensor in enumerate(operands):
                if tensor is None or not _is_legacy(tensor):
                    continue
                key = node.subgraph, tensor.index
                if tensor.data is not None:
                    twins[key] = b.signed(tensor)
                elif key not in twins:
                    twins[key] = editor.tensor(as_int8(tensor))
                    editor.add(Op.QUANTIZE, [tensor], [twins[key]])
                operands[position] = twins[key]
            outputs, kept = node.outputs, []
            for position, tensor in enumerate(outputs):
                if _is_legacy(tensor):
                    key = node.subgraph, tensor.index
                    if tensor.index in editor.outputs or not converted >= {*b.readers(tensor)}:
                        twins[key] = editor.tensor(as_int8(tensor))
                        kept.append(tensor)
                    else:
                        signed = as_int8(tensor).quantization
                        twins[key] = editor.update(tensor, type="int8", quantization=signed)
                    outputs[position] = twins[key]
            editor.copy(node.operator, operands, outputs)
            for tensor in kept:
                editor.add(Op.QUANTIZE, [twins[node.subgraph, tensor.index]], [tensor])
        edit.taken.add(node)
    return done


def _is_legacy(tensor: Tensor) -> bool:
    return tensor.type == "uint8" and tensor.quantization is not None


def _can_be_int8(node: Node) -> bool:
    operands = *node.inputs, *node.outputs
    legacy = any(map(_is_legacy, operands)) and not any(t.is_variable for t in operands)
    return legacy and node.operator.opcode not in _KEEP_UINT8


def compute_in_float(b: GraphBuilder) -> Result:
    """Dequantise, compute in float32 and quantise, as the last resort."""
    node, opcode = b.node, b.node.operator.opcode
    tensors = *node.inputs, *node.outputs
    if opcode not in CONFIGURE or not CONFIGURE[opcode].pure:
        return None
    if opcode in (Op.QUANTIZE, Op.DEQUANTIZE, Op.CAST) or not any(map(is_scaled, tensors)):
        return None
    if any(is_per_channel(t) and t.data is None for t in tensors):
        return None
    operands = [
        b.dequantized(t) if t and (is_scaled(t) or t.type == "int4" or t is node.bias) else t
        for t in b.node.operands
    ]
    like = [
        replace(t, type="float32", quantization=None) if is_scaled(t) else t for t in node.outputs
    ]
    results = b.emit_several(node.operator, operands, like)
    return [
        b.quantized(result, output) if is_scaled(output) else result
        for result, output in zip(results, node.outputs, strict=True)
    ]
