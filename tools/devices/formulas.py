"""The allocations whose size depends on the node. Profiles refer to them by name.

Each gives sizes in bytes on a 32-bit core, and may rely on the node having been configured.
"""

from collections.abc import Callable, Collection
from math import prod
from weakref import WeakKeyDictionary

from microtwin.interpreter import Node
from microtwin.interpreter.graph import Graph
from microtwin.schema import Op, Tensor
from microtwin.static_alloc.buffers import align

Formula = Callable[[Node], list[int]]

FORMULAS: dict[str, tuple[Collection[str], Formula]] = {}
"""{name: (the operators that it is written for, or none for any; the formula)}"""

WORD = 4
"""An int, a pointer and an int32."""
_EVAL_TENSOR = 3 * WORD
_RING_HEADER = 6 * WORD


def formula(*operators: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS[function.__name__] = operators, function
        return function

    return register


def int_array(length: int) -> int:
    """A TfLiteIntArray: its length, then its values."""
    return WORD * (1 + length)


def stored_output(node: Node) -> Tensor:
    """The first output with the shape that TFLM reads, before any inference of ours."""
    return node.graph.stored_model.subgraphs[node.subgraph].tensors[node.output.index]


def scale_count(tensor: Tensor) -> int:
    quantization = tensor.quantization
    return len(quantization.scales) if quantization and quantization.has_zero_points else 0


def _attribute(node: Node, name: str) -> int:
    return int(node.attributes.get(name, 0))


# TFLM's reference kernels.


@formula()
def reference(node: Node) -> list[int]:
    """The scratch that the kernel asked for when it was configured."""
    return node.scratch


@formula()
def output_shape(node: Node) -> list[int]:
    return [int_array(len(stored_output(node).shape))] if node.outputs else []


@formula("RESHAPE")
def open_output_shape(node: Node) -> list[int]:
    return output_shape(node) if -1 in stored_output(node).shape else []


@formula()
def input_pointers(node: Node) -> list[int]:
    return [WORD * len(node.inputs)]


@formula("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
def channel_rescales(node: Node) -> list[int]:
    """A multiplier and a shift for each output channel, whatever the weights' type and scales."""
    return [WORD * node.output.shape[-1]] * 2


@formula("FULLY_CONNECTED")
def scale_rescales(node: Node) -> list[int]:
    count = scale_count(node.input(1))
    return [WORD * count] * 2 if count > 1 else []


@formula("SOFTMAX")
def softmax_tables(node: Node) -> list[int]:
    return [2 * 513] * 2 if node.input(0).type == "int16" else []


@formula("BATCH_MATMUL")
def transposed_operands(node: Node) -> list[int]:
    transposed = (node.options.adj_x, not node.options.adj_y)
    return [
        size
        for tensor, needed in zip(node.inputs, transposed, strict=False)
        if needed
        for size in (_EVAL_TENSOR, int_array(len(tensor.shape)), tensor.nbytes)
    ]


_FIRST_ASSIGNMENTS: WeakKeyDictionary[Graph, set[tuple[int, int]]] = WeakKeyDictionary()


@formula("ASSIGN_VARIABLE")
def variable_storage(node: Node) -> list[int]:
    """The first assignment that is prepared allocates the variable."""
    graph = node.graph
    if graph not in _FIRST_ASSIGNMENTS:
        firsts = {
            handle.tobytes(): (other.subgraph, other.operator.index)
            for other in reversed(graph.all_nodes)
            if other.operator.opcode == Op.ASSIGN_VARIABLE
            and (handle := other.known(0)) is not None
        }
        _FIRST_ASSIGNMENTS[graph] = set(firsts.values())
    first = (node.subgraph, node.operator.index) in _FIRST_ASSIGNMENTS[graph]
    return [node.input(1).nbytes] if first else []


@formula("TFLM_DECODE")
def decoders(node: Node) -> list[int]:
    lookup, huffman, pruning = range(3)
    sizes = [WORD * len(node.outputs)]
    for position, output in enumerate(node.outputs):
        scheme = bytes(node.input(2 * position + 1).data or b"\0")[0]
        sizes.append({lookup: 36, huffman: 28, pruning: 40}.get(scheme, 0))
        channels = scale_count(output)
        if scheme == pruning and channels > 1 and output.quantization:
            sizes += [channels] if output.quantization.zero_points.any() else []
    return sizes


# TFLM's signal library.


def _ring(samples: int) -> int:
    """A circular buffer keeps its int16 samples twice."""
    return _RING_HEADER + 4 * samples


def _per_row(rows: int, size: int, tables: int) -> list[int]:
    """Tables of a pointer per row, then the rows, each of which is aligned by itself."""
    return [WORD * rows] * tables + [rows * align(size)]


@formula("SignalRfft", "SignalIrfft")
def fft_state(node: Node) -> list[int]:
    """KISS FFT's real transform: two headers, then twiddles and a buffer of complex numbers."""
    half, number = _attribute(node, "fft_length") // 2, 2 * node.output.dtype.itemsize
    keeps_length = node.name == "SignalIrfft" and node.output.type == "float32"
    return [276 + number * (half + half * 3 // 2) + 2 * WORD * keeps_length]


@formula("SignalFilterBank")
def filter_bank_sums(node: Node) -> list[int]:
    return [8 * (_attribute(node, "num_channels") + 1)]


@formula("SignalFilterBankSpectralSubtraction")
def noise_estimate(node: Node) -> list[int]:
    return [4 * _attribute(node, "num_channels")]


@formula("SignalStacker")
def stacker_ring(node: Node) -> list[int]:
    frames = (
        1 + _attribute(node, "stacker_left_context") + _attribute(node, "stacker_right_context")
    )
    return [_ring(frames * _attribute(node, "num_channels"))]


@formula("SignalDelay")
def delay_rings(node: Node) -> list[int]:
    *rows, samples = node.input(0).shape
    return _per_row(prod(rows), _ring(samples + _attribute(node, "delay_length")), tables=2)


@formula("SignalFramer")
def framer_rings(node: Node) -> list[int]:
    samples = align(_attribute(node, "frame_size"), _attribute(node, "frame_step"))
    return _per_row(prod(node.input(0).shape[:-1]), _ring(samples), tables=2)


@formula("SignalOverlapAdd")
def overlap_frames(node: Node) -> list[int]:
    *rows, _, samples = node.input(0).shape
    return _per_row(prod(rows), samples * node.output.dtype.itemsize, tables=1)


# CMSIS-NN on a core with the DSP extension, compiled with GCC.


def _undilated(node: Node) -> bool:
    return bool(node.options.dilation_h_factor == node.options.dilation_w_factor == 1)


def _column_pair(node: Node, rounding: int) -> int:
    """Two columns of im2col, widened to int16."""
    return 2 * 2 * align(prod(node.input(1).shape[1:3]) * node.input(0).shape[3], rounding)


@formula("CONV_2D")
def cmsis_conv(node: Node) -> list[int]:
    data, weights = node.input(0), node.input(1)
    if data.type == "int16":
        return [_column_pair(node, 1)]
    # The size is that for int8 weights, even if they are int4.
    pointwise = weights.shape[1:] == (1, 1, data.shape[3]) and _undilated(node)
    return [_column_pair(node, 4)] if data.type == "int8" and not pointwise else []


@formula("DEPTHWISE_CONV_2D")
def cmsis_depthwise(node: Node) -> list[int]:
    data, weights = node.input(0), node.input(1)
    optimised = data.shape[0] == 1 and data.shape[3] == weights.shape[3] and _undilated(node)
    # An undilated 3x3 filter never pads by more than 1, so it always gets the special kernel.
    special = weights.type == "int8" and weights.shape[1:3] == (3, 3)
    return [2 * weights.size] if data.type == "int8" and optimised and not special else []


@formula("AVERAGE_POOL_2D")
def cmsis_pool_sums(node: Node) -> list[int]:
    return [] if node.output.type == "float32" else [4 * node.output.shape[-1]]


@formula("FULLY_CONNECTED")
def cmsis_pointwise_rescales(node: Node) -> list[int]:
    """It runs as a 1x1 convolution where it can, and that needs a rescale for each channel."""
    weights = node.input(1)
    convolves = len(stored_output(node).shape) > 2 and weights.shape[-1] % 4 == 0
    per_tensor = node.output.type == weights.type == "int8" and scale_count(weights) <= 1
    return [8 * weights.shape[0]] if convolves and per_tensor else []


@formula("TRANSPOSE_CONV")
def cmsis_transpose_conv(node: Node) -> list[int]:
    weights, width = node.input(1), node.input(2).shape[2]
    channels, rows, columns, depth = weights.shape
    stride_h, stride_w = node.options.stride_h, node.options.stride_w
    if depth > 16 and max(stride_h, stride_w) <= 2:  # Runs as a convolution with a flipped filter.
        return [2 * 2 * align(rows * columns * depth, 4), weights.size]
    # CMSIS-NN does compare the filter's width with the vertical stride.
    line = (width - 1) * stride_w + max(columns, stride_h)
    return [4 * channels * line * max(rows, stride_h), 0]


@formula("UNIDIRECTIONAL_SEQUENCE_LSTM")
def cmsis_lstm_sums(node: Node) -> list[int]:
    accumulator = 8 if node.output.type == "int16" else 4
    return [accumulator * node.output.shape[-1]] * 8


@formula("UNIDIRECTIONAL_SEQUENCE_LSTM")
def cmsis_lstm_gates(node: Node) -> list[int]:
    return node.scratch[:3]
