"""A way in which a build departs from the reference kernels of the pinned TFLM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from microtwin.devices.rules import Operators, scale_count
from microtwin.interpreter import Cause, Finding, Node, Verdict, any_matches, has_zero_point
from microtwin.interpreter.core.primitives import Convolution
from microtwin.schema import Op

Condition = Callable[[Node], object]
"""Tests a configured node. Like a formula it is never a lambda, so that a device can be pickled."""


def always(node: Node) -> bool:
    return True


@dataclass(frozen=True, slots=True)
class Defect:
    name: str
    """Findings carry it, and repairs are tied to it. Builds with the same fault share it."""
    operators: Operators
    message: str
    fix: str
    verdict: Verdict = Verdict.TFLM_MISBEHAVES
    types: tuple[str, ...] = ()
    """Rows of `type_rules`; with none, any types."""
    when: Condition = always
    doubt: str | None = None
    """Why a run may go right all the same. None if it is certain to corrupt every run."""
    hides_scratch: bool = False
    """Whether the size of the kernel's scratch request is undefined too."""
    cause: Cause = Cause.DEVICE

    def applies_to(self, node: Node) -> bool:
        """Return whether a configured node of one of its operators meets it."""
        if self.types:
            inputs = tuple(tensor.type if tensor else None for tensor in node.operands)
            outputs = tuple(tensor.type for tensor in node.outputs)
            if not any_matches(self.types, inputs, outputs):
                return False
        return bool(self.when(node))

    def finding(self, node: Node) -> Finding:
        said = node.location(), self.message, self.fix
        return Finding(self.verdict, self.cause, *said, defect=self.name, doubt=self.doubt)


# Limits, conditions and advice that several libraries share, or that repairs need.

LONGEST_DENSE_ROW = 2**16 - 1
"""The most inputs to a dense layer's sum that are free of the defect "dense-depth"."""
MOST_PADDED_BYTES = 40 * 1024
"""The largest padded input that is free of the defect "depthwise-large-unpadded"."""
PER_TENSOR_DENSE = (
    "Set converter._experimental_disable_per_channel_quantization_for_dense_layers = True"
)
WIDE_BIAS = "Convert with int64 biases, the default for 16x8"
ZERO_BIAS = "Give the layer a bias of zeros"
SPLIT_GROUPS = "Split the groups into layers of their own"
OVERRUN = "it corrupts the result only if the plan puts a live buffer behind the scratch"
ONE_STEP = "it moves only some values, by one step"


def has_rank_above(rank: int, node: Node) -> bool:
    return any(len(tensor.shape) > rank for tensor in (*node.inputs, *node.outputs))


rank_above_4 = partial(has_rank_above, 4)


def fused_activation(node: Node) -> bool:
    return bool(node.options.get("fused_activation_function"))


def per_channel(node: Node) -> bool:
    return scale_count(node.input(1)) > 1


def zero_point(node: Node) -> bool:
    return any(map(has_zero_point, (*node.inputs[:1], *node.outputs)))


def grouped(node: Node) -> bool:
    return bool(node.primitive_as(Convolution).groups > 1)


def sums_wide(node: Node) -> bool:
    """Return whether the pinned TFLM gives this layer an accumulator of 64 bits."""
    return bool(node.weighted_sum.wide)


def _sums_narrow(node: Node) -> bool:
    return not sums_wide(node)


DECLARED_ACCUMULATOR = Defect(
    "dense-declared-accumulator",
    Op.FULLY_CONNECTED,
    "the library sums an int16 FULLY_CONNECTED with no bias in 64 bits where the file asks "
    "for 32, and so rounds differently",
    WIDE_BIAS,
    types=("int16, int8 -> int16",),
    when=_sums_narrow,
    doubt=ONE_STEP,
)
