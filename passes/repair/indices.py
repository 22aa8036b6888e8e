"""Repairs of the int64 axes, sizes and indices that PyTorch's exporters write."""

from collections.abc import Sequence
from math import inf, prod

import numpy as np

from microtwin.interpreter import Finding, Graph, Node, Trait
from microtwin.passes.builder import GraphBuilder, Result
from microtwin.passes.repair.editing import ModelRule, RepairEdit
from microtwin.schema import Op, Tensor

_INT32 = np.iinfo(np.int32)
_INT32_TYPE_CODE = 2


def narrow_constants(b: GraphBuilder) -> Result:
    """Store an operator's constant int64 operands as int32."""
    if any(tensor.type == "int64" for tensor in b.node.outputs):
        return None
    operands = _narrowed_operands(b)
    return b.with_operands(operands) if operands != b.node.operands else None


@ModelRule
def narrow_activations(edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
    """Compute every int64 tensor as int32, if all are indices that provably fit."""
    return narrow_everything.apply(edit, findings) if _all_fit(edit.graph) else []


@ModelRule
def narrow_everything(edit: RepairEdit, findings: Sequence[Finding]) -> list[Finding]:
    """Make every int64 activation int32, the model's inputs and outputs included."""
    nodes = [n for n in edit.graph.all_nodes if any(map(_is_wide, (*n.inputs, *n.outputs)))]
    done = [finding for finding in findings if edit.node_of(finding) in nodes]
    if not done or not edit.taken.isdisjoint(nodes):
        return []
    for editor in edit.editor.subgraphs:
        for tensor in list(filter(_is_wide, editor.tensors)):
            editor.substitute(tensor, editor.tensor(tensor, type="int32", name=tensor.name))
    for node in nodes:
        b = GraphBuilder(edit, node)
        operands = [tensor and b.editor.current(tensor) for tensor in _narrowed_operands(b)]
        outputs = list(map(b.editor.current, node.outputs))
        if node.operator.opcode == Op.CAST and operands[0] and operands[0].type == outputs[0].type:
            b.commit(operands[0], outputs)
        else:
            options = dict.fromkeys(node.options.keys() & {"output_type"}, _INT32_TYPE_CODE)
            b.commit(b.with_operands(operands, outputs, **options), outputs)
    return done


def _is_wide(tensor: Tensor) -> bool:
    return tensor.type == "int64" and not tensor.is_constant and not tensor.quantization


def _narrowed_operands(b: GraphBuilder) -> list[Tensor | None]:
    operands = b.node.operands
    for position, tensor in enumerate(operands):
        values = b.node.known(position)
        if tensor and tensor.type == "int64" and not tensor.quantization and values is not None:
            clipped = values.clip(_INT32.min, _INT32.max)  # A slice's end may be "infinity".
            operands[position] = b.constant(np.asarray(clipped, np.int32))
    return operands


def _all_fit(graph: Graph) -> bool:
    """Return whether every int64 activation fits int32, and none is an input or an output."""
    for subgraph, nodes in zip(graph.model.subgraphs, graph.nodes, strict=True):
        bounds: dict[int, float] = {}
        for node in nodes:
            if any(map(_is_wide, (*node.inputs, *node.outputs))):
                bound = _magnitude(node, bounds)
                bounds |= {tensor.index: bound for tensor in node.outputs if _is_wide(tensor)}
                if bound > _INT32.max:
                    return False
        if any(_is_wide(subgraph.tensors[i]) for i in (*subgraph.inputs, *subgraph.outputs)):
            return False
    return True


def _magnitude(node: Node, bounds: dict[int, float]) -> float:
    """Return a bound on the int64 values that the node computes with."""

    def bound_of(position: int) -> float:
        tensor, values = node.input(position), node.known(position)
        if values is not None and tensor.type == "int64":
            return float(np.abs(values.astype(float)).max(initial=0))
        return bounds.get(tensor.index, 0)

    opcode, operands = node.operator.opcode, list(map(bound_of, node.data_positions))
    if not any(map(_is_wide, node.outputs)):
        return max(operands, default=0)
    if opcode in (Op.ARG_MAX, Op.ARG_MIN):
        return node.data.size
    is_small = opcode == Op.CAST and node.data.type not in ("int64", "uint32")
    if is_small and node.data.dtype.kind != "f":
        return 1 if node.data.type == "bool" else np.iinfo(node.data.dtype).max
    if opcode in (Op.ADD, Op.SUB, Op.MUL):
        return prod(operands) if opcode == Op.MUL else sum(operands)
    shrinks = Trait.KEEPS_SCALE in node.traits or opcode in (Op.FLOOR_DIV, Op.FLOOR_MOD)
    return max(operands) if shrinks else inf
