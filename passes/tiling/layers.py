"""How each kind of layer makes some rows of its output."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from microtwin.interpreter import Node, Trait
from microtwin.interpreter.core.primitives import Slice
from microtwin.passes.calls import OpCall, call_of, can_take, integers, slice_call, take
from microtwin.passes.tiling.orientation import Planar, height, keeps_layout, row_axis
from microtwin.schema import Op, Tensor

Rows = tuple[int, int]
"""A half-open range of rows."""


class TilePadding(StrEnum):
    """How a tile gets padding at its sides but not above and below, which no option expresses."""

    TRIM = "run SAME, and drop the rows that saw false padding"
    PAD = "run PAD, then VALID"
    GROW = "as TRIM, with the kernel grown by zeros where SAME would pad differently"


class TileCalls(NamedTuple):
    """The calls that make one tile of a layer."""

    calls: tuple[OpCall, ...]
    """Each but the first reads the result of the one before."""
    reads: tuple[tuple[int, Rows | None], ...]
    """For each source of the first call: its index, and the rows, or None for all."""
    made: Rows
    """The rows that were asked for, and perhaps invalid ones on either side."""


def tile(tensor: Tensor, rows: Rows) -> Tensor:
    return take(tensor, row_axis(tensor), range(*rows))


class RowLayer:
    """An operator, with the PAD before it if that is part of its window. This base has no tiles.

    Output rows [a, b) need the input rows [a * scale - above, b * scale + below).
    """

    can_tile = False
    scale = 1.0
    above = below = 0
    granule = 1
    """Tiles are best a multiple of this many rows."""
    padding: Sequence[TilePadding] = (TilePadding.TRIM,)
    """The ways to pad that differ for this layer, the likeliest first."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = nodes
        self.node = nodes[-1]
        made = {tensor.index for node in nodes for tensor in node.outputs}
        inputs = (tensor for node in nodes for tensor in node.inputs)
        self.sources = [t for t in inputs if t.data is None and t.index not in made]
        self.tiled = self.sources
        """The sources of which a tile reads only some rows."""

    @cached_property
    def result(self) -> Tensor:
        return self.node.output

    @cached_property
    def height(self) -> int:
        return height(self.result)

    @cached_property
    def row_bytes(self) -> int:
        return self.result.nbytes // self.height

    def lookahead(self, upward: bool) -> float:
        """Return how many rows its sources must be ahead of it, in the direction of travel."""
        return self._upward_lookahead if upward else self.below

    @cached_property
    def _upward_lookahead(self) -> float:
        return height(self.tiled[0]) - self.height * self.scale + self.above

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        """Yield the ways to make these rows, best first."""
        return iter(())

    def whole(self, padding: TilePadding) -> Iterator[tuple[OpCall, ...]]:
        """Yield the ways to make all rows at once."""
        yield (call_of(self.node),)

    def _form(self, call: OpCall, rows: Rows, made: Rows) -> TileCalls:
        tiled = {tensor.index for tensor in self.tiled}
        reads = tuple((t.index, rows if t.index in tiled else None) for t in call.sources)
        return TileCalls((call,), reads, made)


class RowByRow(RowLayer):
    """Each row of the output comes from the same row of the operands at `positions`."""

    can_tile = True

    def __init__(self, node: Node, positions: Sequence[int]) -> None:
        super().__init__(node)
        self._positions = positions
        self.tiled = [t for t in map(node.input, positions) if t.data is None]

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        node, result = self.node, tile(self.node.output, rows)
        operands = {position: tile(node.input(position), rows) for position in self._positions}
        options: dict[str, object] = {}
        if node.operator.opcode == Op.RESHAPE:
            operands[1], options["new_shape"] = integers(result.shape), result.shape
        elif node.operator.opcode == Op.SLICE:
            operands[2] = integers(result.shape)
        elif node.operator.opcode == Op.STRIDED_SLICE:
            options["end_mask"] = node.options.end_mask | 1 << row_axis(node.output)
        yield self._form(call_of(node).changed(operands, result, **options), rows, rows)


class Padded(RowLayer):
    """A PAD that is no part of a window."""

    can_tile = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._axis, self._pads = row_axis(node.output), pads_of(node)
        self.tiled = [node.input(0)]
        self.above = self._pads[self._axis][0]
        self.below = -self.above

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        source, pads = self.node.input(0), list(self._pads)
        start, stop = rows[0] - self.above, rows[1] - self.above
        read = max(start, 0), min(stop, height(source))
        if read[0] < read[1]:
            pads[self._axis] = read[0] - start, stop - read[1]
            operands = {0: tile(source, read), 1: integers(pads)}
            call = call_of(self.node).changed(operands, tile(self.node.output, rows))
            yield self._form(call, read, rows)


class Upsampled(RowLayer):
    """Each input row gives `factor` output rows, which may depend on its neighbours too."""

    can_tile = True

    def __init__(self, node: Node, above: int, below: int) -> None:
        super().__init__(node)
        self.above, self.below, self.tiled = above, below, [node.data]
        self.granule = height(node.output) // height(node.data)
        self.scale = 1 / self.granule

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        node, factor = self.node, self.granule
        source, opcode = node.data, node.operator.opcode
        start, stop = rows[0] // factor - self.above, -(-rows[1] // factor) + self.below
        read = max(start, 0), min(stop, height(source))
        made = read[0] * factor, read[1] * factor
        result, operands = tile(node.output, made), {node.data_positions[0]: tile(source, read)}
        if opcode == Op.TRANSPOSE_CONV:
            operands[0] = integers(result.shape)
        elif opcode != Op.DEPTH_TO_SPACE:
            operands[1] = integers(result.shape[1:3])
        yield self._form(call_of(node).changed(operands, result), read, made)


class SplitOff(RowLayer):
    """One output of a SPLIT on a later axis. In tiles, it is a SLICE."""

    can_tile = True

    def __init__(self, node: Node, position: int) -> None:
        super().__init__(node)
        self.result, self._axis = node.outputs[position], _split_axis(node)
        self._stretch = node.primitive_as(Slice).ranges[position][self._axis]

    @staticmethod
    def suits(node: Node) -> bool:
        if node.operator.opcode not in (Op.SPLIT, Op.SPLIT_V):
            return False
        source, *others = (tensor for tensor in node.inputs if tensor.data is None)
        return not others and height(source) > 1 and row_axis(source) < _split_axis(node)

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        extent = self.result.shape[self._axis]
        call = slice_call(tile(self.sources[0], rows), self._axis, self._stretch.start, extent)
        yield self._form(call.changed({}, tile(self.result, rows)), rows, rows)


class Gathered(RowLayer):
    """A TRANSPOSE whose rows are scattered over its input: each tile first gathers them."""

    can_tile = True

    def __init__(self, node: Node, axis: int) -> None:
        super().__init__(node)
        self._axis, self.tiled = axis, []

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        source = self.node.input(0)
        gather = slice_call(source, self._axis, rows[0], rows[1] - rows[0])
        transpose = call_of(self.node).changed({0: gather.result}, tile(self.result, rows))
        yield TileCalls((gather, transpose), ((source.index, None),), rows)


def pads_of(pad: Node) -> list[tuple[int, int]]:
    return [(before, after) for before, after in pad.constant(1).reshape(-1, 2).tolist()]


def plain_layer(node: Node) -> RowLayer:
    """Return the layer of a node that slides no window down its rows."""
    opcode, output = node.operator.opcode, node.output
    axis = row_axis(output)
    if height(output) == 1 or not handles_its_layout(node):
        return RowLayer(node)
    if opcode in (Op.PAD, Op.PADV2):
        return Padded(node) if _has_rows_on(node.input(0), axis) else RowLayer(node)
    if axis in (1, 2) and node.data_positions and _has_rows_on(node.data, axis):
        factor, remainder = divmod(height(output), height(node.data))
        if not remainder and (neighbours := _neighbours(node, axis, factor)):
            return Upsampled(node, *neighbours)
    positions = _tiled_operands(node, axis)
    operands = [node.input(position) for position in positions]
    if operands and all(height(t) == height(output) and can_take(t) for t in operands):
        return RowByRow(node, positions)
    if opcode == Op.TRANSPOSE and node.input(1).data is not None and node.input(0).data is None:
        return Gathered(node, node.constant(1).tolist()[axis])
    return RowLayer(node)


def handles_its_layout(node: Node) -> bool:
    """Return False if a rule that expects only axes of length 1 before the rows would be wrong."""
    is_planar = any(isinstance(tensor, Planar) for tensor in (*node.inputs, *node.outputs))
    return not is_planar or keeps_layout(node) or node.operator.opcode == Op.TRANSPOSE


def _has_rows_on(tensor: Tensor, axis: int) -> bool:
    return height(tensor) > 1 and row_axis(tensor) == axis


def _unless_broadcast(node: Node, axis: int) -> list[int]:
    from_end = axis - len(node.output.shape)
    ranked = ((i, t) for i, t in enumerate(node.inputs) if len(t.shape) >= -from_end)
    cut = {position: tensor for position, tensor in ranked if tensor.shape[from_end] > 1}
    return list(cut) if all(row_axis(t) - len(t.shape) == from_end for t in cut.values()) else []


def _tiled_operands(node: Node, axis: int) -> list[int]:
    """Return the operands that are cut along with the output's rows; none if it has no tiles."""
    opcode, rank = node.operator.opcode, len(node.output.shape)
    if (
        Trait.ELEMENTWISE in node.traits
        or (opcode == Op.BATCH_MATMUL and axis < rank - 2)
        or (opcode == Op.CONCATENATION and node.options.axis % rank != axis)
    ):
        return _unless_broadcast(node, axis)
    return [0] if _follows_first_input(node, axis) else []


def _follows_first_input(node: Node, axis: int) -> object:
    """Return whether each row of the output comes from the same row of the first input."""
    opcode, options, last = node.operator.opcode, node.options, len(node.output.shape) - 1
    if Trait.ROWWISE in node.traits or opcode == Op.FULLY_CONNECTED:
        return axis < last
    if Trait.RESHAPES in node.traits:
        return opcode != Op.SQUEEZE or options.squeeze_dims
    if Trait.WINDOWED in node.traits:
        return axis == 0
    if Trait.REDUCES in node.traits:
        return row_axis(node.data) not in reduced_axes(node)
    if opcode == Op.BATCH_MATMUL:
        return axis == last - 1 and len(set(node.operator.inputs)) == 2 and not options.adj_x
    if opcode == Op.TRANSPOSE:
        return (order := node.known(1)) is not None and order[axis] == row_axis(node.data)
    if opcode not in (Op.SLICE, Op.STRIDED_SLICE) or row_axis(node.data) != axis:
        return False
    stored = all(tensor.is_constant and tensor.type == "int32" for tensor in node.inputs[1:])
    return stored and (opcode == Op.SLICE or _takes_rows_from_start(node, axis))


def _takes_rows_from_start(node: Node, axis: int) -> object:
    options, strides = node.options, node.constant(3).tolist()
    moves_axes = options.ellipsis_mask or options.new_axis_mask or options.shrink_axis_mask
    plain = not (moves_axes or options.offset) and strides[axis : axis + 1] == [1]
    return plain and (options.begin_mask >> axis & 1 or not node.constant(1)[axis])


def reduced_axes(node: Node) -> set[int]:
    """Return the axes that a reduction collapses, or all if they are not constant."""
    axes, rank = node.known(1), len(node.input(0).shape)
    return set(range(rank)) if axes is None else {at % rank for at in axes.reshape(-1).tolist()}


def _neighbours(node: Node, axis: int, factor: int) -> Rows | None:
    """Return the further input rows that an upsampling reads above and below, if it has tiles."""
    opcode, options = node.operator.opcode, node.options
    if opcode == Op.TRANSPOSE_CONV:
        spread = node.window.rows if axis == 1 else node.window.columns
        if spread.stride != factor or (options.padding and spread.kernel_size != factor):
            return None
        above = max(spread.kernel_size - 1 - spread.pad_before, 0)
        return above // factor, -(-spread.pad_before // factor)
    # A resize finds each row's source in float32, which is exact for a power of two.
    exact = factor.bit_count() == 1
    if opcode == Op.RESIZE_BILINEAR and exact and not options.align_corners:
        return int(options.half_pixel_centers), 1
    if opcode == Op.RESIZE_NEAREST_NEIGHBOR and not options.align_corners:
        return (0, 0) if exact or options.half_pixel_centers else None
    return (0, 0) if opcode == Op.DEPTH_TO_SPACE else None


def _split_axis(node: Node) -> int:
    """Return the axis that a split cuts, or 0 if its first output is all of the input."""
    extents = zip(node.output.shape, node.data.shape, strict=True)
    return next((axis for axis, (part, whole) in enumerate(extents) if part != whole), 0)
