"""Between real values and the integers that a model's inputs and outputs store."""

import numpy as np

from microtwin.schema import Tensor
from microtwin.schema.tensor import Array


def is_quantized(tensor: Tensor) -> bool:
    """Some converters give a plain tensor the scale 0."""
    found = tensor.quantization
    if found is None or tensor.dtype.kind not in "iu":
        return False
    if found.per_channel and tensor.shape[found.axis :][:1] != found.scales.shape:
        return False
    return bool(np.all(np.isfinite(found.scales) & (found.scales > 0)))


def integer_range(tensor: Tensor) -> tuple[int, int]:
    if tensor.type in ("bool", "int4"):
        return (0, 1) if tensor.type == "bool" else (-8, 7)
    bounds = np.iinfo(tensor.dtype)
    return bounds.min, bounds.max


def quantize(real: Array, tensor: Tensor) -> tuple[Array, int]:
    """The stored values, and how many were clipped.

    As TFLM's QUANTIZE does, this divides in float32 and rounds ties away from zero.
    """
    scales, zero_points = _parameters(tensor)
    with np.errstate(over="ignore"):
        steps = (real.astype(np.float32) / scales).astype(np.float64)
    rounded = np.trunc(steps + np.copysign(0.5, steps)) + zero_points
    low, high = integer_range(tensor)
    # The largest 64-bit integers have no float64, and would round up and wrap.
    stored = np.clip(rounded, low, min(high, np.nextafter(float(high + 1), 0) // 1))
    return stored.astype(tensor.dtype), int(np.count_nonzero(stored != rounded))


def dequantize(stored: Array, tensor: Tensor) -> Array:
    """The real values of a tensor, or of a stack of them. A plain tensor is returned as it is."""
    if not is_quantized(tensor):
        return stored
    scales, zero_points = _parameters(tensor)
    return np.asarray((stored.astype(np.float64) - zero_points) * scales)


def _parameters(tensor: Tensor) -> tuple[Array, Array]:
    found = tensor.quantization
    assert found is not None
    shape = (-1,) + (1,) * (len(tensor.shape[found.axis :]) - 1) if found.per_channel else ()
    return found.scales.reshape(shape), found.zero_points.reshape(shape)
