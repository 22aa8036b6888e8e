"""IF, WHILE and CALL_ONCE. Values are copied across a subgraph's boundary, as in TFLM."""

from collections.abc import Sequence

import numpy as np

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands, copy_all
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import ALL_DATA
from microtwin.schema import Array, Op, Tensor

_CONDITION = Tensor(0, "condition", (), "bool")


def _check_alike(node: Node, what: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    if [(t.type, t.size) for t in ours] != [(t.type, t.size) for t in theirs]:
        found, expected = (", ".join(t.describe() for t in side) for side in (theirs, ours))
        message = f"{what} ({found}), but ({expected}) is needed"
        raise node.error(message, fix=FIXED_SHAPES, cause=Cause.SHAPE)


def _check_call(
    node: Node, callee: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    subgraph, tensors = node.graph.model.subgraphs[callee], node.graph.tensors[callee]
    node.require(len(node.inputs) == len(node.operator.inputs), "has an absent input")
    _check_alike(node, f"subgraph {callee} takes", inputs, [tensors[i] for i in subgraph.inputs])
    _check_alike(node, f"subgraph {callee} gives", outputs, [tensors[i] for i in subgraph.outputs])


@configures(Op.IF, types=["bool, any?... -> any?..."], pure=False, roles=ALL_DATA)
def configure_if(node: Node) -> tuple[int, ...]:
    condition, *arguments = node.inputs
    node.require(condition.size == 1, "must have one element", condition)
    for branch in node.operator.callees:
        _check_call(node, branch, arguments, node.outputs)
    return node.operator.callees


@executes(Op.IF)
def branch(branches: tuple[int, ...], io: Operands) -> None:
    io.runtime.call(branches[0 if io.inputs[0].item() else 1], io.inputs[1:], io.outputs)


@configures(Op.WHILE, types=["any?... -> any?..."], pure=False, roles=ALL_DATA)
def configure_while(node: Node) -> tuple[int, ...]:
    condition, body = node.operator.callees
    _check_alike(node, "its outputs are", node.inputs, node.outputs)
    _check_call(node, condition, node.inputs, [_CONDITION])
    _check_call(node, body, node.inputs, node.outputs)
    return condition, body


@executes(Op.WHILE)
def loop(callees: tuple[int, ...], io: Operands) -> None:
    condition, body = callees
    going = np.zeros((), bool)
    copy_all(io.outputs, io.inputs)
    io.runtime.call(condition, io.outputs, [going])
    while going:
        io.runtime.count_iteration(io.node)
        io.runtime.call(body, io.outputs, io.outputs)
        io.runtime.call(condition, io.outputs, [going])


@configures(Op.CALL_ONCE, types=["->"], pure=False, roles=ALL_DATA)
def configure_call_once(node: Node) -> Array:
    _check_call(node, node.options.init_subgraph_index, [], [])
    # A reset re-arms the call. TFLM's does not, and so loses the variables' initial values.
    return node.state((), bool, initial=False)


@executes(Op.CALL_ONCE)
def call_once(called: Array, io: Operands) -> None:
    if not called:
        io.runtime.call(io.node.options.init_subgraph_index, [], [])
        called[...] = True
