"""Nests of loops over strided elements, and how an emitter divides them among rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from textwrap import indent

import numpy as np

from microtwin.codegen.layer import Argument, COperand, Layer
from microtwin.schema import Array, Shape


@dataclass(frozen=True, slots=True)
class Dimension:
    """One loop, with the distance that a step of it moves in each of several arrays."""

    extent: int
    strides: tuple[int, ...]


def broadcast(shape: Shape, views: Sequence[Shape]) -> list[Dimension]:
    """Return the loops over a shape, with strides for arrays that broadcast to it."""
    padded = [((1,) * len(shape) + view)[len(view) :] for view in views]
    return [
        Dimension(extent, tuple(prod(view[axis + 1 :]) * (view[axis] > 1) for view in padded))
        for axis, extent in enumerate(shape)
    ]


def merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Return as few loops as visit the same elements in the same order."""
    result: list[Dimension] = []
    for inner in (dimension for dimension in dimensions if dimension.extent != 1):
        if result and result[-1].strides == tuple(s * inner.extent for s in inner.strides):
            result[-1] = Dimension(result[-1].extent * inner.extent, inner.strides)
        else:
            result.append(inner)
    return result


def cut(dimension: Dimension, extent: int) -> tuple[Dimension, Dimension]:
    """Return an outer and an inner loop in place of one. The inner has this extent."""
    strides = tuple(stride * extent for stride in dimension.strides)
    return Dimension(dimension.extent // extent, strides), Dimension(extent, dimension.strides)


def split(dimensions: Sequence[Dimension], row: int) -> tuple[list[Dimension], list[Dimension]]:
    """Return the loops over rows and those within a row, which has `row` elements or more."""
    outer, inner = merged(dimensions), list[Dimension]()
    while outer and (size := count(inner)) < row:
        last = outer.pop()
        if row % size == 0 and last.extent % (row // size) == 0:
            rest, last = cut(last, row // size)
            outer += merged([rest])
        inner.insert(0, last)
    return outer, inner


def count(dimensions: Sequence[Dimension]) -> int:
    return prod(dimension.extent for dimension in dimensions)


def span(dimensions: Sequence[Dimension], array: int) -> tuple[int, int]:
    """Return the lowest offset that the loops reach in one of the arrays, and the end."""
    reaches = [(d.extent - 1) * d.strides[array] for d in dimensions]
    return sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + 1


def offsets(dimensions: Sequence[Dimension], array: int) -> Array:
    """Return every offset that the loops reach in one of the arrays, in order."""
    result = np.zeros(1, np.int64)
    for dimension in dimensions:
        result = np.add.outer(
            result, np.arange(dimension.extent) * dimension.strides[array]
        ).ravel()
    return result


def read_spans(
    layer: Layer, operand: COperand, starts: Array, reach: tuple[int, int], first: int = 0
) -> Argument:
    """Return the address of element `starts[i]` in iteration `first + i`, and declare the rows
    that hold `reach` around it. Other iterations read nothing."""
    size, own = operand.size, operand.row
    shape = operand.tensor.shape
    multiples = (own * k for k in range(2, min(size // own, 16) + 1))
    trailing = (prod(shape[axis:]) for axis in range(len(shape)))
    fitting = [
        row
        for row in sorted({own, size, *multiples, *trailing}, key=lambda row: (row != own, row))
        if size % row == 0
        and np.array_equal((starts + reach[0]) // row, (starts + reach[1] - 1) // row)
    ]
    row = next((row for row in fitting if row <= own and np.ptp(starts % row) == 0), fitting[0])
    row = row if operand.storage else size
    bounds = np.zeros((2, layer.loop.iterations), np.int64)
    bounds[:, first : first + len(starts)] = starts // row, starts // row + 1
    rows = layer.read(operand, row, *bounds)
    within = layer.by_row("offsets", starts % row, first)
    return rows.at(layer.by_row("rows", starts // row, first)) + within


class Nest:
    """C for a nest of loops. Its extents and strides become constants of the kernel."""

    def __init__(
        self,
        dimensions: Sequence[Dimension],
        arrays: Sequence[str],
        variables: str = "i",
        unrolls: bool = False,
    ) -> None:
        """If it `unrolls`, the innermost loop repeats its body, as often as divides its extent."""
        extent = dimensions[-1].extent if dimensions and unrolls else 1
        self.unrolled = next(factor for factor in (4, 3, 2, 1) if extent % factor == 0)
        self.shape: dict[str, int] = {}
        self._variables = []
        self._terms: dict[str, list[str]] = {name: [] for name in arrays}
        for level, dimension in enumerate(dimensions):
            variable = f"{variables}{level}" if len(dimensions) > 1 else variables
            self.shape[f"{variable}_count"] = dimension.extent
            self._variables.append(variable)
            for name, stride in zip(arrays, dimension.strides, strict=True):
                if stride not in (0, 1):
                    self.shape[f"{name}_{variable}"] = stride
                if stride:
                    self._terms[name].append(variable + f" * {name}_{variable}" * (stride != 1))

    def element(self, array: str, *others: "Nest") -> str:
        """Return C for an array's element, within this nest and any others."""
        terms = [term for nest in (self, *others) for term in nest._terms[array]]
        return f"{array}[{' + '.join(terms) or 0}]"

    def around(self, body: str) -> str:
        def block(lines: str) -> str:
            return f"{{\n{indent(lines, '  ')}\n}}"

        if self.unrolled > 1:
            step = block(body) if "\n" in body else body
            body = f"\n++{self._variables[-1]};\n".join([step] * self.unrolled)
        for i in reversed(self._variables):
            body = f"for (int {i} = 0; {i} < {i}_count; ++{i}) {block(body)}"
        return body if self._variables else block(body)
