"""A weighted sum's constants, in the one form that the product kernel is planned from."""

from dataclasses import dataclass

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.ir import DType
from microtwin.interpreter.backends.llvm.lowering import present, require
from microtwin.interpreter.ops.common.output_stage import OutputStage
from microtwin.interpreter.ops.common.weighted_sum import WeightedSum
from microtwin.schema import Array


@dataclass(slots=True, eq=False)
class Filter:
    weights: Array
    """[channels, tap rows, tap columns, depth of a group], less their zero points."""
    bias: Array
    stage: OutputStage
    output: DType
    input_zero_point: int
    wide: bool
    late: bool = False
    """Whether the weights come only at run time, so that just their shape and type count."""


def centred_weights(total: WeightedSum) -> Array:
    """In the file's shape: as stored, or int16 if there are zero points to take off."""
    require(type(total) is WeightedSum)
    weights = present(total.weights)
    if weights.dtype.kind in "fi" and not np.count_nonzero(total.weight_zero_points):
        return weights
    require(weights.dtype.itemsize == 1)
    return np.asarray(weights - total.weight_zero_points.astype(np.int16))


def make_filter(total: WeightedSum, weights: Array, output: DType, late: bool = False) -> Filter:
    """A matrix becomes a filter of one tap."""
    require(type(total) is WeightedSum)
    weights = weights[:, None, None] if weights.ndim == 2 else weights
    bias = present(total.bias)
    return Filter(weights, bias, total.stage, output, total.input_zero_point, total.wide, late)


def stored_filter(total: WeightedSum, output: DType) -> Filter:
    return make_filter(total, centred_weights(total), output)
