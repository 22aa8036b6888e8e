"""What the operators that only move data share: type rows, axes and shaping operands."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict, TypeVar

from microtwin.interpreter.core.advice import FIXED_SHAPES
from microtwin.interpreter.core.findings import Cause, Refusal
from microtwin.interpreter.core.node import Node
from microtwin.interpreter.core.operands import Operands
from microtwin.interpreter.core.traits import Trait
from microtwin.interpreter.core.type_rules import each
from microtwin.schema import MAX_RANK, Array, Shape, Tensor

T = TypeVar("T")

MOVES = Trait.MOVES_DATA | Trait.KEEPS_SCALE
COMMON_TYPES = "float32 int8 int16 int32 int64 uint8 bool"
FIXED_SIZE_TYPES = f"{COMMON_TYPES} float16 float64 uint16 uint32 uint64"


class TypeRows(TypedDict):
    types: list[str]
    extra_types: list[str]
    traits: Trait


def moving(row: str, tflm: str, wider_row: str | None = None, traits: Trait = MOVES) -> TypeRows:
    """`row` for TFLM's types; as ours, the other common types and all of `wider_row`."""
    others = " ".join(name for name in COMMON_TYPES.split() if name not in tflm.split())
    extra = each(wider_row, COMMON_TYPES) if wider_row else each(row, others)
    return TypeRows(types=each(row, tflm), extra_types=extra, traits=traits)


def resolve_axis(node: Node, axis: int, rank: int) -> int:
    node.require(-rank <= axis < rank, f"has the axis {axis}, which rank {rank} does not have")
    return axis % rank


def integers(node: Node, position: int, values: Array, count: int | None = None) -> list[int]:
    """A shaping operand's values: exactly `count`, or else at most one for each possible axis."""
    node.require(values.dtype.kind in "iu", "must hold integers", node.input(position))
    fits = values.size <= MAX_RANK if count is None else values.size == count
    needed = f"at most {MAX_RANK}" if count is None else count
    node.require(fits, f"has {values.size} values, but needs {needed}", node.input(position))
    return [int(value) for value in values.flat]


def constant_integers(node: Node, position: int, count: int | None = None) -> list[int]:
    return integers(node, position, node.constant(position), count)


def margins(node: Node, position: int, values: Array, axes: int) -> list[tuple[int, int]]:
    """How much to pad or crop before and after each axis."""
    flat = integers(node, position, values, 2 * axes)
    node.require(min(flat, default=0) >= 0, f"has negative values: {flat}", node.input(position))
    return list(zip(flat[::2], flat[1::2], strict=True))


def affine(tensor: Tensor) -> tuple[float, int]:
    """The scale and zero point that TFLM compares: zeros for a tensor without any."""
    found = tensor.quantization
    return (found.scale, found.zero_point) if found else (0.0, 0)


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def set_checked_shape(node: Node, shape: Iterable[int]) -> None:
    """Set the output's shape, for a kernel whose TFLM version compares it with the file's."""
    stored = node.output
    node.set_output_shape(shape)
    if node.output.shape != stored.shape:
        message = f"has the shape {list(stored.shape)}, but TFLM needs {list(node.output.shape)}"
        node.tflm_refuses("stale-shape", message, stored, FIXED_SHAPES, cause=Cause.SHAPE)


def note_rank_limit(node: Node, tensor: Tensor, highest: int) -> None:
    if len(tensor.shape) > highest:
        message = f"has rank {len(tensor.shape)}, but TFLM allows at most {highest}"
        node.tflm_refuses(
            "rank-limit", message, tensor, "Merge neighbouring axes first", cause=Cause.SHAPE
        )


def limit_working_memory(node: Node, nbytes: int) -> None:
    """Bound the temporaries of a kernel that needs far more than its tensors take."""
    node.graph.limits.enforce("arena_bytes", nbytes, "its working memory in bytes", node.location())


Derived = Callable[[Operands], T]
"""Gives what an operator derives from its shaping operands."""


def layout(
    node: Node, positions: Sequence[int], derive: Callable[..., tuple[T, Shape]]
) -> Derived[T]:
    """For shaping operands that may be data, as long as the output's shape stays the stored one.

    `derive(node, *values)` checks them, and returns its result and the output's shape. It runs now
    if the values are known, and otherwise on every run.
    """
    known = [node.known(position) for position in positions]
    if all(values is not None for values in known):
        result, shape = derive(node, *known)
        node.set_output_shape(shape)
        return lambda io: result
    if _open_axes(node.output) > _open_axes(node.input(0)):
        message = "has a shape that depends on the data, but the arena needs fixed shapes"
        raise node.error(message, node.output, FIXED_SHAPES, cause=Cause.SHAPE)

    def derive_now(io: Operands) -> T:
        try:
            result, shape = derive(node, *(io.inputs[position] for position in positions))
        except Refusal as refusal:
            raise node.failure(refusal.message) from None
        if shape != io.output.shape:
            message = f"the data give the shape {list(shape)}, not {list(io.output.shape)}"
            raise node.failure(message, FIXED_SHAPES)
        return result

    return derive_now


def _open_axes(tensor: Tensor) -> int:
    return (tensor.shape_signature or tensor.shape).count(-1)
