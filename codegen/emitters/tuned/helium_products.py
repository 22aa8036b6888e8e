"""Convolutions and dense layers in Helium assembly, whose VMLADAVA adds 16 products of bytes."""

from itertools import count
from typing import Any

import numpy as np

from microtwin.codegen.emitters.tuned import portable
from microtwin.codegen.emitters.tuned.helium import (
    CHANNELS,
    VectorEnding,
    call,
    pointer,
    vector_ending,
)
from microtwin.codegen.emitters.tuned.products import Products
from microtwin.codegen.emitters.tuned.tiles import (
    Tile,
    at,
    channel_tiles,
    each_tile,
    even_size,
    padded_row,
    tiles_of,
)
from microtwin.codegen.layer import Argument, Layer, emits
from microtwin.codegen.rescaling import Sums
from microtwin.interpreter.core.primitives import (
    INT32,
    INT32_MAX,
    Convolution,
    MatrixProduct,
)
from microtwin.schema import Array

_BUFFER_BYTES = 384
"""A buffer holds as many pixels' windows as fit this, which spreads the cost of the calls."""


@emits(Convolution, "helium")
@emits(MatrixProduct, "helium")
def emit_products(primitive: Convolution | MatrixProduct, layer: Layer) -> None:
    """Each sum is a dot product with a pixel's window, which is first made contiguous."""
    products = portable.integer_products(primitive, layer)
    sums, axis, dtype = products.sums, products.window.columns, products.data.dtype
    ending = vector_ending(sums, layer)
    length, channels = sums.weights.shape[1], products.channels // products.groups
    parts = [range(length)] if ending else _parts(sums, dtype)
    is_direct = products.window.rows.kernel_size == 1 and (
        axis.kernel_size == 1 or axis.dilation == products.groups == 1
    )
    nbytes = (not is_direct) * length * dtype.itemsize + (not ending) * 4 * channels * len(parts)
    runs = []
    for tiles in tiles_of(axis, 1):
        most = 1 if tiles.is_padded else max(_BUFFER_BYTES // nbytes, 1) if nbytes else tiles.count
        runs += tiles_of(axis, even_size(tiles.count, most), tiles.first, tiles.end)
    pixels = max(tiles.pixels for tiles in runs)
    buffer = None if is_direct else layer.scratch(dtype, pixels * length)
    totals = None if ending else layer.scratch(INT32, len(parts) * pixels * channels)
    for tile in each_tile(products, padded_row(products), runs):
        data, step = _contiguous(layer, tile, buffer, dtype.itemsize), length
        if is_direct:
            step = axis.stride * products.depth
        for number, part in enumerate(parts):
            output = totals + number * pixels * channels if totals else tile.output
            _multiply(products, tile, ending, part, data + part.start, step, output)
        if totals:
            _finish(products, tile, totals, len(parts), pixels * channels)


def _parts(sums: Sums, dtype: np.dtype[Any]) -> list[range]:
    """Divide a 64-bit sum's products so that each part's sum fits 32 bits."""
    sizes, length = abs(sums.weights.astype(np.int32)), sums.weights.shape[1]
    most = INT32_MAX // -np.iinfo(dtype).min if sums.multiplier.rounding == "wide" else np.inf
    steps = (-(-length // number) for number in count(1))
    step = next(n for n in steps if np.add.reduceat(sizes, range(0, length, n), 1).max() <= most)
    return [range(length)[start : start + step] for start in range(0, length, step)]


def _contiguous(layer: Layer, tile: Tile, buffer: Argument | None, itemsize: int) -> Argument:
    """Return a tile's windows, each in one piece."""
    windows, shape = tile.windows, tile.windows.shape
    kind = windows.rows.type.removesuffix("const *")
    if not buffer:
        return Argument(kind, f"{windows.rows.text}[0]") + windows.start
    if windows.copy and shape["taps"] == 1 and len(tile.groups) == 1:
        return Argument(kind, windows.copy.text)
    runs, run = shape["kernel_height"] * shape["taps"], shape["length"] * itemsize
    arguments: dict[str, Argument | int] = {
        "rows": windows.rows,
        "start": Argument("int", f"({windows.start}) * 2" if itemsize > 1 else windows.start),
        "buffer": pointer(buffer),
        "pixels": Argument("int", str(tile.pixels)),
        "height": shape["kernel_height"],
        "taps": shape["taps"],
        "tap_step": shape["tap_step"] * itemsize,
        "step": shape["step"] * itemsize,
        "run": run,
        "window": runs * run,
    }
    copies = tile.repeats * runs * tile.pixels
    work = {"pass": tile.repeats, "run": tile.repeats * runs, "copy": copies}
    work["vector"] = copies * -(-run // 16)
    call(layer, "windows", "source to row ky taps left", arguments, work)
    return Argument(kind, buffer.text)


def _multiply(
    products: Products,
    tile: Tile,
    ending: VectorEnding | None,
    part: range,
    data: Argument,
    step: int,
    output: Argument,
) -> None:
    """Make outputs or, without an ending, the 32-bit sums of a part of the products."""
    layer, sums, itemsize = products.layer, products.sums, products.data.dtype.itemsize
    channels, lanes = products.channels // products.groups, 16 // itemsize
    vectors = -(-len(part) // lanes)
    for tiled, size in channel_tiles(channels, CHANNELS if ending else 4):
        halves = [
            half
            for group in tile.groups
            for start in tiled[::size]
            for half in _halves(group * channels + start, size)
        ]
        # The last vector's load reads on, into lanes whose inputs are masked.
        pieces = [
            piece.ravel()
            for half in halves
            for piece in np.split(sums.weights[half][:, part], range(lanes, len(part), lanes), 1)
        ]
        weights = layer.constant("weights", np.concatenate([*pieces, np.zeros(16, np.int8)]), 4)
        table = Argument("const int32_t *", "NULL")
        if ending:
            words = np.concatenate([[*sums.bias[x], *ending.constants(x)] for x in halves])
            table = layer.constant("table", words.astype(np.int32))
            table += at(0, group=(tile.groups, len(words) // len(tile.groups)))
        arguments: dict[str, Argument | int] = {
            "input": pointer(data),
            "output": pointer(output, tiled.start),
            "weights": weights + at(0, group=(tile.groups, len(tiled) * len(part))),
            "table": table,
            "pixels": Argument("int", str(tile.pixels)),
            **(ending.numbers if ending else {}),
            "tiles": len(tiled) // size,
            "step": step * itemsize,
            "output_gap": (products.channels - len(tiled)) * layer.output.dtype.itemsize
            if ending
            else 4 * (channels - len(tiled)),
            "whole_vectors": vectors - 1,
            "last_vector_at": 16 * (vectors - 1),
            "last_weights": len(part) - lanes * (vectors - 1),
        }
        outputs = tile.repeats * tile.pixels * len(tiled)
        groups = outputs / size * -(-size // 4)
        work: dict[str, float] = {
            "pass": tile.repeats,
            "pixel": tile.repeats * tile.pixels,
            "product": outputs * vectors,
        }
        work |= {ending.kind if ending else "sums": groups, "input": groups * max(vectors - 4, 0)}
        call(
            layer,
            "product",
            "sum0 x sum1 pixels sum2 tiles sum3",
            arguments,
            work,
            halves=[len(half) for half in _halves(0, size)],
            lanes=lanes,
            has_ending=bool(ending),
            **(ending.options if ending else {}),
        )


def _finish(products: Products, tile: Tile, totals: Argument, parts: int, part_step: int) -> None:
    layer, channels = products.layer, products.channels // products.groups
    outputs = portable.outputs_of(products.sums, layer, layer.output.dtype)
    arguments: dict[str, Argument | int] = {
        "sums": totals,
        "output": tile.output,
        "table": layer.constant("table", outputs.table) + at(0, group=(tile.groups, 3 * channels)),
        "pixels": tile.pixels,
        "count": channels,
        "channels": products.channels,
        "parts": parts,
        "part_step": part_step,
    }
    work = {outputs.form: tile.repeats * tile.pixels * channels}
    layer.call("portable/finish", arguments | outputs.numbers, work=work, **outputs.options)


def _halves(first: int, size: int) -> list[Array]:
    """Return the channels in each vector of sums. Narrowing interleaves two vectors."""
    channels = np.arange(first, first + size)
    return [channels] if size <= 4 else [channels[::2], channels[1::2]]
