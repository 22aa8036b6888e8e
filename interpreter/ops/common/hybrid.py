"""Float activations with integer weights, which TFLM refuses and two other runtimes run.

In a TFLite file such weights are symmetric int8, even where the first converter called them uint8.
"""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.ops.common.weighted_sum import Contraction, WeightedSum
from microtwin.schema import Array

_LOW, _HIGH = -128, 127


@dataclass(eq=False, kw_only=True)
class DequantizedSum(WeightedSum):
    """onert-micro's way, for Circle: the weights become floats, and the rest is plain float."""

    scales: Array
    """Shaped to broadcast against the weights."""
    signed: bool
    """Whether the weights are int8, whatever their type says."""

    def _real_weights(self, weights: Array) -> Array:
        weights = weights.view(np.int8) if self.signed else weights
        centred = np.subtract(weights, self.weight_zero_points, dtype=np.float32)
        return np.asarray(centred * self.scales)


@dataclass(frozen=True, slots=True)
class InputQuantizer:
    """How a LiteRT kernel turns each row or image of its input into int8, on every run."""

    axes: tuple[int, ...]
    """Those that share a scale."""
    asymmetric: bool
    channel_scale_first: bool = False
    """Whether a sum meets the two scales in turn, not their product. It moves the last bit."""

    def quantize(self, data: Array) -> tuple[Array, Array]:
        """The int8 values less their zero points, and the scales; both as float32."""
        if not self.asymmetric:
            reach = np.abs(data).max(axis=self.axes, keepdims=True)
            reach[reach == 0] = _HIGH
            return np.clip(round_half_away(data * (_HIGH / reach)), -_HIGH, _HIGH), reach / _HIGH
        low = data.min(axis=self.axes, keepdims=True, initial=0).astype(np.float64)
        high = data.max(axis=self.axes, keepdims=True, initial=0).astype(np.float64)
        steps = np.where(low == high, 1, (high - low) / (_HIGH - _LOW))
        # The end of the range that is nearer to zero is the one represented exactly.
        nearer_low = -_LOW - low / steps < _HIGH + high / steps
        zero = np.where(nearer_low, _LOW - low / steps, _HIGH - high / steps)
        zero = np.clip(round_half_away(zero), _LOW, _HIGH).astype(np.float32)
        scales = steps.astype(np.float32)
        return np.clip(round_half_away(zero + data * (1 / scales)), _LOW, _HIGH) - zero, scales


def row_quantizer(node: Node) -> InputQuantizer:
    return InputQuantizer((-1,), bool(node.options.get("asymmetric_quantize_inputs")))


@dataclass(eq=False, kw_only=True)
class HybridSum(WeightedSum):
    """LiteRT's way, for TFLite: the input is quantised too, and the integer sum scaled back."""

    scales: Array
    quantizer: InputQuantizer

    def _totals(self, product: Contraction, data: Array, weights: Array, bias: Array) -> Array:
        steps, input_scales = self.quantizer.quantize(data)
        sums = product.multiply(steps.astype(weights.dtype), weights).astype(np.float32)
        if self.quantizer.channel_scale_first:
            return np.asarray(sums * self.scales * input_scales + bias)
        return np.asarray(sums * (self.scales * input_scales) + bias)

    def _real_weights(self, weights: Array) -> Array:
        return super()._real_weights(weights.view(np.int8))

    def _reach(self) -> int:
        return _HIGH - _LOW
