"""Sound as a model's samples: a whole recording in blocks, or a clip as one sample."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from microtwin.schema import InputError, Location, Tensor, is_quantized, real_range, squeezed
from microtwin.tools.inputs.options import USUAL_SAMPLE_RATE, InputOptions
from microtwin.tools.inputs.samples import Samples, expectation
from microtwin.tools.io.audio import open_sound, sound_blocks
from microtwin.tools.io.sources import InputFile

_LOUDEST = 4
"""A quantised input that reaches further than this was not calibrated on sound."""


def sound_samples(
    file: InputFile, tensor: Tensor, options: InputOptions
) -> tuple[int, int, float, Iterator[Samples]]:
    """Return the channels, the length and the rate as the tensor takes them, and the blocks."""
    with open_sound(file, options.sample_rate) as sound:
        its_channels, its_length, its_rate = sound.channels, sound.frames, sound.samplerate
    where, rate, shape = (
        Location(str(file)),
        options.sample_rate or its_rate,
        squeezed(tensor.shape),
    )
    if options.sample_rate is None and rate != USUAL_SAMPLE_RATE:
        message = f"is sampled at {rate:,} Hz, not the usual {USUAL_SAMPLE_RATE:,}"
        fix = f"Give the model's rate: --sample-rate {USUAL_SAMPLE_RATE} resamples, {rate} does not"
        raise InputError(message, where, fix)
    channels = its_channels if len(shape) == 2 and its_channels == min(shape) else 1
    if (len(shape) > 1 and channels == 1) or not _suits_sound(tensor, options):
        fix = "Give the model that computes them: microtwin stream --front-end MODEL --hop 20ms"
        raise InputError(f"is sound, but {expectation(tensor)}, which suits features", where, fix)
    notes = (f"{its_channels} channels averaged to one",) * (channels != its_channels)
    notes += (f"resampled from {its_rate:,} to {rate:,g} Hz",) * (rate != its_rate)
    blocks = sound_blocks(file, rate, channels)
    samples = (Samples(str(file), block * 32768, "audio", notes) for block in blocks)
    return channels, round(its_length * rate / its_rate), rate, samples


def clip_sample(file: InputFile, tensor: Tensor, options: InputOptions) -> Samples:
    channels, length, rate, blocks = sound_samples(file, tensor, options)
    values, filled = np.zeros((tensor.size // channels, channels)), 0
    if not length or not values.size or (length != len(values) and options.resize != "crop"):
        message = f"has {length:,} samples at {rate:,g} Hz, but {expectation(tensor)}"
        fix = "Pass --resize crop to cut or pad it, or go along all of it with microtwin stream"
        raise InputError(message, Location(str(file)), fix)
    for block in blocks:
        kept = block.values[: len(values) - filled]
        values[filled : filled + len(kept)] = kept
        if (filled := filled + len(kept)) == len(values):
            break
    values = values.T if squeezed(tensor.shape)[:1] == (channels,) else values
    return replace(block, values=values.reshape(1, *tensor.shape))


def _suits_sound(tensor: Tensor, options: InputOptions) -> bool:
    """Sound swings both ways, and not far. A user who scales it knows better."""
    if tensor.type == "int16" or not is_quantized(tensor):
        return True
    low, high = real_range(tensor)
    return options.values != "auto" or options.scales or -_LOUDEST < low < 0 < high < _LOUDEST
