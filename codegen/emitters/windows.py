"""Emitters that slide a window. Each iteration makes one output row from a few input rows."""

from dataclasses import replace
from math import prod

import numpy as np

from microtwin.codegen.emitters.weighted import operands, weighted_sum
from microtwin.codegen.expressions import typed_literal
from microtwin.codegen.layer import Argument, COperand, Layer, emits
from microtwin.codegen.text import c_type, narrowed, plus
from microtwin.interpreter.core.primitives import (
    FRACTION_BITS,
    Axis,
    Bilinear,
    Convolution,
    Pool,
    TransposedConvolution,
)
from microtwin.schema import Array

MOST_ROW_POINTERS = 32
"""So many lie on the stack. A taller window has them in the arena, or reads its input whole."""
_ACCUMULATED_ROWS = 4
"""A pool of this height or more adds up one row at a time."""


def window_rows(layer: Layer, data: COperand, axis: Axis, transposed: bool = False) -> Argument:
    """Make an iteration of each output row, and return the array of the input rows under the
    window, with NULL for padding."""
    height, outputs = (axis.output, axis.input) if transposed else (axis.input, axis.output)
    batches = data.tensor.shape[0]
    images, rows = np.divmod(layer.repeat(batches * outputs), outputs)
    reach = axis.effective_kernel_size - 1
    top = rows + axis.pad_before if transposed else rows * axis.stride - axis.pad_before
    first, last = (
        (-(-(top - reach) // axis.stride), top // axis.stride) if transposed else (top, top + reach)
    )
    bounds = images * height + np.clip([first, last + 1], 0, height)
    view = layer.read(data, data.size // (batches * height), *bounds)
    step = "k" if axis.dilation == 1 else f"k * {axis.dilation}"
    inside, y = f"y >= 0 && y < {height}", "y"
    if transposed and axis.stride > 1:
        inside, y = (
            f"y >= 0 && y % {axis.stride} == 0 && y < {height * axis.stride}",
            f"y / {axis.stride}",
        )
    if batches > 1:
        y += f" + row / {outputs} * {height}"
    declaration = f"{view.type}rows[{axis.kernel_size}];"
    if axis.kernel_size > MOST_ROW_POINTERS:
        is_arm = layer.target.core in ("dsp", "helium")  # Other C may meet pointers of 8 bytes.
        room = layer.scratch(np.dtype(np.uint32), axis.kernel_size * (2 - is_arm) + 1)
        aligned = f"{room.text} + (uintptr_t){room.text} % sizeof(void *) / 4"
        declaration = f"{view.type}*rows = ({view.type}*)(void *)({aligned});"
    layer.lines += [
        declaration,
        f"for (int k = 0; k < {axis.kernel_size}; ++k) {{",
        f"  const int y = {layer.by_row('tops', top)} {'-' if transposed else '+'} {step};",
        f"  rows[k] = {inside} ? {view.at(y).text} : NULL;",
        "}",
    ]
    return Argument(f"{view.type}const *", "rows")


def _tall_window(
    layer: Layer, data: COperand, axis: Axis, transposed: bool
) -> dict[str, Argument | int]:
    height, outputs = (axis.output, axis.input) if transposed else (axis.input, axis.output)
    batches = data.tensor.shape[0]
    images, rows = np.divmod(layer.repeat(batches * outputs), outputs)
    top = rows + axis.pad_before if transposed else rows * axis.stride - axis.pad_before
    return {
        "image": layer.read(data, data.size // batches, images).at(f"row / {outputs}"),
        "top": Argument("int", layer.by_row("tops", top)),
        "height": height,
        "row_stride": axis.stride,
        "row_dilation": axis.dilation,
    }


def column_shape(axis: Axis) -> dict[str, int]:
    return {
        "width": axis.input,
        "columns": axis.output,
        "kernel_width": axis.kernel_size,
        "stride": axis.stride,
        "dilation": axis.dilation,
        "left": axis.pad_before,
    }


def emit_convolution(primitive: Convolution | TransposedConvolution, layer: Layer) -> None:
    data, output, window = operands(layer)[0], layer.output, primitive.window.simplified()
    transposed, columns = isinstance(primitive, TransposedConvolution), window.columns
    groups = primitive.groups if isinstance(primitive, Convolution) else 1
    depth, channels = data.tensor.shape[3], output.tensor.shape[3]
    is_tall = window.rows.kernel_size > MOST_ROW_POINTERS
    arguments: dict[str, Argument | int] = (
        _tall_window(layer, data, window.rows, transposed)
        if is_tall
        else {"rows": window_rows(layer, data, window.rows, transposed)}
    )
    total = weighted_sum(primitive, layer)
    add, result = total.add("pixel[i]", "at + i"), total.result(output.dtype)
    arguments |= total.arguments
    arguments["output"] = layer.write(output, output.size // layer.loop.iterations).at()
    if transposed:
        columns = replace(columns, input=columns.output, output=columns.input)
    channels_last = primitive.sum.channel_axis == 3
    kernel_size = window.rows.kernel_size * columns.kernel_size
    outputs = columns.output * channels
    pairs = (
        sum(x.stop - x.start for _, x, _ in a.overlaps()) for a in (window.rows, window.columns)
    )
    taps = prod(pairs) * channels * data.tensor.shape[0] / layer.loop.iterations
    arguments |= column_shape(columns) | {
        "kernel_height": window.rows.kernel_size,
        "depth": depth,
        "channels": channels,
        "group_depth": depth // groups,
        "group_channels": channels // groups,
        "channel_stride": 1 if channels_last else kernel_size * depth // groups,
        "tap_stride": channels if channels_last else depth // groups,
    }
    layer.call(
        "convolution",
        arguments,
        work={
            **total.work(taps * (depth // groups), outputs),
            "tap": taps,
            "try": outputs * kernel_size,
        },
        transposed=transposed,
        is_tall=is_tall,
        start=total.start(),
        add=add,
        result=result,
        type=c_type(data.dtype),
    )


emits(Convolution)(emit_convolution)
emits(TransposedConvolution)(emit_convolution)


@emits(Pool)
def emit_pool(primitive: Pool, layer: Layer) -> None:
    data, output, window = layer.input(0), layer.output, primitive.window.simplified()
    axis, batches, channels = window.rows, data.tensor.shape[0], data.tensor.shape[3]
    is_real, row = data.dtype.kind == "f", window.columns.output * channels
    dtype = data.dtype if is_real or primitive.operation == "max" else np.dtype(np.int32)
    arguments: dict[str, Argument | int] = {"channels": channels, **column_shape(window.columns)}
    accumulates = axis.kernel_size >= _ACCUMULATED_ROWS
    if accumulates:
        outputs, k = np.divmod(
            layer.repeat(batches * axis.output * axis.kernel_size), axis.kernel_size
        )
        images, outputs = np.divmod(outputs, axis.output)
        y = outputs * axis.stride - axis.pad_before + k
        first = images * axis.input + y
        view = layer.read(
            data, data.size // (batches * axis.input), first, first + ((y >= 0) & (y < axis.input))
        )
        index, phase = f"row / {axis.kernel_size}", f"row % {axis.kernel_size}"
        top = (
            plus(f"{index} % {axis.output} * {axis.stride}", -axis.pad_before)
            if axis.output > 1
            else -axis.pad_before
        )
        image = f" + {index} / {axis.output} * {axis.input}" * (batches > 1)
        address, clamp = view.at("y" + image).text, layer.source.helper("clamp")
        ends = (f"{clamp}({end}, 0, {axis.input})" for end in (f"top + {axis.kernel_size}", "top"))
        layer.lines += [
            f"const int top = {top}, y = top + {phase};",
            f"{view.type}const rows[1] = {{y >= 0 && y < {axis.input} ? {address} : NULL}};",
        ]
        arguments |= {
            "rows": Argument(f"{view.type}const *", "rows"),
            "output": layer.write(output, row, every=axis.kernel_size).at(index),
            "totals": layer.accumulator(dtype, row),
            "is_first": Argument("int", f"{phase} == 0"),
            "is_last": Argument("int", f"{phase} == {axis.kernel_size - 1}"),
            "height": Argument(
                "int",
                " - ".join(ends),
            ),
            "kernel_height": 1,
        }
    else:
        arguments["rows"] = window_rows(layer, data, axis)
        arguments["output"] = layer.write(output, row).at()
        heights = np.tile(axis.counts(), batches)
        is_even = np.ptp(heights) == 0
        arguments["height"] = (
            int(heights[0]) if is_even else Argument("int", layer.by_row("heights", heights))
        )
        arguments["kernel_height"] = axis.kernel_size
    lowest = float(np.finfo(np.float32).min) if is_real else np.iinfo(dtype).min
    stage = primitive.requantization
    size = 4 if channels % 4 == 0 and not layer.target.small else 1
    is_packed = (layer.target.core, primitive.operation, size) == ("dsp", "max", 4)
    is_packed &= (data.dtype.name, stage.low, stage.high) == ("int8", -128, 127)
    elements = row * window.columns.kernel_size * (1 if accumulates else axis.kernel_size)
    layer.call(
        "dsp/max_pool" if is_packed else "pool",
        arguments,
        work={f"{dtype}_element": elements, f"{dtype}_total": row, "turn": elements / size},
        size=size,
        is_padded=bool(window.columns.pad_before or window.columns.pad_after),
        operation=primitive.operation,
        accumulates=accumulates,
        dtype=dtype,
        output_type=c_type(output.dtype),
        initial=typed_literal(lowest if primitive.operation == "max" else 0, dtype),
        bounds=[typed_literal(end, output.dtype) for end in (stage.low, stage.high)],
    )


@emits(Bilinear)
def emit_bilinear(primitive: Bilinear, layer: Layer) -> None:
    data, output = layer.input(0), layer.output
    batches, height, width, channels = data.tensor.shape
    images, y = np.divmod(layer.repeat(batches * output.tensor.shape[1]), output.tensor.shape[1])
    pair = np.stack(primitive.rows.indices)[:, y] + images * height
    view = layer.read(data, width * channels, pair.min(0), pair.max(0) + 1)

    def table(role: str, values: tuple[Array, Array]) -> Argument:
        pairs = np.stack(values, axis=1)
        return layer.constant(role, pairs if pairs.dtype.kind == "f" else narrowed(pairs))

    arguments: dict[str, Argument | int] = {
        "upper": view.at(layer.by_row("upper", pair[0])),
        "lower": view.at(layer.by_row("lower", pair[1])),
        "row_weights": table("row_weights", primitive.rows.weights)
        + f"row % {output.tensor.shape[1]} * 2",
        "indices": table("columns", primitive.columns.indices),
        "weights": table("column_weights", primitive.columns.weights),
        "output": layer.write(output, output.size // len(y)).at(),
        "columns": output.tensor.shape[2],
        "channels": channels,
    }
    layer.call(
        "bilinear",
        arguments,
        work={f"{data.dtype}_element": output.size / len(y)},
        dtype=data.dtype,
        ties_upward=primitive.ties_upward,
        bits=2 * FRACTION_BITS,
    )
