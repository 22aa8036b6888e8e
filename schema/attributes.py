"""A custom operator's options, which by convention are a FlexBuffer map."""

import struct
from typing import Any

from microtwin.schema.errors import Location, ModelError


def decode_attributes(data: bytes, where: Location) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    if not data:
        return {}
    try:
        value = flexbuffers.Loads(data)
    except (LookupError, ValueError, TypeError, RecursionError, struct.error) as error:
        raise ModelError(f"its custom options are no FlexBuffer ({error})", where) from None
    if not isinstance(value, dict):
        raise ModelError("its custom options are no FlexBuffer map", where)
    return value
