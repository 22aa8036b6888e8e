"""Repairs of operators that only move values."""

from collections.abc import Sequence
from itertools import groupby
from math import prod

import numpy as np

from microtwin.interpreter import MOST_CONCATENATED, Trait, with_extent
from microtwin.interpreter.core.primitives import Concatenation, Slice, Take
from microtwin.passes.builder import PLAIN_RANK, GraphBuilder, Result
from microtwin.passes.calls import box, resized, shaped
from microtwin.schema import Array, Op, Shape, Tensor, affine

_RESIZED_TYPES = ("float32", "int8", "int16")
_BROADCASTING = (Op.ADD, Op.SUB, Op.MUL)
_INTERPOLATING = (Op.AVERAGE_POOL_2D, Op.RESIZE_BILINEAR)


def _around(shape: Shape, axis: int) -> Shape:
    """Return a shape of rank 3 for the same elements, with `axis` in the middle."""
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def replace_tile(b: GraphBuilder) -> Result:
    node = b.node
    if (copies := node.known(1)) is None or not node.output.size:
        return None
    return _broadcast(b) or _upsampled(b) or _repeated(b, copies.reshape(-1).tolist())


def _broadcast(b: GraphBuilder) -> Tensor | None:
    """Drop a TILE whose reader can broadcast instead."""
    source, tiled, reader = b.node.input(0), b.node.output, b.sole_reader(b.node)
    if not reader or reader.operator.opcode not in _BROADCASTING or reader.folded:
        return None
    operands = [source if tensor.index == tiled.index else tensor for tensor in reader.inputs]
    spreads = all(a in (1, b) for a, b in zip(source.shape, tiled.shape, strict=True))
    if not spreads or affine(source) != affine(tiled) or len(reader.output.shape) > PLAIN_RANK:
        return None
    if np.broadcast_shapes(*(tensor.shape for tensor in operands)) != reader.output.shape:
        return None
    b.absorbed = [reader]
    return b.emit(reader.operator, operands, reader.output)


def _upsampled(b: GraphBuilder) -> Tensor | None:
    """Make one resize of Keras's UpSampling2D: a TILE for each axis, between reshapes."""
    source, chain = b.node.input(0), [b.node, *b.followers(Op.TILE, traits=Trait.RESHAPES)]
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
    image = np.arange(source.size, dtype=np.int32).reshape(batches, rows, columns, depth)
    if not np.array_equal(image[:, _nearest(rows, height)][:, :, _nearest(columns, width)], taken):
        return None
    b.absorbed = chain[1:]
    return _resized(b, b.reshaped(source, image.shape), height, width)


def _nearest(before: int, after: int) -> Array:
    """Return each output's source by the kernel's float32 arithmetic, which is not always exact."""
    return (np.arange(after, dtype=np.float32) * np.float32(before / after)).astype(int)


def _resized(b: GraphBuilder, image: Tensor, height: int, width: int) -> Tensor:
    like = shaped(image, (image.shape[0], height, width, image.shape[3]))
    return b.emit(Op.RESIZE_NEAREST_NEIGHBOR, [image, b.constant([height, width])], like)


def _repeated(b: GraphBuilder, copies: Sequence[int]) -> Tensor:
    result = b.node.input(0)
    for axis, count in reversed(list(enumerate(copies))):
        shape = result.shape
        if count > MOST_CONCATENATED and result.type in _RESIZED_TYPES:
            row = b.reshaped(result, (prod(shape[:axis]), 1, 1, prod(shape[axis:])))
            result = _resized(b, row, count, 1)
        elif len(shape) > PLAIN_RANK and count > 1:
            result = b.concatenated([b.reshaped(result, _around(shape, axis))] * count, 1)
        else:
            result = b.concatenated([result] * count, axis)
        result = b.reshaped(result, with_extent(shape, axis, count * shape[axis]))
    return result


def concatenate_in_steps(b: GraphBuilder) -> Result:
    """Repair too many inputs, too high a rank, or inputs of another scale than the output's."""
    node, join = b.node, b.node.primitive_as(Concatenation)
    parts, axis, tables = node.inputs, join.axis, join.tables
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


def slice_plainly(b: GraphBuilder) -> Result:
    node, options = b.node, b.node.options
    source = node.input(0)
    if any(node.known(position) is None for position in (1, 2, 3)) or not node.output.size:
        return None
    exotic = options.ellipsis_mask or options.new_axis_mask or options.offset
    if not exotic and node.input(1).size == len(source.shape) <= PLAIN_RANK:
        return None
    (taken,) = node.primitive_as(Slice).ranges
    if len(taken) <= PLAIN_RANK:
        return b.strided(source, taken)
    for axis, positions in enumerate(taken):
        shape = source.shape
        if positions != range(shape[axis]):
            outer, _, inner = _around(shape, axis)
            flat = b.reshaped(source, _around(shape, axis))
            part = b.strided(flat, [range(outer), positions, range(inner)])
            source = b.reshaped(part, with_extent(shape, axis, len(positions)))
    return source


def slice_with_strides(b: GraphBuilder) -> Result:
    """Use STRIDED_SLICE, for a firmware that does not register SLICE."""
    begin, shape = b.node.known(1), b.node.output.shape
    if begin is None or len(shape) > PLAIN_RANK or not b.node.output.size:
        return None
    return b.strided(b.node.data, box(begin.tolist(), shape))


def transpose_in_steps(b: GraphBuilder) -> Result:
    """Merge axes that stay neighbours. If over four remain, bring one to its place at a time."""
    node = b.node
    if (stored := node.known(1)) is None:
        return None
    source, rank = node.input(0), stored.size
    order = [axis % rank for axis in stored.reshape(-1).tolist()]
    if rank <= PLAIN_RANK and order == stored.tolist() != sorted(order):
        return None
    extents, order = _merged(source.shape, order)
    if len(order) <= PLAIN_RANK:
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
    """Return the shape and the order of the same transposition with the fewest axes."""
    long = [axis for axis, extent in enumerate(shape) if extent != 1]
    places = [long.index(axis) for axis in order if axis in long]
    runs = [
        [place for _, place in run]
        for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    ]
    stored = sorted(runs)
    extents = [prod(shape[long[place]] for place in run) for run in stored]
    return extents, [stored.index(run) for run in runs]


def pad_in_steps(b: GraphBuilder) -> Result:
    node = b.node
    result = node.input(0)
    if len(result.shape) <= PLAIN_RANK or (pads := node.known(1)) is None:
        return None
    for axis, (before, after) in enumerate(pads.reshape(-1, 2).tolist()):
        if before or after:
            shape = with_extent(result.shape, axis, result.shape[axis] + before + after)
            flat = b.reshaped(result, (1, *_around(result.shape, axis)))
            sides = b.constant([(0, 0), (0, 0), (before, after), (0, 0)])
            result = b.reshaped(b.clone_op([flat, sides], (1, *_around(shape, axis))), shape)
    return result


def resize_by_gathering(b: GraphBuilder) -> Result:
    """Pick the nearest rows, and then the nearest columns, by their indices."""
    result, indices = b.node.input(0), b.node.primitive_as(Take).indices
    for axis in (1, 2):
        chosen = np.asarray(indices[axis]).tolist()
        like = resized(result, axis, len(chosen))
        result = b.emit(Op.GATHER, [result, b.constant(chosen)], like, axis=axis)
    return result


def pad_at_rank_4(b: GraphBuilder) -> Result:
    source, pads = b.node.input(0), b.node.known(1)
    ones = (1,) * (4 - len(source.shape))
    if not ones or pads is None:
        return None
    sides = b.constant([(0, 0)] * len(ones) + pads.reshape(-1, 2).tolist())
    return b.clone_op([b.reshaped(source, ones + source.shape), sides], ones + b.node.output.shape)


def pad_before_batching(b: GraphBuilder) -> Result:
    node = b.node
    pads = node.known(2)
    if pads is None or not pads.any() or affine(node.input(0)) != affine(node.output):
        return None
    sides = [(0, 0), *zip(*pads.reshape(-1, 2).T.tolist(), strict=True), (0, 0)]
    padded = b.padded(node.input(0), sides)
    return b.clone_op([padded, node.input(1), b.constant(np.zeros_like(pads))])


def unpack_by_slices(b: GraphBuilder) -> Result:
    source, axis = b.node.input(0), b.node.options.axis
    return [b.sliced(source, axis, at, 1) for at in range(len(b.node.outputs))]


def pack_by_concatenation(b: GraphBuilder) -> Result:
    node = b.node
    axis = node.options.axis % len(node.output.shape)
    shape = with_extent(node.output.shape, axis, 1)
    return b.concatenated([b.reshaped(part, shape) for part in node.inputs], axis)


def reshape_instead(b: GraphBuilder) -> Result:
    return b.node.input(0)


def use_builtin_broadcast(b: GraphBuilder) -> Result:
    return b.emit(Op.BROADCAST_TO, b.node.operands, b.node.output)


def use_scalar_fill(b: GraphBuilder) -> Result:
    shape, value = b.node.inputs
    return b.clone_op([shape, b.reshaped(value, ())]) if value.shape else None


def reverse_in_steps(b: GraphBuilder) -> Result:
    result, axes = b.node.input(0), b.node.known(1)
    if axes is None or axes.size == 1:
        return None
    for axis in axes.reshape(-1).tolist():
        result = b.clone_op([result, b.constant([axis])])
    return result


def move_as_another_type(b: GraphBuilder) -> Result:
    """Move uint8 as int8, and int16 or bool as float32, which holds every such value."""
    node, operands = b.node, b.node.operands
    if Trait.KEEPS_SCALE not in node.traits or node.operator.opcode in _INTERPOLATING:
        return None
    positions = node.data_positions[node.operator.opcode == Op.SELECT_V2 :]
    sources = [node.input(position) for position in positions]
    kind = sources[0].type
    # Some of these operators rescale where the quantisation differs.
    alike = all(affine(t) == affine(sources[0]) for t in (*sources, *node.outputs))
    if kind not in ("uint8", "int16", "bool") or not alike or not node.output.size:
        return None
    for position in positions:
        source = node.input(position)
        operands[position] = b.signed(source) if kind == "uint8" else b.cast(source, "float32")
    carrier = operands[positions[0]]
    assert carrier is not None
    like = [shaped(carrier, output.shape) for output in node.outputs]
    pairs = zip(b.with_operands(operands, like), node.outputs, strict=True)
    if kind == "uint8":
        return [b.unsigned(moved) for moved, _ in pairs]
    return [b.emit(Op.CAST, [moved], output) for moved, output in pairs]
