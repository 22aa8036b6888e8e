"""Convolutions and dense layers for the DSP extension, whose SMLAD adds two products of int16.

Two pixels share each load of weights. Their windows are first widened to int16, once for all
channels. A pixel without a partner is widened as it is read.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from microtwin.codegen.emitters.tuned import portable
from microtwin.codegen.emitters.tuned.dsp_weights import PackedWeights, pack
from microtwin.codegen.emitters.tuned.products import OutputRow, Products
from microtwin.codegen.emitters.weighted import Sum
from microtwin.codegen.layer import Argument, Layer, emits
from microtwin.codegen.source import render
from microtwin.codegen.text import c_type
from microtwin.interpreter.core.primitives import INT32, Convolution, DType, MatrixProduct

_SHALLOW = 16
"""Below this depth, a padded window is quicker to gather by rows than to widen tap by tap."""
_LONGEST_PAIRED = 2048
"""The most products in a sum for which two rows are worth their buffer, of 4 bytes a product."""


@dataclass(frozen=True, eq=False)
class _Pixels:
    """What one call makes: some columns of a row, or the only column of two rows."""

    rows: list[OutputRow]
    """That of each pixel which the kernel takes at a time."""
    columns: range
    """Of the first of those."""
    when: str = ""
    share: float = 1
    """Of the iterations, those in which `when` holds."""


def _divide(products: Products) -> list[_Pixels]:
    """Set the layer's loop, and return an iteration's pairs of pixels and then its lone one."""
    columns = products.window.columns.output
    rows = products.output_rows(1 + (columns == 1 and products.filters[0].size <= _LONGEST_PAIRED))
    if len(rows) == 1:
        even = columns - columns % 2
        parts = _Pixels(rows * 2, range(0, even, 2)), _Pixels(rows, range(even, columns))
        return [part for part in parts if part.columns]
    if not rows[1].when:
        return [_Pixels(rows, range(1))]
    steps = products.layer.loop.iterations
    last = _Pixels(rows[:1], range(1), f"row == {steps - 1}", 1 / steps)
    return [_Pixels(rows, range(1), rows[1].when, 1 - last.share), last]


@emits(Convolution, "dsp")
@emits(MatrixProduct, "dsp")
def emit_dsp_convolution(primitive: Convolution | MatrixProduct, layer: Layer) -> None:
    products = portable.integer_products(primitive, layer)
    parts = _divide(products)
    packed = pack(
        layer,
        products.sums,
        products.groups,
        products.data.dtype.itemsize,
        has_lone_pixels=len(parts[-1].rows) == 1 or layer.target.small,
        finishes=not products.shares_weights,  # Else the stream holds only weights, and is shared.
    )
    start = end = layer.loop.scratch
    for part in parts:  # They use the same scratch, one after the other.
        layer.loop.scratch = start
        _convolve(products, packed, part)
        end = max(end, layer.loop.scratch)
    layer.loop.scratch = end


for kind in (Convolution, MatrixProduct):
    emits(kind, "dsp")(portable.emit_products)  # For sums that need 64 bits.


def _convolve(products: Products, packed: PackedWeights, part: _Pixels) -> None:
    layer, window, dtype = products.layer, products.window, products.data.dtype
    axis, (_, height, width, depth) = window.columns, products.filters.shape
    pixels, count, length = (
        len(part.rows),
        height * width * depth,
        -(-height * width * depth // 4) * 4,
    )
    at_side = part.columns.start * axis.stride < axis.pad_before or (
        (part.columns.stop - 1) * axis.stride + axis.effective_kernel_size
        > axis.pad_before + axis.input
    )
    is_padded = at_side or bool(window.rows.pad_before or window.rows.pad_after)
    is_dense = products.groups == 1 and axis.dilation == 1
    taps = width if is_dense and not at_side else 1  # So many are read as one run.
    # A window is first copied into one piece, unless its runs are whole words that are worth it.
    if pixels == 1:
        gathers = is_padded or taps * depth != length
    else:
        gathers = taps * depth % 4 > 0 or (taps < width and is_dense and depth < _SHALLOW)
    words = (length if gathers else taps * depth) * dtype.itemsize // 4
    arguments: dict[str, Argument | int] = {
        "rows": part.rows[0].rows,
        "output": part.rows[0].output,
        "stream": layer.constant("stream", packed.words),
        "window": layer.scratch(np.dtype(np.uint32), length * (pixels - 1)),
        "gathered": layer.scratch(dtype, length * pixels * gathers),
        "next_rows": part.rows[-1].rows,
        "next_output": part.rows[-1].output,
        "padding": products.padding(width * depth if is_dense else depth),
        **products.shape,
        "first_column": part.columns.start,
        "end_column": part.columns.stop,
        "taps": taps,
        "products": length,
        "words": words,
        "group_words": packed.words.shape[1],
    }
    options: dict[str, Any] = {"result": ""}
    if packed.ending.kind == "sums":
        sums = products.sums
        total = Sum(layer, replace(products.total, bias=sums.bias, requantization=sums.stage))
        options = {"result": total.result(layer.output.dtype), "total_type": total.type}
        arguments |= total.arguments | {"totals": layer.scratch(INT32, packed.channels * pixels)}
    calls = part.share * products.groups * len(part.columns)
    runs = height * width / (width if gathers and is_dense else taps)
    work = packed.work(pixels, calls) | {
        "widened": calls * count * (pixels - 1),
        "gathered": calls * count * pixels * gathers,
        "gathered_run" if gathers else "widened_run": calls * runs * pixels,
        "finished": calls * pixels * packed.channels * bool(options["result"]),
    }
    layer.call(
        "dsp/convolution",
        arguments,
        when=part.when,
        work=work,
        pixels=pixels,
        type=c_type(dtype),
        gathers=gathers,
        is_dense=is_dense,
        is_padded=is_padded,
        is_upright=part.rows[0] is not part.rows[-1],
        counts_words=layer.target.small,
        widen=_widen(layer, dtype, 0 if layer.target.small else words),
        multiply=packed.kernel(layer, pixels),
        **options,
    )


def _widen(layer: Layer, dtype: DType, words: int) -> str:
    """Return the function that widens so many words, or else a number that its caller gives."""
    parameters = ["uint32_t *to", "const void *first", "const void *second"]
    return layer.source.function(
        "widen",
        "static inline uint32_t *",
        parameters + ["int words"] * (not words),
        render("dsp/widen.c", source=layer.source, dtype=dtype, words=words),
    )
