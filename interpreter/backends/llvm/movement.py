"""Operators that only move data. The fallback, run on element numbers, shows what goes where."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from microtwin.interpreter.backends.llvm.copying import copy, copy_elements
from microtwin.interpreter.backends.llvm.lowering import (
    Lowering,
    lower_first,
    lowers,
    present,
    require,
    require_modest,
)
from microtwin.interpreter.backends.llvm.program import NativeStep
from microtwin.interpreter.core.graph import ABSENT_OPERAND, NoCalls
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import EXECUTE, FALLBACK
from microtwin.schema import Array, Op

_FIRST_NUMBER = 1 << 16
"""Above any value that an operator pads with."""


def _trace(node: Node, data: Sequence[int]) -> tuple[list[Array], dict[int, range]]:
    """The outputs as element numbers, and the numbers of each input that holds data."""
    inputs, numbers, first = [], {}, _FIRST_NUMBER
    require_modest(4 * sum(tensor.size for tensor in node.inputs + node.outputs))
    for position in range(len(node.operator.inputs)):
        tensor = node.optional_input(position)
        if tensor is None:
            inputs.append(ABSENT_OPERAND)
        elif position in data:
            numbers[position] = range(first, first + tensor.size)
            inputs.append(np.arange(first, first + tensor.size, dtype="i4").reshape(tensor.shape))
            first += tensor.size
        else:
            inputs.append(present(node.known(position)))
    outputs = [np.zeros(tensor.shape, np.int32) for tensor in node.outputs]
    execute = present(EXECUTE[node.operator.opcode][FALLBACK](node))
    execute(Operands(node, inputs, outputs, [], inplace=False, runtime=NoCalls()))
    return outputs, numbers


def _move(data: Sequence[int], lowering: Lowering) -> None:
    dtype = lowering.node.output.dtype
    outputs, numbers = _trace(lowering.node, data)
    edges = [origins.start for origins in numbers.values()]
    for position, output in enumerate(outputs):
        found, target = output.reshape(-1), lowering.output(position)
        owners = np.searchsorted(edges, found, side="right")
        places = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=len(edges) + 1)
        padded, *taken = np.split(places, np.cumsum(counts)[:-1])
        if padded.size:
            padding = lowering.constant(found[padded], dtype)
            copy_elements(lowering, target, padded, padding, np.arange(padded.size), dtype.itemsize)
        for (source, origins), to in zip(numbers.items(), taken, strict=True):
            of = found[to] - origins.start
            copy_elements(lowering, target, to, lowering.input(source), of, dtype.itemsize)


lowers(
    *(Op.SLICE, Op.STRIDED_SLICE, Op.SPLIT_V, Op.UNPACK, Op.GATHER, Op.GATHER_ND),
    *(Op.TRANSPOSE, Op.REVERSE_V2, Op.TILE, Op.BROADCAST_TO, Op.MIRROR_PAD),
    *(Op.SPACE_TO_DEPTH, Op.DEPTH_TO_SPACE, Op.SPACE_TO_BATCH_ND, Op.BATCH_TO_SPACE_ND),
    Op.RESIZE_NEAREST_NEIGHBOR,
)(partial(_move, [0]))
lowers(Op.SPLIT, Op.FILL)(partial(_move, [1]))
lowers(Op.PAD, Op.PADV2)(partial(_move, [0, 2]))


@lowers(Op.CONCATENATION, Op.PACK)
def join(lowering: Lowering) -> None:
    node = lowering.node
    require(node.operator.opcode == Op.PACK or not node.params.tables)
    _move(range(len(node.inputs)), lowering)


@lowers(Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS)
def reshape(lowering: Lowering) -> None:
    copy(lowering, lowering.output(), lowering.input())


@lowers(Op.READ_VARIABLE)
def read_variable(lowering: Lowering) -> None:
    copy(lowering, lowering.output(), lowering.resident(present(lowering.node.params)))


@lowers(Op.ASSIGN_VARIABLE)
def assign_variable(lowering: Lowering) -> None:
    copy(lowering, lowering.resident(present(lowering.node.params)), lowering.input(1))


def _write_folded(lowering: Lowering) -> None:
    node = lowering.node
    for position, tensor in enumerate(node.outputs):
        if tensor.type != "resource":  # A handle lies outside the arena, and never changes.
            values = present(node.graph.known(node.subgraph, tensor.index))
            copy(lowering, lowering.output(position), lowering.resident(values))


def folded_step(node: Node) -> NativeStep | None:
    """Writes the known outputs of any operator, so that it does not split a compiled stretch."""
    return lower_first([_write_folded], node)
