"""Convolutions, depthwise and dense layers in Helium assembly."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from microtwin.codegen.emitters.tuned import portable
from microtwin.codegen.emitters.tuned.assembly import assembly
from microtwin.codegen.emitters.tuned.products import Products, products_of
from microtwin.codegen.emitters.tuned.tiles import (
    Tile,
    Tiles,
    at,
    channel_tiles,
    each_tile,
    even_size,
    padded_row,
    tiles_of,
)
from microtwin.codegen.layer import Argument, KernelCall, Layer, NotCompiled, emits
from microtwin.codegen.rescaling import Sums
from microtwin.interpreter.core.primitives import (
    INT32,
    INT32_MAX,
    Convolution,
    MatrixProduct,
)
from microtwin.schema import Array

_CHANNELS = 8
"""Those that are made together: two vectors of sums narrow to one."""
_BUFFER_BYTES = 384
"""A buffer holds as many pixels' windows as fit this, which spreads the cost of the calls."""
_LIFT = 32512
"""Added to two products of bytes, this makes them an unsigned 16-bit number."""
_MOST_UNROLLED_TAPS = 160


def call(
    layer: Layer,
    template: str,
    registers: str,
    arguments: Mapping[str, Argument | int],
    work: Mapping[str, float],
    **options: Any,
) -> None:
    """Call the kernel of `templates/helium/TEMPLATE.s.jinja`, as `Layer.call` does one in C.

    The first four arguments arrive in r0 to r3, and `registers` names the rest up to r10. The ints
    are immediates or, if the target is small, an array that the register `shape` points to.
    """
    passed = {k: v for k, v in arguments.items() if isinstance(v, Argument)}
    numbers = {k: int(v) for k, v in arguments.items() if not isinstance(v, Argument)}
    names = [*list(passed)[:4], *registers.split()]
    names += [f"unused{number}" for number in range(len(names), 11)]
    if is_shared := options.setdefault("is_shared", layer.target.small):
        passed["shape"] = layer.constant("shape", np.array(list(numbers.values())).astype(np.int32))
    function = assembly(
        layer,
        f"helium/{template}",
        ", ".join(f"{v.type}{' ' * (v.type[-1] != '*')}{name}" for name, v in passed.items()),
        " ".join([*names, "shape" if is_shared else "zero_point", "spare", "count"]),
        numbers=numbers,
        passed=list(passed),
        **options,
    )
    layer.invoke(KernelCall(function, f"helium/{template}", work), passed.values())


def pointer(argument: Argument, offset: int | str = 0) -> Argument:
    """Return it without its type, so that layers of any type share a kernel."""
    qualifier = "const " * argument.type.startswith("const")
    return Argument(f"{qualifier}void *", (argument + offset).text)


@dataclass(frozen=True, eq=False)
class _Ending:
    """Requantises vectors of sums: shift left, multiply, and shift right with rounding."""

    sums: Sums
    left: Array
    options: dict[str, Any]

    @property
    def numbers(self) -> dict[str, int]:
        stage = self.sums.stage
        return {"zero_point": stage.zero_point, "low": int(stage.low), "high": int(stage.high)}

    @property
    def kind(self) -> str:
        return "signed_vector" if self.options["signs"] else "vector"

    def constants(self, channels: Array) -> Array:
        """Return the words that rescale up to four channels. Four shifts share a word."""
        lanes, multiplier = np.resize(channels, 4), self.sums.multiplier
        left, right = (
            x[lanes].astype(np.int8).view("<i4") for x in (self.left, multiplier.shift - self.left)
        )
        words = [left] if self.options["shifts_left"] else []
        return np.concatenate([*words, multiplier.mantissa[lanes], right])


def _ending(sums: Sums, layer: Layer) -> _Ending | None:
    multiplier, stage = sums.multiplier, sums.stage
    is_single = multiplier.rounding == "single"
    left = np.maximum(multiplier.shift + is_single, 0)
    may_wrap = (np.maximum(sums.high, -sums.low) > INT32_MAX >> left).any()
    size = layer.output.dtype.itemsize
    if multiplier.rounding == "wide" or (is_single and may_wrap) or (size > 1 and stage.zero_point):
        return None
    if multiplier.mantissa.min() < 0 or abs(multiplier.shift).max() > 31:
        return None
    # A negative product's tie goes down, but only in lanes that shift to the right.
    signs = "some" if multiplier.shift.max() >= 0 or layer.target.small else "all"
    has_signs = not is_single and (stage.keeps_negatives or layer.target.small)
    options = {"shifts_left": left.any(), "is_single": is_single, "signs": signs * has_signs}
    return _Ending(sums, left, options | {"output_bytes": size})


def _halves(first: int, size: int) -> list[Array]:
    """Return the channels in each vector of sums. Narrowing interleaves two vectors."""
    channels = np.arange(first, first + size)
    return [channels] if size <= 4 else [channels[::2], channels[1::2]]


@emits(Convolution, "helium")
def emit_depthwise(primitive: Convolution, layer: Layer) -> None:
    """Eight channels lie in the lanes. Two products add up in 16 bits before they are widened."""
    products = products_of(primitive, layer)
    channels, height, width, group_depth = products.filters.shape
    if group_depth > 1 or products.groups == 1:
        raise NotCompiled("is not depthwise")
    ending = (
        _ending(products.sums, layer)
        if products.data.dtype == np.int8 == layer.output.dtype
        else None
    )
    if not ending or channels != products.depth:
        return portable.emit_depthwise(primitive, layer)
    axis, sums, row = products.window.columns, products.sums, padded_row(products)
    runs, taps = tiles_of(axis, 1), height * width
    unrolled_rows = height if taps <= 12 or width == 1 else 1
    is_shared = layer.target.small or len(runs) * unrolled_rows * width > _MOST_UNROLLED_TAPS
    terms = taps if is_shared else -(-unrolled_rows * width // 2) * (height // unrolled_rows)
    starts = sums.bias - _LIFT * terms
    for part, size in channel_tiles(channels, _CHANNELS):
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
        work |= {"pixel": axis.output, "masked_tap": vectors * taps * (size < _CHANNELS)}
        options = {**ending.options, "size": size, "lift": _LIFT, "is_shared": is_shared}
        if is_shared:
            arguments |= products.shape | {
                "first": part.start - axis.pad_before * channels,
                "row_bytes": axis.input * channels,
                "tap_step": axis.dilation * channels,
            }
            call(
                layer,
                "depthwise_row",
                "x offset row column ky lift limit",
                arguments,
                work,
                **options,
            )
        else:
            options |= {"height": height, "unrolled_rows": unrolled_rows}
            options["runs"] = [_depthwise_run(products, tiles, part.start) for tiles in runs]
            call(
                layer,
                "depthwise",
                "x offset pixels row0 row1 row2 lift",
                arguments,
                work,
                **options,
            )
    return None


def _depthwise_run(products: Products, tiles: Tiles, channel: int) -> dict[str, object]:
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


@emits(Convolution, "helium")
@emits(MatrixProduct, "helium")
def emit_products(primitive: Convolution | MatrixProduct, layer: Layer) -> None:
    """Each sum is a dot product with a pixel's window, which is first made contiguous."""
    products = portable.integer_products(primitive, layer)
    sums, axis, dtype = products.sums, products.window.columns, products.data.dtype
    ending = _ending(sums, layer)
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
    ending: _Ending | None,
    part: range,
    data: Argument,
    step: int,
    output: Argument,
) -> None:
    """Make outputs or, without an ending, the 32-bit sums of a part of the products."""
    layer, sums, itemsize = products.layer, products.sums, products.data.dtype.itemsize
    channels, lanes = products.channels // products.groups, 16 // itemsize
    vectors = -(-len(part) // lanes)
    for tiled, size in channel_tiles(channels, _CHANNELS if ending else 4):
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
