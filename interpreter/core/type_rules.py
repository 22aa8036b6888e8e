"""The operand types that an operator accepts, written as rows such as "int8, int8|int4 -> int8".

An operand is `any` or alternatives joined by `|`. With `?` it may be absent. The last on each side
may end in `...` to repeat: `T...` is one or more and `T?...` is any number.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import zip_longest
from typing import NamedTuple

from microtwin.interpreter.core.traits import Roles

OperandTypes = tuple[str | None, ...]


class Misfit(NamedTuple):
    """An operand whose type a row does not allow. None stands for an absent operand."""

    is_output: bool
    position: int
    found: str | None
    allowed: frozenset[str | None]


def each(row: str, types: str) -> list[str]:
    """Return one row for each of the space-separated types, with it in the place of `T`."""
    return [row.replace("T", name) for name in types.split()]


@cache
def _parse(side: str) -> tuple[tuple[frozenset[str | None], ...], bool]:
    operands: list[frozenset[str | None]] = []
    for word in side.removesuffix("...").replace(",", " ").split():
        absent = [None] if word.endswith("?") else []
        operands.append(frozenset([*word.removesuffix("?").split("|"), *absent]))
    return tuple(operands), side.endswith("...")


def _misfits(row: str, inputs: OperandTypes, outputs: OperandTypes) -> list[Misfit]:
    found = []
    for side, (text, types) in enumerate(zip(row.split("->"), (inputs, outputs), strict=True)):
        operands, repeats = _parse(text.strip())
        spare = operands[-1] if repeats else frozenset([None])
        allowed = operands + (spare,) * (len(types) - len(operands))
        for position, (name, choices) in enumerate(zip_longest(types, allowed)):
            if name not in choices and (name is None or "any" not in choices):
                found.append(Misfit(bool(side), position, name, choices))
    return found


def matches(row: str, inputs: OperandTypes, outputs: OperandTypes) -> bool:
    return not _misfits(row, inputs, outputs)


@lru_cache(maxsize=4096)
def any_matches(rows: tuple[str, ...], inputs: OperandTypes, outputs: OperandTypes) -> bool:
    return any(matches(row, inputs, outputs) for row in rows)


def describe(inputs: OperandTypes, outputs: OperandTypes) -> str:
    sides = (", ".join(name or "-" for name in side) for side in (inputs, outputs))
    return " -> ".join(side or "nothing" for side in sides)


def explain(rows: Sequence[str], inputs: OperandTypes, outputs: OperandTypes, roles: Roles) -> str:
    """Return what must change for the nearest row, such as "the bias is int8; it must be int32"."""
    data = (False, (roles.data or (0,))[0])
    by_row = [_misfits(row, inputs, outputs) for row in rows]
    distances = [(any(misfit[:2] == data for misfit in row), len(row)) for row in by_row]
    firsts = [row[0] for row, far in zip(by_row, distances, strict=True) if far == min(distances)]
    is_output, position, found, _ = firsts[0]
    allowed = {name for misfit in firsts if misfit[:2] == firsts[0][:2] for name in misfit.allowed}
    side, count = ("output", len(outputs)) if is_output else ("input", len(inputs))
    names = {} if is_output else {roles.weights: "the weight tensor", roles.bias: "the bias"}
    numbered = f"the {side}" if count == 1 and not position else f"{side} {position}"
    name = names.get(position, numbered)
    wanted = " or ".join(sorted(filter(None, allowed))).replace("any", "present") or "absent"
    return f"{name} is {found or 'absent'}; it must be {wanted}"
