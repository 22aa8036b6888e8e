"""Checks that the signal operators share."""

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.schema import Shape

_TYPE_CODES = {"float32": 0, "int32": 2, "int16": 7}


def frames_shape(node: Node, lowest_rank: int = 1) -> Shape:
    """The first input's shape, whose last axis is time or frequency."""
    source = node.input(0)
    message = f"is {source.describe()}, but needs samples, and rank {lowest_rank} or more"
    node.require(source.size and len(source.shape) >= lowest_rank, message, source)
    return source.shape


def channel_count(node: Node) -> int:
    """The length of the first input, which must be a vector."""
    node.input(0, rank=1)
    return frames_shape(node)[0]


def check_type_option(node: Node, settings: Settings) -> None:
    code = _TYPE_CODES[node.output.type]
    if settings.real("T", default=0) != code:
        node.tflm_refuses(
            "signal-type-option", f"TFLM needs the option T = {code} for {node.output.type}"
        )
