"""The primitives that slide a window over NHWC tensors, and those that multiply by weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from microtwin.interpreter.core.fixed_point import Requantization
from microtwin.interpreter.core.primitives.expression import DType, Expr, where
from microtwin.interpreter.core.primitives.formulas import Primitive
from microtwin.schema import Array, Shape


@dataclass(frozen=True, slots=True)
class Axis:
    """Output i reads the inputs at i * stride + k * dilation - pad_before, for k < kernel_size."""

    input: int
    output: int
    kernel_size: int
    stride: int
    dilation: int
    pad_before: int

    @property
    def effective_kernel_size(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def span(self) -> int:
        """The length of the padded input that is read."""
        return (self.output - 1) * self.stride + self.effective_kernel_size

    @property
    def pad_after(self) -> int:
        return max(self.span - self.pad_before - self.input, 0)

    @property
    def used(self) -> int:
        """How many real inputs lie within the span."""
        return max(min(self.input, self.span - self.pad_before), 0)

    @property
    def is_identity(self) -> bool:
        """Whether output i reads just input i."""
        return self.kernel_size == self.stride == 1 and self.input == self.output

    def simplified(self) -> "Axis":
        """Return it with 1 for a stride or dilation that is never taken, and so may be huge."""
        stride = self.stride if self.output > 1 else 1
        dilation = self.dilation if self.kernel_size > 1 else 1
        if stride == self.stride and dilation == self.dilation:
            return self
        return Axis(self.input, self.output, self.kernel_size, stride, dilation, self.pad_before)

    def trimmed(self) -> "Axis":
        """Return a pool's axis without the part of the kernel that only ever covers padding."""
        before = min(self.pad_before, (self.output - 1) * self.stride)
        size = min(self.kernel_size - self.pad_before, self.input) + before
        return replace(self, kernel_size=max(size, 1), pad_before=before)

    def overlaps(self) -> Iterator[tuple[int, slice, slice]]:
        """Yield each kernel index that meets real inputs, with those outputs and inputs."""
        for index in range(self.kernel_size):
            offset = index * self.dilation - self.pad_before
            first = max(-(offset // self.stride), 0)
            end = min((self.input - 1 - offset) // self.stride + 1, self.output)
            if first < end:
                start, stop = first * self.stride + offset, (end - 1) * self.stride + offset + 1
                yield index, slice(first, end), slice(start, stop, self.stride)

    def counts(self) -> Array:
        """Return how many real inputs each output of a pool reads."""
        starts = np.arange(self.output) * self.stride - self.pad_before
        return np.asarray(np.minimum(starts + self.kernel_size, self.input) - np.maximum(starts, 0))


@dataclass(frozen=True, slots=True)
class Window:
    rows: Axis
    columns: Axis

    def simplified(self) -> "Window":
        return Window(self.rows.simplified(), self.columns.simplified())

    def pad(self, image: Array, fill: float = 0) -> Array:
        """Pad or crop [N, H, W, C] to [N, rows.span, columns.span, C]."""
        rows, columns = self.rows, self.columns
        height, width, *spans = rows.used, columns.used, rows.span, columns.span
        if spans == [height, width]:
            return image[:, :height, :width]
        padded = np.full((len(image), *spans, image.shape[3]), fill, image.dtype)
        top, left = rows.pad_before, columns.pad_before
        padded[:, top : top + height, left : left + width] = image[:, :height, :width]
        return padded

    def patches(self, image: Array, fill: float = 0) -> Array:
        """Return a view [N, output rows, output columns, kernel rows, kernel columns, C]."""
        rows, columns = self.rows.simplified(), self.columns.simplified()
        padded = np.ascontiguousarray(self.pad(image, fill))
        batch, row, column, channel = padded.strides
        shape = len(image), rows.output, columns.output, rows.kernel_size, columns.kernel_size
        strides = batch, row * rows.stride, column * columns.stride
        within = row * rows.dilation, column * columns.dilation, channel
        return np.ndarray((*shape, image.shape[3]), image.dtype, padded, 0, strides + within)


class Windowed(Primitive):
    window: Window


class Pool(Windowed):
    """Padding counts in no operation. An integer average sums in int32, with ties away from 0."""

    operation: Literal["average", "max", "l2"]
    """The maximum passes over NaN. "l2" is the root of the mean square."""
    requantization: Requantization
    """It only clamps."""

    def counts(self) -> Array:
        """Return how many real inputs lie under each window, as [output rows, output columns]."""
        return np.outer(self.window.rows.counts(), self.window.columns.counts())

    def result(self, total: Expr, count: Expr, dtype: DType) -> Expr:
        """Return an output from its window's sum, sum of squares or maximum, and int32 count."""
        if self.operation != "max":
            if dtype.kind != "f":
                total += where(total < 0, -(count >> 1), count >> 1)
            total /= count.to(total.dtype)
        total = total.apply("sqrt") if self.operation == "l2" else total
        return total.requantize(self.requantization, dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedSum:
    """requantize(bias + sum of (x - input zero point) * (w - weight zero point)).

    It is all float32 or all integer. Its subclasses scale in other ways, so a back end that lacks
    them must check the exact class.
    """

    weights: Array | None
    """The weights in the file's type and shape, or None if they are computed at run time."""
    channel_axis: int
    """The weights' axis of output channels."""
    weight_zero_points: Array
    """Shaped to broadcast against the weights."""
    bias: Array | None
    """One value for each channel: zeros if absent, or None if it is computed at run time."""
    input_type: DType
    input_zero_point: int
    wide: bool
    """Whether an integer accumulator has 64 bits. Otherwise it has 32, and wraps."""
    requantization: Requantization

    def centred(self, weights: Array) -> Array:
        """Return weights less their zero points, in a wider type only if there are any."""
        if weights.dtype.kind in "fi" and not np.count_nonzero(self.weight_zero_points):
            return weights
        return np.asarray(weights - self.weight_zero_points.astype(f"i{2 * weights.itemsize}"))


@dataclass(frozen=True, eq=False, kw_only=True)
class RealScaledSum(WeightedSum):
    """LiteRT's uint8 FULLY_CONNECTED: round(sum * factor) + zero point in float64, clamped."""

    factors: Array
    """One, or one for each channel. Ties go away from zero."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DequantizedSum(WeightedSum):
    """Float data with integer weights as onert-micro runs them: the weights become floats."""

    scales: Array
    """Shaped to broadcast against the weights."""
    signed: bool
    """Whether the weights are int8, whatever their type says."""

    def centred(self, weights: Array) -> Array:
        weights = weights.view(np.int8) if self.signed else weights
        return np.asarray(np.subtract(weights, self.weight_zero_points, dtype="f4") * self.scales)


@dataclass(frozen=True, slots=True)
class InputQuantizer:
    """How a LiteRT kernel turns each row or image of its input into int8, on every run."""

    axes: tuple[int, ...]
    """The axes whose elements share a scale."""
    asymmetric: bool
    channel_scale_first: bool = False
    """Whether a sum meets the two scales in turn, not their product. It moves the last bit."""


@dataclass(frozen=True, eq=False, kw_only=True)
class HybridSum(WeightedSum):
    """Float data with integer weights as LiteRT runs them: the data are quantised too."""

    scales: Array
    quantizer: InputQuantizer

    def centred(self, weights: Array) -> Array:
        """Return the weights as int8, even where the first converter called them uint8."""
        return weights.view(np.int8)


class Weighted(Primitive):
    """The node's roles say which inputs are the data, the weights and the bias."""

    sum: WeightedSum


class Convolution(Weighted, Windowed):
    """Weights are [output channels, rows, columns, input channels of one group].

    Padding adds nothing to a sum. Each group has a run of input channels and one of outputs.
    """

    groups: int

    @property
    def filters(self) -> Array | None:
        """The centred weights in that layout, whatever the file's, or None if not constant."""
        if self.sum.weights is None:
            return None
        return self.sum.centred(self.sum.weights).swapaxes(0, self.sum.channel_axis)


class DepthwiseConvolution(Convolution):
    """Each input channel is a group, and the file has [1, rows, columns, output channels]."""


class TransposedConvolution(Weighted, Windowed):
    """Each input pixel adds a patch to the output. Weights are laid out as a convolution's.

    The window is that of the convolution which this one transposes: its `input` is our output.
    """


class MatrixProduct(Weighted):
    """Data [..., rows, depth] times weights [..., depth, channels]; the leading axes broadcast."""

    data_shape: Shape
    """The shape that the first input is viewed in."""
    transpose_data: bool
    """Whether that is [..., depth, rows]."""
    transpose_weights: bool
    """Whether the second input is [..., channels, depth], as in FULLY_CONNECTED."""
