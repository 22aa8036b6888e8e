"""Arm's CMSIS-NN as TFLM calls it, compiled with GCC for speed."""

from collections.abc import Collection
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

from microtwin.devices.cmsis_nn import history
from microtwin.devices.cmsis_nn.defects import DEFECTS, HELIUM_DEFECTS
from microtwin.devices.cmsis_nn.instructions import cmsis_nn_work
from microtwin.devices.cmsis_nn.kernels import RULES, VARIANT_RULES, Variant
from microtwin.devices.cmsis_nn.overlap import aliasing
from microtwin.devices.library import Library
from microtwin.devices.reference.history import MEASURED_TFLM, defects_on, rules_on
from microtwin.devices.rules import Operators, operator_names
from microtwin.devices.work import Formulas

_COEFFICIENTS = Path(__file__).with_name("instructions.json")


def cmsis_nn(
    variant: Variant, day: date = MEASURED_TFLM.day, left_out: Collection[str] = ()
) -> Library:
    """Return CMSIS-NN under the TFLM of `day`. The operators `left_out` do not use it."""
    wrapped = (op for op, since in history.WRAPPED_SINCE.items() if since <= day)
    used = [op for op in wrapped if op.name not in left_out]

    def among_used(operators: Operators) -> Operators:
        return tuple(op for op in used if op.name in operator_names(operators))

    rules = (RULES, VARIANT_RULES[variant], *rules_on(day, history.former_rules(variant)))
    lasting = (*DEFECTS, *(HELIUM_DEFECTS if variant == "helium" else ()))
    begun = (defect for defect in lasting if history.INTRODUCED.get(defect.name, day) <= day)
    defects = (*defects_on(day, history.LIMITS), *begun)
    return Library(
        "cmsis-nn",
        used,
        variant,
        "4ab83cc3" if day == MEASURED_TFLM.day else "",
        rules=tuple({among_used(key): change} for layer in rules for key, change in layer.items()),
        defects=tuple(replace(d, operators=among_used(d.operators)) for d in defects),
        lifts=frozenset(name for name, since in history.LIFTED_SINCE.items() if since <= day),
        aliasing=aliasing(variant),
        formulas=Formulas(partial(cmsis_nn_work, variant), _COEFFICIENTS),
    )
