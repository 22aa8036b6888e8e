"""Sound as a model's samples: a whole recording in blocks, or a clip as one sample."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import soundfile
import soxr

from microtwin.schema import Array, Tensor, is_quantized, real_range, squeezed
from microtwin.tools.inputs.options import USUAL_SAMPLE_RATE, InputOptions
from microtwin.tools.inputs.samples import Samples, expectation
from microtwin.tools.io.sources import InputFile

_BLOCK_SAMPLES = 160_000
_UNKNOWN_LENGTH = 2**63 - 1
_RATES = range(1, 10_000_000)
_LARGEST_SAMPLE = 1e30
_LOUDEST = 4
"""A quantised input that reaches further than this was not calibrated on sound."""


def sound_samples(
    file: InputFile, tensor: Tensor, options: InputOptions
) -> tuple[int, int, float, Iterator[Samples]]:
    """Return the channels, the length and the rate as the tensor takes them, and the blocks."""
    with _open_sound(file, options.sample_rate) as sound:
        its_channels, its_length, its_rate = sound.channels, sound.frames, sound.samplerate
    rate, shape = options.sample_rate or its_rate, squeezed(tensor.shape)
    if options.sample_rate is None and rate != USUAL_SAMPLE_RATE:
        message = f"is sampled at {rate:,} Hz, not the usual {USUAL_SAMPLE_RATE:,}"
        fix = f"Give the model's rate: --sample-rate {USUAL_SAMPLE_RATE} resamples, {rate} does not"
        raise file.error(message, fix)
    channels = its_channels if len(shape) == 2 and its_channels == min(shape) else 1
    if (len(shape) > 1 and channels == 1) or not _suits_sound(tensor, options):
        fix = "Give the model that computes them: microtwin stream --front-end MODEL --hop 20ms"
        raise file.error(f"is sound, but {expectation(tensor)}, which suits features", fix)
    notes = (f"{its_channels} channels averaged to one",) * (channels != its_channels)
    notes += (f"resampled from {its_rate:,} to {rate:,g} Hz",) * (rate != its_rate)
    blocks = _blocks(file, rate, channels)
    samples = (Samples(str(file), block * 32768, "audio", notes) for block in blocks)
    return channels, round(its_length * rate / its_rate), rate, samples


def clip_sample(file: InputFile, tensor: Tensor, options: InputOptions) -> Samples:
    channels, length, rate, blocks = sound_samples(file, tensor, options)
    values, filled = np.zeros((tensor.size // channels, channels)), 0
    if not length or not values.size or (length != len(values) and options.resize != "crop"):
        message = f"has {length:,} samples at {rate:,g} Hz, but {expectation(tensor)}"
        fix = "Pass --resize crop to cut or pad it, or go along all of it with microtwin stream"
        raise file.error(message, fix)
    for block in blocks:
        kept = block.values[: len(values) - filled]
        values[filled : filled + len(kept)] = kept
        if (filled := filled + len(kept)) == len(values):
            break
    values = values.T if squeezed(tensor.shape)[:1] == (channels,) else values
    return replace(block, values=values.reshape(1, *tensor.shape))


def _suits_sound(tensor: Tensor, options: InputOptions) -> bool:
    """Return whether the input's range is that of sound, or the user has said how to scale it."""
    if tensor.type == "int16" or not is_quantized(tensor):
        return True
    low, high = real_range(tensor)
    return options.values != "auto" or options.scales or -_LOUDEST < low < 0 < high < _LOUDEST


@contextmanager
def _open_sound(file: InputFile, raw_rate: float | None) -> Iterator[Any]:
    """Open a `SoundFile`. A .pcm file is one channel of 16-bit samples at `raw_rate`."""
    layout: tuple[Any, ...] = ()
    if file.suffix == ".pcm":
        if raw_rate is None:
            raise file.error("does not state its sample rate", "Pass --sample-rate")
        layout = round(raw_rate), 1, "PCM_16", "LITTLE", "RAW"
    try:
        with file.open() as stream, soundfile.SoundFile(stream, "r", *layout) as sound:
            if sound.frames == _UNKNOWN_LENGTH:
                message = "does not state its length, as when it was encoded into a pipe"
                raise file.error(message, "Encode it again, straight into a file")
            if sound.samplerate not in _RATES:
                raise file.error(f"is damaged: its rate is {sound.samplerate:,} Hz")
            yield sound
    except soundfile.LibsndfileError as error:
        raise file.error(f"is not a readable sound: {error.error_string}") from None


def _blocks(file: InputFile, rate: float, channels: int) -> Iterator[Array]:
    """Yield rows of samples from -1 to 1. One channel is the mean of the file's."""
    with _open_sound(file, rate) as sound:
        resampler, done = soxr.ResampleStream(sound.samplerate, rate, channels, "float64"), 0
        step = max(int(_BLOCK_SAMPLES * min(sound.samplerate / rate, 1)) // channels, 1)
        while len(block := sound.read(step, always_2d=True)):
            if not np.abs(block).max() < _LARGEST_SAMPLE:
                raise file.error("holds samples that are not finite")
            done += len(block)
            block = block if channels == sound.channels else block.mean(axis=1, keepdims=True)
            is_resampled, is_last = sound.samplerate != rate, done >= sound.frames
            yield resampler.resample_chunk(block, is_last) if is_resampled else block
        # An MP3 file's length is an estimate.
        if done < sound.frames and sound.format != "MP3":
            raise file.error(f"is truncated after {done:,} samples")
