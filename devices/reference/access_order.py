"""The order in which TFLM's reference kernels read and write, spelled out step by step.

This is the validator's evidence. The planner's formulas in overlap.py share none of its arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from microtwin.interpreter import Node, Trait, execute_once
from microtwin.interpreter.core.primitives import Bilinear
from microtwin.schema import Array, Op, Tensor

COPIES = frozenset((Op.RESHAPE, Op.SQUEEZE))
"""Each is one memcpy, which is harmless onto itself and undefined for any other overlap."""

_SELF_COPIES = COPIES | {Op.EXPAND_DIMS, Op.SLICE, Op.CONCATENATION}
"""The operators that store nothing but their final values, each read just before."""

_NOTHING = np.iinfo(np.int32).max


@dataclass(frozen=True, slots=True, eq=False)
class AccessOrder:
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


def is_elementwise(node: Node) -> bool:
    """Return whether the kernel reads an element of each input, then writes it, in rising order."""
    return Trait.ELEMENTWISE in node.traits or node.operator.opcode == Op.EXPAND_DIMS


def may_overlap(node: Node, position: int, output: Tensor) -> bool:
    """Return whether this input is one that the kernel walks through, and may alias the output."""
    walks_all = is_elementwise(node) or node.operator.opcode == Op.CONCATENATION
    is_data = walks_all or position in node.data_positions[:1]
    # A C++ compiler may reorder accesses of two different types, unless one is a character.
    types = {node.input(position).type, output.type}
    return is_data and (len(types) == 1 or bool({"int8", "uint8"} & types))


def is_same_address_safe(node: Node, position: int, output: Tensor) -> bool:
    """Return whether the output may lie exactly on this input, under CMSIS-NN too."""
    source, in_order = node.input(position), is_elementwise(node) or node.operator.opcode in COPIES
    same_size = (source.size, source.nbytes) == (output.size, output.nbytes)
    return in_order and same_size and may_overlap(node, position, output)


def copies_onto_itself(node: Node) -> bool:
    return node.operator.opcode in _SELF_COPIES


def is_proved_safe(node: Node, position: int, output: Tensor, distance: int) -> bool:
    """Return whether no write precedes a read if the output is `distance` bytes lower."""
    loops = _elementwise if is_elementwise(node) else _LOOPS.get(node.operator.opcode)
    steps = loops(node, position, output) if loops and may_overlap(node, position, output) else None
    return steps is not None and steps.are_safe(node.input(position), output, distance)


def _indices(tensor: Tensor) -> Array:
    return np.arange(tensor.size, dtype=np.int32).reshape(tensor.shape)


def _one_by_one(lowest_read: Array) -> AccessOrder:
    """Return the steps of a kernel that computes each output element, then stores it."""
    return AccessOrder(lowest_read, np.arange(lowest_read.size))


def _in_runs(sources: Array, length: int) -> AccessOrder:
    """Return the steps of memcpys of `length` elements, which may write all before reading."""
    runs = sources.reshape(-1, length)
    return AccessOrder(runs.min(axis=1), length * np.arange(1, len(runs) + 1))


def _moved(node: Node, position: int) -> list[Array] | None:
    """Return where each output element comes from, by moving the elements' own indices."""
    count = len(node.operator.inputs)
    operands = (_indices(node.input(i)) if i == position else node.known(i) for i in range(count))
    inputs = [values for values in operands if values is not None]
    if len(inputs) < count:
        return None
    outputs = [np.empty(tensor.shape, np.int32) for tensor in node.outputs]
    execute_once(node, inputs, outputs)
    return outputs


def _elementwise(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    source = node.input(position)
    return _one_by_one(_indices(source)) if source.size == output.size else None


def first_reads(node: Node) -> Array:
    """Return for each output pixel the lowest input element that its window reads."""
    pixels = _indices(node.input(0))[..., :1]
    return np.asarray(node.window.patches(pixels, _NOTHING).min(axis=(3, 4)))


def _windowed(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    """Walk batch, row, column and output channel; within that, the window and its depth."""
    source, channels = node.input(0), output.shape[3]
    depth_read = node.input(1).shape[3] if node.operator.opcode == Op.CONV_2D else 1
    group_starts = np.arange(0, source.shape[3], depth_read)
    first_channel = group_starts.repeat(channels // len(group_starts))
    return _one_by_one(np.minimum(first_reads(node) + first_channel, _NOTHING))


def _fully_connected(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    units, depth = node.input(1).shape[-2:]
    return _one_by_one(np.arange(0, node.input(0).size, depth).repeat(units))


def _transpose_conv(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    """Return one step: the integer kernels sum everything in scratch before the first write."""
    return _one_by_one(np.zeros(1, int)) if output.type in ("int8", "int16") else None


def _pad(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    paddings = node.known(1)
    if paddings is None:
        return None
    indices = _indices(node.input(0))
    return _one_by_one(np.pad(indices, paddings.reshape(-1, 2), constant_values=_NOTHING))


def _concatenation(node: Node, position: int, output: Tensor) -> AccessOrder:
    """Walk a memcpy from each input in turn, for each index ahead of the joined axis."""
    axis = node.options.axis % len(output.shape)
    rows = int(np.prod(output.shape[:axis]))
    lengths = np.array([tensor.size // rows for tensor in node.inputs])
    written = np.tile(lengths, rows).cumsum().reshape(rows, -1)[:, position]
    return AccessOrder(_indices(node.input(position)).reshape(rows, -1)[:, 0], written)


def _copied_rows(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    moved = _moved(node, 0)
    return _in_runs(moved[0], (output.shape or (1,))[-1]) if moved else None


def _split(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    """The input is read once, in rising order, so no later read is below this element's."""
    moved = _moved(node, position)
    if moved is None:
        return None
    sources = moved[node.operator.outputs.index(output.index)]
    return AccessOrder(sources + 1, np.arange(1, sources.size + 1))


def _bilinear(node: Node, position: int, output: Tensor) -> AccessOrder | None:
    resize = node.primitive_as(Bilinear)
    rows, columns = (np.minimum(*axis.indices) for axis in (resize.rows, resize.columns))
    return _one_by_one(_indices(node.input(0)).take(rows, axis=1).take(columns, axis=2))


_LOOPS: dict[int, Callable[[Node, int, Tensor], AccessOrder | None]] = {
    **dict.fromkeys((Op.CONV_2D, Op.DEPTHWISE_CONV_2D), _windowed),
    **dict.fromkeys((Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.L2_POOL_2D), _windowed),
    **dict.fromkeys((Op.PAD, Op.PADV2), _pad),
    **dict.fromkeys((Op.SLICE, Op.STRIDED_SLICE, Op.RESIZE_NEAREST_NEIGHBOR), _copied_rows),
    **dict.fromkeys((Op.SPLIT, Op.SPLIT_V), _split),
    Op.CONCATENATION: _concatenation,
    Op.FULLY_CONNECTED: _fully_connected,
    Op.RESIZE_BILINEAR: _bilinear,
    Op.SOFTMAX: _elementwise,  # Its passes over a whole row come before the row's first write.
    Op.TRANSPOSE_CONV: _transpose_conv,
}
