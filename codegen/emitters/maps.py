"""Emitters for functions of single elements."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from microtwin.codegen import nests
from microtwin.codegen.expressions import Printer, combine, declaration, repeated
from microtwin.codegen.layer import Argument, COperand, Layer, emits
from microtwin.codegen.nests import Dimension, Nest
from microtwin.interpreter.core.primitives import Expr, Map, Normalize
from microtwin.schema import Shape, Tensor

_CHEAPER_THAN_A_TABLE = 12
"""The operations in a formula that is not worth 256 results of several bytes each."""
_WORTH_UNROLLING = 20
"""The most operations in a formula beside which its loop still counts."""


class Leaves:
    """The inputs and constant arrays that expressions read, as a kernel's arrays."""

    def __init__(self, layer: Layer, shapes: Sequence[Shape], *expressions: Expr) -> None:
        self._layer = layer
        self.operands: dict[str, COperand] = {}
        self.shapes: list[Shape] = []
        self.names: dict[Expr, str] = {}
        for node in (node for expression in expressions for node in expression.nodes()):
            if node.operation == "input":
                name, operand, shape = (
                    f"input{node.value}",
                    layer.input(node.value),
                    shapes[node.value],
                )
            elif node.operation == "array":
                name, shape = self.names.get(node, f"factors{len(self.operands)}"), node.value.shape
                tensor = Tensor(-1, name, shape, node.dtype.name)
                operand = COperand(f"{layer.stem}_{name}", tensor, None, node.value)
            else:
                continue
            self.names[node] = name
            if name not in self.operands:
                self.operands[name] = operand
                self.shapes.append(shape)

    @property
    def row(self) -> int:
        """The length of the largest input's rows, or of the output's if that input is repeated."""
        found, output = [x for x in self.operands.values() if x.storage], self._layer.output
        largest = max(found, key=lambda x: x.size, default=output)
        return largest.row if largest.size >= output.size else output.row

    def arguments(self, outer: list[Dimension], inner: list[Dimension]) -> dict[str, Argument]:
        """Make an iteration of each step of the outer loops, and return its arrays."""
        layer = self._layer
        layer.repeat(nests.count(outer))
        arguments = {
            name: nests.read_spans(layer, x, nests.offsets(outer, index), nests.span(inner, index))
            for index, (name, x) in enumerate(self.operands.items())
        }
        return arguments | {"output": layer.write(layer.output, nests.count(inner)).at()}


@emits(Map)
def emit_map(primitive: Map, layer: Layer) -> None:
    expression, failure = primitive.expression, primitive.failure
    shape = np.broadcast_shapes(*primitive.shapes)
    leaves = Leaves(layer, primitive.shapes, expression, *([failure.condition] if failure else []))
    outer, inner = nests.split(nests.broadcast(shape, [*leaves.shapes, shape]), leaves.row)
    arguments = leaves.arguments(outer, inner)
    table, count = primitive.table, nests.count(inner)
    is_dear = expression.dtype.itemsize == 1 or len(expression.nodes()) > _CHEAPER_THAN_A_TABLE
    if table is not None and is_dear and not failure:
        nest = Nest([Dimension(count, ())], (), unrolls=not layer.target.small)
        arguments["table"] = layer.constant("table", table)
        turns = {"element": count, "turn": count // nest.unrolled}
        layer.call("table", {**arguments, **nest.shape}, work=turns, nest=nest)
        return
    is_short = len(expression.nodes()) <= _WORTH_UNROLLING and not layer.target.small
    nest = Nest(inner, list(arguments), unrolls=is_short)
    printer = Printer(layer.source, expression, lambda leaf: nest.element(leaves.names[leaf]))
    if failure:
        printer.lines.append(f"if ({printer.text(failure.condition)}) return 1;")
    body = nest.around(printer.block(f"{nest.element('output')} = {printer.text(expression)};"))
    fails = failure.message if failure else ""
    work = repeated({"element": 1, **printer.work}, count) + Counter(turn=count // nest.unrolled)
    layer.call(
        "map", {**arguments, **nest.shape}, work=work, fails=fails, body=body, can_fail=bool(fails)
    )


@emits(Normalize)
def emit_normalize(primitive: Normalize, layer: Layer) -> None:
    expression, shape = primitive.expression, primitive.shapes[0]
    leaves, axis = Leaves(layer, primitive.shapes, expression), primitive.axis % len(shape)
    dimensions = nests.broadcast(shape, [*leaves.shapes, shape])
    outer, before = nests.split(dimensions[:axis], leaves.row // nests.count(dimensions[axis:]))
    arguments = leaves.arguments(outer, [*before, *dimensions[axis:]])
    kept = Nest(nests.merged([*before, *dimensions[axis + 1 :]]), list(arguments))
    along = Nest([dimensions[axis]], list(arguments), "j")

    printer = Printer(layer.source, expression, lambda x: kept.element(leaves.names[x], along))
    varying: set[Expr] = set(leaves.names)
    each: Counter[str] = Counter(element=1)
    for number, node in enumerate(expression.nodes()):
        if node.operation in ("sum", "largest"):
            body, total = printer.nested(varying), f"{node.operation}{number}"
            kind = "sum" if node.operation == "sum" else "max"
            step = combine(kind, total, body.text(node.operands[0]), node.dtype)
            start = (
                0
                if kind == "sum"
                else -np.inf
                if node.dtype.kind == "f"
                else np.iinfo(node.dtype).min
            )
            printer.lines.append(declaration(total, node.dtype, start))
            printer.lines.append(along.around(body.block(step)))
            printer.define(node, total)
            each += body.work + Counter(element=1)
        elif varying.intersection(node.operands):
            varying.add(node)
    body = printer.nested(varying)
    last = along.around(body.block(f"{kept.element('output', along)} = {body.text(expression)};"))
    constants = kept.shape | along.shape
    work = repeated(each + body.work, dimensions[axis].extent) + printer.work
    work = repeated(work, nests.count([*before, *dimensions[axis + 1 :]]))
    layer.call(
        "normalize", {**arguments, **constants}, work=work, body=kept.around(printer.block(last))
    )
