"""What an emitter works with: a layer's operands, its loop over rows, and its statements.

An emitter serves one primitive. It says which rows each iteration reads and writes, and calls a
kernel on them. A kernel is a template of a function's body, and layers with equal kernels share it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from microtwin.codegen.memory import Access, Loop, Storage
from microtwin.codegen.source import Source, render, words
from microtwin.codegen.text import c_type, identifier, narrowed, plus
from microtwin.interpreter import Node
from microtwin.interpreter.core.primitives import DType, Primitive
from microtwin.schema import Array, MicrotwinError, Tensor

Core = Literal["portable", "cortex-m0", "dsp", "helium"]


class NotCompiled(MicrotwinError):
    """An emitter raises this to leave a layer to the next. The last one's reason is the user's."""


@dataclass(frozen=True, slots=True)
class Target:
    """What the C is written for."""

    core: Core = "portable"
    has_fpu: bool = False
    small: bool = False
    """Whether layers share kernels, which then take their shapes as data."""


@dataclass(frozen=True, slots=True)
class Argument:
    """C for a kernel's argument, and the type of its parameter."""

    type: str
    text: str

    def __add__(self, offset: int | str) -> "Argument":
        text = plus(self.text, offset) if isinstance(offset, int) else f"{self.text} + {offset}"
        return self if offset == "0" else Argument(self.type, text)


@dataclass(eq=False)
class COperand:
    """A tensor in the arena, or a constant."""

    name: str
    tensor: Tensor
    storage: Storage | None
    values: Array | None = None
    row: int = 1
    """The elements in a row as it is written. Reading such rows keeps the plan small."""

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def size(self) -> int:
        return self.tensor.size


@dataclass(frozen=True, eq=False)
class Rows:
    """An operand as a sequence of rows. In the arena, a macro gives each row's address."""

    operand: COperand
    size: int
    """The elements in a row."""
    name: str
    """Of the macro, or of the constant."""
    type: str

    @property
    def count(self) -> int:
        return self.operand.size // self.size if self.size else 1

    def at(self, row: str = "row") -> Argument:
        if self.count == 1:
            return Argument(self.type, self.name)
        if self.operand.storage:
            return Argument(self.type, f"{self.name}({row})")
        offset = f"({row}) * {self.size}" if " " in row else f"{row} * {self.size}"
        return Argument(self.type, self.name) + ("0" if row == "0" else offset)


@dataclass(frozen=True, eq=False)
class Written:
    """After iteration i, the first (i + 1) * per_iteration // every rows are complete."""

    rows: Rows
    per_iteration: int
    every: int


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One call in a layer's iteration, from which its cost is estimated."""

    function: str
    template: str
    work: Mapping[str, float]
    """What its instructions grow with, such as products and outputs, in an average iteration."""
    repeats: int = 1
    """How often the loops round it make this call in an iteration."""


@dataclass(eq=False)
class Layer:
    """One layer on its way to C. Its statements see `arena`, `scratch` and the iteration, `row`."""

    node: Node | None
    primitive: Primitive
    inputs: list[COperand | None]
    """By position, with None for an absent one."""
    outputs: list[COperand]
    source: Source
    target: Target
    prefix: str
    """What the model's public names start with."""
    loop: Loop = field(default_factory=Loop)
    lines: list[str] = field(default_factory=list)
    views: list[Rows] = field(default_factory=list)
    written: list[Written] = field(default_factory=list)
    calls: list[KernelCall] = field(default_factory=list)

    @property
    def stem(self) -> str:
        return f"layer{self.node.operator.index}" if self.node else self.outputs[0].name

    @property
    def output(self) -> COperand:
        return self.outputs[0]

    def input(self, position: int) -> COperand:
        operand = self.inputs[position]
        assert operand
        return operand

    def repeat(self, iterations: int) -> Array:
        """Set the number of iterations, before any operand is used, and return their indices."""
        self.loop.iterations = iterations
        return np.arange(iterations)

    def read(
        self, operand: COperand, row: int = 0, first: ArrayLike = 0, end: ArrayLike | None = None
    ) -> Rows:
        """Declare that each iteration reads the rows from `first` up to `end`, by default one.

        A row has `row` elements, or all of them. Rows beyond the operand's ends are left out.
        """
        rows = self._view(operand, row, "const ")
        self._access(self.loop.reads, rows, first, np.add(first, 1) if end is None else end)
        return rows

    def write(
        self, operand: COperand, row: int = 0, per_iteration: int = 1, every: int = 1
    ) -> Rows:
        """Declare that the rows are written in order: so many in each iteration, or one in the
        last of every so many iterations."""
        rows = self._view(operand, row, "")
        ends = np.arange(self.loop.iterations + 1) * per_iteration // every
        self._access(self.loop.writes, rows, ends[:-1], ends[1:])
        self.written.append(Written(rows, per_iteration, every))
        operand.row = rows.size
        return rows

    def update(self, operand: COperand) -> Argument:
        """Declare that every iteration reads and writes all of a state tensor."""
        rows = self._view(operand, 0, "")
        self._access(self.loop.reads, rows, 0, 1)
        self._access(self.loop.writes, rows, 0, 1)
        return rows.at()

    def state(self, role: str, initial: Array) -> Argument:
        """Return an array of the layer's own that lasts from run to run."""
        return self.update(private_operand(f"{self.stem}_{role}", initial, is_state=True))

    def accumulator(self, dtype: DType, count: int) -> Argument:
        """Return an array that lasts from the layer's first iteration to its last."""
        rows = self._view(private_operand(f"{self.stem}_totals", np.zeros(count, dtype)), 0, "")
        self._access(self.loop.reads, rows, 0, np.arange(self.loop.iterations) > 0)
        self._access(self.loop.writes, rows, 0, 1)
        return rows.at()

    def scratch(self, dtype: DType, count: int) -> Argument:
        """Return an array that lasts for one iteration. It is aligned to 4 bytes."""
        start, kind = self.loop.scratch, f"{c_type(dtype)} *"
        assert dtype.itemsize <= 4
        self.loop.scratch += -(-count * dtype.itemsize // 4) * 4
        return Argument(
            kind, f"({kind})({plus('scratch', start)})" if start else f"({kind})scratch"
        )

    def constant(self, role: str, values: Array, alignment: int = 0) -> Argument:
        name = self.source.constant(f"{self.stem}_{role}", values, alignment)
        return Argument(f"const {c_type(values.dtype)} *", name)

    def by_row(self, role: str, values: Array, start: int = 0) -> str:
        """Return C for the value in this iteration, given those of the iterations from `start`."""
        slope = int(values[1] - values[0]) if len(values) > 1 else 0
        if np.array_equal(values, values[0] + slope * np.arange(len(values))):
            offset = int(values[0]) - slope * start
            return plus("row" if slope == 1 else f"row * {slope}", offset) if slope else str(offset)
        return f"{self.constant(role, narrowed(values)).text}[{plus('row', -start)}]"

    def error(self, message: str) -> str:
        """Return the macro of the status with which the run fails."""
        self.source.errors.setdefault(message, len(self.source.errors) + 1)
        return error_macro(self.prefix, message)

    def call(
        self,
        template: str,
        arguments: Mapping[str, Argument | int],
        *,
        when: str = "",
        fails: str = "",
        work: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        """Call the kernel of `templates/TEMPLATE.c.jinja`, which sees the arguments by name.

        An int is a constant of the kernel, unless the target is small. The template also gets the
        options. It must return nonzero to fail with the message `fails`, if there is one.
        """
        body = render(f"{template}.c", source=self.source, **options)
        used = words(body)
        passed = {k: v for k, v in arguments.items() if isinstance(v, Argument) and k in used}
        shape = {k: int(v) for k, v in arguments.items() if not isinstance(v, Argument)}
        numbers: dict[str, object] = {k: v for k, v in shape.items() if k in used}
        if self.target.small and numbers:
            passed["shape"] = self.constant("shape", np.array(list(numbers.values()), np.int32))
            numbers = {name: f"shape[{index}]" for index, name in enumerate(numbers)}
        note, end, statements = body.partition("*/\n")
        declared = [f"{name} = {value}" for name, value in numbers.items()]
        for start in range(0, len(declared), 4):
            end += f"const int {', '.join(declared[start : start + 4])};\n"
        function = self.source.function(
            template.rpartition("/")[2],
            f"KERNEL {'int' if fails else 'void'}",
            [f"{v.type}{' ' * (v.type[-1] != '*')}{name}" for name, v in passed.items()],
            note + end + statements,
        )
        self.invoke(KernelCall(function, template, work or {}), passed.values(), when, fails)

    def invoke(
        self, call: KernelCall, arguments: Iterable[Argument], when: str = "", fails: str = ""
    ) -> None:
        """Call a kernel that is defined already."""
        self.calls.append(call)
        text = f"{call.function}({', '.join(argument.text for argument in arguments)})"
        conditions = " && ".join(filter(None, [when, fails and text]))
        statement = f"return {self.error(fails)};" if fails else f"{text};"
        self.lines.append(f"if ({conditions})\n  {statement}" if conditions else statement)

    def _view(self, operand: COperand, row: int, qualifier: str) -> Rows:
        size, name = row or operand.size, operand.name.upper()
        if operand.values is not None:
            name = self.source.constant(operand.name, operand.values)
        elif size < operand.size:
            name += f"_BY_{size}"
        self.views.append(Rows(operand, size, name, f"{qualifier}{c_type(operand.dtype)} *"))
        return self.views[-1]

    def _access(self, accesses: list[Access], rows: Rows, first: ArrayLike, end: ArrayLike) -> None:
        if (storage := rows.operand.storage) and storage.nbytes:
            bounds = np.zeros((2, self.loop.iterations), np.int64)
            bounds[0], bounds[1] = first, end
            row_bytes = rows.size * rows.operand.dtype.itemsize
            accesses.append(Access(storage, row_bytes, *bounds.clip(0, rows.count)))
            self.loop.is_barrier |= storage.initial is not None


def private_operand(name: str, values: Array, *, is_state: bool = False) -> COperand:
    """Return an operand in the arena that is no tensor of the model, with the values' shape."""
    tensor = Tensor(-1, name, values.shape, values.dtype.name)
    initial = values.tobytes() if is_state else None
    return COperand(name, tensor, Storage(name, values.nbytes, values.itemsize, initial=initial))


def error_macro(prefix: str, message: str) -> str:
    return f"{prefix}_ERROR_{identifier(message)}".upper()


Emitter = Callable[[Any, Layer], None]
E = TypeVar("E", bound=Emitter)

EMITTERS: dict[tuple[type[Primitive], Core | None], list[Emitter]] = defaultdict(list)


def emits(primitive: type[Primitive], *cores: Core) -> Callable[[E], E]:
    """Register an emitter for some cores, or else as the general one that serves all.

    One for a core is tried first, and raises `NotCompiled` to leave the layer to the next.
    """

    def register(emitter: E) -> E:
        keys: Sequence[Core | None] = cores or [None]
        for core in keys:
            EMITTERS[primitive, core].append(emitter)
        return emitter

    return register
