"""A row of a convolution as tiles of adjacent pixels, for kernels that never test for padding."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from textwrap import indent

import numpy as np

from microtwin.codegen.emitters.tuned.products import OutputRow, Products
from microtwin.codegen.layer import Argument, Layer, NotCompiled
from microtwin.codegen.text import c_type, plus
from microtwin.interpreter.core.primitives import Axis
from microtwin.schema import Array

_SHORT_ROW = 256


@dataclass(frozen=True, slots=True)
class TileRun:
    """Consecutive tiles of one kind."""

    first: int
    """The first one's first column."""
    count: int
    pixels: int
    inside: range
    """The input columns that are not padding, counted from a tile's first one."""
    span: int
    """The input columns that a tile covers."""

    @property
    def is_padded(self) -> bool:
        return len(self.inside) < self.span

    @property
    def end(self) -> int:
        return self.first + self.count * self.pixels


def tiles_of(axis: Axis, pixels: int, first: int = 0, end: int | None = None) -> list[TileRun]:
    """Divide output columns into tiles of so many pixels, and a last one of the rest."""
    end = axis.output if end is None else end

    def kind(column: int) -> tuple[int, range, int]:
        count, left = min(pixels, end - column), column * axis.stride - axis.pad_before
        span = (count - 1) * axis.stride + axis.effective_kernel_size
        return count, range(span)[max(-left, 0) : max(axis.input - left, 0)], span

    groups = ((list(columns), key) for key, columns in groupby(range(first, end, pixels), kind))
    return [TileRun(columns[0], len(columns), *key) for columns, key in groups]


def channel_tiles(channels: int, most: int) -> Iterator[tuple[range, int]]:
    """Yield the channels that fill whole tiles and the tile's size, then likewise the rest."""
    whole = channels // most * most
    for part, size in ((range(whole), most), (range(whole, channels), channels - whole)):
        if part:
            yield part, size


def interleaved(weights: Array, groups: int, most: int) -> Array:
    """Return weights by channel in the order of their use: by tile, product and channel."""
    by_group = weights.reshape(groups, -1, weights.shape[1])
    parts = [
        by_group[:, part].reshape(groups, -1, size, weights.shape[1]).swapaxes(2, 3)
        for part, size in channel_tiles(by_group.shape[1], most)
    ]
    return np.concatenate([part.reshape(groups, -1) for part in parts], axis=1)


def even_size(count: int, most: int) -> int:
    """Return the least size that divides a count into as few tiles as `most` does."""
    return -(-count // -(-count // most))


@contextmanager
def each(layer: Layer, name: str, values: range) -> Iterator[None]:
    """Put the statements of the block into a loop, in which `at` gives offsets."""
    start, first = len(layer.lines), len(layer.calls)
    yield
    layer.calls[first:] = [replace(x, repeats=x.repeats * len(values)) for x in layer.calls[first:]]
    if len(values) > 1:
        step = f"{name} += {values.step}" if values.step > 1 else f"++{name}"
        body = indent("\n".join(layer.lines[start:]), "  ")
        head = f"for (int {name} = {values.start}; {name} < {values.stop}; {step})"
        layer.lines[start:] = [f"{head} {{\n{body}\n}}"]


def at(offset: int, **terms: tuple[range, int]) -> str:
    """Return C for an offset plus each loop's variable times a factor, given the loop's values."""
    offset += sum(values.start * factor for values, factor in terms.values() if len(values) == 1)
    products = [
        name if factor == 1 else f"{name} * {factor}"
        for name, (values, factor) in terms.items()
        if len(values) > 1
    ]
    return plus(" + ".join(products), offset) if products else str(offset)


def padded_row(products: Products) -> OutputRow:
    return padded_rows(products, 1)[0]


def padded_rows(products: Products, together: int) -> list[OutputRow]:
    """Do as `Products.output_rows`, but with zero points for rows beyond the image."""
    layer, axis, data = products.layer, products.window.rows, products.data
    zero_point, size = products.total.input_zero_point, products.window.columns.input
    if data.dtype.itemsize > 1 and zero_point:
        raise NotCompiled("has a zero point that is not one repeated byte")
    rows = products.output_rows(together)
    height = axis.kernel_size + (len(rows) - 1) * axis.stride
    if axis.pad_before or axis.pad_after:
        # Layers share a row in flash if they have one zero point, as those after a ReLU do.
        size *= products.depth
        if size <= _SHORT_ROW or zero_point == np.iinfo(np.int8).min:
            padding, fill = products.padding(size).text, ""
        else:
            padding = layer.scratch(data.dtype, size).text
            fill = f"  memset({padding}, {zero_point}, {size * data.dtype.itemsize});\n"
        layer.lines.append(
            f"if (!rows[0] || !rows[{height - 1}]) {{\n{fill}"
            f"  for (int k = 0; k < {height}; ++k) if (!rows[k]) rows[k] = {padding};\n}}"
        )
    return rows


@dataclass(frozen=True, eq=False)
class Windows:
    """A tile's inputs. Those of its first pixel start at `rows[y] + start + tap * tap_step`."""

    rows: Argument
    start: str
    shape: dict[str, int]
    """`kernel_height` rows of `taps` runs of `length` elements. `step` leads to the next pixel."""
    copy: Argument | None = None
    """Where the rows lie one after the other, if they were copied."""

    @property
    def arguments(self) -> dict[str, Argument | int]:
        return {"rows": self.rows, "start": Argument("int", self.start), **self.shape}


@dataclass(frozen=True, eq=False)
class Tile:
    windows: Windows
    output: Argument
    pixels: int
    repeats: int
    """How often its statements run in an iteration."""
    groups: range


def each_tile(products: Products, row: OutputRow, runs: list[TileRun]) -> Iterator[Tile]:
    """Yield each kind of tile within its loops, over `column` and `group`.

    A tile that reaches into the padding is first copied to a patch that includes it.
    """
    layer, axis, depth = products.layer, products.window.columns, products.depth
    channels, height, width, group_depth = products.filters.shape
    groups, is_dilated = range(products.groups), axis.dilation > 1
    taps = width if is_dilated or len(groups) > 1 else 1
    shape = {"kernel_height": height, "taps": taps, "length": width * group_depth // taps}
    shape |= {"step": axis.stride * depth, "tap_step": axis.dilation * depth * (taps > 1)}

    def block(tiles: TileRun) -> int:  # A dilated patch has a block of pixels for each tap.
        return (tiles.pixels - 1) * axis.stride + 1 if is_dilated else tiles.span

    blocks = width if is_dilated else 1
    if longest := max((block(tiles) for tiles in runs if tiles.is_padded), default=0):
        patch = layer.scratch(products.data.dtype, height * blocks * longest * depth)
        layer.lines.append(f"const {c_type(products.data.dtype)} *patch_rows[{height}];")
    for (is_padded, pixels), alike in groupby(runs, lambda x: (x.is_padded, x.pixels)):
        kinds = list(alike)
        columns = range(kinds[0].first, kinds[-1].end, pixels)
        with each(layer, "column", columns):
            start = at(
                -axis.pad_before * depth,
                column=(columns, axis.stride * depth),
                group=(groups, group_depth),
            )
            windows = Windows(row.rows, start, shape)
            if is_padded:
                length = block(kinds[0])
                arguments: dict[str, Argument | int] = {
                    "rows": row.rows,
                    "left": Argument("int", at(-axis.pad_before, column=(columns, axis.stride))),
                    "patch": patch,
                    "patch_rows": Argument(row.rows.type.replace("const *", "*"), "patch_rows"),
                }
                copies = len(columns) * height * blocks
                layer.call(
                    "portable/patch",
                    {**products.shape, **arguments, "blocks": blocks, "length": length},
                    work={"copy": copies, "element": copies * length * depth},
                )
                windows = Windows(
                    Argument(row.rows.type, "patch_rows"),
                    at(0, group=(groups, group_depth)),
                    shape | ({"tap_step": length * depth} if is_dilated else {}),
                    patch,
                )
            with each(layer, "group", groups):
                place = at(0, column=(columns, channels), group=(groups, channels // len(groups)))
                yield Tile(windows, row.output + place, pixels, len(columns) * len(groups), groups)
