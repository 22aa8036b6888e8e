"""Operators and constants that are not in a model yet. `GraphBuilder.add` puts them in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.interpreter import Node, with_extent
from microtwin.schema import Array, Op, Operator, Tensor, affine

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
    return OpCall(
        node.operator.opcode, tuple(node.operands), (node.output,), original=node.operator
    )


def slice_call(source: Tensor, axis: int, start: int, extent: int) -> OpCall:
    """Return a SLICE. Its size is -1 on the other axes, so that slices share their constants."""
    rank = len(source.shape)
    begin, size = with_extent((0,) * rank, axis, start), with_extent((-1,) * rank, axis, extent)
    operands = source, integers(begin), integers(size)
    return OpCall(Op.SLICE, operands, (resized(source, axis, extent),))


def strided(call: OpCall) -> OpCall:
    """Return a SLICE from `slice_call` as a STRIDED_SLICE, and any other call as it is."""
    if call.opcode != Op.SLICE or call.original:
        return call
    source, begin, _ = filter(None, call.operands)
    end = np.add(np.asarray(begin.values()), call.result.shape)
    return OpCall(
        Op.STRIDED_SLICE, (source, begin, integers(end), integers(end * 0 + 1)), call.results
    )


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


def integers(values: ArrayLike) -> Tensor:
    array = np.array(values, np.int32)
    return Tensor(NEW, "", array.shape, "int32", data=memoryview(array.tobytes()))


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
        scales = np.pad(found.scales, pads[found.axis], "edge")
        found = replace(
            found, scales=scales, zero_points=np.pad(found.zero_points, pads[found.axis])
        )
    values = np.pad(values, pads, constant_values=affine(constant)[1])
    return replace(with_values(constant, values), quantization=found)
