"""Rewriting a configured graph: one `GraphEdit`, and a `GraphBuilder` for each place changed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from microtwin import interpreter, schema
from microtwin.interpreter import Decline, Finding, Graph, Node, Trait, Verdict, with_extent
from microtwin.passes import calls
from microtwin.passes.calls import NEW, OpCall, Pads, per_tensor, shaped
from microtwin.passes.rewrite import Change, Rewrite, nodes_with
from microtwin.schema import Array, Model, Op, Operator, Quantization, Shape, Tensor, affine

Result = Tensor | Sequence[Tensor] | None
"""What stands for the outputs of the last node replaced, or None if a rule does not apply."""
Rule = Callable[["GraphBuilder"], Result]
DONE: Sequence[Tensor] = ()
"""The result of a rule that has edited the graph itself."""
PLAIN_RANK = 4
"""The highest rank that every kernel library takes."""


class GraphEdit:
    """One sweep over a graph, in which each node is replaced at most once."""

    def __init__(self, graph: Graph, kept: Collection[int] = ()) -> None:
        """`kept` lists tensors of the main subgraph that must survive, as outputs do."""
        self.graph, self.editor = graph, schema.Editor(graph.stored_model)
        self.lasting = [set(subgraph.outputs) for subgraph in graph.model.subgraphs]
        """By subgraph, the tensors that are read after it has run."""
        self.lasting[0].update(kept)
        for signature in graph.model.signatures:
            self.lasting[signature.subgraph].update(signature.outputs.values())
        self.taken = nodes_with(graph, graph.findings_of(Verdict.UNSUPPORTED))
        """The nodes to leave alone: those replaced, and those that microtwin cannot run."""
        self.opcodes = {node.operator.opcode for node in graph.all_nodes}
        self.reshaped_from = {
            (node.subgraph, node.output.index): source
            for node in graph.all_nodes
            if Trait.RESHAPES in node.traits and node.outputs
            # A variable may change before a later operator reads it.
            if (source := node.optional_input(0)) and not source.is_variable
        }
        """The input of the reshape that writes each tensor."""

    def node_of(self, finding: Finding) -> Node | None:
        subgraph, index = finding.location.subgraph, finding.location.operator
        return None if subgraph is None or index is None else self.graph.nodes[subgraph][index]

    def rewrite(self, node: Node, rule: Rule) -> bool:
        """Replace the node by what the rule builds. Return whether the rule applied."""
        if node in self.taken:
            return False
        builder = GraphBuilder(self, node)
        try:
            result = rule(builder)
        except Decline:
            return False
        if result is not None and result is not DONE:
            builder.commit(result)
        return result is not None

    def store_shapes(self, even: Collection[tuple[int | None, int | None]] = ()) -> None:
        """Write the inferred shapes into the model.

        An output keeps its axes of length 1, as the firmware knows them, unless `even` names it.
        """
        for subgraph, tensors in zip(self.editor.subgraphs, self.graph.tensors, strict=True):
            for stored, inferred in zip(subgraph.old.tensors, tensors, strict=True):
                stays = stored.shape == inferred.shape or (
                    stored.index in subgraph.outputs
                    and _is_alike(stored.shape, inferred.shape)
                    and (subgraph.old.index, stored.index) not in even
                )
                if not stays:
                    subgraph.update(stored, shape=inferred.shape, shape_signature=None)

    def forward(self, subgraph: int, source: Tensor, target: Tensor) -> bool:
        """Make one tensor of two that hold the same values. Return False if both must exist."""
        editor, lasting = self.editor.subgraphs[subgraph], self.lasting[subgraph]
        source, target = editor.current(source), editor.current(target)
        if source.is_variable or target.is_variable:
            return False
        is_free = not (source.is_constant or source.index in (*lasting, *editor.inputs))
        if is_free and (target.index in lasting or source.index >= len(editor.old.tensors)):
            editor.substitute(source, target)
        elif target.index not in lasting:
            editor.substitute(target, source)
        return is_free or target.index not in lasting

    def finish(self, changes: Iterable[Change] = ()) -> Rewrite:
        """Drop the operators whose results nothing reads, and return the new model."""
        for subgraph in self.editor.subgraphs:
            read, needed = set(self.lasting[subgraph.old.index]), []
            read.update(subgraph.outputs)
            for op in reversed(subgraph.operators):
                if has_effects(op, subgraph.tensors) or not read.isdisjoint(op.outputs):
                    needed.append(op)
                    read.update(op.inputs)
            subgraph.retain(needed)
        return Rewrite.of(self.editor, changes)


class GraphBuilder:
    """Collects the operators that will replace a node. Each method returns the new tensor."""

    def __init__(self, edit: GraphEdit, node: Node) -> None:
        self.edit, self.node = edit, node
        self.absorbed: list[Node] = []
        """Other nodes that are replaced along with it. All run where the latest of them did."""
        self.editor = edit.editor.subgraphs[node.subgraph]
        self.calls: list[OpCall] = []

    def readers(self, tensor: Tensor) -> list[Node]:
        return self.edit.graph.readers(self.node.subgraph, tensor)

    def writer(self, tensor: Tensor) -> Node | None:
        """Return the node that writes a tensor, unless that node must be left alone."""
        node = self.edit.graph.writer(self.node.subgraph, tensor)
        return None if node in self.edit.taken or tensor.is_variable else node

    def sole_reader(self, node: Node) -> Node | None:
        """Return the one node that needs a node's output, if nothing else does."""
        readers = self.readers(node.output)
        alone = len(readers) == 1 and node.output.index not in self.edit.lasting[node.subgraph]
        return readers[0] if alone and readers[0] not in self.edit.taken else None

    def followers(
        self, *opcodes: int, traits: Trait = Trait.NONE, after: Node | None = None
    ) -> Iterator[Node]:
        """Yield the chain of sole readers that have one of these opcodes or traits."""
        last = after or self.node
        while (reader := self.sole_reader(last)) and reader.operator.inputs[0] == last.output.index:
            if not (reader.operator.opcode in opcodes or reader.traits & traits):
                return
            yield (last := reader)

    def constant(self, values: Any, quantization: Quantization | None = None) -> Tensor:
        return self.editor.constant(values, quantization)

    def stored(self, tensor: Tensor) -> Tensor:
        """Put a constant from `calls` into the model. Any other tensor is there already."""
        is_new = tensor.index == NEW
        return self.constant(tensor.values(), tensor.quantization) if is_new else tensor

    def add(self, call: OpCall) -> list[Tensor]:
        """Add a call, with new tensors that are like its results."""
        operands = tuple(tensor and self.stored(tensor) for tensor in call.operands)
        results = list(map(self.editor.tensor, call.results))
        self.calls.append(replace(call, operands=operands, results=tuple(results)))
        return results

    def emit(
        self, what: int | Operator, inputs: Sequence[Tensor | None], like: Tensor, **options: Any
    ) -> Tensor:
        """Add a builtin operator, or a copy of an old one, whose output is like `like`."""
        opcode, original = (what.opcode, what) if isinstance(what, Operator) else (what, None)
        return self.add(OpCall(opcode, tuple(inputs), (like,), options, original))[0]

    def with_operands(
        self, inputs: Sequence[Tensor | None], like: Sequence[Tensor] = (), **options: Any
    ) -> list[Tensor]:
        """Emit a copy of the node's operator on these inputs, and return all of its outputs."""
        op, results = self.node.operator, like or self.node.outputs
        return self.add(OpCall(op.opcode, tuple(inputs), tuple(results), options, op))

    def clone_op(
        self, inputs: Sequence[Tensor | None], shape: Shape | None = None, **options: Any
    ) -> Tensor:
        """Emit a copy of the node's operator, with its first inputs replaced."""
        like = self.node.output if shape is None else shaped(self.node.output, shape)
        operands = [*inputs, *self.node.operands[len(inputs) :]]
        return self.emit(self.node.operator, operands, like, **options)

    def copied(self, source: Tensor, like: Tensor) -> Tensor:
        """Copy the bytes into a tensor with the shape and the quantisation of `like`."""
        shape = self.constant(like.shape) if like.shape else None
        return self.emit(Op.RESHAPE, [source, shape] if shape else [source], like)

    def relabelled(self, source: Tensor, quantization: Quantization) -> Tensor:
        """Give the same integers another scale, by way of none, so that `check` does not object."""
        if source.quantization and affine(source) != (quantization.scale, quantization.zero_point):
            source = self.copied(source, replace(source, quantization=None))
        return self.copied(source, replace(source, quantization=quantization))

    def reshaped(self, source: Tensor, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == source.shape:
            return source
        if (values := source.values()) is not None:
            return self.constant(values.reshape(shape), source.quantization)
        like, earlier = shaped(source, shape), self._unreshaped(source)
        same = (earlier.shape, affine(earlier)) == (like.shape, affine(like))
        return earlier if same else self.copied(earlier, like)

    def _unreshaped(self, source: Tensor) -> Tensor:
        """Return the input of the reshape that wrote `source`, or else `source` itself."""
        for call in self.calls[-1:]:
            if call.opcode == Op.RESHAPE and source is call.result:
                return call.operands[0] or source
        # With other readers, both tensors would stay in the arena.
        if len(self.readers(source)) != 1:
            return source
        return self.edit.reshaped_from.get((self.node.subgraph, source.index), source)

    def transposed(self, source: Tensor, order: Sequence[int]) -> Tensor:
        like = shaped(source, [source.shape[axis] for axis in order])
        return self.emit(Op.TRANSPOSE, [source, self.constant(order)], like)

    def padded(self, source: Tensor, pads: Pads) -> Tensor:
        """Pad with the zero point."""
        if not any(map(any, pads)):
            return source
        if source.values() is not None:
            return self.stored(calls.padded_constant(source, pads))
        return self.add(calls.pad_call(source, pads))[0]

    def extended(self, source: Tensor, axis: int, count: int) -> Tensor:
        """Pad the end of one axis with `count` zero points."""
        axes = range(len(source.shape))
        return self.padded(source, [(0, count if a == axes[axis] else 0) for a in axes])

    def cropped(self, source: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
        if tuple(shape) == source.shape:
            return source
        if source.values() is not None:
            for axis, positions in enumerate(calls.box(starts, shape)):
                source = calls.take(source, axis, positions)
            return self.stored(source)
        like, opcodes = shaped(source, shape), self.edit.opcodes
        # A firmware's resolver may be fixed, so prefer what the model has already.
        if len(shape) <= PLAIN_RANK and Op.STRIDED_SLICE in opcodes and Op.SLICE not in opcodes:
            return self.strided(source, calls.box(starts, shape))
        return self.emit(Op.SLICE, [source, self.constant(starts), self.constant(shape)], like)

    def strided(self, source: Tensor, taken: Sequence[range]) -> Tensor:
        return self.add(calls.strided_call(source, taken))[0] if taken else source

    def sliced(self, source: Tensor, axis: int, start: int, count: int) -> Tensor:
        axis %= len(source.shape)
        starts = with_extent((0,) * len(source.shape), axis, start)
        return self.cropped(source, starts, with_extent(source.shape, axis, count))

    def concatenated(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Concatenate, in several steps if TFLM does not take so many parts."""
        most = interpreter.MOST_CONCATENATED
        if len(parts) > most:
            groups = (parts[start : start + most] for start in range(0, len(parts), most))
            return self.concatenated([self.concatenated(group, axis) for group in groups], axis)
        return parts[0] if len(parts) == 1 else self.add(calls.join_call(parts, axis))[0]

    def cast(self, source: Tensor, type: str) -> Tensor:
        return self.emit(Op.CAST, [source], calls.retyped(source, type))

    def signed(self, source: Tensor) -> Tensor:
        """Convert uint8 to int8, by taking 128 off each value and off the zero point."""
        like = calls.as_int8(source)
        if (values := source.values()) is not None:
            return self.constant(np.asarray(values ^ 128).view(np.int8), like.quantization)
        if source.quantization is None:
            source = self.relabelled(source, per_tensor(1, 0))
        return self.quantized(source, like)

    def unsigned(self, source: Tensor) -> Tensor:
        scale, zero_point = affine(source)
        moved = per_tensor(scale, zero_point + 128)
        return self.quantized(source, replace(source, type="uint8", quantization=moved))

    def quantized(self, source: Tensor, like: Tensor) -> Tensor:
        return self.emit(Op.QUANTIZE, [source], like)

    def dequantized(self, source: Tensor) -> Tensor:
        if source.type == "float32":
            return source
        if (values := source.values()) is not None:
            if not schema.scales_fit(source):
                raise Decline
            return self.constant(schema.real_values(values, source).astype(np.float32))
        return self.emit(Op.DEQUANTIZE, [source], calls.retyped(source, "float32"))

    def looked_up(self, source: Tensor, table: Array, like: Tensor) -> Tensor:
        """Gather from `table`, which has the result for each int8 value at its byte as uint8.

        A table of two axes has a row for each channel.
        """
        wide = self.cast(source, "int32")
        starts = np.arange(128, table.size, 256, dtype=np.int32).reshape(table.shape[:-1])
        indices = self.emit(Op.ADD, [wide, self.constant(starts)], wide)
        ascending = self.constant(np.roll(table, 128, -1).reshape(-1), like.quantization)
        return self.emit(Op.GATHER, [ascending, indices], like)

    def clamped(self, source: Tensor, low: float | None, high: float | None) -> Tensor:
        """Clamp between two values, which for a quantised tensor are integers."""
        for opcode, bound in ((Op.MAXIMUM, low), (Op.MINIMUM, high)):
            if bound is not None:
                limit = self.constant(np.array(bound, source.dtype), source.quantization)
                source = self.emit(opcode, [source, limit], source)
        return source

    def commit(self, result: Tensor | Sequence[Tensor], outputs: Sequence[Tensor] = ()) -> None:
        """Replace the nodes, with `result` in `outputs`: by default those of the last node."""
        nodes, subgraph = [self.node, *self.absorbed], self.node.subgraph
        results = [result] if isinstance(result, Tensor) else result
        renamed: dict[Tensor, Tensor] = {}
        made = {tensor for call in self.calls for tensor in call.results}
        for tensor, inferred in zip(results, outputs or nodes[-1].outputs, strict=True):
            stored = self.editor.tensors[inferred.index]
            target = stored if _is_alike(stored.shape, inferred.shape) else inferred
            fits = (tensor.shape, affine(tensor)) == (target.shape, affine(target))
            if fits and tensor not in made and self.edit.forward(subgraph, tensor, target):
                continue
            if not fits or tensor not in made or tensor in renamed:
                tensor = self.copied(self._unreshaped(tensor), target)
            renamed[tensor] = target
        self.edit.taken.update(nodes)
        for target in outputs or nodes[-1].outputs:
            self.edit.reshaped_from.pop((subgraph, target.index), None)
        with self.editor.replacing(*(node.operator for node in nodes)):
            for call in self.calls:
                inputs = [tensor and renamed.get(tensor, tensor) for tensor in call.operands]
                written = [renamed.get(t, t) for t in call.results]
                if call.opcode == Op.RESHAPE and inputs[0]:
                    self.edit.reshaped_from[subgraph, written[0].index] = inputs[0]
                if call.original:
                    self.editor.copy(call.original, inputs, written, **call.options)
                else:
                    origin = self.node.operator
                    self.editor.add(call.opcode, inputs, written, origin=origin, **call.options)


def graph_like(graph: Graph, model: Model) -> Graph:
    """Configure another model with this graph's arithmetic and limits."""
    return Graph(model, arithmetic=graph.arithmetic.name, limits=graph.limits)


def graph_of(graph: Graph, subgraph: schema.Subgraph) -> Graph:
    """Configure one subgraph as a model of its own, in which it may call the graph's others."""
    model, main = graph.stored_model, replace(subgraph, index=0)
    others = model.subgraphs[1:] if any(op.callees for op in subgraph.operators) else ()
    return graph_like(graph, replace(model, subgraphs=(main, *others), metadata={}, signatures=()))


def node_alone(graph: Graph, call: OpCall) -> Node:
    """Configure a call of one result as a graph of its own, so that a device can cost it."""
    operands = [*call.operands, call.result]
    tensors = tuple(replace(t, index=i) for i, t in enumerate(filter(None, operands)))
    numbers = iter(range(len(tensors)))
    *inputs, output = (next(numbers) if tensor else schema.ABSENT for tensor in operands)
    given = {**(call.original.options if call.original else {}), **call.options}
    op = Operator(0, call.opcode, tuple(inputs), (output,), schema.make_options(call.opcode, given))
    sources = tuple(tensor.index for tensor in tensors[:-1] if tensor.data is None)
    return graph_of(graph, schema.Subgraph(0, "", tensors, (op,), sources, (output,))).all_nodes[0]


def has_effects(op: Operator, tensors: Sequence[Tensor]) -> bool:
    """Return whether the operator may do more than write its outputs."""
    pure = op.opcode in interpreter.CONFIGURE and interpreter.CONFIGURE[op.opcode].pure
    return not pure or any(tensors[index].is_variable for index in op.outputs)


def _is_alike(stored: Shape, inferred: Shape) -> bool:
    """Return whether a stored shape differs from the inferred one only in axes of length 1."""
    return bool(stored) and schema.squeezed(stored) == schema.squeezed(inferred)
