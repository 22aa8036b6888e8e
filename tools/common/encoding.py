"""Moving values between tensors that may differ in type, scale and zero point."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from microtwin.interpreter.core.primitives import every_value
from microtwin.schema import Array, Tensor, dequantize, is_per_channel, is_quantized, quantize


def same_encoding(a: Tensor, b: Tensor) -> bool:
    """Return whether equal integers in the two tensors mean equal real values."""
    if a.dtype != b.dtype or a.dtype.kind not in "iu":
        return a.dtype == b.dtype
    if a.quantization is None or b.quantization is None:
        return a.quantization is b.quantization
    return np.array_equal(
        a.quantization.scales, b.quantization.scales, equal_nan=True
    ) and np.array_equal(a.quantization.zero_points, b.quantization.zero_points)


def describe_encoding(tensor: Tensor) -> str:
    found = tensor.quantization
    if found is None or tensor.dtype.kind not in "iu":
        return tensor.type
    return f"{tensor.type} with scale {found.scale:.9g} and zero point {found.zero_point}"


def requantize(values: Array, source: Tensor, target: Tensor) -> Array:
    """Return the same real values, as nearly as `target` can hold them."""
    if not same_encoding(source, target):
        real = dequantize(values, source)
        values = quantize(real, target) if is_quantized(target) else real.astype(target.dtype)
    return values.reshape(target.shape)


def carrier(source: Tensor, target: Tensor) -> Callable[[Array], Array]:
    """Return the function that copies or requantises one tensor's values into another's.

    Integers without a scale are meant for a tensor of their own type, whatever its scale.
    """
    plain = not (is_quantized(source) and is_quantized(target))
    if same_encoding(source, target) or (plain and source.dtype == target.dtype):
        return lambda values: values
    if source.dtype.itemsize == 1 and not any(map(is_per_channel, (source, target))):
        codes = every_value(source.dtype)
        table = requantize(codes, source, replace(target, shape=codes.shape))
        return lambda values: table[values.view(np.uint8)]
    return lambda values: requantize(values, source, replace(target, shape=values.shape))


def reals(values: Array, tensor: Tensor) -> Array:
    """Return one run's real values, flat."""
    return np.asarray(dequantize(values.reshape(tensor.shape), tensor), np.float64).ravel()


def stored(real: Array, tensor: Tensor) -> Array:
    """Return flat real values as the tensor stores them. For integers, NaN counts as 0."""
    usable = real if tensor.dtype.kind == "f" else np.nan_to_num(real)
    return quantize(usable.reshape(tensor.shape), tensor)
