"""What a kernel does for one layer, as counts of its loops' iterations.

An instruction formula is a sum of products of these counts. A library states which counts nest,
and `bench/fitting` finds the products that matter and their coefficients.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import TypedDict

from microtwin.interpreter import Axis, Node, Trait, traits_of
from microtwin.schema import Activation, Op, Tensor

Counts = Mapping[str, int]
Nest = tuple[Counts, ...]
"""Loops within loops. A term multiplies at most one count of each."""

CALL = "call"
"""The term that multiplies no counts."""
TIMES = " * "

_BLIND_TO_TYPES = {
    *(Op.RESHAPE, Op.SQUEEZE, Op.BROADCAST_TO, Op.SHAPE, Op.READ_VARIABLE, Op.ASSIGN_VARIABLE),
    *(Op.VAR_HANDLE, Op.IF, Op.WHILE, Op.CALL_ONCE),
}
"""TFLM has one kernel for all types of each."""
_NAMED_BY_SECOND = Op.SELECT_V2, Op.FILL, Op.EMBEDDING_LOOKUP, Op.ASSIGN_VARIABLE
_RECTIFIERS = Activation.RELU, Activation.RELU6


@dataclass(frozen=True, slots=True)
class Work:
    nests: tuple[Nest, ...]
    path: str = ""
    """Which of the operator's kernels for these types runs, if it has several."""
    slow: str | None = None
    """Why the layer misses a faster kernel, and what would reach it."""
    rough: str | None = None
    """Why the counts may be far off."""

    def counts(self) -> dict[str, int]:
        return {name: n for nest in self.nests for loop in nest for name, n in loop.items()}


def term_value(term: str, counts: Counts) -> int:
    return 1 if term == CALL else prod(counts.get(name, 0) for name in term.split(TIMES))


class FittedFormula(TypedDict):
    terms: dict[str, float]
    error: float
    """The relative error that nine in ten layers stayed within, when left out of the fit."""


@dataclass(frozen=True, slots=True)
class Formulas:
    """How many instructions a library's kernels take."""

    work: Callable[[Node], Work]
    table: Path
    """JSON: a `FittedFormula` for each kernel on each core that was measured."""

    def find(self, core: str, kernel: str) -> FittedFormula | None:
        return _read_table(self.table).get(core, {}).get(kernel)


@cache
def _read_table(path: Path) -> Mapping[str, Mapping[str, FittedFormula]]:
    table: Mapping[str, Mapping[str, FittedFormula]] = json.loads(path.read_bytes())
    return table


@dataclass(frozen=True, slots=True)
class Cycles:
    """One layer's cost, from a library whose formula gives cycles and no instructions."""

    path: str
    count: float | None
    """The cycles, or None where the formula has no basis."""
    flash_bytes: int
    """The bytes that it reads from flash because the cache cannot hold it."""
    slow: str | None = None


@dataclass(frozen=True, slots=True)
class CycleFormula:
    """A library's formula for cycles, and how far from it the published times of a chip lie."""

    cost: Callable[[Node, int], Cycles]
    """Estimates any operator, given the bytes of all the model's weights."""
    basis: str
    guess: str | None
    ratios: tuple[float, float]
    """The least and the most of the formula's time that a run took."""
    cache_bytes: int
    flash_nanoseconds: float
    spread: float
    call_milliseconds: float


def stored_bytes(node: Node) -> int:
    """Return the bytes of the node's weights and other constants."""
    return sum(len(tensor.data) for tensor in node.inputs if tensor.data is not None)


def data_of(node: Node) -> Tensor | None:
    """Return the operand whose type names the kernel. Calibrations store those names."""
    second = node.operator.opcode in _NAMED_BY_SECOND
    return node.optional_input(1 if second else next(iter(node.data_positions), 0))


def kernel_name(node: Node, path: str) -> str:
    """Return a name such as "CONV_2D int8 1x1", under which formulas and times are stored."""
    operands = () if node.operator.opcode in _BLIND_TO_TYPES else (data_of(node), *node.outputs[:1])
    types = dict.fromkeys(tensor.type for tensor in operands if tensor)
    return " ".join(filter(None, (node.name, " to ".join(types), path)))


def words(*parts: object) -> str:
    """Join the parts of a kernel's name that apply."""
    return ", ".join(str(part) for part in parts if part)


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def copies(pieces: Iterable[tuple[int, int]], starts_aligned: bool = True) -> Counts:
    """Count memcpy's blocks, words and bytes for calls given as (how many, bytes of each)."""
    pieces = list(pieces)
    aligned = sum(count for count, _ in pieces) == 1 or all(size % 4 == 0 for _, size in pieces)
    total = sum(count * size for count, size in pieces)
    return {
        "copies": sum(count for count, _ in pieces),
        "bytes": total,
        "unaligned bytes": 0 if aligned and starts_aligned else total,
        "spare words": sum(count * (size % 16 // 4) for count, size in pieces),
        "spare bytes": sum(count * (size % 4) for count, size in pieces),
        "short copies": sum(count for count, size in pieces if size < 16),
        "long copies": sum(count for count, size in pieces if size >= 16),
    }


def axis_loops(shape: tuple[int, ...], whose: str) -> Counts:
    """Count the iterations of a kernel that has a loop for each axis."""
    names = "elements", "rows", "planes", "volumes"
    return {f"{whose} {name}": prod(shape[: -depth or None]) for depth, name in enumerate(names)}


def taps_inside(axis: Axis) -> int:
    """Count the kernel positions that read no padding, over all outputs."""
    return sum(outputs.stop - outputs.start for _, outputs, _ in axis.overlaps())


def window_loops(node: Node) -> Counts:
    """Count the iterations of a convolution or a pool, over all batches."""
    rows, columns = node.window.rows, node.window.columns
    batches = node.output.shape[0]
    pixels = batches * rows.output * columns.output
    inside = batches * taps_inside(rows) * taps_inside(columns)
    return {
        "pixels": pixels,
        "lines": batches * rows.output,
        "tap rows": pixels * rows.kernel_size,
        "tap rows inside": batches * taps_inside(rows) * columns.output,
        "taps": pixels * rows.kernel_size * columns.kernel_size,
        "taps inside": inside,
        "taps outside": pixels * rows.kernel_size * columns.kernel_size - inside,
    }


def sparsity(node: Node) -> Counts:
    """Count 1 if a float input is dense. Software floats are quicker on a RELU's zeros."""
    data = data_of(node)
    if data is None or data.type != "float32":
        return {}
    subgraph = node.graph.model.subgraphs[node.subgraph]
    writer = subgraph.writer(data.index)
    while writer:
        activation = writer.options.get("fused_activation_function")
        if writer.opcode in (Op.RELU, Op.RELU6) or activation in _RECTIFIERS:
            return {"dense": 0}
        moves = Trait.MOVES_DATA in traits_of(writer.opcode) or writer.opcode == Op.MAX_POOL_2D
        writer = subgraph.writer(writer.inputs[0]) if moves and writer.inputs else None
    return {"dense": 1}
