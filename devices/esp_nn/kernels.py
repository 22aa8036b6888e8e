"""Which of ESP-NN's kernels runs a layer, and what that kernel takes from the arena.

A convolution requests its scratch even if a dilation or int4 weights send it to the reference
kernel.
"""

from enum import StrEnum
from functools import partial
from math import prod
from typing import Literal

from microtwin.devices.defects import MOST_PADDED_BYTES
from microtwin.devices.rules import WORD, Changes, RuleChange, requested
from microtwin.interpreter import Axis, Node
from microtwin.schema import Op
from microtwin.static_alloc import align

EspVariant = Literal["generic", "s3", "p4", "ansi", "mac16"]
"""The last is the ESP32's own, in releases after 1.2.3."""
Version = tuple[int, ...]

REWRITTEN: Version = (1, 2, 1)
"""The release that gave the S3 its im2col, tiled and channel-filling kernels."""
TILED_WIDE_BYTES = 48 * 1024
"""Above this size as int16, the S3's depthwise kernel widens its input by rows, from 1.2.1 on."""
_P4_CACHE_BYTES = 32 * 1024


class ConvKernel(StrEnum):
    POINTWISE = "1x1"
    COLUMNS = "im2col"
    DIRECT = "direct"
    TILED = "tiled"
    GENERIC = "generic"


class DepthwiseKernel(StrEnum):
    MULTIPLIED = "multiplier of 4"
    BYTES_3X3 = "3x3 in int8"
    WIDENED_3X3 = "3x3 in int16"
    FILLED_3X3 = "3x3, filled to 16 channels"
    WIDENED = "int16"
    FILLED = "filled to 8 channels"
    GENERIC = "generic"


class ConvLayer:
    """One sample's pass through a CONV_2D or DEPTHWISE_CONV_2D, as a version of ESP-NN sees it."""

    def __init__(self, node: Node, version: Version) -> None:
        self.node, self.version = node, version
        self.axes: tuple[Axis, Axis] = node.window.rows, node.window.columns
        self.rows, self.columns = rows, columns = self.axes
        self.depth, self.channels = node.input(0).shape[3], node.output.shape[3]
        self.pixels, self.output_pixels = rows.input * columns.input, rows.output * columns.output
        self.kernel_area = rows.kernel_size * columns.kernel_size
        self.row_length = columns.kernel_size * self.depth
        """The inputs under one row of the filter."""
        self.window = self.kernel_area * self.depth
        self.is_pointwise = self.kernel_area == rows.stride == columns.stride == 1
        self.is_3x3 = rows.kernel_size == columns.kernel_size == 3
        self.is_padded = rows.pad_before > 0 or columns.pad_before > 0
        """Whether it is padded above or to the left. ESP-NN is not told of the other sides."""
        self.padded_pixels = prod(axis.input + 2 * axis.pad_before for axis in self.axes)
        self.widened_bytes = 2 * (self.kernel_area * self.channels + self.pixels * self.depth)
        """The bytes of a depthwise layer's filter and input as int16."""

    @property
    def s3_conv(self) -> ConvKernel:
        if self.is_pointwise:
            return ConvKernel.POINTWISE
        if self.version >= REWRITTEN and self.row_length < 16 <= self.window:
            return ConvKernel.COLUMNS
        return ConvKernel.DIRECT

    @property
    def p4_conv(self) -> ConvKernel:
        if self.is_pointwise:
            return ConvKernel.POINTWISE
        if self.version < (1, 2, 3):
            return ConvKernel.GENERIC if self.is_padded else ConvKernel.DIRECT
        if not self.is_padded and self.row_length >= 16:
            return ConvKernel.DIRECT
        if self.window >= 16:
            return ConvKernel.COLUMNS
        return ConvKernel.TILED if self.is_padded else ConvKernel.GENERIC

    @property
    def s3_depthwise(self) -> DepthwiseKernel:
        """The kernel that the scratch is sized for."""
        depth, multiplier = self.depth, self.channels // self.depth
        newer = self.version >= REWRITTEN
        if multiplier > 1:
            return DepthwiseKernel.GENERIC if multiplier % 4 else DepthwiseKernel.MULTIPLIED
        if self.is_3x3 and depth % 16 == 0:
            return DepthwiseKernel.BYTES_3X3
        if self.is_3x3 and depth % 8 == 0:
            filled = newer and depth > 8
            return DepthwiseKernel.FILLED_3X3 if filled else DepthwiseKernel.WIDENED_3X3
        if not newer or depth <= 3:
            return DepthwiseKernel.GENERIC
        return DepthwiseKernel.FILLED if depth % 8 else DepthwiseKernel.WIDENED


def overhang(axis: Axis) -> int:
    """Return how far ESP-NN takes the last window to pass the input. It adds a stride too many."""
    return axis.output * axis.stride + axis.kernel_size - 1 - axis.input


def is_uneven(axis: Axis) -> bool:
    """Return whether SAME pads one more at the end than at the start."""
    return axis.span - axis.input > 2 * axis.pad_before


def softmax_row(node: Node) -> list[int]:
    """Return SOFTMAX's request, which goes by the second axis though the kernel needs the last."""
    shape = node.input(0).shape
    size = WORD * (shape[1:2] or shape or (1,))[0]
    return [size] if size else []


def pointwise_bytes(pixels: int, depth: int, channels: int) -> int:
    """Size the filter, eight pixels in int16 and the input, in whole groups of channels."""
    return align(depth, 8) * (channels + 16 * (pixels >= 8) + pixels * (depth % 8 > 0))


def p4_pointwise(pixels: int, depth: int, channels: int) -> int:
    """Return the P4's request for a 1x1 convolution, from 1.2.3 on."""
    return 20 * channels + 64 if depth < 16 else pointwise_bytes(pixels, depth, channels) + 32


def _filter_and_sums(layer: ConvLayer) -> int:
    return (layer.kernel_area * align(layer.depth) + WORD) * layer.channels


def _direct(layer: ConvLayer) -> int:
    padded_input = layer.padded_pixels * layer.depth if layer.is_padded else 0
    return padded_input + _filter_and_sums(layer)


def _s3_conv(version: Version, node: Node) -> list[int]:
    layer = ConvLayer(node, version)
    path, margin = layer.s3_conv, 64 if version >= (1, 2, 3) else 32
    if path == ConvKernel.POINTWISE:
        return [pointwise_bytes(layer.pixels, layer.depth, layer.channels) + margin]
    if path == ConvKernel.COLUMNS:
        return [(layer.channels + 1) * align(layer.window) + WORD * layer.channels + 32 + margin]
    size = _direct(layer) + margin
    if version >= REWRITTEN:
        size += align(layer.row_length) * layer.rows.kernel_size * layer.channels
        if any(overhang(axis) > 0 for axis in layer.axes):
            rows, columns = (axis.input + max(overhang(axis), 0) for axis in layer.axes)
            size += rows * columns * layer.depth
    return [size]


def _p4_conv(version: Version, node: Node) -> list[int]:
    layer = ConvLayer(node, version)
    path, newer = layer.p4_conv, version >= (1, 2, 3)
    if path == ConvKernel.POINTWISE:
        sizes = layer.pixels, layer.depth, layer.channels
        return [p4_pointwise(*sizes) if newer else pointwise_bytes(*sizes) + 32]
    if newer and path == ConvKernel.COLUMNS:
        return [layer.window + WORD * layer.channels + 32]
    if newer and path == ConvKernel.GENERIC:
        return [_filter_and_sums(layer) + 16 * layer.pixels + 32]
    whole = layer.padded_pixels * layer.depth + WORD * layer.channels
    if path == ConvKernel.TILED and whole > _P4_CACHE_BYTES:
        rows, line = layer.rows, 16 * (layer.columns.input + 2 * layer.columns.pad_before)
        room = max(_P4_CACHE_BYTES - _filter_and_sums(layer) - rows.kernel_size * line, 0)
        outputs = min(rows.output, room // (rows.stride * line) + 1)
        lines = (outputs - 1) * rows.stride + rows.kernel_size + 2 * rows.pad_before
        return [lines * line + _filter_and_sums(layer) + 32]
    return [_direct(layer) + 32]


def padded_3x3_input(layer: ConvLayer) -> tuple[int, int]:
    """Return the bytes of the int8 depthwise kernel's padded copy, and of one row of it."""
    below, right = (2 * a.pad_before if layer.is_padded else overhang(a) for a in layer.axes)
    line = (layer.columns.input + right) * layer.depth
    return ((layer.rows.input + below) * line if below or right else 0), line


def s3_depthwise(version: Version, node: Node) -> list[int]:
    layer = ConvLayer(node, version)
    weights = layer.kernel_area * layer.channels
    match layer.s3_depthwise:
        case DepthwiseKernel.GENERIC:
            return [32]
        case DepthwiseKernel.BYTES_3X3:
            padded, line = padded_3x3_input(layer)
            tiled = version >= REWRITTEN and padded > MOST_PADDED_BYTES  # Three rows at a time.
            return [weights + (3 * line if tiled else padded) + 16]
        case DepthwiseKernel.FILLED_3X3:
            rows, columns = (a.input + 2 * a.pad_before + max(overhang(a), 0) for a in layer.axes)
            return [align(layer.depth) * (9 + rows * columns + layer.output_pixels) + 64]
        case DepthwiseKernel.FILLED:
            depth = align(layer.depth, 8)
            widened = 2 * depth * (layer.kernel_area + layer.pixels)
            return [widened + align(layer.output_pixels * depth) + 3 * WORD * depth + 16]
        case DepthwiseKernel.WIDENED if layer.widened_bytes > TILED_WIDE_BYTES:
            return [2 * (weights + layer.rows.kernel_size * layer.columns.input * layer.depth) + 32]
    return [layer.widened_bytes + (32 if version >= (1, 2) else 16)]


def allocation_rules(variant: EspVariant, version: Version, wrappers: Version) -> Changes:
    """Return the rules for a version of ESP-NN under the `wrappers` of esp-tflite-micro."""
    conv: RuleChange = {"spill": 0 if wrappers >= (1, 3, 4) else 4}
    depthwise: RuleChange = {}
    softmax: RuleChange = {} if variant == "ansi" else {"scratch": (softmax_row,)}
    if variant in ("s3", "p4"):
        conv["scratch"] = requested, partial(_s3_conv if variant == "s3" else _p4_conv, version)
    if variant == "s3":
        depthwise["scratch"] = requested, partial(s3_depthwise, version)
    return {
        Op.CONV_2D: {"init": (60 if wrappers >= (1, 3, 4) else 56,), "int8": conv},
        Op.DEPTHWISE_CONV_2D: {"init": (60,), "int8": depthwise},
        Op.SOFTMAX: {"init": (64,), "int8": softmax},
    }
