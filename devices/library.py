"""What a kernel library states about itself."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from microtwin.devices.defects import Defect
from microtwin.devices.rules import Changes
from microtwin.devices.work import CycleFormula, Formulas
from microtwin.interpreter import Node
from microtwin.schema import Op, Tensor


def _never(*operands: object) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class Aliasing:
    """What may share bytes with an operator's output. Whatever is not declared here is unsafe."""

    same_address: Callable[[Node, int, Tensor], bool] = _never
    """Whether the output may lie exactly on the input at this position."""
    copies_onto_itself: Callable[[Node], bool] = _never
    """Whether it only copies, and may find its output's bytes already in place."""
    safe_offset: Callable[[Node, int, Tensor], int | None] | None = None
    """How many bytes below that input the output must start, if they may overlap at all.

    A library that leaves this out refuses `--overlap`.
    """
    is_proved_safe: Callable[[Node, int, Tensor, int], bool] = _never
    """The validator's answer for a given distance. It shares no arithmetic with `safe_offset`."""


@dataclass(frozen=True, slots=True, eq=False)
class Library:
    """Kernels that take the place of some of TFLM's reference kernels."""

    name: str
    operators: Collection[Op] | None = None
    """Those that it has kernels for, or None for all. The reference kernels run the others."""
    variant: str = ""
    """Which of its implementations the chip gets, such as "helium"."""
    version: str = ""
    rules: tuple[Changes, ...] = ()
    """Where its allocations differ from the reference kernels'. Later tables win."""
    defects: tuple[Defect, ...] = ()
    lifts: frozenset[str] = frozenset()
    """The names of the reference kernels' defects that its quantised kernels do not have."""
    aliasing: Aliasing = Aliasing()
    formulas: Formulas | None = None
    """Its kernels' instructions. Without them, the reference kernels' are a guess."""
    cycles: CycleFormula | None = None
    """A formula for cycles, for a library whose instructions were not counted."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.name, self.version, self.variant)))
