"""Saving a model's outputs in the format that the file's name promises."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from microtwin.schema import Array, Location, Tensor, UsageError, dequantize, squeezed
from microtwin.tools.inputs.options import USUAL_SAMPLE_RATE
from microtwin.tools.inputs.reading import Notify
from microtwin.tools.inputs.samples import image_layout
from microtwin.tools.io.files import PathLike, atomic_file, write_arrays
from microtwin.tools.io.sources import C_SOURCES, SUFFIXES

_FORMATS = (".npz", ".npy", ".bin", ".csv", ".png", ".wav")
_OTHER_FORMATS = (".tflite", ".circle", *C_SOURCES, ".json", ".html")
_MOST_SOUND_CHANNELS = 8
_MOST_OVERSHOOT = 32
"""Further beyond 0 to 255, an output is not an image of the usual range."""


def refuse_misleading_name(path: PathLike, suffix: str) -> None:
    """Refuse a name that suggests another format than that of `suffix`."""
    found = Path(path).suffix.lower()
    if found not in (suffix, ".bin", ".dat") and found in (*SUFFIXES, *_OTHER_FORMATS):
        message = f"is named as a {found} file, but would not be one"
        raise UsageError(message, Location(str(path)), f"End the name in {suffix}")


def output_format(path: PathLike, tensors: Sequence[Tensor], runs: int = 1) -> str:
    """Return the suffix, if it can hold these outputs. Ask before the work, to fail early."""
    suffix, where = Path(path).suffix.lower() or ".npz", Location(str(path))
    if suffix not in _FORMATS:
        fix = f"End the name in one of: {' '.join(_FORMATS)}"
        raise UsageError(f"cannot be written as {suffix}", where, fix)
    fault = None
    if suffix not in (".npz", ".csv") and len(tensors) != 1:
        fault = "one output"
    elif suffix != ".npz" and any(t.dtype.kind not in "biuf" or not t.size for t in tensors):
        fault = "plain numbers"
    elif suffix == ".png" and (runs != 1 or not image_layout(tensors[0].shape)):
        fault = "one image of 1, 3 or 4 channels"
    elif suffix == ".wav" and _sound_channels(tensors[0]) > _MOST_SOUND_CHANNELS:
        fault = "a row of samples"
    if fault:
        found = ", ".join(tensor.describe() for tensor in tensors) or "nothing"
        found += f" in each of {runs:,} runs" if runs > 1 else ""
        raise UsageError(f"can hold only {fault}, but the model gives {found}", where, "Use .npz")
    return suffix


def write_outputs(
    path: PathLike,
    stacks: Sequence[Array],
    tensors: Sequence[Tensor],
    *,
    real: bool = False,
    sample_rate: float | None = None,
    warn: Notify = warnings.warn,
) -> None:
    """Write the outputs. Each stack holds a tensor's values, with the runs along its first axis."""
    suffix = output_format(path, tensors, len(stacks[0]) if stacks else 1)
    # A sound file has no place for a scale, so only 16-bit samples can stay as they are stored.
    if real or (suffix == ".wav" and tensors[0].type != "int16"):
        stacks = [_real_values(*pair) for pair in zip(stacks, tensors, strict=True)]
    arrays = [stack[0] if len(stack) == 1 else stack for stack in stacks]
    if suffix == ".npz":
        write_arrays(path, {f"output_{i}": array for i, array in enumerate(arrays)})
        return
    with atomic_file(path) as file:
        if suffix == ".npy":
            np.save(file, arrays[0], allow_pickle=False)
        elif suffix == ".bin":
            file.write(arrays[0].tobytes())
        elif suffix == ".csv":
            file.writelines(f"{','.join(cells)}\n".encode() for cells in _table(stacks))
        elif suffix == ".png":
            file.write(_png(arrays[0], path, warn))
        else:
            file.write(_wav(stacks[0].reshape(-1, _sound_channels(tensors[0])), sample_rate))


def _real_values(stack: Array, tensor: Tensor) -> Array:
    values = dequantize(stack, tensor)
    return stack if values is stack else values.astype(np.float32)


def _table(stacks: Sequence[Array]) -> Iterator[Iterable[str]]:
    """Yield a header, and a row for each run. Floats have the fewest digits that read back."""
    flat = [stack.reshape(len(stack), -1) for stack in stacks]
    flat = [rows.view(np.uint8) if rows.dtype == bool else rows for rows in flat]
    yield (f"output_{i}[{n}]" for i, rows in enumerate(flat) for n in range(rows.shape[1]))
    for run in zip(*flat, strict=True):
        yield (str(value) for row in run for value in row)


def _png(values: Array, path: PathLike, warn: Notify) -> bytes:
    """Encode int8 as value + 128, other integers as they are, and real values times 255."""
    from PIL import Image

    layout = image_layout(values.shape)
    assert layout is not None
    if values.dtype.kind in "fb":
        levels = np.rint(values.astype(np.float64) * 255)
    else:
        levels = values.astype(np.float64) + (128 if values.dtype == np.int8 else 0)
    pixels = np.clip(np.nan_to_num(levels), 0, 255)
    span = f"they run from {values.min():.6g} to {values.max():.6g}"
    if not np.abs(pixels - levels).max() < _MOST_OVERSHOOT:
        message = f"cannot hold these values as pixels: {span}"
        raise UsageError(message, Location(str(path)), "Use .npy")
    if clipped := np.count_nonzero(pixels != levels):
        warn(f"{path}: {clipped:,} values lie just beyond black and white, and are clipped: {span}")
    planes = pixels.reshape(-1, *layout[:2]).transpose(1, 2, 0)
    pixels = (planes if layout.channels_first else pixels).reshape(layout[:3]).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if layout.channels == 1 else pixels)
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _sound_channels(tensor: Tensor) -> int:
    return tensor.size // (squeezed(tensor.shape) or (1,))[0]


def _wav(sound: Array, rate: float | None) -> bytes:
    """Encode in memory, as soundfile prints and drops the errors of a Python file."""
    import soundfile

    subtype, content = "PCM_16" if sound.dtype == np.int16 else "FLOAT", io.BytesIO()
    sound = sound if sound.dtype == np.int16 else sound.astype(np.float32)
    soundfile.write(content, sound, round(rate or USUAL_SAMPLE_RATE), subtype, format="WAV")
    return content.getvalue()
