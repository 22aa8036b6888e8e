"""What a model is made of: its inputs, outputs and operators."""

from collections.abc import Iterable
from dataclasses import dataclass

from microtwin.interpreter import NATIVE, Finding, Graph, TargetChoice, TargetSelector, Verdict
from microtwin.schema import (
    DEFAULT_LIMITS,
    Limits,
    ModelSource,
    Tensor,
    load_model,
    names_wrong_arguments,
)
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


@names_wrong_arguments
def inspect_model(
    source: ModelSource, *, target: TargetChoice = None, limits: Limits = DEFAULT_LIMITS
) -> Inspection:
    """Describe a model, even one that cannot be run; `findings` then says why."""
    selector = TargetSelector(target)
    graph = Graph(load_model(source, limits=limits), limits=limits)
    model = graph.model
    refused = {
        (finding.location.subgraph, finding.location.operator)
        for finding in graph.findings_of(Verdict.UNSUPPORTED)
    }
    operators = []
    for node in graph.all_nodes:
        runs = (node.subgraph, node.operator.index) not in refused
        operators.append(
            OperatorSummary(
                subgraph=node.subgraph,
                index=node.operator.index,
                name=node.name,
                inputs=tuple(map(summarize_tensor, node.inputs)),
                outputs=tuple(map(summarize_tensor, node.outputs)),
                multiply_adds=int(node.multiply_adds),
                weight_bytes=_weight_bytes(node.inputs),
                target=selector.step(node, NATIVE).target if runs else None,
            )
        )
    inputs, outputs = (
        [model.main.tensors[i] for i in ports] for ports in (model.main.inputs, model.main.outputs)
    )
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


def _weight_bytes(tensors: Iterable[Tensor]) -> int:
    return sum({t.buffer: len(t.data) for t in tensors if t.data is not None}.values())
