"""A sound clip as one sample."""

from typing import BinaryIO

import numpy as np
import soundfile

from microtwin.schema import InputError, Location, Tensor
from microtwin.schema.tensor import Array, squeezed
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import Samples, expectation

# A model does not record its rate, and nearly all that run on microcontrollers have this one.
_USUAL_RATE = 16_000


def read_clip(file: BinaryIO, source: str, tensor: Tensor, options: InputOptions) -> Samples:
    where, notes = Location(source), []
    try:
        sound, rate = soundfile.read(file, dtype="float64", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(f"is no readable sound: {error.error_string}", where) from None
    if not sound.size or not np.isfinite(sound).all():
        raise InputError("holds no sound, or samples that are not finite", where)
    if sound.shape[1] > 1 and squeezed(tensor.shape)[1:] != sound.shape[1:]:
        notes.append(f"{sound.shape[1]} channels averaged to one")
        sound = sound.mean(axis=1, keepdims=True)
    wanted = tensor.size // sound.shape[1]
    if options.sample_rate is None and rate != _USUAL_RATE:
        fix = f"Give the model's rate: --sample-rate {_USUAL_RATE} resamples, {rate} does not"
        raise InputError(f"is sampled at {rate:,} Hz, not the usual {_USUAL_RATE:,}", where, fix)
    model_rate = options.sample_rate or rate
    length = round(len(sound) * model_rate / rate)
    if length != wanted and options.resize != "crop":
        raise InputError(
            f"has {length:,} samples at {model_rate:,} Hz, but {expectation(tensor)}",
            where,
            "Pass --resize crop to cut it or pad it with silence. "
            "If the model takes features, such as a spectrogram, compute those first",
        )
    if length != wanted:
        notes.append(f"cut or padded with silence to {wanted:,} samples")
        kept = max(round(wanted * rate / model_rate), 1)
        sound = np.pad(sound[:kept], ((0, max(kept - len(sound), 0)), (0, 0)))
    if model_rate != rate:
        notes.append(f"resampled from {rate:,} to {model_rate:,} Hz")
        sound = _resample(sound, wanted)
    return Samples(source, (sound * 32768).reshape(1, *tensor.shape), "audio", tuple(notes))


def _resample(sound: Array, length: int) -> Array:
    """Band-limited, by cutting or padding the spectrum."""
    spectrum = np.fft.rfft(sound, axis=0, norm="forward")
    return np.fft.irfft(spectrum, length, axis=0, norm="forward")
