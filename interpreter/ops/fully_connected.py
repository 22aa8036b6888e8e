"""FULLY_CONNECTED and BATCH_MATMUL."""

from dataclasses import replace

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import MatrixProduct
from microtwin.interpreter.core.registry import configures
from microtwin.interpreter.core.traits import ALL_DATA, WEIGHTED
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common import quirks
from microtwin.interpreter.ops.common.weights import (
    EXTRA_TYPES,
    TYPES,
    Scaling,
    SumOperands,
    configure_sum,
    has_wide_accumulator,
    read_sum_operands,
    row_quantizer,
)
from microtwin.schema import Array, Op, is_per_channel

_PLAIN, _SHUFFLED_16X1 = 0, 127
_BIAS_SCALE_TOLERANCE = 0.02
"""In steps of the output."""
_TFLM_LARGEST_RANK = 5


@configures(Op.FULLY_CONNECTED, types=TYPES, extra_types=EXTRA_TYPES, roles=WEIGHTED)
def configure_fully_connected(node: Node) -> MatrixProduct:
    data, weights = node.input(0), node.input(1, rank=2)
    operands = read_sum_operands(node, channel_axis=0)
    units, depth = weights.shape
    if data.size % depth:
        message = f"is {weights.describe()}, which does not fit the input {data.describe()}"
        raise node.error(message, weights)
    rows = data.size // depth
    # TFLM takes any output shape with the right last axis and size, whatever keep_num_dims says.
    if node.output.shape[-1:] != (units,) or node.output.size != rows * units:
        declared = node.output.shape
        keep = node.options.keep_num_dims and data.shape[-1:] == (depth,)
        node.set_output_shape((*data.shape[:-1], units) if keep else (rows, units))
        if declared[-1:] == (1,) != (units,) and np.prod(declared) == rows * units:
            message = f"has the shape {list(declared)}, but TFLM needs the {units} units last"
            node.tflm_misbehaves(
                "dense-output-shape", message, node.output, "Correct the shape", cause=Cause.SHAPE
            )
    node.multiply_adds = rows * weights.size
    if node.options.weights_format != _PLAIN:
        operands = replace(operands, weight_values=_unshuffled(node))
    scaling: Scaling = "real" if data.type == "uint8" else "float64"
    if operands.runs_in_tflm:
        operands = _as_tflm_reads(node, operands)
        scaling = "float64" if is_per_channel(weights) else "versioned product"
    wide = has_wide_accumulator(node, operands)
    total = configure_sum(node, operands, row_quantizer(node), wide=wide, scaling=scaling)
    return MatrixProduct(total, (rows, depth), transpose_data=False, transpose_weights=True)


def _unshuffled(node: Node) -> Array:
    """Return Circle's format 127, stored as [units / 16, depth, 16], as [units, depth]."""
    weights, values, layout = node.input(1), node.known(1), node.options.weights_format
    fix = "Export the model without shuffling its weights"
    if layout != _SHUFFLED_16X1:
        raise node.error(f"has the weights format {layout}", weights, fix, cause=Cause.OPTIONS)
    units, depth = weights.shape
    if values is None or units % 16:
        raise node.error("is shuffled, so must be a constant with 16 * n rows", weights, fix)
    node.tflm_refuses("shuffled-weights", "is shuffled, which TFLM cannot read", weights, fix)
    return values.reshape(-1, depth, 16).swapaxes(1, 2).reshape(units, depth)


def _as_tflm_reads(node: Node, operands: SumOperands) -> SumOperands:
    weights = operands.weights
    if weights.quantization is None:
        return operands
    if not weights.quantization.per_channel:
        quirks.report_asymmetric_weights(node, weights)
        _check_bias_scale(
            node, operands, node.quantization(operands.data)[0] * weights.quantization.scale
        )
        return operands
    if weights.type == "int4":
        message = "is int4 with a scale per channel, which TFLM has for convolutions only"
        node.tflm_refuses("dense-int4-per-channel", message, weights, quirks.PER_TENSOR)
    symmetric = quirks.ignore_zero_point(node, weights)
    return operands if symmetric is weights else replace(operands, weights=symmetric)


def _check_bias_scale(node: Node, operands: SumOperands, expected: float) -> None:
    if operands.bias is None:
        return
    found = quirks.bias_scale(operands.bias)
    if not abs(found - expected) / node.quantization(operands.output)[0] <= _BIAS_SCALE_TOLERANCE:
        message = f"has the scale {found:g}, but TFLM needs input times weights, {expected:g}"
        node.tflm_refuses("bias-scale", message, operands.bias, "Quantise the bias with that scale")


@configures(
    Op.BATCH_MATMUL,
    types=each("T, T -> T", "float32 int8 int16"),
    extra_types=["float32, int8 -> float32", "int16, int8 -> int16"],
    roles=ALL_DATA,
)
def configure_batch_matmul(node: Node) -> MatrixProduct:
    left, right, adj_x, adj_y = *node.inputs, node.options.adj_x, node.options.adj_y
    for tensor in (left, right):
        node.require(len(tensor.shape) >= 2, f"is {tensor.describe()}, not a matrix", tensor)
    rows, depth = left.shape[-2:][:: -1 if adj_x else 1]
    right_depth, columns = right.shape[-2:][:: -1 if adj_y else 1]
    rank = max(len(left.shape), len(right.shape))
    batches = [(1,) * (rank - len(t.shape)) + t.shape[:-2] for t in (left, right)]
    fits = depth == right_depth and all(
        a == b or 1 in (a, b) for a, b in zip(*batches, strict=True)
    )
    node.require(fits, f"cannot multiply {left.describe()} by {right.describe()}")
    operands = read_sum_operands(
        node, channel_axis=len(right.shape) - (2 if adj_y else 1), bias=None
    )
    if rank > min(_TFLM_LARGEST_RANK, len(node.output.shape)):
        message = (
            f"has operands of rank {rank}; TFLM takes at most 5, and no more than the output's"
        )
        node.tflm_refuses(
            "matmul-rank-limit",
            message,
            fix="Merge the batch axes with a reshape",
            cause=Cause.SHAPE,
        )
    node.set_output_shape((*map(max, *batches), rows, columns))
    node.multiply_adds = node.output.size * depth
    wide = left.type == "int16"
    if operands.is_integer and left.type == right.type:
        operands = replace(operands, weights=quirks.first_scale_only(node, right))
    for tensor in filter(quirks.has_zero_point, (left, right, node.output) if wide else ()):
        node.tflm_refuses(
            "int16-zero-point", "is int16 with a zero point", tensor, quirks.SYMMETRIC
        )
    total = configure_sum(
        node, operands, row_quantizer(node), wide=wide, scaling="versioned product"
    )
    return MatrixProduct(total, left.shape, bool(adj_x), bool(adj_y))
