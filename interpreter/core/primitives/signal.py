"""The primitives of TFLM's signal library. Complex numbers are interleaved pairs.

Where TFLM has no frame yet, it leaves the output as it was and clears a flag. Here that frame is 0.
"""

from microtwin.interpreter.core.primitives.formulas import Primitive
from microtwin.schema import Array


class Delay(Primitive):
    history: Array


class Framer(Primitive):
    """Cuts a stream into overlapping frames, one for each step of input."""

    size: int
    step: int
    history: Array
    steps_to_wait: Array


class OverlapAdd(Primitive):
    """The inverse of framing: adds up frames that start one step apart, the oldest first."""

    step: int
    pieces: int
    """How many steps a frame covers."""
    pending: Array


class Stacker(Primitive):
    """Lays a frame beside its neighbours in time. The first frame stands in for earlier ones."""

    step: int
    stack: Array
    started: Array
    frames_to_wait: Array


class FftAutoScale(Primitive):
    """Shifts a frame left as far as it fits, and gives the shift too."""


class Fft(Primitive):
    """A real FFT of each row. All but the forward float one divide by the length."""

    length: int
    rows: int
    inverse: bool
    radices: tuple[int, ...]
    """The stages of TFLM's transform, or none if it cannot take this length."""


class Energy(Primitive):
    """The squared magnitudes of a range of bins. The others, which TFLM never writes, are 0."""

    start: int
    end: int


class FilterBank(Primitive):
    """Channel c is the sum of energy[bins] * weights from edges[c] to edges[c + 1]."""

    bins: Array
    weights: Array
    edges: Array


class SpectralSubtraction(Primitive):
    """Subtracts a running estimate of the noise, which is also the second output."""

    new_share: Array
    old_share: Array
    least_share: int
    share_bits: int
    noise_bits: int
    clamping: bool
    noise: Array
