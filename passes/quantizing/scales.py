"""Chooses the scale and zero point of every float activation."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from microtwin.interpreter import Node, Trait
from microtwin.interpreter.core import primitives
from microtwin.interpreter.core.primitives import AssignVariable, Lstm, Pool, ReadVariable
from microtwin.passes.quantizing.statistics import Statistics
from microtwin.schema import Activation, Array, Op, Tensor, affine

Affine = tuple[float, int]
"""A scale and a zero point."""

_FIXED_OUTPUTS: dict[int, Affine] = {
    Op.SOFTMAX: (1 / 256, -128),
    Op.LOGISTIC: (1 / 256, -128),
    Op.TANH: (1 / 128, 0),
    Op.L2_NORMALIZATION: (1 / 128, 0),
    Op.LOG_SOFTMAX: (1 / 16, 127),
}
_SATURATES_AT: dict[int, float] = {Op.LOGISTIC: 6.3, Op.TANH: 3.2, Op.SOFTMAX: 6.3}
"""The input beyond which an int8 output no longer changes; for SOFTMAX, below the largest."""
_MOST_SPARE_RANGE = 16
_NARROWEST_RANGE = 1e-6


@dataclass(frozen=True, slots=True)
class Recipe:
    activations: Literal["int8", "int16"] = "int8"
    is_tuned: bool = True
    """Whether to equalise channels, cut ranges, round with GPTQ and correct biases. Otherwise
    ranges are plain minima and maxima, and weights round to the nearest."""
    pools_as_means: bool = True
    """Whether a global average pool becomes a MEAN, which has a scale of its own."""
    dense_per_channel: bool = True
    float_io: bool = False

    def makes_mean(self, node: Node) -> bool:
        pool = node.primitive
        if not (self.is_tuned and self.pools_as_means and isinstance(pool, Pool)):
            return False
        pixels = pool.window.rows.input * pool.window.columns.input
        is_global = pool.operation == "average" and pool.counts().tolist() == [[pixels]]
        is_plain = node.options.fused_activation_function == Activation.NONE
        return is_global and is_plain and node.output.type == "float32"

    def covering(self, low: float, high: float, *, symmetric: bool = False) -> Affine:
        """Return the quantisation for a range, which is widened to hold 0."""
        low, high = min(low, 0), max(high, 0)
        if self.activations == "int16":  # With a bit of headroom, which costs nothing here.
            return float(np.float32(2 * max(-low, high, _NARROWEST_RANGE) / 32767)), 0
        if symmetric:
            return float(np.float32(max(-low, high, _NARROWEST_RANGE) / 127)), 0
        scale = float(np.float32(max(high - low, _NARROWEST_RANGE) / 255))
        return scale, min(round(-128 - low / scale), 127)


class Scales:
    """Tensors that an operator only moves values between form a group, with one quantisation."""

    def __init__(self, statistics: Statistics, recipe: Recipe) -> None:
        self._statistics, self._recipe, self._graph = statistics, recipe, statistics.graph
        self._parents: dict[Hashable, Hashable] = {}
        self._chosen: dict[Hashable, Affine] = {}
        self.factors = _equalizing_factors(statistics) if recipe.is_tuned else {}
        """By tensor: what each channel is multiplied by, so that it fills more of the range."""

    def choose(self) -> "Scales":
        for node in self._graph.all_nodes:
            keys = [(node.subgraph, t.index) for t in self.sharing(node) if not node.is_constant(t)]
            if isinstance(node.primitive, ReadVariable | AssignVariable):
                keys.append((-1, node.primitive.handle or 0))
            for key in keys[1:]:
                self._parents[self._root(key)] = self._root(keys[0])
        groups, main = defaultdict(list), self._graph.model.main
        for index in self._statistics.ranges:
            groups[self._root((0, index))].append(main.tensors[index])
        for root, tensors in groups.items():
            self._chosen[root] = self._for_group(tensors)
        return self

    def sharing(self, node: Node) -> list[Tensor]:
        """Return the node's float operands that must have one quantisation."""
        tensors: list[Tensor] = []
        if isinstance(node.primitive, Lstm):
            tensors = [node.output, node.input(Lstm.HIDDEN)]
        elif isinstance(node.primitive, ReadVariable | AssignVariable) or (
            Trait.KEEPS_SCALE in node.traits and not self._recipe.makes_mean(node)
        ):
            tensors = [*node.outputs, *node.inputs]
        return [tensor for tensor in tensors if tensor.type == "float32"]

    def of(self, node: Node, tensor: Tensor) -> Affine:
        """Return the quantisation of a float operand of a node."""
        key, values = (node.subgraph, tensor.index), tensor.values()
        if values is not None:
            others = [t for t in self.sharing(node) if not t.is_constant]
            if isinstance(node.primitive, AssignVariable):
                key = -1, node.primitive.handle or 0
            elif others:
                key = node.subgraph, others[0].index
            else:
                finite = values[np.isfinite(values)]
                low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
                is_weights = node.operator.opcode == Op.BATCH_MATMUL
                return self._recipe.covering(low, high, symmetric=is_weights)
        return self._chosen.get(self._root(key), self._recipe.covering(0, 1))

    def fixed_output(self, node: Node) -> Affine | None:
        """Return the quantisation that the node's kernel demands of its output, if it does."""
        fixed = _FIXED_OUTPUTS.get(node.operator.opcode)
        return (2**-15, 0) if fixed and self._recipe.activations == "int16" else fixed

    def _root(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents.get(parent, parent)
            key = parent
        return key

    def _for_group(self, tensors: list[Tensor]) -> Affine:
        graph, recipe = self._graph, self._recipe
        ranges = np.array([self._range(tensor) for tensor in tensors])
        low, high = float(ranges.min()), float(ranges.max())
        wanted: set[Affine | None] = set()
        is_weights = False
        for tensor in tensors:
            writer, readers = graph.writer(0, tensor), graph.readers(0, tensor)
            is_weights |= any(r.weights and r.weights.index == tensor.index for r in readers)
            is_lone_input = len(tensors) == len(readers) == 1 and not writer
            if writer and writer.operator.opcode == Op.DEQUANTIZE:
                wanted.add(self._integer_side(writer.input(0)))
            elif is_lone_input and readers[0].operator.opcode == Op.QUANTIZE:
                return self._integer_side(readers[0].output) or recipe.covering(low, high)
            elif not (writer and self.sharing(writer)) or isinstance(writer.primitive, Lstm):
                wanted.add(self.fixed_output(writer) if writer else None)
        # If all the values come from kernels with one fixed output, it saves a QUANTIZE.
        fixed = wanted.pop() if len(wanted) == 1 and not is_weights else None
        if fixed and recipe.activations == "int16" and max(-low, high) <= 2**15 * fixed[0]:
            return fixed
        if fixed and (-129 - fixed[1]) * fixed[0] <= low and high <= (128 - fixed[1]) * fixed[0]:
            return fixed
        return recipe.covering(low, high, symmetric=is_weights)

    def _integer_side(self, tensor: Tensor) -> Affine | None:
        return affine(tensor) if tensor.type == self._recipe.activations else None

    def _range(self, tensor: Tensor) -> tuple[float, float]:
        """Return the values seen, without those that no reader can tell apart."""
        ranges = self._statistics.ranges[tensor.index]
        low, high, graph = float(ranges.min()), float(ranges.max()), self._graph
        opcodes = {reader.operator.opcode for reader in graph.readers(0, tensor)}
        may_cut = self._recipe.is_tuned and self._recipe.activations == "int8"
        if not may_cut or len(opcodes) != 1 or tensor.index in graph.model.main.outputs:
            return low, high
        limit = _SATURATES_AT.get(min(opcodes), np.inf)
        if opcodes == {Op.SOFTMAX}:
            beta = min(float(reader.options.beta) for reader in graph.readers(0, tensor))
            lowest_winner = self._statistics.lowest_winner[tensor.index]
            return max(low, lowest_winner - limit / max(beta, 1e-6)), high
        return float(np.clip(low, -limit, limit)), float(np.clip(high, -limit, limit))


def _equalizing_factors(statistics: Statistics) -> dict[int, Array]:
    """Return factors for the tensors between two convolutions of which one is depthwise.

    A channel gets the root of its spare range, which shares the gain with the next weights.
    """
    graph, factors = statistics.graph, {}
    for node in filter(_can_rescale, graph.nodes[0]):
        tensor, users = node.output, (node, *graph.readers(0, node.output))
        is_private = tensor.index not in graph.model.main.outputs and all(map(_can_rescale, users))
        has_depthwise = any(isinstance(n.primitive, primitives.DepthwiseConvolution) for n in users)
        scales_up = node.options.fused_activation_function != Activation.RELU_N1_TO_1
        if is_private and has_depthwise and scales_up and tensor.index in statistics.ranges:
            ends = np.maximum(statistics.ranges[tensor.index] * [[-1], [1]], 0).astype(np.float64)
            unbounded, widest = np.full_like(ends, np.inf), ends.max(1, keepdims=True)
            spare = np.divide(widest, ends, out=unbounded, where=ends > 0).min(0)
            spare = np.where(np.isinf(spare), 1, spare.clip(1, _MOST_SPARE_RANGE))
            factors[tensor.index] = np.sqrt(spare)
    return factors


def _can_rescale(node: Node) -> bool:
    primitive = node.primitive
    if not isinstance(primitive, primitives.Convolution) or node.output.type != "float32":
        return False
    return primitive.sum.weights is not None and primitive.sum.bias is not None
