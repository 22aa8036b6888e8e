"""Max pools, global average pools, MEAN and SUM of int8 in Helium assembly."""

from math import prod

import numpy as np

from microtwin.codegen.emitters.tuned.helium import call
from microtwin.codegen.emitters.tuned.tiles import tiles_of
from microtwin.codegen.emitters.windows import window_rows
from microtwin.codegen.expressions import Printer
from microtwin.codegen.layer import Argument, Layer, NotCompiled, emits
from microtwin.codegen.nests import Dimension, Nest
from microtwin.interpreter.core.primitives import (
    INT32,
    Expr,
    Pool,
    Reduce,
    constant,
    every_value,
    operand,
    tabulate,
)

_LARGEST_MAXIMUM = 3, 8
"""The rows, whose addresses lie in registers, and the columns of the largest unrolled window."""


@emits(Pool, "helium")
def emit_pool(primitive: Pool, layer: Layer) -> None:
    data, window = layer.input(0), primitive.window.simplified()
    (_, height, width, channels), axis = data.tensor.shape, window.columns
    if data.dtype != np.int8:
        raise NotCompiled("is not int8")
    if primitive.operation == "average" and primitive.counts().tolist() == [[height * width]]:
        count = constant(height * width, INT32)
        result = primitive.result(operand(0, INT32), count, layer.output.dtype)
        return _sum_pixels(layer, height * width, channels, result)
    sizes, above = (window.rows.kernel_size, axis.kernel_size), window.rows.pad_before
    if primitive.operation != "max" or np.greater(sizes, _LARGEST_MAXIMUM).any():
        raise NotCompiled("is neither a global average nor a small maximum")
    rows = window_rows(layer, data, window.rows)
    if above or window.rows.pad_after:  # A row may count twice, and this one is never padding.
        layer.lines.append(
            f"for (int k = 0; k < {sizes[0]}; ++k) if (!rows[k]) rows[k] = rows[{above}];"
        )
    output, stage = layer.write(layer.output, axis.output * channels).at(), primitive.requantization
    for tiles in tiles_of(axis, 1):
        first = tiles.first * axis.stride - axis.pad_before + tiles.inside.start
        arguments: dict[str, Argument | int] = {
            "rows": rows,
            "start": Argument("int", str(first * channels)),
            "output": output + tiles.first * channels,
            "pixels": Argument("int", str(tiles.count)),
            "channels": channels,
            "step": axis.stride * channels,
            "low": int(stage.low),
            "high": int(stage.high),
        }
        vectors, taps = tiles.count * -(-channels // 16), len(tiles.inside)
        work = {"pixel": tiles.count, "vector": vectors, "tap": vectors * taps * sizes[0]}
        registers = "x to offset row0 row1 row2 channels"
        call(layer, "maximum", registers, arguments, work, height=sizes[0], taps=taps)
    return None


@emits(Reduce, "helium")
def emit_sum(primitive: Reduce, layer: Layer) -> None:
    data, axes, terms = layer.input(0), primitive.axes, tabulate(primitive.term, 1)
    if primitive.operation != "sum" or data.dtype != np.int8 or not data.size or terms is None:
        raise NotCompiled("is not a sum of int8")
    offsets, shape = terms - every_value(data.dtype), data.tensor.shape
    if terms.dtype != INT32 or np.ptp(offsets) or not axes or axes[-1] - axes[0] >= len(axes):
        raise NotCompiled("does not add up adjacent axes as they are")
    pixels = prod(shape[axis] for axis in axes)
    start = int(primitive.initial) + pixels * int(offsets[0])
    return _sum_pixels(layer, pixels, prod(shape[axes[-1] + 1 :]), primitive.result, start)


def _sum_pixels(layer: Layer, pixels: int, channels: int, result: Expr, start: int = 0) -> None:
    """Add each row to running totals, and apply the result's formula after so many pixels."""
    data, block = layer.input(0), pixels * channels
    row = data.row if data.row % channels == 0 == block % data.row else block
    rows, every = layer.repeat(data.size // row), block // row
    if pixels < 4:
        raise NotCompiled("has totals that are larger than its input")
    totals = layer.accumulator(INT32, channels)
    is_first, is_last = (f"row % {every} == {n}" * (every > 1) for n in (0, every - 1))
    fill: dict[str, Argument | int] = {"output": totals, "count": channels}
    layer.call("fill", fill, when=is_first, work={"element": channels / every}, value=start)
    arguments = {
        "input": layer.read(data, row, rows).at(),
        "totals": totals,
        "pixels": Argument("int", str(row // channels)),
        "channels": Argument("int", str(channels)),
    }
    work = {"pixel": row // channels, "vector": row // channels * -(-channels // 4)}
    work = work if channels > 1 else {"vector": -(-row // 16)}
    call(layer, "sums", "total to x", arguments, work, is_shared=False, is_flat=channels == 1)
    nest = Nest([Dimension(channels, (1, 1))], ["totals", "output"])
    printer = Printer(layer.source, result, lambda _: nest.element("totals"))
    body = nest.around(printer.block(f"{nest.element('output')} = {printer.text(result)};"))
    output = layer.write(layer.output, channels, every=every).at(f"row / {every}")
    layer.call(
        "map",
        {"totals": totals, "output": output, **nest.shape},
        when=is_last,
        work={kind: n * channels / every for kind, n in {"element": 1, **printer.work}.items()},
        body=body,
        can_fail=False,
    )
