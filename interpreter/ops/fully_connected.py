"""FULLY_CONNECTED and BATCH_MATMUL."""

import numpy as np

from microtwin.interpreter.core import Cause, Node, configures, each
from microtwin.interpreter.core.primitives import MatrixProduct
from microtwin.interpreter.core.traits import ALL_DATA
from microtwin.interpreter.ops.common import checks, quirks, weighted
from microtwin.interpreter.ops.common.weighted import SumOperands, configure_sum, read_sum_operands
from microtwin.schema import Array, Op, is_per_channel

_PLAIN, _SHUFFLED_16X1 = 0, 127
_BIAS_SCALE_TOLERANCE = 0.02
"""How far TFLM lets a bias' scale be off, in steps of the output."""
_TFLM_LARGEST_RANK = 5


@weighted.layer(Op.FULLY_CONNECTED)
def configure_fully_connected(node: Node) -> MatrixProduct:
    data, weights = node.input(0), node.input(1, rank=2)
    operands = read_sum_operands(node, channel_axis=0)
    units, depth = weights.shape
    fault = f"which does not fit the input {data.describe()}"
    checks.expect(node, weights, data.size % depth == 0, fault)
    rows = data.size // depth
    # TFLM takes any output shape with the right last axis and size, whatever keep_num_dims says.
    if node.output.shape[-1:] != (units,) or node.output.size != rows * units:
        declared = node.output.shape
        keep = node.options.keep_num_dims and data.shape[-1:] == (depth,)
        node.set_output_shape((*data.shape[:-1], units) if keep else (rows, units))
        if declared[-1:] == (1,) != (units,) and np.prod(declared) == rows * units:
            message = f"has the shape {list(declared)}, but TFLM needs the {units} units last"
            fix = "Correct the shape"
            node.tflm_misbehaves("dense-output-shape", message, node.output, fix, cause=Cause.SHAPE)
    node.multiply_adds = rows * weights.size
    if node.options.weights_format != _PLAIN:
        operands.weight_values = _unshuffled(node)
    scaling: weighted.Scaling = "real" if data.type == "uint8" else "float64"
    if operands.runs_in_tflm:
        _read_as_tflm(node, operands)
        scaling = "float64" if is_per_channel(weights) else "versioned product"
    wide = weighted.has_wide_accumulator(node, operands)
    total = configure_sum(node, operands, weighted.row_quantizer(node), wide=wide, scaling=scaling)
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


def _read_as_tflm(node: Node, operands: SumOperands) -> None:
    weights = operands.weights
    if is_per_channel(weights):
        if weights.type == "int4":
            message = "is int4 with a scale per channel, which TFLM has for convolutions only"
            node.tflm_refuses("dense-int4-per-channel", message, weights, quirks.PER_TENSOR)
        operands.weights = quirks.ignore_zero_point(node, weights)
    elif weights.quantization:
        quirks.report_asymmetric_weights(node, weights)
        product = node.quantization(operands.data)[0] * weights.quantization.scale
        if operands.bias:
            slack = _BIAS_SCALE_TOLERANCE * node.quantization(operands.output)[0]
            quirks.report_bias_scale(node, operands.bias, "input", product, slack)


@configures(
    Op.BATCH_MATMUL,
    types=each("T, T -> T", "float32 int8 int16"),
    extra_types=["float32, int8 -> float32", "int16, int8 -> int16"],
    roles=ALL_DATA,
)
def configure_batch_matmul(node: Node) -> MatrixProduct:
    left, right, adj_x, adj_y = *node.inputs, node.options.adj_x, node.options.adj_y
    for tensor in (left, right):
        checks.expect(node, tensor, len(tensor.shape) >= 2, "not a matrix")
    rows, depth = left.shape[-2:][:: -1 if adj_x else 1]
    right_depth, columns = right.shape[-2:][:: -1 if adj_y else 1]
    rank = max(len(left.shape), len(right.shape))
    batches = [(1,) * (rank - len(t.shape)) + t.shape[:-2] for t in (left, right)]
    broadcasts = all(a == b or 1 in (a, b) for a, b in zip(*batches, strict=True))
    message = f"cannot multiply {left.describe()} by {right.describe()}"
    node.require(depth == right_depth and broadcasts, message)
    operands = read_sum_operands(node, len(right.shape) - (2 if adj_y else 1), bias=None)
    if rank > min(_TFLM_LARGEST_RANK, len(node.output.shape)):
        limit = "TFLM takes at most 5, and no more than the output's"
        message = f"has operands of rank {rank}; {limit}"
        fix = "Merge the batch axes with a reshape"
        node.tflm_refuses("matmul-rank-limit", message, fix=fix, cause=Cause.SHAPE)
    node.set_output_shape((*map(max, *batches), rows, columns))
    node.multiply_adds = node.output.size * depth
    wide = left.type == "int16"
    if operands.is_integer and left.type == right.type:
        operands.weights = quirks.first_scale_only(node, right)
    for tensor in filter(quirks.has_zero_point, (left, right, node.output) if wide else ()):
        message = "is int16 with a zero point"
        node.tflm_refuses("int16-zero-point", message, tensor, quirks.SYMMETRIC)
    quantizer = weighted.row_quantizer(node)
    total = configure_sum(node, operands, quantizer, wide=wide, scaling="versioned product")
    return MatrixProduct(total, left.shape, bool(adj_x), bool(adj_y))
