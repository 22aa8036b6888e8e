"""Stripes of convolutions and pools, whose padding is the difficulty."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from microtwin.devices import is_undilated
from microtwin.interpreter import Node, affine
from microtwin.passes.calls import Call, call_of, pad_call, padded_constant
from microtwin.passes.splitting.layers import (
    CONVOLUTIONS,
    WINDOWED,
    Edges,
    Form,
    Layer,
    Rows,
    margins_of,
    stripe,
)
from microtwin.passes.splitting.orientation import height, row_axis
from microtwin.schema import Op, Padding, Tensor

_GROWTHS = ((0, 1), (1, 0), (1, 1))
"""Zero taps to add along the rows and across them."""


@dataclass(frozen=True, slots=True)
class _Slide:
    """Output i reads `reach` inputs from i * stride - before."""

    input: int
    output: int
    reach: int
    stride: int
    before: int

    def under_same(self, length: int, extra_taps: int = 0) -> tuple[int, int]:
        """The outputs and the leading padding that SAME gives to so many inputs."""
        outputs = -(-length // self.stride)
        return outputs, max((outputs - 1) * self.stride + self.reach + extra_taps - length, 0) // 2

    def suits_same(self, extra_taps: int = 0) -> bool:
        return self.under_same(self.input, extra_taps) == (self.output, self.before)

    def inputs_of(self, outputs: Rows) -> tuple[Rows, tuple[int, int]]:
        """The real inputs that these outputs read, and the padding on either side."""
        start = outputs[0] * self.stride - self.before
        stop = (outputs[1] - 1) * self.stride + self.reach - self.before
        real = max(start, 0), min(stop, self.input)
        return real, (real[0] - start, stop - real[1])


def slides_down_rows(node: Node, source: Tensor) -> bool:
    axis = row_axis(node.output)
    return node.operator.opcode in WINDOWED and axis in (1, 2) and row_axis(source) == axis


def is_own_padding(pad: Node, node: Node) -> bool:
    """Whether a PAD does what the convolution that reads it could do by itself."""
    if pad.operator.opcode != Op.PAD or node.operator.opcode not in CONVOLUTIONS:
        return False
    return (
        node.options.padding == Padding.VALID
        and slides_down_rows(node, pad.input(0))
        and margins_of(pad)[::3] == [(0, 0), (0, 0)]
        and affine(pad.input(0)) == affine(pad.output)
        and _ignores_padding(node)
    )


def _ignores_padding(node: Node) -> bool:
    """Whether reading PAD's zeros adds nothing, so that it equals skipping them."""
    if node.operator.opcode not in CONVOLUTIONS or any(t.data is None for t in node.inputs[1:]):
        return False
    weights, source = node.known(1), node.input(0)
    if source.type == "float32":
        return weights is not None and bool(np.isfinite(weights).all())
    return source.type == "int8" or affine(source)[1] == 0


class Windowed(Layer):
    has_stripes = True

    def __init__(self, *nodes: Node) -> None:
        super().__init__(*nodes)
        node, self._source = self.node, nodes[0].input(0)
        self.striped = [self._source]
        self._axis = row_axis(node.output)
        self._along, self._across = self._slide(self._axis), self._slide(3 - self._axis)
        self._side_margins = self._across.inputs_of((0, self._across.output))[1]
        self._can_pad = _ignores_padding(node)
        self.scale, self.above = self._along.stride, self._along.before
        self.below = self._along.reach - self._along.stride - self._along.before
        self._grown = cache(self._grow)
        edges = [Edges.TRIM]
        if self._can_pad and (len(nodes) > 1 or self._along.reach > 1):
            edges.insert(int(node.operator.opcode != Op.CONV_2D), Edges.PAD)
        if len(nodes) > 1 and self._can_grow and not self._suits_same:
            edges.append(Edges.GROW)
        self.edges = edges

    def forms(self, rows: Rows, edges: Edges) -> Iterator[Form]:
        read, margins = self._along.inputs_of(rows)
        if read[0] >= read[1]:
            return
        if not any((*margins, *self._side_margins)):
            # Rows that a stride leaves over cost less than a SLICE to drop them.
            if rows[1] == self._along.output:
                read = read[0], self._along.input
            yield self._form(
                self._call(stripe(self._source, read), rows, Padding.VALID), read, rows
            )
            return
        trimmed = self._with_same(rows, read, (0, 0))
        if trimmed and (edges != Edges.PAD or trimmed.made == rows):
            yield trimmed
        if edges == Edges.GROW:
            yield from filter(None, (self._with_same(rows, read, growth) for growth in _GROWTHS))
        if self._can_pad:
            pairs = [(0, 0), self._side_margins, self._side_margins, (0, 0)]
            pairs[self._axis] = margins
            pad = pad_call(stripe(self._source, read), pairs)
            calls = pad, self._call(pad.result, rows, Padding.VALID)
            yield Form(calls, ((self._source.index, read),), rows)
        if trimmed:
            yield trimmed

    def whole(self, edges: Edges) -> Iterator[tuple[Call, ...]]:
        rows, everything = (0, height(self.node.output)), (0, height(self._source))
        if len(self.nodes) > 1:
            growths = [(0, 0), *(_GROWTHS if edges == Edges.GROW else ())]
            folded = (self._with_same(rows, everything, growth) for growth in growths)
            yield from (form.calls for form in folded if form and form.made == rows)
        yield tuple(map(call_of, self.nodes))

    def _slide(self, axis: int) -> _Slide:
        node, options = self.node, self.node.options
        letter, word = ("h", "height") if axis == 1 else ("w", "width")
        taps = options.get(f"filter_{word}") or node.input(1).shape[axis]
        reach = (taps - 1) * options.get(f"dilation_{letter}_factor", 1) + 1
        length, stride = self._source.shape[axis], options[f"stride_{letter}"]
        before = margins_of(self.nodes[0])[axis][0] if len(self.nodes) > 1 else 0
        slide = _Slide(length, node.output.shape[axis], reach, stride, before)
        if options.padding == Padding.SAME:
            return replace(slide, before=slide.under_same(length)[1])
        return slide

    @property
    def _suits_same(self) -> bool:
        return self._along.suits_same() and self._across.suits_same()

    @property
    def _can_grow(self) -> bool:
        """Not in float, where a zero tap would spread an infinity."""
        weights, undilated = self.node.input(1), is_undilated(self.node)
        quantization = weights.quantization if weights.type == "int8" else None
        return undilated and quantization is not None and not quantization.zero_points.any()

    def _grow(self, growth: tuple[int, int]) -> Tensor:
        margins = [(0, 0), (0, growth[1]), (0, growth[1]), (0, 0)]
        margins[self._axis] = 0, growth[0]
        return padded_constant(self.node.input(1), margins)

    def _with_same(self, rows: Rows, read: Rows, growth: tuple[int, int]) -> Form | None:
        """With a stride, SAME's padding depends on the window's height: widen it until it suits."""
        along = self._along
        if not self._across.suits_same(growth[1]):
            return None
        for extra in range(2 * along.stride + along.reach // 2):
            for start in range(read[0], max(read[0] - extra, 0) - 1, -1):
                stop = start + read[1] - read[0] + extra
                outputs, before = along.under_same(stop - start, growth[0])
                first, phase = divmod(start - before + along.before, along.stride)
                covers = 0 <= first <= rows[0] and rows[1] <= first + outputs
                if stop <= along.input and not phase and covers:
                    made, source = (first, first + outputs), stripe(self._source, (start, stop))
                    call = self._call(source, made, Padding.SAME)
                    if any(growth):
                        call = call.changed({1: self._grown(growth)}, call.result)
                    return self._form(call, (start, stop), made)
        return None

    def _call(self, source: Tensor, made: Rows, padding: Padding) -> Call:
        result = stripe(self.node.output, made)
        return call_of(self.node).changed({0: source}, result, padding=int(padding))
