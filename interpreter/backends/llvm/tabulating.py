"""An operator of two tensors as one look-up."""

from itertools import permutations

import numpy as np

from microtwin.interpreter.backends.llvm.lowering import Lowering, present, require
from microtwin.interpreter.backends.llvm.unary import look_up
from microtwin.interpreter.core.graph import NoCalls
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import Decline
from microtwin.interpreter.ops.common.elementwise import Binary, ElementMap, every_byte

_FEWEST_ELEMENTS = 256


def may_repay_a_table(node: Node) -> bool:
    return node.output.size >= _FEWEST_ELEMENTS


def as_table(previous: Node | None, lowering: Lowering) -> None:
    """Where one tensor of bytes decides the result.

    The other operand is then a constant, that tensor again, or what the previous node made of it,
    as in x * logistic(x).
    """
    node = lowering.node
    require(isinstance(node.params, Binary) and may_repay_a_table(node))
    for position, (data, other) in enumerate(permutations(node.inputs)):
        if data.type not in ("int8", "uint8"):
            continue
        values = node.known(1 - position)
        if other.index == data.index:
            values = every_byte(data)
        elif previous and isinstance(previous.params, ElementMap):
            if (previous.input(0).index, previous.output.index) != (data.index, other.index):
                continue
            values = previous.params.table
        elif values is None or values.size > 1:
            continue
        operands = [every_byte(data), present(values).ravel()][:: -1 if position else 1]
        entries = np.empty(256, node.output.dtype)
        node.params.execute(Operands(node, operands, [entries], [], False, NoCalls()))
        return look_up(lowering, position, entries)
    raise Decline
