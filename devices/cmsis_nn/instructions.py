"""The loops of CMSIS-NN's kernels. They work on blocks, and on what is left over more slowly."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from microtwin.devices import work
from microtwin.devices.cmsis_nn import kernels
from microtwin.devices.cmsis_nn.kernels import ConvPath, DepthwisePath, Variant
from microtwin.devices.reference import instructions as reference
from microtwin.devices.reference.instructions import reference_work, weighted_path
from microtwin.devices.rules import is_undilated
from microtwin.devices.work import Counts, Nest, Work, ceil_div, data_of, words
from microtwin.interpreter import Node
from microtwin.interpreter.core.primitives import Convolution
from microtwin.schema import Op, is_per_channel

_NARROW_PRODUCTS = 512


def cmsis_nn_work(variant: Variant, node: Node) -> Work:
    data = data_of(node)
    if data is None or data.type not in ("int8", "int16") or node.operator.opcode not in _WORK:
        return reference_work(node)
    return _WORK[node.operator.opcode](node, variant)


def _vectors(name: str, count: int, variant: Variant) -> Counts:
    """Count an innermost loop, whose end is a partial vector on Helium and scalar elsewhere."""
    if variant == "helium":
        return {name: count} | {f"{name} in {n}s": ceil_div(count, n) for n in (4, 8, 16)}
    return {name: count, f"{name} % 4": count % 4, f"{name} % 16": count % 16}


def _tap_copy(nbytes: int) -> Counts:
    """Count one of many calls of memcpy, each for one pixel's channels."""
    return {f"{name} of a tap": count // 2 for name, count in work.copies([(2, nbytes)]).items()}


def _narrow_sums(depth: int, variant: Variant) -> Counts:
    """Count an int16 kernel's products, of which those past a limit are summed in 64 bits."""
    narrow = min(depth, _NARROW_PRODUCTS)
    return {**_vectors("depth", narrow, variant), "wide depth": depth - narrow}


def _blocks(name: str, count: int) -> Counts:
    return {name: count} | {f"{name} % {n}": count % n for n in (2, 3, 4)}


def _product(runs: list[tuple[int, int]], columns: int, depth: int, variant: Variant) -> Nest:
    """Count calls of a matrix product, which `runs` gives as (how many, rows of each)."""
    block = 4 if variant == "helium" else 2
    rows = {
        "row blocks": sum(count * (length // block) for count, length in runs),
        "spare rows": sum(count * (length % block) for count, length in runs),
        "products": sum(count for count, _ in runs),
    }
    return rows, _blocks("columns", columns), _vectors("depth", depth, variant)


def _convolution(node: Node, variant: Variant) -> Work:
    batches, height, width, channels = node.output.shape
    weights = node.input(1)
    groups, slice_depth = 1, 1
    if node.operator.opcode == Op.CONV_2D:
        groups, slice_depth = node.primitive_as(Convolution).groups, weights.shape[3]
    path = kernels.conv_path(node, variant) if node.output.type == "int8" else ConvPath.GENERAL
    runs = [(batches * groups, height * width)]
    gathering: list[Nest] = []
    if path == ConvPath.POINTWISE:
        runs = [(1, batches * height * width)]
    elif path == ConvPath.STRIDED_POINTWISE:
        runs = [(batches * height, width)]
    elif path == ConvPath.ONE_ROW:
        edges = kernels.RowEdges.of(node)
        ends = edges.left_outputs, edges.right_outputs
        runs = [(batches, length) for length in (*ends, width - sum(ends))]
    else:
        taps = {name: groups * count for name, count in work.window_loops(node).items()}
        gathering = [(taps, _tap_copy(slice_depth * node.output.dtype.itemsize))]
    depth = weights.size // channels
    *outer, inner = _product(runs, channels // groups, depth, variant)
    odd = weights.type == "int4" and variant == "helium" and depth % 2
    sums_wide = node.output.type == "int16" and not weighted_path(node)
    product = (*outer, _narrow_sums(depth, variant) if sums_wide else inner)
    return Work((product, *gathering), words(path, weighted_path(node), odd and "odd depth"))


def _depthwise(node: Node, variant: Variant) -> Work:
    data, channels = node.input(0), node.output.shape[3]
    path, multiplier = kernels.depthwise_path(node, variant), channels // data.shape[3]
    if path == DepthwisePath.AS_CONVOLUTION:
        inner = _convolution(node, variant)
        return Work((*inner.nests, ({"weights": node.input(1).size},)), words(path, inner.path))
    dilated = not is_undilated(node)
    if data.type == "int16" and multiplier == 1 and not dilated:
        path = DepthwisePath.OPTIMISED
    taps = work.window_loops(node)
    if path == DepthwisePath.GENERAL:
        whole_bytes = data.type == node.input(1).type == "int8"
        by_four = whole_bytes and multiplier % 4 == 0 and data.shape[0] == 1 and not dilated
        across = {"channels": channels, "depth": data.shape[3]}
        unpaired = data.shape[3] % 2 or (multiplier % 2 and multiplier > 1)
        across["unpaired channels"] = channels * unpaired
        down, along = node.options.dilation_h_factor, node.options.dilation_w_factor
        nest = taps, across, {"dilated rows": down > 1, "dilated columns": along > 1}
        name = words(path, by_four and "by four", weighted_path(node))
        return Work((nest,), name, None if by_four else _why_general(multiplier, dilated))
    across = dict(_vectors("channels", channels, variant))
    if variant == "helium":
        across["passes"] = ceil_div(channels, kernels.HELIUM_CHANNEL_BLOCK)
        spare = data.shape[0] * (prod(node.output.shape[1:3]) % 4)
        taps = {**taps, "spare pixels": spare, "spare taps": spare * node.input(1).size // channels}
    else:
        across["unaligned channels"] = channels if channels % 4 else 0
    return Work(((taps, across),), words(path, weighted_path(node)))


def _why_general(multiplier: int, dilated: bool) -> str:
    if dilated:
        return "it is dilated. Only an undilated filter gets the fast depthwise kernel"
    if multiplier > 1:
        return f"its depth multiplier is {multiplier}. Use 1, or else a multiple of 4"
    return "its batch is not 1. Convert the model with a batch of 1"


def _transposed_convolution(node: Node, variant: Variant) -> Work:
    if node.output.type != "int8":
        return reference_work(node)
    channels, rows, columns, depth = node.input(1).shape
    batches, height, width, _ = node.output.shape
    taps, pixels = work.window_loops(node), batches * height * width
    if not kernels.transposed_runs_as_convolution(node):
        # It spreads four input pixels at a time over a buffer of sums, which it then refills.
        lines, length = batches * node.input(2).shape[1], node.input(2).shape[2]
        passes = batches * work.taps_inside(node.window.rows)
        inputs = {"pixel blocks": passes * (length // 4), "spare pixels": passes * (length % 4)}
        spread = inputs, {"channels": channels}, {"filter columns": columns}
        line = (length - 1) * node.options.stride_w + max(columns, node.options.stride_w)
        refilled = lines * node.options.stride_h + batches * max(rows, node.options.stride_h)
        ends = {"output pixels": pixels, "refills": refilled * line, "input pixels": lines * length}
        finish = ends, _vectors("outputs", channels, variant)
        return Work(((*spread, _vectors("depth", depth, variant)), finish))
    product = _product([(batches, height * width)], channels, rows * columns * depth, variant)
    gathered = {"output taps": pixels * rows * columns, "taps inside": taps["taps inside"]}
    flipping = {"weights": node.input(1).size, "filter taps": channels * rows * columns}
    return Work((product, (gathered, _tap_copy(depth)), (flipping,)), "as a convolution")


def _row_by_row(node: Node, variant: Variant) -> Nest:
    rows, columns, depth = reference.dense_shape(node)
    wide = node.operator.opcode == Op.FULLY_CONNECTED and node.output.type == "int16"
    inner = _narrow_sums(depth, variant) if wide else _vectors("depth", depth, variant)
    return {"rows": rows}, _blocks("columns", columns), inner


def _dense(node: Node, variant: Variant) -> Work:
    weights, per_channel = node.input(1), is_per_channel(node.input(1))
    if node.output.type == weights.type == "int8" and kernels.dense_runs_as_convolution(node):
        rows, columns, depth = reference.dense_shape(node)
        rescales = {"rescales": 0 if per_channel else columns}
        product = _product([(1, rows)], columns, depth, variant)
        return Work((product, (rescales,)), "as a convolution")
    computed = variant == "helium" and weights.data is None
    summed = {"summed weights": weights.size * computed, "sums": weights.shape[0] * computed}
    return Work((_row_by_row(node, variant), (summed,)), reference.dense_path(node))


def _matrix_product(node: Node, variant: Variant) -> Work:
    _, columns, depth = reference.dense_shape(node)
    sums = {"sums": prod(node.output.shape[:-2]) * columns}, _vectors("depth", depth, variant)
    offset = {"offset": bool(node.weighted_sum.weight_zero_points.any())}
    return Work(((*_row_by_row(node, variant), offset), reference.matrix_transposes(node), sums))


def _lstm(node: Node, variant: Variant) -> Work:
    """Count an LSTM. It starts without a state, so its first step has no recurrent product."""
    (cells, depth), loops = node.input(2).shape, reference.lstm_loops(node)
    later = {"later samples": loops["samples"] - node.input(0).shape[node.options.time_major]}
    across = {"cells": cells, "cells % 4": cells % 4}
    from_input = loops, across, _vectors("depth", depth, variant)
    return Work((from_input, (later, across, _vectors("units", cells, variant))))


def _svdf(node: Node, variant: Variant) -> Work:
    batches, filters, inner = reference.svdf_loops(node)
    vectors = {k: v for name, n in inner.items() for k, v in _vectors(name, n, variant).items()}
    return replace(reference_work(node), nests=((batches, filters, vectors),))


def _pool(node: Node, variant: Variant) -> Work:
    """MAX_POOL_2D copies a window's first pixel, and compares the later ones with it."""
    taps, channels = work.window_loops(node), node.output.shape[3]
    taps = {**taps, "later taps": taps["taps inside"] - taps["pixels"]}
    unaligned = {"unaligned channels": channels if channels % 4 else 0}
    return Work(((taps, {**_vectors("channels", channels, variant), **unaligned}),))


def _arithmetic(node: Node, variant: Variant) -> Work:
    counted = reference.broadcast_work(node)
    slow = "it broadcasts. Only operands of one shape get the vector kernel"
    return replace(counted, slow=slow) if counted.path and variant == "helium" else counted


def _pad(node: Node, variant: Variant) -> Work:
    data, output = node.input(0), node.output
    if data.type != "int8" or not data.shape:
        return reference_work(node)
    by_pixels = data.shape[-1] != output.shape[-1]
    rows = prod(data.shape[: -1 if by_pixels else -2])
    aligned, filled = output.shape[-1] % 4 == 0, output.size - data.size
    fills = {"filled": filled, "unaligned filled": 0 if aligned else filled}
    moves = work.copies([(rows, data.size // max(rows, 1))], aligned)
    path = words("by pixels" if by_pixels else "by rows", len(data.shape) > 4 and "five axes")
    return Work(((moves,), (fills | dict(work.axis_loops(data.shape, "input")),)), path)


def _transpose(node: Node, variant: Variant) -> Work:
    data, order = node.input(0), node.known(1)
    rank = len(data.shape)
    if data.type != "int8" or order is None:
        return reference_work(node)
    gathers = variant == "helium" and rank == 4 and order[:2].tolist() == [0, 1]
    if rank > 2 and not gathers:
        return Work(((work.axis_loops(data.shape, "input"),),), "by elements")
    height = data.shape[-2] if rank > 1 else 1
    columns = {"columns": data.size // max(height, 1)}
    nests = (columns, _vectors("height", height, variant)), (work.axis_loops(data.shape, "input"),)
    return Work(nests, "of matrices" if rank > 1 else "copy")


_WORK: dict[int, Callable[[Node, Variant], Work]] = {
    Op.CONV_2D: _convolution,
    Op.DEPTHWISE_CONV_2D: _depthwise,
    Op.TRANSPOSE_CONV: _transposed_convolution,
    Op.FULLY_CONNECTED: _dense,
    Op.BATCH_MATMUL: _matrix_product,
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: _lstm,
    Op.SVDF: _svdf,
    Op.AVERAGE_POOL_2D: _pool,
    Op.MAX_POOL_2D: _pool,
    Op.ADD: _arithmetic,
    Op.MUL: _arithmetic,
    Op.PAD: _pad,
    Op.PADV2: _pad,
    Op.TRANSPOSE: _transpose,
}
