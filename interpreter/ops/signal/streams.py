"""The signal operators that carry samples over from one run to the next.

Where TFLM has no frame yet it leaves the output as it was and clears a flag. Here that frame is 0.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.type_rules import each
from microtwin.interpreter.extensions.custom import Kernel
from microtwin.interpreter.ops.common.movement import limit_working_memory
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.interpreter.ops.signal.operands import channel_count, check_type_option, frames_shape
from microtwin.schema import Array


def _continue(history: Array, samples: Array) -> Array:
    """The history followed by the samples. The end of that becomes the history."""
    stream = np.concatenate([history, samples], axis=-1)
    history[...] = stream[..., samples.shape[-1] :]
    return stream


class Delay(Kernel):
    types = ("int16 -> int16",)

    def configure(self, node: Node) -> None:
        delay, shape = Settings(node, "delay_length").integer("delay_length"), frames_shape(node)
        node.set_output_shape(shape)
        self.history = node.state((*shape[:-1], delay), np.int16)

    def execute(self, io: Operands) -> None:
        io.output[...] = _continue(self.history, io.inputs[0])[..., : io.output.shape[-1]]


class Framer(Kernel):
    """Cuts a stream into overlapping frames, one for each step of input."""

    types = ("int16 -> int16, bool",)

    def configure(self, node: Node) -> None:
        settings = Settings(node, "frame_size frame_step prefill")
        *outer, samples = frames_shape(node)
        self.step = settings.integer("frame_step", low=1)
        prefill = settings.flag("prefill")
        self.size = settings.integer("frame_size", low=self.step if prefill else 1)
        message = f"has {samples} samples, which is no multiple of the frame_step {self.step}"
        node.require(samples % self.step == 0, message, node.input(0))
        node.set_output_shape([*outer, samples // self.step, self.size])
        node.set_output_shape([], 1)
        waits = 0 if prefill else (self.size - 1) // self.step
        kept = self.size - self.step if prefill else waits * self.step
        self.history = node.state((*outer, kept), np.int16)
        self.steps_to_wait = node.state((), np.int64, waits)

    def execute(self, io: Operands) -> None:
        stream = _continue(self.history, io.inputs[0])
        io.output[...] = sliding_window_view(stream, self.size, axis=-1)[..., :: self.step, :]
        early = min(int(self.steps_to_wait), io.output.shape[-2])
        io.output[..., :early, :] = 0
        io.outputs[1][...] = not early
        self.steps_to_wait -= early


class OverlapAdd(Kernel):
    """The inverse of framing: adds up frames that start one step apart, the oldest first."""

    types = each("T -> T", "float32 int16")

    def configure(self, node: Node) -> None:
        settings = Settings(node, "T frame_step")
        check_type_option(node, settings)
        *outer, frames, size = frames_shape(node, lowest_rank=2)
        self.step = settings.integer("frame_step", 1, size)
        node.set_output_shape([*outer, frames * self.step])
        limit_working_memory(node, 8 * node.input(0).size)
        self.pieces = -(-size // self.step)
        self.pending = node.state((self.pieces - 1, *outer, self.step), node.output.dtype)

    def execute(self, io: Operands) -> None:
        *outer, frames, size = io.inputs[0].shape
        saturates = io.output.dtype.kind == "i"
        padded = np.zeros((*outer, frames, self.pieces * self.step), "i4" if saturates else "f4")
        padded[..., :size] = io.inputs[0]
        # Piece p of frame f belongs to step f + p. The loop takes the shorter of those two axes.
        grid = np.moveaxis(padded.reshape(*outer, frames, self.pieces, -1), (-3, -2), (0, 1))
        by_piece = frames > self.pieces
        lines = list(enumerate(grid.swapaxes(0, 1)))[::-1] if by_piece else list(enumerate(grid))
        steps = np.concatenate([self.pending, np.zeros_like(grid[:, 0])])
        for first, line in lines:
            sums = steps[first : first + len(line)]
            sums += line
            if saturates:
                np.clip(sums, -(2**15), 2**15 - 1, out=sums)
        io.output[...] = np.moveaxis(steps[:frames], 0, -2).reshape(io.output.shape)
        self.pending[...] = steps[frames:]


class Stacker(Kernel):
    """Lays a frame beside its neighbours in time. The first frame stands in for earlier ones."""

    types = ("int16 -> int16, bool",)

    def configure(self, node: Node) -> None:
        settings = Settings(
            node, "num_channels stacker_left_context stacker_right_context stacker_step"
        )
        channels = channel_count(node)
        settings.integer("num_channels", channels, channels)
        right = settings.integer("stacker_right_context")
        frames = settings.integer("stacker_left_context") + 1 + right
        self.step = settings.integer("stacker_step", 1, frames)
        node.set_output_shape([frames * channels])
        node.set_output_shape([], 1)
        self.stack = node.state((frames, channels), np.int16)
        self.started = node.state((), bool)
        self.frames_to_wait = node.state((), np.int64, right)

    def execute(self, io: Operands) -> None:
        self.stack[:-1] = self.stack[1:] if self.started else io.inputs[0]
        self.stack[-1], self.started[...] = io.inputs[0], True
        ready = not self.frames_to_wait
        self.frames_to_wait += (self.step if ready else 0) - 1
        io.output[...] = self.stack.reshape(-1) if ready else 0
        io.outputs[1][...] = ready
