"""Repairs of how a model is stored: what is constant, and where its bytes lie."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from microtwin.interpreter import NORMS, Finding, Node
from microtwin.passes.planning.levels import ASSUMPTIONS
from microtwin.passes.repair.editing import Round
from microtwin.passes.repair.site import Result, Site, at_each_node
from microtwin.schema import Op, dense_values
from microtwin.static_alloc import OFFLINE_PLAN

_SMALL_BYTES = 1024


def store_shapes(round: Round, findings: Sequence[Finding]) -> list[Finding]:
    """Every round does it; this is for one that has nothing else to do."""
    return round.stale


def fold_shape_arithmetic(round: Round, findings: Sequence[Finding]) -> list[Finding]:
    """All of it at once: what is left would only cost operators to register."""
    folded = dict.fromkeys(filter(_is_shape_arithmetic, round.graph.all_nodes))
    results = {(node.subgraph, index) for node in folded for index in node.operator.outputs}
    helped = [
        finding
        # An older TFLM may take what the pinned one refuses; the new file should suit both.
        for finding in dict.fromkeys((*findings, *round.graph.findings))
        if round.node_of(finding) in folded
        or (finding.location.subgraph, finding.location.tensor) in results
        or finding.location.opcode == "TILE"  # A SHAPE between two keeps them from merging.
    ]
    helped = (helped or round.stale) if folded else []
    for node in folded if helped else ():
        _fold(round, node)
    return helped


def fold_constants(round: Round, findings: Sequence[Finding]) -> list[Finding]:
    """An operator that TFLM cannot run, but whose result never changes."""
    nodes = {node: f for f in findings if (node := round.node_of(f)) and _is_constant(node)}
    for node in nodes:
        _fold(round, node)
    return list(nodes.values())


def _is_constant(node: Node) -> bool:
    return node.folded and all(t.size and t.type not in ("resource", "int4") for t in node.outputs)


def _is_shape_arithmetic(node: Node) -> bool:
    if not _is_constant(node) or sum(tensor.nbytes for tensor in node.outputs) > _SMALL_BYTES:
        return False
    is_copy = node.operator.opcode == Op.RESHAPE and node.input(0).data is not None
    if node.output.type in ("int32", "int64"):
        return not (is_copy and node.output.index in _outputs(node))
    return node.operator.opcode in (Op.FILL, Op.ZEROS_LIKE)


def _outputs(node: Node) -> tuple[int, ...]:
    return node.graph.model.subgraphs[node.subgraph].outputs


def _fold(round: Round, node: Node) -> None:
    editor, site = round.editor.subgraphs[node.subgraph], Site(round, node)
    values = [np.asarray(round.graph.known(node.subgraph, t.index)) for t in node.outputs]
    pairs = zip(node.outputs, values, strict=True)
    if set(node.operator.outputs).isdisjoint(_outputs(node)):
        for tensor, value in pairs:
            editor.update(tensor, data=memoryview(value.tobytes()), shape_signature=None)
        editor.remove(node.operator)
        round.taken.add(node)
    else:  # The firmware expects its outputs in the arena.
        site.commit([site.constant(value, tensor.quantization) for tensor, value in pairs])


def store_dense(round: Round, findings: Sequence[Finding]) -> list[Finding]:
    done = []
    for finding in findings:
        if not (node := round.node_of(finding)):
            continue
        editor = round.editor.subgraphs[node.subgraph]
        sparse = {t: dense_values(round.graph.stored_model, t) for t in node.inputs if t.encoding}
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


def store_inside(round: Round, findings: Sequence[Finding]) -> Sequence[Finding]:
    round.editor.outside.clear()
    for subgraph in round.editor.subgraphs:
        for op in (op for op in subgraph.old.operators if op.outside):
            with subgraph.replacing(op):
                subgraph.copy(replace(op, outside=False))
    return findings


def drop_placeholders(round: Round, findings: Sequence[Finding]) -> Sequence[Finding]:
    for subgraph in round.editor.subgraphs:
        for tensor in subgraph.old.tensors:
            if tensor.data is None:
                subgraph.update(tensor, buffer=0)
    return findings


def store_zero_points(round: Round, findings: Sequence[Finding]) -> Sequence[Finding]:
    for subgraph in round.editor.subgraphs:
        for tensor in subgraph.old.tensors:
            if found := tensor.quantization:
                subgraph.update(tensor, quantization=replace(found, has_zero_points=True))
    return findings


def drop_plan(round: Round, findings: Sequence[Finding]) -> Sequence[Finding]:
    dropped = [round.editor.metadata.pop(name, None) for name in (OFFLINE_PLAN, ASSUMPTIONS)]
    return findings if dropped[0] is not None else ()


def add_spare_tensor(round: Round, findings: Sequence[Finding]) -> Sequence[Finding]:
    """Its record moves everything after it in the arena's tail."""
    main = round.editor.main
    spare = main.constant(np.zeros(1, np.int8))
    main.spare.add(spare.index)
    return findings


@at_each_node
def narrow_indices(site: Site) -> Result:
    """PyTorch's exporters write axes, sizes and indices as int64."""
    if any(tensor.type == "int64" for tensor in site.node.outputs):
        return None
    operands, changed = site.operands, False
    for position, tensor in enumerate(operands):
        values = site.node.known(position)
        if tensor and tensor.type == "int64" and not tensor.quantization and values is not None:
            # A slice's end may be "infinity".
            narrow = np.clip(values, np.iinfo(np.int32).min, np.iinfo(np.int32).max)
            operands[position], changed = site.constant(np.asarray(narrow, np.int32)), True
    return site.emit_several(site.node.operator, operands, site.node.outputs) if changed else None


@at_each_node
def drop_absent_inputs(site: Site) -> Result:
    return site.emit_several(site.node.operator, site.operands[:-1], site.node.outputs)


@at_each_node
def list_lstm_inputs(site: Site) -> Result:
    """The first converters knew nothing of the last four, for layer normalisation."""
    missing = NORMS[-1] + 1 - len(site.operands)
    return site.again([*site.operands, *[None] * missing]) if missing > 0 else None
