"""The primitives that move or interpolate elements."""

from dataclasses import dataclass

from microtwin.interpreter.core.primitives.formulas import Deferred, Primitive
from microtwin.schema import Array, Shape


class Reshape(Primitive):
    """The output has the bytes of the first input, so it may be an alias of it."""


@dataclass(frozen=True, slots=True)
class View:
    """Elements of a flat tensor: index i is at offset + sum(i * strides). Strides may be <= 0."""

    position: int
    """The tensor's position among the inputs or among the outputs."""
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Transfer:
    """target[i] = source[i] for every index i within the extents, none of which is 0."""

    extents: Shape
    source: View
    target: View
    table: Array | None = None
    """If 8-bit values are requantised on the way: the new value of each byte, read as uint8."""


class Copy(Primitive):
    """Strided copies from inputs to outputs, in order: slices, transposes, splits and the like."""

    transfers: tuple[Transfer, ...]
    fill: float | None = None
    """The value of the output elements that no transfer writes."""


class Slice(Copy, kw_only=True):
    """Each output is a box of the data input, as in a slice, a split or a reversal."""

    ranges: tuple[tuple[range, ...], ...]
    """For each output, the indices that it takes along each axis of the input."""


class Pad(Copy, kw_only=True):
    """If the value is computed at run time, `fill` is None and a first transfer spreads it."""

    padding: tuple[tuple[int, int], ...]
    """The padding before and after each axis."""


class Concatenation(Copy, kw_only=True):
    axis: int
    tables: tuple[Array | None, ...] = ()
    """If any input is requantised: for each input, the table of its transfer."""

    @property
    def requantizes(self) -> bool:
        return bool(self.tables)


class Take(Primitive):
    """output[i, j, ...] = input[indices[0][i], indices[1][j], ...]: a resize or a mirror pad."""

    indices: tuple[Array | None, ...]
    """The indices along each axis of the first input. None stands for all of them, in order."""


class Gather(Primitive):
    """output[b, o, n, i] = data[b, o, *indices[b, n], i]. An index outside fails the run."""

    data: int
    """The position of the input that is viewed as [batches, outer, *extents, inner]."""
    indices: int
    """The position of the input that is viewed as [batches, count, len(extents)]."""
    batches: int
    outer: int
    extents: Shape
    inner: int
    scales: Array | None = None
    """If integers become floats: the float32 factor for each index of the one extent."""

    def fault(self, indices: Array) -> str | None:
        """Return a message if an index lies outside its axis."""
        if not indices.size:
            return None
        columns = indices.reshape(-1, len(self.extents))
        for low, high, extent in zip(columns.min(0), columns.max(0), self.extents, strict=True):
            if low < 0 or high >= extent:
                return f"the index {low if low < 0 else high} is outside an axis of length {extent}"
        return None


class DynamicSlice(Deferred):
    """The box of input 0 that has the output's shape and starts at the indices in input 1.

    The run fails if it does not lie within the input.
    """


class UpdateSlice(Primitive):
    """Input 0, with input 1 written from the indices in input 2 on, clamped so that it fits."""


FRACTION_BITS = 10
"""The fractional bits of a weight in integer interpolation."""


@dataclass(frozen=True, slots=True, eq=False)
class Neighbours:
    """Along one axis, each output pixel's two neighbours in the input, and their weights."""

    indices: tuple[Array, Array]
    weights: tuple[Array, Array]
    """Integers with FRACTION_BITS for a signed integer tensor, and otherwise float32."""


class Bilinear(Primitive):
    """Sums x * row weight * column weight over the first column's two rows, then the second's.

    An integer sum is shifted right with rounding. For uint8, 0.5 is added and the float truncated.
    """

    rows: Neighbours
    columns: Neighbours
    ties_upward: bool
    """Whether integer interpolation rounds ties upward, and not away from zero."""
