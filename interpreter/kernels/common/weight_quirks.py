"""What TFLM's kernels make of quantisation outside their specification.

Where TFLM leaves a parameter out and computes on, so do we, since that is the device's answer.
Where it aborts or reads the wrong bytes, we compute what the file means. Both are reported.
"""

from dataclasses import replace

import numpy as np

from microtwin.interpreter.kernels.common.terms import Terms
from microtwin.interpreter.node import Node
from microtwin.schema import Tensor

SYMMETRIC = "Quantise it symmetrically, with a zero point of 0"
PER_TENSOR = "Quantise these weights per tensor"


def runs_in_tflm(terms: Terms) -> bool:
    """Whether TFLM has an integer kernel for these types, so that its quirks apply."""
    return (terms.data.type, terms.weights.type) in {
        ("int8", "int8"),
        ("int8", "int4"),
        ("int16", "int8"),
    }


def has_zero_point(tensor: Tensor) -> bool:
    return tensor.quantization is not None and bool(tensor.quantization.zero_points.any())


def is_per_channel(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.per_channel


def ignore_zero_point(node: Node, tensor: Tensor) -> Tensor:
    found = tensor.quantization
    if found is None or not found.zero_points.any():
        return tensor
    node.tflm_misbehaves("has a zero point, which TFLM, like microtwin, ignores", tensor, SYMMETRIC)
    return replace(
        tensor, quantization=replace(found, zero_points=np.zeros_like(found.zero_points))
    )


def first_scale_only(node: Node, tensor: Tensor) -> Tensor:
    found = tensor.quantization
    if found is None or not found.per_channel:
        return tensor
    if (found.scales != found.scales[0]).any():
        message = "has a scale per channel, but TFLM, like microtwin, uses the first for all"
        node.tflm_misbehaves(message, tensor, PER_TENSOR)
    first = replace(found, scales=found.scales[:1], zero_points=found.zero_points[:1])
    return replace(tensor, quantization=first)


def report_asymmetric_weights(node: Node, weights: Tensor) -> None:
    if has_zero_point(weights):
        message = "has a zero point, on which TFLM aborts unless built with NDEBUG"
        node.tflm_misbehaves(message, weights, SYMMETRIC)


def report_narrow_bias(node: Node, data: Tensor, bias: Tensor | None) -> None:
    """For kernels that take the bias of int16 data to be int64."""
    if bias is None or (data.type, bias.type) != ("int16", "int32"):
        return
    fix = "Convert with int64 biases, the default for 16x8"
    node.tflm_misbehaves("is int32, but TFLM reads it as int64", bias, fix, cause="types")


def report_missing_zero_points(node: Node, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.quantization is not None and not tensor.quantization.has_zero_points:
            message = "has scales but no zero points, so TFLM takes it to have neither"
            node.tflm_misbehaves(message, tensor, "Store a zero point beside each scale")


def bias_scale(bias: Tensor) -> float:
    found = bias.quantization
    return found.scale if found is not None and found.has_zero_points else 0.0
