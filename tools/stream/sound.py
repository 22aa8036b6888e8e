"""A sound file of any length, in blocks at the model's rate."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import soundfile

from microtwin.schema import Array, InputError, Location, Tensor, squeezed
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.audio import open_sound, resample, wanted_rate
from microtwin.tools.inputs.options import USUAL_SAMPLE_RATE
from microtwin.tools.inputs.quantization import is_quantized, real_range
from microtwin.tools.inputs.samples import Samples, expectation
from microtwin.tools.inputs.sources import InputFile, open_file
from microtwin.tools.stream.windows import Windows

_BLOCK_SAMPLES = 160_000
_LOUDEST = 4
"""A quantised input that reaches further than this was not calibrated on sound."""


def open_sound_blocks(
    file: InputFile, tensor: Tensor, options: InputOptions, files: ExitStack
) -> tuple[int, int, int, Iterator[Samples]]:
    """The channels, the length and the rate as the tensor takes them, and the blocks."""
    where, stream, notes = Location(str(file)), files.enter_context(open_file(file)), []
    if file.suffix.lower() == ".pcm":
        rate = options.sample_rate or USUAL_SAMPLE_RATE
        sound = files.enter_context(
            soundfile.SoundFile(stream, "r", rate, 1, "PCM_16", "LITTLE", "RAW")
        )
        notes.append(f"a .pcm file is taken as one channel of 16-bit samples at {rate:,} Hz")
    else:
        sound = files.enter_context(open_sound(stream, where))
    rate, shape = wanted_rate(sound.samplerate, options, where), squeezed(tensor.shape)
    width = sound.channels if len(shape) == 2 and sound.channels == min(shape) else 1
    if (len(shape) > 1 and width == 1) or not _suits_sound(tensor, options):
        fix = "Give the model that computes them, as --front-end MODEL --hop 20ms"
        raise InputError(f"is sound, but {expectation(tensor)}, which suits features", where, fix)
    blocks = _read(sound, width, where)
    if width != sound.channels:
        notes.append(f"{sound.channels} channels averaged to one")
    if rate != sound.samplerate:
        notes.append(f"resampled from {sound.samplerate:,} to {rate:,} Hz")
        blocks = _resampled(blocks, sound.samplerate, rate, width)
    pieces = (Samples(str(file), block * 32768, "audio", tuple(notes)) for block in blocks)
    return width, sound.frames * rate // sound.samplerate, rate, pieces


def _suits_sound(tensor: Tensor, options: InputOptions) -> bool:
    """Sound swings both ways, and not far. A user who scales it knows better."""
    if tensor.type == "int16" or not is_quantized(tensor):
        return True
    low, high = real_range(tensor)
    is_scaled = options.values != "auto" or options.scales
    return bool(is_scaled or -_LOUDEST < low < 0 < high < _LOUDEST)


def _read(sound: Any, width: int, where: Location) -> Iterator[Array]:
    while len(block := sound.read(_BLOCK_SAMPLES // width, always_2d=True)):
        if not np.isfinite(block).all():
            raise InputError("holds samples that are not finite", where)
        yield block if width == sound.channels else block.mean(axis=1, keepdims=True)


def _resampled(blocks: Iterable[Array], old: int, new: int, width: int) -> Iterator[Array]:
    """Two seconds at a time, with one more on each side to take the filter's ringing."""
    windows, taken, given = Windows(4 * old, 2 * old), 0, 0
    windows.push(np.zeros((old, width)))

    def push(block: Array) -> Iterator[Array]:
        nonlocal given
        for window in windows.push(block):
            kept = resample(window.T, 4 * new)[new : 3 * new][: taken * new // old - given]
            given += len(kept)
            yield kept

    for block in blocks:
        taken += len(block)
        yield from push(block)
    yield from push(np.zeros((3 * old, width)))
