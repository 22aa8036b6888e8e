"""The order in which TFLM's reference kernels read and write, spelled out step by step.

This is the validator's evidence. The planner's formulas in overlap.py share none of its arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter import Node, execute_once
from microtwin.interpreter.core.primitives import Bilinear
from microtwin.schema import Array, Op, Tensor

ELEMENTWISE = frozenset(
    Op[name]
    for name in (
        *("ABS", "NEG", "SQUARE", "SQRT", "RSQRT", "EXP", "LOG", "SIN", "COS"),
        *("CEIL", "FLOOR", "ROUND", "ZEROS_LIKE", "EXPAND_DIMS", "CAST", "QUANTIZE", "DEQUANTIZE"),
        *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "ELU", "HARD_SWISH", "LOGISTIC", "TANH"),
        *("ADD", "ADD_N", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"),
        *("MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "SELECT_V2"),
    )
)
"""In rising order, each reads an element of every input, then writes that of the output."""

COPIES = frozenset((Op.RESHAPE, Op.SQUEEZE))
"""One memcpy, which is harmless onto itself and undefined for any other overlap."""

_SELF_COPIES = COPIES | {Op.EXPAND_DIMS, Op.SLICE, Op.CONCATENATION}
"""They store nothing but their final values, each read just before."""

_NOTHING = np.iinfo(np.int32).max


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """A kernel's work on one input and one output, which it fills from the start."""

    lowest_read: Array
    """For each step, the input's lowest element that it reads, or _NOTHING."""
    written: Array
    """For each step, how many output elements may be written before its last read."""

    def are_safe(self, source: Tensor, output: Tensor, distance: int) -> bool:
        lowest, written = (x.reshape(-1).astype(np.int64) for x in (self.lowest_read, self.written))
        at_risk = (lowest != _NOTHING) & (written > 0)
        reads_from = distance + lowest[at_risk] * source.dtype.itemsize
        return bool((written[at_risk] * output.dtype.itemsize <= reads_from).all())


def is_same_address_safe(node: Node, position: int, output: Tensor) -> bool:
    """Whether the output may lie exactly on this input, under CMSIS-NN too."""
    source, opcode = node.input(position), node.operator.opcode
    return (
        (opcode in ELEMENTWISE or (opcode in COPIES and position == 0))
        and (source.size, source.nbytes) == (output.size, output.nbytes)
        and may_alias(source, output)
    )


def copies_onto_itself(node: Node) -> bool:
    return node.operator.opcode in _SELF_COPIES


def may_alias(source: Tensor, output: Tensor) -> bool:
    """A C++ compiler may reorder accesses of two different types, unless one is a character."""
    return source.type == output.type or bool({"int8", "uint8"} & {source.type, output.type})


def is_proved_safe(node: Node, position: int, output: Tensor, distance: int) -> bool:
    """Whether, with the output `distance` bytes below the input, no write comes before a read."""
    source = node.input(position)
    spell_out = _LOOPS.get(node.operator.opcode)
    steps = spell_out(node, position, output) if spell_out and may_alias(source, output) else None
    return steps is not None and steps.are_safe(source, output, distance)


def _indices(tensor: Tensor) -> Array:
    return np.arange(tensor.size, dtype=np.int32).reshape(tensor.shape)


def _one_by_one(lowest_read: Array) -> Steps:
    """Each output element is computed, then stored."""
    return Steps(lowest_read, np.arange(lowest_read.size))


def _in_runs(sources: Array, length: int) -> Steps:
    """Each `length` elements are one memcpy, which may write all of them before its last read."""
    runs = sources.reshape(-1, length)
    return Steps(runs.min(axis=1), length * np.arange(1, len(runs) + 1))


def _moved(node: Node, position: int) -> list[Array] | None:
    """Where each output element comes from, found by moving the elements' own indices."""
    count = len(node.operator.inputs)
    operands = (_indices(node.input(i)) if i == position else node.known(i) for i in range(count))
    inputs = [values for values in operands if values is not None]
    if len(inputs) < count:
        return None
    outputs = [np.empty(tensor.shape, np.int32) for tensor in node.outputs]
    execute_once(node, inputs, outputs)
    return outputs


def _elementwise(node: Node, position: int, output: Tensor) -> Steps | None:
    source = node.input(position)
    return _one_by_one(_indices(source)) if source.size == output.size else None


def _softmax(node: Node, position: int, output: Tensor) -> Steps:
    """Its passes over a whole row come before the row's first write; the last goes one by one."""
    return _one_by_one(_indices(node.input(0)))


def first_reads(node: Node) -> Array:
    """For each output pixel of a window: the input's lowest element that it reads, if any."""
    pixels = _indices(node.input(0))[..., :1]
    return np.asarray(node.window.patches(pixels, _NOTHING).min(axis=(3, 4)))


def _windowed(node: Node, position: int, output: Tensor) -> Steps | None:
    """Batch, row, column, output channel; within that, the window and its input channels."""
    if position != 0:
        return None
    source, channels = node.input(0), output.shape[3]
    depth_read = node.input(1).shape[3] if node.operator.opcode == Op.CONV_2D else 1
    group_starts = np.arange(0, source.shape[3], depth_read)
    first_channel = group_starts.repeat(channels // len(group_starts))
    return _one_by_one(np.minimum(first_reads(node) + first_channel, _NOTHING))


def _fully_connected(node: Node, position: int, output: Tensor) -> Steps | None:
    if position != 0:
        return None
    units, depth = node.input(1).shape[-2:]
    return _one_by_one(np.arange(0, node.input(0).size, depth).repeat(units))


def _transpose_conv(node: Node, position: int, output: Tensor) -> Steps | None:
    """The integer kernels sum everything in their scratch buffer before the first write."""
    if position != 2 or output.type not in ("int8", "int16"):
        return None
    return Steps(np.zeros(1, int), np.zeros(1, int))


def _pad(node: Node, position: int, output: Tensor) -> Steps | None:
    margins = node.known(1)
    if position != 0 or margins is None:
        return None
    indices = _indices(node.input(0))
    return _one_by_one(np.pad(indices, margins.reshape(-1, 2), constant_values=_NOTHING))


def _concatenation(node: Node, position: int, output: Tensor) -> Steps:
    """A memcpy from each input in turn, for each index of the axes ahead of the joined one."""
    axis = node.options.axis % len(output.shape)
    rows = int(np.prod(output.shape[:axis]))
    lengths = np.array([tensor.size // rows for tensor in node.inputs])
    written = np.tile(lengths, rows).cumsum().reshape(rows, -1)[:, position]
    return Steps(_indices(node.input(position)).reshape(rows, -1)[:, 0], written)


def _copied_rows(node: Node, position: int, output: Tensor) -> Steps | None:
    moved = _moved(node, 0) if position == 0 else None
    return _in_runs(moved[0], (output.shape or (1,))[-1]) if moved else None


def _split(node: Node, position: int, output: Tensor) -> Steps | None:
    """The input is read once, in rising order, so no later read is below this element's."""
    moved = _moved(node, position) if position in node.data_positions else None
    if moved is None:
        return None
    sources = moved[node.operator.outputs.index(output.index)]
    return Steps(sources + 1, np.arange(1, sources.size + 1))


def _bilinear(node: Node, position: int, output: Tensor) -> Steps | None:
    if position != 0:
        return None
    resize = node.primitive_as(Bilinear)
    rows, columns = (np.minimum(*axis.indices) for axis in (resize.rows, resize.columns))
    return _one_by_one(_indices(node.input(0)).take(rows, axis=1).take(columns, axis=2))


_LOOPS: dict[int, Callable[[Node, int, Tensor], Steps | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((Op.CONV_2D, Op.DEPTHWISE_CONV_2D), _windowed),
    **dict.fromkeys((Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.L2_POOL_2D), _windowed),
    **dict.fromkeys((Op.PAD, Op.PADV2), _pad),
    **dict.fromkeys((Op.SLICE, Op.STRIDED_SLICE, Op.RESIZE_NEAREST_NEIGHBOR), _copied_rows),
    **dict.fromkeys((Op.SPLIT, Op.SPLIT_V), _split),
    Op.CONCATENATION: _concatenation,
    Op.FULLY_CONNECTED: _fully_connected,
    Op.RESIZE_BILINEAR: _bilinear,
    Op.SOFTMAX: _softmax,
    Op.TRANSPOSE_CONV: _transpose_conv,
}
