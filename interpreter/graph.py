"""The runtime graph: every operator configured, shapes resolved and constants folded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

import microtwin.interpreter.kernels  # noqa: F401  (fills the dispatch tables)
from microtwin.interpreter.custom import CUSTOM_OPS, Kernel
from microtwin.interpreter.findings import Finding, Refusal, Verdict
from microtwin.interpreter.fixed_point import ARITHMETICS
from microtwin.interpreter.node import Node
from microtwin.interpreter.operands import Operands
from microtwin.interpreter.plugins import load_installed_plugins
from microtwin.interpreter.registry import EXECUTE, FALLBACK
from microtwin.interpreter.state import State
from microtwin.interpreter.support import find_registration
from microtwin.schema import Limits, Model, ModelError, Subgraph, Tensor, UsageError
from microtwin.schema.limits import DEFAULT_LIMITS
from microtwin.schema.model import ABSENT
from microtwin.schema.tensor import Array
from microtwin.static_alloc import Buffer, TensorKey, find_buffers
from microtwin.static_alloc.inplace import Takeovers, find_takeovers

ABSENT_OPERAND: Array = np.empty(0, np.uint8)


class Graph:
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
        check_arithmetic(arithmetic)
        load_installed_plugins()
        self.stored_model = model
        self.model = model
        """From the end of construction, with the shapes that configuring inferred."""
        self.arithmetic = ARITHMETICS[arithmetic]
        self.operators = operators
        self.limits = limits
        self.entry = entry
        self.findings: list[Finding] = []
        self.state = State(limits)
        self.may_end_early = False
        """Set by kernels that raise EndRun."""
        self.tensors = [list(subgraph.tensors) for subgraph in model.subgraphs]
        self._custom_ops = custom_ops or {}
        self._folded: dict[TensorKey, Array] = {}
        self._folded_bytes = 0
        self._multiply_adds = 0
        self.variables = {
            TensorKey(subgraph.index, tensor.index): self._variable(subgraph, tensor)
            for subgraph in model.subgraphs
            for tensor in subgraph.tensors
            if tensor.is_variable and tensor.is_numeric
        }
        with np.errstate(all="ignore"):
            self.nodes = [self._configure_subgraph(subgraph) for subgraph in model.subgraphs]
        self.model = replace(
            model,
            subgraphs=tuple(
                replace(s, tensors=tuple(self.tensors[s.index])) for s in model.subgraphs
            ),
        )

    def findings_of(self, verdict: Verdict) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == verdict]

    def custom_op(self, name: str) -> type[Kernel] | None:
        return self._custom_ops.get(name) or CUSTOM_OPS.get(name)

    def known(self, subgraph: int, tensor: int) -> Array | None:
        """A tensor's values, if they are stored or folded."""
        folded = self._folded.get(TensorKey(subgraph, tensor))
        return self.tensors[subgraph][tensor].values() if folded is None else folded

    def store_folded(self, node: Node, tensor: Tensor) -> Array:
        self._folded_bytes += tensor.nbytes
        what = "the size of the folded constants in bytes"
        self.limits.enforce("arena_bytes", self._folded_bytes, what, node.location(tensor))
        values = np.zeros(tensor.shape, tensor.dtype)
        self._folded[TensorKey(node.subgraph, tensor.index)] = values
        return values

    @property
    def scratch(self) -> dict[tuple[int, int], list[int]]:
        """The reference kernels' requests, by (subgraph, operator)."""
        return {(n.subgraph, n.operator.index): n.scratch for n in self.all_nodes if n.scratch}

    @cached_property
    def all_nodes(self) -> list[Node]:
        return [node for nodes in self.nodes for node in nodes]

    def buffers(self, *, offline: bool = True) -> list[Buffer]:
        return find_buffers(self.model, self.scratch, offline=offline, entry=self.entry)

    def takeovers(self) -> Takeovers:
        """The outputs that can safely take over an input's buffer."""
        candidates = {(n.subgraph, n.operator.index): n.inplace_inputs for n in self.all_nodes}
        return find_takeovers(self.model, candidates)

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
        nodes = [Node(self, subgraph.index, op) for op in subgraph.operators]
        for node in nodes:
            try:
                self._configure(node, written)
            except ModelError as error:
                cause = error.cause if isinstance(error, Refusal) else "invalid"
                self.findings.append(
                    Finding(Verdict.UNSUPPORTED, cause, error.location, error.message, error.fix)
                )
                node.inplace_inputs = ()
            self._close_open_shapes(node)
        for index in (*subgraph.inputs, *subgraph.outputs):
            tensor = subgraph.tensors[index]
            where = self.model.locate(subgraph.index, tensor=tensor)
            if fault := _operand_fault(tensor, written):
                self.findings.append(Finding(Verdict.UNSUPPORTED, "invalid", where, fault))
            elif not tensor.is_numeric or tensor.encoding:
                message = f"is {tensor.encoding or tensor.type}, which no kernel can pass on"
                self.findings.append(Finding(Verdict.UNSUPPORTED, "types", where, message))
        return nodes

    def _configure(self, node: Node, written: Collection[int]) -> None:
        registration = find_registration(node)
        for tensor in node.inputs:
            if fault := _operand_fault(tensor, written):
                raise node.error(fault, tensor)
        self._check_sizes(node, node.inputs + node.outputs)
        node.allow_inplace(*registration.inplace)
        node.params = registration.configure(node)
        self._check_sizes(node, node.outputs)
        where, total = node.location(), self._multiply_adds + node.multiply_adds
        self.limits.enforce("arena_bytes", sum(node.scratch), "its scratch in bytes", where)
        self.limits.enforce("multiply_adds", total, "the multiply-add count up to here", where)
        self._multiply_adds = total
        for tensor in node.outputs:
            node.require(-1 not in tensor.shape, f"has the open shape {list(tensor.shape)}", tensor)
        if registration.pure and not node.folded and not any(t.is_variable for t in node.outputs):
            self._fold(node)

    def _check_sizes(self, node: Node, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if tensor.data is None and tensor.size > self.limits.elements:
                where = node.location(tensor)
                self.limits.enforce("elements", tensor.size, "its number of elements", where)

    def _close_open_shapes(self, node: Node) -> None:
        """After a refusal, let later nodes be judged on a shape that is at least possible."""
        for tensor in node.outputs:
            if -1 in tensor.shape:
                shape = tuple(abs(extent) for extent in tensor.shape)
                self.tensors[node.subgraph][tensor.index] = replace(tensor, shape=shape)

    def _fold(self, node: Node) -> None:
        """Compute now what depends on constants alone, so that later nodes see it as known."""
        inputs = []
        for index in node.operator.inputs:
            values = ABSENT_OPERAND if index == ABSENT else self.known(node.subgraph, index)
            if values is None:
                return
            inputs.append(values)
        outputs = [self.store_folded(node, tensor) for tensor in node.outputs]
        scratch = [np.zeros(size, np.uint8) for size in node.scratch]
        execute = EXECUTE[node.operator.opcode][FALLBACK](node)
        assert execute is not None
        execute(Operands(node, inputs, outputs, scratch, inplace=False, runtime=NoCalls()))
        node.folded = True


class NoCalls:
    """Stands in for the runtime while folding; a pure operator calls no subgraph."""

    def call(self, subgraph: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        raise AssertionError("a pure operator called a subgraph")

    def count_iteration(self, node: Node) -> None:
        raise AssertionError("a pure operator looped")


def _operand_fault(tensor: Tensor, written: Collection[int]) -> str | None:
    if tensor.index in written or tensor.data is not None or tensor.is_variable or not tensor.size:
        return None
    return "is read, but has no stored data and nothing writes it"


def check_arithmetic(name: str) -> None:
    if name not in ARITHMETICS:
        raise UsageError(
            f"unknown arithmetic {name!r}", fix=f"Use one of: {', '.join(ARITHMETICS)}"
        )
