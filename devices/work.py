"""What a kernel does for one layer, as counts of its loops' turns.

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

from microtwin.interpreter import Axis, Node
from microtwin.schema import Activation, Tensor

Counts = Mapping[str, int]
Nest = tuple[Counts, ...]
"""Loops within loops. A term multiplies at most one count of each."""

CALL = "call"
"""The term that multiplies no counts."""
TIMES = " * "

_DATA_POSITIONS = {"TRANSPOSE_CONV": 2} | dict.fromkeys(
    ("SPLIT", "SELECT_V2", "FILL", "EMBEDDING_LOOKUP", "ASSIGN_VARIABLE"), 1
)
_BLIND_TO_TYPES = {
    *("RESHAPE", "SQUEEZE", "BROADCAST_TO", "SHAPE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
    *("VAR_HANDLE", "IF", "WHILE", "CALL_ONCE"),
}
_RECTIFIERS = Activation.RELU, Activation.RELU6
_KEEP_ZEROS = "RESHAPE", "MAX_POOL_2D", "PAD", "EXPAND_DIMS", "CONCATENATION"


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


class Formula(TypedDict):
    terms: dict[str, float]
    error: float
    """The relative error that nine in ten layers stayed within, when left out of the fit."""


@dataclass(frozen=True, slots=True)
class Formulas:
    """How many instructions a library's kernels take."""

    work: Callable[[Node], Work]
    table: Path
    """JSON: a `Formula` for each kernel on each core that was measured."""

    def find(self, core: str, kernel: str) -> Formula | None:
        return _read_table(self.table).get(core, {}).get(kernel)


@cache
def _read_table(path: Path) -> Mapping[str, Mapping[str, Formula]]:
    table: Mapping[str, Mapping[str, Formula]] = json.loads(path.read_bytes())
    return table


@dataclass(frozen=True, slots=True)
class Cycles:
    """One layer's cost, from a library whose formula gives cycles and no instructions."""

    path: str
    count: float | None
    """None where the formula has no basis."""
    flash_bytes: int
    """What it reads from flash because the cache cannot hold it."""
    slow: str | None = None


def data_of(node: Node) -> Tensor | None:
    """The operand whose values the operator works on, as opposed to weights, axes and sizes."""
    return node.optional_input(_DATA_POSITIONS.get(node.name, 0))


def kernel_name(node: Node, path: str) -> str:
    """Such as "CONV_2D int8 1x1". Coefficients and calibrations are stored under it."""
    operands = () if node.name in _BLIND_TO_TYPES else (data_of(node), *node.outputs[:1])
    types = dict.fromkeys(tensor.type for tensor in operands if tensor)
    return " ".join(filter(None, (node.name, " to ".join(types), path)))


def words(*parts: object) -> str:
    """A path from those of its parts that apply."""
    return ", ".join(str(part) for part in parts if part)


def ceil_div(count: int, block: int) -> int:
    return -(-count // block)


def copies(pieces: Iterable[tuple[int, int]], starts_aligned: bool = True) -> Counts:
    """Calls of memcpy, given as (how many, bytes of each). It moves blocks, words, then bytes."""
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


def tap_copy(nbytes: int) -> Counts:
    """One of many calls of memcpy, each for one pixel's channels."""
    return {f"{name} of a tap": count // 2 for name, count in copies([(2, nbytes)]).items()}


def axis_loops(shape: tuple[int, ...], whose: str) -> Counts:
    """The turns of each loop, if there is one for each axis."""
    names = "elements", "rows", "planes", "volumes"
    return {
        f"{whose} {name}": prod(shape[: max(len(shape) - depth, 0)])
        for depth, name in enumerate(names)
    }


def taps_inside(axis: Axis) -> int:
    """The taps that read no padding, summed over the outputs."""
    return sum(outputs.stop - outputs.start for _, outputs, _ in axis.overlaps())


def window_loops(node: Node) -> Counts:
    """Of a convolution or a pool, over all batches."""
    rows, columns = node.params.window.rows, node.params.window.columns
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
    """Software floating point is quicker on zeros, which half of a rectifier's outputs are."""
    data = data_of(node)
    if data is None or data.type != "float32":
        return {}
    tensor = data.index
    operators = node.graph.model.subgraphs[node.subgraph].operators
    for operator in reversed(operators[: node.operator.index]):
        if tensor not in operator.outputs:
            continue
        activation = operator.options.get("fused_activation_function", Activation.NONE)
        if operator.name in ("RELU", "RELU6") or activation in _RECTIFIERS:
            return {"dense": 0}
        if operator.name not in _KEEP_ZEROS or not operator.inputs:
            break
        tensor = operator.inputs[0]
    return {"dense": 1}
