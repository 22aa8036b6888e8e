"""Where CMSIS-NN's kernels take other bytes from the arena than the reference kernels."""

from math import prod

from microtwin.devices.cmsis_nn.paths import (
    HELIUM_CHANNEL_BLOCK,
    ConvPath,
    DepthwisePath,
    RowEdges,
    Variant,
    conv_path,
    dense_runs_as_convolution,
    depthwise_path,
    transposed_runs_as_convolution,
)
from microtwin.devices.reference.allocations import (
    output_shape,
    scale_rescales,
    transposed_operands,
)
from microtwin.devices.rules import WORD, Changes, requested, scale_count
from microtwin.interpreter import Node
from microtwin.schema import Op
from microtwin.static_alloc import align


def window_size(node: Node, data: int = 0) -> int:
    """The number of inputs under the filter."""
    return prod(node.input(1).shape[1:3]) * node.input(data).shape[3]


def column_pair(length: int) -> int:
    """Two columns of im2col, widened to int16."""
    return 2 * 2 * length


def _helium_columns(node: Node, data: int = 0) -> int:
    """Four columns of im2col, in whole vectors."""
    return 4 * align(window_size(node, data) * node.output.dtype.itemsize)


def conv_columns(node: Node) -> list[int]:
    """The size is that for int8 weights, even if they are int4."""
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
        edges, taps = RowEdges.of(node), node.input(1).shape[2]
        right = taps - 1 + (edges.right_outputs if edges.odd else edges.left)
        return [node.input(0).shape[3] * max(taps + edges.left, right)]
    return [_helium_columns(node)] if path == ConvPath.GENERAL else []


def depthwise_column(node: Node) -> list[int]:
    optimised = depthwise_path(node, "dsp") == DepthwisePath.OPTIMISED
    return [2 * node.input(1).size] if optimised else []


def plain_depthwise_column(node: Node) -> list[int]:
    return depthwise_column(node) if node.input(1).type == "int4" else []


def sizes_row_with_unset_stride(node: Node) -> bool:
    """Whether Prepare sizes this depthwise layer's scratch from a stride that it never set."""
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
    taps = prod(weights.shape[1:3])
    return [4 * HELIUM_CHANNEL_BLOCK * taps] if path == DepthwisePath.OPTIMISED else []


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
    """As a 1x1 convolution, a dense layer needs a rescale for each channel."""
    weights = node.input(1)
    per_tensor = _is_int8_dense(node) and scale_count(weights) <= 1
    return [8 * weights.shape[0]] if per_tensor and dense_runs_as_convolution(node) else []


def _weight_sums(node: Node, stored: bool) -> list[int]:
    if not _is_int8_dense(node) or dense_runs_as_convolution(node):
        return []
    constant = all(tensor.data is not None for tensor in node.inputs[1:])
    return [WORD * node.input(1).shape[0]] if constant == stored else []


def kept_weight_sums(node: Node) -> list[int]:
    """Helium sums each row of constant weights once."""
    return _weight_sums(node, stored=True)


def fresh_weight_sums(node: Node) -> list[int]:
    return _weight_sums(node, stored=False)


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
        "prepare": (transposed_operands, output_shape, 28),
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
            "prepare": (scale_rescales, kept_weight_sums),
            "scratch": (pointwise_rescales, fresh_weight_sums),
        },
        Op.BATCH_MATMUL: {"int8": {"scratch": (matmul_sums,)}},
        Op.SVDF: {"int8": {"prepare": (svdf_sums,)}},
        Op.AVERAGE_POOL_2D: {"scratch": ()},
    },
}
