"""From a spectrum's energies to features: bands, square root, noise, gain and logarithm.

The arithmetic is unsigned and wraps around, at the same widths as TFLM's.
"""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.fixed_point import bit_length
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.extensions.custom import Kernel
from microtwin.interpreter.ops.common.movement import layout, limit_working_memory
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.interpreter.ops.signal.operands import channel_count
from microtwin.schema import Array, Shape

_UINT16_MAX, _UINT32_MAX = 2**16 - 1, 2**32 - 1


def _leading_fraction(values: Array, bits: int) -> Array:
    """The `bits` bits that follow the highest one that is set."""
    return np.asarray(np.frexp(values)[0] * (2 << bits), np.int64) & ((1 << bits) - 1)


@dataclass(frozen=True, slots=True, eq=False)
class Terms:
    """Channel c is the sum of energy[bins] * weights from edges[c] to edges[c + 1]."""

    bins: Array
    weights: Array
    edges: Array


class FilterBank(Kernel):
    """Triangular filters. A channel rises over one band of bins and falls over the next."""

    types = ("uint32, int16, int16, int16, int16, int16 -> uint64",)
    pure = True

    def configure(self, node: Node) -> None:
        self.channels = Settings(node, "num_channels").integer("num_channels", low=1)
        for position in range(6):
            node.input(position, rank=1)
        self.terms = layout(node, range(1, 6), self.find_terms)

    def find_terms(
        self, node: Node, falling: Array, rising: Array, *band_tables: Array
    ) -> tuple[Terms, Shape]:
        bands = self.channels + 1
        enough = all(len(table) >= bands for table in band_tables)
        node.require(enough, f"needs starts and widths for {bands} bands")
        first_bin, first_weight, width = (table[:bands].astype(np.intp) for table in band_tables)
        width = np.maximum(width, 0)
        for first, size in (
            (first_bin, node.input(0).size),
            (first_weight, min(map(len, (falling, rising)))),
        ):
            inside = (width == 0) | ((first >= 0) & (first + width <= size))
            node.require(inside.all(), "has a band that reaches outside its energies or weights")
        limit_working_memory(node, 64 * int(width.sum()))
        # Two runs of terms for each channel: band c rising, then band c + 1 falling.
        band = (np.arange(2 * self.channels) + 1) // 2
        starts = np.append(0, np.cumsum(width[band]))
        run = np.repeat(np.arange(len(band)), width[band])
        step = np.arange(len(run)) - starts[run]
        at = first_weight[band[run]] + step
        weights = np.where(run % 2, falling[at], rising[at]).astype(np.uint64)
        return Terms(first_bin[band[run]] + step, weights, starts[::2]), (self.channels,)

    def execute(self, io: Operands) -> None:
        terms = self.terms(io)
        sums = np.zeros(len(terms.bins) + 1, np.uint64)
        np.add.accumulate(io.inputs[0][terms.bins] * terms.weights, out=sums[1:])
        np.subtract(sums[terms.edges[1:]], sums[terms.edges[:-1]], out=io.output)


class FilterBankSquareRoot(Kernel):
    """The root, rounded to the nearest integer, then shifted right to undo FftAutoScale."""

    types = ("uint64, int32 -> uint32",)
    pure = True

    def configure(self, node: Node) -> None:
        node.require(node.input(1).size == 1, "must have one element", node.input(1))
        if node.input(1).shape:
            node.tflm_refuses(
                "scalar-rank",
                "TFLM needs a scalar of rank 0 here",
                node.input(1),
                cause=Cause.SHAPE,
            )
        node.set_output_shape([channel_count(node)])

    def execute(self, io: Operands) -> None:
        values, shift = io.inputs[0], io.inputs[1].item()
        if not 0 <= shift < 32:
            raise io.node.failure(f"the shift is {shift}, but must be 0 to 31")
        # float64 is wrong only next to a perfect square, and then by one.
        root = np.minimum(np.sqrt(values), _UINT32_MAX).astype(np.uint64)
        root -= root * root > values
        root += values - root * root > root
        # TFLM keeps the root of a 32-bit value within 16 bits.
        largest = np.where(values > _UINT32_MAX, np.uint64(_UINT32_MAX), np.uint64(_UINT16_MAX))
        io.output[...] = np.minimum(root, largest) >> shift


class FilterBankSpectralSubtraction(Kernel):
    """Subtracts a running estimate of the noise, which is also the second output."""

    types = ("uint32 -> uint32, uint32",)

    def configure(self, node: Node) -> None:
        settings = Settings(
            node,
            "alternate_one_minus_smoothing alternate_smoothing clamping min_signal_remaining "
            "num_channels one_minus_smoothing smoothing smoothing_bits spectral_subtraction_bits",
        )
        channels = channel_count(node)
        settings.integer("num_channels", channels, channels)
        for position in (0, 1):
            node.set_output_shape([channels], position)

        def alternating(name: str) -> Array:
            pair = [settings.integer(name), settings.integer(f"alternate_{name}")]
            return np.resize(np.array(pair, np.uint64), channels)

        self.new_share, self.old_share = map(alternating, ("smoothing", "one_minus_smoothing"))
        self.least_share = np.uint64(settings.integer("min_signal_remaining"))
        self.share_bits = settings.shift("spectral_subtraction_bits")
        self.noise_bits = settings.shift("smoothing_bits")
        self.clamping = settings.flag("clamping")
        self.noise = node.state((channels,), np.uint32)

    def execute(self, io: Operands) -> None:
        signal, noise = io.inputs[0] << self.noise_bits, self.noise
        noise[...] = (signal * self.new_share + noise * self.old_share) >> self.share_bits
        removed = np.minimum(noise, signal, out=noise if self.clamping else None)
        least = ((io.inputs[0] * self.least_share) >> self.share_bits).astype(np.uint32)
        np.maximum((signal - removed) >> self.noise_bits, least, out=io.output)
        io.outputs[1][...] = noise


class PCAN(Kernel):
    """Per-channel amplitude normalisation: a gain that falls with the noise, then a soft knee.

    The table holds the gains of 0, 1 and 2, and a parabola for each bit length of the noise.
    """

    types = ("uint32, uint32, int16 -> uint32",)
    pure = True

    def configure(self, node: Node) -> None:
        self.shift = Settings(node, "snr_shift").integer("snr_shift", high=63)
        channels, noise = channel_count(node), node.input(1, rank=1)
        node.require(noise.size == channels, f"must have {channels} channels", noise)
        node.input(2, rank=1)
        node.set_output_shape([channels])

    def execute(self, io: Operands) -> None:
        signal, noise, table = io.inputs[:3]
        on_parabola = noise > 2
        at = np.where(on_parabola, 4 * bit_length(noise) - 6, noise)
        if (at + 2 * on_parabola).max() >= len(table):
            raise io.node.failure(f"the noise {noise.max()} lies beyond the table of gains")
        constant, linear, square = table.take(at + np.arange(3)[:, None], mode="clip")
        position = (_leading_fraction(noise, 10) * on_parabola).astype(np.int32)
        slope = ((square * position) >> 5) + (linear.astype(np.int32) << 5)
        gain = (constant + ((slope * position + (1 << 14)) >> 15)).astype(np.int16)
        product = np.multiply(signal, gain.astype(np.uint32), dtype=np.uint64)
        ratio = (product >> self.shift).astype(np.uint32)
        # The ratio has 12 fraction bits and the output 6: x * x / 4 below 2, then x - 1.
        io.output[...] = np.where(ratio < 2 << 12, (ratio * ratio) >> 20, (ratio >> 6) - (1 << 6))


_KNOTS = np.arange(129) / 128
LOG2_EXCESS = np.rint((np.log2(1 + _KNOTS) - _KNOTS) * 2**16).astype(np.int64)
LN_2 = round(np.log(2) * 2**16)


class FilterBankLog(Kernel):
    """output_scale * ln(x << input_correction_bits), worked out with 16 fraction bits."""

    types = ("uint32 -> int16",)
    pure = True

    def configure(self, node: Node) -> None:
        settings = Settings(node, "input_correction_bits output_scale")
        self.shift = settings.shift("input_correction_bits")
        self.scale = settings.integer("output_scale")
        node.set_output_shape([channel_count(node)])

    def execute(self, io: Operands) -> None:
        values = np.maximum(io.inputs[0] << self.shift, 1)
        fraction = _leading_fraction(values, 16)
        knot, beyond = fraction >> 9, fraction & 511
        # Shifting by 9 would interpolate. TFLM shifts by 16, which nearly drops the term.
        between = ((LOG2_EXCESS[knot + 1] - LOG2_EXCESS[knot]) * beyond) >> 16
        log2 = ((bit_length(values) - 1) << 16) + fraction + LOG2_EXCESS[knot] + between
        natural = (log2 * LN_2 + (1 << 15)) >> 16
        scaled = (natural * self.scale + (1 << 15)).astype(np.uint32) >> 16
        io.output[...] = np.minimum(scaled, np.iinfo(np.int16).max)
