"""VAR_HANDLE, READ_VARIABLE and ASSIGN_VARIABLE."""

import numpy as np

from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.registry import configures, executes
from microtwin.interpreter.core.traits import NO_DATA, Roles
from microtwin.schema import Array, Op, Tensor


@configures(Op.VAR_HANDLE, types=["-> resource"], pure=False, roles=NO_DATA)
def configure_var_handle(node: Node) -> int:
    ids = node.graph.state.resource_ids
    handle = ids.setdefault((node.options.container, node.options.shared_name), len(ids))
    node.require(node.output.size == 1, "must have one element", node.output)
    if not node.options.shared_name:
        message = "has no shared_name, by which TFLM finds the variable"
        node.tflm_misbehaves("variable-name", message, fix="Name the variable")
    node.fold(handle)
    return handle


@executes(Op.VAR_HANDLE)
def var_handle(handle: int, io: Operands) -> None:
    io.output[...] = handle


def _known_handle(node: Node) -> int | None:
    """None if the handle comes in as a subgraph's argument."""
    node.require(node.input(0).size == 1, "must have one element", node.input(0))
    handle = node.known(0)
    return None if handle is None else int(handle.item())


def _storage(node: Node, value: Tensor) -> Array | None:
    """The variable, viewed as `value`. Its first use sets its size."""
    handle, state = _known_handle(node), node.graph.state
    if handle is None:
        return None
    if handle not in state.resources:
        state.resources[handle] = node.state((value.nbytes,), np.uint8)
    stored = state.resources[handle]
    message = f"has {value.nbytes} bytes, but the variable has {len(stored)}"
    node.require(len(stored) == value.nbytes, message, value)
    return np.ndarray(value.shape, value.dtype, stored)


def _find(storage: Array | None, io: Operands, value: Array) -> Array:
    if storage is not None:
        return storage
    handle = int(io.inputs[0].item())
    stored = io.node.graph.state.resources.get(handle)
    if stored is None or len(stored) != value.nbytes:
        raise io.node.failure(f"there is no variable {handle} of {value.nbytes} bytes")
    return np.ndarray(value.shape, value.dtype, stored)


@configures(Op.READ_VARIABLE, types=["resource|int32 -> any"], pure=False, roles=NO_DATA)
def configure_read_variable(node: Node) -> Array | None:
    node.require(-1 not in node.output.shape, "has an open shape", node.output)
    return _storage(node, node.output)


@executes(Op.READ_VARIABLE)
def read_variable(storage: Array | None, io: Operands) -> None:
    io.output[...] = _find(storage, io, io.output)


@configures(
    Op.ASSIGN_VARIABLE, types=["resource|int32, any ->"], pure=False, roles=Roles(data=(1,))
)
def configure_assign_variable(node: Node) -> Array | None:
    value, state = node.input(1), node.graph.state
    storage, handle = _storage(node, value), _known_handle(node)
    if handle is not None and handle not in state.assigned_resources:
        state.assigned_resources.add(handle)
        # The first assignment that TFLM prepares makes its zero point every byte's initial value.
        zero_point = value.quantization.zero_point if value.quantization else 0
        state.set_initial(state.resources[handle], zero_point % 256)
    return storage


@executes(Op.ASSIGN_VARIABLE)
def assign_variable(storage: Array | None, io: Operands) -> None:
    _find(storage, io, io.inputs[1])[...] = io.inputs[1]
