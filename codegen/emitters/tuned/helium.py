"""How emitters call kernels in Helium assembly, and how those requantise their sums."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from microtwin.codegen.emitters.tuned.assembly import assembly
from microtwin.codegen.layer import Argument, KernelCall, Layer
from microtwin.codegen.rescaling import Sums
from microtwin.interpreter.core.primitives import (
    INT32_MAX,
)
from microtwin.schema import Array

CHANNELS = 8
"""Those that are made together: two vectors of sums narrow to one."""


def call(
    layer: Layer,
    template: str,
    registers: str,
    arguments: Mapping[str, Argument | int],
    work: Mapping[str, float],
    **options: Any,
) -> None:
    """Call the kernel of `templates/helium/TEMPLATE.s.jinja`, as `Layer.call` does one in C.

    The first four arguments arrive in r0 to r3, and `registers` names the rest up to r10. The ints
    are immediates or, if the target is small, an array that the register `shape` points to.
    """
    passed = {k: v for k, v in arguments.items() if isinstance(v, Argument)}
    numbers = {k: int(v) for k, v in arguments.items() if not isinstance(v, Argument)}
    names = [*list(passed)[:4], *registers.split()]
    names += [f"unused{number}" for number in range(len(names), 11)]
    if is_shared := options.setdefault("is_shared", layer.target.small):
        passed["shape"] = layer.constant("shape", np.array(list(numbers.values())).astype(np.int32))
    function = assembly(
        layer,
        f"helium/{template}",
        ", ".join(f"{v.type}{' ' * (v.type[-1] != '*')}{name}" for name, v in passed.items()),
        " ".join([*names, "shape" if is_shared else "zero_point", "spare", "count"]),
        numbers=numbers,
        passed=list(passed),
        **options,
    )
    layer.invoke(KernelCall(function, f"helium/{template}", work), passed.values())


def pointer(argument: Argument, offset: int | str = 0) -> Argument:
    """Return it without its type, so that layers of any type share a kernel."""
    qualifier = "const " * argument.type.startswith("const")
    return Argument(f"{qualifier}void *", (argument + offset).text)


@dataclass(frozen=True, eq=False)
class VectorEnding:
    """Requantises vectors of sums: shift left, multiply, and shift right with rounding."""

    sums: Sums
    left: Array
    options: dict[str, Any]

    @property
    def numbers(self) -> dict[str, int]:
        stage = self.sums.stage
        return {"zero_point": stage.zero_point, "low": int(stage.low), "high": int(stage.high)}

    @property
    def kind(self) -> str:
        return "signed_vector" if self.options["signs"] else "vector"

    def constants(self, channels: Array) -> Array:
        """Return the words that rescale up to four channels. Four shifts share a word."""
        lanes, multiplier = np.resize(channels, 4), self.sums.multiplier
        left, right = (
            x[lanes].astype(np.int8).view("<i4") for x in (self.left, multiplier.shift - self.left)
        )
        words = [left] if self.options["shifts_left"] else []
        return np.concatenate([*words, multiplier.mantissa[lanes], right])


def vector_ending(sums: Sums, layer: Layer) -> VectorEnding | None:
    multiplier, stage = sums.multiplier, sums.stage
    is_single = multiplier.rounding == "single"
    left = np.maximum(multiplier.shift + is_single, 0)
    may_wrap = (np.maximum(sums.high, -sums.low) > INT32_MAX >> left).any()
    size = layer.output.dtype.itemsize
    if multiplier.rounding == "wide" or (is_single and may_wrap) or (size > 1 and stage.zero_point):
        return None
    if multiplier.mantissa.min() < 0 or abs(multiplier.shift).max() > 31:
        return None
    # A negative product's tie goes down, but only in lanes that shift to the right.
    signs = "some" if multiplier.shift.max() >= 0 or layer.target.small else "all"
    has_signs = not is_single and (stage.keeps_negatives or layer.target.small)
    options = {"shifts_left": left.any(), "is_single": is_single, "signs": signs * has_signs}
    return VectorEnding(sums, left, options | {"output_bytes": size})
