"""Between real values and the integers that a model's inputs and outputs store."""

import numpy as np
from numpy.typing import ArrayLike

from microtwin.schema import Array, InputError, Model, Op, Tensor, names_wrong_arguments


def is_quantized(tensor: Tensor) -> bool:
    """Some converters give a plain tensor the scale 0."""
    found = tensor.quantization
    if found is None or tensor.dtype.kind not in "iu":
        return False
    if found.per_channel and tensor.shape[found.axis :][:1] != found.scales.shape:
        return False
    return bool(np.all(np.isfinite(found.scales) & (found.scales > 0)))


def first_quantized(tensor: Tensor, model: Model | None) -> Tensor:
    """What a float input becomes if the model starts by quantising it, or else the input itself."""
    found = tensor
    for operator in model.main.operators if model and tensor.dtype.kind == "f" else ():
        if model and found.index in operator.inputs:
            if operator.opcode not in (Op.QUANTIZE, Op.RESHAPE, Op.EXPAND_DIMS, Op.SQUEEZE):
                break
            found = model.main.tensors[operator.outputs[0]]
            if is_quantized(found) and found.quantization and not found.quantization.per_channel:
                return found
    return tensor


def real_range(tensor: Tensor) -> tuple[float, float]:
    low, high = (dequantize(np.full(tensor.shape, end), tensor) for end in integer_range(tensor))
    return float(low.min()), float(high.max())


def integer_range(tensor: Tensor) -> tuple[int, int]:
    if tensor.type in ("bool", "int4"):
        return (0, 1) if tensor.type == "bool" else (-8, 7)
    bounds = np.iinfo(tensor.dtype)
    return bounds.min, bounds.max


@names_wrong_arguments
def quantize(real: ArrayLike, tensor: Tensor) -> Array:
    """Real values as the tensor stores them, for a sample or a stack: the reverse of `dequantize`.

    Values beyond its range are clipped. For a plain tensor, only the type changes.
    """
    values = np.asarray(real)
    if tensor.dtype.kind in "fc":
        return values.astype(tensor.dtype)
    if np.isnan(values).any():
        raise InputError(f"NaN cannot be stored in {tensor.name!r}, which is {tensor.type}")
    if is_quantized(tensor):
        return quantize_counting(values, tensor)[0]
    whole = np.rint(values) if values.dtype.kind == "f" else values
    return np.asarray(np.clip(whole, *integer_range(tensor)), tensor.dtype)


def quantize_counting(real: Array, tensor: Tensor) -> tuple[Array, int]:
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


@names_wrong_arguments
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
