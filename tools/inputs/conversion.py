"""The real-or-quantised rule: what a file's values mean for a tensor."""

from dataclasses import dataclass

import numpy as np

from microtwin.schema import InputError, Location, Tensor
from microtwin.schema.tensor import Array
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.quantization import dequantize, integer_range, is_quantized, quantize
from microtwin.tools.inputs.samples import Samples, expectation

_SAY_WHICH = (
    "Pass --values real, with --mean and --std if they need scaling, "
    "or --values quantized if they are the integers to store"
)


@dataclass(frozen=True, slots=True)
class Converted:
    stored: Array
    """A stack of arrays in the tensor's type."""
    real: Array
    """What they stand for, before any rounding."""
    notes: tuple[str, ...]
    clipped: int = 0


def convert(samples: Samples, tensor: Tensor, options: InputOptions) -> Converted:
    if not tensor.is_numeric or (samples.values.dtype.kind == "c" and tensor.dtype.kind != "c"):
        raise _wrong_type(samples, tensor)
    if options.values == "quantized":
        if samples.kind == "pixels" and tensor.type == "int8":
            return _as_signed_bytes(samples, tensor, "pixels copied byte for byte into int8")
        return _as_stored(samples, samples.values, tensor)
    if options.scales:
        note = f"scaled as (value - {_listed(options.mean, 0)}) / {_listed(options.std, 1)}"
        return _as_real(samples, _normalized(samples, options), tensor, note)
    if options.values == "real":
        return _as_real(samples, samples.values, tensor)
    by_kind = {"numbers": _convert_numbers, "pixels": _convert_pixels, "audio": _convert_audio}
    return by_kind[samples.kind](samples, tensor)


def describe_clipping(clipped: int, total: int, tensor: Tensor) -> str:
    ends = [dequantize(np.full(tensor.shape, end), tensor) for end in integer_range(tensor)]
    return (
        f"{clipped:,} of {total:,} values were clipped: the input {tensor.name!r} holds only "
        f"{ends[0].min():.6g} to {ends[1].max():.6g}"
    )


def _convert_numbers(samples: Samples, tensor: Tensor) -> Converted:
    values, dtype = samples.values, samples.values.dtype
    if dtype.kind in "fc":
        return _as_real(samples, values, tensor)
    if dtype.name == tensor.dtype.name:
        return _as_stored(samples, values, tensor)
    # A narrow type is a choice: these are pixels, or were quantised for another model.
    if dtype.itemsize <= 2 and (is_quantized(tensor) or tensor.dtype.kind == "f"):
        raise _wrong_type(samples, tensor, _SAY_WHICH)
    if not is_quantized(tensor):
        return _as_real(samples, values, tensor)
    note = "whole numbers taken as already quantised; --values real takes them as real"
    return _as_stored(samples, values, tensor, note)


def _convert_pixels(samples: Samples, tensor: Tensor) -> Converted:
    if tensor.type == "int8" and _shows_signed_bytes(samples.values):
        note = (
            "pixels copied byte for byte into int8, as their shades wrap from 255 to 0 "
            "like those of an int8 frame saved as a picture; --mean and --std take them as pixels"
        )
        return _as_signed_bytes(samples, tensor, note)
    if tensor.type == "int8":
        note = "pixels stored as pixel - 128; --mean and --std scale them otherwise"
        return _as_stored(samples, np.rint(samples.values) - 128, tensor, note)
    if tensor.type == "uint8" or (tensor.dtype.kind != "f" and not is_quantized(tensor)):
        note = "pixels stored as they are; --mean and --std scale them"
        return _as_stored(samples, np.rint(samples.values), tensor, note)
    note = "pixels scaled as pixel / 255; --mean and --std scale them otherwise"
    return _as_real(samples, samples.values / 255, tensor, note)


def _shows_signed_bytes(pixels: Array) -> bool:
    """Whether a grey picture is a smooth photograph only when its bytes are read as int8.

    TFLM's person.bmp is such a frame: 251 neighbours jump across nearly the whole range, and none
    do as int8. Line art jumps too, but has few shades or one that dominates.
    """
    plane = np.squeeze(pixels)
    if plane.ndim != 2:
        return False
    unsigned = np.rint(plane).astype(np.uint8)

    def wraps(shades: Array) -> int:
        steps = (np.abs(np.diff(shades.astype(np.int16), axis=axis)) for axis in (0, 1))
        return sum(int(np.count_nonzero(step >= 224)) for step in steps)

    shades = np.bincount(unsigned.reshape(-1))
    if np.count_nonzero(shades) < 192 or shades.max() > plane.size / 8:
        return False
    return wraps(unsigned) > max(100 * wraps(unsigned.view(np.int8)), plane.size // 100)


def _as_signed_bytes(samples: Samples, tensor: Tensor, note: str) -> Converted:
    return _as_stored(samples, np.rint(samples.values).astype(np.uint8).view(np.int8), tensor, note)


def _convert_audio(samples: Samples, tensor: Tensor) -> Converted:
    if tensor.type == "int16":
        rounded = np.rint(samples.values)
        stored = np.clip(rounded, *integer_range(tensor))
        notes = (*samples.notes, "audio stored as 16-bit samples")
        clipped = int(np.count_nonzero(stored != rounded))
        return Converted(stored.astype(np.int16), dequantize(stored, tensor), notes, clipped)
    if tensor.dtype.kind != "f" and not is_quantized(tensor):
        raise InputError(f"is audio, but {expectation(tensor)}", Location(samples.source))
    note = "audio scaled as 16-bit sample / 32768; --mean and --std scale it otherwise"
    return _as_real(samples, samples.values / 32768, tensor, note)


def _as_real(samples: Samples, real: Array, tensor: Tensor, *notes: str) -> Converted:
    if tensor.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            stored = real.astype(tensor.dtype, order="C")
        _refuse(samples, real, np.isinf(stored) & np.isfinite(real), tensor)
        return Converted(stored, real, samples.notes + notes)
    if not is_quantized(tensor):
        return _as_stored(samples, real, tensor, *notes)
    _refuse(samples, real, ~np.isfinite(real), tensor)
    stored, clipped = quantize(real, tensor)
    return Converted(np.ascontiguousarray(stored), real, samples.notes + notes, clipped)


def _as_stored(samples: Samples, values: Array, tensor: Tensor, *notes: str) -> Converted:
    if tensor.dtype.kind in "fc":
        message = f"is said to be quantised, but {expectation(tensor)}"
        raise InputError(message, Location(samples.source), "Leave out --values quantized")
    low, high = integer_range(tensor)
    fix = "If they are real values, pass --values real" if is_quantized(tensor) else None
    if values.dtype.kind != "b":
        misfits = (values < low) | (values >= high + 1) | (values != np.trunc(values))
        _refuse(samples, values, misfits, tensor, fix)
    stored = values.astype(tensor.dtype, order="C")
    return Converted(stored, dequantize(stored, tensor), samples.notes + notes)


def _normalized(samples: Samples, options: InputOptions) -> Array:
    values = np.moveaxis(samples.values, samples.channel_axis, -1)
    channels = values.shape[-1] if values.ndim > 1 else 1
    for name, numbers in (("mean", options.mean), ("std", options.std)):
        if len(numbers) not in (0, 1, channels):
            message = f"has {channels} channels, but --{name} has {len(numbers)} numbers"
            raise InputError(message, Location(samples.source))
    with np.errstate(over="ignore"):
        scaled = (values - np.array(options.mean or [0.0])) / np.array(options.std or [1.0])
    return np.asarray(np.moveaxis(scaled, -1, samples.channel_axis))


def _listed(numbers: tuple[float, ...], default: float) -> str:
    listed = ", ".join(f"{number:g}" for number in numbers or (default,))
    return f"[{listed}]" if len(numbers) > 1 else listed


def _refuse(
    samples: Samples, values: Array, misfits: Array, tensor: Tensor, fix: str | None = None
) -> None:
    if misfits.any():
        position = np.unravel_index(misfits.argmax(), misfits.shape)
        message = f"holds the value {values[position]:g}, but {expectation(tensor)}"
        raise InputError(message, Location(samples.locate(int(position[0]))), fix)


def _wrong_type(samples: Samples, tensor: Tensor, fix: str | None = None) -> InputError:
    message = f"holds {samples.values.dtype.name}, but {expectation(tensor)}"
    return InputError(message, Location(samples.source), fix)
