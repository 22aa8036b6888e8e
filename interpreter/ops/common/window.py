"""The sliding window of convolutions and pools, over NHWC tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause, Refusal
from microtwin.interpreter.core.node import Node
from microtwin.schema import Array, Padding

_INT16_MAX = 2**15 - 1


@dataclass(frozen=True, slots=True)
class Axis:
    """Output i reads the inputs at i * stride + tap * dilation - before, for each tap."""

    input: int
    output: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def span(self) -> int:
        """The length of the padded input that is read."""
        return (self.output - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def used(self) -> int:
        """How many real inputs lie within the span."""
        return max(min(self.input, self.span - self.before), 0)

    def trimmed(self) -> "Axis":
        """A pool's axis without the taps that only ever read padding."""
        last_start = (self.output - 1) * self.stride
        before = min(self.before, last_start)
        taps = min(self.taps - self.before, self.input) + before
        return replace(self, taps=max(taps, 1), before=before)

    def overlaps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that reads a real input, with the outputs for which it does and those inputs."""
        for tap in range(self.taps):
            offset = tap * self.dilation - self.before
            first = max(-(offset // self.stride), 0)
            end = min((self.input - 1 - offset) // self.stride + 1, self.output)
            if first < end:
                start, stop = first * self.stride + offset, (end - 1) * self.stride + offset + 1
                yield tap, slice(first, end), slice(start, stop, self.stride)

    def counts(self) -> Array:
        """How many real inputs each output of a pool reads."""
        starts = np.arange(self.output) * self.stride - self.before
        return np.asarray(np.minimum(starts + self.taps, self.input) - np.maximum(starts, 0))


@dataclass(frozen=True, slots=True)
class Window:
    rows: Axis
    columns: Axis

    def pad(self, image: Array, fill: float = 0) -> Array:
        """[N, H, W, C] to [N, rows.span, columns.span, C]."""
        rows, columns = self.rows, self.columns
        used = image[:, : rows.used, : columns.used]
        if (rows.used, columns.used) == (rows.span, columns.span):
            return used
        padded = np.full((len(image), rows.span, columns.span, image.shape[3]), fill, image.dtype)
        top, left = rows.before, columns.before
        padded[:, top : top + rows.used, left : left + columns.used] = used
        return padded

    def patches(self, image: Array, fill: float = 0) -> Array:
        """A view [N, output rows, output columns, tap rows, tap columns, C]."""
        rows, columns, padded = self.rows, self.columns, np.ascontiguousarray(self.pad(image, fill))
        batch, row, column, channel = padded.strides
        shape = len(image), rows.output, columns.output, rows.taps, columns.taps, image.shape[3]
        steps = batch, row * rows.stride, column * columns.stride
        steps_within = row * rows.dilation, column * columns.dilation, channel
        return np.ndarray(shape, image.dtype, padded, strides=steps + steps_within)


def slide(node: Node, size: int, taps: int, stride: int, dilation: int = 1) -> Axis:
    """One axis, under the padding in the node's options."""
    for name, value in (("window", taps), ("stride", stride), ("dilation", dilation)):
        node.require(value > 0, f"has a {name} of {value}, but it must be positive")
    padding = node.options.padding
    node.require(padding in tuple(Padding), f"has the unknown padding {padding}")
    reach = (taps - 1) * dilation + 1
    output = -(-(size if padding == Padding.SAME else size - reach + 1) // stride)
    if output <= 0:
        raise _no_fit(node, f"its window of {reach} does not fit an input of {size}")
    before = max((output - 1) * stride + reach - size, 0) // 2
    if max(before, stride, dilation) > _INT16_MAX:
        message = "has a stride, dilation or padding that overflows TFLM's 16 bits"
        taken = max(before, stride * (output > 1), dilation * (taps > 1)) > _INT16_MAX
        doubt = None if taken else "that step is never taken"
        node.tflm_misbehaves(
            message, fix="Use a window that fits the input", doubt=doubt, defect="window-overflow"
        )
    # A step that is never taken must not enter any address.
    return Axis(
        size, output, taps, stride if output > 1 else 1, dilation if taps > 1 else 1, before
    )


def _no_fit(node: Node, message: str) -> Refusal:
    main = node.graph.model.subgraphs[node.graph.entry]
    for tensor in (main.tensors[index] for index in main.inputs):
        if -1 in (tensor.shape_signature or ())[1:]:
            message += (
                f": the model's input was left open, as {list(tensor.shape_signature or ())}, "
                f"and TFLM takes the stored {list(tensor.shape)}"
            )
            return node.error(message, fix=FIXED_SHAPES, cause=Cause.SHAPE)
    return node.error(message)


def configure_window(
    node: Node, taps: tuple[int, int], channels: int, *, weighted: bool = True
) -> Window:
    """The window over the node's first input. Sets the output's shape."""
    batches, height, width, depth = node.input(0, rank=4).shape
    options = node.options
    rows = slide(node, height, taps[0], options.stride_h, options.get("dilation_h_factor", 1))
    columns = slide(node, width, taps[1], options.stride_w, options.get("dilation_w_factor", 1))
    if not weighted:
        rows, columns = rows.trimmed(), columns.trimmed()
    padded = batches * rows.span * columns.span * depth
    node.graph.limits.enforce("arena_bytes", padded, "its padded input's size", node.location())
    node.set_output_shape((batches, rows.output, columns.output, channels))
    return Window(rows, columns)
