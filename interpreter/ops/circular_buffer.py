"""CIRCULAR_BUFFER, from which streaming convolutions with a stride in time are built."""

from weakref import WeakKeyDictionary

import numpy as np

from microtwin.interpreter.core.findings import Cause
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import EndRun, Operands
from microtwin.interpreter.extensions.custom import Kernel, register_custom_op
from microtwin.interpreter.ops.common.movement import with_extent
from microtwin.interpreter.ops.common.settings import Settings

_guesses_in_a_row: WeakKeyDictionary[object, int] = WeakKeyDictionary()


def _guess_period(node: Node) -> int:
    """For a file without the option, TFLM recognises the layers of a few known models."""
    _, slots, *rest = node.output.shape
    count = _guesses_in_a_row.get(node.graph, 0) + 1
    every_run = slots in (5, 13, 25) or (count == 5 and rest == [2, 96])
    _guesses_in_a_row[node.graph] = 0 if every_run else count
    return 1 if every_run else 2


class CircularBuffer(Kernel):
    """Gives its latest inputs, oldest first, and lets the run go on once in each period."""

    types = ("int8 -> int8",)

    def configure(self, node: Node) -> None:
        source, output = node.input(0, rank=4), node.output
        message = f"is {output.describe()}, which is no row of slots for {source.describe()}"
        fits = with_extent(output.shape, 1, 1) == source.shape and output.size > 0
        node.require(fits, message, output)
        period = int(Settings(node, "cycles_max").real("cycles_max", default=0))
        self.period = period if period > 0 else _guess_period(node)
        if self.period > 1:
            node.graph.may_end_early = True
        if source.shape[0] > 1:
            node.tflm_misbehaves(
                "circular-buffer-batch",
                "TFLM buffers only the first batch",
                source,
                cause=Cause.SHAPE,
            )
        alone = len(node.graph.model.subgraphs[node.subgraph].operators) == 1
        if not (output.is_variable or alone):
            message = "holds the history, but TFLM's planner may lend its bytes to other tensors"
            node.tflm_misbehaves(
                "circular-buffer-history",
                message,
                output,
                "Mark it as a variable",
                doubt="it depends on the plan",
            )
        self.history = None if output.is_variable else node.state(output.shape, output.dtype)
        self.runs = node.state((), np.int64)

    def execute(self, io: Operands) -> None:
        history = io.output if self.history is None else self.history
        history[:, :-1] = history[:, 1:]
        history[:, -1:] = io.inputs[0]
        io.output[...] = history
        self.runs += 1
        if self.runs % self.period:
            raise EndRun


register_custom_op("CIRCULAR_BUFFER", CircularBuffer)
