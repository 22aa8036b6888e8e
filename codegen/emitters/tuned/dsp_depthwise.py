"""Depthwise convolutions for the DSP extension, with one output channel for each input channel."""

from itertools import groupby

import numpy as np

from microtwin.codegen.emitters.tuned import portable
from microtwin.codegen.emitters.tuned.assembly import assembly
from microtwin.codegen.emitters.tuned.dsp_endings import requantized_sums, stream
from microtwin.codegen.emitters.tuned.products import Products, products_of
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.interpreter.core.primitives import INT32, Axis, DepthwiseConvolution

_LONGEST_OFFSET = 4095
"""Of a load or a store."""
_FREE_REGISTERS = 9
"""For a run's sums, and a row of weights."""
Columns = tuple[tuple[int | None, tuple[tuple[int, int], ...]], ...]


def _one_to_one(primitive: DepthwiseConvolution, layer: Layer) -> Products:
    products = products_of(primitive, layer)
    products.require("int8")
    if products.channels != products.depth:
        raise NotCompiled("has a depth multiplier")
    return products


@emits(DepthwiseConvolution, "dsp")
def emit_depthwise_runs(primitive: DepthwiseConvolution, layer: Layer) -> None:
    """Neighbouring pixels share weights and inputs. Each shape of layer has kernels of its own."""
    products = _one_to_one(primitive, layer)
    rows, axis, channels = products.window.rows, products.window.columns, products.channels
    width, sums = axis.kernel_size, products.sums
    weights = [f"w{number}" for number in range(width // 4 * 2 + min(width % 4, 2))]
    room = (_LONGEST_OFFSET // channels - axis.effective_kernel_size) // axis.stride + 1
    longest = min(_FREE_REGISTERS - len(weights), room, axis.output)
    if layer.target.small or (channels > 3 and (longest < 3 or width == 1)):
        raise NotCompiled("is quicker or smaller pixel by pixel")
    ending = requantized_sums(layer, sums, np.zeros(channels, np.int64))
    if not ending or longest < 1:
        raise NotCompiled("needs more registers than there are")
    pixels = -(-axis.output // -(-axis.output // longest))
    pitch = width + (width % 4 == 3)  # One more byte keeps the loads aligned.
    filters = np.pad(
        sums.weights.reshape(channels, -1, width), ((0, 0), (0, 0), (0, pitch - width))
    )
    inside = np.zeros(rows.kernel_size)
    for index, outputs, _ in rows.overlaps():
        inside[index] = (outputs.stop - outputs.start) / rows.output

    runs = {first: _columns(axis, first, pixels) for first in range(0, axis.output, pixels)}
    calls = []
    for columns, group in groupby(runs, runs.__getitem__):
        firsts = list(group)
        names = [f"sum{number}" for number in range(min(pixels, axis.output - firsts[0]))]
        kernel = assembly(
            layer,
            "dsp/depthwise_run",
            "const int32_t *stream, const int8_t *const *rows, int offset, int8_t *output",
            " ".join(["stream rows offset row x", *weights, *names]),
            sums=names,
            columns=columns,
            kernel_width=width,
            pitch=pitch,
            channels=channels,
            may_pad=(inside < 1).tolist(),
            input_zero_point=products.total.input_zero_point,
            zero_point=sums.stage.zero_point,
            ending=ending,
        )
        calls.append((kernel, firsts[0], firsts[-1] + 1))
    [row] = products.output_rows()
    arguments: dict[str, Argument | int] = {
        "rows": row.rows,
        "output": row.output,
        "stream": layer.constant("stream", stream([], ending.starts, filters, ending.constants, 1)),
        "pixels": pixels,
    }
    real = channels * float(inside.sum())
    work = {
        "run": len(runs),
        "run_channel": len(runs) * channels,
        "weights": len(runs) * channels * rows.kernel_size * len(weights),
        "looped_row": len(runs) * channels * rows.kernel_size * (rows.kernel_size > 3),
        "padded": (channels * rows.kernel_size - real) * (axis.output + len(runs) * width),
        "step": real * (axis.output * width + sum(map(len, runs.values()))),
        f"{ending.kind}_output": axis.output * channels,
    }
    layer.call("dsp/depthwise_runs", arguments | products.shape, work=work, calls=calls)


def _columns(axis: Axis, first: int, pixels: int) -> Columns:
    """Return each input column that a run reads, with the pixels and taps that use it.

    Columns count from the first window's, and padding is None.
    """
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(min(pixels, axis.output - first)):
        for tap in range(axis.kernel_size):
            uses.setdefault(pixel * axis.stride + tap * axis.dilation, []).append((pixel, tap))
    start = first * axis.stride - axis.pad_before
    return tuple(
        (column if 0 <= start + column < axis.input else None, tuple(uses[column]))
        for column in sorted(uses)
    )


@emits(DepthwiseConvolution, "dsp")
def emit_depthwise_pixels(primitive: DepthwiseConvolution, layer: Layer) -> None:
    """Four channels share each load. The kernel serves any window."""
    products = _one_to_one(primitive, layer)
    sums, channels = products.sums, products.channels
    ending = requantized_sums(layer, sums, np.zeros(channels, np.int64))
    if not ending or channels < 4:
        raise NotCompiled("has too few channels, or an extreme multiplier")
    order = (np.minimum(np.arange(0, channels, 4), channels - 4)[:, None] + np.arange(4)).ravel()
    weights = np.pad(sums.weights, ((0, 0), (0, sums.weights.shape[1] % 2)))[order]
    pairs = weights.shape[1] // 2
    # For each pair of taps: a word of two channels' first and second weights, and then the others'.
    weights = weights.reshape(-1, 2, 2, pairs, 2).transpose(0, 3, 1, 4, 2)
    header = [channels - 4, pairs * 8, sums.stage.zero_point]
    words = stream(header, ending.starts[order], weights, ending.constants[order], 4)
    [row] = products.output_rows()
    arguments: dict[str, Argument | int] = {
        "rows": row.rows,
        "output": row.output,
        "stream": layer.constant("stream", words),
        "addresses": layer.scratch(INT32, 2 * pairs),
        "padding": products.padding(channels),
    }
    kernel = assembly(
        layer,
        "dsp/depthwise_pixel",
        "const int32_t *stream, const int8_t *const *taps, int8_t *output",
        "stream taps x0 x1 w0 w1 offset spare sum0 sum1 sum2 sum3 weight end",
        pairs=pairs,
        unrolled=1 if layer.target.small else 5,
        overlaps=channels % 4 > 0,
        ending=ending,
    )
    columns = products.window.columns.output
    work = {
        "pixel": columns,
        "tap": columns * pairs,
        "product": columns * len(order) * pairs,
        f"{ending.kind}_output": columns * len(order),
    }
    layer.call("dsp/depthwise_pixels", arguments | products.shape, work=work, kernel=kernel)


emits(DepthwiseConvolution, "dsp")(portable.emit_depthwise)  # For int16 and depth multipliers.
