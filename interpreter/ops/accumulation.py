"""ADD_N and CUMSUM."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from microtwin.interpreter.core.fixed_point import wrap_int32
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.traits import Roles, Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.axes import Axes, configure_axes
from microtwin.interpreter.ops.common.elementwise import InputStage, computes, input_stage
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.interpreter.ops.common.summation import sum_stage
from microtwin.schema import Array, Op

_LEFT_SHIFT = 20


@dataclass(frozen=True, slots=True, eq=False)
class Accumulator:
    """Without stages it holds plain numbers."""

    terms: InputStage | None = None
    stage: OutputStage | None = None
    limit: int | None = None

    def load(self, values: Array) -> Array:
        return self.terms.load(values) if self.terms else values

    def store(self, sums: Array, output: Array) -> None:
        if not (self.terms and self.stage):
            output[...] = sums
            return
        # TFLM starts from the stored value 0 rather than the real one, so each sum is off by the
        # input's zero point.
        sums = wrap_int32(sums + self.terms.load(np.zeros((), np.int8)))
        self.stage.store(np.clip(sums, -self.limit, self.limit) if self.limit else sums, output)


def _accumulator(node: Node) -> Accumulator:
    data = node.input(0)
    node.set_output_shape(data.shape)
    if data.type != "int8":
        return Accumulator()
    (scale, zero_point), output_scale = node.quantization(data), node.quantization(node.output)[0]
    if steps := round(abs(zero_point) * scale / output_scale):
        node.tflm_misbehaves(
            "add-n-zero-point",
            f"has a zero point, by which each of TFLM's sums is off: {steps:,} steps",
            data,
            "Add with ADD, or quantise it with a zero point of 0",
            doubt=None if steps > 1 else "it is one step off",
            reproduced=True,
        )
    factor = 2 * scale / (output_scale * 2**_LEFT_SHIFT)
    return Accumulator(input_stage(node, data, _LEFT_SHIFT, 0.5), *sum_stage(node, factor))


@dataclass(frozen=True, slots=True, eq=False)
class AddN:
    accumulator: Accumulator

    def execute(self, io: Operands) -> None:
        self.accumulator.store(reduce(np.add, map(self.accumulator.load, io.inputs)), io.output)


@computes(
    Op.ADD_N, types=each("T, T... -> T", "float32 int8"), extra_types=["int32, int32... -> int32"]
)
def configure_add_n(node: Node) -> AddN:
    first, *others = node.inputs
    for tensor in others:
        message = f"is {tensor.describe()}, but the first input is {first.describe()}"
        node.require(tensor.shape == first.shape, message, tensor)
        same = first.type != "int8" or node.quantization(tensor) == node.quantization(first)
        node.require(same, "has another scale or zero point than the first input", tensor)
    return AddN(_accumulator(node))


@dataclass(frozen=True, slots=True, eq=False)
class RunningSum:
    accumulator: Accumulator
    axes: Axes
    exclusive: bool
    reverse: bool

    def execute(self, io: Operands) -> None:
        (axis,) = self.axes.resolve(io)
        order = slice(None, None, -1 if self.reverse else 1)
        terms = np.moveaxis(self.accumulator.load(io.inputs[0]), axis, 0)[order]
        sums = np.add.accumulate(terms, dtype=terms.dtype)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        self.accumulator.store(np.moveaxis(sums[order], 0, axis), io.output)


@computes(
    Op.CUMSUM,
    types=each("T, int32 -> T", "float32 int8"),
    extra_types=each("T, int32 -> T", "int32 int64"),
    inplace=[0],
    traits=Trait.NONE,
    roles=Roles(),
)
def configure_cumsum(node: Node) -> RunningSum:
    data, axis = node.inputs
    node.require(data.shape, "is a scalar, but needs an axis to sum along", data)
    node.require(axis.size == 1, f"lists {axis.size} axes, but needs one", axis)
    options = node.options
    return RunningSum(_accumulator(node), configure_axes(node), options.exclusive, options.reverse)
