"""Exact rewrites of layers that no model file could express."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from microtwin.codegen.layer import COperand, Layer
from microtwin.interpreter import Graph
from microtwin.interpreter.core.primitives import (
    Convolution,
    Map,
    Pad,
    Pool,
    Window,
    lookup,
    operand,
)
from microtwin.passes import find_chains

_LONGEST_ROW = 8192
"""The bytes beyond which a signal that is stored as one row is computed sample by sample."""


def fuse(layers: list[Layer], graph: Graph, operands: Mapping[int, COperand]) -> list[Layer]:
    """Return the layers with tables for chains, and with padding folded into convolutions.

    The layers that this makes unnecessary stay, but nothing reads their results.
    """
    chains = find_chains(graph)
    pads = {layer.output: layer for layer in layers if isinstance(layer.primitive, Pad)}
    fused = []
    for layer in layers:
        chain = chains.get(layer.output.tensor.index) if layer.outputs else None
        if chain and len(chain.nodes) + len(layer.inputs) > 2:
            source = operands[chain.source.index]
            expression = lookup(chain.table, operand(0, source.dtype).to(np.uint8))
            table = Map(expression, (layer.output.tensor.shape,))
            layer = replace(layer, primitive=table, inputs=[source])
        elif layer.inputs and layer.inputs[0] in pads:
            layer = _without_pad(layer, pads[layer.input(0)])
        fused.append(_upright(layer))
    return fused


def _without_pad(layer: Layer, pad: Layer) -> Layer:
    convolution, padding, data = layer.primitive, pad.primitive, pad.input(0)
    assert isinstance(padding, Pad)
    if not isinstance(convolution, Convolution) or padding.fill != convolution.sum.input_zero_point:
        return layer
    batches, above, beside, channels = padding.padding
    if any(batches + channels) or not data.size or data.tensor.is_variable:
        return layer
    window, (_, height, width, _) = convolution.window, data.tensor.shape
    rows = replace(window.rows, input=height, pad_before=window.rows.pad_before + above[0])
    columns = replace(window.columns, input=width, pad_before=window.columns.pad_before + beside[0])
    primitive = replace(convolution, window=Window(rows, columns))
    return replace(layer, primitive=primitive, inputs=[data, *layer.inputs[1:]])


def _upright(layer: Layer) -> Layer:
    """Swap the axes of a long signal with one row. No element moves."""
    primitive = layer.primitive
    if not isinstance(primitive, Convolution | Pool):
        return layer
    rows, columns = primitive.window.rows, primitive.window.columns
    row = (
        max(x.tensor.nbytes // x.tensor.shape[0] for x in (layer.input(0), layer.output) if x.size)
        if layer.output.size
        else 0
    )
    if (rows.input, rows.output, rows.kernel_size) != (1, 1, 1) or row <= _LONGEST_ROW:
        return layer
    if isinstance(primitive, Convolution) and (weights := primitive.sum.weights) is not None:
        primitive = replace(primitive, sum=replace(primitive.sum, weights=weights.swapaxes(1, 2)))
    return replace(layer, primitive=replace(primitive, window=Window(columns, rows)))
