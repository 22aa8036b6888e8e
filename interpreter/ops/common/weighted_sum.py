"""What all operators with weights compute: sum (x - zero) * (w - zero), add a bias, rescale.

NumPy multiplies matrices quickly only in floating point, so integers are summed in a float type
that is wide enough to hold every partial sum exactly.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.schema import Array

_EXACT_IN_FLOAT32 = 2**24


class Contraction(Protocol):
    """Which inputs meet which weights: all that the operators differ in."""

    def arrange(self, weights: Array) -> Array:
        """The weights in the layout that `multiply` wants; done once if they are constant."""

    def multiply(self, data: Array, weights: Array) -> Array:
        """A new array of the sums, with the output channels last."""


@dataclass(frozen=True, slots=True)
class MatrixProduct:
    """[..., rows, depth] by weights [..., channels, depth], or [..., depth, channels]."""

    channels_first: bool = True

    def arrange(self, weights: Array) -> Array:
        return weights.swapaxes(-1, -2) if self.channels_first else weights

    def multiply(self, data: Array, weights: Array) -> Array:
        return np.asarray(data @ weights)


MATRIX = MatrixProduct()


@dataclass(eq=False, kw_only=True)
class WeightedSum:
    """Float or fixed point. Subclasses scale in other ways, so compiled kernels check the class."""

    input_zero_point: int
    weight_zero_points: Array
    """Shaped to broadcast against the weights."""
    channel_axis: int
    stage: OutputStage
    wide: bool
    """Whether the accumulator has 64 bits."""
    weights: Array | None
    """In the shape that the file declares; None if they are computed at run time."""
    bias: Array | None
    """Zeros if absent; None if it is computed at run time."""
    input_type: np.dtype[Any]
    _arranged: Array | None = field(default=None, init=False)

    def compute(
        self, product: Contraction, data: Array, weights: list[Array], output: Array | None = None
    ) -> Array:
        """`weights` are the operands [weights, bias]; only those not known before are read.

        Without an `output`, the result is a new array of the type that it was computed in.
        """
        arranged = self._arranged
        if arranged is None:
            given = weights[0] if self.weights is None else self.weights
            arranged = np.ascontiguousarray(product.arrange(self._real_weights(given)))
            if self.weights is not None:
                self._arranged = arranged
        bias = weights[1].reshape(-1) if self.bias is None else self.bias
        totals = self._totals(product, data, arranged, bias)
        if output is None:
            return self.stage.apply(totals)
        self.stage.store(totals, output)
        return output

    def _totals(self, product: Contraction, data: Array, weights: Array, bias: Array) -> Array:
        """What enters the output stage."""
        if self.input_type.kind == "f":
            return np.asarray(product.multiply(data, weights) + bias)
        centred = np.subtract(data, self.input_zero_point, dtype=weights.dtype)
        sums = product.multiply(centred, weights)
        # Only a float64 sum can be too large for int32, in which it then wraps as in TFLM.
        whole = sums if sums.dtype == np.float32 else sums.astype(np.int64)
        kind = np.int64 if self.wide else np.int32
        return np.asarray(np.add(whole, bias, dtype=kind, casting="unsafe"))

    def _real_weights(self, weights: Array) -> Array:
        """Less their zero points, in a float type in which every sum is exact."""
        if weights.dtype.kind == "f":
            return weights
        centred = np.subtract(weights, self.weight_zero_points, dtype=np.float32)
        others = tuple(axis for axis in range(weights.ndim) if axis != self.channel_axis)
        largest_sum = np.abs(centred).sum(axis=others, dtype=np.float64).max() * self._reach()
        return centred.astype(np.float32 if largest_sum < _EXACT_IN_FLOAT32 else np.float64)

    def _reach(self) -> int:
        """The largest magnitude of an input less its zero point."""
        bounds = np.iinfo(self.input_type)
        return int(max(bounds.max - self.input_zero_point, self.input_zero_point - bounds.min))


@dataclass(eq=False, kw_only=True)
class RealScaledSum(WeightedSum):
    """LiteRT's uint8 FULLY_CONNECTED, which scales in float64 and rounds ties away from zero."""

    factors: Array

    def _totals(self, product: Contraction, data: Array, weights: Array, bias: Array) -> Array:
        totals = super()._totals(product, data, weights, bias)
        return round_half_away(totals * self.factors) + self.stage.zero_point
