"""Configuring the requantisation that ends most kernels, with its fused activation."""

from math import copysign

import numpy as np

from microtwin.interpreter.core.advice import LIVE_RANGE, OWN_LAYER
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import Multiplier, Requantization
from microtwin.schema import Activation, Tensor, integer_range

_FLOAT_MAX = float(np.finfo(np.float32).max)  # TFLM clamps infinities to this.
_REAL_RANGES: dict[int, tuple[float | None, float | None]] = {
    Activation.NONE: (None, None),
    Activation.RELU: (0.0, None),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
_SATURATES_INT16 = 2.0**17


def fused_activation(node: Node) -> int:
    return int(node.options.get("fused_activation_function", Activation.NONE))


def output_requantization(
    node: Node,
    multiplier: Multiplier | None = None,
    activation: int | None = None,
    output: Tensor | None = None,
) -> Requantization:
    """Return the requantisation, by default to the first output with the fused activation.

    Without a multiplier it only clamps.
    """
    output = output or node.output
    activation = fused_activation(node) if activation is None else activation
    if activation not in _REAL_RANGES:
        message = f"has the fused activation {activation}, which TFLM silently ignores"
        raise node.error(message, fix=OWN_LAYER, cause=Cause.OPTIONS)
    low, high = _REAL_RANGES[activation]
    if output.dtype.kind == "f":
        return Requantization(
            -_FLOAT_MAX if low is None else low, _FLOAT_MAX if high is None else high
        )
    least, most = integer_range(output.dtype)
    plain = multiplier is None and (output.quantization is None or output.dtype.itemsize > 2)
    scale, zero_point = (1.0, 0) if plain else node.quantization(output)

    if high is not None and not plain and np.float32(high) / np.float32(scale) > 2**31:
        message = f"has the scale {scale:g}, at which TFLM cannot hold its activation's bound"
        node.tflm_misbehaves("activation-bound", message, output, LIVE_RANGE)

    def quantized(real: float | None, default: int) -> int:
        if real is None:
            return default
        steps = float(np.float32(real) / np.float32(scale)) + copysign(0.5, real)
        return zero_point + int(min(max(steps, least - zero_point), most - zero_point))

    return Requantization(quantized(low, least), quantized(high, most), multiplier, zero_point)


def sum_requantization(node: Node, factor: float) -> tuple[Requantization, int | None]:
    """Return a sum's requantisation and, for a factor that TFLM cannot take, a bound to clamp the
    sums to first so that they do not overflow in it."""
    multiplier = node.arithmetic.multiplier(min(factor, _SATURATES_INT16))
    stage = output_requantization(node, multiplier)
    if int(multiplier.shift) <= 0:
        return stage, None
    message = "has a scale so far below the inputs' that TFLM aborts"
    node.tflm_refuses("sum-output-scale", message, node.output, LIVE_RANGE)
    return stage, 1 << (30 - int(multiplier.shift))
