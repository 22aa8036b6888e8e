"""Reading a sound file of any length in blocks, at the rate that is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import soundfile
import soxr

from microtwin.schema import Array, InputError, Location
from microtwin.tools.io.sources import InputFile, open_file

_BLOCK_SAMPLES = 160_000
_UNKNOWN_LENGTH = 2**63 - 1
_RATES = range(1, 10_000_000)
_LOUDEST = 1e30


@contextmanager
def open_sound(file: InputFile, raw_rate: float | None = None) -> Iterator[Any]:
    """Open a `SoundFile`. A .pcm file is one channel of 16-bit samples at `raw_rate`."""
    where, layout = Location(str(file)), tuple[Any, ...]()
    if file.suffix.lower() == ".pcm":
        if raw_rate is None:
            raise InputError("does not state its sample rate", where, "Pass --sample-rate")
        layout = round(raw_rate), 1, "PCM_16", "LITTLE", "RAW"
    try:
        with open_file(file) as stream, soundfile.SoundFile(stream, "r", *layout) as sound:
            if sound.frames == _UNKNOWN_LENGTH:
                message = "does not state its length, as when it was encoded into a pipe"
                raise InputError(message, where, "Encode it again, straight into a file")
            if sound.samplerate not in _RATES:
                raise InputError(f"is damaged: its rate is {sound.samplerate:,} Hz", where)
            yield sound
    except soundfile.LibsndfileError as error:
        raise InputError(f"is not a readable sound: {error.error_string}", where) from None


def sound_blocks(file: InputFile, rate: float, channels: int) -> Iterator[Array]:
    """Yield rows of samples from -1 to 1. One channel is the mean of the file's."""
    with open_sound(file, rate) as sound:
        resampler, done = soxr.ResampleStream(sound.samplerate, rate, channels, "float64"), 0
        step = max(int(_BLOCK_SAMPLES * min(sound.samplerate / rate, 1)) // channels, 1)
        while len(block := sound.read(step, always_2d=True)):
            if not np.abs(block).max() < _LOUDEST:
                raise InputError("holds samples that are not finite", Location(str(file)))
            done += len(block)
            block = block if channels == sound.channels else block.mean(axis=1, keepdims=True)
            is_resampled, is_last = sound.samplerate != rate, done >= sound.frames
            yield resampler.resample_chunk(block, is_last) if is_resampled else block
        # An MP3 file's length is an estimate.
        if done < sound.frames and sound.format != "MP3":
            raise InputError(f"is truncated after {done:,} samples", Location(str(file)))
