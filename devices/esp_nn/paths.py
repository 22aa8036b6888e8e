"""Which of ESP-NN's kernels runs a layer. Scratch and defects both follow this choice."""

from enum import StrEnum
from math import prod
from typing import Literal

from microtwin.interpreter import Axis, Node

EspVariant = Literal["generic", "s3", "p4", "ansi", "mac16"]
"""The last is the ESP32's own, in releases after 1.2.3."""
Version = tuple[int, ...]

REWRITTEN: Version = (1, 2, 1)
"""The release that gave the S3 its im2col, tiled and channel-filling kernels."""
TILED_PADDED_BYTES = 40 * 1024
"""From 1.2.1, the S3's 3x3 depthwise kernel pads a larger input three rows at a time."""
TILED_WIDE_BYTES = 48 * 1024
"""From 1.2.1, its other depthwise kernel widens a larger input and filter by rows."""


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
        multiplier, depth, newer = (
            self.channels // self.depth,
            self.depth,
            self.version >= REWRITTEN,
        )
        if multiplier > 1:
            return DepthwiseKernel.GENERIC if multiplier % 4 else DepthwiseKernel.MULTIPLIED
        if self.is_3x3 and depth % 16 == 0:
            return DepthwiseKernel.BYTES_3X3
        if self.is_3x3 and depth % 8 == 0:
            return (
                DepthwiseKernel.FILLED_3X3 if newer and depth > 8 else DepthwiseKernel.WIDENED_3X3
            )
        if not newer or depth <= 3:
            return DepthwiseKernel.GENERIC
        return DepthwiseKernel.FILLED if depth % 8 else DepthwiseKernel.WIDENED


def overhang(axis: Axis) -> int:
    """Return how far ESP-NN takes the last window to pass the input. It adds a stride too many."""
    return axis.output * axis.stride + axis.kernel_size - 1 - axis.input


def is_uneven(axis: Axis) -> bool:
    """Return whether SAME pads one more at the end than at the start."""
    return axis.span - axis.input > 2 * axis.pad_before
