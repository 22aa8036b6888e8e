"""Joining tensors along an axis and taking them apart: CONCATENATION, PACK, the splits, UNPACK."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from microtwin.interpreter.core.advice import OWN_LAYER
from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import (
    Concatenation,
    Copy,
    Slice,
    Transfer,
    View,
    every_value,
)
from microtwin.interpreter.core.traits import ALL_DATA, Roles
from microtwin.interpreter.ops.common.movement import (
    constant_integers,
    integers,
    make_slice,
    moves,
    note_rank_limit,
    resolve_axis,
    transfer,
    with_extent,
)
from microtwin.schema import Activation, Array, Op, Shape, Tensor, affine

MOST_CONCATENATED = 10
_SPLIT_TYPES = "float32 int8 int16 int32"


def _join(shapes: list[Shape], axis: int, tables: Sequence[Array | None] = ()) -> Concatenation:
    outer, lengths = prod(shapes[0][:axis]), [prod(shape[axis:]) for shape in shapes]
    transfers, row, start = list[Transfer](), sum(lengths), 0
    for position, length in enumerate(lengths):
        source, target = View(position, 0, (length, 1)), View(0, start, (row, 1))
        transfers += transfer((outer, length), source, target, tables[position] if tables else None)
        start += length
    return Concatenation(tuple(transfers), axis=axis, tables=tuple(tables))


def _rescaling_table(node: Node, source: Tensor) -> Array | None:
    """Return an input's table by LiteRT's rule for uint8, or None if it needs none."""
    if affine(source) == affine(node.output):
        return None
    scale, zero_point = node.quantization(source)
    output_scale, output_zero_point = node.quantization(node.output)
    ratio = np.float32(scale) * (np.float32(1) / np.float32(output_scale))
    steps = round_half_away(every_value(source.dtype) * ratio + np.float32(-zero_point) * ratio)
    bounds = np.iinfo(source.dtype)
    return np.asarray(np.clip(steps + output_zero_point, bounds.min, bounds.max), source.dtype)


@moves(
    Op.CONCATENATION, row="T... -> T", types="float32 int8 int16 int32 int64 bool", roles=ALL_DATA
)
def configure_concatenation(node: Node) -> Concatenation:
    sources, first = node.inputs, node.input(0)
    if node.options.fused_activation_function != Activation.NONE:
        raise node.error("has a fused activation, which no runtime applies", None, OWN_LAYER)
    axis = resolve_axis(node, node.options.axis, len(first.shape))
    for source in sources:
        alike = with_extent(source.shape, axis, 0) == with_extent(first.shape, axis, 0)
        if not alike or len(source.shape) != len(first.shape):
            message = f"is {source.describe()}, which cannot join {first.describe()} on axis {axis}"
            raise node.error(message, source)
    node.set_output_shape(with_extent(first.shape, axis, sum(t.shape[axis] for t in sources)))
    note_rank_limit(node, first, 6)
    if len(sources) > MOST_CONCATENATED:
        message = f"has {len(sources)} inputs, but TFLM allows at most {MOST_CONCATENATED}"
        node.tflm_refuses("concatenation-inputs", message, fix="Concatenate in several steps")
    if first.type == "int16" and any(affine(t)[1] for t in (*sources, node.output)):
        node.tflm_refuses("int16-zero-point", "TFLM needs zero points of 0 for int16")
    if first.type not in ("int8", "uint8") or all(
        affine(t) == affine(node.output) for t in sources
    ):
        return _join([t.shape for t in sources], axis)
    if first.type == "int8":
        fix = "Put a QUANTIZE before each input that differs"
        node.tflm_refuses(
            "unequal-scales", "TFLM needs the output's scale and zero point on every input", fix=fix
        )
    distinct = {source.index: source for source in sources}
    tables = {index: _rescaling_table(node, source) for index, source in distinct.items()}
    return _join([t.shape for t in sources], axis, [tables[t.index] for t in sources])


def _check_count(node: Node, option: str, found: int) -> None:
    stated = node.options[option]
    node.require(stated == found, f"has {found} parts, but its option {option} is {stated}")


@moves(Op.PACK, row="T... -> T", types="float32 int8 int16 int32 int64", roles=ALL_DATA)
def configure_pack(node: Node) -> Copy:
    sources, first = node.inputs, node.input(0)
    _check_count(node, "values_count", len(sources))
    for source in sources:
        if source.shape != first.shape:
            raise node.error(f"is {source.describe()}, but the first is {first.describe()}", source)
    axis = resolve_axis(node, node.options.axis, len(first.shape) + 1)
    node.set_output_shape((*first.shape[:axis], len(sources), *first.shape[axis:]))
    return Copy(_join([first.shape] * len(sources), axis).transfers)


def _split(node: Node, axis: int, sizes: Sequence[int]) -> Slice:
    source = node.data
    node.require(
        min(sizes) >= 0 and sum(sizes) == source.shape[axis],
        f"is {source.describe()}, whose axis {axis} cannot be split into {list(sizes[:16])}",
        source,
    )
    for output, size in enumerate(sizes):
        node.set_output_shape(with_extent(source.shape, axis, size), output)
    return _parts(node, axis, sizes)


def _parts(node: Node, axis: int, sizes: Sequence[int]) -> Slice:
    whole, edges = [*map(range, node.data.shape)], pairwise(accumulate(sizes, initial=0))
    return make_slice(node, *([*whole[:axis], range(*edge), *whole[axis + 1 :]] for edge in edges))


@moves(Op.SPLIT, row="int32, T -> T...", types=_SPLIT_TYPES, roles=Roles(data=(1,)))
def configure_split(node: Node) -> Slice:
    shape, count = node.input(1).shape, len(node.outputs)
    axis = resolve_axis(node, constant_integers(node, 0, 1)[0], len(shape))
    return _split(node, axis, [shape[axis] // count] * count)


@moves(Op.SPLIT_V, row="T, int32|int64, int32 -> T...", types=_SPLIT_TYPES)
def configure_split_v(node: Node) -> Slice:
    shape, outputs = node.input(0).shape, node.outputs
    axis = resolve_axis(node, constant_integers(node, 2, 1)[0], len(shape))
    # TFLM never reads the sizes: the outputs' stored shapes rule.
    sizes = [t.shape[axis] if len(t.shape) == len(shape) else -1 for t in outputs]
    if min(sizes) < 0 or sum(sizes) != shape[axis]:
        sizes = integers(node, 1, node.constant(1, tflm_needs_stored=False), len(outputs))
        if -1 in sizes:
            sizes[sizes.index(-1)] = shape[axis] - sum(sizes) - 1
    return _split(node, axis, sizes)


@moves(Op.UNPACK, row="T -> T...", types=_SPLIT_TYPES)
def configure_unpack(node: Node) -> Slice:
    source, count = node.input(0), len(node.outputs)
    _check_count(node, "num", count)
    axis = resolve_axis(node, node.options.axis, len(source.shape))
    message = f"is {source.describe()}, whose axis {axis} does not give {count} outputs"
    node.require(source.shape[axis] == count, message, source)
    for output in range(count):
        node.set_output_shape(source.shape[:axis] + source.shape[axis + 1 :], output)
    return _parts(node, axis, [1] * count)
