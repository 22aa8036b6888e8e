"""What quantising must know of the samples. Its size does not grow with their number."""

from collections.abc import Sequence

import numpy as np

from microtwin.interpreter import Graph, Interpreter, Node
from microtwin.interpreter.core.primitives import Convolution, Lstm, MatrixProduct
from microtwin.schema import Array, InputError, Op, Tensor

_PATCHES_PER_SAMPLE = 96
_MOST_PATCHES = 8192
"""Beyond this many, each further sample adds few patches to a layer's moments."""
_LARGEST_PATCH = 2048
"""For more weights to a sum than this, only the mean is kept."""
_BLOCK = 256


class Moments:
    """The mean and the covariance of a layer's input patches, for each group of channels."""

    def __init__(self, groups: int, size: int) -> None:
        self.count = 0
        self._sum = np.zeros((groups, size))
        self._products = np.zeros((groups, size, size)) if size <= _LARGEST_PATCH else None
        self._pending: list[Array] = []

    def add(self, patches: Array) -> None:
        """Take in [groups, count, size]."""
        self.count += patches.shape[1]
        self._pending.append(patches)
        if sum(block.shape[1] for block in self._pending) >= _BLOCK:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            patches, self._pending = np.concatenate(self._pending, axis=1, dtype=np.float64), []
            self._sum += patches.sum(1)
            if self._products is not None:
                self._products += patches.swapaxes(1, 2) @ patches

    def result(self) -> tuple[Array, Array | None]:
        self._flush()
        mean = self._sum / self.count
        if self._products is None:
            return mean, None
        return mean, self._products / self.count - mean[:, :, None] * mean[:, None, :]


class Statistics:
    """Runs samples through a float graph. All figures are by the main subgraph's indices."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.ranges: dict[int, Array] = {}
        """For each float tensor, the least and the greatest value of each channel."""
        self.lowest_winner: dict[int, float] = {}
        """For the input of a SOFTMAX, the least of the rows' maxima."""
        self.moments: dict[int, Moments] = {}
        """By operator."""
        self._interpreter = Interpreter(graph.stored_model, limits=graph.limits)
        self._random = np.random.default_rng(0)

    def add(self, inputs: Sequence[Array]) -> None:
        if self.graph.variables:  # An LSTM's sample is a whole sequence. A stream's is one step.
            self._interpreter.reset()
        values, tensors = self._interpreter.trace(*inputs), self.graph.model.main.tensors
        for index, array in values.items():
            if array.dtype == np.float32 and array.size:
                self._widen(tensors[index], array)
        for node in self.graph.nodes[0]:
            data = values.get(node.operator.inputs[0]) if node.operator.inputs else None
            if data is None or data.dtype != np.float32 or not data.size:
                continue
            if node.operator.opcode == Op.SOFTMAX:
                index, winner = node.input(0).index, float(data.max(-1).min())
                self.lowest_winner[index] = min(self.lowest_winner.get(index, winner), winner)
            elif isinstance(node.primitive, Lstm):
                cells = _cells(node.primitive, data, values[node.output.index])
                self._widen(node.input(Lstm.CELL), cells)
            elif node.weights and node.weights.is_constant:
                self._add_patches(node, data)

    def _widen(self, tensor: Tensor, values: Array) -> None:
        # Reducing long rows is far quicker in NumPy than reducing many short ones.
        channels = values.shape[-1] if values.ndim else 1
        rows = values.reshape(-1, int(np.prod(values.shape[-2:])))
        low = rows.min(0).reshape(-1, channels).min(0)
        high = rows.max(0).reshape(-1, channels).max(0)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            where = self.graph.model.locate(0, tensor=tensor)
            raise InputError("is NaN or infinite on a sample, so it has no range", where)
        least, most = self.ranges.get(tensor.index, (low, high))
        self.ranges[tensor.index] = np.stack([np.minimum(least, low), np.maximum(most, high)])

    def _add_patches(self, node: Node, data: Array) -> None:
        primitive, groups = node.primitive, 1
        if isinstance(primitive, Convolution):
            patches, groups = primitive.window.patches(data), primitive.groups
        elif isinstance(primitive, MatrixProduct):
            patches = data.reshape(1, 1, -1, 1, 1, primitive.data_shape[-1])
        else:
            return
        size = patches[0, 0, 0].size // groups
        if node.operator.index not in self.moments:
            self.moments[node.operator.index] = Moments(groups, size)
        moments, count = self.moments[node.operator.index], int(np.prod(patches.shape[:3]))
        wanted = _PATCHES_PER_SAMPLE if moments.count < _MOST_PATCHES else 4
        chosen = self._random.choice(count, min(count, wanted), replace=False)
        picked = patches[np.unravel_index(chosen, patches.shape[:3])]
        depth = data.shape[-1] // groups if groups > 1 else picked.shape[-1]
        by_group = picked.reshape(len(chosen), -1, groups, depth)
        moments.add(by_group.transpose(2, 0, 1, 3).reshape(groups, len(chosen), size))


def _cells(lstm: Lstm, data: Array, hidden: Array) -> Array:
    """Return the cell after every step, which a run does not show, from the input and output."""
    if not lstm.time_major:
        data, hidden = data.swapaxes(0, 1), hidden.swapaxes(0, 1)
    weights, recurrent, bias = lstm.input.weights, lstm.recurrent.weights, lstm.input.bias
    if weights is None or recurrent is None or bias is None or len(weights) != 4 * hidden.shape[2]:
        return np.zeros(1, np.float32)  # Such a layer stays float.
    earlier = np.concatenate([np.zeros_like(hidden[:1]), hidden[:-1]])
    sums = np.split(data @ weights.T + earlier @ recurrent.T + bias, 4, axis=2)
    admit, forget = (0.5 + 0.5 * np.tanh(gate / 2) for gate in sums[:2])
    cells = admit * np.tanh(sums[2])
    for step in range(1, len(cells)):
        cells[step] += forget[step] * cells[step - 1]
    return np.asarray(cells)
