"""What TFLM's kernels make of quantisation outside their specification.

Where TFLM leaves a parameter out and computes on, so do we, since that is the device's answer.
Where it aborts or reads the wrong bytes, we compute what the file means. Both are reported.
"""

from dataclasses import replace

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.ops.common.scale_quirks import WITHOUT_ASSERTIONS
from microtwin.interpreter.ops.common.sum_configuration import SumOperands
from microtwin.schema import Tensor

SYMMETRIC = "Quantise it symmetrically, with a zero point of 0"
PER_TENSOR = "Quantise these weights per tensor"
ZERO_BIAS = "Give it a bias of zeros"


def runs_in_tflm(operands: SumOperands) -> bool:
    """Whether TFLM has an integer kernel for these types, so that its quirks apply."""
    return (operands.data.type, operands.weights.type) in {
        ("int8", "int8"),
        ("int8", "int4"),
        ("int16", "int8"),
    }


def has_zero_point(tensor: Tensor) -> bool:
    return tensor.quantization is not None and any(tensor.quantization.zero_points.tolist())


def ignore_zero_point(node: Node, tensor: Tensor) -> Tensor:
    found = tensor.quantization
    if found is None or not has_zero_point(tensor):
        return tensor
    message = "has a zero point, which TFLM, like microtwin, ignores"
    node.tflm_misbehaves("weight-zero-point", message, tensor, SYMMETRIC, reproduced=True)
    return replace(
        tensor, quantization=replace(found, zero_points=np.zeros_like(found.zero_points))
    )


def first_scale_only(node: Node, tensor: Tensor) -> Tensor:
    found = tensor.quantization
    if found is None or not found.per_channel:
        return tensor
    if (found.scales != found.scales[0]).any():
        message = "has a scale per channel, but TFLM, like microtwin, uses the first for all"
        node.tflm_misbehaves("first-scale-only", message, tensor, PER_TENSOR, reproduced=True)
    first = replace(found, scales=found.scales[:1], zero_points=found.zero_points[:1])
    return replace(tensor, quantization=first)


def report_first_scale(node: Node, tensor: Tensor, fix: str) -> None:
    """For a kernel in which we apply each channel's own scale and zero point."""
    found = tensor.quantization
    if found is not None and (np.ptp(found.scales) or np.ptp(found.zero_points)):
        message = "has a scale per channel; TFLM uses the first for all"
        node.tflm_misbehaves("first-scale-only", message, tensor, fix)


def report_asymmetric_weights(node: Node, weights: Tensor) -> None:
    if has_zero_point(weights):
        message = "has a zero point, which fails one of TFLM's assertions"
        node.tflm_misbehaves(
            "weight-zero-point", message, weights, SYMMETRIC, doubt=WITHOUT_ASSERTIONS
        )


def report_narrow_bias(node: Node, data: Tensor, bias: Tensor | None) -> None:
    """For kernels that take the bias of int16 data to be int64."""
    if bias is None or (data.type, bias.type) != ("int16", "int32"):
        return
    fix = "Convert with int64 biases, the default for 16x8"
    message = "is int32, but TFLM reads it as int64"
    node.tflm_misbehaves("narrow-bias", message, bias, fix, cause=Cause.TYPES)


def bias_scale(bias: Tensor) -> float:
    found = bias.quantization
    return found.scale if found is not None and found.has_zero_points else 0.0
