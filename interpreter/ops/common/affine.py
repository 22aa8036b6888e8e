"""Between stored integers and the real numbers they stand for."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.node import Node
from microtwin.schema import Array, Tensor

QUANTIZED_TYPES = ("int8", "uint8", "int16")


@dataclass(frozen=True, slots=True, eq=False)
class Affine:
    """real = scale * (stored - zero point). Both broadcast against the tensor."""

    scale: Array
    zero_point: Array
    dtype: np.dtype[np.generic]

    def dequantize(self, stored: Array) -> Array:
        return np.asarray((stored - self.zero_point) * self.scale.astype(np.float64), np.float32)

    def steps(self, reals: Array) -> Array:
        """Divides in float32 and rounds ties away from zero."""
        return round_half_away(np.clip(reals / self.scale, -(2.0**40), 2.0**40))

    def saturate(self, steps: Array) -> Array:
        """Adds the zero point and clamps to the type. NaN counts as 0."""
        bounds = np.iinfo(self.dtype.name)
        stored = np.clip(np.nan_to_num(steps) + self.zero_point, bounds.min, bounds.max)
        return np.asarray(stored, self.dtype)

    def quantize(self, reals: Array) -> Array:
        return self.saturate(self.steps(reals))


def is_quantized(tensor: Tensor) -> bool:
    """Wider integers are plain to the arithmetic operators, whatever scale they carry."""
    return tensor.type in QUANTIZED_TYPES and tensor.quantization is not None


def affine(node: Node, tensor: Tensor) -> Affine:
    """A tensor's quantisation, per tensor or per channel, checked."""
    found = tensor.quantization
    if found is None or not found.per_channel:
        scale, zero_point = node.quantization(tensor)
        return Affine(np.array(scale, np.float32), np.array(zero_point, np.int64), tensor.dtype)
    rank, count = len(tensor.shape), len(found.scales)
    axis = found.axis if rank > 1 else 0
    node.require(
        0 <= axis < rank and tensor.shape[axis] == count,
        f"is {tensor.describe()}, but has {count} scales along axis {found.axis}",
        tensor,
    )
    usable = np.isfinite(found.scales) & (found.scales >= 0)
    node.require(usable.all(), "has a scale that is negative or not finite", tensor)
    shape = (count,) + (1,) * (rank - 1 - axis)
    return Affine(found.scales.reshape(shape), found.zero_points.reshape(shape), tensor.dtype)


def require_symmetric_int16(node: Node) -> None:
    """For the kernels of TFLM that insist on it."""
    for tensor in (*node.inputs, node.output):
        if tensor.type == "int16" and tensor.quantization and tensor.quantization.zero_point:
            message = f"has the zero point {tensor.quantization.zero_point}, but TFLM needs 0"
            node.tflm_refuses(
                "int16-zero-point", message, tensor, "Quantise int16 tensors symmetrically"
            )
