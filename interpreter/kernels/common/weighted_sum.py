"""What convolutions and FULLY_CONNECTED share: sum (x - zero) * (w - zero), add a bias, rescale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from microtwin.interpreter.kernels.common.output_stage import OutputStage, output_stage
from microtwin.interpreter.node import Node
from microtwin.schema import Tensor
from microtwin.schema.tensor import Array

_INT32_TYPE_CODE = 2
_EXACT_IN_FLOAT32 = 2**24

TYPES = (
    "float32, float32, float32? -> float32",
    "int8, int8|int4, int32? -> int8",
    "int16, int8, int32|int64? -> int16",
)


@dataclass(eq=False)
class WeightedSum:
    input_zero_point: int
    weight_zero_points: Array
    """Shaped to broadcast against the weights."""
    channel_axis: int
    stage: OutputStage
    wide: bool
    """Whether the accumulator has 64 bits."""
    weights: Array | None
    """As in the file; None if they are computed at run time."""
    bias: Array | None
    """Zeros if absent; None if it is computed at run time."""
    input_type: np.dtype[Any]
    _arranged: Array | None = None

    def operands(
        self, data: Array, weights: Array, arrange: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Both less their zero points, in a float type in which every sum is exact."""
        arranged = self._arranged
        if arranged is None:
            arranged = np.ascontiguousarray(arrange(self._centred(weights)))
            if self.weights is not None:
                self._arranged = arranged
        centred = data.astype(arranged.dtype, copy=False)
        return centred - self.input_zero_point if self.input_zero_point else centred, arranged

    def finish(
        self, sums: Array, operands: list[Array], output: Array, bias_position: int = 2
    ) -> None:
        bias = operands[bias_position].reshape(-1) if self.bias is None else self.bias
        if self.stage.multiplier is None:
            self.stage.store(sums + bias, output)
        else:
            total = sums.astype(np.int64) + bias
            self.stage.store(total if self.wide else total.astype(np.int32), output)

    def _centred(self, weights: Array) -> Array:
        if self.input_type.kind == "f":
            return weights
        centred = weights.astype(np.int32) - self.weight_zero_points
        others = tuple(axis for axis in range(weights.ndim) if axis != self.channel_axis)
        bounds = np.iinfo(self.input_type)
        largest_input = max(bounds.max - self.input_zero_point, self.input_zero_point - bounds.min)
        largest_sum = (
            int(np.abs(centred).sum(axis=others, dtype=np.int64).max(initial=0)) * largest_input
        )
        return centred.astype(np.float32 if largest_sum < _EXACT_IN_FLOAT32 else np.float64)


def channel_quantization(node: Node, weights: Tensor, axis: int) -> tuple[Array, Array]:
    """The float32 scales and the zero points: one of each, or one for each index of `axis`."""
    found = weights.quantization
    if found is None:
        raise node.error("has no scale", weights)
    if found.per_channel and (found.axis, len(found.scales)) != (axis, weights.shape[axis]):
        raise node.error(
            f"has {len(found.scales)} scales along axis {found.axis}, "
            f"but needs 1, or {weights.shape[axis]} along axis {axis}",
            weights,
        )
    usable = np.isfinite(found.scales).all() and (found.scales >= 0).all()
    node.require(usable, "has a scale that is negative or not finite", weights)
    bounds = np.iinfo(weights.dtype)
    inside = (bounds.min <= found.zero_points) & (found.zero_points <= bounds.max)
    node.require(inside.all(), f"has a zero point outside {weights.type}", weights)
    return found.scales, found.zero_points


def configure_weighted_sum(
    node: Node,
    channel_axis: int,
    *,
    positions: tuple[int, int, int] = (0, 1, 2),
    versioned_scales: bool = False,
) -> WeightedSum:
    """`positions` are those of the data, the weights and the bias.

    With `versioned_scales`, a single weight scale is multiplied in the arithmetic's precision.
    """
    data, weights = node.input(positions[0]), node.input(positions[1])
    bias, channels = node.optional_input(positions[2]), weights.shape[channel_axis]
    node.require(weights.size, "is empty", weights)
    if bias is not None:
        node.require(bias.size == channels, f"has {bias.size} values for {channels} channels", bias)
    bias_values = np.zeros(channels, data.dtype) if bias is None else node.known(positions[2])
    if weights.type == "int4":
        node.request_scratch(weights.size)
    input_zero_point, zero_points, multiplier, wide = 0, np.zeros(1, np.int64), None, False
    if data.type != "float32":
        input_scale, input_zero_point = node.quantization(data)
        scales, zero_points = channel_quantization(node, weights, channel_axis)
        precision = (
            node.arithmetic.precision if versioned_scales and len(scales) == 1 else np.float64
        )
        product = precision(input_scale) * scales.astype(precision)
        multiplier = node.arithmetic.multiplier(
            product.astype(np.float64) / node.quantization(node.output)[0]
        )
        declared_narrow = node.options.get("quantized_bias_type") == _INT32_TYPE_CODE
        wide = data.type == "int16" and (bias.type == "int64" if bias else not declared_narrow)
        multiplier = multiplier.widened() if wide else multiplier
    along_channels = [-1 if axis == channel_axis else 1 for axis in range(len(weights.shape))]
    return WeightedSum(
        input_zero_point=input_zero_point,
        weight_zero_points=zero_points.astype(np.int32).reshape(along_channels),
        channel_axis=channel_axis,
        stage=output_stage(node, multiplier),
        wide=wide,
        weights=node.known(positions[1]),
        bias=None if bias_values is None else bias_values.reshape(-1),
        input_type=data.dtype,
    )
