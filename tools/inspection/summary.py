"""What a model is made of: its inputs, outputs and operators."""

from collections.abc import Iterable
from dataclasses import dataclass

from microtwin.interpreter.findings import Finding, Verdict
from microtwin.interpreter.graph import Graph
from microtwin.interpreter.registry import NATIVE
from microtwin.interpreter.targets import TargetChoice, TargetSelector
from microtwin.schema import Limits, ModelSource, Tensor, load_model
from microtwin.schema.limits import DEFAULT_LIMITS


@dataclass(frozen=True, slots=True)
class TensorSummary:
    index: int
    name: str
    type: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None
    """Both are None for a plain tensor, and for one with a scale for each channel."""
    per_channel: bool
    constant: bool


@dataclass(frozen=True, slots=True)
class OperatorSummary:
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
class Inspection:
    format: str
    file_bytes: int
    description: str
    signatures: tuple[str, ...]
    metadata: tuple[str, ...]
    inputs: tuple[TensorSummary, ...]
    outputs: tuple[TensorSummary, ...]
    operators: tuple[OperatorSummary, ...]
    multiply_adds: int
    """With each operator of each subgraph counted once."""
    weight_bytes: int
    """With a shared buffer counted once."""
    findings: tuple[Finding, ...]


def inspect_model(
    source: ModelSource, *, target: TargetChoice = None, limits: Limits = DEFAULT_LIMITS
) -> Inspection:
    """Also describes a model that cannot be run; `findings` then says why."""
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
    return Inspection(
        format=model.format,
        file_bytes=len(model.data),
        description=model.description,
        signatures=tuple(signature.key for signature in model.signatures),
        metadata=tuple(model.metadata),
        inputs=tuple(summarize_tensor(model.main.tensors[i]) for i in model.main.inputs),
        outputs=tuple(summarize_tensor(model.main.tensors[i]) for i in model.main.outputs),
        operators=tuple(operators),
        multiply_adds=sum(operator.multiply_adds for operator in operators),
        weight_bytes=_weight_bytes(tensor for node in graph.all_nodes for tensor in node.inputs),
        findings=tuple(graph.findings),
    )


def summarize_tensor(tensor: Tensor) -> TensorSummary:
    found = tensor.quantization
    single = found if found and not found.per_channel else None
    return TensorSummary(
        index=tensor.index,
        name=tensor.name,
        type=tensor.type,
        shape=tensor.shape,
        scale=single.scale if single else None,
        zero_point=single.zero_point if single else None,
        per_channel=bool(found and found.per_channel),
        constant=tensor.data is not None,
    )


def _weight_bytes(tensors: Iterable[Tensor]) -> int:
    return sum({t.buffer: len(t.data) for t in tensors if t.data is not None}.values())
