"""TFLM's reference kernels, which run whatever another library leaves out."""

from pathlib import Path

from microtwin.devices.library import Aliasing, Library
from microtwin.devices.reference import access_order
from microtwin.devices.reference.allocations import RULES
from microtwin.devices.reference.overlap import safe_offset
from microtwin.devices.work import Formulas, Work
from microtwin.interpreter import Node


def _work(node: Node) -> Work:
    from microtwin.devices.reference.instructions import reference_work  # Few commands count.

    return reference_work(node)


REFERENCE_FORMULAS = Formulas(_work, Path(__file__).with_name("instructions.json"))
REFERENCE = Library(
    "reference",
    rules=(RULES,),
    aliasing=Aliasing(
        access_order.is_same_address_safe,
        access_order.copies_onto_itself,
        safe_offset,
        access_order.is_proved_safe,
    ),
    formulas=REFERENCE_FORMULAS,
)
