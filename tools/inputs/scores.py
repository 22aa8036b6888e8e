"""A model's output as one score for each class."""

import numpy as np

from microtwin.schema import Array, Tensor, squeezed
from microtwin.tools.inputs.quantization import dequantize


def class_count(tensor: Tensor) -> int | None:
    """None unless the tensor is a vector. A single value is the probability of the second class."""
    if len(squeezed(tensor.shape)) > 1 or not tensor.size or tensor.dtype.kind not in "biuf":
        return None
    return max(tensor.size, 2)


def class_scores(stack: Array, tensor: Tensor) -> Array:
    """A row of real scores for each sample."""
    scores = dequantize(stack, tensor).astype(np.float64).reshape(len(stack), -1)
    return np.hstack([1 - scores, scores]) if tensor.size == 1 else scores
