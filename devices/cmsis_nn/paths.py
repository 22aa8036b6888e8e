"""Which of CMSIS-NN's kernels runs a layer. Scratch, defects and instructions all follow this."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from microtwin.devices.rules import is_undilated, stored_output
from microtwin.interpreter import Node

Variant = Literal["plain", "dsp", "helium"]
"""For a core with no extension, with the DSP instructions, and with the vector instructions."""

HELIUM_CHANNEL_BLOCK = 124
"""How many channels one pass of Helium's depthwise kernel covers."""


class ConvPath(StrEnum):
    POINTWISE = "1x1"
    STRIDED_POINTWISE = "1x1 strided"
    ONE_ROW = "one row"
    GENERAL = "general"


class DepthwisePath(StrEnum):
    AS_CONVOLUTION = "as a convolution"
    THREE_BY_THREE = "3x3"
    OPTIMISED = "optimised"
    GENERAL = "general"


def conv_path(node: Node, variant: Variant) -> ConvPath:
    """For int8 activations. It also holds for a depthwise layer that runs as a convolution."""
    _, height, _, depth = node.input(0).shape
    _, rows, columns, filter_depth = node.input(1).shape
    options = node.options
    if node.name == "CONV_2D" and filter_depth != depth:
        return ConvPath.GENERAL
    if rows == columns == 1 and is_undilated(node):
        strided = max(options.stride_h, options.stride_w) > 1
        return ConvPath.STRIDED_POINTWISE if strided else ConvPath.POINTWISE
    is_row = height == rows == options.dilation_w_factor == 1
    if variant == "helium" and is_row and options.stride_w * depth % 4 == 0:
        edges = RowEdges.of(node)
        if edges.left_outputs + edges.right_outputs <= node.output.shape[2]:
            return ConvPath.ONE_ROW
    return ConvPath.GENERAL


def depthwise_path(node: Node, variant: Variant) -> DepthwisePath:
    data, weights = node.input(0), node.input(1)
    depth, channels, whole_bytes = data.shape[3], weights.shape[3], weights.type == "int8"
    if data.type != "int8":
        return DepthwisePath.GENERAL
    if variant == "helium" and whole_bytes and depth == 1 < channels:
        return DepthwisePath.AS_CONVOLUTION
    if data.shape[0] > 1 or depth != channels or not is_undilated(node):
        return DepthwisePath.GENERAL
    # An undilated 3x3 filter never pads by more than 1, which is all that this kernel asks.
    if variant != "helium" and whole_bytes and weights.shape[1:3] == (3, 3):
        return DepthwisePath.THREE_BY_THREE
    return DepthwisePath.OPTIMISED


def dense_runs_as_convolution(node: Node) -> bool:
    """Whether an int8 FULLY_CONNECTED goes to the 1x1 convolution."""
    return len(stored_output(node).shape) > 2 and node.input(1).shape[-1] % 4 == 0


def transposed_runs_as_convolution(node: Node) -> bool:
    """Whether an int8 TRANSPOSE_CONV runs as a convolution with a flipped filter."""
    return node.input(1).shape[3] > 16 and max(node.options.stride_h, node.options.stride_w) <= 2


@dataclass(frozen=True, slots=True)
class RowEdges:
    """How Helium's one-row convolution sees the ends of its row."""

    padding: int
    """In all. It is negative if VALID leaves input over."""
    left: int
    odd: int
    """The remainder of the padding by 2 with its sign, as in C."""
    stride: int

    @staticmethod
    def of(node: Node) -> "RowEdges":
        axis = node.window.columns
        padding = axis.span - axis.input
        odd = padding % 2 * (1 if padding > 0 else -1)
        return RowEdges(padding, axis.pad_before, odd, node.options.stride_w)

    @property
    def right(self) -> int:
        return self.left + self.odd

    @property
    def left_outputs(self) -> int:
        """How many outputs it computes from a padded copy of that end."""
        return -(-self.left // self.stride)

    @property
    def right_outputs(self) -> int:
        return max(1, -(-self.right // self.stride)) if self.right else 0
