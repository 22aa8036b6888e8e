"""ADD, SUB and MUL of 8-bit tensors, by a cheaper formula that is proved to give the same."""

from dataclasses import astuple
from math import prod

import numpy as np

from microtwin.codegen.emitters.maps import emit_map
from microtwin.codegen.layer import Layer, NotCompiled, emits
from microtwin.codegen.rescaling import bounded, fit_line, fit_plane
from microtwin.interpreter.core.primitives import INT32, INT64, Expr, Map, QuantizedBinary, operand
from microtwin.schema import integer_range


@emits(QuantizedBinary)
def emit_binary(primitive: QuantizedBinary, layer: Layer) -> None:
    stage, types = primitive.requantization, primitive.expression.inputs()
    if [x.itemsize for x in (*types.values(), layer.output.dtype)] != [1, 1, 1]:
        raise NotCompiled("is not of 8 bits")
    a, b = (operand(position, types[position]) for position in (0, 1))
    if plane := fit_plane(primitive):
        first, second = plane.slopes
        value = a.to(INT32) * first + plane.offset + b.to(INT32) * second >> plane.shift
    elif primitive.operation == "multiply":
        value = _product(primitive, a, b)
    else:
        raise NotCompiled("fits no plane")
    expression = value.clamp(stage.low, stage.high).to(layer.output.dtype)
    emit_map(Map(expression, primitive.shapes), layer)


def _product(primitive: QuantizedBinary, a: Expr, b: Expr) -> Expr:
    """Return the output before its clamp, which then is one saturating instruction."""
    stage, (first, second) = primitive.requantization, primitive.scalings
    multiplier, total = stage.multiplier, first.apply(a) * second.apply(b)
    if not multiplier or first.multiplier or second.multiplier or multiplier.shift >= 0:
        raise NotCompiled("has an unusual multiplier")
    reach = prod(
        max(abs(end - scaling.zero_point) for end in integer_range(x.dtype))
        for x, scaling in zip((a, b), primitive.scalings, strict=True)
    )
    sums = bounded(stage, np.empty((1, 0), np.int8), 0, -reach, reach)
    if sums.low == sums.high:
        raise NotCompiled("is constant")
    if line := fit_line(sums):
        start, slope, offset, shift = (int(x[0]) for x in astuple(line))
        return ((total + start).to(INT64) * slope >> 32).to(INT32) + offset >> shift
    return total.rescale(multiplier) + stage.zero_point
