"""How each kind of layer makes some rows of its output."""

from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from microtwin.interpreter import Node
from microtwin.passes.calls import Call, call_of, can_take, integers, slice_call, take
from microtwin.passes.splitting.orientation import Planar, height, row_axis
from microtwin.schema import Op, Tensor

Rows = tuple[int, int]
"""From the first up to, but not including, the second."""

ELEMENTWISE = frozenset(
    Op[name]
    for name in (
        *("ABS", "NEG", "SQUARE", "SQRT", "RSQRT", "EXP", "LOG", "SIN", "COS"),
        *("CEIL", "FLOOR", "ROUND", "CAST", "QUANTIZE", "DEQUANTIZE"),
        *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "ELU", "HARD_SWISH", "LOGISTIC", "TANH"),
        *("ADD", "ADD_N", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"),
        *("MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "SELECT_V2"),
        *("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    )
)
KEEPING_LAYOUT = ELEMENTWISE | {Op.PAD, Op.PADV2, Op.CONCATENATION}
REDUCTIONS = frozenset((Op.MEAN, Op.SUM, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.ARG_MAX, Op.ARG_MIN))
CONVOLUTIONS = frozenset((Op.CONV_2D, Op.DEPTHWISE_CONV_2D))
WINDOWED = CONVOLUTIONS | {Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D}


class Edges(StrEnum):
    """How a stripe gets padding at its sides but not above and below, which no option expresses."""

    TRIM = "run SAME, and drop the rows that saw false padding"
    PAD = "run PAD, then VALID"
    GROW = "as TRIM, with zero taps where SAME would pad otherwise than the layer does"


class Form(NamedTuple):
    """One way to make a stripe."""

    calls: tuple[Call, ...]
    """Each but the first reads the result of the one before."""
    reads: tuple[tuple[int, Rows | None], ...]
    """For each source of the first call: its index, and the rows, or None for all."""
    made: Rows
    """The rows that were asked for, and perhaps junk on either side."""


def stripe(tensor: Tensor, rows: Rows) -> Tensor:
    return take(tensor, row_axis(tensor), range(*rows))


class Layer:
    """An operator, with the PAD before it if that is part of its window. This base stays whole.

    Output rows [a, b) need the input rows [a * scale - above, b * scale + below).
    """

    has_stripes = False
    scale = 1.0
    above = below = 0
    granule = 1
    """Stripes are best a multiple of this many rows."""
    edges: Sequence[Edges] = (Edges.TRIM,)
    """The choices that make a difference, the likeliest first."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = nodes
        self.node = nodes[-1]
        made = {tensor.index for node in nodes for tensor in node.outputs}
        self.sources = [
            t for n in nodes for t in n.inputs if t.data is None and t.index not in made
        ]
        self.striped = self.sources
        """The sources of which a stripe reads only some rows."""

    @cached_property
    def result(self) -> Tensor:
        return self.node.output

    @cached_property
    def height(self) -> int:
        return height(self.result)

    @cached_property
    def row_bytes(self) -> int:
        return self.result.nbytes // self.height

    def lead(self, upward: bool) -> float:
        """How many rows its sources must be ahead of it, counted in the direction of travel."""
        return self._upward_lead if upward else self.below

    @cached_property
    def _upward_lead(self) -> float:
        return height(self.striped[0]) - self.height * self.scale + self.above

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        """The ways to make these rows, best first."""
        return iter(())

    def whole(self, edges: Edges) -> Iterator[tuple[Call, ...]]:
        """The ways to make all rows."""
        yield (call_of(self.node),)

    def _form(self, call: Call, rows: Rows, made: Rows) -> Form:
        striped = {tensor.index for tensor in self.striped}
        reads = tuple((t.index, rows if t.index in striped else None) for t in call.sources)
        return Form((call,), reads, made)


class RowByRow(Layer):
    """Each row of the output comes from the same row of the operands at `positions`."""

    has_stripes = True

    def __init__(self, node: Node, positions: Sequence[int]) -> None:
        super().__init__(node)
        self._positions = positions
        self.striped = [t for t in map(node.input, positions) if t.data is None]

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        node, result = self.node, stripe(self.node.output, rows)
        operands = {position: stripe(node.input(position), rows) for position in self._positions}
        options: dict[str, object] = {}
        if node.operator.opcode == Op.RESHAPE:
            operands[1], options["new_shape"] = integers(result.shape), result.shape
        elif node.operator.opcode == Op.SLICE:
            operands[2] = integers(result.shape)
        elif node.operator.opcode == Op.STRIDED_SLICE:
            options["end_mask"] = node.options.end_mask | 1 << row_axis(node.output)
        yield self._form(call_of(node).changed(operands, result, **options), rows, rows)


class Padded(Layer):
    """A PAD that is no part of a window."""

    has_stripes = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._axis, self._margins = row_axis(node.output), margins_of(node)
        self.striped = [node.input(0)]
        self.above = self._margins[self._axis][0]
        self.below = -self.above

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        source, margins = self.node.input(0), list(self._margins)
        start, stop = rows[0] - self.above, rows[1] - self.above
        read = max(start, 0), min(stop, height(source))
        if read[0] < read[1]:
            margins[self._axis] = read[0] - start, stop - read[1]
            operands = {0: stripe(source, read), 1: integers(margins)}
            call = call_of(self.node).changed(operands, stripe(self.node.output, rows))
            yield self._form(call, read, rows)


class Upsampled(Layer):
    """Each input row gives `factor` output rows, which may depend on its neighbours too."""

    has_stripes = True

    def __init__(self, node: Node, position: int, above: int, below: int) -> None:
        super().__init__(node)
        self._position, self.above, self.below = position, above, below
        self.striped = [node.input(position)]
        self.granule = height(node.output) // height(node.input(position))
        self.scale = 1 / self.granule

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        node, factor = self.node, self.granule
        source, opcode = node.input(self._position), node.operator.opcode
        start, stop = rows[0] // factor - self.above, -(-rows[1] // factor) + self.below
        read = max(start, 0), min(stop, height(source))
        made = read[0] * factor, read[1] * factor
        result, operands = stripe(node.output, made), {self._position: stripe(source, read)}
        if opcode == Op.TRANSPOSE_CONV:
            operands[0] = integers(result.shape)
        elif opcode != Op.DEPTH_TO_SPACE:
            operands[1] = integers(result.shape[1:3])
        yield self._form(call_of(node).changed(operands, result), read, made)


class SplitOff(Layer):
    """One output of a SPLIT on a later axis. In stripes, it is a SLICE."""

    has_stripes = True

    def __init__(self, node: Node, position: int) -> None:
        super().__init__(node)
        *skipped, self._stretch = node.params.parts[position]
        self.result, self._axis = node.outputs[position], len(skipped)

    @staticmethod
    def suits(node: Node) -> bool:
        if node.operator.opcode not in (Op.SPLIT, Op.SPLIT_V):
            return False
        source, *others = (tensor for tensor in node.inputs if tensor.data is None)
        return (
            not others and height(source) > 1 and row_axis(source) < len(node.params.parts[0]) - 1
        )

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        extent = self.result.shape[self._axis]
        call = slice_call(stripe(self.sources[0], rows), self._axis, self._stretch.start, extent)
        yield self._form(call.changed({}, stripe(self.result, rows)), rows, rows)


class Gathered(Layer):
    """A TRANSPOSE whose rows are scattered over its input: each stripe first gathers them."""

    has_stripes = True

    def __init__(self, node: Node, axis: int) -> None:
        super().__init__(node)
        self._axis, self.striped = axis, []

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        source = self.node.input(0)
        gather = slice_call(source, self._axis, rows[0], rows[1] - rows[0])
        transpose = call_of(self.node).changed({0: gather.result}, stripe(self.result, rows))
        yield Form((gather, transpose), ((source.index, None),), rows)


def margins_of(pad: Node) -> list[tuple[int, int]]:
    return [(before, after) for before, after in pad.constant(1).reshape(-1, 2).tolist()]


def plain_layer(node: Node) -> Layer:
    """The layer of a node that slides no window down its rows."""
    opcode, output = node.operator.opcode, node.output
    axis = row_axis(output)
    if height(output) == 1 or not handles_its_layout(node):
        return Layer(node)
    if opcode in (Op.PAD, Op.PADV2):
        return Padded(node) if _has_rows_on(node.input(0), axis) else Layer(node)
    if opcode in _NEIGHBOURS and axis in (1, 2):
        position = 2 if opcode == Op.TRANSPOSE_CONV else 0
        source = node.input(position)
        factor, remainder = divmod(height(output), height(source))
        regular = _has_rows_on(source, axis) and not remainder
        neighbours = _NEIGHBOURS[opcode](node, axis, factor) if regular else None
        return Upsampled(node, position, *neighbours) if neighbours else Layer(node)
    positions = _ROW_BY_ROW[opcode](node, axis) if opcode in _ROW_BY_ROW else []
    operands = [node.input(position) for position in positions]
    if operands and all(height(t) == height(output) and can_take(t) for t in operands):
        return RowByRow(node, positions)
    if opcode == Op.TRANSPOSE and node.input(1).data is not None and node.input(0).data is None:
        return Gathered(node, node.constant(1).tolist()[axis])
    return Layer(node)


def handles_its_layout(node: Node) -> bool:
    """The other operators' rules take it that nothing but ones comes before the rows."""
    is_planar = any(isinstance(tensor, Planar) for tensor in (*node.inputs, *node.outputs))
    return not is_planar or node.operator.opcode in KEEPING_LAYOUT | {Op.TRANSPOSE}


def _has_rows_on(tensor: Tensor, axis: int) -> bool:
    return height(tensor) > 1 and row_axis(tensor) == axis


def _unless_broadcast(node: Node, axis: int) -> list[int]:
    from_end = axis - len(node.output.shape)
    cut = {
        i: t
        for i, t in enumerate(node.inputs)
        if len(t.shape) >= -from_end and t.shape[from_end] > 1
    }
    return list(cut) if all(row_axis(t) - len(t.shape) == from_end for t in cut.values()) else []


def _first_if(condition: object) -> list[int]:
    return [0] if condition else []


def _along_last_axis(node: Node, axis: int) -> list[int]:
    return _first_if(axis < len(node.output.shape) - 1)


def _batch_matmul(node: Node, axis: int) -> list[int]:
    matrix_axis = axis - (len(node.output.shape) - 2)
    if matrix_axis < 0:
        return _unless_broadcast(node, axis)
    distinct = node.operator.inputs[0] != node.operator.inputs[1]
    return _first_if(matrix_axis == 0 and distinct and not node.options.adj_x)


def _concatenation(node: Node, axis: int) -> list[int]:
    return [] if node.params.axis == axis else _unless_broadcast(node, axis)


def _transpose(node: Node, axis: int) -> list[int]:
    order = node.known(1)
    return _first_if(order is not None and order[axis] == row_axis(node.input(0)))


def _slice(node: Node, axis: int) -> list[int]:
    stored = all(tensor.data is not None and tensor.type == "int32" for tensor in node.inputs[1:])
    return _first_if(stored and row_axis(node.input(0)) == axis)


def _strided_slice(node: Node, axis: int) -> list[int]:
    options, strides = node.options, node.constant(3).tolist()
    keeps_axes = not (options.ellipsis_mask or options.new_axis_mask or options.shrink_axis_mask)
    from_start = axis < len(strides) and strides[axis] == 1 and not options.offset
    if not (keeps_axes and from_start and _slice(node, axis)):
        return []
    return _first_if(options.begin_mask >> axis & 1 or not node.constant(1)[axis])


def reduced_axes(node: Node) -> set[int]:
    """All of them, if they are not known."""
    axes, rank = node.known(1), len(node.input(0).shape)
    return set(range(rank)) if axes is None else {at % rank for at in axes.reshape(-1).tolist()}


_ROW_BY_ROW: dict[int, Callable[[Node, int], list[int]]] = {
    **dict.fromkeys(ELEMENTWISE, _unless_broadcast),
    **dict.fromkeys((Op.SOFTMAX, Op.LOG_SOFTMAX, Op.L2_NORMALIZATION), _along_last_axis),
    **dict.fromkeys((Op.RESHAPE, Op.EXPAND_DIMS), lambda node, axis: [0]),
    **dict.fromkeys(WINDOWED, lambda node, axis: _first_if(axis == 0)),
    **dict.fromkeys(
        REDUCTIONS, lambda node, axis: _first_if(row_axis(node.input(0)) not in reduced_axes(node))
    ),
    Op.SQUEEZE: lambda node, axis: _first_if(node.options.squeeze_dims),
    Op.BATCH_MATMUL: _batch_matmul,
    Op.CONCATENATION: _concatenation,
    Op.FULLY_CONNECTED: _along_last_axis,
    Op.SLICE: _slice,
    Op.STRIDED_SLICE: _strided_slice,
    Op.TRANSPOSE: _transpose,
}
"""Given the output's row axis: the operands that are cut with it, or none if it cannot be cut."""


def _nearest(node: Node, axis: int, factor: int) -> Rows | None:
    """TFLM finds a row's source in float32, which is exact for a power of two."""
    exact = node.options.half_pixel_centers or factor.bit_count() == 1
    return (0, 0) if exact and not node.options.align_corners else None


def _bilinear(node: Node, axis: int, factor: int) -> Rows | None:
    exact = factor.bit_count() == 1 and not node.options.align_corners
    return (int(node.options.half_pixel_centers), 1) if exact else None


def _transpose_conv(node: Node, axis: int, factor: int) -> Rows | None:
    window = node.params.window
    spread = window.rows if axis == 1 else window.columns
    if spread.stride != factor or (node.options.padding and spread.taps != factor):
        return None
    return max(spread.taps - 1 - spread.before, 0) // factor, -(-spread.before // factor)


_NEIGHBOURS: dict[int, Callable[[Node, int, int], Rows | None]] = {
    Op.DEPTH_TO_SPACE: lambda node, axis, factor: (0, 0),
    Op.RESIZE_BILINEAR: _bilinear,
    Op.RESIZE_NEAREST_NEIGHBOR: _nearest,
    Op.TRANSPOSE_CONV: _transpose_conv,
}
"""Given the row axis and the factor: the further input rows that are read above and below."""
