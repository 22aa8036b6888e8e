"""The rescaling of a sum whose operands were shifted left first, as in ADD."""

from microtwin.interpreter.core.advice import LIVE_RANGE
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.ops.common.output_stage import OutputStage, output_stage

_SATURATES_INT16 = 2.0**17


def sum_stage(node: Node, factor: float) -> tuple[OutputStage, int | None]:
    """The stage and, for a factor that TFLM cannot take, a bound to clamp the sums to first so
    that they do not overflow in it."""
    multiplier = node.arithmetic.multiplier(min(factor, _SATURATES_INT16))
    stage = output_stage(node, multiplier)
    if int(multiplier.shift) <= 0:
        return stage, None
    message = "has a scale so far below the inputs' that TFLM aborts"
    node.tflm_refuses("sum-output-scale", message, node.output, LIVE_RANGE)
    return stage, 1 << (30 - int(multiplier.shift))
