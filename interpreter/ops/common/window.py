"""The sliding window of convolutions and pools, over NHWC tensors."""

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause, Refusal
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.primitives import Axis, Window
from microtwin.schema import Padding

_INT16_MAX = 2**15 - 1


def slide(node: Node, size: int, taps: int, stride: int, dilation: int = 1) -> Axis:
    """One axis, under the padding in the node's options."""
    for name, value in (("window", taps), ("stride", stride), ("dilation", dilation)):
        node.require(value > 0, f"has a {name} of {value}, but it must be positive")
    padding = node.options.padding
    node.require(padding in tuple(Padding), f"has the unknown padding {padding}")
    reach = (taps - 1) * dilation + 1
    output = -(-(size if padding == Padding.SAME else size - reach + 1) // stride)
    if output <= 0:
        raise _no_fit(node, f"its window of {reach} does not fit an input of {size}")
    before = max((output - 1) * stride + reach - size, 0) // 2
    if max(before, stride, dilation) > _INT16_MAX:
        message = "has a stride, dilation or padding that overflows TFLM's 16 bits"
        taken = max(before, stride * (output > 1), dilation * (taps > 1)) > _INT16_MAX
        doubt = None if taken else "that step is never taken"
        node.tflm_misbehaves(
            "window-overflow", message, fix="Use a window that fits the input", doubt=doubt
        )
    return Axis(size, output, taps, stride, dilation, before)


def _no_fit(node: Node, message: str) -> Refusal:
    main = node.graph.model.subgraphs[node.graph.entry]
    for tensor in (main.tensors[index] for index in main.inputs):
        if -1 in (tensor.shape_signature or ())[1:]:
            message += (
                f": the model's input was left open, as {list(tensor.shape_signature or ())}, "
                f"and TFLM takes the stored {list(tensor.shape)}"
            )
            return node.error(message, fix=FIXED_SHAPES, cause=Cause.SHAPE)
    return node.error(message)


def configure_window(
    node: Node, taps: tuple[int, int], channels: int, *, weighted: bool = True
) -> Window:
    """The window over the node's first input. Sets the output's shape."""
    batches, height, width, depth = node.input(0, rank=4).shape
    options = node.options
    rows = slide(node, height, taps[0], options.stride_h, options.get("dilation_h_factor", 1))
    columns = slide(node, width, taps[1], options.stride_w, options.get("dilation_w_factor", 1))
    if not weighted:
        rows, columns = rows.trimmed(), columns.trimmed()
    padded = batches * rows.span * columns.span * depth
    node.graph.limits.enforce("arena_bytes", padded, "its padded input's size", node.location())
    node.set_output_shape((batches, rows.output, columns.output, channels))
    return Window(rows, columns)
