"""Emitters that move elements."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from microtwin.codegen import nests
from microtwin.codegen.expressions import typed_literal
from microtwin.codegen.layer import Argument, KernelCall, Layer, emits
from microtwin.codegen.nests import Dimension, Nest
from microtwin.codegen.text import narrowed
from microtwin.interpreter.core.primitives import Copy, Gather, Reshape, Take, Transfer, UpdateSlice
from microtwin.schema import Array


@dataclass(frozen=True, eq=False)
class _RowTransfer:
    """A transfer as one copy into each output row from `first` on."""

    first: int
    sources: Array
    """Where each of those copies starts in the input."""
    within: int
    """Where it starts in its row."""
    loops: list[Dimension]


def _by_rows(transfer: Transfer, row: int) -> _RowTransfer | None:
    """Return None if the copy is not the same in every row, or skips rows."""
    outer: list[Dimension] = []
    inner: list[Dimension] = []
    strides = zip(transfer.source.strides, transfer.target.strides, strict=True)
    for dimension in nests.merged(list(map(Dimension, transfer.extents, strides))):
        stride = abs(dimension.strides[1])
        if (
            row % stride == 0
            and row // stride < dimension.extent
            and dimension.extent % (row // stride) == 0
        ):
            rest, dimension = nests.cut(dimension, row // stride)
            outer.append(rest)
        (inner if dimension.strides[1] % row else outer).append(dimension)
    rows, within = np.divmod(nests.offsets(outer, 1) + transfer.target.offset, row)
    (low, end), order = nests.span(inner, 1), rows.argsort()
    if within[0] + low < 0 or within[0] + end > row or np.any(np.diff(rows[order]) != 1):
        return None
    sources = nests.offsets(outer, 0)[order] + transfer.source.offset
    return _RowTransfer(int(rows.min()), sources, int(within[0]), nests.merged(inner))


def _row_counts(primitive: Copy, layer: Layer) -> Iterator[int]:
    """Yield numbers of rows for the outputs, the most promising first."""
    inputs = [layer.input(transfer.source.position) for transfer in primitive.transfers]
    largest = max((x for x in inputs if x.storage), key=lambda x: x.size, default=None)
    output = max(layer.outputs, key=lambda x: x.size)
    shape, natural = output.tensor.shape, output.size // output.row
    leading = [prod(shape[:axis]) for axis in range(len(shape), -1, -1)]
    if largest and largest.size > largest.row and largest.size // largest.row in leading:
        yield largest.size // largest.row
    yield from (count for count in leading if count <= natural)


@emits(Copy)
def emit_copy(primitive: Copy, layer: Layer) -> None:
    outputs, transfers = layer.outputs, primitive.transfers
    for count in _row_counts(primitive, layer):
        if not any(output.size % count for output in outputs):
            plans = [_by_rows(t, outputs[t.target.position].size // count) for t in transfers]
            if all(plans):
                break
    layer.repeat(count)
    targets = [layer.write(output, output.size // count).at() for output in outputs]
    for output, target in zip(outputs, targets, strict=True) if primitive.fill is not None else ():
        value, length = typed_literal(primitive.fill or 0, output.dtype), output.size // count
        layer.call(
            "fill", {"output": target, "count": length}, work={"element": length}, value=value
        )
    for transfer, plan in zip(transfers, plans, strict=True):
        assert plan
        data, reach = layer.input(transfer.source.position), nests.span(plan.loops, 0)
        arguments: dict[str, Argument | int] = {
            "input": nests.read_spans(layer, data, plan.sources, reach, plan.first),
            "output": targets[transfer.target.position] + plan.within,
        }
        loops, end = plan.loops, plan.first + len(plan.sources)
        if transfer.table is not None:
            arguments["table"] = layer.constant("table", transfer.table)
        elif loops and loops[-1].strides == (1, 1):
            arguments["length"], loops = loops[-1].extent, loops[:-1]
        nest = Nest(loops, ["input", "output"])
        share, size = len(plan.sources) / count, nests.count(plan.loops) * data.dtype.itemsize
        work = {"element": nests.count(loops) * share}
        if "length" in arguments:
            work = {"memcpy call": work["element"], "memcpy byte": size * share}
        bounds = [f"row >= {plan.first}"] * (plan.first > 0) + [f"row < {end}"] * (end < count)
        layer.call(
            "copy",
            {**arguments, **nest.shape},
            when=" && ".join(bounds),
            nest=nest,
            work=work,
            given=arguments,
        )


def copy_whole(layer: Layer, source: Argument, target: Argument, nbytes: int) -> None:
    if nbytes:
        layer.lines.append(f"memcpy({target.text}, {source.text}, {nbytes});")
        layer.calls.append(KernelCall("memcpy", "memcpy", {"byte": nbytes}))


@emits(Reshape)
def emit_reshape(primitive: Reshape, layer: Layer) -> None:
    """Most reshapes are aliases. This serves those that go into or out of state."""
    source, target = layer.read(layer.input(0)), layer.write(layer.output)
    copy_whole(layer, source.at(), target.at(), layer.output.tensor.nbytes)


@emits(Take)
def emit_take(primitive: Take, layer: Layer) -> None:
    data, output = layer.input(0), layer.output
    shape = data.tensor.shape
    picks = [
        np.arange(n) if i is None else i for n, i in zip(shape, primitive.indices, strict=True)
    ]
    axis = next(axis for axis in range(len(shape) + 1) if prod(shape[axis:]) <= data.row)
    end = max([axis, *(k + 1 for k, i in enumerate(primitive.indices) if i is not None)])
    starts = np.zeros(1, np.int64)
    for k in range(axis):
        starts = np.add.outer(starts, picks[k] * prod(shape[k + 1 :])).ravel()
    layer.repeat(len(starts))
    arguments: dict[str, Argument | int] = {
        "input": nests.read_spans(layer, data, starts, (0, prod(shape[axis:]))),
        "output": layer.write(output, output.size // len(starts)).at(),
        "length": prod(shape[end:]),
    }
    for k in range(axis, end):
        arguments[f"indices{k}"] = layer.constant("indices", narrowed(picks[k]))
        arguments[f"count{k}"], arguments[f"stride{k}"] = len(picks[k]), prod(shape[k + 1 :])
    runs = prod(len(picks[k]) for k in range(axis, end))
    work = {"memcpy call": runs, "memcpy byte": output.tensor.nbytes / len(starts)}
    layer.call("take", arguments, work=work, axes=range(axis, end))


@emits(Gather)
def emit_gather(primitive: Gather, layer: Layer) -> None:
    indices, rank = layer.input(primitive.indices), len(primitive.extents)
    arguments: dict[str, Argument | int] = {
        "input": layer.read(layer.input(primitive.data)).at(),
        "indices": layer.read(indices).at(),
        "output": layer.write(layer.output).at(),
        "batches": primitive.batches,
        "outer": primitive.outer,
        "count": layer.output.size // (primitive.batches * primitive.outer * primitive.inner),
        "inner": primitive.inner,
        **{f"extent{axis}": extent for axis, extent in enumerate(primitive.extents)},
    }
    if is_scaled := primitive.scales is not None:
        arguments["scales"] = layer.constant("scales", np.asarray(primitive.scales))
    layer.call(
        "gather",
        arguments,
        work={"element": layer.output.size},
        fails="an index is out of range",
        rank=rank,
        is_scaled=is_scaled,
        index_type=indices.dtype,
    )


@emits(UpdateSlice)
def emit_update_slice(primitive: UpdateSlice, layer: Layer) -> None:
    data, update, starts = (layer.input(position) for position in range(3))
    target, shape = layer.write(layer.output).at(), data.tensor.shape
    copy_whole(layer, layer.read(data).at(), target, data.tensor.nbytes)
    if update.size:
        nest = Nest(
            nests.merged(nests.broadcast(update.tensor.shape, [update.tensor.shape, shape])),
            ["input", "output"],
        )
        arguments = {
            "input": layer.read(update).at(),
            "starts": layer.read(starts).at(),
            "output": target,
        }
        axes = [
            (axis, room, prod(shape[axis + 1 :]))
            for axis, room in enumerate(np.subtract(shape, update.tensor.shape).tolist())
            if room
        ]
        layer.call("update_slice", {**arguments, **nest.shape}, nest=nest, axes=axes)
