"""What a file's values mean for a tensor: real values, stored integers, pixels or sound."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from microtwin.interpreter import Trait, traits_of
from microtwin.schema import (
    Array,
    InputError,
    Model,
    Op,
    Tensor,
    dequantize,
    input_normalization,
    is_quantized,
    quantize_counting,
    real_range,
    stored_range,
)
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import ImageRegion, Samples, expectation, image_layout

_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))
_FEWEST_LEVELS = 3
_SAY_WHICH = (
    "Pass --values real, with --mean and --std if they need scaling, --values pixels for pixels "
    "of 0 to 255, or --values quantized if they are the integers to store"
)
_SAY_RANGE = (
    "Say how the training scaled them: --pixel-range 0,1 (or -1,1 or 0,255), or --mean and --std"
)


@dataclass(frozen=True, slots=True)
class Converted:
    stored: Array
    """A stack of arrays in the tensor's type."""
    real: Array
    """What they stand for, before any rounding."""
    notes: tuple[str, ...] = ()
    clipped: int = 0
    coarseness: str | None = None
    """A warning, if quantising leaves next to nothing of them."""
    region: ImageRegion | None = None


def convert(
    samples: Samples, tensor: Tensor, options: InputOptions, model: Model | None = None
) -> Converted:
    """Return the samples in the tensor's type. The `model` may say more about its input."""
    if samples.faults:
        raise samples.error(samples.faults[min(samples.faults)])
    if not tensor.is_numeric or (samples.values.dtype.kind == "c" and tensor.dtype.kind != "c"):
        raise _misfit(samples, f"holds {samples.values.dtype.name}", tensor)
    found, quantized = _convert(samples, tensor, options, model), first_quantized(tensor, model)
    found = replace(found, notes=samples.notes + found.notes, region=samples.region)
    if not is_quantized(quantized) or not found.real.size:
        return found
    levels, clipped = found.stored, found.clipped
    if quantized is not tensor:
        levels, clipped = quantize_counting(np.nan_to_num(found.stored), quantized)
    # Silence is quiet by right, and a handful of values may well lie close together.
    is_coarse = (
        samples.kind != "audio"
        and int(levels.max()) - int(levels.min()) < _FEWEST_LEVELS
        and not clipped
        and len(np.unique(found.real)) > 2 * _FEWEST_LEVELS
    )
    if (clipped or is_coarse) and options.values == "auto" and not options.scales:
        reach = 4 * max(map(abs, real_range(quantized)))
        is_image = image_layout(tensor.shape) and pixel_range(quantized)
        if np.mean(np.abs(found.real) > reach) > 0.05 or (is_coarse and is_image):
            span = f"values from {found.real.min():g} to {found.real.max():g}"
            raise samples.error(f"holds {span}, but {_describe_range(quantized)}", _SAY_WHICH)
    few = f"quantising leaves at most {_FEWEST_LEVELS} levels of these values"
    coarseness = f"{few}: {_describe_range(quantized)}" if is_coarse else None
    return replace(found, clipped=clipped, coarseness=coarseness)


class FileConverter:
    """Converts a file's samples batch by batch, and keeps what to warn of at its end."""

    def __init__(self, tensor: Tensor, options: InputOptions, model: Model | None) -> None:
        self._tensor, self._options, self._model = tensor, options, model
        self._clipped = self._total = 0
        self._coarseness: set[str | None] = set()

    def convert(self, samples: Samples) -> Converted:
        converted = convert(samples, self._tensor, self._options, self._model)
        self._clipped += converted.clipped
        self._total += converted.stored.size
        self._coarseness.add(converted.coarseness)
        return converted

    def warnings(self) -> Iterator[str]:
        if None not in self._coarseness:
            yield from filter(None, self._coarseness)
        if self._clipped:
            quantized = first_quantized(self._tensor, self._model)
            yield describe_clipping(self._clipped, self._total, quantized)


def describe_clipping(clipped: int, total: int, tensor: Tensor) -> str:
    return f"{clipped:,} of {total:,} values were clipped: {_describe_range(tensor)}"


def pixel_range(tensor: Tensor) -> tuple[int, int] | None:
    """Return the real values of black and white, if an 8-bit tensor's scale shows a usual pair.

    Calibration may fall a little short of them. It never goes beyond, but a symmetric quantiser
    does, by a whole step, and its -1 to 1 may stand for 0 to 1.
    """
    if not is_quantized(tensor) or tensor.dtype.itemsize != 1:
        return None
    low, high = real_range(tensor)
    slack = 0.75 * (high - low) / 255
    covered = (ends for ends in _PIXEL_RANGES if high - low > 0.9 * (ends[1] - ends[0]))
    return next((e for e in covered if e[0] - slack < low and high < e[1] + slack), None)


def _describe_range(tensor: Tensor) -> str:
    low, high = real_range(tensor)
    return f"the quantised input {tensor.name!r} holds {low:.6g} to {high:.6g}"


def _convert(
    samples: Samples, tensor: Tensor, options: InputOptions, model: Model | None
) -> Converted:
    values, dtype = samples.values, samples.values.dtype
    if options.values == "quantized":
        is_unwrapped = samples.kind == "pixels" and tensor.type == "int8"  # By the image's reader.
        return _as_stored(samples, np.rint(values) - 128 if is_unwrapped else values, tensor)
    if options.values == "pixels":
        _refuse(samples, values, ~((values >= 0) & (values <= 255)), None, "Pixels are 0 to 255")
        samples = replace(samples, values=values.astype(np.float32), kind="pixels")
    if options.scales:
        return _normalized(samples, options.mean or (0,), options.std or (1,), tensor)
    if options.values == "real":
        return _as_real(samples, values, tensor)
    if samples.kind == "audio":
        return _convert_audio(samples, tensor)
    if samples.kind == "pixels":
        return _convert_pixels(samples, tensor, options, model)
    if dtype.kind in "fc" or (dtype.name == tensor.dtype.name and not is_quantized(tensor)):
        return _as_real(samples, values, tensor)
    if dtype.name == tensor.dtype.name:
        return _as_stored(samples, values, tensor)
    # A narrow type is a choice: these are pixels, or were quantised for another model.
    if dtype.itemsize <= 2 and (is_quantized(tensor) or tensor.dtype.kind == "f"):
        raise _misfit(samples, f"holds {dtype.name}", tensor, _SAY_WHICH)
    if is_quantized(tensor) and not np.array_equal(dequantize(values, tensor), values):
        raise _misfit(samples, "holds whole numbers, which may be quantised", tensor, _SAY_WHICH)
    return _as_real(samples, values, tensor)


def _convert_pixels(
    samples: Samples, tensor: Tensor, options: InputOptions, model: Model | None
) -> Converted:
    def scaled_to(ends: Sequence[float], why: str = "") -> Converted:
        std = 255 / (ends[1] - ends[0])
        return _normalized(samples, (0 - ends[0] * std,), (std,), tensor, why)

    if options.pixel_range:
        return scaled_to(options.pixel_range)
    shown = pixel_range(tensor)
    spans_all = shown and np.ptp(real_range(tensor)) > 0.99 * np.ptp(shown)
    if spans_all or (tensor.dtype.kind != "f" and not is_quantized(tensor)):
        offset = 128 * (tensor.type == "int8")  # As firmware stores them.
        stored = _as_stored(samples, np.rint(samples.values) - offset, tensor)
        return replace(stored, notes=("pixels stored as pixel - 128",) if offset else ())
    if model and (stated := input_normalization(model, tensor.index)):
        return _normalized(samples, stated[0], stated[1], tensor, ", as the model's metadata says")
    if shown := pixel_range(first_quantized(tensor, model)):
        return scaled_to(shown, ", as the input's scale shows")
    message = f"holds pixels, and {expectation(tensor)}, which does not show their range"
    raise samples.error(message, _SAY_RANGE)


def _convert_audio(samples: Samples, tensor: Tensor) -> Converted:
    if tensor.type == "int16":
        rounded = np.rint(samples.values)
        stored = np.clip(rounded, *stored_range(tensor))
        clipped = int(np.count_nonzero(stored != rounded))
        return Converted(stored.astype(np.int16), dequantize(stored, tensor), (), clipped)
    if tensor.dtype.kind != "f" and not is_quantized(tensor):
        raise _misfit(samples, "is audio", tensor)
    return _normalized(samples, (0,), (32768,), tensor, ", so that full scale is 1")


def _normalized(
    samples: Samples, mean: Sequence[float], std: Sequence[float], tensor: Tensor, why: str = ""
) -> Converted:
    channels, run = (tensor.shape or (1,))[-1], 1
    if samples.channels and (samples.kind == "pixels" or max(len(mean), len(std)) != channels):
        channels, run = samples.channels
    if not {len(mean), len(std)} <= {1, channels}:
        message = f"has {channels} channels, but --mean and --std have {len(mean)} and {len(std)}"
        raise samples.error(f"{message} numbers")
    with np.errstate(over="ignore"):
        values = samples.values.reshape(-1, channels, run)
        real = (values - np.array(mean, float)[:, None]) / np.array(std, float)[:, None]
    shown = (",".join(f"{number:g}" for number in numbers) for numbers in (mean, std))
    note = "scaled with --mean {} --std {}".format(*shown) + why
    return replace(_as_real(samples, real.reshape(samples.values.shape), tensor), notes=(note,))


def _as_real(samples: Samples, real: Array, tensor: Tensor) -> Converted:
    if tensor.dtype.kind in "fc":
        with np.errstate(over="ignore"):
            stored = real.astype(tensor.dtype, order="C")
        _refuse(samples, real, np.isinf(stored) & np.isfinite(real), tensor)
        return Converted(stored, real)
    if not is_quantized(tensor):
        return _as_stored(samples, real, tensor)
    _refuse(samples, real, ~np.isfinite(real), tensor)
    stored, clipped = quantize_counting(real, tensor)
    return Converted(np.ascontiguousarray(stored), real, (), clipped)


def _as_stored(samples: Samples, values: Array, tensor: Tensor) -> Converted:
    if tensor.dtype.kind in "fc":
        raise _misfit(samples, "is said to be quantised", tensor, "Leave out --values quantized")
    low, high = stored_range(tensor)
    if values.dtype.kind != "b":
        misfits = (values < low) | (values >= high + 1) | (values != np.trunc(values))
        _refuse(samples, values, misfits, tensor, _SAY_WHICH if is_quantized(tensor) else None)
    stored = values.astype(tensor.dtype, order="C")
    return Converted(stored, dequantize(stored, tensor))


def _refuse(
    samples: Samples, values: Array, misfits: Array, tensor: Tensor | None, fix: str | None = None
) -> None:
    if misfits.any():
        position = np.unravel_index(misfits.argmax(), misfits.shape)
        but = f", but {expectation(tensor)}" if tensor else ""
        raise samples.error(f"holds the value {values[position]:g}{but}", fix, int(position[0]))


def _misfit(samples: Samples, found: str, tensor: Tensor, fix: str | None = None) -> InputError:
    return samples.error(f"{found}, but {expectation(tensor)}", fix)


def first_quantized(tensor: Tensor, model: Model | None) -> Tensor:
    """Return what a float input becomes if the model starts by quantising it, or else itself."""
    found = tensor
    for operator in model.main.operators if model and tensor.dtype.kind == "f" else ():
        if model and found.index in operator.inputs:
            if operator.opcode != Op.QUANTIZE and Trait.RESHAPES not in traits_of(operator.opcode):
                break
            found = model.main.tensors[operator.outputs[0]]
            if is_quantized(found) and found.quantization and not found.quantization.per_channel:
                return found
    return tensor
