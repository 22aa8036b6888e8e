"""Formulas as data: a small graph of typed scalar operations that every back end can compute.

Python's operators build the graph. There is one rule for types: the operands of an operation have
the same type, which a Python number takes on, and only `to` converts. Comparisons give bool.

| Operation | Meaning |
|---|---|
| input | The element of the input at the position `value` |
| constant | The NumPy scalar `value` |
| array | The element of the constant array `value`, which broadcasts like an input |
| add, subtract, multiply, negate, abs | Integers wrap around |
| divide, remainder | C's `/` and `%` or fmod. No integer divisor is 0; lowest / -1 wraps around |
| shift_left, shift_right | By less than the type's width. Left wraps, right keeps the sign |
| and, or, not | On the bits of integers, or on bools |
| less, less_equal, equal, not_equal | As in C, so that only not_equal holds for NaN |
| select | `a ? b : c`. It is safe to compute both |
| minimum, maximum | `b < a ? b : a` and `b > a ? b : a`, so that NaN in `a` stays |
| cast | C's conversion. Integers wrap, a float always fits, and bool is `a != 0` |
| lookup | `value[a]`, from a table that has every index that occurs |
| bit_length | The number of bits of `a`, which is from 0 to 2^53 |
| requantize | The `Requantization` in `value`, from int32. It always has one multiplier |
| exp, expm1, log, sin, cos, tanh, erfc, pow | libm's function in float64, rounded once |
| sqrt, floor, ceil, rint | libm's function, which is exact in either precision |
| sum | Only in a `Normalize`: the sum of `a` along its axis, in the order of the elements |
| largest | Likewise the maximum, which passes over NaN and starts from -inf or the lowest integer |
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from microtwin.interpreter.core.fixed_point import Multiplier, Requantization
from microtwin.schema import Array, integer_range

DType = np.dtype[Any]
Function = Literal[
    "exp", "expm1", "log", "sin", "cos", "tanh", "erfc", "sqrt", "floor", "ceil", "rint"
]
Operation = Function | Literal[
    "input", "constant", "array", "add", "subtract", "multiply", "negate", "abs", "divide",
    "remainder", "shift_left", "shift_right", "and", "or", "not", "less", "less_equal", "equal",
    "not_equal", "select", "minimum", "maximum", "cast", "lookup", "bit_length", "requantize",
    "pow", "sum", "largest",
]  # fmt: skip

BOOL, INT16, INT32, INT64 = map(np.dtype, ("bool", "int16", "int32", "int64"))
FLOAT32, FLOAT64 = map(np.dtype, ("float32", "float64"))


def _operator(operation: Operation, swapped: bool = False) -> Callable[[Expr, Like], Expr]:
    compares = operation in ("less", "less_equal", "equal", "not_equal")

    def build(self: Expr, other: Like) -> Expr:
        other = constant(other, self.dtype)
        operands = (other, self) if swapped else (self, other)
        return Expr(operation, BOOL if compares else self.dtype, operands)

    return build


@dataclass(frozen=True, slots=True, eq=False)
class Expr:
    """One operation on its operands. Nodes are shared, and compare by identity."""

    operation: Operation
    dtype: DType
    operands: tuple[Expr, ...] = ()
    value: Any = None
    """What the table above says: a position, a number, an array or a `Requantization`."""

    __array_ufunc__ = None  # Makes a NumPy scalar on the left defer to the operators below.
    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", swapped=True)
    __rshift__, __mod__ = _operator("shift_right"), _operator("remainder")
    __and__, __or__, __pow__ = _operator("and"), _operator("or"), _operator("pow")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    equals, differs = _operator("equal"), _operator("not_equal")
    minimum, maximum = _operator("minimum"), _operator("maximum")

    def __neg__(self) -> Expr:
        return Expr("negate", self.dtype, (self,))

    def __abs__(self) -> Expr:
        return Expr("abs", self.dtype, (self,))

    def __invert__(self) -> Expr:
        return Expr("not", self.dtype, (self,))

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no value until it runs: use `where`")

    def __repr__(self) -> str:
        return f"<Expr {self.operation} {self.dtype}>"

    def to(self, dtype: DTypeLike) -> Expr:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def apply(self, function: Function | Literal["bit_length", "sum", "largest"]) -> Expr:
        return Expr(function, self.dtype, (self,))

    def clamp(self, low: Like, high: Like) -> Expr:
        return self.maximum(low).minimum(high)

    def saturate(self, dtype: DTypeLike) -> Expr:
        """Clamp to the range of a narrower integer type, and convert to it."""
        return self.clamp(*integer_range(np.dtype(dtype))).to(dtype)

    def requantize(self, requantization: Requantization, dtype: DType) -> Expr:
        if requantization.multiplier is None:
            return self.clamp(requantization.low, requantization.high).to(dtype)
        assert self.dtype == INT32
        return Expr("requantize", dtype, (self,), requantization)

    def rescale(self, multiplier: Multiplier) -> Expr:
        """Multiply an int32 by a fixed-point number, with no zero point and no clamp."""
        return self.requantize(Requantization(*integer_range(INT32), multiplier), INT32)

    def nodes(self) -> list[Expr]:
        """Return every node of the graph once, each after its operands."""
        done: dict[Expr, None] = {}
        pending = [(self, iter(self.operands))]
        while pending:
            for node in pending[-1][1]:
                if node.operands and node not in done:
                    pending.append((node, iter(node.operands)))
                    break
                done[node] = None
            else:
                done[pending.pop()[0]] = None
        return list(done)

    def inputs(self) -> dict[int, DType]:
        """Return the type of each input that the graph reads, by position."""
        return {x.value: x.dtype for x in self.nodes() if x.operation == "input"}


Like = Expr | int | float | np.number[Any]


def operand(position: int, dtype: DTypeLike) -> Expr:
    return Expr("input", np.dtype(dtype), value=position)


def constant(value: Like | Array, dtype: DTypeLike) -> Expr:
    """Return a number or an array as an Expr of this type. An Expr must have the type already."""
    if isinstance(value, Expr):
        assert value.dtype == dtype, f"{value.dtype} meets {dtype}"
        return value
    kind: DType = np.dtype(dtype)
    if isinstance(value, np.ndarray) and value.ndim:
        return Expr("array", kind, value=value.astype(kind))
    return Expr("constant", kind, value=kind.type(value))


def where(condition: Expr, chosen: Like, otherwise: Like) -> Expr:
    """Return a selection. Two Python numbers give int64."""
    dtype = next((x.dtype for x in (chosen, otherwise) if isinstance(x, Expr)), INT64)
    operands = constant(condition, BOOL), constant(chosen, dtype), constant(otherwise, dtype)
    return Expr("select", dtype, operands)


def lookup(table: Array, index: Expr) -> Expr:
    return Expr("lookup", table.dtype, (index,), table)


def sum_in_order(values: Array, axis: int = -1) -> Array:
    """Sum along an axis, which stays with length 1. NumPy's own float sum goes pairwise, which
    rounds differently from a loop."""
    if values.dtype.kind != "f" or not values.size:
        return np.asarray(values.sum(axis, values.dtype, keepdims=True))
    return np.add.accumulate(values, axis).take([-1], axis)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erfc(values: Array, dtype: DTypeLike) -> Array:
    return np.fromiter(map(math.erfc, values.flat), dtype, values.size).reshape(values.shape)


def _bit_length(values: Array) -> Any:
    return np.frexp(values.astype(np.float64))[1].astype(values.dtype)


def _reduced(operation: str, axis: int, values: Array) -> Any:
    if operation == "sum":
        result = sum_in_order(values, axis)
    else:
        lowest = -np.inf if values.dtype.kind == "f" else integer_range(values.dtype)[0]
        result = np.fmax.reduce(values, axis, keepdims=True, initial=lowest)
    return result.flat[0] if result.size == 1 else result


_NUMPY: dict[str, Callable[..., Any]] = {
    # Python's operators are far quicker than NumPy's functions on scalars.
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negate": operator.neg,
    "shift_left": operator.lshift, "shift_right": operator.rshift, "abs": abs, "divide": _divide,
    "and": operator.and_, "or": operator.or_, "not": operator.invert, "remainder": np.fmod,
    "less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne,
    "select": np.where, "minimum": np.minimum, "maximum": np.maximum, "bit_length": _bit_length,
    "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "rint": np.rint,
}  # fmt: skip
_LIBM: dict[str, Any] = {"pow": np.power, "erfc": _erfc} | {
    name: getattr(np, name) for name in ("exp", "expm1", "log", "sin", "cos", "tanh")
}


def _numpy_function(node: Expr, axis: int) -> Callable[..., Any]:
    match node.operation:
        case "cast":
            old, new = node.operands[0].dtype, node.dtype
            same_bits = old.itemsize == new.itemsize and {old.kind, new.kind} == {"i", "u"}
            return operator.methodcaller("view" if same_bits else "astype", new)
        case "sum" | "largest":
            return partial(_reduced, node.operation, axis)
        case name if name in _LIBM:
            return lambda *values: _LIBM[name](*values, dtype=np.float64).astype(node.dtype)
        case "lookup":
            return np.asarray(node.value).take
        case "requantize":
            return lambda a: node.value.apply(a).astype(node.dtype)
        case "minimum" | "maximum" if (
            node.dtype.kind == "f" and node.operands[1].operation != "constant"
        ):
            prefers = np.less if node.operation == "minimum" else np.greater
            return lambda a, b: np.where(prefers(b, a), b, a)
    return _NUMPY[node.operation]


class Evaluator:
    """Computes an expression with NumPy, on arrays that broadcast. It defines each operation."""

    def __init__(self, expression: Expr, axis: int = -1) -> None:
        nodes = expression.nodes()
        last_reader = {x: node for node in nodes for x in node.operands}
        self._start = [node.value for node in nodes]
        self._inputs = [(slot, x.value) for slot, x in enumerate(nodes) if x.operation == "input"]
        self._steps: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]]] = []
        slots, free = dict[Expr, int](), list[int]()
        for slot, node in enumerate(nodes):
            if node.operands:
                read = [slots[x] for x in node.operands]
                # A result takes the slot of a value that is no longer needed, and so frees it.
                free += {slots[x] for x in node.operands if last_reader[x] is node}
                slot = free.pop() if free else slot
                pick = operator.itemgetter(*read if read[1:] else [slice(read[0], read[0] + 1)])
                self._steps.append((slot, _numpy_function(node, axis), pick))
            slots[node] = slot
        self._result = slots[expression]

    def __call__(self, *inputs: ArrayLike) -> Array:
        """Return the result for the inputs by position, each of its `input` node's type."""
        values = self._start.copy()
        for slot, position in self._inputs:
            values[slot] = inputs[position]
        for slot, function, pick in self._steps:
            values[slot] = function(*pick(values))
        return np.asarray(values[self._result])
