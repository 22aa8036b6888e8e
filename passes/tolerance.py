"""How far two sound computations of a float tensor may lie apart."""

from functools import reduce

import numpy as np

from microtwin.schema import Array

FLOAT_TOLERANCE = 1e-4
"""The default relative tolerance, since kernels differ in the order of their sums."""


def channel_scales(values: Array) -> list[Array]:
    """Return, for each axis, the scale of each of its channels, shaped to broadcast.

    A channel's scale is its largest magnitude. But a sum that cancels to nearly zero keeps the
    rounding error of its large terms, so a small channel counts as a tenth of the tensor's
    largest. That is capped at 100 times its own, or 10: with the default tolerance, large
    neighbours never hide an error above both 1% of the channel and 0.001.
    """
    magnitudes = np.atleast_1d(np.where(np.isfinite(values), np.abs(values), 0)).astype(np.float64)
    axes, tenth = range(magnitudes.ndim), magnitudes.max(initial=0) / 10
    largest = (magnitudes.max(tuple(set(axes) - {axis}), keepdims=True, initial=0) for axis in axes)
    return [np.maximum(own, np.minimum(tenth, np.maximum(100 * own, 10))) for own in largest]


def value_scales(values: Array) -> Array:
    """Return each value's scale: that of its smallest channel, as any axis may hold channels."""
    return np.reshape(reduce(np.minimum, channel_scales(values)), values.shape)
