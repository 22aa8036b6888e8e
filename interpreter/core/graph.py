"""The runtime graph: every operator configured, shapes resolved and constants folded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from microtwin.interpreter.core.advice import fitted
from microtwin.interpreter.core.as_stored import find_unplannable, report_shapes, report_storage
from microtwin.interpreter.core.context import GraphContext
from microtwin.interpreter.core.custom import CUSTOM_OPS, Kernel, UserKernel
from microtwin.interpreter.core.findings import Cause, Finding, Refusal, Verdict
from microtwin.interpreter.core.fixed_point import find_arithmetic
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import ABSENT_OPERAND
from microtwin.interpreter.core.plugins import load_installed_plugins
from microtwin.interpreter.core.registry import execute_once, roles_of, traits_of
from microtwin.interpreter.core.support import find_registration
from microtwin.schema import (
    ABSENT,
    DEFAULT_LIMITS,
    Array,
    Limits,
    Location,
    Model,
    ModelError,
    Subgraph,
    Tensor,
    collector_paused,
)
from microtwin.static_alloc import (
    Buffer,
    InplaceAliases,
    TensorKey,
    find_buffers,
    find_inplace_aliases,
    reference_scratch,
)


class Graph(GraphContext[Node]):
    """Configures a model without running it. What cannot be run ends up in `findings`."""

    def __init__(
        self,
        model: Model,
        *,
        arithmetic: str = "tflm",
        custom_ops: Mapping[str, type[Kernel]] | None = None,
        operators: Collection[str] | None = None,
        limits: Limits = DEFAULT_LIMITS,
        entry: int = 0,
    ) -> None:
        super().__init__(model, find_arithmetic(arithmetic), limits, entry)
        load_installed_plugins()
        self._operators = operators
        self._custom_ops = custom_ops or {}
        self._multiply_adds = 0
        self.variables = {
            TensorKey(subgraph.index, tensor.index): self._variable(subgraph, tensor)
            for subgraph in model.subgraphs
            for tensor in subgraph.tensors
            if tensor.is_variable and tensor.is_numeric
        }
        with np.errstate(all="ignore"), collector_paused():
            self.nodes = [self._configure_subgraph(subgraph) for subgraph in model.subgraphs]
        self.findings = [
            replace(found, fix=found.fix and fitted(found.fix, model, found.location.subgraph))
            for found in self.findings
        ]
        self.all_nodes = [node for nodes in self.nodes for node in nodes]
        subgraphs = (replace(s, tensors=tuple(self.tensors[s.index])) for s in model.subgraphs)
        self.model = replace(model, subgraphs=tuple(subgraphs))

    def findings_of(self, verdict: Verdict) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == verdict]

    def readers(self, subgraph: int, tensor: Tensor) -> list[Node]:
        """Return the nodes that read a tensor, each once and in order."""
        operators = self.stored_model.subgraphs[subgraph].readers(tensor.index)
        return [self.nodes[subgraph][operator.index] for operator in operators]

    def writer(self, subgraph: int, tensor: Tensor) -> Node | None:
        """Return the node that writes a tensor, if any does."""
        operator = self.stored_model.subgraphs[subgraph].writer(tensor.index)
        return None if operator is None else self.nodes[subgraph][operator.index]

    def custom_op(self, name: str) -> type[Kernel] | None:
        """Return the kernel that the user registered under this name, if any."""
        return self._custom_ops.get(name) or CUSTOM_OPS.get(name)

    @property
    def scratch(self) -> dict[tuple[int, int], list[int]]:
        """The reference kernels' requests, by (subgraph, operator)."""
        return {(n.subgraph, n.operator.index): n.scratch for n in self.all_nodes if n.scratch}

    def buffers(self, *, offline: bool = True) -> list[Buffer]:
        return find_buffers(self.model, self.scratch, offline=offline, entry=self.entry)

    def inplace_aliases(self) -> InplaceAliases:
        """Return the outputs that can safely take over an input's buffer."""
        candidates = {(n.subgraph, n.operator.index): n.inplace_inputs for n in self.all_nodes}
        return find_inplace_aliases(self.model, candidates)

    def _variable(self, subgraph: Subgraph, tensor: Tensor) -> Array:
        where = self.model.locate(subgraph.index, tensor=tensor)
        if -1 in tensor.shape:
            raise ModelError(f"is a variable with the open shape {list(tensor.shape)}", where)
        # TFLM ignores a variable's stored data, and any zero point but an int8 one.
        quantization = tensor.quantization if tensor.type == "int8" else None
        initial = quantization.zero_points[0].astype(np.int8) if quantization else 0
        return self.state.allocate(tensor.shape, tensor.dtype, initial, where)

    def _configure_subgraph(self, subgraph: Subgraph) -> list[Node]:
        written = {ABSENT, *subgraph.inputs, *(i for op in subgraph.operators for i in op.outputs)}
        nodes = []
        for operator in subgraph.operators:
            traits, roles = traits_of(operator.opcode), roles_of(operator.opcode)
            nodes.append(node := Node(self, subgraph.index, operator, traits, roles))
            try:
                self._configure(node, written)
            except ModelError as error:
                cause = error.cause if isinstance(error, Refusal) else Cause.INVALID
                self._report(cause, error.location, error.message, error.fix)
                node.inplace_inputs = ()
                node._close_open_shapes()
        for index in (*subgraph.inputs, *subgraph.outputs):
            tensor = subgraph.tensors[index]
            where = self.model.locate(subgraph.index, tensor=tensor)
            if fault := _operand_fault(tensor, written):
                self._report(Cause.INVALID, where, fault)
            elif not tensor.is_numeric or tensor.encoding:
                message = f"is {tensor.encoding or tensor.type}, which no kernel can pass on"
                self._report(Cause.TYPES, where, message)
        self.findings += find_unplannable(self.model, subgraph)
        return nodes

    def _report(self, cause: Cause, where: Location, message: str, fix: str | None = None) -> None:
        self.findings.append(Finding(Verdict.UNSUPPORTED, cause, where, message, fix))

    def _configure(self, node: Node, written: Collection[int]) -> None:
        registration = find_registration(node, self.custom_op(node.name), self._operators)
        for tensor in node.inputs:
            if fault := _operand_fault(tensor, written):
                raise node.error(fault, tensor)
        self._check_sizes(node, node.inputs + node.outputs)
        node.allow_inplace(*registration.inplace)
        earlier = len(self.findings)
        node.primitive = registration.configure(node)
        own = self.findings[earlier:]
        report_shapes(node, {f.location.tensor for f in own if f.cause == Cause.SHAPE})
        report_storage(node)
        self._check_sizes(node, node.outputs)
        if not isinstance(node.primitive, UserKernel):
            node.scratch = reference_scratch(node.operator, self.tensors[node.subgraph])
        total = self._multiply_adds + node.multiply_adds
        if node.scratch or total > self.limits.multiply_adds:
            where = node.location()
            self.limits.enforce("arena_bytes", sum(node.scratch), "its scratch in bytes", where)
            self.limits.enforce("multiply_adds", total, "the multiply-add count up to here", where)
        self._multiply_adds = total
        for tensor in node.outputs:
            if -1 in tensor.shape:
                raise node.error(f"has the open shape {list(tensor.shape)}", tensor)
        if registration.pure and not node.folded and not any(t.is_variable for t in node.outputs):
            self._fold(node)

    def _check_sizes(self, node: Node, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor.data is None and tensor.size > self.limits.elements:
                where = node.location(tensor)
                self.limits.enforce("elements", tensor.size, "its number of elements", where)

    def _fold(self, node: Node) -> None:
        """Compute now what depends on constants alone, so that later nodes see it as known."""
        inputs = []
        for index in node.operator.inputs:
            values = ABSENT_OPERAND if index == ABSENT else self.known(node.subgraph, index)
            if values is None:
                return
            inputs.append(values)
        outputs = [self.store_folded(node.subgraph, t, node.location(t)) for t in node.outputs]
        execute_once(node, inputs, outputs)
        node.folded = True


def _operand_fault(tensor: Tensor, written: Collection[int]) -> str | None:
    if tensor.index in written or tensor.data is not None or tensor.is_variable or not tensor.size:
        return None
    return "is read, but has no stored data and nothing writes it"
