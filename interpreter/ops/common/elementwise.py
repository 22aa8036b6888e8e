"""The forms that arithmetic operators take, so that each is only its function and its scales.

Configure returns one of these records, and the record knows how to execute.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from microtwin.interpreter.core.fixed_point import (
    Multiplier,
    interpolate_int16,
    round_half_away,
    sample_int16,
)
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import ConfigureT, configures, executes
from microtwin.interpreter.core.traits import ALL_DATA, Roles, Trait
from microtwin.interpreter.ops.common.affine import affine, is_quantized
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.schema import Array, Shape, Tensor

Unary = Callable[[Array], Array]
Operation = Callable[[Array, Array], Array]


class Computation(Protocol):
    def execute(self, io: Operands) -> None: ...


def computes(
    *opcodes: int,
    types: Sequence[str] = (),
    extra_types: Sequence[str] = (),
    inplace: Sequence[int] = (),
    traits: Trait = Trait.ELEMENTWISE,
    roles: Roles = ALL_DATA,
) -> Callable[[ConfigureT], ConfigureT]:
    """Fill both dispatch tables from `configure(node) -> Computation`."""
    executes(*opcodes)(_execute)
    return configures(
        *opcodes, types=types, extra_types=extra_types, inplace=inplace, traits=traits, roles=roles
    )


def _execute(computation: Computation, io: Operands) -> None:
    computation.execute(io)


@dataclass(frozen=True, slots=True, eq=False)
class Formula:
    """The output as a function of the first `arity` inputs."""

    function: Callable[..., Array]
    arity: int = 1

    def execute(self, io: Operands) -> None:
        io.output[...] = self.function(*io.inputs[: self.arity])


@dataclass(frozen=True, slots=True, eq=False)
class ElementMap:
    """Each output element as a function of the stored input element, which never fails."""

    function: Unary
    table: Array | None
    """For an 8-bit input: all 256 outputs, by the input's byte read as uint8."""

    def execute(self, io: Operands) -> None:
        values = io.inputs[0]
        if self.table is None:
            io.output[...] = self.function(values)
        else:
            io.output[...] = self.table.take(values.view(np.uint8))


def every_byte(tensor: Tensor) -> Array:
    return np.arange(256, dtype=np.uint8).view(tensor.dtype)


def element_map(node: Node, function: Unary) -> ElementMap:
    source = node.input(0)
    node.set_output_shape(source.shape)
    if source.type not in ("int8", "uint8"):
        return ElementMap(function, None)
    return ElementMap(function, function(every_byte(source)).astype(node.output.dtype))


def integer_map(node: Node, function: Unary, zero_point: int | None = None) -> ElementMap:
    """`function` works between the zero points: from int64 steps of the input's scale to steps of
    the output's, which saturate."""
    source_zero_point = np.int64(node.quantization(node.input(0))[1])
    offset = node.quantization(node.output)[1] if zero_point is None else zero_point
    bounds = np.iinfo(node.output.dtype)
    return element_map(
        node,
        lambda values: np.clip(
            function(values - source_zero_point) + offset, bounds.min, bounds.max
        ),
    )


def real_map(node: Node, function: Unary, *, sampled: bool = False) -> ElementMap:
    """A float32 function, tabulated for quantised tensors as TFLM and LiteRT tabulate.

    `sampled` is for the functions whose int16 form LiteRT interpolates from 513 values.
    """
    data = node.input(0)
    if data.type == "float32":
        return element_map(node, function)
    scale, zero_point = node.quantization(data)
    output_scale, output_zero_point = node.quantization(node.output)
    if sampled and data.type == "int16" and not output_zero_point:
        samples = sample_int16(function, scale, zero_point, output_scale)
        return element_map(node, lambda values: interpolate_int16(samples, values))
    source, target = affine(node, data), affine(node, node.output)
    per_unit = 1 / target.scale  # Not a division, which can round the other way.

    def tabulate(values: Array) -> Array:
        steps = np.clip(function(source.dequantize(values)) * per_unit, -(2.0**20), 2.0**20)
        return target.saturate(round_half_away(steps))

    return element_map(node, tabulate)


def through_reals(node: Node, function: Callable[..., Array], arity: int = 1) -> Formula:
    """A float32 function of whole tensors, for operands that no integer kernel takes."""
    sources = [affine(node, t) if is_quantized(t) else None for t in node.inputs[:arity]]
    target = affine(node, node.output) if is_quantized(node.output) else None

    def compute(*inputs: Array) -> Array:
        pairs = zip(sources, inputs, strict=True)
        result = function(*(s.dequantize(values) if s else values for s, values in pairs))
        return target.quantize(result) if target else result

    return Formula(compute, arity)


def rounded_once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compute in float64, then narrow: far nearer to a C library than NumPy's float32 loops."""
    return lambda *values: np.asarray(function(*values, dtype=np.float64), np.float32)


exp, log = rounded_once(np.exp), rounded_once(np.log)


def sum_in_order(values: Array) -> Array:
    """Along the last axis, which stays with length 1. NumPy's own sum goes pairwise, which rounds
    differently from TFLM's loop."""
    if not values.size:
        return np.zeros((*values.shape[:-1], 1), values.dtype)
    return np.add.accumulate(values, axis=-1)[..., -1:]


def broadcast_shape(node: Node, tensors: Sequence[Tensor]) -> Shape:
    if len({tensor.shape for tensor in tensors}) == 1:
        return tensors[0].shape
    try:
        return np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    except ValueError:
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise node.error(f"has inputs of the shapes {shapes}, which do not broadcast") from None


def broadcast_inputs(node: Node) -> None:
    node.set_output_shape(broadcast_shape(node, node.inputs))


@dataclass(eq=False)
class InputStage:
    """Brings an operand to a common scale: (stored - zero point) << left_shift, rescaled."""

    zero_point: int
    left_shift: int = 0
    multiplier: Multiplier | None = None
    tabulated: Tensor | None = None
    """An 8-bit input with a multiplier, whose 256 results are computed once."""

    def load(self, values: Array) -> Array:
        if self.tabulated:
            return np.asarray(self._table.take(values.view(np.uint8)))
        return self._compute(values)

    def _compute(self, values: Array) -> Array:
        centred = values - np.int64(self.zero_point)
        return self.multiplier.apply(centred << self.left_shift) if self.multiplier else centred

    @cached_property
    def _table(self) -> Array:
        assert self.tabulated
        return self._compute(every_byte(self.tabulated))


def input_stage(node: Node, tensor: Tensor, left_shift: int, factor: float) -> InputStage:
    fields = node.quantization(tensor)[1], left_shift, node.arithmetic.multiplier(factor)
    return InputStage(*fields, tensor if tensor.dtype.itemsize == 1 else None)


@dataclass(slots=True, eq=False)
class Binary:
    """stage(operation(left(first input), right(second input))), broadcast."""

    operation: Operation
    stage: OutputStage | None = None
    left: InputStage | None = None
    right: InputStage | None = None

    def execute(self, io: Operands) -> None:
        first, second = io.inputs[:2]
        if self.left and self.right:
            first, second = self.left.load(first), self.right.load(second)
        result = self.operation(first, second)
        if self.stage:
            self.stage.store(result, io.output)
        else:
            io.output[...] = result
