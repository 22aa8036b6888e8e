"""How a kernel for the DSP extension turns its sums into outputs, and the constants for that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.codegen.layer import Layer
from microtwin.codegen.rescaling import Sums, fit_line
from microtwin.schema import Array


@dataclass(frozen=True, eq=False)
class Ending:
    """The templates see it in `dsp/endings.jinja`."""

    kind: Literal["line", "double", "sums"]
    """A fitted line, TFLM's double rounding, or the int32 sums of products for C to finish."""
    starts: Array
    """The value at which each channel's sum starts."""
    constants: Array
    """[channels, 2], or [channels, 0] for the sums."""
    shift: int = 0
    low: int = -128
    high: int = 127


def plain_sums(sums: Sums, scale_bits: Array) -> Ending | None:
    """Return the ending that leaves out bias and requantisation, unless a sum could wrap."""
    reach = np.maximum(sums.high - sums.bias, sums.bias - sums.low) << scale_bits
    empty = np.zeros((len(reach), 0), np.int64)
    return Ending("sums", np.zeros_like(reach), empty) if reach.max() < 2**31 else None


def byte_outputs(layer: Layer, sums: Sums, scale_bits: Array) -> Ending | None:
    """Return the quickest exact ending with int8 outputs, for sums times 2^scale_bits."""
    if layer.output.dtype != np.int8:
        return None
    stage, multiplier = sums.stage, sums.multiplier
    bounds = int(stage.low), int(stage.high)
    # A line's shift is part of an instruction, so that fewer layers could share the kernel.
    if not layer.target.small and (line := fit_line(sums, scale_bits)):
        constants = np.stack([line.slope, line.offset], axis=1)
        return Ending("line", line.start, constants, int(line.shift[0]), *bounds)
    is_usual = (multiplier.mantissa >= 2**30) & (multiplier.shift < 0) & (multiplier.shift > -32)
    fits = (np.maximum(sums.high, -sums.low) < 2**23) | (scale_bits == 0)
    if multiplier.rounding != "double" or not np.all(is_usual & fits):
        return None
    constants = np.stack([2 * multiplier.mantissa - 2**32, -(1 << 32 + multiplier.shift)], axis=1)
    return Ending("double", sums.bias << scale_bits, constants, 0, *bounds)


def stream(
    header: list[int], starts: Array, weights: Iterable[Array], constants: Array, group: int
) -> Array:
    """Return the words that a kernel reads in order: a header, and then for each group of channels
    its starts, its weights and its constants. `weights` has an array of bytes for each group."""
    parts = [np.array(header, np.int32)]
    for index, data in enumerate(weights):
        channels = slice(index * group, (index + 1) * group)
        words = np.frombuffer(data.tobytes() + bytes(-data.nbytes % 4), "<i4")
        parts += [starts[channels], words, constants[channels].ravel()]
    return np.concatenate(parts).astype(np.int32)
