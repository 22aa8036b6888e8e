"""Which of CMSIS-NN's kernels runs a layer, and what that kernel takes from the arena.

Its defects, instructions and overlaps follow the same choice.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from math import prod
from typing import Literal

from microtwin.devices.defects import per_channel
from microtwin.devices.reference import allocations as reference
from microtwin.devices.rules import WORD, Changes, is_undilated, requested, stored_output
from microtwin.devices.work import ceil_div
from microtwin.interpreter import Node
from microtwin.schema import Op
from microtwin.static_alloc import align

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
    """Return the kernel of an int8 convolution, or of a depthwise layer that runs as one."""
    _, height, _, depth = node.input(0).shape
    _, rows, columns, filter_depth = node.input(1).shape
    options = node.options
    if node.operator.opcode == Op.CONV_2D and filter_depth != depth:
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
    """Return whether an int8 FULLY_CONNECTED goes to the 1x1 convolution."""
    return len(stored_output(node).shape) > 2 and node.input(1).shape[-1] % 4 == 0


def transposed_runs_as_convolution(node: Node) -> bool:
    """Return whether an int8 TRANSPOSE_CONV runs as a convolution with a flipped filter."""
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
        return ceil_div(self.left, self.stride)

    @property
    def right_outputs(self) -> int:
        return max(1, ceil_div(self.right, self.stride)) if self.right else 0


def window_size(node: Node, data: int = 0) -> int:
    """Return the number of inputs under the filter."""
    return prod(node.input(1).shape[1:3]) * node.input(data).shape[3]


def column_pair(length: int) -> int:
    """Return the bytes of two columns of im2col, widened to int16."""
    return 2 * 2 * length


def _helium_columns(node: Node, data: int = 0) -> int:
    """Return the bytes of four columns of im2col, in whole vectors."""
    return 4 * align(window_size(node, data) * node.output.dtype.itemsize)


def conv_columns(node: Node) -> list[int]:
    """Return CONV_2D's im2col buffer, whose size for int4 weights is that for int8."""
    if node.output.type == "int16":
        return [column_pair(window_size(node))]
    if node.output.type == "int8" and conv_path(node, "dsp") == ConvPath.GENERAL:
        return [column_pair(align(window_size(node), 4))]
    return []


def helium_conv_columns(node: Node) -> list[int]:
    if node.output.type != "int8":
        return [_helium_columns(node)] if node.output.type == "int16" else []
    path = conv_path(node, "helium")
    if path == ConvPath.ONE_ROW:
        edges, kernel_size = RowEdges.of(node), node.input(1).shape[2]
        right = kernel_size - 1 + (edges.right_outputs if edges.odd else edges.left)
        return [node.input(0).shape[3] * max(kernel_size + edges.left, right)]
    return [_helium_columns(node)] if path == ConvPath.GENERAL else []


def depthwise_column(node: Node) -> list[int]:
    optimised = depthwise_path(node, "dsp") == DepthwisePath.OPTIMISED
    return [2 * node.input(1).size] if optimised else []


def plain_depthwise_column(node: Node) -> list[int]:
    return depthwise_column(node) if node.input(1).type == "int4" else []


def sizes_row_with_unset_stride(node: Node) -> bool:
    """Return whether Prepare sizes a depthwise layer's scratch from a stride it never set."""
    if depthwise_path(node, "helium") != DepthwisePath.AS_CONVOLUTION:
        return False
    _, rows, columns, _ = node.input(1).shape
    return node.input(0).shape[1] == rows == node.options.dilation_w_factor == 1 < columns


def helium_depthwise_columns(node: Node) -> list[int]:
    path, weights = depthwise_path(node, "helium"), node.input(1)
    if sizes_row_with_unset_stride(node):  # This is what it always came to on the emulator.
        return [weights.shape[2] + RowEdges.of(node).left + weights.size]
    if path == DepthwisePath.AS_CONVOLUTION:
        return [sum(helium_conv_columns(node)) + weights.size]
    kernel_size = prod(weights.shape[1:3])
    return [4 * HELIUM_CHANNEL_BLOCK * kernel_size] if path == DepthwisePath.OPTIMISED else []


def transposed_rows(node: Node) -> list[int]:
    weights, width = node.input(1), node.input(2).shape[2]
    if transposed_runs_as_convolution(node):
        return [column_pair(align(window_size(node, data=2), 4)), weights.size]
    channels, rows, columns, _ = weights.shape
    stride_h, stride_w = node.options.stride_h, node.options.stride_w
    # CMSIS-NN does compare the filter's width with the vertical stride.
    line = (width - 1) * stride_w + max(columns, stride_h)
    return [4 * channels * line * max(rows, stride_h), 0]


def helium_transposed_rows(node: Node) -> list[int]:
    if transposed_runs_as_convolution(node):
        return [_helium_columns(node, data=2), node.input(1).size]
    return transposed_rows(node)


def pool_sums(node: Node) -> list[int]:
    return [] if node.output.type == "float32" else [4 * node.output.shape[-1]]


def _is_int8_dense(node: Node) -> bool:
    return node.output.type == node.input(1).type == "int8"


def pointwise_rescales(node: Node) -> list[int]:
    """Return the multipliers and shifts that a dense layer needs as a 1x1 convolution."""
    per_tensor = _is_int8_dense(node) and not per_channel(node)
    return [8 * node.input(1).shape[0]] if per_tensor and dense_runs_as_convolution(node) else []


def _weight_sums(node: Node, stored: bool) -> list[int]:
    """Return Helium's sum of each row of weights. Those of stored weights are computed once."""
    if not _is_int8_dense(node) or dense_runs_as_convolution(node):
        return []
    constant = all(tensor.data is not None for tensor in node.inputs[1:])
    return [WORD * node.input(1).shape[0]] if constant == stored else []


def matmul_sums(node: Node) -> list[int]:
    return [WORD * node.output.shape[-1]]


def svdf_sums(node: Node) -> list[int]:
    return [WORD * node.input(1).shape[0]]


def lstm_sums(node: Node) -> list[int]:
    accumulator = 8 if node.output.type == "int16" else 4
    return [accumulator * node.output.shape[-1]] * 8


def lstm_gates(node: Node) -> list[int]:
    return node.scratch[:3]


RULES: Changes = {
    Op.CONV_2D: {"init": (60,), "scratch": (conv_columns,)},
    Op.DEPTHWISE_CONV_2D: {"init": (60,), "scratch": (depthwise_column,)},
    (Op.CONV_2D, Op.DEPTHWISE_CONV_2D): {"float32": {"prepare": ()}},
    Op.TRANSPOSE_CONV: {"init": (76,), "int8": {"scratch": (transposed_rows,)}},
    Op.FULLY_CONNECTED: {"init": (72,), "scratch": (pointwise_rescales,)},
    Op.BATCH_MATMUL: {
        "init": (36,),
        "prepare": (reference.transposed_operands, reference.output_shape, 28),
        "int8": {"overrun": 12},
    },
    (Op.MAX_POOL_2D, Op.AVERAGE_POOL_2D): {"init": (36,)},
    Op.AVERAGE_POOL_2D: {"scratch": (pool_sums,), "views": ("inputs", "outputs") * 2},
    Op.SOFTMAX: {"init": (64,)},
    Op.SVDF: {"init": (40,)},
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: {
        "init": (912,),
        "prepare": (lstm_sums,),
        "scratch": (lstm_gates,),
        "float32": {"prepare": (), "scratch": (requested,)},
    },
}
"""With the DSP instructions."""

VARIANT_RULES: dict[Variant, Changes] = {
    "dsp": {},
    "plain": {
        Op.DEPTHWISE_CONV_2D: {"scratch": (plain_depthwise_column,)},
        Op.AVERAGE_POOL_2D: {"scratch": ()},
    },
    "helium": {
        Op.CONV_2D: {"scratch": (helium_conv_columns,)},
        Op.DEPTHWISE_CONV_2D: {"scratch": (helium_depthwise_columns,)},
        Op.TRANSPOSE_CONV: {"int8": {"scratch": (helium_transposed_rows,)}},
        Op.FULLY_CONNECTED: {
            "prepare": (reference.scale_rescales, partial(_weight_sums, stored=True)),
            "scratch": (pointwise_rescales, partial(_weight_sums, stored=False)),
        },
        Op.BATCH_MATMUL: {"int8": {"scratch": (matmul_sums,)}},
        Op.SVDF: {"int8": {"prepare": (svdf_sums,)}},
        Op.AVERAGE_POOL_2D: {"scratch": ()},
    },
}
