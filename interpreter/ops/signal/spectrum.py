"""From a frame of samples to its spectrum and back. Complex numbers are interleaved pairs."""

import numpy as np

from microtwin.interpreter.core.fixed_point import round_half_away
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.extensions.custom import Kernel
from microtwin.interpreter.ops.common.movement import limit_working_memory
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.interpreter.ops.signal.integer_fft import IntegerFft, radices
from microtwin.interpreter.ops.signal.operands import channel_count, check_type_option, frames_shape
from microtwin.schema import Array

_INT16 = np.iinfo(np.int16)


class Window(Kernel):
    types = ("int16, int16 -> int16",)
    pure = True

    def configure(self, node: Node) -> None:
        self.shift = Settings(node, "shift").shift("shift")
        source, weights = node.input(0), node.input(1, rank=1)
        message = f"has {weights.size} weights, which do not tile {source.describe()}"
        node.require(weights.size and source.size % weights.size == 0, message, weights)
        node.set_output_shape(frames_shape(node))

    def execute(self, io: Operands) -> None:
        samples, weights = io.inputs[:2]
        products = np.multiply(samples.reshape(-1, weights.size), weights, dtype=np.int32)
        clamped = np.minimum(np.maximum(products >> self.shift, _INT16.min), _INT16.max)
        io.output[...] = clamped.reshape(io.output.shape)


def _peak(samples: Array) -> int:
    """The largest magnitude as TFLM finds it, or 0 if it finds none.

    Its running maximum is an int16, which a sample of -32768 turns negative. All that came before
    is then forgotten, and so are the negative samples that rise from there.
    """
    if samples.min() == _INT16.min:
        tail = samples[np.flatnonzero(samples == _INT16.min)[-1] :]
        recovered = np.logical_or.accumulate((tail[1:] >= 0) | (tail[1:] <= tail[:-1]))
        samples = tail[1:][recovered]
    return int(np.abs(samples).max(initial=0))


class FftAutoScale(Kernel):
    """Shifts a frame left as far as it fits, and gives the shift too."""

    types = ("int16 -> int16, int32",)
    pure = True

    def configure(self, node: Node) -> None:
        node.set_output_shape([channel_count(node)])
        node.set_output_shape([], 1)

    def execute(self, io: Operands) -> None:
        peak = _peak(io.inputs[0])
        shift = 15 - peak.bit_length() if peak else 0
        np.left_shift(io.inputs[0], shift, out=io.output)
        io.outputs[1][...] = shift


class _Fft(Kernel):
    types = each("T -> T", "float32 int16 int32")
    pure = True

    def prepare_transform(self, node: Node, inverse: bool) -> None:
        settings = Settings(node, "T fft_length")
        check_type_option(node, settings)
        self.length = settings.integer("fft_length", low=2)
        node.require(self.length % 2 == 0, f"has the odd fft_length {self.length}")
        self.rows = node.input(0).size // frames_shape(node)[-1]
        limit_working_memory(node, 32 * self.rows * self.length)
        self.integer_fft = None
        if not (stages := radices(self.length)):
            message = f"TFLM crashes on an fft_length of {self.length}"
            node.tflm_misbehaves(
                "fft-length", message, fix="Use 4 or more, with no prime factor over 5"
            )
        elif node.output.dtype.kind == "i":
            self.integer_fft = IntegerFft(stages, node.output.dtype, inverse)

    def store_exact(self, values: Array, output: Array) -> None:
        if output.dtype.kind == "i":
            bounds = np.iinfo(output.dtype)
            values = np.clip(round_half_away(values), bounds.min, bounds.max)
        output[...] = values.reshape(output.shape)


class Rfft(_Fft):
    """Only the integer forms divide by the length."""

    def configure(self, node: Node) -> None:
        self.prepare_transform(node, inverse=False)
        *outer, samples = frames_shape(node)
        message = f"has frames of {samples} samples, more than the fft_length {self.length}"
        node.require(samples <= self.length, message, node.input(0))
        node.set_output_shape([*outer, self.length + 2])

    def execute(self, io: Operands) -> None:
        frames = np.zeros((self.rows, self.length), io.output.dtype)
        frames[:, : io.inputs[0].shape[-1]] = io.inputs[0].reshape(self.rows, -1)
        if self.integer_fft:
            io.output[...] = self.integer_fft.forward(frames).reshape(io.output.shape)
        else:
            divisor = self.length if io.output.dtype.kind == "i" else 1
            spectrum = np.fft.rfft(frames.astype(np.float64)) / divisor
            self.store_exact(spectrum.view(np.float64), io.output)


class Irfft(_Fft):
    def configure(self, node: Node) -> None:
        self.prepare_transform(node, inverse=True)
        *outer, values = frames_shape(node)
        message = f"has {values} values a frame, but an fft_length of {self.length} needs two more"
        node.require(values == self.length + 2, message, node.input(0))
        node.set_output_shape([*outer, self.length])

    def execute(self, io: Operands) -> None:
        pairs = io.inputs[0].reshape(self.rows, -1, 2)
        if self.integer_fft:
            io.output[...] = self.integer_fft.backward(pairs).reshape(io.output.shape)
        else:
            spectrum = pairs.astype(np.float64).view(np.complex128)[..., 0]
            self.store_exact(np.fft.irfft(spectrum), io.output)


class Energy(Kernel):
    """The squared magnitude of a range of bins. The others, which TFLM never writes, are 0."""

    types = ("int16 -> uint32",)
    pure = True

    def configure(self, node: Node) -> None:
        settings, bins = Settings(node, "end_index start_index"), channel_count(node) // 2
        # TFLM lets the output stop anywhere after the last bin that it writes.
        if len(node.output.shape) != 1 or node.output.size < 0:
            node.set_output_shape([bins])
        self.end = settings.integer("end_index", high=min(bins, node.output.size))
        self.start = settings.integer("start_index", high=self.end)

    def execute(self, io: Operands) -> None:
        squares = np.square(io.inputs[0][2 * self.start : 2 * self.end], dtype=np.int64)
        io.output[...] = 0
        io.output[self.start : self.end] = squares[::2] + squares[1::2]
