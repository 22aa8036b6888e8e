"""How a kernel for the DSP extension turns its sums into outputs, and the constants for that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.codegen.layer import Layer
from microtwin.codegen.rescaling import Sums, fit_line
from microtwin.interpreter.core.primitives import INT32, DType
from microtwin.schema import Array, integer_range


@dataclass(frozen=True, eq=False)
class Ending:
    """The templates see it in `dsp/endings.jinja`."""

    kind: Literal["line", "double", "wide", "sums"]
    """A fitted line, one of TFLM's roundings, or the sums of products for C to finish."""
    dtype: DType
    """Of the outputs."""
    starts: Array
    """The value at which each channel's sum starts."""
    constants: Array
    """[channels, 2], or [channels, 0] for the sums."""
    shift: int = 0
    clamps: tuple[tuple[str, int], ...] = ()
    """The bounds that are narrower than the type's, each after the condition that breaks it."""


def plain_sums(sums: Sums, scale_bits: Array) -> Ending | None:
    """Return the ending that leaves out bias and requantisation, unless a sum could wrap."""
    reach = np.maximum(sums.high - sums.bias, sums.bias - sums.low) << scale_bits
    empty = np.zeros((len(reach), 0), np.int64)
    return Ending("sums", INT32, np.zeros_like(reach), empty) if reach.max() < 2**31 else None


def requantized_sums(layer: Layer, sums: Sums, scale_bits: Array) -> Ending | None:
    """Return the quickest exact ending with the layer's outputs, for sums times 2^scale_bits."""
    dtype, stage = layer.output.dtype, sums.stage
    bounds = zip(("lt", "gt"), (int(stage.low), int(stage.high)), integer_range(dtype), strict=True)
    clamps = tuple((beyond, bound) for beyond, bound, end in bounds if bound != end)
    if dtype not in (np.int8, np.int16) or any(abs(bound) > 255 for _, bound in clamps):
        return None
    # A line's shift is part of an instruction, so that fewer layers could share the kernel.
    if not layer.target.small and (line := fit_line(sums, scale_bits)):
        constants = np.stack([line.slope, line.offset], axis=1)
        return Ending("line", dtype, line.start, constants, int(line.shift[0]), clamps)
    mantissa, shift, kind = (
        sums.multiplier.mantissa,
        sums.multiplier.shift,
        sums.multiplier.rounding,
    )
    fits = np.maximum(sums.high, -sums.low) < 2**31 >> scale_bits
    if kind == "double":
        is_usual = (mantissa >= 2**30) & (shift < 0) & (shift > -32) & (fits | (scale_bits == 0))
        columns = 2 * mantissa - 2**32, -(1 << 32 + shift.clip(-31, -1))
    elif kind == "wide":  # It rounds once, and its mantissa's lower half is empty.
        is_usual = (shift < 0) & (shift > -18) & fits
        columns = mantissa >> 16 << 17 + shift.clip(-17, -1), np.full_like(shift, stage.zero_point)
    if kind == "single" or not is_usual.all():
        return None
    return Ending(kind, dtype, sums.bias << scale_bits, np.stack(columns, axis=1), 0, clamps)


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
