"""Configuring the requantisation that ends most kernels, with its fused activation."""

from math import copysign, inf, isfinite

import numpy as np

from microtwin.interpreter.core import Cause, Node, advice
from microtwin.interpreter.core.primitives import Multiplier, Requantization
from microtwin.schema import Activation, Tensor, integer_range

_FLOAT_MAX = float(np.finfo(np.float32).max)  # TFLM clamps infinities to this.
_REAL_RANGES: dict[int, tuple[float, float]] = {
    Activation.NONE: (-inf, inf),
    Activation.RELU: (0.0, inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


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
        raise node.error(message, fix=advice.OWN_LAYER, cause=Cause.OPTIONS)
    low, high = _REAL_RANGES[activation]
    if output.dtype.kind == "f":
        return Requantization(max(low, -_FLOAT_MAX), min(high, _FLOAT_MAX))
    least, most = integer_range(output.dtype)
    plain = multiplier is None and (output.quantization is None or output.dtype.itemsize > 2)
    scale, zero_point = (1.0, 0) if plain else node.quantization(output)
    if high < inf and not plain and np.float32(high) / np.float32(scale) > 2**31:
        message = f"has the scale {scale:g}, at which TFLM cannot hold its activation's bound"
        node.tflm_misbehaves("activation-bound", message, output, advice.LIVE_RANGE)

    def quantized(real: float) -> int:
        if real and isfinite(real):
            real = float(np.float32(real) / np.float32(scale)) + copysign(0.5, real)
        return zero_point + int(min(max(real, least - zero_point), most - zero_point))

    return Requantization(quantized(low), quantized(high), multiplier, zero_point)
