"""QUANTIZE, DEQUANTIZE and CAST."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.fixed_point import INT32_MIN, wrap_int32
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.ops.common.affine import Affine, affine
from microtwin.interpreter.ops.common.elementwise import (
    ElementMap,
    Formula,
    computes,
    element_map,
    integer_map,
    through_reals,
)
from microtwin.interpreter.ops.common.scale_quirks import checked_multiplier, largest_steps
from microtwin.interpreter.ops.common.weight_quirks import report_first_scale
from microtwin.schema import Array, Op, is_per_channel

_OVERFLOWING_SCALE = 2.0**-27
_PER_TENSOR = "Convert the whole model to integers, so that only weights have a scale per channel"


@dataclass(frozen=True, slots=True, eq=False)
class Quantize:
    """From float32."""

    target: Affine

    def execute(self, io: Operands) -> None:
        steps, zero_point = self.target.steps(io.inputs[0]), self.target.zero_point
        fits = np.abs(steps) < 2.0**31
        if not fits.all():
            # In the wheel these become -2^31, which a negative zero point wraps to the top.
            steps = wrap_int32(np.where(fits, steps, INT32_MIN).astype(np.int64) + zero_point)
            steps = steps - zero_point
        bounds = np.iinfo(io.output.dtype)
        io.output[...] = np.minimum(np.maximum(steps + zero_point, bounds.min), bounds.max)


@computes(
    Op.QUANTIZE,
    types=[
        *each("float32 -> T", "int8 int16"),
        *each("int8 -> T", "int8 int16 int32 uint8"),
        *each("int16 -> T", "int8 int16 int32"),
        *each("int32 -> T", "int8 int16"),
        "uint8 -> int8",
    ],
    extra_types=[*each("T -> uint8", "float32 uint8 int16"), "uint8 -> int16"],
    inplace=[0],
)
def configure_quantize(node: Node) -> Quantize | ElementMap | Formula:
    data, output = node.input(0), node.output
    node.set_output_shape(data.shape)
    if is_per_channel(output):
        node.tflm_refuses(
            "quantize-per-channel",
            "has a scale per channel, but TFLM needs one",
            output,
            _PER_TENSOR,
        )
    if data.type == "float32":
        target = affine(node, output)
        if not is_per_channel(output) and target.scale < _OVERFLOWING_SCALE:
            node.tflm_misbehaves(
                "quantize-overflow",
                f"has the scale {target.scale:g}, at which ordinary values overflow 32 bits",
                output,
                LIVE_RANGE,
                doubt="only values far beyond its range do, to other integers on each processor",
            )
        return Quantize(target)
    if is_per_channel(output) and "int32" not in (data.type, output.type):
        return through_reals(node, np.asarray)
    factor = node.quantization(data)[0] / node.quantization(output)[0]
    return integer_map(node, checked_multiplier(node, factor, largest_steps(data)).apply)


@computes(
    Op.DEQUANTIZE,
    types=each("T -> float32", "int8 int16 uint8"),
    extra_types=each("T -> float32", "float16 int4 int32"),
)
def configure_dequantize(node: Node) -> ElementMap | Formula:
    data = node.input(0)
    if data.type == "float16":
        return element_map(node, np.asarray)
    source = affine(node, data)
    if not is_per_channel(data):
        return element_map(node, source.dequantize)
    report_first_scale(node, data, _PER_TENSOR)
    node.set_output_shape(data.shape)
    return Formula(source.dequantize)


_CASTS = "float32|int8|int16|int32|uint32|bool"
_MORE_CASTS = f"{_CASTS}|uint8|uint16|int64|float16|float64"


@computes(
    Op.CAST,
    types=[f"{_CASTS} -> {_CASTS}"],
    extra_types=[f"{_MORE_CASTS} -> {_MORE_CASTS}"],
    inplace=[0],
)
def configure_cast(node: Node) -> ElementMap:
    """Scales are ignored. Integers wrap around."""
    dtype = node.output.dtype
    if node.input(0).dtype.kind == "f" and dtype.kind in "iu":
        return element_map(node, partial(_truncate, dtype.name))
    return element_map(node, lambda values: values.astype(dtype))


def _truncate(dtype: str, reals: Array) -> Array:
    """Toward zero, saturating; NaN gives 0."""
    bounds, wide = np.iinfo(dtype), np.nan_to_num(reals.astype(np.float64))
    whole = np.clip(wide, bounds.min, bounds.max).astype(dtype)
    return np.where(wide >= bounds.max, bounds.max, whole)  # float64 rounds int64's largest up.
