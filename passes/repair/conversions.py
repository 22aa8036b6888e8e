"""Repairs that change a tensor's type or quantisation, and with it the model's numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin.interpreter import CONFIGURE, Finding, Node, is_scaled
from microtwin.interpreter.core.primitives import Lstm
from microtwin.passes.builder import GraphBuilder, Result
from microtwin.passes.calls import as_int8, retyped, symmetric, with_values
from microtwin.passes.repair.editing import ModelRule, RepairEdit
from microtwin.passes.repair.layers import bias_quantization
from microtwin.schema import Op, Tensor, is_per_channel

_INT64_TYPE_CODE = 4
_WEIGHT_LIMIT = 127
_WEIGHT_TYPES = ("int8", "uint8", "int4", "int16")
_KEEP_UINT8 = (Op.CAST, Op.CUSTOM, Op.IF, Op.WHILE, Op.ASSIGN_VARIABLE, Op.READ_VARIABLE)


def dequantize_weights(b: GraphBuilder) -> Result:
    operands = b.node.operands
    for position, tensor in enumerate(operands):
        if tensor and (found := tensor.quantization) and tensor.type in _WEIGHT_TYPES:
            if (values := b.node.known(position)) is None:
                return None
            if b.edit.graph.model.format == "tflite":  # They are symmetric int8 in any case.
                found = replace(found, zero_points=np.zeros_like(found.zero_points))
                tensor, values = replace(tensor, quantization=found), values.view(np.int8)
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
    fits = largest.max() <= _WEIGHT_LIMIT
    stretch = np.ones(1) if fits else np.maximum(largest / _WEIGHT_LIMIT, 1)
    scales = found.scales * stretch
    levels = np.moveaxis(np.rint(channels / stretch), -1, axis).astype(np.int8)
    new_weights = b.constant(levels, symmetric(scales, axis if len(scales) > 1 else 0))
    operands[weights_at] = new_weights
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
    twins: list[dict[int, Tensor]] = [{} for _ in edit.graph.nodes]
    for node in nodes if done else ():
        b = GraphBuilder(edit, node)
        with b.editor.replacing(node.operator):
            _convert_to_int8(b, twins[node.subgraph], converted)
        edit.taken.add(node)
    return done


def _convert_to_int8(b: GraphBuilder, twins: dict[int, Tensor], converted: set[Node]) -> None:
    """Convert one node. `twins` has the int8 tensor for each uint8 one that has been reached."""
    node, editor, operands = b.node, b.editor, b.node.operands
    if node.weights and node.weights.type == "uint8":
        _make_symmetric(b, operands)
    for tensor in filter(_is_legacy, filter(None, operands)):
        if tensor.is_constant:
            twins[tensor.index] = b.signed(tensor)
        elif tensor.index not in twins:
            twins[tensor.index] = editor.tensor(as_int8(tensor))
            editor.add(Op.QUANTIZE, [tensor], [twins[tensor.index]])
    kept = []
    for tensor in filter(_is_legacy, node.outputs):
        stays = tensor.index in editor.outputs or not converted >= {*b.readers(tensor)}
        make, signed = editor.tensor if stays else editor.update, as_int8(tensor).quantization
        twins[tensor.index] = make(tensor, type="int8", quantization=signed)
        kept += [tensor] if stays else []
    sides = ([t and twins.get(t.index, t) for t in side] for side in (operands, node.outputs))
    editor.copy(node.operator, *sides)
    for tensor in kept:
        editor.add(Op.QUANTIZE, [twins[tensor.index]], [tensor])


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
    like = [retyped(t, "float32") if is_scaled(t) else t for t in node.outputs]
    pairs = zip(b.with_operands(operands, like), node.outputs, strict=True)
    return [b.quantized(real, output) if is_scaled(output) else real for real, output in pairs]
