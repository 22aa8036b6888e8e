"""What the operators that only move data share: type rows, axes and shaping operands."""

import operator
from collections.abc import Callable, Iterable, Sequence
from math import prod

from microtwin.interpreter.core import Cause, Node, Trait, advice, configures, each
from microtwin.interpreter.core.primitives import Copy, Primitive, Slice, Transfer, View
from microtwin.interpreter.core.registry import Configure
from microtwin.interpreter.core.traits import FIRST_IS_DATA, Roles
from microtwin.interpreter.ops.common import quirks
from microtwin.schema import MAX_RANK, Array, Shape, Tensor

COMMON_TYPES = "float32 int8 int16 int32 int64 uint8 bool"
FIXED_SIZE_TYPES = f"{COMMON_TYPES} float16 float64 uint16 uint32 uint64"


def moves(
    *operators: int | str,
    row: str,
    types: str,
    wider_row: str | None = None,
    inplace: Sequence[int] = (),
    traits: Trait = Trait.NONE,
    roles: Roles = FIRST_IS_DATA,
) -> Callable[[Configure], Configure]:
    """Register an operator that only moves data.

    TFLM accepts `row` for `types`. We also take the other common types, and all of `wider_row`.
    """
    others = " ".join(name for name in COMMON_TYPES.split() if name not in types.split())

    register = configures(
        *operators,
        types=each(row, types),
        extra_types=each(wider_row, COMMON_TYPES) if wider_row else each(row, others),
        inplace=[0] if Trait.RESHAPES in traits else inplace,
        traits=Trait.MOVES_DATA | Trait.KEEPS_SCALE | traits,
        roles=roles,
    )
    return lambda configure: register(copying_scales(configure) if types else configure)


def copying_scales(configure: Configure) -> Configure:
    """Make it report an output with another scale than its inputs, unless it found worse."""

    def checked(node: Node) -> Primitive:
        earlier = len(node.graph.findings)
        primitive = configure(node)
        if len(node.graph.findings) == earlier:
            quirks.report_copied_scale(node)
        return primitive

    return checked


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def box(position: int, shape: Sequence[int], starts: Sequence[int] = ()) -> View:
    """Return the view of a tensor of this shape, from these indices on."""
    strides = strides_of(shape)
    return View(position, sum(map(operator.mul, starts, strides)), strides)


def transfer(
    extents: Sequence[int], source: View, target: View, table: Array | None = None
) -> tuple[Transfer, ...]:
    """Return the transfer without its axes of length 1, or nothing if it is empty."""
    if min(extents, default=1) <= 0:
        return ()
    kept = [axis for axis, extent in enumerate(extents) if extent > 1]
    source, target = (
        View(view.position, view.offset, tuple(view.strides[axis] for axis in kept))
        for view in (source, target)
    )
    return (Transfer(tuple(extents[axis] for axis in kept), source, target, table),)


def strided_copy(extents: Sequence[int], strides: Iterable[int], position: int = 0) -> Copy:
    """Return the copy that fills the output, in order, from an input read with these strides."""
    return Copy(transfer(extents, View(position, 0, tuple(strides)), box(0, extents)))


def make_slice(node: Node, *boxes: Sequence[range]) -> Slice:
    """Return the slice of the data input that takes these indices for each output."""
    position, transfers = node.data_positions[0], list[Transfer]()
    for output, ranges in enumerate(boxes):
        whole = box(position, node.data.shape, [r.start for r in ranges])
        extents = [*map(len, ranges)]
        strides = tuple(r.step * stride for r, stride in zip(ranges, whole.strides, strict=True))
        transfers += transfer(extents, View(position, whole.offset, strides), box(output, extents))
    return Slice(tuple(transfers), ranges=tuple(map(tuple, boxes)))


def resolve_axis(node: Node, axis: int, rank: int) -> int:
    node.require(-rank <= axis < rank, f"has the axis {axis}, which rank {rank} does not have")
    return axis % rank


def integers(node: Node, position: int, values: Array, count: int | None = None) -> list[int]:
    """Return an operand's integers: exactly `count`, or else at most one for each axis."""
    node.require(values.dtype.kind in "iu", "must hold integers", node.input(position))
    fits = values.size <= MAX_RANK if count is None else values.size == count
    needed = f"at most {MAX_RANK}" if count is None else count
    node.require(fits, f"has {values.size} values, but needs {needed}", node.input(position))
    return [int(value) for value in values.flat]


def constant_integers(node: Node, position: int, count: int | None = None) -> list[int]:
    return integers(node, position, node.constant(position), count)


def paddings(node: Node, position: int, values: Array, axes: int) -> list[tuple[int, int]]:
    """Return how much to pad or crop before and after each axis."""
    flat = integers(node, position, values, 2 * axes)
    node.require(min(flat, default=0) >= 0, f"has negative values: {flat}", node.input(position))
    return list(zip(flat[::2], flat[1::2], strict=True))


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def layout(
    node: Node, positions: Sequence[int], derive: Callable[..., tuple[Primitive, Shape]]
) -> Primitive:
    """Configure from operands that may be data, as long as the output keeps its stored shape.

    `derive(node, *values)` checks them, and returns the primitive and the output's shape. It runs
    now if the values are constant, and otherwise on every run.
    """
    known = [node.known(position) for position in positions]
    if all(values is not None for values in known):
        primitive, shape = derive(node, *known)
        node.set_output_shape(shape)
        return primitive
    if _open_axes(node.output) > _open_axes(node.input(0)):
        message = "has a shape that depends on the data, but the arena needs fixed shapes"
        raise node.error(message, node.output, advice.FIXED_SHAPES, cause=Cause.SHAPE)

    def derive_now(*values: Array) -> Primitive:
        primitive, shape = derive(node, *values)
        if shape != node.output.shape:
            message = f"the data give the shape {list(shape)}, not {list(node.output.shape)}"
            raise node.error(message, fix=advice.FIXED_SHAPES)
        return primitive

    return node.defer(positions, derive_now)


def _open_axes(tensor: Tensor) -> int:
    return (tensor.shape_signature or tensor.shape).count(-1)
