"""A custom operator as a Python function, registered for one interpreter."""

from pathlib import Path

import numpy as np

from microtwin.interpreter import Interpreter


def soft_clip(inputs, outputs, userdata):
    """x / (1 + |x|), from int8 to int8."""
    (source,), (result,) = inputs, outputs
    x = (source.astype(np.float32) - source.quantization.zero_point) * source.quantization.scale
    steps = np.round(x / (1 + abs(x)) / result.quantization.scale)
    result[...] = np.clip(steps + result.quantization.zero_point, -128, 127)


if __name__ == "__main__":
    interpreter = Interpreter(Path(__file__).with_name("soft_clip.tflite"))
    interpreter.register_custom_op("SoftClip", soft_clip)
    print(interpreter.run(np.array([[-128, -16, 0, 48]], np.int8))[0])
