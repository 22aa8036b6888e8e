"""What the signal operators' lowerings share."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from microtwin.interpreter.backends.llvm.codegen.ir import Value, constant, intrinsic
from microtwin.interpreter.backends.llvm.lowering import Lowering, lowers, require
from microtwin.interpreter.extensions.custom import Kernel
from microtwin.schema import Op

K = TypeVar("K", bound=Kernel)
LowerCustom = Callable[[Lowering, K], None]


def lowers_custom(kernel: type[K]) -> Callable[[LowerCustom[K]], LowerCustom[K]]:
    """Register `lower(lowering, kernel)` for the nodes that this very class has configured."""

    def register(lower: LowerCustom[K]) -> LowerCustom[K]:
        @lowers(Op.CUSTOM)
        def if_ours(lowering: Lowering) -> None:
            require(type(lowering.node.params) is kernel)
            lower(lowering, lowering.node.params)

        return lower

    return register


def leading_zeros(values: Value) -> Value:
    assert values.dtype == np.uint32
    return intrinsic("ctlz.{}", np.uint32, values.lanes, values, constant(0, bool))
