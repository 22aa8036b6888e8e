"""Which of ESP-NN's kernels runs a layer. Scratch and defects both follow this choice."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from microtwin.interpreter import Axis, Node

Variant = Literal["generic", "s3", "p4", "ansi"]
Version = tuple[int, ...]

TILED_PADDED_BYTES = 40 * 1024
"""From 1.2.1, the S3's 3x3 depthwise kernel pads a larger input three rows at a time."""
TILED_WIDE_BYTES = 48 * 1024
"""From 1.2.1, its other depthwise kernel widens a larger input and filter by rows."""


@dataclass(frozen=True, slots=True)
class Layer:
    """One sample's pass through a CONV_2D or DEPTHWISE_CONV_2D."""

    rows: Axis
    columns: Axis
    depth: int
    """Of the input, even if the layer is grouped."""
    channels: int

    @staticmethod
    def of(node: Node) -> "Layer":
        rows, columns = node.params.window.rows, node.params.window.columns
        return Layer(rows, columns, node.input(0).shape[3], node.output.shape[3])

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def pixels(self) -> int:
        return self.rows.input * self.columns.input

    @property
    def output_pixels(self) -> int:
        return self.rows.output * self.columns.output

    @property
    def taps(self) -> int:
        return self.rows.kernel_size * self.columns.kernel_size

    @property
    def row_length(self) -> int:
        """The inputs under one row of the filter."""
        return self.columns.kernel_size * self.depth

    @property
    def window(self) -> int:
        return self.taps * self.depth

    @property
    def is_padded(self) -> bool:
        """Above or to the left. ESP-NN is not told of the other two sides."""
        return self.rows.pad_before > 0 or self.columns.pad_before > 0

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.rows.stride == self.columns.stride == 1

    @property
    def padded_pixels(self) -> int:
        """With as much padding after each axis as before it."""
        rows, columns = (axis.input + 2 * axis.pad_before for axis in self.axes)
        return rows * columns

    @property
    def widened_bytes(self) -> int:
        """A depthwise layer's filter and input as int16."""
        return 2 * (self.taps * self.channels + self.pixels * self.depth)


def overhang(axis: Axis) -> int:
    """How far ESP-NN takes the last window to reach past the input. It adds a stride too many."""
    return axis.output * axis.stride + axis.kernel_size - 1 - axis.input


def is_uneven(axis: Axis) -> bool:
    """Whether SAME pads one more at the end than at the start."""
    return axis.span - axis.input > 2 * axis.pad_before


class ConvPath(StrEnum):
    POINTWISE = "1x1"
    COLUMNS = "im2col"
    DIRECT = "direct"
    TILED = "tiled"
    GENERIC = "generic"


def s3_conv_path(layer: Layer, version: Version) -> ConvPath:
    if layer.is_pointwise:
        return ConvPath.POINTWISE
    if version >= (1, 2, 1) and layer.row_length < 16 <= layer.window:
        return ConvPath.COLUMNS
    return ConvPath.DIRECT


def p4_conv_path(layer: Layer, version: Version) -> ConvPath:
    if layer.is_pointwise:
        return ConvPath.POINTWISE
    if version < (1, 2, 3):
        return ConvPath.GENERIC if layer.is_padded else ConvPath.DIRECT
    if not layer.is_padded and layer.row_length >= 16:
        return ConvPath.DIRECT
    if layer.window >= 16:
        return ConvPath.COLUMNS
    return ConvPath.TILED if layer.is_padded else ConvPath.GENERIC


class DepthwisePath(StrEnum):
    MULTIPLIED = "multiplier of 4"
    BYTES_3X3 = "3x3 in int8"
    WIDENED_3X3 = "3x3 in int16"
    FILLED_3X3 = "3x3, filled to 16 channels"
    WIDENED = "int16"
    FILLED = "filled to 8 channels"
    GENERIC = "generic"


def s3_depthwise_path(layer: Layer, version: Version) -> DepthwisePath:
    """The kernel that the scratch is sized for."""
    multiplier, depth, newer = layer.channels // layer.depth, layer.depth, version >= (1, 2, 1)
    if multiplier > 1:
        return DepthwisePath.GENERIC if multiplier % 4 else DepthwisePath.MULTIPLIED
    if layer.rows.kernel_size == layer.columns.kernel_size == 3 and depth % 8 == 0:
        if depth % 16 == 0:
            return DepthwisePath.BYTES_3X3
        return DepthwisePath.FILLED_3X3 if newer and depth > 8 else DepthwisePath.WIDENED_3X3
    if not newer or depth <= 3:
        return DepthwisePath.GENERIC
    return DepthwisePath.FILLED if depth % 8 else DepthwisePath.WIDENED
