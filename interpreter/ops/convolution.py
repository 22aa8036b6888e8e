"""CONV_2D, DEPTHWISE_CONV_2D and TRANSPOSE_CONV."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.primitives import Axis, Window
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import WEIGHTED, Roles, Trait
from microtwin.interpreter.ops.common import weight_quirks as quirks
from microtwin.interpreter.ops.common.hybrid import InputQuantizer
from microtwin.interpreter.ops.common.scale_quirks import WITHOUT_ASSERTIONS
from microtwin.interpreter.ops.common.sum_configuration import (
    EXTRA_TYPES,
    TYPES,
    SumOperands,
    configure_sum,
    has_wide_accumulator,
    read_sum_operands,
)
from microtwin.interpreter.ops.common.weighted_sum import WeightedSum
from microtwin.interpreter.ops.common.window import configure_window, slide
from microtwin.schema import Array, Op, Tensor

_IMAGE = (1, 2, 3)
_LARGEST_COPY = 1 << 22
"""Elements of the patches that are written out at once."""


@dataclass(frozen=True, slots=True)
class Convolution:
    """Weights are [output channels, rows, columns, input channels of one group]."""

    window: Window
    sum: WeightedSum
    groups: int

    def arrange(self, weights: Array) -> Array:
        return weights.reshape(self.groups, len(weights) // self.groups, -1).swapaxes(1, 2)

    def multiply(self, data: Array, weights: Array) -> Array:
        return _multiply_patches(self.window.patches(data), weights)


def _multiply_patches(patches: Array, weights: Array) -> Array:
    """[N, Y, X, rows, columns, channels] by [groups, taps of one group, its output channels]."""
    pixels = patches.shape[:3]
    if patches.size > _LARGEST_COPY and prod(pixels) > 1:
        axis = int(np.argmax(pixels))
        halves = np.array_split(patches, 2, axis)
        return np.concatenate([_multiply_patches(half, weights) for half in halves], axis)
    groups, taps, _ = weights.shape
    by_group = patches.reshape(*patches.shape[:5], groups, -1).transpose(5, 0, 1, 2, 3, 4, 6)
    sums: Array = by_group.reshape(groups, -1, taps) @ weights
    return sums.swapaxes(0, 1).reshape(*pixels, -1)


@dataclass(frozen=True, slots=True)
class DepthwiseConvolution(Convolution):
    """Each input channel is a group. Weights are [1, rows, columns, output channels]."""

    def arrange(self, weights: Array) -> Array:
        return weights.reshape(*weights.shape[1:3], self.groups, -1)

    def multiply(self, data: Array, weights: Array) -> Array:
        patches, (rows, columns, depth, copies) = self.window.patches(data), weights.shape
        if copies == 1 and self.window.columns.stride == 1:
            # NumPy is fastest along a long last axis, and here a whole row can be one.
            lines = patches.transpose(0, 1, 3, 4, 2, 5).reshape(
                *patches.shape[:2], rows, columns, -1
            )
            sums = np.einsum("nyhwk,hwk->nyk", lines, np.tile(weights[..., 0], patches.shape[2]))
        else:
            sums = np.einsum("nyxhwc,hwcm->nyxcm", patches, weights)
        return np.asarray(sums).reshape(*patches.shape[:3], depth * copies)


@dataclass(frozen=True, slots=True)
class TransposedConvolution:
    """Each input pixel adds a patch to the output. Weights are laid out as CONV_2D's."""

    window: Window
    """That of the convolution which this one transposes: its `input` is our output."""
    sum: WeightedSum

    def arrange(self, weights: Array) -> Array:
        return weights.transpose(1, 2, 3, 0)

    def multiply(self, data: Array, weights: Array) -> Array:
        rows, columns = self.window.rows, self.window.columns
        sums = np.zeros((len(data), rows.input, columns.input, weights.shape[3]), data.dtype)
        for row, from_rows, to_rows in rows.overlaps():
            for column, from_columns, to_columns in columns.overlaps():
                part = data[:, from_rows, from_columns]
                products = part.reshape(-1, part.shape[3]) @ weights[row, column]
                sums[:, to_rows, to_columns] += products.reshape(*part.shape[:3], -1)
        return sums


def _require_fit(node: Node, fits: object, weights: Tensor, depth: int) -> None:
    message = f"is {weights.describe()}, which does not fit an input with {depth} channels"
    node.require(fits, message, weights)


def _configure_sum(
    node: Node, operands: SumOperands, quantizer: InputQuantizer, wide: bool
) -> WeightedSum:
    """TFLM's convolutions use no zero point of the weights, nor any of int16 tensors."""
    if not quirks.runs_in_tflm(operands):
        return configure_sum(node, operands, quantizer, wide=wide)
    operands = replace(operands, weights=quirks.ignore_zero_point(node, operands.weights))
    if operands.data.type == "int8":
        return configure_sum(node, operands, quantizer)
    operands = replace(operands, data=quirks.ignore_zero_point(node, operands.data))
    quirks.ignore_zero_point(node, operands.output)  # It still moves the activation's bounds.
    total = configure_sum(node, operands, quantizer, wide=wide)
    return replace(total, stage=replace(total.stage, zero_point=0))


@configures(Op.CONV_2D, types=TYPES, extra_types=EXTRA_TYPES, traits=Trait.WINDOWED, roles=WEIGHTED)
def configure_conv_2d(node: Node) -> Convolution:
    weights, depth = node.input(1, rank=4), node.input(0, rank=4).shape[3]
    operands = read_sum_operands(node, channel_axis=0)
    channels, height, width, group_depth = weights.shape
    groups = depth // group_depth
    _require_fit(node, depth % group_depth == 0 and channels % groups == 0, weights, depth)
    window = configure_window(node, (height, width), channels)
    node.multiply_adds = node.output.size * height * width * group_depth
    # LiteRT has one hybrid kernel for a single scale, and another for all the rest.
    general = groups > 1 or bool(weights.quantization and np.ptp(weights.quantization.scales))
    quantizer = InputQuantizer(_IMAGE, asymmetric=general, channel_scale_first=general)
    wide = has_wide_accumulator(node, operands)
    return Convolution(window, _configure_sum(node, operands, quantizer, wide), groups)


@configures(
    Op.DEPTHWISE_CONV_2D,
    types=TYPES,
    extra_types=EXTRA_TYPES,
    traits=Trait.WINDOWED,
    roles=WEIGHTED,
)
def configure_depthwise_conv_2d(node: Node) -> DepthwiseConvolution:
    weights, depth = node.input(1, rank=4), node.input(0, rank=4).shape[3]
    operands = read_sum_operands(node, channel_axis=3)
    one, height, width, channels = weights.shape
    _require_fit(node, one == 1 and channels % depth == 0, weights, depth)
    window = configure_window(node, (height, width), channels)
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
        node.tflm_misbehaves(
            "depthwise-no-bias",
            "has no bias, which fails one of TFLM's assertions",
            fix=quirks.ZERO_BIAS,
            doubt=WITHOUT_ASSERTIONS,
        )
    quirks.report_narrow_bias(node, operands.data, operands.bias)
    quantizer = InputQuantizer(_IMAGE, asymmetric=True)
    total = _configure_sum(node, operands, quantizer, wide=operands.data.type == "int16")
    return DepthwiseConvolution(window, total, groups=depth)


@executes(Op.CONV_2D, Op.DEPTHWISE_CONV_2D)
def convolve(conv: Convolution, io: Operands) -> None:
    conv.sum.compute(conv, io.inputs[0], io.inputs[1:], io.output)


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
def configure_transpose_conv(node: Node) -> TransposedConvolution:
    weights, data = node.input(1, rank=4), node.input(2, rank=4)
    operands = read_sum_operands(node, channel_axis=0, data=2, weights=1, bias=3)
    _require_fit(node, weights.shape[3] == data.shape[3], weights, data.shape[3])
    height, width = _transposed_size(node)
    node.set_output_shape((data.shape[0], height, width, operands.channels))
    window = Window(
        _transposed_axis(node, data.shape[1], height, weights.shape[1], node.options.stride_h),
        _transposed_axis(node, data.shape[2], width, weights.shape[2], node.options.stride_w),
    )
    taps = prod(weights.shape[1:3])
    node.graph.limits.enforce("iterations", taps, "its number of taps", node.location())
    node.multiply_adds = data.size * taps * operands.channels
    wide = data.type == "int16"
    quirks.report_narrow_bias(node, data, operands.bias)
    quantizer = InputQuantizer(_IMAGE, asymmetric=True, channel_scale_first=True)
    return TransposedConvolution(window, _configure_sum(node, operands, quantizer, wide))


def _transposed_size(node: Node) -> tuple[int, int]:
    """TFLM never reads the shape operand, so the file's output shape serves if that is unknown."""
    known = node.known(0)
    shape = node.output.shape if known is None else known.reshape(-1).tolist()
    usable = len(shape) == 4 and min(shape[1:3]) > 0
    node.require(usable, f"has the output shape {list(shape)}, but needs four positive numbers")
    return shape[1], shape[2]


def _transposed_axis(node: Node, size: int, output: int, taps: int, stride: int) -> Axis:
    """The padding follows from the output's size alone; an input of any size is then spread."""
    return replace(slide(node, output, taps, stride), output=size, stride=stride)


@executes(Op.TRANSPOSE_CONV)
def transpose_conv(conv: TransposedConvolution, io: Operands) -> None:
    conv.sum.compute(conv, io.inputs[2], io.inputs[1::2], io.output)
