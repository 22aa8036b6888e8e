"""The real-or-quantised rule: what a file's values mean for a tensor."""

from dataclasses import dataclass, replace

import numpy as np

from microtwin.schema import Array, InputError, Location, Tensor
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.quantization import (
    dequantize,
    integer_range,
    is_quantized,
    quantize_counting,
    real_range,
)
from microtwin.tools.inputs.samples import Samples, expectation

_FEWEST_LEVELS = 3
_SAY_WHICH = (
    "Pass --values real, with --mean and --std if they need scaling, --values pixels for shades "
    "of 0 to 255, or --values quantized if they are the integers to store"
)


@dataclass(frozen=True, slots=True)
class Converted:
    stored: Array
    """A stack of arrays in the tensor's type."""
    real: Array
    """What they stand for, before any rounding."""
    notes: tuple[str, ...]
    clipped: int = 0
    is_coarse: bool = False
    """Whether quantising leaves next to nothing of them."""


def convert(
    samples: Samples, tensor: Tensor, options: InputOptions, quantized: Tensor | None = None
) -> Converted:
    """`quantized` is what the model makes of a float input, as `first_quantized` finds it."""
    if samples.faults:
        raise InputError(samples.faults[min(samples.faults)], Location(samples.source))
    if not tensor.is_numeric or (samples.values.dtype.kind == "c" and tensor.dtype.kind != "c"):
        raise _wrong_type(samples, tensor)
    found = _convert(samples, tensor, options)
    levels, clipped = found.stored, found.clipped
    if quantized and quantized is not tensor:
        levels, clipped = quantize_counting(np.nan_to_num(found.stored), quantized)
    elif not is_quantized(tensor):
        return found
    # Silence is quiet by right, and a handful of values may well lie close together.
    is_coarse = (
        samples.kind != "audio"
        and int(levels.max()) - int(levels.min()) < _FEWEST_LEVELS
        and not clipped
        and len(np.unique(found.real)) > 2 * _FEWEST_LEVELS
    )
    return replace(found, clipped=clipped, is_coarse=is_coarse)


def are_real_values(
    extremes: Array | None, as_floats: bool, tensor: Tensor, options: InputOptions, source: str
) -> bool:
    """Whether a file's numbers are real, from their extremes if all are whole.

    `as_floats` says that they are written as 1.0 or 1e+00, as np.savetxt writes integers too.
    """
    if extremes is None or not is_quantized(tensor) or options.values != "auto" or options.scales:
        return extremes is None
    (low, high), (least, most) = extremes, real_range(tensor)
    lowest, highest = integer_range(tensor)
    step = (most - least) / (highest - lowest)
    may_be_real = least - step <= low and high <= most + step
    may_be_stored = lowest <= low and high <= highest
    # Stored integers would hardly keep to -1, 0 and 1.
    are_flags = max(-low, high) <= 1
    readings = [dequantize(np.full(tensor.shape, end), tensor) - end for end in extremes]
    if not may_be_real or not (as_floats or are_flags) or not np.any(readings):
        return False
    if as_floats and (are_flags or not may_be_stored):
        return True
    message = f"holds whole numbers from {low:g} to {high:g}, which may be real or quantised: "
    raise InputError(message + expectation(tensor), Location(source), _SAY_WHICH)


def describe_clipping(clipped: int, total: int, tensor: Tensor) -> str:
    return f"{clipped:,} of {total:,} values were clipped: {_describe_range(tensor)}"


def describe_coarseness(tensor: Tensor) -> str:
    return (
        f"quantising leaves at most {_FEWEST_LEVELS} levels of these values: "
        f"{_describe_range(tensor)}. Scale them as in training, with --mean and --std; "
        "--values real takes a picture's 0 to 255 as they are"
    )


def _describe_range(tensor: Tensor) -> str:
    low, high = real_range(tensor)
    return f"the quantised input {tensor.name!r} holds {low:.6g} to {high:.6g}"


def _convert(samples: Samples, tensor: Tensor, options: InputOptions) -> Converted:
    if options.values == "quantized":
        if samples.kind == "pixels" and tensor.type == "int8":
            return _convert_pixels(samples, tensor)  # The picture's reader has unwrapped them.
        return _as_stored(samples, samples.values, tensor)
    if options.values == "pixels":
        if (beyond := ~((samples.values >= 0) & (samples.values <= 255))).any():
            message = (
                f"holds the value {samples.values[beyond][0]:g}, which is no shade of 0 to 255"
            )
            raise InputError(message, Location(samples.source), "Leave out --values pixels")
        samples = replace(samples, values=samples.values.astype(np.float32), kind="pixels")
    if options.scales:
        note = f"scaled as (value - {_listed(options.mean, 0)}) / {_listed(options.std, 1)}"
        return _as_real(samples, _normalized(samples, options), tensor, note)
    if options.values == "real":
        return _as_real(samples, samples.values, tensor)
    by_kind = {"numbers": _convert_numbers, "pixels": _convert_pixels, "audio": _convert_audio}
    return by_kind[samples.kind](samples, tensor)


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
    if tensor.type == "int8":
        note = "pixels stored as pixel - 128; --mean and --std scale them otherwise"
        return _as_stored(samples, np.rint(samples.values) - 128, tensor, note)
    if tensor.type == "uint8" or (tensor.dtype.kind != "f" and not is_quantized(tensor)):
        note = "pixels stored as they are; --mean and --std scale them"
        return _as_stored(samples, np.rint(samples.values), tensor, note)
    note = "pixels scaled as pixel / 255; --mean and --std scale them otherwise"
    return _as_real(samples, samples.values / 255, tensor, note)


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
    stored, clipped = quantize_counting(real, tensor)
    return Converted(np.ascontiguousarray(stored), real, samples.notes + notes, clipped)


def _as_stored(samples: Samples, values: Array, tensor: Tensor, *notes: str) -> Converted:
    if tensor.dtype.kind in "fc":
        message = f"is said to be quantised, but {expectation(tensor)}"
        raise InputError(message, Location(samples.source), "Leave out --values quantized")
    low, high = integer_range(tensor)
    fix = _SAY_WHICH if is_quantized(tensor) else None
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
