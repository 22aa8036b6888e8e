"""Estimates of a compiled model's instructions, code and stack, from fits to emulated cores.

Each is a sum of counts times coefficients. `bench/fitting/compiled.py` fits those in costs.json.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from microtwin.codegen.layer import Layer
from microtwin.codegen.program import Program
from microtwin.codegen.source import count_tokens, words

_MEASURED_AS = {
    "cortex-m0plus": "m0", "cortex-m3": "rv32", "cortex-m4": "m4", "cortex-m7": "m4",
    "cortex-m33": "m4", "cortex-m55": "m55", "cortex-m85": "m55", "risc-v": "rv32",
}  # fmt: skip
_MEASURED = "cortex-m0plus", "cortex-m4", "cortex-m55", "risc-v"


@dataclass(frozen=True, slots=True)
class CompiledCost:
    code: int
    """The flash for functions, with what they need of the C library."""
    flash: int
    """The code and the constants."""
    stack: int
    layers: tuple[int, ...]
    """The instructions of each of the program's layers in one run."""
    basis: str

    @property
    def instructions(self) -> int:
        return sum(self.layers)


@cache
def _coefficients() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return table


def work_counts(layer: Layer) -> dict[str, float]:
    """Return what a layer's instructions grow with. A name with a space is common to kernels."""
    counts = defaultdict[str, float](float, iteration=1, statement=count_tokens(*layer.lines))
    for call in layer.calls:
        for name, amount in {"call": call.repeats, **call.work}.items():
            counts[name if " " in name else f"{call.template}:{name}"] += amount
    return {name: amount * layer.loop.iterations for name, amount in counts.items()}


def code_counts(program: Program) -> dict[str, Counter[str]]:
    """Return what the size of each kernel grows with, and likewise that of the "other"
    functions and of the "library" routines that they call."""
    templates = {call.function: call.template for x in program.layers for call in x.calls}
    counts, used = {"other": Counter(program=1, layer=len(program.layers))}, set[str]()
    functions = [d for d in program.definitions if d.values is None]
    helpers = {d.name for d in functions if "inline" in words(d.code)}
    for function in functions:
        names = words(function.code)
        kind = "assembly" if "NAKED" in names else templates.get(function.name, "other")
        own = counts.setdefault(kind if kind == "other" else function.name, Counter())
        own.update({f"{kind}:function": 1, f"{kind}:token": count_tokens(function.code)})
        for helper in helpers & names - {function.name}:
            own[f"inlined {helper}"] += function.code.count(f"{helper}(")
        used |= names
    work = {kind for layer in program.layers for call in layer.calls for kind in call.work}
    needs = used & _LIBRARY | {need for kind in work for need in _ROUTINES.get(kind, "").split()}
    return counts | {"library": Counter(f"library {need}" for need in needs)}


_LIBRARY = {
    *("rescale_double", "rescale_wide", "double", "memcpy", "memset", "memmove"),
    *("expf", "expm1f", "logf", "tanhf", "sqrtf", "sinf", "cosf", "powf", "erfcf"),
    *("exp", "log", "tanh", "sqrt", "pow"),
}
"""The words that make a linker add routines of the C library or the compiler's."""
_ROUTINES = {
    "float_product": "float_add float_multiply",
    "float_output": "float_compare",
    "float32_element": "float_add",
    "float32_total": "float_add float_divide",
    "float operation": "float_convert",
    "float multiply": "float_multiply",
    "float divide": "float_divide",
    "float function": "float_add float_multiply float_divide",
    "double_output": "int64_round",
    "int64 operation": "int64_shift",
    "int64 multiply": "int64_multiply",
}
"""The compiler's routines that each kind of work needs on a core with no instruction for it."""


def estimate_cost(program: Program, core: str | None) -> CompiledCost:
    """Estimate what the program takes on a core such as "cortex-m4", built by GCC at -O2."""
    table = _coefficients()[_MEASURED_AS.get(core or "cortex-m4", "rv32")]

    def total(counts: Mapping[str, float], part: str) -> int:
        known = table[part]
        pairs = ((known.get(k, known.get(k.partition(":")[2], 0)), n) for k, n in counts.items())
        return round(sum(coefficient * amount for coefficient, amount in pairs))

    code = sum(total(counts, "code") for counts in code_counts(program).values())
    stacks = table["stack"]
    kernels = {call.template for layer in program.layers for call in layer.calls}
    stack = max(stacks.get(kernel, stacks["other"]) for kernel in kernels or ["other"])
    is_measured = core is None or core in _MEASURED
    return CompiledCost(
        code,
        code + program.constant_bytes,
        stack,
        tuple(total(work_counts(layer), "instructions") for layer in program.layers),
        "from formulas fitted on an emulator, for GCC 12 at -O2"
        if is_measured
        else f"an estimate from another core, since no {core} was emulated",
    )
