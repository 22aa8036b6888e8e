"""Comparisons, logic and selection."""

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import is_quantized
from microtwin.interpreter.ops.common.elementwise import (
    Binary,
    ElementMap,
    Formula,
    InputStage,
    Operation,
    broadcast_inputs,
    broadcast_shape,
    computes,
    element_map,
    input_stage,
)
from microtwin.interpreter.ops.common.scale_quirks import report_copied_scale
from microtwin.schema import Op

_OPERATIONS: dict[int, Operation] = {
    Op.EQUAL: np.equal,
    Op.NOT_EQUAL: np.not_equal,
    Op.GREATER: np.greater,
    Op.GREATER_EQUAL: np.greater_equal,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.LOGICAL_AND: np.logical_and,
    Op.LOGICAL_OR: np.logical_or,
}
_LEFT_SHIFT = 8
_ALL_ALIKE = 2**-14
"""A scale at which the whole of int8 spans four of TFLM's steps."""
_ORDERED = "float32 int8 int32 int64"


def _rows(types: str) -> list[str]:
    return each("T, T -> bool", types)


@computes(Op.LOGICAL_AND, Op.LOGICAL_OR, types=_rows("bool"), inplace=[0, 1])
@computes(Op.EQUAL, Op.NOT_EQUAL, types=_rows(f"{_ORDERED} bool"), extra_types=_rows("uint8 int16"))
@computes(Op.GREATER, types=_rows(f"{_ORDERED} int16"), extra_types=_rows("uint8"))
@computes(
    Op.GREATER_EQUAL,
    Op.LESS,
    Op.LESS_EQUAL,
    types=_rows(_ORDERED),
    extra_types=_rows("uint8 int16"),
)
def configure_comparison(node: Node) -> Binary:
    broadcast_inputs(node)
    operation, tensors = _OPERATIONS[node.operator.opcode], node.inputs
    kind = tensors[0].type
    if kind == "int16" and node.operator.opcode == Op.GREATER:
        message = "TFLM never sets up the scales of an int16 comparison, and returns garbage"
        node.tflm_misbehaves(
            "comparison-int16", message, fix="Dequantise before comparing", cause=Cause.TYPES
        )
    if not any(map(is_quantized, tensors)):
        if kind == "int8":
            node.tflm_refuses(
                "missing-scale", "has no scale, on which TFLM aborts", tensors[0], "Cast to int32"
            )
        return Binary(operation)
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
        stages = [input_stage(node, t, _LEFT_SHIFT, node.quantization(t)[0]) for t in tensors]
        return Binary(operation, None, *stages)
    if kind == "int8":
        message = f"has an input with the scale {max(left, right):g}; TFLM aborts from 1 upward"
        node.tflm_refuses(
            "comparison-large-scale", message, fix="Scale both inputs down before comparing them"
        )
    exact = InputStage(left_zero), InputStage(right_zero)
    return Binary(lambda a, b: operation(a * left, b * right), None, *exact)


@computes(Op.LOGICAL_NOT, types=["bool -> bool"], inplace=[0])
def configure_logical_not(node: Node) -> ElementMap:
    return element_map(node, np.logical_not)


def _choices(types: str) -> list[str]:
    return each("bool, T, T -> T", types)


@computes(
    Op.SELECT_V2,
    types=_choices("float32 int8 int16"),
    extra_types=_choices("uint8 int32 int64 bool"),
    inplace=[1, 2],
    traits=Trait.ELEMENTWISE | Trait.KEEPS_SCALE,
)
def configure_select_v2(node: Node) -> Formula:
    """Copies stored values, whatever their scales."""
    broadcast_inputs(node)
    report_copied_scale(node)
    return Formula(np.where, 3)


@computes(
    Op.SELECT,
    extra_types=_choices("float32 int8 int16 uint8 int32 int64 bool"),
    inplace=[1, 2],
    traits=Trait.KEEPS_SCALE,
)
def configure_select(node: Node) -> Formula:
    """Unlike in SELECT_V2, a condition of rank 1 runs along the first axis."""
    condition, *choices = node.inputs
    shape = broadcast_shape(node, choices)
    if len(shape) > 1 and condition.shape == shape[:1]:
        node.set_output_shape(shape)
        rows = shape[:1] + (1,) * (len(shape) - 1)
        return Formula(lambda chosen, *both: np.asarray(np.where(chosen.reshape(rows), *both)), 3)
    return configure_select_v2(node)
