"""Functions in Arm assembly. They are naked, so that no compiler flag changes them."""

import re
from typing import Any

from microtwin.codegen.layer import Layer
from microtwin.codegen.source import render

_REGISTERS = (*(f"r{number}" for number in range(13)), "lr")
_LINE = re.compile(r"\s*(\w+:)?\s*(.*?)\s*(/\*.*\*/)?")


def assembly(layer: Layer, template: str, parameters: str, registers: str, **options: Any) -> str:
    """Define the function of `templates/TEMPLATE.s.jinja`, and return its name.

    `registers` names r0 to r12 and lr, in that order. The template starts with a comment on the
    function, and may use every register. It must leave the stack pointer as it was.
    """
    note, end, body = render(f"{template}.s", **options).partition("*/\n")
    names = registers.split()
    lines = [
        *_packed([f"{name} .req {r}" for name, r in zip(names, _REGISTERS, strict=False)]),
        "push {r4-r11, lr}",
        *filter(str.strip, body.splitlines()),
        "pop {r4-r11, pc}",
        *_packed([f".unreq {name}" for name in names]),
    ]
    quoted = "\n".join(f"  {_quoted(line)}" for line in lines)
    return layer.source.function(
        template.rpartition("/")[2],
        "NAKED void",
        parameters.split(", "),
        f"{note}{end}__asm__(\n{quoted});",
    )


def _packed(statements: list[str]) -> list[str]:
    return ["; ".join(statements[start : start + 5]) for start in range(0, len(statements), 5)]


def _quoted(line: str) -> str:
    """Return a line as a string of C, with its comment beside it."""
    match = _LINE.fullmatch(line)
    assert match
    label, instruction, note = match.groups("")
    text = f'"{label:3}{instruction}'.rstrip() + '\\n"' if label or instruction else ""
    return f"{text} {note}".strip()
