"""Checks of operands' shapes and sizes that several operator families make."""

from collections.abc import Iterable

from microtwin.interpreter.core import Cause, Node, advice
from microtwin.schema import Shape, Tensor


def expect(node: Node, tensor: Tensor, condition: object, fault: str) -> None:
    """Refuse the node unless the condition holds, as in "is int8[2, 3], but must be a vector"."""
    if not condition:
        raise node.error(f"is {tensor.describe()}, {fault}", tensor)


def expect_shape(node: Node, tensor: Tensor, shape: Shape) -> None:
    expect(node, tensor, tensor.shape == shape, f"but must be {list(shape)}")


def expect_one_element(node: Node, tensor: Tensor) -> None:
    node.require(tensor.size == 1, "must have one element", tensor)


def expect_scalar(node: Node, tensor: Tensor) -> None:
    """Check an operand that needs one element, and for TFLM also rank 0."""
    expect_one_element(node, tensor)
    if tensor.shape:
        message = "TFLM needs a scalar of rank 0 here"
        node.tflm_refuses("scalar-rank", message, tensor, cause=Cause.SHAPE)


def report_rank_limit(node: Node, tensor: Tensor, highest: int) -> None:
    if len(tensor.shape) > highest:
        message = f"has rank {len(tensor.shape)}, but TFLM allows at most {highest}"
        fix = "Merge neighbouring axes first"
        node.tflm_refuses("rank-limit", message, tensor, fix, cause=Cause.SHAPE)


def set_checked_shape(node: Node, shape: Iterable[int]) -> None:
    """Set the output's shape, for a kernel whose TFLM version compares it with the file's."""
    stored = node.output
    node.set_output_shape(shape)
    if node.output.shape != stored.shape:
        message = f"has the shape {list(stored.shape)}, but TFLM needs {list(node.output.shape)}"
        node.tflm_refuses("stale-shape", message, stored, advice.FIXED_SHAPES, cause=Cause.SHAPE)


def enforce(node: Node, limit: str, found: int, what: str) -> None:
    """Refuse the node if `found` exceeds the field of `Limits` named `limit`."""
    if found > getattr(node.graph.limits, limit):  # Most nodes thus need no location.
        node.graph.limits.enforce(limit, found, what, node.location())


def limit_working_memory(node: Node, nbytes: int) -> None:
    """Bound the temporaries of a kernel that needs far more than its tensors take."""
    enforce(node, "arena_bytes", nbytes, "its working memory in bytes")
