"""What a model is made of: its inputs, outputs and operators."""

from collections.abc import Iterable
from dataclasses import dataclass

from microtwin import interpreter, schema
from microtwin.interpreter import Finding, Graph, Node, TargetChoice, Verdict
from microtwin.schema import DEFAULT_LIMITS, Limits, ModelSource, Tensor
from microtwin.tools.common.feeding import likely_feeds
from microtwin.tools.common.names import TensorSummary, summarize_tensor
from microtwin.tools.common.records import Report

__all__ = ["Inspection", "OperatorSummary", "TensorSummary", "inspect_model"]


@dataclass(frozen=True, slots=True)
class OperatorSummary:
    """An operator with its operands and its cost."""

    subgraph: int
    index: int
    name: str
    inputs: tuple[TensorSummary, ...]
    outputs: tuple[TensorSummary, ...]
    multiply_adds: int
    weight_bytes: int
    target: str | None
    """The variant that executes it; None if it cannot be run."""


@dataclass(frozen=True, slots=True)
class Inspection(Report):
    """What a model is made of."""

    format: str
    file_bytes: int
    description: str
    signatures: tuple[str, ...]
    metadata: tuple[str, ...]
    inputs: tuple[TensorSummary, ...]
    outputs: tuple[TensorSummary, ...]
    operators: tuple[OperatorSummary, ...]
    multiply_adds: int
    """The multiply-adds, with each operator of each subgraph counted once."""
    weight_bytes: int
    """The bytes of constants, with a shared buffer counted once."""
    findings: tuple[Finding, ...]
    stateful: bool = False
    """Whether a run can depend on earlier ones."""
    state_bytes: int = 0
    likely_feeds: tuple[str, ...] = ()
    """Outputs that look like the next run's inputs, by their sizes alone."""


@schema.names_wrong_arguments
def inspect_model(
    source: ModelSource, *, target: TargetChoice = None, limits: Limits = DEFAULT_LIMITS
) -> Inspection:
    """Describe a model, even one that cannot be run; `findings` then says why."""
    selector = interpreter.TargetSelector(target)
    graph = Graph(schema.load_model(source, limits=limits), limits=limits)
    model, main = graph.model, graph.model.main
    unsupported = graph.findings_of(Verdict.UNSUPPORTED)
    refused = {(finding.location.subgraph, finding.location.operator) for finding in unsupported}
    operators = []
    for node in graph.all_nodes:
        runs = (node.subgraph, node.operator.index) not in refused
        operators.append(
            _summarize(node, selector.step(node, interpreter.NATIVE).target if runs else None)
        )
    inputs, outputs = ([main.tensors[i] for i in side] for side in (main.inputs, main.outputs))
    return Inspection(
        format=model.format,
        file_bytes=len(model.data),
        description=model.description,
        signatures=tuple(signature.key for signature in model.signatures),
        metadata=tuple(model.metadata),
        inputs=tuple(map(summarize_tensor, inputs)),
        outputs=tuple(map(summarize_tensor, outputs)),
        operators=tuple(operators),
        multiply_adds=sum(operator.multiply_adds for operator in operators),
        weight_bytes=_weight_bytes(tensor for node in graph.all_nodes for tensor in node.inputs),
        findings=tuple(graph.findings),
        stateful=bool(graph.state),
        state_bytes=graph.state.nbytes,
        likely_feeds=tuple(map(str, likely_feeds(inputs, outputs))),
    )


def _summarize(node: Node, target: str | None) -> OperatorSummary:
    return OperatorSummary(
        subgraph=node.subgraph,
        index=node.operator.index,
        name=node.name,
        inputs=tuple(map(summarize_tensor, node.inputs)),
        outputs=tuple(map(summarize_tensor, node.outputs)),
        multiply_adds=int(node.multiply_adds),
        weight_bytes=_weight_bytes(node.inputs),
        target=target,
    )


def _weight_bytes(tensors: Iterable[Tensor]) -> int:
    return sum({t.buffer: len(t.data) for t in tensors if t.data is not None}.values())
