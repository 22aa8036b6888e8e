"""What each reference kernel of TFLM 90b983c2 takes from the arena, with one-byte enums.

A rule that names no scratch has the requests of `static_alloc.reference_scratch`.
"""

from itertools import compress
from math import prod
from weakref import WeakKeyDictionary

from microtwin.devices.rules import WORD, Changes, int_array, scale_count, stored_output
from microtwin.interpreter import GraphContext, Node
from microtwin.schema import Op
from microtwin.static_alloc import align

_EVAL_TENSOR = 3 * WORD


def output_shape(node: Node) -> list[int]:
    return [int_array(len(stored_output(node).shape))] if node.outputs else []


def open_output_shape(node: Node) -> list[int]:
    return output_shape(node) if -1 in stored_output(node).shape else []


def input_pointers(node: Node) -> list[int]:
    """Return ADD_N's request, which is half that of a 64-bit computer."""
    return [WORD * len(node.inputs)]


def channel_rescales(node: Node) -> list[int]:
    """Return a multiplier and a shift for each output channel, whatever the weights' scales."""
    return [WORD * node.output.shape[-1]] * 2


def scale_rescales(node: Node) -> list[int]:
    count = scale_count(node.input(1))
    return [WORD * count] * 2 if count > 1 else []


def softmax_tables(node: Node) -> list[int]:
    return [2 * 513] * 2 if node.input(0).type == "int16" else []


def transposed_operands(node: Node) -> list[int]:
    transposed = (node.options.adj_x, not node.options.adj_y)
    copied = compress(node.inputs, transposed)
    return [size for t in copied for size in (_EVAL_TENSOR, int_array(len(t.shape)), t.nbytes)]


_FIRST_ASSIGNMENTS = WeakKeyDictionary[GraphContext[Node], set[tuple[int, int]]]()


def variable_storage(node: Node) -> list[int]:
    """Return the variable's bytes, for the first assignment to it that is prepared."""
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


_RING_HEADER = 6 * WORD


def _attribute(node: Node, name: str) -> int:
    return int(node.attributes.get(name, 0))


def _ring(samples: int) -> int:
    """Return the bytes of a circular buffer, which keeps its int16 samples twice."""
    return _RING_HEADER + 4 * samples


def _per_row(rows: int, size: int, tables: int) -> list[int]:
    """Return tables of a pointer per row, then the rows, each aligned by itself."""
    return [WORD * rows] * tables + [rows * align(size)]


def fft_state(node: Node) -> list[int]:
    """Return KISS FFT's state: two headers, twiddles and a buffer of complex numbers."""
    half, number = _attribute(node, "fft_length") // 2, 2 * node.output.dtype.itemsize
    keeps_length = node.name == "SignalIrfft" and node.output.type == "float32"
    return [276 + number * (half + half * 3 // 2) + 2 * WORD * keeps_length]


def filter_bank_sums(node: Node) -> list[int]:
    return [8 * (_attribute(node, "num_channels") + 1)]


def noise_estimate(node: Node) -> list[int]:
    return [4 * _attribute(node, "num_channels")]


def stacker_ring(node: Node) -> list[int]:
    frames = 1 + sum(_attribute(node, f"stacker_{side}_context") for side in ("left", "right"))
    return [_ring(frames * _attribute(node, "num_channels"))]


def delay_rings(node: Node) -> list[int]:
    *rows, samples = node.input(0).shape
    return _per_row(prod(rows), _ring(samples + _attribute(node, "delay_length")), tables=2)


def framer_rings(node: Node) -> list[int]:
    samples = align(_attribute(node, "frame_size"), _attribute(node, "frame_step"))
    return _per_row(prod(node.input(0).shape[:-1]), _ring(samples), tables=2)


def overlap_frames(node: Node) -> list[int]:
    *rows, _, samples = node.input(0).shape
    return _per_row(prod(rows), samples * node.output.dtype.itemsize, tables=1)


RULES: Changes = {
    # Weighted sums and reductions.
    (Op.CONV_2D, Op.DEPTHWISE_CONV_2D): {
        "options": 28,
        "init": (56,),
        "prepare": (channel_rescales,),
        "views": (0, 1, "outputs", "inputs", "outputs"),
    },
    Op.TRANSPOSE_CONV: {
        "options": 16,
        "init": (72,),
        "prepare": (channel_rescales,),
        "views": (1, 2, "outputs", 1, 2, 3, "outputs"),
        "float32": {"views": (1, 2, "outputs")},
    },
    Op.FULLY_CONNECTED: {"options": 5, "init": (48,), "prepare": (scale_rescales,), "overrun": 12},
    Op.BATCH_MATMUL: {
        "options": 3,
        "init": (16,),
        "prepare": (28, transposed_operands, output_shape),
        "float32": {"prepare": (transposed_operands, output_shape)},
    },
    Op.SVDF: {"options": 8, "init": (36,)},
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: {"options": 16, "init": (688,)},
    (Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D): {"options": 40, "init": (32,)},
    Op.L2_POOL_2D: {"options": 40, "prepare": (output_shape,)},
    (Op.MEAN, Op.SUM, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.REDUCE_ALL): {
        "options": 1,
        "init": (44,),
        "views": ("inputs", "inputs", "outputs"),
        "int8": {"views": ("inputs", "inputs", "outputs", "outputs")},
    },
    # Element-wise.
    Op.ADD: {"options": 2, "init": (60,)},
    Op.SUB: {"options": 2, "init": (52,)},
    Op.MUL: {"options": 1, "init": (36,)},
    Op.DIV: {"options": 1, "init": (28,)},
    Op.ADD_N: {"scratch": (input_pointers,), "int8": {"prepare": (40,)}},
    Op.SQUARED_DIFFERENCE: {"init": (112,)},
    (Op.ABS, Op.RSQRT, Op.RELU, Op.PRELU): {"init": (28,)},
    (Op.CEIL, Op.COS, Op.EXP, Op.LOG, Op.LOGICAL_NOT, Op.ROUND, Op.SIN, Op.SQRT, Op.SQUARE): {},
    (Op.FLOOR_DIV, Op.FLOOR_MOD): {},
    (Op.FLOOR, Op.LOGICAL_AND, Op.LOGICAL_OR, Op.MAXIMUM, Op.MINIMUM, Op.NEG): {"views": ()},
    (Op.EQUAL, Op.NOT_EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL): {
        "init": (32,),
        "views": ("inputs",),
    },
    Op.SELECT_V2: {"init": (1,)},
    Op.CAST: {"options": 2},
    (Op.QUANTIZE, Op.DEQUANTIZE): {"init": (32,)},
    # Activations and normalisation.
    Op.RELU6: {"init": (8,), "views": (0,)},
    Op.LEAKY_RELU: {"options": 4, "init": (24,)},
    Op.ELU: {"init": (256,)},
    Op.HARD_SWISH: {"init": (20,)},
    Op.LOGISTIC: {"init": (16,)},
    Op.TANH: {"init": (16,), "views": (0, "inputs", "outputs")},
    Op.SOFTMAX: {"options": 4, "init": (56,), "prepare": (softmax_tables,), "overrun": 12},
    Op.LOG_SOFTMAX: {"int8": {"prepare": (28,), "overrun": 12}},
    Op.L2_NORMALIZATION: {"options": 1, "init": (4,)},
    (Op.ARG_MAX, Op.ARG_MIN): {"options": 1, "views": ()},
    Op.CUMSUM: {"options": 2, "int8": {"prepare": (36,), "overrun": 12}},
    # Moving data.
    Op.RESHAPE: {"options": 36, "prepare": (open_output_shape,), "views": (0, "outputs")},
    Op.SQUEEZE: {"options": 36},
    (Op.BROADCAST_ARGS, Op.BROADCAST_TO, Op.DYNAMIC_UPDATE_SLICE, Op.EXPAND_DIMS, Op.FILL): {},
    (Op.REVERSE_V2, Op.SLICE, Op.TRANSPOSE, Op.ZEROS_LIKE): {},
    Op.STRIDED_SLICE: {"options": 24, "init": (84,)},
    Op.CONCATENATION: {"options": 8, "init": (24,), "views": (0, "inputs", "outputs")},
    Op.SPLIT: {"options": 4, "views": (0,)},
    Op.SPLIT_V: {"options": 4, "views": (2,)},
    (Op.PACK, Op.UNPACK): {"options": 8, "views": ()},
    (Op.PAD, Op.PADV2): {"init": (56,)},
    Op.MIRROR_PAD: {"options": 1, "init": (20,)},
    Op.GATHER: {"options": 8, "prepare": (output_shape,)},
    Op.GATHER_ND: {"prepare": (output_shape,)},
    Op.EMBEDDING_LOOKUP: {"prepare": (output_shape, 8)},
    (Op.DEPTH_TO_SPACE, Op.SPACE_TO_DEPTH): {"options": 4, "prepare": (output_shape,)},
    Op.BATCH_TO_SPACE_ND: {"views": (0, "outputs")},
    Op.SPACE_TO_BATCH_ND: {"init": (4,), "views": (0, "outputs")},
    (Op.GATHER, Op.GATHER_ND, Op.DEPTH_TO_SPACE, Op.SPACE_TO_DEPTH, Op.RESHAPE): {
        "int8": {"overrun": 12}
    },
    (Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR): {"options": 2},
    Op.SHAPE: {"options": 1, "views": ()},
    # Control flow and state.
    Op.IF: {"options": 8, "init": (8,), "views": (0,)},
    Op.WHILE: {"options": 8, "init": (8,), "views": ()},
    Op.CALL_ONCE: {"options": 4, "init": (8,)},
    Op.VAR_HANDLE: {"options": 8, "init": (4,), "views": ()},
    Op.READ_VARIABLE: {"views": (0,)},
    Op.ASSIGN_VARIABLE: {"prepare": (variable_storage,), "views": (1,)},
    # TFLM's own custom operators.
    "CIRCULAR_BUFFER": {"init": (8,)},
    "TFLite_Detection_PostProcess": {"init": (112,), "views": ("inputs",)},
    "TFLM_DECODE": {"prepare": (decoders,)},
    ("SignalEnergy", "SignalFilterBankLog", "SignalWindow"): {"init": (8,)},
    ("SignalFftAutoScale", "SignalFilterBankSquareRoot"): {},
    "SignalPCAN": {"init": (4,)},
    "SignalRfft": {"init": (32, fft_state)},
    "SignalIrfft": {"init": (24, fft_state)},
    "SignalFilterBank": {"init": (36, filter_bank_sums)},
    "SignalFilterBankSpectralSubtraction": {"init": (44, noise_estimate)},
    "SignalStacker": {"init": (36, stacker_ring)},
    "SignalDelay": {"init": (20,), "prepare": (delay_rings,)},
    "SignalFramer": {"init": (28,), "prepare": (framer_rings,)},
    "SignalOverlapAdd": {"init": (24,), "prepare": (overlap_frames,)},
}
