"""Depthwise convolutions in Helium assembly."""

import numpy as np

from microtwin.codegen.emitters.tuned import portable
from microtwin.codegen.emitters.tuned.helium import CHANNELS, call, vector_ending
from microtwin.codegen.emitters.tuned.products import Products, products_of
from microtwin.codegen.emitters.tuned.tiles import (
    TileRun,
    channel_tiles,
    padded_row,
    tiles_of,
)
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.interpreter.core.primitives import (
    Convolution,
)

_LIFT = 32512
"""Added to two products of bytes, this makes them an unsigned 16-bit number."""
_MOST_UNROLLED_TAPS = 128
"""More might not fit the 4 kB that a low-overhead loop can span."""


@emits(Convolution, "helium")
def emit_depthwise(primitive: Convolution, layer: Layer) -> None:
    """Eight channels lie in the lanes. Two products add up in 16 bits before they are widened."""
    products = products_of(primitive, layer)
    channels, height, width, group_depth = products.filters.shape
    if group_depth > 1 or products.groups == 1:
        raise NotCompiled("is not depthwise")
    is_usual = products.data.dtype == np.int8 == layer.output.dtype and channels == products.depth
    if not is_usual or not (ending := vector_ending(products.sums, layer)):
        return portable.emit_depthwise(primitive, layer)
    axis, sums, row = products.window.columns, products.sums, padded_row(products)
    runs, taps = tiles_of(axis, 1), height * width
    unrolled_rows = height if taps <= 12 or width == 1 else 1
    is_shared = layer.target.small or len(runs) * unrolled_rows * width > _MOST_UNROLLED_TAPS
    terms = taps if is_shared else -(-unrolled_rows * width // 2) * (height // unrolled_rows)
    starts = sums.bias - _LIFT * terms
    for part, size in channel_tiles(channels, CHANNELS):
        lanes = np.minimum(np.arange(part.start, part.start + len(part) // size * 8), channels - 1)
        table = []
        for tile in lanes.reshape(-1, 8):
            even, odd = tile[::2], tile[1::2]
            table += [starts[even] + (starts[odd] << 16), starts[odd]]
            table += [ending.constants(even), ending.constants(odd)]
        weights = sums.weights[lanes].reshape(-1, 8, taps).swapaxes(1, 2)
        arguments: dict[str, Argument | int] = {
            "rows": row.rows,
            "output": row.output + part.start,
            "weights": layer.constant("weights", weights, 4),
            "table": layer.constant("table", np.concatenate(table).astype(np.int32)),
            **ending.numbers,
            "input_zero_point": products.total.input_zero_point,
            "tiles": len(part) // size,
            "output_gap": channels - len(part),
            "input_gap": axis.stride * channels - len(part),
        }
        vectors = axis.output * len(part) / size
        work = {ending.kind: vectors, "tap": vectors * taps, "row": vectors * height}
        work |= {"pixel": axis.output, "masked_tap": vectors * taps * (size < CHANNELS)}
        options = {**ending.options, "size": size, "lift": _LIFT, "is_shared": is_shared}
        if is_shared:
            arguments |= products.shape | {
                "first": part.start - axis.pad_before * channels,
                "row_bytes": axis.input * channels,
                "tap_step": axis.dilation * channels,
            }
            template, registers = "depthwise_row", "x offset row column ky lift limit"
        else:
            options |= {"height": height, "unrolled_rows": unrolled_rows}
            options["runs"] = [_depthwise_run(products, tiles, part.start) for tiles in runs]
            template, registers = "depthwise", "x offset pixels row0 row1 row2 lift"
        call(layer, template, registers, arguments, work, **options)
    return None


def _depthwise_run(products: Products, tiles: TileRun, channel: int) -> dict[str, object]:
    """Return where a run of pixels reads in a row, since a load's immediate reaches only 127 bytes.

    Each tap is None for padding, or how far the pointer moves and the load's immediate.
    """
    axis, depth = products.window.columns, products.depth
    columns = [x for x in range(0, tiles.span, axis.dilation) if x in tiles.inside]
    base = first = min(columns, default=0) * depth + min(127, depth * (len(columns) > 1))
    taps: list[tuple[int, int] | None] = []
    for column in range(0, tiles.span, axis.dilation):
        move = column * depth - base + 127 if column * depth - base > 127 else 0
        if column in columns:
            base += move
        taps.append((move, column * depth - base) if column in columns else None)
    offset = (tiles.first * axis.stride - axis.pad_before) * depth + channel + first
    return {"pixels": tiles.count, "offset": offset, "taps": taps, "reads": bool(columns)}
