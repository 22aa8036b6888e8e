"""A custom operator's options, which by convention are a FlexBuffer map."""

import struct
from typing import Any

from microtwin.schema.errors import Location, ModelError

# What the library raises for damaged bytes.
_DAMAGE = (LookupError, ValueError, TypeError, ArithmeticError, AssertionError, struct.error)
_DEEPEST = 32
_EXPANSION = 16
"""Values may share bytes, so a small buffer can describe an endless one."""


class _Decoder:
    def __init__(self, size: int) -> None:
        self._left = _EXPANSION * size

    def value(self, ref: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise ValueError(f"they nest over {_DEEPEST} deep")
        if ref.IsMap:
            keys, values = self._items(ref.AsMap.Keys), self._items(ref.AsMap.Values)
            pairs = zip(keys, values, strict=True)
            return {self._counted(key.AsKey): self.value(item, depth + 1) for key, item in pairs}
        if ref.IsVector:
            return [self.value(item, depth + 1) for item in self._items(ref.AsVector)]
        if ref.IsTypedVector:
            return [self.value(item, depth + 1) for item in self._items(ref.AsTypedVector)]
        found = ref.Value
        return self._counted(found) if isinstance(found, str | bytes) else found

    def _items(self, vector: Any) -> list[Any]:
        return [vector[index] for index in range(len(self._counted(vector)))]

    def _counted(self, sized: Any) -> Any:
        self._left -= len(sized)
        if self._left < 0:
            raise ValueError("they describe far more than their size can hold")
        return sized


def decode_attributes(data: bytes, where: Location) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    if not data:
        return {}
    try:
        value = _Decoder(len(data)).value(flexbuffers.GetRoot(data))
    except _DAMAGE as error:
        raise ModelError(f"its custom options are not a FlexBuffer ({error})", where) from None
    if not isinstance(value, dict):
        raise ModelError("its custom options are not a FlexBuffer map", where)
    return value
