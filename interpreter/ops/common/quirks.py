"""Scales and zero points that TFLM's kernels assume, ignore or cannot hold.

Where TFLM leaves a parameter out and computes on, so do we, since that is the device's answer.
Where it aborts or reads the wrong bytes, we compute what the file means. Both are reported.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from microtwin.interpreter.core import Cause, Node, advice
from microtwin.interpreter.core.primitives import Multiplier
from microtwin.schema import Tensor, affine, integer_range

_LARGEST_SHIFT = {"double": 30, "single": 30, "wide": 14}
_LARGEST_ASSERTED_WIDE_SHIFT = 7
WITHOUT_ASSERTIONS = "a build with NDEBUG has none, and computes it rightly"
SYMMETRIC = "Quantise it symmetrically, with a zero point of 0"
PER_TENSOR = "Quantise these weights per tensor"
ZERO_BIAS = "Give it a bias of zeros"


def checked_multiplier(node: Node, real: Any, largest: float, *, wide: bool = False) -> Multiplier:
    multiplier = node.arithmetic.multiplier(real)
    multiplier = multiplier.widened() if wide else multiplier
    report_overflow(node, multiplier, largest)
    return multiplier


def report_overflow(node: Node, multiplier: Multiplier, largest: float) -> None:
    """Report if values up to `largest` overflow when TFLM shifts them left in 32 bits."""
    shift, wide = max(multiplier.shift.ravel().tolist()), multiplier.rounding == "wide"
    if shift <= 0:
        return
    enlarges, fix = f"its scales multiply by about {2.0**shift:g}", advice.LIVE_RANGE
    if shift > _LARGEST_SHIFT[multiplier.rounding]:
        message = f"{enlarges}, more than TFLM's fixed point holds"
        node.tflm_misbehaves("multiplier-overflow", message, fix=fix)
    elif wide and shift > _LARGEST_ASSERTED_WIDE_SHIFT:
        message = f"{enlarges}, which fails one of TFLM's assertions"
        node.tflm_misbehaves("multiplier-assertion", message, fix=fix, doubt=WITHOUT_ASSERTIONS)
    elif not wide and largest * 2.0**shift > 2**31:
        message = f"{enlarges}, so that large values wrap in TFLM"
        doubt = "only values far beyond the output's range do"
        node.tflm_misbehaves("multiplier-wraps", message, fix=fix, doubt=doubt, reproduced=True)


def largest_steps(tensor: Tensor) -> int:
    """Return the furthest that a stored value can lie from the zero point."""
    (least, most), (_, zero_point) = integer_range(tensor.dtype), affine(tensor)
    return max(most - zero_point, zero_point - least)


def report_assumed_scale(
    node: Node,
    assumed: tuple[float, int],
    written: tuple[int, int] | None = None,
    *,
    doubt: str | None = None,
    defect: str = "assumed-scale",
) -> None:
    """Report if a kernel writes with this scale and zero point, but its output has others.

    `written` is their range, if not the whole type's.
    """
    output, (scale, zero_point) = node.output, assumed
    found = output.quantization
    if found is None or output.type not in ("int8", "int16") or not found.scale:
        return
    if (found.scale, found.zero_point) == assumed:
        return
    bounds = integer_range(output.dtype)
    stored = np.linspace(*(written or bounds), 256).round()
    meant = np.rint((stored - zero_point) * scale / found.scale) + found.zero_point
    steps = np.abs(meant.clip(*bounds) - stored).max()
    if steps > 1:
        node.tflm_misbehaves(
            defect,
            f"has the scale {found.scale:g} and zero point {found.zero_point}, but TFLM writes "
            f"it with {scale:g} and {zero_point}, up to {steps:,.0f} steps from what is meant",
            output,
            "Give it that scale and zero point, and put a QUANTIZE after it",
            doubt=doubt,
            reproduced=True,
        )


def report_copied_scale(node: Node) -> None:
    """Report if a kernel copies stored values to an output with another scale or zero point."""
    sources = (tensor.quantization for tensor in node.inputs if tensor.type == node.output.type)
    for scaling in dict.fromkeys((found.scale, found.zero_point) for found in sources if found):
        doubt = "LiteRT copies the stored values too, so the model may count on that"
        report_assumed_scale(node, scaling, doubt=doubt, defect="copied-scale")


def has_zero_point(tensor: Tensor) -> bool:
    return tensor.quantization is not None and any(tensor.quantization.zero_points.tolist())


def ignore_zero_point(node: Node, tensor: Tensor) -> Tensor:
    found = tensor.quantization
    if found is None or not has_zero_point(tensor):
        return tensor
    message = "has a zero point, which TFLM, like microtwin, ignores"
    node.tflm_misbehaves("weight-zero-point", message, tensor, SYMMETRIC, reproduced=True)
    symmetric = replace(found, zero_points=np.zeros_like(found.zero_points))
    return replace(tensor, quantization=symmetric)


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
    """Report that TFLM uses only the first scale, where we apply each channel's own."""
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
    """Report an int32 bias, for kernels that take the bias of int16 data to be int64."""
    if bias is None or (data.type, bias.type) != ("int16", "int32"):
        return
    fix = "Convert with int64 biases, the default for 16x8"
    message = "is int32, but TFLM reads it as int64"
    node.tflm_misbehaves("narrow-bias", message, bias, fix, cause=Cause.TYPES)


def report_bias_scale(node: Node, bias: Tensor, data: str, product: float, slack: float) -> None:
    """Report a bias whose scale lies further than `slack` from the product of the other two."""
    stored = bias.quantization
    found = stored.scale if stored is not None and stored.has_zero_points else 0.0
    if not abs(found - product) <= slack:
        message = f"has the scale {found:g}, but TFLM needs {data} times weights, {product:g}"
        node.tflm_refuses("bias-scale", message, bias, "Quantise the bias with that scale")


def require_symmetric_int16(node: Node) -> None:
    """Report int16 operands with a zero point, for the kernels of TFLM that refuse them."""
    for tensor in (*node.inputs, node.output):
        if tensor.type == "int16" and (zero_point := affine(tensor)[1]):
            message = f"has the zero point {zero_point}, but TFLM needs 0"
            fix = "Quantise int16 tensors symmetrically"
            node.tflm_refuses("int16-zero-point", message, tensor, fix)
