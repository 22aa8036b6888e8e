"""A plugin: a custom operator with attributes and state, registered for the whole process."""

import numpy as np

from microtwin.interpreter import Kernel, register_custom_op


class MovingAverage(Kernel):
    """The mean of the input over the last `window` runs."""

    types = ("float32 -> float32",)

    def configure(self, node):
        window = node.attributes.get("window")
        node.require(isinstance(window, int) and window > 0, "needs a positive `window`")
        node.set_output_shape(node.input(0).shape)
        node.allow_inplace(0)
        self.history = np.zeros((window, *node.input(0).shape), np.float32)
        self.runs = 0

    def execute(self, io):
        self.history[self.runs % len(self.history)] = io.inputs[0]
        self.runs += 1
        io.output[...] = self.history[: self.runs].mean(axis=0)

    def reset(self):
        self.runs = 0


register_custom_op("MovingAverage", MovingAverage)
