"""Scales that TFLM's kernels assume, ignore or cannot hold."""

from typing import Any

import numpy as np

from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.fixed_point import Multiplier, integer_range
from microtwin.interpreter.core.node import Node
from microtwin.schema import Tensor

_LARGEST_SHIFT = {"double": 30, "single": 30, "wide": 14}
_LARGEST_ASSERTED_WIDE_SHIFT = 7
WITHOUT_ASSERTIONS = "a build with NDEBUG has none, and computes it rightly"


def checked_multiplier(node: Node, real: Any, largest: float, *, wide: bool = False) -> Multiplier:
    multiplier = node.arithmetic.multiplier(real)
    multiplier = multiplier.widened() if wide else multiplier
    report_overflow(node, multiplier, largest)
    return multiplier


def report_overflow(node: Node, multiplier: Multiplier, largest: float) -> None:
    """For values up to `largest`, which TFLM shifts left in 32 bits before it multiplies."""
    shift, wide = max(multiplier.shift.ravel().tolist()), multiplier.rounding == "wide"
    if shift <= 0:
        return
    enlarges = f"its scales multiply by about {2.0**shift:g}"
    if shift > _LARGEST_SHIFT[multiplier.rounding]:
        message = f"{enlarges}, more than TFLM's fixed point holds"
        node.tflm_misbehaves("multiplier-overflow", message, fix=LIVE_RANGE)
    elif wide and shift > _LARGEST_ASSERTED_WIDE_SHIFT:
        message = f"{enlarges}, which fails one of TFLM's assertions"
        node.tflm_misbehaves(
            "multiplier-assertion", message, fix=LIVE_RANGE, doubt=WITHOUT_ASSERTIONS
        )
    elif not wide and largest * 2.0**shift > 2**31:
        node.tflm_misbehaves(
            "multiplier-wraps",
            f"{enlarges}, so that large values wrap in TFLM",
            fix=LIVE_RANGE,
            doubt="only values far beyond the output's range do",
            reproduced=True,
        )


def largest_steps(tensor: Tensor) -> int:
    """The furthest that a stored value lies from the zero point."""
    (least, most), found = integer_range(tensor.dtype), tensor.quantization
    zero_point = found.zero_point if found else 0
    return max(most - zero_point, zero_point - least)


def report_assumed_scale(
    node: Node,
    assumed: tuple[float, int],
    written: tuple[int, int] | None = None,
    *,
    doubt: str | None = None,
    defect: str = "assumed-scale",
) -> None:
    """For a kernel that writes values with this scale and zero point, whatever its output's.

    `written` is their range, if not the whole type's.
    """
    output, (scale, zero_point) = node.output, assumed
    found = output.quantization
    if found is None or output.type not in ("int8", "int16") or not found.scale:
        return
    if (found.scale, found.zero_point) == assumed:
        return
    bounds = np.iinfo(output.dtype)
    stored = np.linspace(*(written or (bounds.min, bounds.max)), 256).round()
    meant = np.rint((stored - zero_point) * scale / found.scale) + found.zero_point
    steps = np.abs(meant.clip(bounds.min, bounds.max) - stored).max()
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
    """For a kernel that passes on the stored values of its inputs of the output's type."""
    sources = (tensor.quantization for tensor in node.inputs if tensor.type == node.output.type)
    for scaling in dict.fromkeys((found.scale, found.zero_point) for found in sources if found):
        doubt = "LiteRT copies the stored values too, so the model may count on that"
        report_assumed_scale(node, scaling, doubt=doubt, defect="copied-scale")
