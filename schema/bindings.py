"""What the generated builders of `tflite` and `circle-schema` say about the tables they write.

Importing either package takes 60 ms, so only writing does.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGES = {"tflite": "tflite", "circle": "circle_schema.v0_10.circle"}
_SCALAR_CODES = {
    "Bool": "?", "Int8": "b", "Uint8": "B", "Int16": "h", "Uint16": "H", "Int32": "i",
    "Uint32": "I", "Int64": "q", "Uint64": "Q", "Float32": "f", "Float64": "d",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    """The field's name in the schema's snake case."""
    slot: int
    add: Callable[[Any, Any], None]
    """The generated function that puts a value into the builder's open table."""
    code: str | None
    """A scalar's `struct` code; None for a reference."""
    default: float
    item_size: int | None
    """The size of a vector's items; None for any other field."""


@cache
def table_fields(format: str, table: str) -> Mapping[str, Field]:
    generated = vars(_module(format, table))
    fields = {}
    for function, add in generated.items():
        if name := re.fullmatch(f"{table}Add(.+)", function):
            method, (slot, _, default) = _builder_call(add)
            start = generated.get(f"{table}Start{name[1]}Vector")
            field = Field(
                name=re.sub("(?<=.)(?=[A-Z])", "_", name[1]).lower(),
                slot=slot,
                add=add,
                code=_SCALAR_CODES.get(method.removeprefix("Prepend").removesuffix("Slot")),
                default=default,
                item_size=_builder_call(start)[1][0] if start else None,
            )
            fields[field.name] = field
    return fields


@cache
def members(format: str, enumeration: str) -> Mapping[int, str]:
    """Return an enumeration's names by value. Those of a union name its tables."""
    generated = vars(getattr(_module(format, enumeration), enumeration))
    return {value: name for name, value in generated.items() if isinstance(value, int)}


def _module(format: str, name: str) -> ModuleType:
    return import_module(f"{_PACKAGES[format]}.{name}")


def _builder_call(function: Callable[[Any, int], Any]) -> tuple[str, tuple[Any, ...]]:
    """Return the one method that a generated function calls on its builder, and the arguments."""
    calls = []

    class Listener:
        def __getattr__(self, method: str) -> Callable[..., None]:
            return lambda *arguments: calls.append((method, arguments))

    function(Listener(), 0)
    return calls[0]
