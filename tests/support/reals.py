"""For formulas: a generated tensor's real values, and back."""

import numpy as np


def real(tensor, values):
    if tensor.scale is None:
        return values
    return np.float32(tensor.scale) * (values.astype(np.float32) - np.float32(tensor.zero_point))


def stored(tensor, reals):
    if tensor.scale is None:
        return np.asarray(reals, tensor.type).reshape(tensor.shape)
    steps = (np.asarray(reals, np.float32) / np.float32(tensor.scale)).astype(np.float64)
    steps = np.nan_to_num(np.sign(steps) * np.floor(np.abs(steps) + 0.5)) + tensor.zero_point
    bounds = np.iinfo(tensor.type)
    return np.clip(steps, bounds.min, bounds.max).astype(tensor.type).reshape(tensor.shape)


def on_reals(function, inputs, output):
    """The formula of an operator that dequantises, applies `function` and quantises."""

    def formula(*values):
        with np.errstate(all="ignore"):
            return [stored(output, function(*map(real, inputs, values)))]

    return formula
