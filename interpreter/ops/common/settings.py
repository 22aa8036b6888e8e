"""The numeric options of TFLM's custom operators, checked."""

from math import isfinite

from microtwin.interpreter.core import Cause, Node
from microtwin.interpreter.core.fixed_point import INT32_MAX


class Settings:
    def __init__(self, node: Node, positional: str = "") -> None:
        """Decode the options. TFLM finds the `positional` ones by their place in the sorted map."""
        self._node = node
        self._values = node.attributes
        expected, found = positional.split(), sorted(self._values)
        if found and found[: len(expected)] != expected:
            message = f"has the options {found[:16]}, but TFLM reads them by position as {expected}"
            node.tflm_misbehaves("positional-options", message, fix="Store exactly those options")

    def real(self, name: str, default: float | None = None) -> float:
        value = self._values.get(name, default)
        if not isinstance(value, int | float) or not isfinite(value):
            raise self._node.error(f"needs a number as its option {name}", cause=Cause.OPTIONS)
        return value

    def integer(
        self, name: str, low: int = 0, high: int = INT32_MAX, default: int | None = None
    ) -> int:
        value = int(self.real(name, default))
        if not low <= value <= high:
            message = f"has the option {name} = {value}, but needs {low} to {high}"
            raise self._node.error(message, cause=Cause.OPTIONS)
        return value

    def shift(self, name: str) -> int:
        return self.integer(name, 0, 31)

    def flag(self, name: str) -> bool:
        return bool(self.real(name, default=False))
