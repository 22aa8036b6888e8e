"""The loops of TFLM's reference kernels."""

from collections.abc import Callable, Sequence
from itertools import groupby
from math import frexp, ldexp, prod

from microtwin.devices import work
from microtwin.devices.rules import operator_names
from microtwin.devices.work import Counts, Nest, Work, data_of, words
from microtwin.interpreter import Node
from microtwin.interpreter.core.primitives import ByteSoftmax
from microtwin.schema import Op, Tensor, affine, is_per_channel

WorkOf = Callable[[Node], Work]
_WORK: dict[str, WorkOf] = {}


def reference_work(node: Node) -> Work:
    return _WORK.get(node.name, element_work)(node)


def _work_of(*operators: Op | str) -> Callable[[WorkOf], WorkOf]:
    def register(function: WorkOf) -> WorkOf:
        _WORK.update(dict.fromkeys(operator_names(operators), function))
        return function

    return register


def _element_loops(node: Node) -> Nest:
    output = node.output.shape if node.outputs else ()
    source = data.shape if (data := data_of(node)) else ()
    loops = {**work.axis_loops(output, "output"), **work.axis_loops(source, "input")}
    return (loops | {"rank": len(output), "operands": len(node.inputs) + len(node.outputs)},)


def element_work(node: Node) -> Work:
    """Count a kernel that walks its elements, or one of which nothing is known."""
    return Work((_element_loops(node),))


# Weighted sums.


def weighted_path(node: Node) -> str:
    total = node.weighted_sum
    narrow = node.output.type == "int16" and not total.wide
    return words(node.input(1).type == "int4" and "int4 weights", narrow and "int32 bias")


@_work_of(Op.CONV_2D)
def _convolution(node: Node) -> Work:
    channels, *_, depth = node.input(1).shape
    nest = work.window_loops(node), {"channels": channels}, {"depth": depth}, work.sparsity(node)
    return Work((nest, ({"weights": node.input(1).size},)), weighted_path(node))


@_work_of(Op.DEPTHWISE_CONV_2D, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.L2_POOL_2D)
def _channel_window(node: Node) -> Work:
    channels = {"channels": node.output.shape[3], "depth": node.input(0).shape[3]}
    nest = work.window_loops(node), channels, work.sparsity(node)
    if node.operator.opcode != Op.DEPTHWISE_CONV_2D:
        return Work((nest,))
    return Work((nest, ({"weights": node.input(1).size},)), weighted_path(node))


@_work_of(Op.TRANSPOSE_CONV)
def _transposed_convolution(node: Node) -> Work:
    channels, *_, depth = node.input(1).shape
    nest = work.window_loops(node), {"depth": depth}, {"channels": channels}, work.sparsity(node)
    return Work((nest, (work.axis_loops(node.output.shape, "output"),)))


def dense_shape(node: Node) -> tuple[int, int, int]:
    """Return the rows, columns and depth of FULLY_CONNECTED's or BATCH_MATMUL's product."""
    is_dense = node.operator.opcode == Op.FULLY_CONNECTED
    columns = node.input(1).shape[0] if is_dense else node.output.shape[-1]
    outputs = max(node.output.size, 1)
    return outputs // max(columns, 1), columns, node.multiply_adds // outputs


def dense_path(node: Node) -> str:
    return words(weighted_path(node), is_per_channel(node.input(1)) and "per channel")


@_work_of(Op.FULLY_CONNECTED)
def _dense(node: Node) -> Work:
    rows, columns, depth = dense_shape(node)
    nest = {"rows": rows}, {"columns": columns}, {"depth": depth}, work.sparsity(node)
    return Work((nest,), dense_path(node))


def matrix_transposes(node: Node) -> Nest:
    """Count BATCH_MATMUL's transposes. A constant may be transposed on the first run only."""
    left, right = node.inputs
    turned = [left] * node.options.adj_x + [right] * (not node.options.adj_y and right.data is None)
    counts = {
        "matrices": prod(node.output.shape[:-2]),
        "rank": len(node.output.shape),
        "transposes": len(turned),
        "stored": right.size * (right.data is not None and not node.options.adj_y),
        "transposed": sum(tensor.size for tensor in turned),
        "transposed rows": sum(tensor.size // max(tensor.shape[-2], 1) for tensor in turned),
    }
    return (counts,)


@_work_of(Op.BATCH_MATMUL)
def _matrix_product(node: Node) -> Work:
    rows, columns, depth = dense_shape(node)
    nest = {"rows": rows}, {"columns": columns}, {"depth": depth}
    return Work((nest, matrix_transposes(node)))


def lstm_loops(node: Node) -> Counts:
    first, second, _ = node.input(0).shape
    samples = first * second
    return {"samples": samples, "passes": first if node.options.time_major else samples}


@_work_of(Op.UNIDIRECTIONAL_SEQUENCE_LSTM)
def _lstm(node: Node) -> Work:
    cells, depth = node.input(2).shape
    return Work(((lstm_loops(node), {"cells": cells}, {"depth": depth, "units": cells}),))


def svdf_loops(node: Node) -> Nest:
    (filters, depth), memory = node.input(1).shape, node.input(2).shape[1]
    across = {"filters": filters, "units": node.output.shape[-1]}
    return {"batches": node.input(0).shape[0]}, across, {"depth": depth, "memory": memory}


@_work_of(Op.SVDF)
def _svdf(node: Node) -> Work:
    return Work((svdf_loops(node),), words(node.input(2).type == "int16" and "int16 state"))


# Element by element.


@_work_of(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQUARED_DIFFERENCE, Op.FLOOR_DIV, Op.FLOOR_MOD)
@_work_of(Op.MAXIMUM, Op.MINIMUM, Op.PRELU, Op.SELECT_V2, Op.LOGICAL_AND, Op.LOGICAL_OR)
@_work_of(Op.EQUAL, Op.NOT_EQUAL, Op.GREATER, Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL)
def broadcast_work(node: Node) -> Work:
    """Count a binary kernel. Neighbouring axes that broadcast alike are one loop."""
    shape = node.output.shape
    operands = [(1,) * (len(shape) - len(t.shape)) + t.shape for t in node.inputs]
    axes = [(n, [own == 1 for own in rest]) for n, *rest in zip(shape, *operands, strict=False)]
    merged = [
        (prod(extent for extent, _ in group), repeats)
        for repeats, group in groupby((axis for axis in axes if axis[0] > 1), lambda axis: axis[1])
    ]
    loops = {**work.axis_loops(tuple(extent for extent, _ in merged), "output"), "rank": len(shape)}
    if not any(any(repeats) for _, repeats in merged):
        loops["ranks differ"] = len({len(tensor.shape) for tensor in node.inputs}) > 1
        return Work(((loops,),))
    first, *_, last = merged[-1][1]
    inner = {"first repeats": first, "last repeats": last, "neither repeats": not (first or last)}
    size = node.output.size
    return Work(((loops | {name: size * flag for name, flag in inner.items()},),), "broadcast")


@_work_of(Op.LOGISTIC, Op.TANH)
def _sigmoid(node: Node) -> Work:
    """The int8 kernel skips what saturates. All input values are taken to be equally likely."""
    data = node.input(0)
    if data.type != "int8":
        return element_work(node)
    scale, zero_point = node.quantization(data)
    radius = ldexp(15, -frexp(scale)[1])
    inside = min(zero_point + radius, 128) - max(zero_point - radius, -128)
    return _unsaturated({"elements": round(data.size * inside / 256)}, inside / 256)


@_work_of(Op.SOFTMAX, Op.LOG_SOFTMAX)
def _softmax(node: Node) -> Work:
    """The int8 kernel skips what lies far below its row's largest value.

    One row spans less than the whole tensor, so half of such distances are taken to occur.
    """
    *rows, length = node.output.shape or (1,)
    share = 1.0
    if isinstance(node.primitive, ByteSoftmax):
        share = (1 + min(node.primitive.radius / 255, 1)) / 2
    count = prod(rows)
    loops = {"rows": count, "elements": round(count * length * share), "spare": length % 4 * count}
    return _unsaturated(loops, share)


def _unsaturated(loops: Counts, share: float) -> Work:
    rough = "it skips inputs that saturate, so its cost depends on the data"
    return Work(((loops,),), rough=rough if share < 0.75 else None)


@_work_of(Op.ADD_N)
def _sum_of_many(node: Node) -> Work:
    return Work((({"elements": node.output.size}, {"operands": len(node.inputs)}),))


@_work_of(Op.QUANTIZE)
def _quantize(node: Node) -> Work:
    source, target = node.input(0), node.output
    (scale, zero_point), (new_scale, new_zero_point) = affine(source), affine(target)
    is_shift = scale == new_scale and abs(zero_point - new_zero_point) == 128
    flips_sign = is_shift and {source.type, target.type} == {"int8", "uint8"}
    return Work((_element_loops(node),), words(flips_sign and "same scale"))


@_work_of(Op.ABS)
def _magnitude(node: Node) -> Work:
    scales = {t.quantization.scale for t in (*node.inputs, node.output) if t.quantization}
    rescales = node.output.type != "float32" and len(scales) > 1
    return Work((_element_loops(node),), words(rescales and "rescaled"))


@_work_of(Op.MEAN, Op.SUM, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.REDUCE_ALL)
def _reduction(node: Node) -> Work:
    """The general kernel finds each element's place in the output from all of its indices."""
    data, known = node.input(0), node.known(1)
    rank = len(data.shape)
    if known is None:
        ends = zip(data.shape, node.output.shape, strict=False)
        listed = [axis for axis, (before, after) in enumerate(ends) if before != after]
    else:
        listed = sorted(known.reshape(-1).tolist())
    axes = {axis % max(rank, 1) for axis in listed}
    spatial = rank == 4 and listed == [1, 2]
    is_float_mean = node.operator.opcode == Op.MEAN and data.type == "float32"
    if spatial and is_float_mean and node.options.keep_dims:
        return Work((_element_loops(node),), "over an image")
    kept = rank - len(axes)
    indexing = {"rank": rank, "kept axes": kept, "comparisons": kept * len(axes), "axes": len(axes)}
    walk = work.axis_loops(data.shape, "input"), indexing
    return Work((walk, ({"outputs": node.output.size},)))


@_work_of(Op.MIRROR_PAD)
def _indexed(node: Node) -> Work:
    return Work((({"elements": node.output.size}, {"rank": len(node.output.shape)}),))


@_work_of(Op.CUMSUM)
def _running_sum(node: Node) -> Work:
    axis = 0 if (known := node.known(1)) is None else int(known.flat[0])
    lines = node.output.size // max(node.output.shape[axis], 1)
    return Work((({"elements": node.output.size, "lines": lines},),))


# Copies.


def _moves(node: Node, pieces: Sequence[tuple[int, int]]) -> Work:
    return Work((_element_loops(node), (work.copies(pieces),)))


def _in_pieces(tensor: Tensor, count: int) -> tuple[int, int]:
    return count, tensor.nbytes // max(count, 1)


@_work_of(Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS, Op.ZEROS_LIKE)
@_work_of(Op.READ_VARIABLE, Op.IF, Op.WHILE, "SignalStacker")
def _copy_of_outputs(node: Node) -> Work:
    """Count one copy of each output, which for WHILE is one iteration."""
    return _moves(node, [(1, tensor.nbytes) for tensor in node.outputs])


@_work_of(Op.ASSIGN_VARIABLE, Op.DYNAMIC_UPDATE_SLICE)
def _update(node: Node) -> Work:
    update = node.input(1)
    pieces = [(1, tensor.nbytes) for tensor in node.outputs]
    pieces.append(_in_pieces(update, prod(update.shape[:-1]) if pieces else 1))
    return Work(((work.copies(pieces),), (work.axis_loops(update.shape, "update"),)))


@_work_of(Op.CONCATENATION, Op.PACK, Op.UNPACK, Op.SPLIT, Op.SPLIT_V)
def _joining(node: Node) -> Work:
    opcode = node.operator.opcode
    joins = opcode in (Op.CONCATENATION, Op.PACK)
    parts, whole = (node.inputs, node.output) if joins else (node.outputs, node.data)
    if opcode in (Op.SPLIT, Op.SPLIT_V):
        axis = int(node.constant(0 if opcode == Op.SPLIT else 2, tflm_needs_stored=False).flat[0])
    else:
        axis = node.options.axis
    return _moves(node, [_in_pieces(part, prod(whole.shape[:axis])) for part in parts])


@_work_of(Op.RESIZE_NEAREST_NEIGHBOR, Op.SPACE_TO_BATCH_ND, Op.BATCH_TO_SPACE_ND)
def _copy_of_rows(node: Node) -> Work:
    return _moves(node, [_in_pieces(node.output, prod(node.output.shape[:-1]))])


@_work_of(Op.STRIDED_SLICE)
def _strided_slice(node: Node) -> Work:
    """Count loops over the input's axes, so that a shrunk last axis is a row of one."""
    rank, strides = len(node.input(0).shape), node.known(3)
    if strides is not None and strides.size == rank > 0 and strides.flat[-1] != 1:
        return Work((_element_loops(node),), "strided rows")
    shrunk = node.options.shrink_axis_mask >> max(rank - 1, 0) & 1
    rows = node.output.size if shrunk else prod(node.output.shape[:-1])
    begins, width = node.known(1), node.output.dtype.itemsize
    start = () if begins is None else begins.reshape(-1)[rank - 1 :].tolist()
    aligned = all(offset * width % 4 == 0 for offset in (*node.input(0).shape[-1:], *start))
    return Work((_element_loops(node), (work.copies([_in_pieces(node.output, rows)], aligned),)))


@_work_of(Op.GATHER, Op.GATHER_ND, Op.EMBEDDING_LOOKUP)
def _gather(node: Node) -> Work:
    opcode, shape = node.operator.opcode, node.input(0).shape
    positions = node.input(0 if opcode == Op.EMBEDDING_LOOKUP else 1)
    if opcode == Op.GATHER:
        count = node.output.size // max(prod(shape[node.options.axis % len(shape) + 1 :]), 1)
    else:
        count = prod(positions.shape[:-1]) if opcode == Op.GATHER_ND else positions.size
    indices = {"indices": positions.size}
    return Work((*_moves(node, [_in_pieces(node.output, count)]).nests, (indices,)))


@_work_of(Op.REVERSE_V2)
def _reverse(node: Node) -> Work:
    shape, axes = node.output.shape, node.known(1)
    last = len(shape) if axes is None else max((int(a) % len(shape) for a in axes.flat), default=0)
    if prod(shape[last + 1 :]) == 1:
        return Work((_element_loops(node),), "by elements")
    return _moves(node, [_in_pieces(node.output, prod(shape[: last + 1]))])


@_work_of(Op.BROADCAST_TO)
def _broadcast_to(node: Node) -> Work:
    """Count copies of the input's rows from the last repeated axis on, then of the output's."""
    shape = node.output.shape
    source = (1,) * (len(shape) - len(node.input(0).shape)) + node.input(0).shape
    repeated = [axis for axis in range(len(shape)) if source[axis] != shape[axis]]
    width = node.output.dtype.itemsize
    pieces = [
        (prod(source[:axis]) * (shape[axis] - 1), prod(shape[axis + 1 :]) * width)
        for axis in repeated
    ]
    return _moves(node, [*pieces, _in_pieces(node.input(0), prod(source[: max([0, *repeated])]))])


# TFLM's custom operators.


@_work_of("SignalRfft", "SignalIrfft")
def _fourier(node: Node) -> Work:
    """KISS FFT makes a pass for each factor of half the length."""
    length = int(node.attributes["fft_length"])
    passes, rest = {}, length // 2
    for radix in (4, 2, 3, 5):
        passes[f"passes of {radix}"] = 0
        while rest > 1 and rest % radix == 0:
            passes[f"passes of {radix}"], rest = passes[f"passes of {radix}"] + 1, rest // radix
    return Work((({"frames": prod(node.output.shape[:-1])}, {"length": length}, passes),))


@_work_of("SignalFilterBank")
def _filter_bank(node: Node) -> Work:
    widths = node.known(5)
    bins = node.input(1).size if widths is None else int(widths.sum())
    return Work((({"bins": bins, "channels": node.output.size},),))


@_work_of("CIRCULAR_BUFFER")
def _circular_buffer(node: Node) -> Work:
    slot = node.input(0).nbytes
    return _moves(node, [(1, node.output.nbytes - slot), (1, slot)])


@_work_of("TFLM_DECODE")
def _decode(node: Node) -> Work:
    scheme = {0: "table", 1: "Huffman", 2: "pruned"}.get(bytes(node.input(1).data or b"\0")[0])
    return Work((({"elements": sum(tensor.size for tensor in node.outputs)},),), words(scheme))


@_work_of("TFLite_Detection_PostProcess")
def _detection(node: Node) -> Work:
    _, boxes, classes = node.input(1).shape
    regular = node.attributes.get("use_regular_nms")
    kept = {"detections": node.outputs[1].size, "sorting": boxes.bit_length()}
    return Work((({"boxes": boxes}, {"classes": classes}, kept),), words(regular and "by class"))
