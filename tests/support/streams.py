"""Models with state outside them, and the audio models chained by hand."""

import numpy as np
import soundfile

from support.builder import Builder
from support.peers import run_tflm
from support.shared import SHARED, model_path

RNNOISE_FEEDS = "output_3=input_1", "output_2=input_2", "output_0=input_3"


def flags(name, values):
    return [word for value in values for word in (name, value)]


def accumulator(state_scale=0.5, names=("state", "x")):
    """Its first input is the state, and its output the state plus x, at the scale 0.5."""
    b = Builder()
    state = b.input((1, 2), "int8", state_scale, -20, name=names[0])
    x = b.input((1, 2), "int8", 0.5, 0, name=names[1])
    b.op("ADD", [state, x], [b.output((1, 2), "int8", 0.5, -20)], fused_activation_function=0)
    return b.build()


def joined_clips(names):
    clips = (SHARED / "samples" / f"{name}_1000ms.wav" for name in names.split())
    return np.concatenate([soundfile.read(clip, dtype="int16")[0] for clip in clips])


def features_on_the_wheel(front_end, sound, hop):
    frames = [[sound[None, at : at + 480]] for at in range(0, len(sound) - 479, hop)]
    return np.array(run_tflm(model_path(front_end).read_bytes(), frames).outputs)[:, 0]
