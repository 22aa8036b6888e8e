"""Between real values and the integers that tensors store: real = scale * (stored - zero point)."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema.arguments import names_wrong_arguments
from microtwin.schema.errors import InputError
from microtwin.schema.tensor import Array, Tensor


def is_quantized(tensor: Tensor) -> bool:
    """Return whether it holds integers with usable scales. Some converters write 0 for none."""
    found = tensor.quantization
    if found is None or tensor.dtype.kind not in "iu" or not scales_fit(tensor):
        return False
    return bool(np.all(np.isfinite(found.scales) & (found.scales > 0)))


def _channel_axis(tensor: Tensor) -> int:
    """Return the quantised axis. A vector's is 0, as converters give a bias its weights' axis."""
    return tensor.quantization.axis if tensor.quantization and len(tensor.shape) > 1 else 0


def scales_fit(tensor: Tensor) -> bool:
    """Return whether it has at most one scale, or one for each index of its quantised axis."""
    found, axis = tensor.quantization, _channel_axis(tensor)
    if found is None or not found.per_channel:
        return True
    return axis >= 0 and tensor.shape[axis:][:1] == found.scales.shape


def scales_and_zero_points(tensor: Tensor) -> tuple[Array, Array]:
    """Return them shaped to broadcast against a tensor whose `scales_fit`; 1 and 0 without any."""
    found = tensor.quantization
    if found is None:
        return np.array(1, np.float32), np.array(0, np.int64)
    inner = len(tensor.shape) - 1 - _channel_axis(tensor)
    shape = (-1, *[1] * inner) if found.per_channel else ()
    return found.scales.reshape(shape), found.zero_points.reshape(shape)


def affine(tensor: Tensor) -> tuple[float, int]:
    """Return the first scale and zero point, which TFLM compares, or zeros if it has none."""
    found = tensor.quantization
    return (found.scale, found.zero_point) if found else (0.0, 0)


@cache
def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    bounds = np.iinfo(dtype)
    return bounds.min, bounds.max


def stored_range(tensor: Tensor) -> tuple[int, int]:
    """Return the least and the greatest integer that a tensor can store."""
    return {"bool": (0, 1), "int4": (-8, 7)}.get(tensor.type) or integer_range(tensor.dtype)


def real_range(tensor: Tensor) -> tuple[float, float]:
    low, high = (dequantize(np.full(tensor.shape, end), tensor) for end in stored_range(tensor))
    return float(low.min()), float(high.max())


@names_wrong_arguments
def quantize(real: ArrayLike, tensor: Tensor) -> Array:
    """Return real values as the tensor stores them, for one sample or for a stack.

    Values beyond its range are clipped. For a plain tensor, only the type changes.
    """
    values = np.asarray(real)
    if tensor.dtype.kind in "fc":
        return values.astype(tensor.dtype)
    if np.isnan(values).any():
        raise InputError(f"NaN cannot be stored in {tensor.name!r}, which is {tensor.type}")
    if is_quantized(tensor):
        return quantize_counting(values, tensor)[0]
    if values.dtype.kind == "f":
        return np.asarray(_clipped(np.rint(values.astype(np.float64)), tensor), tensor.dtype)
    return np.asarray(np.clip(values, *stored_range(tensor)), tensor.dtype)


def _clipped(whole: Array, tensor: Tensor) -> Array:
    """Clip float64 values. The largest 64-bit integers have none, and would round up and wrap."""
    low, high = stored_range(tensor)
    return np.asarray(np.clip(whole, low, min(high, np.nextafter(float(high + 1), 0) // 1)))


def quantize_counting(real: Array, tensor: Tensor) -> tuple[Array, int]:
    """Return the stored values, and how many were clipped.

    As TFLM's QUANTIZE does, this divides in float32 and rounds ties away from zero.
    """
    scales, zero_points = scales_and_zero_points(tensor)
    with np.errstate(over="ignore"):
        steps = (real.astype(np.float32) / scales).astype(np.float64)
    rounded = np.trunc(steps + np.copysign(0.5, steps)) + zero_points
    stored = _clipped(rounded, tensor)
    return stored.astype(tensor.dtype), int(np.count_nonzero(stored != rounded))


@names_wrong_arguments
def dequantize(stored: Array, tensor: Tensor) -> Array:
    """Return the real values of a tensor, or of a stack. A plain tensor is returned as it is."""
    return real_values(stored, tensor) if is_quantized(tensor) else stored


def real_values(stored: Array, tensor: Tensor) -> Array:
    """Return the float64 values for whatever scales it has, 0 included."""
    scales, zero_points = scales_and_zero_points(tensor)
    return np.asarray((stored.astype(np.float64) - zero_points) * scales)
