"""Convolutions, matrix products and pools.

NumPy multiplies matrices quickly only in floating point, so integers are summed in a float type
that is wide enough to hold every partial sum exactly.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from microtwin.interpreter.backends.numpy.dispatch import prepares
from microtwin.interpreter.core import Execute, Node, Operands, primitives
from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.primitives import INT32, Evaluator, operand
from microtwin.schema import Array, integer_range

_EXACT_IN_FLOAT32 = 2**24
_LOW, _HIGH = -128, 127
_LARGEST_COPY = 1 << 22
"""The most elements of patches that are written out at once."""


class Summer:
    """Computes a weighted sum. The two functions say which inputs meet which weights."""

    def __init__(
        self,
        total: primitives.WeightedSum,
        arrange: Callable[[Array], Array] = np.transpose,
        multiply: Callable[[Array, Array], Array] = np.matmul,
    ) -> None:
        """Take `arrange` to lay out the weights, and `multiply` to give sums with channels last."""
        self._sum, self._arrange, self._multiply = total, arrange, multiply
        self._arranged: Array | None = None

    def __call__(self, data: Array, operands: Sequence[Array] = ()) -> Array:
        """Return the results. `operands` are the weights and the bias, read if not constant."""
        total, weights = self._sum, self._arranged
        if weights is None:
            given = operands[0] if total.weights is None else total.weights
            weights = np.ascontiguousarray(self._arrange(self._as_floats(given)))
            self._arranged = None if total.weights is None else weights
        bias = operands[1].reshape(-1) if total.bias is None else total.bias
        return total.requantization.apply(self._totals(data, weights, bias))

    def _totals(self, data: Array, weights: Array, bias: Array) -> Array:
        total = self._sum
        if isinstance(total, primitives.HybridSum):
            steps, input_scales = _quantize(total.quantizer, data)
            sums = self._multiply(steps.astype(weights.dtype), weights).astype(np.float32)
            if total.quantizer.channel_scale_first:
                return np.asarray(sums * total.scales * input_scales + bias)
            return np.asarray(sums * (total.scales * input_scales) + bias)
        if total.input_type.kind == "f":
            return np.asarray(self._multiply(data, weights) + bias)
        centred = np.subtract(data, total.input_zero_point, dtype=weights.dtype)
        sums = self._multiply(centred, weights)
        # Only a float64 sum can be too large for int32, in which it then wraps as in TFLM.
        whole = sums if sums.dtype == np.float32 else sums.astype(np.int64)
        sums = np.add(whole, bias, dtype=np.int64 if total.wide else np.int32, casting="unsafe")
        if isinstance(total, primitives.RealScaledSum):
            return round_half_away(sums * total.factors) + total.requantization.zero_point
        return sums

    def _as_floats(self, weights: Array) -> Array:
        """Return the centred weights, in a float type in which every sum is exact."""
        total, centred = self._sum, self._sum.centred(weights)
        if centred.dtype.kind == "f":
            return centred
        largest = _HIGH - _LOW
        if total.input_type.kind != "f":
            low, high = integer_range(total.input_type)
            largest = max(high - total.input_zero_point, total.input_zero_point - low)
        centred = centred.astype(np.float32)
        others = tuple(axis for axis in range(weights.ndim) if axis != total.channel_axis)
        largest_sum = np.abs(centred).sum(axis=others, dtype=np.float64).max() * largest
        return centred if largest_sum < _EXACT_IN_FLOAT32 else centred.astype(np.float64)


def _quantize(quantizer: primitives.InputQuantizer, data: Array) -> tuple[Array, Array]:
    """Return the int8 values less their zero points, and the scales; both as float32."""
    if not quantizer.asymmetric:
        reach = np.abs(data).max(axis=quantizer.axes, keepdims=True)
        reach[reach == 0] = _HIGH
        return np.clip(round_half_away(data * (_HIGH / reach)), -_HIGH, _HIGH), reach / _HIGH
    low = data.min(axis=quantizer.axes, keepdims=True, initial=0).astype(np.float64)
    high = data.max(axis=quantizer.axes, keepdims=True, initial=0).astype(np.float64)
    steps = np.where(low == high, 1, (high - low) / (_HIGH - _LOW))
    # The end of the range that is nearer to zero is the one represented exactly.
    nearer_low = -_LOW - low / steps < _HIGH + high / steps
    zero = np.where(nearer_low, _LOW - low / steps, _HIGH - high / steps)
    zero = np.clip(round_half_away(zero), _LOW, _HIGH).astype(np.float32)
    scales = steps.astype(np.float32)
    return np.clip(round_half_away(zero + data * (1 / scales)), _LOW, _HIGH) - zero, scales


def _step(summer: Summer, data: int = 0, operands: slice = slice(1, 3)) -> Execute:
    """Return the step that sums the input at `data`, with the weights and bias at `operands`."""

    def execute(io: Operands) -> None:
        io.output[...] = summer(io.inputs[data], io.inputs[operands]).reshape(io.output.shape)

    return execute


@prepares(primitives.MatrixProduct)
def prepare_matrix_product(op: primitives.MatrixProduct, node: Node) -> Execute:
    def arrange(weights: Array) -> Array:
        return weights.swapaxes(-1, -2) if op.transpose_weights else weights

    summer = Summer(op.sum, arrange)

    def execute(io: Operands) -> None:
        data = io.inputs[0].reshape(op.data_shape)
        results = summer(data.swapaxes(-1, -2) if op.transpose_data else data, io.inputs[1:])
        io.output[...] = results.reshape(io.output.shape)

    return execute


@prepares(primitives.Convolution)
def prepare_convolution(op: primitives.Convolution, node: Node) -> Execute:
    def arrange(weights: Array) -> Array:
        return weights.reshape(op.groups, len(weights) // op.groups, -1).swapaxes(1, 2)

    window = op.window.simplified()
    if op.groups == 1 and window.rows.is_identity and window.columns.is_identity:
        return _step(Summer(op.sum, lambda w: arrange(w)[0], _multiply_pixels))
    return _step(Summer(op.sum, arrange, lambda x, w: _multiply_patches(window.patches(x), w)))


def _multiply_pixels(image: Array, weights: Array) -> Array:
    sums: Array = image.reshape(-1, len(weights)) @ weights
    return sums.reshape(*image.shape[:3], -1)


def _multiply_patches(patches: Array, weights: Array) -> Array:
    """Multiply [N, Y, X, rows, columns, depth] by [groups, a filter's weights, its channels]."""
    pixels = patches.shape[:3]
    if patches.size > _LARGEST_COPY and prod(pixels) > 1:
        axis = int(np.argmax(pixels))
        halves = np.array_split(patches, 2, axis)
        return np.concatenate([_multiply_patches(half, weights) for half in halves], axis)
    groups, taps, _ = weights.shape
    by_group = patches.reshape(*patches.shape[:5], groups, -1).transpose(5, 0, 1, 2, 3, 4, 6)
    sums: Array = by_group.reshape(groups, -1, taps) @ weights
    return sums.swapaxes(0, 1).reshape(*pixels, -1)


@prepares(primitives.DepthwiseConvolution)
def prepare_depthwise(op: primitives.DepthwiseConvolution, node: Node) -> Execute:
    window, channels = op.window.simplified(), node.output.shape[3]

    def by_row(data: Array, weights: Array) -> Array:
        patches = window.patches(data)
        lines = patches.transpose(0, 1, 3, 4, 2, 5).reshape(*patches.shape[:2], *weights.shape)
        return np.asarray(np.einsum("nyhwk,hwk->nyk", lines, weights)).reshape(node.output.shape)

    def by_pixel(data: Array, weights: Array) -> Array:
        sums: Array = np.einsum("nyxhwc,hwcm->nyxcm", window.patches(data), weights)
        return sums.reshape(node.output.shape)

    if channels == op.groups and window.columns.stride == 1:
        # NumPy is fastest along a long last axis, and here a whole row can be one.
        return _step(Summer(op.sum, lambda w: np.tile(w[0], window.columns.output), by_row))
    return _step(Summer(op.sum, lambda w: w.reshape(*w.shape[1:3], op.groups, -1), by_pixel))


@prepares(primitives.TransposedConvolution)
def prepare_transposed(op: primitives.TransposedConvolution, node: Node) -> Execute:
    summer = Summer(op.sum, lambda w: w.transpose(1, 2, 3, 0), partial(_spread, op.window))
    return _step(summer, data=2, operands=slice(1, None, 2))


def _spread(window: primitives.Window, data: Array, weights: Array) -> Array:
    rows, columns = window.rows, window.columns
    sums = np.zeros((len(data), rows.input, columns.input, weights.shape[3]), data.dtype)
    for row, from_rows, to_rows in rows.overlaps():
        for column, from_columns, to_columns in columns.overlaps():
            part = data[:, from_rows, from_columns]
            products = part.reshape(-1, part.shape[3]) @ weights[row, column]
            sums[:, to_rows, to_columns] += products.reshape(*part.shape[:3], -1)
    return sums


@prepares(primitives.Pool)
def prepare_pool(op: primitives.Pool, node: Node) -> Execute:
    dtype, largest, window = node.output.dtype, op.operation == "max", op.window.simplified()
    kind = dtype if largest or dtype.kind == "f" else INT32
    result = Evaluator(op.result(operand(0, kind), operand(1, INT32), dtype))
    counts = op.counts().astype(np.int32)[:, :, None]
    operation, neutral = (np.fmax, op.requantization.low) if largest else (np.add, 0)

    def execute(io: Operands) -> None:
        image = io.inputs[0].astype(kind, copy=False)
        image = window.pad(np.square(image) if op.operation == "l2" else image, neutral)
        # Down the columns, then along the rows: a window costs only its height plus its width.
        for position, axis in ((1, window.rows), (2, window.columns)):
            lines = np.moveaxis(image, position, 0)
            if axis.kernel_size <= axis.output:
                folded = np.full_like(lines[: axis.output], neutral)
                for first in range(axis.kernel_size):
                    operation(folded, lines[first :: axis.stride][: axis.output], out=folded)
            else:
                parts = (lines[i * axis.stride :][: axis.kernel_size] for i in range(axis.output))
                folded = np.stack([operation.reduce(x, 0, kind, initial=neutral) for x in parts])
            image = np.moveaxis(folded, 0, position)
        io.output[...] = result(image, counts)

    return execute
