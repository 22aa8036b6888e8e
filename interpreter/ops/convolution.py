"""The operators that slide a window over NHWC tensors: convolutions and pools."""

from dataclasses import replace
from math import prod
from typing import Literal

import numpy as np

from microtwin.interpreter.core import Cause, Node, Trait, advice, configures, each, primitives
from microtwin.interpreter.core.findings import Refusal
from microtwin.interpreter.core.fixed_point import INT16_MAX
from microtwin.interpreter.core.primitives import Axis, InputQuantizer, WeightedSum, Window
from microtwin.interpreter.core.traits import Roles
from microtwin.interpreter.ops.common import checks, quirks, weighted
from microtwin.interpreter.ops.common.requantization import fused_activation, output_requantization
from microtwin.interpreter.ops.common.weighted import SumOperands, configure_sum, read_sum_operands
from microtwin.schema import Op, Padding, Tensor

_IMAGE = (1, 2, 3)
_POOLS: dict[int, Literal["average", "max", "l2"]] = {
    Op.AVERAGE_POOL_2D: "average",
    Op.MAX_POOL_2D: "max",
    Op.L2_POOL_2D: "l2",
}
_SCALE_TOLERANCE = 1e-6
_STEP_COST = 10
"""Each element that a pool reads counts as this many multiply-adds towards their limit."""


def _slide(node: Node, size: int, kernel: int, stride: int, dilation: int = 1) -> Axis:
    """Return one axis, under the padding in the node's options."""
    for name, value in (("kernel size", kernel), ("stride", stride), ("dilation", dilation)):
        if value <= 0:
            raise node.error(f"has a {name} of {value}, but it must be positive")
    if (padding := node.options.padding) not in (Padding.SAME, Padding.VALID):
        raise node.error(f"has the unknown padding {padding}")
    effective = (kernel - 1) * dilation + 1
    output = -(-(size if padding == Padding.SAME else size - effective + 1) // stride)
    if output <= 0:
        raise _no_fit(node, f"its kernel of {effective} does not fit an input of {size}")
    before = max((output - 1) * stride + effective - size, 0) // 2
    if max(before, stride, dilation) > INT16_MAX:
        message = "has a stride, dilation or padding that overflows TFLM's 16 bits"
        taken = max(before, stride * (output > 1), dilation * (kernel > 1)) > INT16_MAX
        fix, doubt = "Use a window that fits the input", "that step is never taken"
        node.tflm_misbehaves("window-overflow", message, fix=fix, doubt=None if taken else doubt)
    return Axis(size, output, kernel, stride, dilation, before)


def _no_fit(node: Node, message: str) -> Refusal:
    main = node.graph.model.subgraphs[node.graph.entry]
    for tensor in (main.tensors[index] for index in main.inputs):
        if -1 in (tensor.shape_signature or ())[1:]:
            message += (
                f": the model's input was left open, as {list(tensor.shape_signature or ())}, "
                f"and TFLM takes the stored {list(tensor.shape)}"
            )
            fix = (
                "Run `microtwin fix --input-shape` with its sizes. Or else: " + advice.FIXED_SHAPES
            )
            return node.error(message, fix=fix, cause=Cause.SHAPE)
    return node.error(message)


def _configure_window(
    node: Node, kernel: tuple[int, int], channels: int, *, weighted: bool = True
) -> Window:
    """Set the output's shape, and return the window over the node's first input."""
    batches, height, width, depth = node.input(0, rank=4).shape
    options = node.options
    rows = _slide(node, height, kernel[0], options.stride_h, options.get("dilation_h_factor", 1))
    columns = _slide(node, width, kernel[1], options.stride_w, options.get("dilation_w_factor", 1))
    if not weighted:
        rows, columns = rows.trimmed(), columns.trimmed()
    padded = batches * rows.span * columns.span * depth
    checks.enforce(node, "arena_bytes", padded, "its padded input's size")
    node.set_output_shape((batches, rows.output, columns.output, channels))
    return Window(rows, columns)


def _require_fit(node: Node, fits: object, weights: Tensor, depth: int) -> None:
    checks.expect(node, weights, fits, f"which does not fit an input with {depth} channels")


def _configure_sum(
    node: Node, operands: SumOperands, quantizer: InputQuantizer, wide: bool
) -> WeightedSum:
    """Return the sum as TFLM has it, with no zero point of the weights or of int16 tensors."""
    if not operands.runs_in_tflm:
        return configure_sum(node, operands, quantizer, wide=wide)
    operands.weights = quirks.ignore_zero_point(node, operands.weights)
    if operands.data.type == "int8":
        return configure_sum(node, operands, quantizer)
    operands.data = quirks.ignore_zero_point(node, operands.data)
    quirks.ignore_zero_point(node, operands.output)  # It still moves the activation's bounds.
    return weighted.without_output_zero_point(configure_sum(node, operands, quantizer, wide=wide))


@weighted.layer(Op.CONV_2D, traits=Trait.WINDOWED)
def configure_conv_2d(node: Node) -> primitives.Convolution:
    weights, depth = node.input(1, rank=4), node.input(0, rank=4).shape[3]
    operands = read_sum_operands(node, channel_axis=0)
    channels, height, width, group_depth = weights.shape
    groups = depth // group_depth
    _require_fit(node, depth % group_depth == 0 and channels % groups == 0, weights, depth)
    window = _configure_window(node, (height, width), channels)
    node.multiply_adds = node.output.size * height * width * group_depth
    # LiteRT has one hybrid kernel for a single scale, and another for all the rest.
    general = groups > 1 or bool(weights.quantization and np.ptp(weights.quantization.scales))
    quantizer = InputQuantizer(_IMAGE, asymmetric=general, channel_scale_first=general)
    wide = weighted.has_wide_accumulator(node, operands)
    return primitives.Convolution(window, _configure_sum(node, operands, quantizer, wide), groups)


@weighted.layer(Op.DEPTHWISE_CONV_2D, traits=Trait.WINDOWED)
def configure_depthwise_conv_2d(node: Node) -> primitives.DepthwiseConvolution:
    weights, depth = node.input(1, rank=4), node.input(0, rank=4).shape[3]
    operands = read_sum_operands(node, channel_axis=3)
    one, height, width, channels = weights.shape
    _require_fit(node, one == 1 and channels % depth == 0, weights, depth)
    window = _configure_window(node, (height, width), channels)
    node.multiply_adds = node.output.size * height * width
    if node.options.depth_multiplier != channels // depth:
        node.tflm_misbehaves(
            "stale-depth-multiplier",
            f"has a depth_multiplier of {node.options.depth_multiplier}, which TFLM trusts, "
            f"but its shapes give {channels // depth}",
            fix="Correct the option",
        )
    if operands.bias is None and len(node.operator.inputs) > 2:
        message = "lists its bias as absent (-1), on which TFLM crashes"
        node.tflm_misbehaves("absent-bias", message, fix=quirks.ZERO_BIAS)
    elif operands.bias is None and channels > 1:
        message = "has no bias, which fails one of TFLM's assertions"
        fix, doubt = quirks.ZERO_BIAS, quirks.WITHOUT_ASSERTIONS
        node.tflm_misbehaves("depthwise-no-bias", message, fix=fix, doubt=doubt)
    quirks.report_narrow_bias(node, operands.data, operands.bias)
    quantizer = InputQuantizer(_IMAGE, asymmetric=True)
    total = _configure_sum(node, operands, quantizer, wide=operands.data.type == "int16")
    return primitives.DepthwiseConvolution(window, total, groups=depth)


@configures(
    Op.TRANSPOSE_CONV,
    types=[
        "int32, float32, float32, float32? -> float32",
        "int32, int8, int8, int32? -> int8",
        "int32, int8, int16, int16|int32|int64? -> int16",
    ],
    extra_types=[
        "int32, uint8, uint8, int32? -> uint8",
        "int32, int16, int16, int64? -> int16",
        "int32, int8, float32, float32? -> float32",
    ],
    roles=Roles(data=(2,), weights=1, bias=3),
)
def configure_transpose_conv(node: Node) -> primitives.TransposedConvolution:
    weights, data = node.input(1, rank=4), node.input(2, rank=4)
    operands = read_sum_operands(node, channel_axis=0, data=2, weights=1, bias=3)
    _require_fit(node, weights.shape[3] == data.shape[3], weights, data.shape[3])
    height, width = _transposed_size(node)
    node.set_output_shape((data.shape[0], height, width, operands.channels))
    # The padding follows from the output's size alone.
    rows = _slide(node, height, weights.shape[1], node.options.stride_h)
    columns = _slide(node, width, weights.shape[2], node.options.stride_w)
    window = Window(replace(rows, output=data.shape[1]), replace(columns, output=data.shape[2]))
    kernel = prod(weights.shape[1:3])
    checks.enforce(node, "iterations", kernel, "its kernel's size")
    node.multiply_adds = data.size * kernel * operands.channels
    wide = data.type == "int16"
    quirks.report_narrow_bias(node, data, operands.bias)
    quantizer = InputQuantizer(_IMAGE, asymmetric=True, channel_scale_first=True)
    return primitives.TransposedConvolution(window, _configure_sum(node, operands, quantizer, wide))


def _transposed_size(node: Node) -> tuple[int, int]:
    """Return the output's height and width: from the operand if constant, else from the file."""
    known = node.known(0)
    shape = node.output.shape if known is None else known.reshape(-1).tolist()
    usable = len(shape) == 4 and min(shape[1:3]) > 0
    node.require(usable, f"has the output shape {list(shape)}, but needs four positive numbers")
    return shape[1], shape[2]


@configures(Op.L2_POOL_2D, types=["float32 -> float32"], traits=Trait.WINDOWED)
@configures(
    Op.AVERAGE_POOL_2D,
    Op.MAX_POOL_2D,
    types=each("T -> T", "float32 int8 int16"),
    extra_types=["uint8 -> uint8"],
    traits=Trait.WINDOWED | Trait.KEEPS_SCALE,
)
def configure_pool(node: Node) -> primitives.Pool:
    data, options = node.input(0, rank=4), node.options
    kernel = options.filter_height, options.filter_width
    window = _configure_window(node, kernel, data.shape[3], weighted=False)
    rows, columns = window.rows, window.columns
    per_output = rows.kernel_size * columns.span // columns.output + columns.kernel_size
    checks.enforce(node, "multiply_adds", _STEP_COST * node.output.size * per_output, "its cost")
    _check_same_quantization(node)
    return primitives.Pool(window, _POOLS[node.operator.opcode], output_requantization(node))


def _check_same_quantization(node: Node) -> None:
    if node.output.type == "float32":
        return
    (scale, zero_point), (output_scale, output_zero_point) = (
        node.quantization(tensor) if tensor.quantization else (0.0, 0)
        for tensor in (node.input(0), node.output)
    )
    difference = float(abs(np.float32(scale) - np.float32(output_scale)))
    if difference <= _SCALE_TOLERANCE and zero_point == output_zero_point:
        quirks.report_copied_scale(node)
        if fused_activation(node) and not output_scale:
            message = "has no scale, without which TFLM's activation gives garbage"
            node.tflm_misbehaves("missing-scale", message, node.output, "Quantise it")
        return
    node.tflm_refuses(
        "unequal-scales",
        f"has the scale {output_scale:g} and zero point {output_zero_point}, "
        f"but TFLM needs the input's {scale:g} and {zero_point}",
        node.output,
        "Give the pool's output the quantisation of its input",
    )
