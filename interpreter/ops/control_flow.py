"""Control flow, resource variables and CIRCULAR_BUFFER."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from microtwin.interpreter.core import Cause, Node, advice, configures, primitives
from microtwin.interpreter.core.traits import ALL_DATA, NO_DATA, Roles
from microtwin.interpreter.ops.common import checks
from microtwin.interpreter.ops.common.movement import with_extent
from microtwin.interpreter.ops.common.settings import Settings
from microtwin.schema import Op, Tensor, affine

_CONDITION = Tensor(0, "condition", (), "bool")
_guesses_in_a_row: WeakKeyDictionary[object, int] = WeakKeyDictionary()


def _check_alike(node: Node, what: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    if [(t.type, t.size) for t in ours] != [(t.type, t.size) for t in theirs]:
        found, expected = (", ".join(t.describe() for t in side) for side in (theirs, ours))
        message = f"{what} ({found}), but ({expected}) is needed"
        raise node.error(message, fix=advice.FIXED_SHAPES, cause=Cause.SHAPE)


def _check_call(
    node: Node, callee: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    subgraph, tensors = node.graph.model.subgraphs[callee], node.graph.tensors[callee]
    node.require(len(node.inputs) == len(node.operator.inputs), "has an absent input")
    _check_alike(node, f"subgraph {callee} takes", inputs, [tensors[i] for i in subgraph.inputs])
    _check_alike(node, f"subgraph {callee} gives", outputs, [tensors[i] for i in subgraph.outputs])


@configures(Op.IF, types=["bool, any?... -> any?..."], pure=False, roles=ALL_DATA)
def configure_if(node: Node) -> primitives.If:
    condition, *arguments = node.inputs
    checks.expect_one_element(node, condition)
    for branch in node.operator.callees:
        _check_call(node, branch, arguments, node.outputs)
    return primitives.If(*node.operator.callees)


@configures(Op.WHILE, types=["any?... -> any?..."], pure=False, roles=ALL_DATA)
def configure_while(node: Node) -> primitives.While:
    condition, body = node.operator.callees
    _check_alike(node, "its outputs are", node.inputs, node.outputs)
    _check_call(node, condition, node.inputs, [_CONDITION])
    _check_call(node, body, node.inputs, node.outputs)
    return primitives.While(condition, body)


@configures(Op.STABLEHLO_COMPOSITE, extra_types=["any?... -> any?..."], pure=False, roles=ALL_DATA)
def configure_composite(node: Node) -> primitives.CallSubgraph:
    _check_call(node, node.operator.callees[0], node.inputs, node.outputs)
    return primitives.CallSubgraph(node.operator.callees[0])


@configures(Op.CALL_ONCE, types=["->"], pure=False, roles=ALL_DATA)
def configure_call_once(node: Node) -> primitives.CallOnce:
    _check_call(node, node.options.init_subgraph_index, [], [])
    # A reset re-arms the call. TFLM's does not, and so loses the variables' initial values.
    return primitives.CallOnce(node.options.init_subgraph_index, called=node.state((), bool))


@configures(Op.VAR_HANDLE, types=["-> resource"], pure=False, roles=NO_DATA)
def configure_var_handle(node: Node) -> primitives.Constant:
    ids = node.graph.state.resource_ids
    handle = ids.setdefault((node.options.container, node.options.shared_name), len(ids))
    checks.expect_one_element(node, node.output)
    if not node.options.shared_name:
        message = "has no shared_name, by which TFLM finds the variable"
        node.tflm_misbehaves("variable-name", message, fix="Name the variable")
    return node.fold(handle)


def _variable(node: Node, value: Tensor) -> int | None:
    """Return the handle, or None if it is a subgraph's argument. The first use sets the size."""
    checks.expect_one_element(node, node.input(0))
    if (known := node.known(0)) is None:
        return None
    handle, resources = int(known.item()), node.graph.state.resources
    if handle not in resources:
        resources[handle] = node.state((value.nbytes,), np.uint8)
    message = f"has {value.nbytes} bytes, but the variable has {len(resources[handle])}"
    node.require(len(resources[handle]) == value.nbytes, message, value)
    return handle


@configures(Op.READ_VARIABLE, types=["resource|int32 -> any"], pure=False, roles=NO_DATA)
def configure_read_variable(node: Node) -> primitives.ReadVariable:
    node.require(-1 not in node.output.shape, "has an open shape", node.output)
    return primitives.ReadVariable(_variable(node, node.output))


@configures(
    Op.ASSIGN_VARIABLE, types=["resource|int32, any ->"], pure=False, roles=Roles(data=(1,))
)
def configure_assign_variable(node: Node) -> primitives.AssignVariable:
    value, state = node.input(1), node.graph.state
    handle = _variable(node, value)
    if handle is not None and handle not in state.assigned_resources:
        state.assigned_resources.add(handle)
        # The first assignment that TFLM prepares makes its zero point every byte's initial value.
        state.set_initial(state.resources[handle], affine(value)[1] % 256)
    return primitives.AssignVariable(handle)


def _guess_period(node: Node) -> int:
    """Return the period for a file without the option: TFLM recognises a few known models."""
    _, slots, *rest = node.output.shape
    count = _guesses_in_a_row.get(node.graph, 0) + 1
    every_run = slots in (5, 13, 25) or (count == 5 and rest == [2, 96])
    _guesses_in_a_row[node.graph] = 0 if every_run else count
    return 1 if every_run else 2


@configures("CIRCULAR_BUFFER", types=["int8 -> int8"], pure=False)
def configure_circular_buffer(node: Node) -> primitives.CircularBuffer:
    """Streaming convolutions with a stride in time are built from it."""
    source, output = node.input(0, rank=4), node.output
    fits = with_extent(output.shape, 1, 1) == source.shape and output.size > 0
    fault = f"but needs one slot along axis 1 for each {source.describe()}"
    checks.expect(node, output, fits, fault)
    period = int(Settings(node, "cycles_max").real("cycles_max", default=0))
    period = period if period > 0 else _guess_period(node)
    if period > 1:
        node.graph.may_end_early = True
    if source.shape[0] > 1:
        message = "TFLM buffers only the first batch"
        node.tflm_misbehaves("circular-buffer-batch", message, source, cause=Cause.SHAPE)
    alone = len(node.graph.model.subgraphs[node.subgraph].operators) == 1
    if not (output.is_variable or alone):
        message = "holds the history, but TFLM's planner may lend its bytes to other tensors"
        fix, doubt = "Mark it as a variable", "it depends on the plan"
        node.tflm_misbehaves("circular-buffer-history", message, output, fix, doubt=doubt)
    history = None if output.is_variable else node.state(output.shape, output.dtype)
    return primitives.CircularBuffer(period, history, node.state((), np.int64))
