"""Repairs of operators that only move values."""

from collections.abc import Sequence
from itertools import groupby
from math import prod

import numpy as np

from microtwin.interpreter import MOST_CONCATENATED, Node, affine, with_extent
from microtwin.passes.builder import RESHAPES, GraphBuilder, Result
from microtwin.passes.calls import shaped
from microtwin.passes.repair.editing import at_each_node
from microtwin.schema import Array, Op, Shape, Tensor

_RESIZED_TYPES = ("float32", "int8", "int16")
_BROADCASTING = (Op.ADD, Op.SUB, Op.MUL)
_PLAIN_RANK = 4
"""What every kernel library takes."""


def _around(shape: Shape, axis: int) -> Shape:
    """The same elements at rank 3, with `axis` in the middle."""
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


@at_each_node
def replace_tile(b: GraphBuilder) -> Result:
    node = b.node
    if (copies := node.known(1)) is None or not node.output.size:
        return None
    return _broadcast(b) or _upsampled(b) or _repeated(b, copies.reshape(-1).tolist())


def _broadcast(b: GraphBuilder) -> Tensor | None:
    """Arithmetic repeats an axis of length 1 by itself."""
    source, tiled, reader = b.node.input(0), b.node.output, b.sole_reader(b.node)
    if not reader or reader.operator.opcode not in _BROADCASTING or reader.folded:
        return None
    operands = [source if tensor.index == tiled.index else tensor for tensor in reader.inputs]
    spreads = all(a in (1, b) for a, b in zip(source.shape, tiled.shape, strict=True))
    if not spreads or affine(source) != affine(tiled) or len(reader.output.shape) > _PLAIN_RANK:
        return None
    if np.broadcast_shapes(*(tensor.shape for tensor in operands)) != reader.output.shape:
        return None
    b.absorbed = [reader]
    return b.emit(reader.operator, operands, reader.output)


def _upsampled(b: GraphBuilder) -> Tensor | None:
    """Keras writes UpSampling2D as a TILE for each axis, between reshapes."""
    source, chain = (
        b.node.input(0),
        [b.node, *b.followers(lambda n: n.operator.opcode in (Op.TILE, *RESHAPES))],
    )
    while chain and len(chain[-1].output.shape) != 4:
        chain.pop()
    if not chain or source.type not in _RESIZED_TYPES:
        return None
    output = chain[-1].output
    taken: Array = np.arange(source.size, dtype=np.int32)
    for node in chain:
        taken = taken.reshape(node.input(0).shape)
        if node.operator.opcode == Op.TILE:
            if (copies := node.known(1)) is None:
                return None
            taken = np.tile(taken, copies.reshape(-1))
    taken = taken.reshape(output.shape)
    batches, height, width, depth = output.shape
    rows, columns = len(np.unique(taken[0, :, 0, 0])), len(np.unique(taken[0, 0, :, 0]))
    if batches * rows * columns * depth != source.size:
        return None
    picture = np.arange(source.size, dtype=np.int32).reshape(batches, rows, columns, depth)
    resized = picture[:, _nearest(rows, height)][:, :, _nearest(columns, width)]
    if not np.array_equal(resized, taken):
        return None
    b.absorbed = chain[1:]
    return _resized(b, b.reshaped(source, picture.shape), height, width)


def _nearest(before: int, after: int) -> Array:
    """The kernel's own float32 arithmetic, which is not exact for every whole factor."""
    return (np.arange(after, dtype=np.float32) * np.float32(before / after)).astype(int)


def _resized(b: GraphBuilder, picture: Tensor, height: int, width: int) -> Tensor:
    like = shaped(picture, (picture.shape[0], height, width, picture.shape[3]))
    return b.emit(Op.RESIZE_NEAREST_NEIGHBOR, [picture, b.constant([height, width])], like)


def _repeated(b: GraphBuilder, copies: Sequence[int]) -> Tensor:
    result = b.node.input(0)
    for axis, count in reversed(list(enumerate(copies))):
        shape = result.shape
        if count > MOST_CONCATENATED and result.type in _RESIZED_TYPES:
            row = b.reshaped(result, (prod(shape[:axis]), 1, 1, prod(shape[axis:])))
            result = _resized(b, row, count, 1)
        elif len(shape) > _PLAIN_RANK and count > 1:
            result = b.concatenated([b.reshaped(result, _around(shape, axis))] * count, 1)
        else:
            result = b.concatenated([result] * count, axis)
        result = b.reshaped(result, with_extent(shape, axis, count * shape[axis]))
    return result


@at_each_node
def concatenate_in_steps(b: GraphBuilder) -> Result:
    """Also for inputs of another scale than the output's, and for too high a rank."""
    node = b.node
    parts, axis, tables = node.inputs, node.params.axis, node.params.tables
    rescales, too_high = bool(tables) and node.output.type == "int8", len(node.output.shape) > 6
    if len(parts) <= MOST_CONCATENATED and not rescales and not too_high:
        return None
    for position, table in enumerate(tables if rescales else ()):
        if table is not None:
            like = shaped(node.output, parts[position].shape)
            parts[position] = b.looked_up(parts[position], table, like)
    if too_high:
        parts, axis = [b.reshaped(part, _around(part.shape, axis)) for part in parts], 1
    return b.concatenated(parts, axis) if rescales or not tables else None


@at_each_node
def slice_plainly(b: GraphBuilder) -> Result:
    node, options = b.node, b.node.options
    source = node.input(0)
    if any(node.known(position) is None for position in (1, 2, 3)) or not node.output.size:
        return None
    exotic = options.ellipsis_mask or options.new_axis_mask or options.offset
    if not exotic and node.input(1).size == len(source.shape) <= _PLAIN_RANK:
        return None
    window = node.params(None)  # It needs no operands, as they are known.
    taken = [range(extent)[part] for extent, part in zip(source.shape, window, strict=True)]
    if len(taken) <= _PLAIN_RANK:
        return _strided(b, source, taken)
    for axis, positions in enumerate(taken):
        shape = source.shape
        if positions != range(shape[axis]):
            outer, _, inner = _around(shape, axis)
            flat = b.reshaped(source, _around(shape, axis))
            part = _strided(b, flat, [range(outer), positions, range(inner)])
            source = b.reshaped(part, with_extent(shape, axis, len(positions)))
    return source


def _strided(b: GraphBuilder, source: Tensor, taken: Sequence[range]) -> Tensor:
    if not taken:
        return source
    ends = [positions[-1] + (1 if positions.step > 0 else -1) for positions in taken]
    bounds = [positions[0] for positions in taken], ends, [positions.step for positions in taken]
    # An end of -1 would count from the back, so a mask says "down to the first".
    end_mask = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    like = shaped(source, list(map(len, taken)))
    return b.emit(Op.STRIDED_SLICE, [source, *map(b.constant, bounds)], like, end_mask=end_mask)


@at_each_node
def transpose_in_steps(b: GraphBuilder) -> Result:
    """Axes that stay neighbours merge. If over four remain, each step brings one to its place."""
    node = b.node
    if (stored := node.known(1)) is None:
        return None
    source, rank = node.input(0), stored.size
    order = [axis % rank for axis in stored.reshape(-1).tolist()]
    if rank <= _PLAIN_RANK and order == stored.tolist() != sorted(order):
        return None
    extents, order = _merged(source.shape, order)
    if len(order) <= _PLAIN_RANK:
        return b.transposed(b.reshaped(source, extents), order) if len(order) > 1 else source
    present = sorted(order)
    for place, axis in enumerate(order):
        if (at := present.index(axis)) != place:
            spans = present[:place], present[place:at], [axis], present[at + 1 :]
            sizes = [prod(extents[a] for a in span) for span in spans]
            source = b.transposed(b.reshaped(source, sizes), [0, 2, 1, 3])
            present.insert(place, present.pop(at))
    return source


def _merged(shape: Shape, order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same transposition with the fewest axes."""
    long = [axis for axis, extent in enumerate(shape) if extent != 1]
    places = [long.index(axis) for axis in order if axis in long]
    runs = [
        [place for _, place in run]
        for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    ]
    stored = sorted(runs)
    extents = [prod(shape[long[place]] for place in run) for run in stored]
    return extents, [stored.index(run) for run in runs]


@at_each_node
def pad_in_steps(b: GraphBuilder) -> Result:
    node = b.node
    result = node.input(0)
    if len(result.shape) <= _PLAIN_RANK or (margins := node.known(1)) is None:
        return None
    for axis, (before, after) in enumerate(margins.reshape(-1, 2).tolist()):
        if before or after:
            shape = with_extent(result.shape, axis, result.shape[axis] + before + after)
            flat = b.reshaped(result, _around(result.shape, axis))
            sides = b.constant([(0, 0), (before, after), (0, 0)])
            result = b.reshaped(b.clone_op([flat, sides], _around(shape, axis)), shape)
    return result


@at_each_node
def pad_before_batching(b: GraphBuilder) -> Result:
    node = b.node
    margins = node.known(2)
    if margins is None or not margins.any() or affine(node.input(0)) != affine(node.output):
        return None
    sides = [(0, 0), *zip(*margins.reshape(-1, 2).T.tolist(), strict=True), (0, 0)]
    padded = b.padded(node.input(0), sides)
    return b.clone_op([padded, node.input(1), b.constant(np.zeros_like(margins))])


@at_each_node
def unpack_by_slices(b: GraphBuilder) -> Result:
    source, axis = b.node.input(0), b.node.options.axis
    return [b.sliced(source, axis, at, 1) for at in range(len(b.node.outputs))]


@at_each_node
def pack_by_concatenation(b: GraphBuilder) -> Result:
    node = b.node
    axis = node.options.axis % len(node.output.shape)
    shape = with_extent(node.output.shape, axis, 1)
    return b.concatenated([b.reshaped(part, shape) for part in node.inputs], axis)


@at_each_node
def reshape_instead(b: GraphBuilder) -> Result:
    return b.node.input(0)


@at_each_node
def use_builtin_broadcast(b: GraphBuilder) -> Result:
    return b.emit(Op.BROADCAST_TO, b.operands, b.node.output)


@at_each_node
def use_scalar_fill(b: GraphBuilder) -> Result:
    shape, value = b.node.inputs
    return b.clone_op([shape, b.reshaped(value, ())]) if value.shape else None


@at_each_node
def reverse_in_steps(b: GraphBuilder) -> Result:
    result, axes = b.node.input(0), b.node.known(1)
    if axes is None or axes.size == 1:
        return None
    for axis in axes.reshape(-1).tolist():
        result = b.clone_op([result, b.constant([axis])])
    return result


def moved_positions(node: Node) -> list[int]:
    """Which inputs hold the values that an operator moves, as opposed to sizes and indices."""
    opcode, count = node.operator.opcode, len(node.operator.inputs)
    if opcode in (Op.CONCATENATION, Op.PACK, Op.MAXIMUM, Op.MINIMUM):
        return list(range(count))
    others = {Op.SPLIT: [1], Op.SELECT_V2: [1, 2], Op.DYNAMIC_UPDATE_SLICE: [0, 1]}
    return others.get(Op(opcode), [0])


@at_each_node
def move_as_another_type(b: GraphBuilder) -> Result:
    """uint8 travels as int8, and int16 or bool as float32, which holds every such value."""
    node, operands = b.node, b.operands
    positions = moved_positions(node)
    sources = [node.input(position) for position in positions]
    kind = sources[0].type
    # Some of these operators rescale where the quantisation differs.
    alike = all(affine(t) == affine(sources[0]) for t in (*sources, *node.outputs))
    if kind not in ("uint8", "int16", "bool") or not alike or not node.output.size:
        return None
    if node.operator.opcode == Op.PADV2 and node.optional_input(2):
        positions.append(2)
    for position in positions:
        source = node.input(position)
        operands[position] = b.signed(source) if kind == "uint8" else b.cast(source, "float32")
    carrier = operands[positions[0]]
    assert carrier is not None
    like = [shaped(carrier, output.shape) for output in node.outputs]
    pairs = zip(b.emit_several(node.operator, operands, like), node.outputs, strict=True)
    if kind == "uint8":
        return [b.unsigned(moved) for moved, _ in pairs]
    return [b.emit(Op.CAST, [moved], output) for moved, output in pairs]
