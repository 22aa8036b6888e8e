"""A sound clip as one sample."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import soundfile

from microtwin.schema import Array, InputError, Location, Tensor, squeezed
from microtwin.tools.inputs.options import USUAL_SAMPLE_RATE, InputOptions
from microtwin.tools.inputs.samples import Samples, expectation

_UNKNOWN_LENGTH = 2**63 - 1
_HIGHEST_RATE = 10_000_000
_LOUDEST = 1e30


def read_clip(file: BinaryIO, source: str, tensor: Tensor, options: InputOptions) -> Samples:
    where, notes = Location(source), []
    with open_sound(file, where) as clip:
        rate, channels = clip.samplerate, clip.channels
        model_rate = wanted_rate(rate, options, where)
        is_averaged = channels > 1 and squeezed(tensor.shape)[1:] != (channels,)
        wanted = tensor.size // (1 if is_averaged else channels)
        length = round(clip.frames * model_rate / rate)
        if length != wanted and options.resize != "crop":
            message = f"has {length:,} samples at {model_rate:,} Hz, but {expectation(tensor)}"
            raise InputError(message, where, _how_to_fit(tensor, length))
        kept = clip.frames if length == wanted else max(round(wanted * rate / model_rate), 1)
        sound = clip.read(kept, dtype="float64", always_2d=True)
    if not sound.size or not wanted or not np.abs(sound).max() < _LOUDEST:
        raise InputError("holds no sound, or samples that are not finite", where)
    if len(sound) < min(kept, clip.frames):
        raise InputError(f"is truncated after {len(sound):,} samples", where)
    if is_averaged:
        notes.append(f"{channels} channels averaged to one")
        sound = sound.mean(axis=1, keepdims=True)
    if length != wanted:
        notes.append(f"cut or padded with silence to {wanted:,} samples")
        sound = np.pad(sound, ((0, kept - len(sound)), (0, 0)))
    if model_rate != rate:
        notes.append(f"resampled from {rate:,} to {model_rate:,} Hz")
        sound = resample(sound, wanted)
    return Samples(source, (sound * 32768).reshape(1, *tensor.shape), "audio", tuple(notes))


@contextmanager
def open_sound(file: BinaryIO, where: Location) -> Iterator[Any]:
    try:
        with soundfile.SoundFile(file) as clip:
            if clip.frames == _UNKNOWN_LENGTH:
                message = "does not state its length, as when it was encoded into a pipe"
                raise InputError(message, where, "Encode it again, straight into a file")
            if clip.samplerate > _HIGHEST_RATE:
                raise InputError(f"is damaged: its rate is {clip.samplerate:,} Hz", where)
            yield clip
    except soundfile.LibsndfileError as error:
        raise InputError(f"is no readable sound: {error.error_string}", where) from None


def wanted_rate(rate: int, options: InputOptions, where: Location) -> int:
    """The rate at which the model takes a sound that was sampled at `rate`."""
    if options.sample_rate is None and rate != USUAL_SAMPLE_RATE:
        message = f"is sampled at {rate:,} Hz, not the usual {USUAL_SAMPLE_RATE:,}"
        fix = f"Give the model's rate: --sample-rate {USUAL_SAMPLE_RATE} resamples, {rate} does not"
        raise InputError(message, where, fix)
    return options.sample_rate or rate


def _how_to_fit(tensor: Tensor, length: int) -> str:
    if len(squeezed(tensor.shape)) > 1 or tensor.dtype.itemsize == 1:
        return (
            "The model seems to take features, such as a spectrogram. "
            "Use: microtwin stream MODEL CLIP --front-end FEATURE_MODEL --hop 20ms"
        )
    if length >= 2 * tensor.size:
        return "To go through all of it, use: microtwin stream MODEL CLIP --hop 20ms"
    return "Pass --resize crop to cut it or pad it with silence"


def resample(sound: Array, length: int) -> Array:
    """Band-limited, by cutting or padding the spectrum."""
    spectrum = np.fft.rfft(sound, axis=0, norm="forward")
    return np.fft.irfft(spectrum, length, axis=0, norm="forward")
