"""Operators and constants that are not in a model yet. `GraphBuilder.add` puts them in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.interpreter import Node, with_extent
from microtwin.schema import Array, Op, Operator, Quantization, Tensor, affine

NEW = -1
"""The index of a constant that the model does not hold."""

Pads = Sequence[tuple[int, int]]
"""For each axis, the padding before and after."""


@dataclass(frozen=True, slots=True, eq=False)
class OpCall:
    """An operator with its operands. A tile of a tensor is that tensor with another shape."""

    opcode: int
    operands: tuple[Tensor | None, ...]
    results: tuple[Tensor, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that differ from the original's, or from the defaults."""
    original: Operator | None = None
    """The operator of which this is a copy."""

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def sources(self) -> list[Tensor]:
        """The operands that lie in the arena."""
        return [tensor for tensor in self.operands if tensor and tensor.data is None]

    def changed(self, operands: Mapping[int, Tensor], result: Tensor, **options: Any) -> "OpCall":
        """Return a copy with the operands at these positions, the result and options replaced."""
        merged = tuple(operands.get(i, tensor) for i, tensor in enumerate(self.operands))
        return OpCall(self.opcode, merged, (result,), {**self.options, **options}, self.original)


def call_of(node: Node) -> OpCall:
    """Return the call that a node of one output makes."""
    op = node.operator
    return OpCall(op.opcode, tuple(node.operands), (node.output,), original=op)


def slice_call(source: Tensor, axis: int, start: int, extent: int) -> OpCall:
    """Return a SLICE. Its size is -1 on the other axes, so that slices share their constants."""
    rank = len(source.shape)
    begin, size = with_extent((0,) * rank, axis, start), with_extent((-1,) * rank, axis, extent)
    operands = source, integers(begin), integers(size)
    return OpCall(Op.SLICE, operands, (resized(source, axis, extent),))


def strided_call(source: Tensor, taken: Sequence[range]) -> OpCall:
    """Return a STRIDED_SLICE that takes these positions of each axis."""
    starts, steps = [each.start for each in taken], [each.step for each in taken]
    ends = [r.start + (len(r) - 1) * r.step + (1 if r.step > 0 else -1) for r in taken]
    # An end of -1 would count from the back, so a mask says "down to the first".
    end_mask = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    operands, result = map(integers, (starts, ends, steps)), shaped(source, [*map(len, taken)])
    return OpCall(Op.STRIDED_SLICE, (source, *operands), (result,), {"end_mask": end_mask})


def box(starts: Sequence[int], shape: Sequence[int]) -> list[range]:
    """Return the positions on each axis that a SLICE takes."""
    return [range(start, start + extent) for start, extent in zip(starts, shape, strict=True)]


def join_call(parts: Sequence[Tensor], axis: int) -> OpCall:
    result = resized(parts[0], axis, sum(part.shape[axis] for part in parts))
    return OpCall(Op.CONCATENATION, tuple(parts), (result,), {"axis": axis})


def pad_call(source: Tensor, pads: Pads) -> OpCall:
    shape = [extent + sum(pair) for extent, pair in zip(source.shape, pads, strict=True)]
    return OpCall(Op.PAD, (source, integers(pads)), (shaped(source, shape),))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return replace(tensor, shape=tuple(shape), shape_signature=None)


def resized(tensor: Tensor, axis: int, extent: int) -> Tensor:
    return shaped(tensor, with_extent(tensor.shape, axis, extent))


def retyped(tensor: Tensor, type: str) -> Tensor:
    return replace(tensor, type=type, quantization=None)


def integers(values: ArrayLike) -> Tensor:
    array = np.array(values, np.int32)
    return Tensor(NEW, "", array.shape, "int32", data=memoryview(array.tobytes()))


def per_tensor(scale: float, zero_point: int) -> Quantization:
    return Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))


def symmetric(scales: Array, axis: int = 0) -> Quantization:
    return Quantization(scales.astype(np.float32), np.zeros(len(scales), np.int64), axis)


def as_int8(tensor: Tensor) -> Tensor:
    """Return the int8 tensor that holds the real values of a uint8 one."""
    found = tensor.quantization or per_tensor(1, 0)
    moved = replace(found, zero_points=found.zero_points - 128, has_zero_points=True)
    return replace(tensor, type="int8", quantization=moved)


def with_values(like: Tensor, values: Array) -> Tensor:
    """Return a new constant with these values and the quantisation of `like`."""
    data = memoryview(values.tobytes())
    return Tensor(NEW, "", values.shape, values.dtype.name, like.quantization, data)


def take(tensor: Tensor, axis: int, positions: Sequence[int]) -> Tensor:
    """Return these positions of an axis. A constant brings its values and per-channel scales."""
    values, found = tensor.values(), tensor.quantization
    if values is None:
        return resized(tensor, axis, len(positions))
    # Converters give a bias the quantised axis of its weights.
    if found and found.per_channel and (found.axis == axis or values.ndim == 1):
        scales, zero_points = found.scales.take(positions), found.zero_points.take(positions)
        found = replace(found, scales=scales, zero_points=zero_points, axis=axis)
    return replace(with_values(tensor, values.take(positions, axis)), quantization=found)


def can_take(tensor: Tensor) -> bool:
    return tensor.data is None or (tensor.type != "int4" and tensor.values() is not None)


def padded_constant(constant: Tensor, pads: Pads) -> Tensor:
    """Return the constant padded with its zero point. New channels repeat the nearest scale."""
    found, values = constant.quantization, np.asarray(constant.values())
    if found and found.per_channel:
        sides = pads[found.axis]
        scales, zero_points = np.pad(found.scales, sides, "edge"), np.pad(found.zero_points, sides)
        found = replace(found, scales=scales, zero_points=zero_points)
    values = np.pad(values, pads, constant_values=affine(constant)[1])
    return replace(with_values(constant, values), quantization=found)
