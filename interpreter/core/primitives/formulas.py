"""The primitives that hold an expression: maps, normalisations and reductions."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, dataclass_transform

import numpy as np

from microtwin.interpreter.core.fixed_point import Multiplier, Requantization
from microtwin.interpreter.core.primitives.expression import INT32, DType, Evaluator, Expr
from microtwin.schema import Array, Shape

Reduction = Literal["sum", "product", "max", "min", "argmax", "argmin"]


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False)
class Primitive:
    """What configuring makes of an operator: plain data, from which a back end executes it.

    Every subclass is a frozen dataclass. The shapes and types of the operands are the node's. A
    subclass of a concrete primitive only adds facts for faster kernels, so a back end may treat it
    as its base.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclass(frozen=True, eq=False, kw_only=kw_only)(cls)


class Constant(Primitive):
    """The outputs were computed while configuring, and the graph holds their values."""


class Deferred(Primitive):
    """Inputs that are computed at run time, such as a slice's start, decide the primitive.

    `Node.resolve` returns it for one run.
    """

    positions: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Failure:
    """The run fails with this message if the condition holds for any element."""

    condition: Expr
    message: str
    fix: str | None = None


class Map(Primitive):
    """Each output element is the expression, of the output's type, of the inputs' elements."""

    expression: Expr
    shapes: tuple[Shape, ...]
    """The shape that each input is viewed in. These broadcast as in NumPy, to the output's size."""
    failure: Failure | None = None
    """To be checked before the expression is computed."""

    @cached_property
    def table(self) -> Array | None:
        """For a function of one 8-bit input: all 256 outputs, by its byte read as uint8."""
        return tabulate(self.expression, 1) if len(self.shapes) == 1 else None


def every_value(dtype: DType) -> Array:
    """Return all values of an 8-bit or 16-bit type, in the order of their bits as unsigned."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


@lru_cache(maxsize=32)
def tabulate(expression: Expr, itemsize: int) -> Array | None:
    """Return the results for `every_value`, if all that is read is one integer of this size."""
    leaves = [x for x in expression.nodes() if x.operation in ("input", "array")]
    if any(x.operation == "array" or x.value != leaves[0].value for x in leaves):
        return None
    if not leaves or leaves[0].dtype.kind not in "iu" or leaves[0].dtype.itemsize != itemsize:
        return None
    with np.errstate(all="ignore"):
        return Evaluator(expression)(*[every_value(leaves[0].dtype)] * (leaves[0].value + 1))


@dataclass(frozen=True, eq=False)
class InputScaling:
    """Brings an integer to a common scale, in int32: (x - zero point) << left_shift, rescaled."""

    zero_point: int
    left_shift: int = 0
    multiplier: Multiplier | None = None

    def apply(self, stored: Expr) -> Expr:
        centred = stored.to(INT32) - self.zero_point
        if self.multiplier is None:
            return centred
        if self.left_shift and self.multiplier.real == 0.5:  # Halving is then exact.
            return centred << self.left_shift - 1
        return (centred << self.left_shift).rescale(self.multiplier)


class QuantizedBinary(Map, kw_only=True):
    """A quantised ADD, SUB or MUL: the operation on two scaled inputs, requantised."""

    operation: Literal["add", "subtract", "multiply"]
    scalings: tuple[InputScaling, InputScaling]
    requantization: Requantization


class Quantize(Map, kw_only=True):
    """Floats over one scale, rounded with ties away from zero, plus the zero point, saturated.

    NaN and quotients beyond int32 all give what infinity does.
    """

    scale: float
    zero_point: int


class Normalize(Primitive):
    """A map whose expression also takes `sum` and `largest` along one axis of the first input.

    Softmax, the normalisations and ROPE are of this kind. The output has the first input's shape.
    """

    expression: Expr
    shapes: tuple[Shape, ...]
    """The shape that each input, or just its start, is viewed in. All broadcast to the first."""
    axis: int = -1
    """An axis of that first shape."""


class ByteSoftmax(Normalize, kw_only=True):
    """A SOFTMAX or LOG_SOFTMAX of 8-bit logits, in fixed point."""

    radius: int
    """A logit further than this below the largest of its row counts as minus infinity."""


class Reduce(Primitive):
    """Collapses axes of the first input: total = initial; total = operation(total, term)..."""

    operation: Reduction
    """Terms come in the order of the elements, and integers wrap. The extremes pass over NaN. The
    arg forms make the total the int64 index of the first extreme, or 0 if all terms are NaN."""
    axes: tuple[int, ...]
    """The axes that it collapses, ascending and distinct."""
    initial: float
    term: Expr
    """A function of an element as input 0, of the total's type."""
    result: Expr
    """A function of the total as input 0, of the output's type."""


class CumulativeSum(Primitive):
    """Running sums along one axis. `term` and `result` are as in `Reduce`, and sums start at 0."""

    axis: int
    exclusive: bool
    """Whether each sum leaves out its own element."""
    reverse: bool
    term: Expr
    result: Expr
