"""A small language for kernels: running a Python function on `Value`s writes its LLVM IR.

Python's own `for` and `if` thus act at compile time, and `loop` and `when` at run time. Types are
NumPy's. An address is an int64. Integer arithmetic wraps.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import DTypeLike

from microtwin.interpreter.backends.llvm.codegen.isa import Isa
from microtwin.interpreter.core.primitives import DType

_FLOAT_TYPES = {4: "float", 8: "double"}


@dataclass
class _Function:
    isa: Isa
    lines: list[str] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)
    declarations: dict[str, None] = field(default_factory=dict)
    names: int = 0

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}"


_current: ContextVar[_Function] = ContextVar("function")


def current_isa() -> Isa:
    return _current.get().isa


def _line(text: str) -> None:
    _current.get().lines.append(text)


def _define(expression: str) -> str:
    name = "%" + _current.get().name()
    _line(f"{name} = {expression}")
    return name


def _type(dtype: DType, lanes: int) -> str:
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    element = _FLOAT_TYPES[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _arithmetic(signed: str, unsigned: str = "", real: str = "") -> Callable[[Value, Like], Value]:
    def apply(self: Value, other: Like) -> Value:
        a, b = alike(self, other)
        instruction = {"i": signed, "f": real}.get(a.dtype.kind, unsigned or signed)
        dtype = np.dtype(bool) if "cmp" in instruction else a.dtype
        return Value(_define(f"{instruction} {a}, {b.name}"), dtype, a.lanes)

    return apply


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A scalar, or a vector of any width: LLVM spreads a wide one over several registers."""

    name: str
    dtype: DType
    lanes: int = 1

    __add__ = _arithmetic("add", real="fadd")
    __sub__ = _arithmetic("sub", real="fsub")
    __mul__ = _arithmetic("mul", real="fmul")
    __truediv__ = _arithmetic("sdiv", "udiv", "fdiv")
    """Integers truncate, as in C."""
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __lt__ = _arithmetic("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _arithmetic("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _arithmetic("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _arithmetic("icmp sge", "icmp uge", "fcmp oge")
    equals = _arithmetic("icmp eq", real="fcmp oeq")

    def __neg__(self) -> Value:
        return self * -1

    def __bool__(self) -> bool:
        raise TypeError("a Value is only known at run time: use `when` or `where`")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __getitem__(self, lanes: int | slice) -> Value:
        if isinstance(lanes, int):
            lanes = slice(lanes, lanes + 1)
        return shuffle(self, self, range(self.lanes)[lanes])

    @property
    def type(self) -> str:
        return _type(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def to(self, dtype: DTypeLike) -> Value:
        """Convert as C does. A float must fit the integer type."""
        old, new = self.dtype, np.dtype(dtype)
        if _type(new, self.lanes) == self.type:
            return Value(self.name, new, self.lanes)
        grows = new.itemsize >= old.itemsize
        if old.kind == new.kind == "f":
            instruction = "fpext" if grows else "fptrunc"
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif old.kind == "f":
            instruction = "fptosi"
        else:
            instruction = ("sext" if old.kind == "i" else "zext") if grows else "trunc"
        return Value(_define(f"{instruction} {self} to {_type(new, self.lanes)}"), new, self.lanes)

    def view(self, dtype: DTypeLike) -> Value:
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return Value(_define(f"bitcast {self} to {_type(new, lanes)}"), new, lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        return shuffle(self, self, [0] * lanes)


Like = Value | int | float


def constant(number: float, dtype: DTypeLike = np.int64, lanes: int = 1) -> Value:
    dtype = np.dtype(dtype)
    is_float = dtype.kind == "f"
    text = "0x" + struct.pack(">d", np.array(number, dtype)).hex() if is_float else int(number)
    return Value(str(text), dtype).splat(lanes)


def alike(*operands: Like) -> list[Value]:
    """Return the operands with one type and width, which numbers and scalars take on."""
    known = [operand for operand in operands if isinstance(operand, Value)]
    dtype = known[0].dtype if known else np.dtype(np.int64)
    assert all(value.dtype == dtype for value in known), [value.dtype for value in known]
    lanes = max((value.lanes for value in known), default=1)
    return [(x if isinstance(x, Value) else constant(x, dtype)).splat(lanes) for x in operands]


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """Return the lanes of `a`, then those of `b`, by index."""
    picks = list(picks)
    first, second = (
        f"<1 x {x.type}> {_define(f'bitcast {x} to <1 x {x.type}>')}" if x.lanes == 1 else str(x)
        for x in (a, b)
    )
    mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
    name = _define(f"shufflevector {first}, {second}, {mask}")
    if len(picks) == 1:
        name = _define(f"extractelement <1 x {_type(a.dtype, 1)}> {name}, i32 0")
    return Value(name, a.dtype, len(picks))


def join(parts: Sequence[Value]) -> Value:
    """Return one vector from a power of two of equal ones."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def split(vector: Value, lanes: int) -> list[Value]:
    return [vector[start : start + lanes] for start in range(0, vector.lanes, lanes)]


def where(condition: Value, chosen: Like, otherwise: Like) -> Value:
    a, b = (x.splat(max(x.lanes, condition.lanes)) for x in alike(chosen, otherwise))
    return Value(_define(f"select {condition}, {a}, {b}"), a.dtype, a.lanes)


def intrinsic(name: str, dtype: DTypeLike, lanes: int, *arguments: Value) -> Value:
    """Call an LLVM intrinsic. `{}` in its name stands for the type of the first argument."""
    first, result = arguments[0], _type(np.dtype(dtype), lanes)
    element = f"f{8 * first.dtype.itemsize}" if first.is_float else _type(first.dtype, 1)
    name = "@llvm." + name.format(element if first.lanes == 1 else f"v{first.lanes}{element}")
    signature = ", ".join(argument.type for argument in arguments)
    _current.get().declarations[f"declare {result} {name}({signature})"] = None
    call = f"call {result} {name}({', '.join(map(str, arguments))})"
    return Value(_define(call), np.dtype(dtype), lanes)


def pointer(address: Value) -> str:
    return "ptr " + _define(f"inttoptr {address} to ptr")


def load(address: Value, dtype: DTypeLike, lanes: int = 1, index: Like = 0) -> Value:
    """Load from element `index` on. No access needs alignment."""
    dtype = np.dtype(dtype)
    source = pointer(address + index * dtype.itemsize)
    return Value(_define(f"load {_type(dtype, lanes)}, {source}, align 1"), dtype, lanes)


def load_offset(table: Value, index: Like, dtype: DTypeLike = np.int32) -> Value:
    """Load a table's entry as int64, to add to an address."""
    return load(table, dtype, index=index).to(np.int64)


def store(address: Value, value: Value, index: Like = 0) -> None:
    _line(f"store {value}, {pointer(address + index * value.dtype.itemsize)}, align 1")


def move_bytes(target: Value, source: Value, count: Value) -> None:
    """Call the C library's memmove."""
    effect("memmove.p0.p0.i64", pointer(target), pointer(source), count, constant(0, bool))


def effect(name: str, *arguments: Value | str) -> None:
    """Call an LLVM intrinsic that gives nothing. A string is a `pointer`."""
    signature = ", ".join(x.type if isinstance(x, Value) else "ptr" for x in arguments)
    _current.get().declarations[f"declare void @llvm.{name}({signature})"] = None
    _line(f"call void @llvm.{name}({', '.join(map(str, arguments))})")


def stack_bytes(count: int) -> Value:
    """Return the address of memory that lasts until the kernel returns."""
    function = _current.get()
    slot = "%" + function.name()
    function.stack.append(f"{slot} = alloca [{count} x i8], align 64")
    return Value(_define(f"ptrtoint ptr {slot} to i64"), np.dtype(np.int64))


def call(function: Value, argument: Value) -> None:
    _line(f"call void {pointer(function).removeprefix('ptr ')}({argument})")


class Variable:
    """What a loop or a branch can change. LLVM keeps it in registers."""

    def __init__(self, initial: Value) -> None:
        function = _current.get()
        self._slot, self._initial = "%" + function.name(), initial
        function.stack.append(f"{self._slot} = alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._initial
        return Value(_define(f"load {like.type}, ptr {self._slot}"), like.dtype, like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        assert value.type == self._initial.type
        _line(f"store {value}, ptr {self._slot}")


@contextmanager
def when(condition: Value, *, rarely: bool = False) -> Iterator[None]:
    body, after = _current.get().name(), _current.get().name()
    odds = ', !prof !{!"branch_weights", i32 1, i32 1000}' if rarely else ""
    _line(f"br {condition}, label %{body}, label %{after}{odds}\n{body}:")
    yield
    _line(f"br label %{after}\n{after}:")


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    head = _current.get().name()
    _line(f"br label %{head}\n{head}:")
    with when(condition()):
        yield
        _line(f"br label %{head}\n{_current.get().name()}:")


def loop(
    stop: Like, start: Like = 0, step: Like = 1, *, at_least_once: bool = False
) -> Iterator[Value]:
    """Write a loop: `for index in loop(...)` runs its body once. `step` is positive."""
    index, body, after = Variable(alike(start)[0]), _current.get().name(), _current.get().name()
    enters = constant(1, bool) if at_least_once else index.value < stop
    _line(f"br {enters}, label %{body}, label %{after}\n{body}:")
    yield index.value
    index.value += step
    _line(f"br {index.value < stop}, label %{body}, label %{after}\n{after}:")


def strips(count: Value, *widths: int) -> Iterator[tuple[Value, int]]:
    """Cover `count` elements exactly, as (index, lanes): a loop for each width, then for 1."""
    start: Like = 0
    for width in (*widths, 1):
        stop = count & -width
        for index in loop(stop, start, width):
            yield index, width
        start = stop


def write_function(name: str, isa: Isa, body: Callable[[Value], None]) -> str:
    """Return the module that defines `void name(int64 argument)`."""
    function = _Function(isa)
    token = _current.set(function)
    try:
        body(Value("%argument", np.dtype(np.int64)))
    finally:
        _current.reset(token)
    # Without the widths, LLVM would halve 512-bit vectors on Intel's processors.
    attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
    head = f"define void @{name}(i64 %argument) {attributes} {{"
    return "\n".join([*function.declarations, head, *function.stack, *function.lines, "ret void }"])
