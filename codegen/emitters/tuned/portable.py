"""Convolutions, depthwise and dense layers in strict C99, tuned on RV32IMC and the Cortex-M0+."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from microtwin.codegen.emitters.tuned.products import Products, products_of
from microtwin.codegen.emitters.tuned.tiles import (
    Tile,
    at,
    channel_tiles,
    each,
    each_tile,
    even_size,
    interleaved,
    padded_row,
    padded_rows,
    tiles_of,
)
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.codegen.rescaling import INT32_MAX, Sums, fit_line
from microtwin.codegen.source import render
from microtwin.codegen.text import c_type
from microtwin.interpreter.core.primitives import Convolution, MatrixProduct
from microtwin.schema import Array

_LONGEST_PAIRS = 1024
"""The most products in a sum for which the M0+ buffers a word each."""
_MOST_UNROLLED = 256
"""The most products in the unrolled code of a depthwise layer."""


@dataclass(frozen=True, eq=False)
class Outputs:
    """How C makes outputs from sums. A row of `table` is a channel's start and two constants."""

    table: Array
    form: str
    """The name of an output's cost."""
    numbers: dict[str, int]
    options: dict[str, Any]
    """For the macros of `templates/portable/outputs.jinja`."""


def outputs_of(sums: Sums, layer: Layer, dtype: np.dtype[np.generic]) -> Outputs:
    """Choose the cheapest exact requantisation. The M0+ has no 64-bit product."""
    stage, multiplier, target = sums.stage, sums.multiplier, layer.target
    numbers = {"low": int(stage.low), "high": int(stage.high), "zero_point": stage.zero_point}
    largest = max(sums.high.max(), -sums.low.min())
    is_wide = multiplier.rounding == "wide" and largest > INT32_MAX
    form, columns = str(multiplier.rounding), (sums.bias, multiplier.mantissa, multiplier.shift)
    function, is_final = layer.source.helper(f"rescale_{form}"), False
    shifts_right = -32 <= multiplier.shift.min() <= multiplier.shift.max() < 0
    is_usual = shifts_right and multiplier.mantissa.min() >= 0 and largest < 2**29
    if target.core == "cortex-m0" and is_usual and form != "wide":
        is_final = not target.small  # A shared kernel has the clamp's bounds as data.
        body = render(
            "portable/rescale_by_halves.c",
            source=layer.source,
            is_double=form == "double",
            is_final=is_final,
            clamps_negatives=is_final and not stage.keeps_negatives,
            **numbers,
        )
        parameters = "int32_t sum", "const int32_t *constants"
        function = layer.source.function("rescale_by_halves", "KERNEL int32_t", parameters, body)
        form, columns = "halves", (sums.bias, multiplier.mantissa, ~multiplier.shift)
    elif form != "wide" and not target.small and (line := fit_line(sums)):
        form, columns = "line", (line.start, line.slope, line.offset)
        numbers["shift"] = int(line.shift[0])
    options = {"form": form, "function": function, "is_final": is_final}
    options |= {"sum_type": "int64_t" if is_wide else "uint32_t", "output_type": c_type(dtype)}
    table = np.stack(columns, axis=1)
    form += "_of_positives" * (form == "halves" and is_final and not stage.keeps_negatives)
    return Outputs(
        table.astype(np.int64 if is_wide else np.int32), f"{form}_output", numbers, options
    )


def _unrolling(length: int, most: int, layer: Layer) -> dict[str, Any]:
    """A factor that divides the length spares the loop for the rest."""
    if layer.target.small:
        return {"unroll": 4, "has_rest": True}
    factors = [n for n in range(most + 1, most // 2 - 1, -1) if length % n == 0]
    unroll = factors[0] if factors else min(length, most)
    return {"unroll": unroll, "has_rest": length % unroll > 0}


def integer_products(primitive: Convolution | MatrixProduct, layer: Layer) -> Products:
    products = products_of(primitive, layer)
    products.require("int8", "int16")
    return products


@emits(Convolution, "portable", "cortex-m0")
def emit_depthwise(primitive: Convolution, layer: Layer) -> None:
    """A kernel serves one kind of tile, and has the padding at its sides built in."""
    products = integer_products(primitive, layer)
    channels, height, width, group_depth = products.filters.shape
    if group_depth > 1 or products.groups == 1:
        raise NotCompiled("is not depthwise")
    axis, depth, is_m0 = products.window.columns, products.depth, layer.target.core == "cortex-m0"
    runs = tiles_of(axis, even_size(axis.output, 4 if is_m0 else 6))
    is_rolled = layer.target.small or sum(x.pixels for x in runs) * width > _MOST_UNROLLED
    multiplier, most = channels // depth, 1 if is_rolled else runs[0].pixels
    # Narrow images fill the registers with channels instead.
    size = next(n for n in range(max(4 // most, 1), 0, -1) if channels % n == 0)
    size = size if multiplier == 1 else 1
    row, outputs = padded_row(products), outputs_of(products.sums, layer, layer.output.dtype)
    arguments: dict[str, Argument | int] = {
        "rows": row.rows,
        "weights": layer.constant("weights", interleaved(products.sums.weights, 1, size)),
        "table": layer.constant("table", outputs.table),
        "multiplier": multiplier,
        **products.shape,
        **outputs.numbers,
    }
    options = {**outputs.options, "size": size, "input_type": c_type(products.data.dtype)}
    if is_rolled:
        count = axis.output * channels
        work = {outputs.form: count, "tap": count * height * width / size}
        work |= {"product": count * height * width, "row": count * height / size}
        layer.call(
            "portable/depthwise_row", arguments | {"output": row.output}, work=work, **options
        )
        return
    for tiles in runs:
        columns = range(tiles.first, tiles.end, tiles.pixels)
        taps = np.add.outer(np.arange(tiles.pixels) * axis.stride, np.arange(width) * axis.dilation)
        uses = {int(x): np.argwhere(taps == x).tolist() for x in np.unique(taps)}
        real = [x for x in uses if x in tiles.inside]
        passes = tiles.count * channels * height
        with each(layer, "column", columns):
            first = (min(real, default=0) - axis.pad_before) * depth
            start = Argument("int", at(first, column=(columns, axis.stride * depth)))
            layer.call(
                "portable/depthwise",
                arguments
                | {"start": start, "output": row.output + at(0, column=(columns, channels))},
                work={
                    outputs.form: tiles.count * tiles.pixels * channels,
                    "product": passes * taps.size,
                    "input": passes * len(real),
                    "weight": passes * width,
                    "row": passes / size,
                },
                pixels=tiles.pixels,
                width=width,
                uses=uses,
                real=real,
                **options,
            )


def _channel_calls(
    tile: Tile, weights: Argument, outputs: Outputs, layer: Layer, length: int, most: int
) -> Iterator[tuple[dict[str, Argument | int], int, range]]:
    """Yield the arguments for a group's whole tiles of channels and for its rest, each with the
    tile's size and the channels."""
    table, total = layer.constant("table", outputs.table), len(outputs.table)
    channels = total // len(tile.groups)
    for part, size in channel_tiles(channels, most):
        arguments: dict[str, Argument | int] = {
            "output": tile.output + part.start,
            "weights": weights + at(part.start * length, group=(tile.groups, channels * length)),
            "table": table + at(part.start * 3, group=(tile.groups, channels * 3)),
            "count": len(part),
            "channels": total,
        }
        yield arguments | outputs.numbers, size, part


@emits(Convolution, "cortex-m0")
@emits(MatrixProduct, "cortex-m0")
def emit_pairs(primitive: Convolution | MatrixProduct, layer: Layer) -> None:
    """Two pixels share a word, and so a load and a multiplication. All bytes are made unsigned.

    They lie side by side or, in an image of width 1, in two rows.
    """
    products = integer_products(primitive, layer)
    products.require("int8")
    sums, axis = products.sums, products.window.columns
    length, is_upright = sums.weights.shape[1], axis.input == axis.span == products.groups == 1
    rows = padded_rows(products, 1 + (is_upright and not axis.pad_before))
    if layer.target.small or axis.output * len(rows) < 2 or length > _LONGEST_PAIRS:
        raise NotCompiled("has no pairs of pixels")
    outputs = outputs_of(sums, layer, layer.output.dtype)
    table = outputs.table.copy()
    table[:, 0] -= 128 * sums.weights.sum(1, np.int32)
    outputs = replace(outputs, table=table)
    weights = layer.constant("weights", _unsigned(interleaved(sums.weights, products.groups, 2)))
    pairs = layer.scratch(np.dtype(np.uint32), length + 2)

    def multiply(tile: Tile, pixels: int, when: str = "", share: float = 1) -> None:
        run, repeats = tile.windows.shape["length"], tile.repeats * share
        options: dict[str, Any] = {"when": when, "pixels": pixels, "is_upright": len(rows) > 1}
        layer.call(
            "portable/pairs",
            tile.windows.arguments | {"pairs": pairs, "next_rows": rows[-1].rows},
            work={f"element_of_{pixels}": repeats * length, "run": repeats * length / run},
            **options,
            **_unrolling(run, 4, layer),
        )
        for arguments, size, part in _channel_calls(tile, weights, outputs, layer, length, 2):
            arguments |= {"pairs": Argument("const uint32_t *", pairs.text), "length": length}
            work = {
                outputs.form: repeats * pixels * len(part),
                f"product_of_{pixels}": repeats * length * len(part),
                "input": repeats * length * len(part) / size,
            }
            layer.call(
                "portable/paired_product",
                arguments | {"next_output": rows[-1].output + part.start},
                work=work,
                size=size,
                **options | outputs.options | _unrolling(length, 8, layer),
            )

    for tile in each_tile(products, rows[0], tiles_of(axis, 2)):
        last = 1 / layer.loop.iterations if rows[-1].when else 0
        multiply(tile, tile.pixels * len(rows), rows[-1].when, 1 - last)
        if last:
            multiply(tile, 1, f"row == {layer.loop.iterations - 1}", last)


@emits(Convolution, "portable", "cortex-m0")
@emits(MatrixProduct, "portable", "cortex-m0")
def emit_products(primitive: Convolution | MatrixProduct, layer: Layer) -> None:
    """A tile has up to four pixels and two channels, or else one pixel and four."""
    products = integer_products(primitive, layer)
    sums, axis = products.sums, products.window.columns
    outputs, length = outputs_of(sums, layer, layer.output.dtype), sums.weights.shape[1]
    is_m0, is_wide = layer.target.core == "cortex-m0", outputs.table.dtype == np.int64
    pixels = 1 if is_m0 or is_wide or layer.target.small else even_size(axis.output, 4)
    most = 4 if pixels == 1 else 2
    packed = interleaved(sums.weights, products.groups, most)
    is_unsigned = is_m0 and not is_wide and products.channels // products.groups > most
    weights = layer.constant("weights", _unsigned(packed) if is_unsigned else packed)
    for tile in each_tile(products, padded_row(products), tiles_of(axis, pixels)):
        run, steps = tile.windows.shape["length"], tile.repeats * length
        for arguments, size, part in _channel_calls(tile, weights, outputs, layer, length, most):
            count, unrolling = len(part), _unrolling(run, 8 if tile.pixels == 1 else 4, layer)
            layer.call(
                "portable/product",
                tile.windows.arguments | arguments,
                work={
                    outputs.form: tile.repeats * tile.pixels * count,
                    "wide_product" if is_wide else "product": steps * tile.pixels * count,
                    "input": steps * tile.pixels * (count / size + is_unsigned),
                    "weight": steps * count,
                    "run": steps / run * count / size,
                    "turn": steps / unrolling["unroll"] * count / size,
                    "tile": tile.repeats * count / size,
                },
                pixels=tile.pixels,
                size=size,
                is_unsigned=is_unsigned,
                input_type=c_type(products.data.dtype),
                **outputs.options,
                **unrolling,
            )


def _unsigned(weights: Array) -> Array:
    """Add 128, since the M0+ has an immediate offset only for unsigned bytes."""
    return np.asarray(weights.view(np.uint8) ^ 128)
