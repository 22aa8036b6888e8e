"""Prints an `Expr` as C statements with no undefined behaviour.

Each integer carries the range of its values. That keeps 64-bit arithmetic, and the unsigned casts
that make a sum wrap around, to the places that need them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice, product

import numpy as np

from microtwin.codegen.source import Source
from microtwin.codegen.text import c_type, literal, narrowed, plus
from microtwin.interpreter.core.primitives import (
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
    Expr,
    Requantization,
)

_SYMBOLS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%",
    "shift_left": "<<", "shift_right": ">>", "and": "&", "or": "|",
    "less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
_CORNERS: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "subtract": int.__sub__,
    "multiply": int.__mul__,
    "shift_left": int.__lshift__,
    "shift_right": int.__rshift__,
}
"""The operations whose extremes lie at the corners of their operands' ranges."""
_EXACT_FUNCTIONS = "sqrt", "floor", "ceil", "rint", "abs", "remainder"
_LONGEST_INLINE = 48


@dataclass(frozen=True, slots=True)
class _Value:
    """C for a value. An integer is an int32_t if its range allows, and otherwise an int64_t."""

    text: str
    low: int = 0
    high: int = 1

    @property
    def is_wide(self) -> bool:
        return self.low < -(2**31) or self.high >= 2**31

    def __str__(self) -> str:
        """Return it as an operand."""
        return f"({self.text})" if " " in self.text or self.text[0] == "-" else self.text


def _limits(dtype: DType) -> tuple[int, int]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)


def _integer(text: str, low: int, high: int, is_wide: bool) -> _Value:
    """Return the value of C that was computed in 64 bits or in 32."""
    value = _Value(literal(low) if low == high else text, low, high)
    if low == high or value.is_wide == is_wide:
        return value
    return replace(value, text=f"(int{64 if value.is_wide else 32}_t){value}")


def _kind_of_work(node: Expr, value: _Value) -> str:
    operation: str = node.operation
    types = {x.dtype for x in (node, *node.operands)}
    if operation in ("exp", "expm1", "log", "sin", "cos", "tanh", "erfc", "pow"):
        operation = "function"
    elif operation not in ("requantize", "bit_length", "multiply", "divide", "floor", "sqrt"):
        operation = "operation"
    if operation == "requantize":
        return "integer requantize"
    kind = "int64" if value.is_wide else "int32"
    kind = next((c_type(t) for t in (FLOAT64, FLOAT32) if t in types), kind)
    return f"{kind} {operation}"


def repeated(work: Mapping[str, int], count: int) -> Counter[str]:
    """Return the work of so many executions of a block."""
    return Counter({kind: amount * count for kind, amount in work.items()})


def requantized(
    source: Source, total: str, stage: Requantization, mantissa: str = "", shift: str = ""
) -> str:
    """Return C for the end of an integer kernel. Without text for them, it has one multiplier."""
    if stage.multiplier:
        numbers = map(literal, stage.multiplier.numbers()) if not mantissa else (mantissa, shift)
        function = source.helper(f"rescale_{stage.multiplier.rounding}")
        total = f"{function}({total}, {', '.join(numbers)})"
    low, high = (int(end) - stage.zero_point for end in (stage.low, stage.high))
    if high - low < 2**32 - 1:
        total = f"{source.helper('clamp')}({total}, {literal(low)}, {literal(high)})"
    return plus(total, stage.zero_point)


class Printer:
    """The statements of one block of C. `load` gives the C for an input or an array's element."""

    def __init__(self, source: Source, root: Expr, load: Callable[[Expr], str]) -> None:
        self._source, self._load = source, load
        self._readers = Counter(x for node in root.nodes() for x in node.operands)
        self._is_approximate = root.dtype == np.float32
        """Whether libm's float functions will do, since no integer depends on their last bit."""
        self._values: dict[Expr, _Value] = {}
        self._names: Iterator[int] = count()
        self._outer: Printer | None = None
        self._varying: Collection[Expr] = ()
        self.lines: list[str] = []
        self.work: Counter[str] = Counter()
        """How many operations of each kind the statements take, to estimate their cost."""

    def nested(self, varying: Collection[Expr]) -> "Printer":
        """Return the printer of a loop's body, which leaves all but these nodes to this one."""
        inner = object.__new__(Printer)
        vars(inner).update(
            vars(self), _values={}, _outer=self, _varying=varying, lines=[], work=Counter()
        )
        return inner

    def define(self, node: Expr, name: str) -> None:
        """Say that a variable of the node's own type holds its value."""
        self._values[node] = self._typed(name, node.dtype)

    def text(self, node: Expr) -> str:
        """Add the statements that the node needs, and return C for its value, in its own type."""
        value = self._value(node)
        is_narrow = node.dtype.kind == "b" or node.dtype.itemsize < 4 or node.dtype.kind == "u"
        return f"({c_type(node.dtype)}){value}" if is_narrow else value.text

    def block(self, last_line: str) -> str:
        return "\n".join([*self.lines, last_line])

    def _value(self, node: Expr) -> _Value:
        if self._outer and node not in self._varying:
            return self._outer._named(node)
        if node not in self._values:
            lines, known = len(self.lines), len(self._values)
            value = self._compute(node)
            if value.low == value.high and self.lines[lines:]:  # Nothing reads those variables.
                del self.lines[lines:]
                self._values = dict(islice(self._values.items(), known))
            self._values[node] = value
            if node.operands and value.low != value.high:
                self.work[_kind_of_work(node, value)] += 1
            if self._readers[node] > 1 or len(value.text) > _LONGEST_INLINE:
                return self._named(node)
        return self._values[node]

    def _named(self, node: Expr) -> _Value:
        """Return the node's value as a variable or a number, which may be read twice."""
        value = self._value(node)
        if not (
            value.text.isidentifier() or node.operation == "constant" or value.low == value.high
        ):
            integer = "int64_t" if value.is_wide else "int32_t"
            name = f"v{next(self._names)}"
            kind = c_type(node.dtype) if node.dtype.kind == "f" else integer
            self.lines.append(f"const {kind} {name} = {value.text};")
            self._values[node] = value = replace(value, text=name)
        return value

    def _typed(self, text: str, dtype: DType) -> _Value:
        """Return any value of a type, from C that has this very type."""
        if dtype.kind == "f":
            return _Value(text)
        return _integer(text, *_limits(dtype), dtype.itemsize == 8)

    def _compute(self, node: Expr) -> _Value:
        operation, is_real = node.operation, node.dtype.kind == "f"
        if operation == "constant":
            if is_real:
                return _Value(literal(node.value, "f" * (node.dtype.itemsize == 4)))
            return _integer("", int(node.value), int(node.value), False)
        if operation in ("input", "array"):
            return self._typed(self._load(node), node.dtype)
        if operation in ("minimum", "maximum"):
            return self._extremum(node)
        if operation == "select":
            condition = self._value(node.operands[0])
            if condition.low == condition.high:
                return self._value(node.operands[2 - condition.low])
            a, b = map(self._value, node.operands[1:])
            text, low, high = f"{condition} ? {a} : {b}", min(a.low, b.low), max(a.high, b.high)
            return _Value(text) if is_real else _integer(text, low, high, a.is_wide or b.is_wide)
        if operation == "lookup":
            table = node.value if is_real else narrowed(node.value)
            text = f"{self._source.constant('table', table)}[{self._value(node.operands[0]).text}]"
            if is_real:
                return _Value(text)
            return _integer(text, int(table.min()), int(table.max()), table.itemsize == 8)
        if operation == "cast":
            return self._cast(node)
        if operation == "requantize":
            return self._requantize(self._value(node.operands[0]), node.value)
        if node.operands[0].dtype.kind == "f":
            return self._real(node)
        return self._logical(node) if node.dtype.kind == "b" else self._arithmetic(node)

    def _extremum(self, node: Expr) -> _Value:
        inner, bound = node.operands
        if (node.operation, inner.operation, node.dtype) == ("minimum", "maximum", INT32) and (
            bound.operation == inner.operands[1].operation == "constant"
        ):
            a, low, high = self._value(inner.operands[0]), inner.operands[1].value, bound.value
            if low < high and (a.low < low or a.high > high):  # It may be one instruction.
                text = f"{self._source.helper('clamp')}({a.text}, {literal(low)}, {literal(high)})"
                least, most = np.clip([a.low, a.high], low, high).tolist()
                return _integer(text, least, most, False)
        (a, b), is_min = map(self._value, node.operands), node.operation == "minimum"
        if node.dtype.kind != "f" and (a.high <= b.low or b.high <= a.low):
            return a if (a.high <= b.low) == is_min else b
        a, b = map(self._named, node.operands)
        text, pick = f"{b} {'<' if is_min else '>'} {a} ? {b} : {a}", min if is_min else max
        if node.dtype.kind == "f":
            return _Value(text)
        return _integer(text, pick(a.low, b.low), pick(a.high, b.high), a.is_wide or b.is_wide)

    def _cast(self, node: Expr) -> _Value:
        (a,), (low, high) = map(self._value, node.operands), _limits(node.dtype)
        from_integer = node.operands[0].dtype.kind != "f"
        if node.dtype.kind != "f" and from_integer and low <= a.low and a.high <= high:
            return a
        if node.dtype.kind == "b":
            return _Value(f"{self._named(node.operands[0])} != 0")
        return self._typed(f"({c_type(node.dtype)}){a}", node.dtype)

    def _requantize(self, a: _Value, stage: Requantization) -> _Value:
        assert stage.multiplier
        low, high = int(stage.low), int(stage.high)
        if max(-a.low, a.high) << max(stage.multiplier.shift.item(), 0) < 2**31:  # No wrapping.
            low, high = sorted(stage.apply(np.array([a.low, a.high])).tolist())
        return _integer(requantized(self._source, a.text, stage), low, high, False)

    def _real(self, node: Expr) -> _Value:
        operation, operands = node.operation, list(map(self._value, node.operands))
        if operation == "negate":
            return _Value(f"-{operands[0]}")
        if operation in _SYMBOLS and operation != "remainder":
            return _Value(f"{operands[0]} {_SYMBOLS[operation]} {operands[1]}")
        name = {"abs": "fabs", "remainder": "fmod"}.get(operation, operation)
        arguments = ", ".join(operand.text for operand in operands)
        if node.dtype.itemsize == 8:
            return _Value(f"{name}({arguments})")
        if self._is_approximate or operation in _EXACT_FUNCTIONS:
            return _Value(f"{name}f({arguments})")
        return _Value(f"(float){name}({arguments})")

    def _logical(self, node: Expr) -> _Value:
        operation, (a, *others) = node.operation, map(self._value, node.operands)
        if operation == "not":
            return _integer(f"!{a}", 1 - a.high, 1 - a.low, False)
        (b,) = others
        if operation in ("and", "or"):
            pick, symbol = (min, "&&") if operation == "and" else (max, "||")
            return _integer(f"{a} {symbol} {b}", pick(a.low, b.low), pick(a.high, b.high), False)
        # Compilers warn of a comparison whose outcome is certain.
        signs = {-1} if a.high < b.low else {1} if a.low > b.high else {0}
        signs |= {sign for sign, can in ((-1, a.low < b.high), (1, a.high > b.low)) if can}
        true = {"less": {-1}, "less_equal": {-1, 0}, "equal": {0}, "not_equal": {-1, 1}}[operation]
        text = f"{a} {_SYMBOLS[operation]} {b}"
        return _integer(text, int(signs <= true), int(bool(signs & true)), False)

    def _arithmetic(self, node: Expr) -> _Value:
        operation, dtype, a = node.operation, node.dtype, self._value(node.operands[0])
        if operation == "bit_length":
            function = self._source.helper("bit_length")
            return _integer(f"{function}({a.text})", 0, max(a.high, 0).bit_length(), False)
        if operation == "not":
            return self._binary("subtract", _Value("-1", -1, -1), a, dtype)
        if operation == "negate":
            return self._binary("subtract", _Value("0", 0, 0), a, dtype)
        if operation == "abs":
            a = self._named(node.operands[0])
            minus = self._binary("subtract", _Value("0", 0, 0), a, dtype)
            low = minus.low if -a.low > _limits(dtype)[1] else 0
            text, is_wide = f"{a} < 0 ? {minus} : {a}", a.is_wide or minus.is_wide
            return a if a.low >= 0 else _integer(text, low, max(a.high, minus.high), is_wide)
        b = self._value(node.operands[1])
        if operation in ("divide", "remainder"):
            size = max(-a.low, a.high)
            if a.low in (-(2**31), -(2**63)) and b.low <= -1 <= b.high:  # It would trap.
                call = f"{self._source.helper(f'wrapping_{operation}')}({a.text}, {b.text})"
                return self._typed(f"({c_type(dtype)}){call}", dtype)
            low = 0 if min(a.low, b.low) >= 0 else max(-size, _limits(dtype)[0])
            text = f"{a} {_SYMBOLS[operation]} {b}"
            return _integer(text, low, min(size, _limits(dtype)[1]), a.is_wide or b.is_wide)
        if operation in ("and", "or"):
            bound = 1 << max(~a.low, a.high, ~b.low, b.high, 0).bit_length()
            low, high = -bound * (min(a.low, b.low) < 0), bound - 1
            if operation == "and" and (masks := [x.high for x in (a, b) if x.low >= 0]):
                low, high = 0, min(masks)
            return _integer(f"{a} {_SYMBOLS[operation]} {b}", low, high, a.is_wide or b.is_wide)
        return self._binary(operation, a, b, dtype)

    def _binary(self, operation: str, a: _Value, b: _Value, dtype: DType) -> _Value:
        bits, is_shift = max(8 * dtype.itemsize, 32), operation.startswith("shift")
        if operation == "shift_left" and b.low == b.high:  # C cannot shift a negative number left.
            return self._binary("multiply", a, _integer("", 1 << b.low, 1 << b.low, False), dtype)
        ends = [min(max(x, 0), bits - 1) if is_shift else x for x in (b.low, b.high)]
        corners = [_CORNERS[operation](*pair) for pair in product((a.low, a.high), ends)]
        symbol, (least, most) = _SYMBOLS[operation], _limits(dtype)
        result = _Value("", min(corners), max(corners))
        if result.low < least or result.high > most:
            right = b if is_shift else f"(uint{bits}_t){b}"
            return self._typed(f"({c_type(dtype)})((uint{bits}_t){a} {symbol} {right})", dtype)
        is_wide = a.is_wide or result.is_wide or (ends[1] > 31 if is_shift else b.is_wide)
        left = f"(int64_t){a}" if is_wide and (not a.is_wide or a.low == a.high) else a
        text = f"{left} {symbol} {b}"
        if operation == "shift_left" and a.low < 0:
            size = 64 if is_wide else 32
            text = f"(int{size}_t)((uint{size}_t){a} << {b})"
        return _integer(text, result.low, result.high, is_wide)


def declaration(name: str, dtype: DType, initial: float) -> str:
    """Return C that declares a variable."""
    return f"{c_type(dtype)} {name} = {typed_literal(initial, dtype)};"


def typed_literal(value: float, dtype: DType) -> str:
    return literal(dtype.type(value), "f" * (dtype.itemsize == 4))


def combine(operation: str, total: str, term: str, dtype: DType) -> str:
    """Return C that takes a term into a running sum, product, max or min. Integers wrap."""
    kind, symbol = c_type(dtype), {"sum": "+", "product": "*", "max": ">", "min": "<"}[operation]
    if operation in ("max", "min"):
        return f"const {kind} term = {term};\nif (term {symbol} {total}) {total} = term;"
    if dtype.kind == "f":
        return f"{total} {symbol}= {term};"
    unsigned = f"(uint{max(8 * dtype.itemsize, 32)}_t)"
    return f"{total} = ({kind})({unsigned}{total} {symbol} {unsigned}({term}));"
