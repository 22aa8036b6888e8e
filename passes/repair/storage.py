"""Repairs of how a model is stored: what is constant, and where its bytes lie."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin.interpreter import Finding
from microtwin.interpreter.core.primitives import Lstm
from microtwin.passes.builder import GraphBuilder, Result
from microtwin.passes.folding import folded_outputs, is_shape_arithmetic
from microtwin.passes.inlining import unroll_loop
from microtwin.passes.planning.levels import ASSUMPTIONS
from microtwin.passes.repair.editing import ModelRule, RepairEdit
from microtwin.schema import Op, dense_values
from microtwin.static_alloc import OFFLINE_PLAN


@ModelRule
def store_shapes(edit: RepairEdit, findings: Sequence[Finding]) -> list[Finding]:
    """Do nothing more, since each round starts by storing the inferred shapes."""
    return edit.stale


@ModelRule
def fold_shape_arithmetic(edit: RepairEdit, findings: Sequence[Finding]) -> list[Finding]:
    """Fold all of it at once, since any that is left would only be more operators to register."""
    folded = dict.fromkeys(filter(is_shape_arithmetic, edit.graph.all_nodes))
    results = {(node.subgraph, index) for node in folded for index in node.operator.outputs}
    helped = [
        finding
        # An older TFLM may take what the pinned one refuses; the new file should suit both.
        for finding in dict.fromkeys((*findings, *edit.graph.findings))
        if edit.node_of(finding) in folded
        or (finding.location.subgraph, finding.location.tensor) in results
        or finding.location.opcode == Op.TILE.name  # A SHAPE between two keeps them apart.
    ]
    helped = (helped or edit.stale) if folded else []
    for node in folded if helped else ():
        edit.rewrite(node, folded_outputs)
    return helped


@ModelRule
def store_dense(edit: RepairEdit, findings: Sequence[Finding]) -> list[Finding]:
    done = []
    for finding in findings:
        if not (node := edit.node_of(finding)):
            continue
        editor = edit.editor.subgraphs[node.subgraph]
        sparse = {t: dense_values(edit.graph.stored_model, t) for t in node.inputs if t.encoding}
        if not sparse or any(values is None for values in sparse.values()):
            continue
        for tensor, values in sparse.items():
            content = memoryview(np.asarray(values).tobytes())
            editor.update(tensor, data=content, encoding=None, stored_at=0)
            if node.operator.opcode == Op.DENSIFY:
                editor.update(node.output, data=content)
                editor.remove(node.operator)
        done.append(finding)
    return done


@ModelRule
def store_inside(edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
    edit.editor.outside.clear()
    for subgraph in edit.editor.subgraphs:
        for op in (op for op in subgraph.old.operators if op.outside):
            with subgraph.replacing(op):
                subgraph.copy(replace(op, outside=False))
    return findings


@ModelRule
def drop_placeholders(edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
    for subgraph in edit.editor.subgraphs:
        for tensor in subgraph.old.tensors:
            if tensor.data is None:
                subgraph.update(tensor, buffer=0)
    return findings


@ModelRule
def store_zero_points(edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
    for subgraph in edit.editor.subgraphs:
        for tensor in subgraph.old.tensors:
            if found := tensor.quantization:
                subgraph.update(tensor, quantization=replace(found, has_zero_points=True))
    return findings


@ModelRule
def drop_plan(edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
    dropped = [edit.editor.metadata.pop(name, None) for name in (OFFLINE_PLAN, ASSUMPTIONS)]
    return findings if dropped[0] is not None else ()


@ModelRule
def add_spare_tensor(edit: RepairEdit, findings: Sequence[Finding]) -> Sequence[Finding]:
    """Add an unused tensor, whose record moves everything after it in the arena's tail."""
    main = edit.editor.main
    spare = main.constant(np.zeros(1, np.int8))
    main.spare.add(spare.index)
    return findings


def drop_absent_inputs(b: GraphBuilder) -> Result:
    return b.with_operands(b.node.operands[:-1])


def list_lstm_inputs(b: GraphBuilder) -> Result:
    """Add the four inputs for layer normalisation, which the first converters left out."""
    missing = Lstm.NORMS[-1] + 1 - len(b.node.operands)
    return b.clone_op([*b.node.operands, *[None] * missing]) if missing > 0 else None


@ModelRule
def unroll_loops(edit: RepairEdit, findings: Sequence[Finding]) -> list[Finding]:
    """Unroll each WHILE that has a finding on it or in the subgraphs that it calls."""
    done: list[Finding] = []
    for node in (node for node in edit.graph.all_nodes if node.operator.opcode == Op.WHILE):
        callees = node.operator.callees
        own = [f for f in findings if f.location.subgraph in callees or edit.node_of(f) is node]
        if own and edit.rewrite(node, unroll_loop):
            done.append(replace(own[0], location=node.location()))
    return done
