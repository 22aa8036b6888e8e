"""Operators that are not in a model yet, and the helpers that derive them from those that are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.interpreter import Node, with_extent
from microtwin.schema import Array, Op, Operator, Tensor

NEW = -1
"""The index of a constant that the model does not hold."""


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """An operator with its operands. A piece of a tensor is that tensor with another shape."""

    opcode: int
    operands: tuple[Tensor | None, ...]
    result: Tensor
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those that differ from the original's, or from the defaults."""
    original: Operator | None = None

    @property
    def sources(self) -> list[Tensor]:
        """The operands that lie in the arena."""
        return [tensor for tensor in self.operands if tensor and tensor.data is None]

    def changed(self, operands: Mapping[int, Tensor], result: Tensor, **options: Any) -> "Call":
        """`operands` replaces some by position."""
        merged = tuple(operands.get(i, tensor) for i, tensor in enumerate(self.operands))
        return Call(self.opcode, merged, result, {**self.options, **options}, self.original)


def call_of(node: Node) -> Call:
    operands = tuple(map(node.optional_input, range(len(node.operator.inputs))))
    return Call(node.operator.opcode, operands, node.output, original=node.operator)


def resized(tensor: Tensor, axis: int, extent: int) -> Tensor:
    return replace(tensor, shape=with_extent(tensor.shape, axis, extent), shape_signature=None)


def integers(values: ArrayLike) -> Tensor:
    array = np.array(values, np.int32)
    return Tensor(NEW, "", array.shape, "int32", data=memoryview(array.tobytes()))


def with_values(constant: Tensor, values: Array) -> Tensor:
    data = memoryview(values.tobytes())
    return replace(constant, index=NEW, shape=values.shape, shape_signature=None, data=data)


def cut(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Part of an axis, with the values and scales that belong to it."""
    values, quantization = tensor.values(), tensor.quantization
    if values is None:
        return resized(tensor, axis, stop - start)
    # Converters give a bias the quantised axis of its weights.
    if (
        quantization
        and quantization.per_channel
        and (quantization.axis == axis or values.ndim == 1)
    ):
        scales, zero_points = quantization.scales[start:stop], quantization.zero_points[start:stop]
        quantization = replace(quantization, scales=scales, zero_points=zero_points, axis=axis)
    part = with_values(tensor, values.take(range(start, stop), axis))
    return replace(part, quantization=quantization)


def can_cut(tensor: Tensor) -> bool:
    return tensor.data is None or (tensor.type != "int4" and tensor.values() is not None)


def slice_call(source: Tensor, axis: int, start: int, extent: int) -> Call:
    """A size of -1 on the other axes lets the slices of different tensors share their constants."""
    rank = len(source.shape)
    begin, size = with_extent((0,) * rank, axis, start), with_extent((-1,) * rank, axis, extent)
    operands = source, integers(begin), integers(size)
    return Call(Op.SLICE, operands, resized(source, axis, extent))


def join_call(pieces: Sequence[Tensor], axis: int) -> Call:
    result = resized(pieces[0], axis, sum(piece.shape[axis] for piece in pieces))
    return Call(Op.CONCATENATION, tuple(pieces), result, {"axis": axis})


def pad_call(source: Tensor, margins: Sequence[tuple[int, int]]) -> Call:
    shape = tuple(extent + sum(pair) for extent, pair in zip(source.shape, margins, strict=True))
    result = replace(source, shape=shape, shape_signature=None)
    return Call(Op.PAD, (source, integers(margins)), result)
