"""Running a model so that its layers can be watched, and moving values between two models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from microtwin.interpreter import Interpreter, Operands, Step, match_inputs
from microtwin.schema import Array, Location, Tensor, UsageError, dequantize, is_quantized, quantize


def match_runs(interpreter: Interpreter, runs: Iterable[Any]) -> list[list[Array]]:
    """Return each run's arrays. A run is an array, a list or a dict, as for `Interpreter.run`."""
    source = interpreter.model.source
    matched = [match_inputs([run], interpreter.inputs, source) for run in runs]
    if not matched:
        raise UsageError("there are no inputs to run", Location(source))
    return matched


def run_watched(
    interpreter: Interpreter, inputs: Sequence[Array], replace: Mapping[int, Array] | None = None
) -> tuple[list[Array], dict[int, Array]]:
    """Return the outputs, and {tensor index: values} as each operator wrote them.

    Later operators read the values of `replace` instead.
    """
    written = {}

    def watch(step: Step, io: Operands, execute: Callable[[], None]) -> None:
        try:
            execute()
        finally:  # An operator that ends the run early has written its outputs.
            for index, values in zip(step.node.operator.outputs, io.outputs, strict=True):
                written[index] = values.copy()
                if replace and index in replace:
                    values[...] = replace[index]

    return interpreter.observe(list(inputs), watch), written


def same_encoding(a: Tensor, b: Tensor) -> bool:
    """Return whether equal integers in the two tensors mean equal real values."""
    if a.dtype != b.dtype or a.dtype.kind not in "iu":
        return a.dtype == b.dtype
    if a.quantization is None or b.quantization is None:
        return a.quantization is b.quantization
    return np.array_equal(
        a.quantization.scales, b.quantization.scales, equal_nan=True
    ) and np.array_equal(a.quantization.zero_points, b.quantization.zero_points)


def describe_encoding(tensor: Tensor) -> str:
    found = tensor.quantization
    if found is None or tensor.dtype.kind not in "iu":
        return tensor.type
    return f"{tensor.type} with scale {found.scale:.9g} and zero point {found.zero_point}"


def convert(values: Array, source: Tensor, target: Tensor) -> Array:
    """Return the same real values, as nearly as `target` can hold them."""
    if not same_encoding(source, target):
        real = dequantize(values, source)
        values = quantize(real, target) if is_quantized(target) else real.astype(target.dtype)
    return values.reshape(target.shape)
