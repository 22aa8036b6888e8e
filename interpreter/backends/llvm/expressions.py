"""Expressions as vector code.

An expression becomes a `Formula`, which is its structure, and a table of its constants. Layers that
differ only in their scales therefore share one compiled kernel.
"""

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from microtwin.interpreter.backends.llvm.bounds import Region, require
from microtwin.interpreter.backends.llvm.codegen import ir, reals, vectors
from microtwin.interpreter.backends.llvm.codegen.ir import Value, load, store, where
from microtwin.interpreter.backends.llvm.lowering import NativeLowering
from microtwin.interpreter.backends.llvm.rescaling import Finish, plan_finish, rescale
from microtwin.interpreter.core.fixed_point import INT32_MIN
from microtwin.interpreter.core.primitives import FLOAT32, INT32, INT64, DType, Expr, Operation
from microtwin.interpreter.core.registry import Decline
from microtwin.schema import Array

_WORD = 8


class Instruction(NamedTuple):
    operation: Operation
    dtype: DType
    operands: tuple[int, ...]
    """Earlier instructions, by index."""
    place: int = 0
    """An input's position, or the offset of its constants in the table."""
    finish: Finish | None = None


Formula = tuple[Instruction, ...]


def _divide(a: Value, b: Value) -> Value:
    if a.is_float:
        return a / b
    # float64 never rounds a quotient of two int32 up to the next whole number.
    quotient = a.to(np.float64) / b.to(np.float64)
    return where(quotient < 2.0**31, quotient, -(2.0**31)).to(np.int32).to(a.dtype)


def _bit_length(a: Value) -> Value:
    leading_zeros = ir.intrinsic("ctlz.{}", a.dtype, a.lanes, a, ir.constant(0, bool))
    return -leading_zeros + 8 * a.dtype.itemsize


def _cast(a: Value, dtype: DType) -> Value:
    if dtype.kind == "b":
        return a.equals(0) ^ 1
    return a.to(np.int64).to(dtype) if a.is_float and dtype.kind == "u" else a.to(dtype)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": _divide,
    "shift_left": operator.lshift, "shift_right": operator.rshift, "negate": operator.neg,
    "and": operator.and_, "or": operator.or_, "less": operator.lt, "less_equal": operator.le,
    "equal": Value.equals, "select": where, "minimum": vectors.minimum, "maximum": vectors.maximum,
    "exp": reals.exp, "expm1": reals.expm1, "tanh": reals.tanh, "bit_length": _bit_length,
    "not": lambda a: a ^ (1 if a.dtype.kind == "b" else -1),
    "not_equal": lambda a, b: a.equals(b) ^ 1,
    "abs": lambda a: vectors.apply("fabs", a) if a.is_float else where(a < 0, -a, a),
    "sqrt": partial(vectors.apply, "sqrt"),
}  # fmt: skip
_STRUCTURAL = {"input", "constant", "cast", "lookup", "requantize", "sum", "largest"}
_FLOAT32_FUNCTIONS = {"exp", "expm1", "tanh"}


@lru_cache(maxsize=64)
def _flatten(expression: Expr) -> tuple[Formula, bytes, dict[int, Array]]:
    """Return the formula, its table, and the lookup tables whose addresses go at some offsets."""
    formula: list[Instruction] = []
    table, lookups, slots = bytearray(), {}, dict[Expr, int]()
    for node in expression.nodes():
        operation, dtype, place, finish = node.operation, node.dtype, len(table), None
        if not (operation in _OPERATIONS or operation in _STRUCTURAL) or dtype.char == "e":
            raise Decline  # "e" is float16.
        if operation == "constant":
            table += node.value.tobytes().ljust(_WORD, b"\0")
        elif operation == "input":
            place = node.value
        elif operation == "requantize":
            stage = node.value
            finish, rows = plan_finish(stage, dtype)
            require(dtype != INT32 or (stage.low, stage.zero_point) == (INT32_MIN, 0))
            table += struct.pack("3q", stage.zero_point, int(stage.low), int(stage.high))
            table += rows.tobytes()
        elif operation == "lookup":
            lookups[place] = node.value
            table += bytes(_WORD)
        elif operation in _FLOAT32_FUNCTIONS:
            require(dtype == FLOAT32)
        elif operation == "divide":
            require(dtype != INT64)
        slots[node] = len(formula)
        operands = tuple([slots[x] for x in node.operands])
        formula.append(Instruction(operation, dtype, operands, place, finish))
    return tuple(formula), bytes(table), lookups


def lower_expression(lowering: NativeLowering, expression: Expr) -> tuple[Formula, Region]:
    """Return the kernel's option and field. It declines if an operation has no vector form."""
    formula, content, lookups = _flatten(expression)
    table = bytearray(content)
    for place, entries in lookups.items():
        struct.pack_into("q", table, place, lowering.constant(entries).start)
    return formula, lowering.constant(np.frombuffer(table, np.uint8))


def widths(formula: Formula) -> tuple[int, ...]:
    """Return the vector widths that suit a formula: fewer lanes if it computes in 64 bits."""
    wide = any(x.operation in _FLOAT32_FUNCTIONS or x.dtype.itemsize == 8 for x in formula)
    lanes = ir.current_isa().lanes
    return (16, 4) if wide else tuple(sorted({4 * lanes, lanes, 8, 4}, reverse=True))


def load_elements(address: Value, dtype: DType, lanes: int = 1, index: ir.Like = 0) -> Value:
    if dtype.kind == "b":
        return load(address, np.uint8, lanes, index) > 0
    return load(address, dtype, lanes, index)


def store_elements(address: Value, values: Value, index: ir.Like = 0) -> None:
    store(address, values.to(np.uint8) if values.dtype.kind == "b" else values, index)


class Emitter:
    """Writes a formula's code. It loads the constants when it is made, outside the loops."""

    def __init__(self, formula: Formula, table: Value) -> None:
        self.formula = formula
        self.known: dict[int, Value] = {}
        """By index, the values that every later call may use."""
        self.bounds: dict[int, list[Value]] = {}
        """The zero point, low and high of each requantisation."""
        self._rows: dict[int, list[Value]] = {}
        for slot, (operation, dtype, _, place, finish) in enumerate(formula):
            if operation == "constant":
                self.known[slot] = load_elements(table + place, dtype)
            elif operation == "lookup":
                self._rows[slot] = [load(table + place, np.int64)]
            elif finish:
                self.bounds[slot] = [load(table + place, np.int64, index=i) for i in range(3)]
                rows = table + (place + 3 * _WORD)
                self._rows[slot] = [load(rows, np.int32, index=i) for i in range(finish.row_count)]

    def __call__(self, *inputs: Value) -> Value:
        return self.value(len(self.formula) - 1, inputs)

    def value(
        self,
        slot: int,
        inputs: Sequence[Value],
        given: Mapping[int, Value] | None = None,
        exact: bool = False,
    ) -> Value:
        """Return one instruction's value. If `exact`, no requantisation is estimated first."""
        values, needed = {**self.known, **(given or {})}, {slot}
        for earlier in range(slot, -1, -1):
            if earlier in needed and earlier not in values:
                needed.update(self.formula[earlier].operands)
        for index in sorted(needed - values.keys()):
            operation, dtype, slots, place, finish = self.formula[index]
            operands = [values[x] for x in slots]
            if operation == "input":
                values[index] = inputs[place]
            elif operation == "cast":
                values[index] = _cast(operands[0], dtype)
            elif operation == "lookup":
                values[index] = vectors.gather(self._rows[index][0], dtype, operands[0])
            elif finish and dtype == INT32:
                values[index] = rescale(finish.method, operands[0], self._rows[index].__getitem__)
            elif finish:
                end = finish.exact if exact else finish.apply
                values[index] = end(operands[0], self._rows[index].__getitem__, *self.bounds[index])
            else:
                values[index] = _OPERATIONS[operation](*operands)
        return values[slot]
