"""Operators that pad, and those that trade blocks of space for depth or batches and back."""

import operator
from collections.abc import Iterator, Sequence
from itertools import chain, product
from math import prod
from typing import Literal

import numpy as np

from microtwin.interpreter.core import Node, advice
from microtwin.interpreter.core.primitives import Copy, Pad, Primitive, Take, View
from microtwin.interpreter.core.traits import Roles
from microtwin.interpreter.ops.common import checks, movement
from microtwin.interpreter.ops.common.movement import box, moves, strides_of, transfer
from microtwin.schema import Array, Op, Shape, affine

_REFLECT, _SYMMETRIC = 0, 1


def _padding_value(node: Node) -> int:
    """Return what stands for zero in the output. Only 8-bit types pad with their zero point."""
    output = node.output
    if output.type not in ("int8", "uint8") or output.quantization is None:
        return 0
    zero_point, bounds = output.quantization.zero_point, np.iinfo(output.dtype)
    message = f"has the zero point {zero_point}, outside {output.type}"
    node.require(bounds.min <= zero_point <= bounds.max, message, output)
    return zero_point


def _padded(node: Node, values: Array) -> tuple[list[tuple[int, int]], Shape]:
    shape = node.input(0).shape
    pairs = movement.paddings(node, 1, values, len(shape))
    return pairs, tuple(extent + sum(pair) for extent, pair in zip(shape, pairs, strict=True))


@moves(
    Op.PAD,
    Op.PADV2,
    row="T, int32, T? -> T",
    types="float32 int8 int16 int32",
    wider_row="T, int32|int64, T? -> T",
    roles=Roles(data=(0, 2)),
)
def configure_pad(node: Node) -> Pad:
    source, value = node.input(0), node.optional_input(2)
    checks.report_rank_limit(node, source, 5)
    pairs, shape = _padded(node, node.constant(1))
    checks.set_checked_shape(node, shape)
    starts = [before for before, _ in pairs]
    inside = transfer(source.shape, box(0, source.shape), box(0, shape, starts))
    if value is None:
        return Pad(inside, _padding_value(node), padding=tuple(pairs))
    checks.expect_one_element(node, value)
    if value.type == "int8" and affine(value) != affine(node.output):
        message = "TFLM needs the output's scale and zero point here"
        node.tflm_refuses("unequal-scales", message, value)
    if (known := node.known(2)) is not None:
        return Pad(inside, known.item(), padding=tuple(pairs))
    spread = movement.strided_copy([node.output.size], [0], position=2)
    return Pad(spread.transfers + inside, padding=tuple(pairs))


def _mirrored(node: Node, values: Array) -> tuple[Take, Shape]:
    pairs, shape = _padded(node, values)
    skipped = node.options.mode == _REFLECT
    for extent, pair in zip(node.input(0).shape, pairs, strict=True):
        message = f"pads by {max(pair)}, more than an axis of {extent} can mirror"
        node.require(max(pair) <= max(extent - skipped, 0), message, node.input(1))
    checks.limit_working_memory(node, 8 * sum(shape))
    mode: Literal["reflect", "symmetric"] = "reflect" if skipped else "symmetric"
    axes = zip(node.input(0).shape, pairs, strict=True)
    indices = (np.pad(np.arange(n), pair, mode) if any(pair) else None for n, pair in axes)
    return Take(tuple(indices)), shape


@moves(Op.MIRROR_PAD, row="T, int32|int64 -> T", types="float32 int8")
def configure_mirror_pad(node: Node) -> Primitive:
    mode, rank = node.options.mode, len(node.input(0).shape)
    node.require(mode in (_REFLECT, _SYMMETRIC), f"has the unknown mode {mode}")
    node.require(rank, "is a scalar, which has no sides", node.input(0))
    return movement.layout(node, [1], _mirrored)


def _block_size(node: Node) -> int:
    block = int(node.options.block_size)
    node.require(block > 0, f"has the block size {block}, but needs a positive one")
    return block


def _exchange(*shape: int) -> Copy:
    """Return the copy of the input, viewed in this shape, with axes 2 and 3 swapped."""
    order, strides = (0, 1, 3, 2, 4, 5), strides_of(shape)
    return movement.strided_copy([shape[axis] for axis in order], (strides[axis] for axis in order))


@moves(Op.SPACE_TO_DEPTH, row="T -> T", types="float32 int8")
def configure_space_to_depth(node: Node) -> Copy:
    source, block = node.input(0, rank=4), _block_size(node)
    batches, height, width, depth = source.shape
    fault = f"which blocks of {block} do not tile"
    checks.expect(node, source, height % block == width % block == 0, fault)
    node.set_output_shape((batches, height // block, width // block, depth * block * block))
    return _exchange(batches, height // block, block, width // block, block, depth)


@moves(Op.DEPTH_TO_SPACE, row="T -> T", types="float32 int8")
def configure_depth_to_space(node: Node) -> Copy:
    source, block = node.input(0, rank=4), _block_size(node)
    batches, height, width, depth = source.shape
    fault = f"whose depth does not fill blocks of {block} by {block}"
    checks.expect(node, source, depth % block**2 == 0, fault)
    node.set_output_shape((batches, height * block, width * block, depth // block**2))
    return _exchange(batches, height, width, block, block, depth // block**2)


def _block_and_paddings(
    node: Node, block: Array, sides: Array
) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    axes = len(node.input(0).shape) - 2
    extents = movement.integers(node, 1, block, axes)
    node.require(min(extents) > 0, f"has the block {extents}, but needs a positive one")
    return tuple(extents), movement.paddings(node, 2, sides, axes)


def _block_views(
    image: Shape, block: Shape, counts: Sequence[int], pairs: list[tuple[int, int]]
) -> Iterator[tuple[list[int], View, View]]:
    """Yield extents, with a view of a padded or cropped image and one of its batches of blocks.

    Along each axis, the image covers a part of a block, then whole blocks, then a part again.
    """
    (batches, *lengths, depth), axes = image, len(block)
    in_image, in_batches = strides_of(image), strides_of((*block, batches, *counts, depth))
    runs = []
    for (start, _), length, size in zip(pairs, lengths, block, strict=True):
        head = min(-start % size, length)
        whole, tail = divmod(length - head, size)
        runs.append([(0, 1, head), (head, whole, size), (length - tail, 1, tail)])
    for parts in product(*runs):
        extents, image_strides, batch_strides = [batches], [in_image[0]], [in_batches[axes]]
        offset = 0
        for axis, (first, count, width) in enumerate(parts):
            strides = in_batches[axes + 1 + axis], in_batches[axis]
            offset += sum(map(operator.mul, divmod(pairs[axis][0] + first, block[axis]), strides))
            extents += count, width
            image_strides += block[axis] * in_image[axis + 1], in_image[axis + 1]
            batch_strides += strides
        start = box(0, image, [0, *(part[0] for part in parts)]).offset
        views = View(0, start, (*image_strides, 1)), View(0, offset, (*batch_strides, 1))
        yield [*extents, depth], *views


def _check_rank(node: Node) -> None:
    source = node.input(0)
    checks.expect(node, source, len(source.shape) in (3, 4), "but must have rank 3 or 4")


def _to_batches(node: Node, block_values: Array, sides: Array) -> tuple[Copy, Shape]:
    block, pairs = _block_and_paddings(node, block_values, sides)
    batches, *extents, depth = node.input(0).shape
    padded = [extent + sum(pair) for extent, pair in zip(extents, pairs, strict=True)]
    counts, left = zip(*map(divmod, padded, block), strict=True)
    node.require(not any(left), f"blocks of {list(block)} do not tile the padded size {padded}")
    shape = (batches * prod(block), *counts, depth)
    views = _block_views(node.input(0).shape, block, counts, pairs)
    transfers = chain.from_iterable(transfer(*parts) for parts in views)
    return Copy(tuple(transfers), _padding_value(node) if any(map(any, pairs)) else None), shape


@moves(Op.SPACE_TO_BATCH_ND, row="T, int32, int32 -> T", types="float32 int8")
def configure_space_to_batch(node: Node) -> Primitive:
    _check_rank(node)
    blocks = movement.layout(node, [1, 2], _to_batches)
    doubt = _padding_doubt(node)
    if node.output.size > node.input(0).size:
        message = "TFLM pads with whatever byte its arena held before, not with the zero point"
        node.tflm_misbehaves("batch-padding", message, fix=advice.FIXED_SHAPES, doubt=doubt)
    return blocks


def _padding_doubt(node: Node) -> str | None:
    if not _padding_value(node):
        return "an arena that starts as zeros pads rightly"
    sides = node.known(2)
    only_at_ends = sides is not None and not sides.reshape(-1)[::2].any()
    later = node.graph.model.subgraphs[node.subgraph].operators[node.operator.index :]
    if only_at_ends and any(operator.opcode == Op.BATCH_TO_SPACE_ND for operator in later):
        return "the padding may only fill the last block, and be cropped again"
    return None


def _to_space(node: Node, block_values: Array, crops: Array) -> tuple[Copy, Shape]:
    block, pairs = _block_and_paddings(node, block_values, crops)
    many, *counts, depth = node.input(0).shape
    batches, left = divmod(many, prod(block))
    node.require(not left, f"{many} batches do not fill blocks of {list(block)}")
    whole = [count * extent for count, extent in zip(counts, block, strict=True)]
    cropped = (extent - sum(pair) for extent, pair in zip(whole, pairs, strict=True))
    shape = batches, *cropped, depth
    views = _block_views(shape, block, counts, pairs)
    transfers = chain.from_iterable(transfer(extents, b, a) for extents, a, b in views)
    return Copy(tuple(transfers)), shape


@moves(Op.BATCH_TO_SPACE_ND, row="T, int32, int32 -> T", types="float32 int8")
def configure_batch_to_space(node: Node) -> Primitive:
    _check_rank(node)
    return movement.layout(node, [1, 2], _to_space)
