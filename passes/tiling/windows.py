"""Tiles of convolutions and pools, whose padding is the difficulty."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from microtwin.devices import is_undilated
from microtwin.interpreter import Axis, Node, Trait
from microtwin.passes.calls import OpCall, call_of, pad_call, padded_constant
from microtwin.passes.tiling.layers import RowLayer, Rows, TileCalls, TilePadding, pads_of, tile
from microtwin.passes.tiling.orientation import height, row_axis
from microtwin.schema import Op, Padding, Tensor, affine

_GROWTHS = ((0, 1), (1, 0), (1, 1))
"""How many zeros to add to a kernel, along the rows and across them."""


def _under_same(axis: Axis, length: int, growth: int = 0) -> tuple[int, int]:
    """Return the outputs and the leading padding that SAME gives to so many inputs."""
    outputs = -(-length // axis.stride)
    span = (outputs - 1) * axis.stride + axis.effective_kernel_size + growth
    return outputs, max(span - length, 0) // 2


def _suits_same(axis: Axis, growth: int = 0) -> bool:
    return _under_same(axis, axis.input, growth) == (axis.output, axis.pad_before)


def inputs_of(axis: Axis, outputs: Rows) -> tuple[Rows, tuple[int, int]]:
    """Return the real inputs that these outputs read, and the padding on either side."""
    start = outputs[0] * axis.stride - axis.pad_before
    stop = (outputs[1] - 1) * axis.stride + axis.effective_kernel_size - axis.pad_before
    real = max(start, 0), min(stop, axis.input)
    return real, (real[0] - start, stop - real[1])


def slides_down_rows(node: Node, source: Tensor) -> bool:
    axis = row_axis(node.output)
    return Trait.WINDOWED in node.traits and axis in (1, 2) and row_axis(source) == axis


def is_own_padding(pad: Node, node: Node) -> bool:
    """Return whether a PAD does what the convolution that reads it could do by itself."""
    return (
        pad.operator.opcode == Op.PAD
        and slides_down_rows(node, pad.input(0))
        and node.options.padding == Padding.VALID
        and pads_of(pad)[::3] == [(0, 0), (0, 0)]
        and affine(pad.input(0)) == affine(pad.output)
        and _ignores_padding(node)
    )


def _ignores_padding(node: Node) -> bool:
    """Return whether reading PAD's zeros adds nothing, so that it equals skipping them."""
    if node.weights is None or not all(tensor.is_constant for tensor in node.inputs[1:]):
        return False
    if node.data.type == "float32":
        return bool(np.isfinite(node.constant(1)).all())
    return node.data.type == "int8" or affine(node.data)[1] == 0


class WindowedLayer(RowLayer):
    """A convolution or a pool, perhaps with the PAD before it."""

    can_tile = True

    def __init__(self, *nodes: Node) -> None:
        super().__init__(*nodes)
        node, self._source = self.node, nodes[0].input(0)
        self.tiled = [self._source]
        self._axis = row_axis(node.output)
        self._along, self._across = self._slide(self._axis), self._slide(3 - self._axis)
        self._side_pads = self._across.pad_before, self._across.pad_after
        self._can_pad = _ignores_padding(node)
        self.scale, self.above = self._along.stride, self._along.pad_before
        self.below = self._along.effective_kernel_size - self._along.stride - self._along.pad_before
        self._grown = cache(self._grow)
        padding = [TilePadding.TRIM]
        if self._can_pad and (len(nodes) > 1 or self._along.effective_kernel_size > 1):
            padding.insert(int(node.operator.opcode != Op.CONV_2D), TilePadding.PAD)
        suits_same = _suits_same(self._along) and _suits_same(self._across)
        if len(nodes) > 1 and self._can_grow and not suits_same:
            padding.append(TilePadding.GROW)
        self.padding = padding

    def forms(self, rows: Rows, padding: TilePadding) -> Iterator[TileCalls]:
        read, pads = inputs_of(self._along, rows)
        if read[0] >= read[1]:
            return
        if not any((*pads, *self._side_pads)):
            # Rows that a stride leaves over cost less than a SLICE to drop them.
            if rows[1] == self._along.output:
                read = read[0], self._along.input
            yield self._form(self._call(tile(self._source, read), rows, Padding.VALID), read, rows)
            return
        trimmed = self._with_same(rows, read, (0, 0))
        if trimmed and (padding != TilePadding.PAD or trimmed.made == rows):
            yield trimmed
        if padding == TilePadding.GROW:
            yield from filter(None, (self._with_same(rows, read, growth) for growth in _GROWTHS))
        if self._can_pad:
            pairs = [(0, 0), self._side_pads, self._side_pads, (0, 0)]
            pairs[self._axis] = pads
            pad = pad_call(tile(self._source, read), pairs)
            calls = pad, self._call(pad.result, rows, Padding.VALID)
            yield TileCalls(calls, ((self._source.index, read),), rows)
        if trimmed:
            yield trimmed

    def whole(self, padding: TilePadding) -> Iterator[tuple[OpCall, ...]]:
        rows, everything = (0, height(self.node.output)), (0, height(self._source))
        if len(self.nodes) > 1:
            growths = [(0, 0), *(_GROWTHS if padding == TilePadding.GROW else ())]
            folded = (self._with_same(rows, everything, growth) for growth in growths)
            yield from (form.calls for form in folded if form and form.made == rows)
        yield tuple(map(call_of, self.nodes))

    def _slide(self, axis: int) -> Axis:
        """Return the geometry of one axis, with the PAD's padding as the layer's own."""
        window = self.node.window
        own: Axis = window.rows if axis == 1 else window.columns
        # A pool's primitive leaves out the part of its kernel that only covers padding.
        size = self.node.options.get("filter_height" if axis == 1 else "filter_width")
        own = replace(own, input=self._source.shape[axis], kernel_size=size or own.kernel_size)
        if self.node.options.padding == Padding.SAME:
            return replace(own, pad_before=_under_same(own, own.input)[1])
        return replace(own, pad_before=pads_of(self.nodes[0])[axis][0] if self.nodes[1:] else 0)

    @property
    def _can_grow(self) -> bool:
        """Whether the kernel may grow by zeros. In float, they would turn an infinity into NaN."""
        weights, undilated = self.node.input(1), is_undilated(self.node)
        quantization = weights.quantization if weights.type == "int8" else None
        return undilated and quantization is not None and not quantization.zero_points.any()

    def _grow(self, growth: tuple[int, int]) -> Tensor:
        pads = [(0, 0), (0, growth[1]), (0, growth[1]), (0, 0)]
        pads[self._axis] = 0, growth[0]
        return padded_constant(self.node.input(1), pads)

    def _with_same(self, rows: Rows, read: Rows, growth: tuple[int, int]) -> TileCalls | None:
        """Make the rows under SAME, whose padding depends on the height: try taller inputs."""
        along = self._along
        if not _suits_same(self._across, growth[1]):
            return None
        for extra in range(2 * along.stride + along.effective_kernel_size // 2):
            for start in range(read[0], max(read[0] - extra, 0) - 1, -1):
                stop = start + read[1] - read[0] + extra
                outputs, before = _under_same(along, stop - start, growth[0])
                first, phase = divmod(start - before + along.pad_before, along.stride)
                covers = 0 <= first <= rows[0] and rows[1] <= first + outputs
                if stop <= along.input and not phase and covers:
                    made, source = (first, first + outputs), tile(self._source, (start, stop))
                    call = self._call(source, made, Padding.SAME)
                    if any(growth):
                        call = call.changed({1: self._grown(growth)}, call.result)
                    return self._form(call, (start, stop), made)
        return None

    def _call(self, source: Tensor, made: Rows, padding: Padding) -> OpCall:
        result = tile(self.node.output, made)
        return call_of(self.node).changed({0: source}, result, padding=int(padding))
