"""Comparisons, logic and selection."""

import operator
from collections.abc import Callable

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import FLOAT64, Expr, InputScaling, Map, where
from microtwin.interpreter.core.registry import Configure, configures
from microtwin.interpreter.core.traits import ALL_DATA, Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.formulas import (
    broadcast_inputs,
    broadcast_shape,
    elements,
    elementwise,
    input_scaling,
    is_scaled,
    make_map,
    scaled_elements,
)
from microtwin.interpreter.ops.common.quirks import report_copied_scale
from microtwin.schema import Op

_OPERATIONS: dict[int, Callable[[Expr, Expr], Expr]] = {
    Op.EQUAL: Expr.equals,
    Op.NOT_EQUAL: Expr.differs,
    Op.GREATER: operator.gt,
    Op.GREATER_EQUAL: operator.ge,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
}
_LEFT_SHIFT = 8
_ALL_ALIKE = 2**-14
"""A scale at which the whole of int8 spans four of TFLM's steps."""
_ORDERED = "float32 int8 int32 int64"


def _compares(*opcodes: int, types: str, extra: str) -> Callable[[Configure], Configure]:
    tflm, ours = (each("T, T -> bool", names) for names in (types, extra))
    return configures(
        *opcodes, types=tflm, extra_types=ours, traits=Trait.ELEMENTWISE, roles=ALL_DATA
    )


@_compares(Op.EQUAL, Op.NOT_EQUAL, types=f"{_ORDERED} bool", extra="uint8 int16")
@_compares(Op.GREATER, types=f"{_ORDERED} int16", extra="uint8")
@_compares(Op.GREATER_EQUAL, Op.LESS, Op.LESS_EQUAL, types=_ORDERED, extra="uint8 int16")
def configure_comparison(node: Node) -> Map:
    broadcast_inputs(node)
    operation, tensors = _OPERATIONS[node.operator.opcode], node.inputs
    kind = tensors[0].type
    if kind == "int16" and node.operator.opcode == Op.GREATER:
        message = "TFLM never sets up the scales of an int16 comparison, and returns garbage"
        node.tflm_misbehaves(
            "comparison-int16", message, fix="Dequantise before comparing", cause=Cause.TYPES
        )
    if not any(map(is_scaled, tensors)):
        if kind == "int8":
            node.tflm_refuses(
                "missing-scale", "has no scale, on which TFLM aborts", tensors[0], "Cast to int32"
            )
        return make_map(node, operation(*elements(node)))
    (left, left_zero), (right, right_zero) = map(node.quantization, tensors)
    if kind != "int16" and max(left, right) < 1:
        if kind == "int8" and (finest := min(left, right)) < 2**-_LEFT_SHIFT:
            node.tflm_misbehaves(
                "comparison-small-scale",
                f"has an input with the scale {finest:g}, but TFLM compares in steps of 1/256",
                fix="Scale both inputs up before comparing them",
                doubt=None
                if max(left, right) < _ALL_ALIKE
                else "only close values compare wrongly",
                reproduced=True,
            )
        scalings = [input_scaling(node, t, _LEFT_SHIFT, node.quantization(t)[0]) for t in tensors]
        return make_map(node, operation(*scaled_elements(node, scalings)))
    if kind == "int8":
        message = f"has an input with the scale {max(left, right):g}; TFLM aborts from 1 upward"
        node.tflm_refuses(
            "comparison-large-scale", message, fix="Scale both inputs down before comparing them"
        )
    a, b = scaled_elements(node, [InputScaling(left_zero), InputScaling(right_zero)])
    return make_map(node, operation(a.to(FLOAT64) * left, b.to(FLOAT64) * right))


@elementwise(Op.LOGICAL_AND, Op.LOGICAL_OR, types="bool", arity=2)
def configure_logical(node: Node) -> Map:
    a, b = elements(node)
    return make_map(node, a & b if node.operator.opcode == Op.LOGICAL_AND else a | b)


@elementwise(Op.LOGICAL_NOT, types="bool")
def configure_logical_not(node: Node) -> Map:
    return make_map(node, ~elements(node)[0])


@configures(
    Op.SELECT_V2,
    types=each("bool, T, T -> T", "float32 int8 int16"),
    extra_types=each("bool, T, T -> T", "uint8 int32 int64 bool"),
    inplace=[1, 2],
    traits=Trait.ELEMENTWISE | Trait.KEEPS_SCALE,
    roles=ALL_DATA,
)
def configure_select_v2(node: Node) -> Map:
    """Copy the chosen stored values, whatever their scales."""
    report_copied_scale(node)
    return make_map(node, where(*elements(node)))


@configures(
    Op.SELECT,
    extra_types=each("bool, T, T -> T", "float32 int8 int16 uint8 int32 int64 bool"),
    inplace=[1, 2],
    traits=Trait.KEEPS_SCALE,
    roles=ALL_DATA,
)
def configure_select(node: Node) -> Map:
    """Unlike in SELECT_V2, a condition of rank 1 runs along the first axis."""
    condition, *choices = node.inputs
    shape = broadcast_shape(node, choices)
    if len(shape) > 1 and condition.shape == shape[:1]:
        node.set_output_shape(shape)
        rows = shape[:1] + (1,) * (len(shape) - 1)
        return Map(where(*elements(node)), (rows, *(choice.shape for choice in choices)))
    return configure_select_v2(node)
