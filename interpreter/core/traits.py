"""What kind of operator an opcode is, and what each of its inputs is for."""

from dataclasses import dataclass
from enum import Flag, auto


class Trait(Flag):
    """Facts that hold for an operator whatever its types, shapes and options."""

    NONE = 0
    ELEMENTWISE = auto()
    """Each output element follows from the inputs' elements at its index, after broadcasting."""
    MOVES_DATA = auto()
    """It does no arithmetic: each output element is an element of a data input, or padding."""
    RESHAPES = auto()
    """The output holds the bytes of the data input, in the same order."""
    KEEPS_SCALE = auto()
    """It never requantises, so its outputs need the scale and zero point of its data inputs."""
    WINDOWED = auto()
    """It slides a window over an NHWC input, as a convolution or a pool does."""
    REDUCES = auto()
    """It collapses the axes that its second input lists."""
    ROWWISE = auto()
    """Each row of the output, along the last axis, follows from the same row of the input."""


@dataclass(frozen=True, slots=True)
class Roles:
    """Positions among an operator's inputs. The rest are settings, such as shapes, or state."""

    data: tuple[int, ...] | None = (0,)
    """The activations. None means every input."""
    weights: int | None = None
    bias: int | None = None


FIRST_IS_DATA = Roles()
ALL_DATA = Roles(data=None)
NO_DATA = Roles(data=())
WEIGHTED = Roles(weights=1, bias=2)
