"""The operand types that an operator accepts, written as rows such as "int8, int8|int4 -> int8".

An operand is `any` or alternatives joined by `|`. With `?` it may be absent. The last on each side
may end in `...` to repeat: `T...` is one or more and `T?...` is any number.
"""

from functools import cache, lru_cache

OperandTypes = tuple[str | None, ...]


def each(row: str, types: str) -> list[str]:
    """One row for each of the space-separated types, with it in the place of `T`."""
    return [row.replace("T", name) for name in types.split()]


@cache
def _parse(side: str) -> tuple[tuple[frozenset[str | None], ...], bool]:
    operands: list[frozenset[str | None]] = []
    for word in side.removesuffix("...").replace(",", " ").split():
        absent = [None] if word.endswith("?") else []
        operands.append(frozenset([*word.removesuffix("?").split("|"), *absent]))
    return tuple(operands), side.endswith("...")


def _side_matches(side: str, found: OperandTypes) -> bool:
    operands, repeats = _parse(side.strip())
    allowed = operands + (operands[-1] if repeats else frozenset([None]),) * (
        len(found) - len(operands)
    )
    padded = found + (None,) * (len(allowed) - len(found))
    return all(
        name in choices or (name is not None and "any" in choices)
        for name, choices in zip(padded, allowed, strict=True)
    )


def matches(row: str, inputs: OperandTypes, outputs: OperandTypes) -> bool:
    left, _, right = row.partition("->")
    return _side_matches(left, inputs) and _side_matches(right, outputs)


@lru_cache(maxsize=4096)
def any_matches(rows: tuple[str, ...], inputs: OperandTypes, outputs: OperandTypes) -> bool:
    return any(matches(row, inputs, outputs) for row in rows)


def describe(inputs: OperandTypes, outputs: OperandTypes) -> str:
    left, right = (
        ", ".join(name or "-" for name in side) or "nothing" for side in (inputs, outputs)
    )
    return f"{left} -> {right}"
