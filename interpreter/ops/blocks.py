"""Operators that trade blocks of space for depth or for batches, and back."""

from dataclasses import dataclass
from math import prod

import numpy as np

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.ops.common.movement import Derived, integers, layout, margins, moving
from microtwin.interpreter.ops.padding import padding_value
from microtwin.schema import Array, Op, Shape

_DEPTH_TYPES = moving("T -> T", "float32 int8")
_BATCH_TYPES = moving("T, int32, int32 -> T", "float32 int8")


def _block_size(node: Node) -> int:
    block = int(node.options.block_size)
    node.require(block > 0, f"has the block size {block}, but needs a positive one")
    return block


@configures(Op.SPACE_TO_DEPTH, **_DEPTH_TYPES)
def configure_space_to_depth(node: Node) -> Shape:
    source, block = node.input(0, rank=4), _block_size(node)
    batches, height, width, depth = source.shape
    message = f"is {source.describe()}, which blocks of {block} do not tile"
    node.require(height % block == width % block == 0, message, source)
    node.set_output_shape((batches, height // block, width // block, depth * block * block))
    return batches, height // block, block, width // block, block, depth


@configures(Op.DEPTH_TO_SPACE, **_DEPTH_TYPES)
def configure_depth_to_space(node: Node) -> Shape:
    source, block = node.input(0, rank=4), _block_size(node)
    batches, height, width, depth = source.shape
    message = f"is {source.describe()}, whose depth does not fill blocks of {block} by {block}"
    node.require(depth % block**2 == 0, message, source)
    node.set_output_shape((batches, height * block, width * block, depth // block**2))
    return batches, height, width, block, block, depth // block**2


@executes(Op.SPACE_TO_DEPTH, Op.DEPTH_TO_SPACE)
def exchange_depth(blocked: Shape, io: Operands) -> None:
    if io.output.size:
        swapped = io.inputs[0].reshape(blocked).swapaxes(2, 3)
        io.output.reshape(swapped.shape)[...] = swapped


@dataclass(frozen=True, slots=True)
class Blocks:
    """How a batch of pictures with margins relates to a larger batch of small ones."""

    block: tuple[int, ...]
    """The block's extent along each spatial axis."""
    framed: Shape
    """The pictures' shape, margins included."""
    interior: tuple[slice, ...]

    def by_offset(self, framed: Array) -> Array:
        """A view as [offset in the block..., batch, block..., depth]: the order of the batches."""
        batches, *extents, depth = self.framed
        pairs = [n for e, b in zip(extents, self.block, strict=True) for n in (e // b, b)]
        blocks, offsets = range(1, len(pairs), 2), range(2, len(pairs) + 1, 2)
        return framed.reshape(batches, *pairs, depth).transpose(*offsets, 0, *blocks, -1)


def _block_and_margins(
    node: Node, block: Array, sides: Array
) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    axes = len(node.input(0).shape) - 2
    extents = integers(node, 1, block, axes)
    node.require(min(extents) > 0, f"has the block {extents}, but needs a positive one")
    return tuple(extents), margins(node, 2, sides, axes)


def _blocks(block: tuple[int, ...], framed: Shape, pairs: list[tuple[int, int]]) -> Blocks:
    inside = (slice(a, extent - b) for (a, b), extent in zip(pairs, framed[1:-1], strict=True))
    return Blocks(block, framed, (slice(None), *inside))


def _check_rank(node: Node) -> None:
    source = node.input(0)
    message = f"is {source.describe()}, but must have rank 3 or 4"
    node.require(len(source.shape) in (3, 4), message, source)


def _to_batches(node: Node, block_values: Array, paddings: Array) -> tuple[Blocks, Shape]:
    block, pairs = _block_and_margins(node, block_values, paddings)
    batches, *extents, depth = node.input(0).shape
    padded = [extent + sum(pair) for extent, pair in zip(extents, pairs, strict=True)]
    counts, left = zip(*map(divmod, padded, block), strict=True)
    node.require(not any(left), f"blocks of {list(block)} do not tile the padded size {padded}")
    shape = (batches * prod(block), *counts, depth)
    return _blocks(block, (batches, *padded, depth), pairs), shape


@configures(Op.SPACE_TO_BATCH_ND, **_BATCH_TYPES)
def configure_space_to_batch(node: Node) -> tuple[Derived[Blocks], int]:
    _check_rank(node)
    blocks = layout(node, [1, 2], _to_batches)
    fill = padding_value(node)
    if node.output.size > node.input(0).size:
        node.tflm_misbehaves(
            "batch-padding",
            "TFLM pads with whatever byte its arena held before, not with the zero point",
            fix=FIXED_SHAPES,
            doubt=_padding_doubt(node, fill),
        )
    return blocks, fill


def _padding_doubt(node: Node, fill: int) -> str | None:
    if not fill:
        return "an arena that starts as zeros pads rightly"
    paddings = node.known(2)
    only_at_ends = paddings is not None and not paddings.reshape(-1)[::2].any()
    later = node.graph.model.subgraphs[node.subgraph].operators[node.operator.index :]
    if only_at_ends and any(operator.opcode == Op.BATCH_TO_SPACE_ND for operator in later):
        return "the padding may only fill the last block, and be cropped again"
    return None


@executes(Op.SPACE_TO_BATCH_ND)
def space_to_batch(params: tuple[Derived[Blocks], int], io: Operands) -> None:
    blocks, fill = params[0](io), params[1]
    if io.output.size:
        framed = np.full(blocks.framed, fill, io.output.dtype)
        framed[blocks.interior] = io.inputs[0]
        io.output[...] = blocks.by_offset(framed).reshape(io.output.shape)


def _to_space(node: Node, block_values: Array, crops: Array) -> tuple[Blocks, Shape]:
    block, pairs = _block_and_margins(node, block_values, crops)
    many, *counts, depth = node.input(0).shape
    batches, left = divmod(many, prod(block))
    node.require(not left, f"{many} batches do not fill blocks of {list(block)}")
    whole = [count * extent for count, extent in zip(counts, block, strict=True)]
    cropped = (extent - sum(pair) for extent, pair in zip(whole, pairs, strict=True))
    return _blocks(block, (batches, *whole, depth), pairs), (batches, *cropped, depth)


@configures(Op.BATCH_TO_SPACE_ND, **_BATCH_TYPES)
def configure_batch_to_space(node: Node) -> Derived[Blocks]:
    _check_rank(node)
    return layout(node, [1, 2], _to_space)


@executes(Op.BATCH_TO_SPACE_ND)
def batch_to_space(params: Derived[Blocks], io: Operands) -> None:
    blocks = params(io)
    if io.output.size:
        framed = np.empty(blocks.framed, io.output.dtype)
        target = blocks.by_offset(framed)
        target[...] = io.inputs[0].reshape(target.shape)
        io.output[...] = framed[blocks.interior]
