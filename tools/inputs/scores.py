"""What a model's output is, as the operator that computes it shows, and its classes' scores."""

import numpy as np

from microtwin import schema
from microtwin.interpreter import Trait, traits_of
from microtwin.schema import Array, Location, Model, Op, Operator, Tensor, UsageError


def origin(model: Model, tensor: Tensor) -> tuple[Operator | None, int]:
    """Return the last operator that changes more than a tensor's type or shape, and its output."""
    index = tensor.index
    for operator in reversed(model.main.operators):
        if index in operator.outputs:
            converts = operator.opcode in (Op.QUANTIZE, Op.DEQUANTIZE, Op.CAST)
            if not converts and Trait.RESHAPES not in traits_of(operator.opcode):
                return operator, index
            index = operator.inputs[0]
    return None, index


def is_probability(model: Model, tensor: Tensor) -> bool:
    """Return whether the model keeps an output between 0 and 1."""
    operator, index = origin(model, tensor)
    source = model.main.tensors[index]
    if source.type == "bool" or (operator and operator.opcode in (Op.SOFTMAX, Op.LOGISTIC)):
        return True
    if not schema.is_quantized(source):
        return False
    low, high = schema.real_range(source)
    return low >= 0 and high <= 1.001


def default_threshold(model: Model, tensor: Tensor, *other_flags: str) -> float:
    """Return 0.5 for a probability. Any other score needs its threshold from the user."""
    if is_probability(model, tensor):
        return 0.5
    message = f"gives {tensor.describe()} without a sigmoid or softmax, so it may be a logit"
    flags = "--threshold 0 for a logit", "--threshold 0.5 for a probability", *other_flags
    raise UsageError(message, Location(model.source), f"Pass {', or '.join(flags)}")


def class_count(tensor: Tensor) -> int | None:
    """Return the number of classes of a vector of scores. A single score stands for two."""
    if len(schema.squeezed(tensor.shape)) > 1 or not tensor.size or tensor.dtype.kind not in "biuf":
        return None
    return max(tensor.size, 2)


def real_rows(stack: Array, tensor: Tensor) -> Array:
    """Return a flat row of real values for each sample."""
    return np.asarray(schema.dequantize(stack, tensor), np.float64).reshape(len(stack), -1)


def with_both_classes(scores: Array, threshold: float = 0.5) -> Array:
    """Return rows of scores by class. A single one is class 1's, and is mirrored for class 0."""
    return np.hstack([2 * threshold - scores, scores]) if scores.shape[1] == 1 else scores
