"""Chooses the scales of a layer's weights, and rounds the weights to int8."""

import numpy as np

from microtwin.schema import Array

_DAMPING = 0.01
_SMALLEST_MULTIPLIER = 2.0**-28


def weight_scales(
    weights: Array, bias: Array, input_scale: float, output_scale: float, bias_bits: int
) -> Array:
    """Return a scale for each row. A dead channel's is raised until its bias fits."""
    by_bias = np.abs(bias) / (input_scale * 2.0 ** (bias_bits - 2))
    by_multiplier = _SMALLEST_MULTIPLIER * output_scale / input_scale
    by_weights = np.abs(weights).max(1, initial=0) / 127
    return np.asarray(np.maximum(np.maximum(by_weights, by_bias), by_multiplier), np.float32)


def round_weights(steps: Array, covariance: Array | None = None) -> Array:
    """Round weights, [groups, outputs, inputs], that are given in units of their scale.

    With the inputs' covariance this is GPTQ (Frantar et al., 2022): the weights of the inputs that
    vary most are rounded first, and the rest move so as to cancel the error in the output.
    """
    if covariance is None:
        return np.asarray(np.rint(steps).clip(-127, 127))
    variances = covariance.diagonal(0, 1, 2)
    order = np.argsort(-variances, axis=1, kind="stable")
    groups, size = order.shape
    ordered = covariance[np.arange(groups)[:, None, None], order[:, :, None], order[:, None, :]]
    # Where the inputs never vary, this leaves plain rounding.
    mean = variances.mean(1).clip(0)
    damping = np.where(mean > 0, _DAMPING * mean + 1e-9 * np.abs(covariance).max((1, 2)), 1)
    inverse = np.linalg.inv(ordered + damping[:, None, None] * np.eye(size))
    factor = np.linalg.cholesky((inverse + inverse.swapaxes(1, 2)) / 2)
    pending = np.take_along_axis(steps, order[:, None, :], 2).swapaxes(1, 2).copy()
    errors = np.zeros_like(pending)
    for index in range(size):
        wanted = pending[:, index] - (factor[:, index, None, :index] @ errors[:, :index])[:, 0]
        pending[:, index] = np.rint(wanted).clip(-127, 127)
        errors[:, index] = (wanted - pending[:, index]) / factor[:, index, index, None]
    return np.take_along_axis(pending.swapaxes(1, 2), order.argsort(1)[:, None, :], 2)
