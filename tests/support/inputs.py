"""A model's input without a model, and reading a file for it."""

import numpy as np

from microtwin.schema import Quantization, Tensor
from microtwin.tools.inputs import InputOptions, read_inputs


def tensor(shape, type="float32", scale=None, zero_point=0):
    quantization = scale and Quantization(np.float32([scale]), np.int64([zero_point]))
    return Tensor(0, "x", shape, type, quantization)


def read(path, wanted, **options):
    return np.array([run[0] for run in read_inputs([path], [wanted], InputOptions(**options))])
