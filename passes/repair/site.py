"""The place of one finding, and the stock operators that a repair can build there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from microtwin.interpreter import MOST_CONCATENATED, Decline, Finding, Node, affine, with_extent
from microtwin.passes.repair.editing import Apply, Round
from microtwin.schema import Array, Op, Operator, Quantization, Shape, Tensor

Margins = Sequence[tuple[int, int]]
Result = Tensor | Sequence[Tensor] | None
"""What stands for the outputs of the last operator replaced; None if the repair does not apply."""


@dataclass(slots=True)
class _Call:
    what: int | Operator
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]


class Site:
    """The operators that will replace a node. Each method gives the tensor that results."""

    def __init__(self, round: Round, node: Node) -> None:
        self.round = round
        self.node = node
        self.absorbed: list[Node] = []
        """Later nodes that are replaced along with it, in their order."""
        self._editor = round.editor.subgraphs[node.subgraph]
        self._calls: list[_Call] = []

    # The old graph.

    @property
    def operands(self) -> list[Tensor | None]:
        return [self.node.optional_input(i) for i in range(len(self.node.operator.inputs))]

    def sole_reader(self, node: Node) -> Node | None:
        """The one node that needs a node's output, if nothing else does."""
        readers = self.round.readers[node.subgraph, node.output.index]
        alone = len(readers) == 1 and node.output.index not in self._editor.outputs
        return readers[0] if alone and readers[0] not in self.round.taken else None

    def followers(self, opcodes: Sequence[int], node: Node | None = None) -> Iterator[Node]:
        """The chain of such operators that only hand on a node's output."""
        last = node or self.node
        while (reader := self.sole_reader(last)) and reader.operator.opcode in opcodes:
            if reader.operator.inputs[0] != last.output.index:
                return
            yield (last := reader)

    # New operators.

    def constant(self, values: Any, quantization: Quantization | None = None) -> Tensor:
        return self._editor.constant(values, quantization)

    def emit(
        self, what: int | Operator, inputs: Sequence[Tensor | None], like: Tensor, **options: Any
    ) -> Tensor:
        """A builtin operator, or a copy of an old one, whose output is like `like`."""
        return self.emit_several(what, inputs, [like], **options)[0]

    def emit_several(
        self,
        what: int | Operator,
        inputs: Sequence[Tensor | None],
        like: Sequence[Tensor],
        **options: Any,
    ) -> list[Tensor]:
        outputs = [self._editor.tensor(tensor) for tensor in like]
        self._calls.append(_Call(what, list(inputs), outputs, options))
        return list(outputs)

    def again(
        self, inputs: Sequence[Tensor | None], shape: Shape | None = None, **options: Any
    ) -> Tensor:
        """The node itself. The operands after `inputs` stay as they are."""
        like = self.node.output if shape is None else shaped(self.node.output, shape)
        operands = [*inputs, *self.operands[len(inputs) :]]
        return self.emit(self.node.operator, operands, like, **options)

    def copied(self, source: Tensor, like: Tensor) -> Tensor:
        """The same bytes, with the shape and the quantisation of `like`."""
        shape = self.constant(like.shape) if like.shape else None
        return self.emit(Op.RESHAPE, [source, shape] if shape else [source], like)

    def relabelled(self, source: Tensor, quantization: Quantization) -> Tensor:
        """The same integers under another scale. They pass through none, to say it is meant."""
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
        """What a reshape made `source` of, if any did."""
        if self._calls and self._calls[-1].what == Op.RESHAPE and source in self._calls[-1].outputs:
            return self._calls[-1].inputs[0] or source
        key = self.node.subgraph, source.index
        # With other readers, both tensors would stay in the arena.
        alone = len(self.round.readers[key]) == 1
        return self.round.reshaped_from.get(key, source) if alone else source

    def padded(self, source: Tensor, margins: Margins) -> Tensor:
        """With real zeros."""
        if not any(map(any, margins)):
            return source
        if (values := source.values()) is not None:
            found = source.quantization
            if found and found.per_channel:
                along = margins[found.axis]
                scales, zeros = (
                    np.pad(found.scales, along, "edge"),
                    np.pad(found.zero_points, along),
                )
                found = replace(found, scales=scales, zero_points=zeros)
            return self.constant(np.pad(values, margins, constant_values=affine(source)[1]), found)
        shape = [extent + sum(pair) for extent, pair in zip(source.shape, margins, strict=True)]
        return self.emit(Op.PAD, [source, self.constant(margins)], shaped(source, shape))

    def extended(self, source: Tensor, axis: int, count: int) -> Tensor:
        """With `count` real zeros at the end of an axis."""
        axes = range(len(source.shape))
        return self.padded(source, [(0, count if a == axes[axis] else 0) for a in axes])

    def cropped(self, source: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
        if tuple(shape) == source.shape:
            return source
        ends = [start + extent for start, extent in zip(starts, shape, strict=True)]
        if (values := source.values()) is not None:
            window, found = tuple(map(slice, starts, ends)), source.quantization
            if found and found.per_channel:
                along = window[found.axis]
                found = replace(
                    found, scales=found.scales[along], zero_points=found.zero_points[along]
                )
            return self.constant(values[window], found)
        like, opcodes = shaped(source, shape), self.round.opcodes
        # A firmware's resolver may be fixed, so prefer what the model has already.
        if len(shape) <= 4 and Op.STRIDED_SLICE in opcodes and Op.SLICE not in opcodes:
            bounds = map(self.constant, (starts, ends, [1] * len(shape)))
            return self.emit(Op.STRIDED_SLICE, [source, *bounds], like)
        return self.emit(Op.SLICE, [source, self.constant(starts), self.constant(shape)], like)

    def sliced(self, source: Tensor, axis: int, start: int, count: int) -> Tensor:
        axis %= len(source.shape)
        starts = with_extent((0,) * len(source.shape), axis, start)
        return self.cropped(source, starts, with_extent(source.shape, axis, count))

    def concatenated(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        if len(parts) > MOST_CONCATENATED:
            starts = range(0, len(parts), MOST_CONCATENATED)
            groups = [self.concatenated(parts[at : at + MOST_CONCATENATED], axis) for at in starts]
            return self.concatenated(groups, axis)
        shape = with_extent(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.emit(Op.CONCATENATION, parts, shaped(parts[0], shape), axis=axis)

    def cast(self, source: Tensor, type: str) -> Tensor:
        return self.emit(Op.CAST, [source], replace(source, type=type, quantization=None))

    def signed(self, source: Tensor) -> Tensor:
        """uint8 as int8: each value and the zero point less 128."""
        if (values := source.values()) is not None:
            return self.constant(
                np.asarray(values ^ 128).view(np.int8), as_int8(source).quantization
            )
        if source.quantization is None:
            source = self.relabelled(source, per_tensor(1, 0))
        return self.quantized(source, as_int8(source))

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
            return self.constant(real_values(values, source))
        return self.emit(
            Op.DEQUANTIZE, [source], replace(source, type="float32", quantization=None)
        )

    def looked_up(self, source: Tensor, table: Array, like: Tensor) -> Tensor:
        """`table` gives the result for each int8 value, by its byte read as uint8."""
        wide = self.cast(source, "int32")
        indices = self.emit(Op.ADD, [wide, self.constant(128)], wide)
        ascending = self.constant(np.roll(table, 128), like.quantization)
        return self.emit(Op.GATHER, [ascending, indices], like)

    def clamped(self, source: Tensor, low: float | None, high: float | None) -> Tensor:
        """Between two stored values."""
        for opcode, bound in ((Op.MAXIMUM, low), (Op.MINIMUM, high)):
            if bound is not None:
                limit = self.constant(np.array(bound, source.dtype), source.quantization)
                source = self.emit(opcode, [source, limit], source)
        return source

    def commit(self, result: Tensor | Sequence[Tensor]) -> None:
        """Replace the nodes, with `result` in the outputs of the last."""
        nodes = [self.node, *self.absorbed]
        results = [result] if isinstance(result, Tensor) else result
        renamed: dict[Tensor, Tensor] = {}
        made = {tensor for call in self._calls for tensor in call.outputs}
        for tensor, index in zip(results, nodes[-1].operator.outputs, strict=True):
            stored = self.round.stores_shapes
            target = (
                self._editor.tensors if stored else self.round.graph.tensors[self.node.subgraph]
            )[index]
            alike = (tensor.shape, affine(tensor)) == (target.shape, affine(target))
            if not alike or tensor not in made or tensor in renamed:
                tensor = self.copied(self._unreshaped(tensor), target)
            renamed[tensor] = target
        self.round.taken.update(nodes)
        for index in nodes[-1].operator.outputs:
            self.round.reshaped_from.pop((self.node.subgraph, index), None)
        with self._editor.replacing(*(node.operator for node in nodes)):
            for call in self._calls:
                inputs = [tensor and renamed.get(tensor, tensor) for tensor in call.inputs]
                outputs = [renamed.get(tensor, tensor) for tensor in call.outputs]
                if call.what == Op.RESHAPE and inputs[0]:
                    self.round.reshaped_from[self.node.subgraph, outputs[0].index] = inputs[0]
                if isinstance(call.what, Operator):
                    self._editor.copy(call.what, inputs, outputs, **call.options)
                else:
                    origin = self.node.operator
                    self._editor.add(call.what, inputs, outputs, origin=origin, **call.options)


def at_each_node(rewrite: Callable[[Site], Result]) -> Apply:
    def apply(round: Round, findings: Sequence[Finding]) -> list[Finding]:
        done = []
        for finding in findings:
            node = round.node_of(finding)
            if node is None or node in round.taken:
                continue
            site = Site(round, node)
            with suppress(Decline):
                if (result := rewrite(site)) is not None:
                    site.commit(result)
                    done.append(finding)
        return done

    return apply


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return replace(tensor, shape=tuple(shape))


def per_tensor(scale: float, zero_point: int) -> Quantization:
    return Quantization(np.array([scale], np.float32), np.array([zero_point], np.int64))


def as_int8(tensor: Tensor) -> Tensor:
    found = tensor.quantization or per_tensor(1, 0)
    moved = replace(found, zero_points=found.zero_points - 128, has_zero_points=True)
    return replace(tensor, type="int8", quantization=moved)


def real_values(stored: Array, tensor: Tensor) -> Array:
    found = tensor.quantization or per_tensor(1, 0)
    along = [size if axis == found.axis else 1 for axis, size in enumerate(stored.shape)]
    if found.per_channel and prod(along) != len(found.scales):
        raise Decline
    scales, zero_points = (
        part.reshape(along if found.per_channel else ())
        for part in (found.scales, found.zero_points)
    )
    return np.asarray((stored - zero_points) * scales.astype(np.float64), np.float32)
