"""Emitters that combine the elements along axes."""

from collections import Counter
from math import prod

from microtwin.codegen import nests
from microtwin.codegen.expressions import Printer, combine, declaration, repeated, typed_literal
from microtwin.codegen.layer import Argument, Layer, emits
from microtwin.codegen.nests import Dimension, Nest
from microtwin.interpreter.core.primitives import CumulativeSum, Expr, Reduce

_ARRAYS = "input", "output"


def _statements(layer: Layer, expression: Expr, argument: str) -> tuple[str, str, Counter[str]]:
    """Return the statements for a function of one value, C for its result, and their work."""
    printer = Printer(layer.source, expression, lambda _: argument)
    result = printer.text(expression)
    return printer.block(""), result, printer.work


def _is_reduced(dimension: Dimension) -> bool:
    return not dimension.strides[1]


@emits(Reduce)
def emit_reduce(primitive: Reduce, layer: Layer) -> None:
    """If rows are reduced, each is added to running totals, so that the input is never whole."""
    data, output, dtype = layer.input(0), layer.output, primitive.term.dtype
    shape, finds_index = data.tensor.shape, primitive.operation.startswith("arg")
    kept_shape = tuple(1 if axis in primitive.axes else n for axis, n in enumerate(shape))
    dimensions = nests.broadcast(shape, [shape, kept_shape])
    outer, inner = nests.split(dimensions, data.row if data.size else 2**62)
    while any(map(_is_reduced, outer)):
        totals = nests.count([d for d in inner if not _is_reduced(d)]) * dtype.itemsize
        in_order = not any(map(_is_reduced, outer[:-1]))
        if in_order and not finds_index and totals < data.tensor.nbytes:
            break
        inner.insert(0, outer.pop())
    every = nests.count(list(filter(_is_reduced, outer)))
    rows = layer.repeat(nests.count(outer))
    is_short = primitive.operation == "sum" and not layer.target.small
    kept = Nest([d for d in inner if not _is_reduced(d)], _ARRAYS)
    along = Nest(list(filter(_is_reduced, inner)), _ARRAYS, "j", unrolls=is_short)
    count = output.size * every // len(rows)
    arguments: dict[str, Argument | int] = {
        "input": layer.read(data, nests.count(inner), rows).at(),
        "output": layer.write(output, count, every=every).at(
            f"row / {every}" if every > 1 else "row"
        ),
    }
    if every > 1:
        arguments["totals"] = layer.accumulator(dtype, count)
        arguments["is_first"] = Argument("int", f"row % {every} == 0")
        arguments["is_last"] = Argument("int", f"row % {every} == {every - 1}")
    before_term, term, each_term = _statements(layer, primitive.term, kept.element("input", along))
    before_result, result, each_result = _statements(
        layer, primitive.result, "best" if finds_index else "total"
    )
    layer.call(
        "position" if finds_index else "reduce",
        {**arguments, **kept.shape, **along.shape},
        work={
            **repeated(each_term, nests.count(inner)) + repeated(each_result, count // every),
            "float operation" if dtype.kind == "f" else "int32 operation": nests.count(inner),
            "element": nests.count(inner),
            "turn": nests.count(inner) // along.unrolled,
            "total": count,
        },
        kept=kept,
        along=along,
        dtype=dtype,
        operation=primitive.operation,
        accumulates=every > 1,
        initial=typed_literal(primitive.initial, dtype) if not finds_index else None,
        step=before_term
        + (term if finds_index else combine(primitive.operation, "total", term, dtype)),
        finish=f"{before_result}{kept.element('output')} = {result};",
    )


@emits(CumulativeSum)
def emit_cumulative_sum(primitive: CumulativeSum, layer: Layer) -> None:
    data, dtype = layer.input(0), primitive.term.dtype
    length, *others = data.tensor.shape[primitive.axis :]
    row = length * prod(others)
    rows = layer.repeat(data.size // row)
    before_term, term, each_term = _statements(layer, primitive.term, "input[at]")
    before_result, result, each_result = _statements(layer, primitive.result, "total")
    steps = (
        before_term + combine("sum", "total", term, dtype),
        f"{before_result}output[at] = {result};",
    )
    arguments = {
        "input": layer.read(data, row, rows).at(),
        "output": layer.write(layer.output, row).at(),
    }
    layer.call(
        "cumulative_sum",
        {**arguments, "length": length, "stride": prod(others)},
        start=declaration("total", dtype, 0),
        steps=steps[::-1] if primitive.exclusive else steps,
        work=repeated(each_term + each_result + Counter(element=1), row),
        reverse=primitive.reverse,
    )
