"""How a kernel for the DSP extension turns its sums into outputs, and the constants for that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.codegen.layer import Layer
from microtwin.codegen.rescaling import Sums, fit_line
from microtwin.interpreter.core.primitives import INT32, DType
from microtwin.schema import Array, integer_range

Kind = Literal["line", "double", "any_double", "wide", "sums"]


@dataclass(frozen=True, eq=False)
class Ending:
    """The templates see it in `dsp/endings.jinja`."""

    kind: Kind
    """A fitted line, one of TFLM's roundings, or the sums of products for C to finish. Only the
    second form of double rounding takes multipliers of a half and more."""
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
    mantissa, shift = sums.multiplier.mantissa, sums.multiplier.shift
    reach, left, right = np.maximum(sums.high, -sums.low), shift.clip(0, 31), -shift.clip(-31, 0)
    fits, is_right = reach < 2**31 >> scale_bits, (shift < 0) & (shift > -32)
    is_double = (mantissa >= 2**30) & (sums.multiplier.rounding == "double")
    kind: Kind
    if np.all(is_double & is_right & (fits | (scale_bits == 0))):  # It wraps as TFLM does.
        kind, columns = "double", (2 * mantissa - 2**32, -(1 << 32 - right))
    elif np.all(is_double & fits & (right < 24) & (reach < (2**30 >> left) // left.clip(1))):
        kind, columns = "any_double", (2 * mantissa - 2**32, left - (1 << 31 - right))
    elif sums.multiplier.rounding == "wide" and np.all(is_right & fits & (right < 18)):
        kind, columns = (
            "wide",
            (mantissa >> 16 << 17 - right, np.full_like(shift, stage.zero_point)),
        )
    else:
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
