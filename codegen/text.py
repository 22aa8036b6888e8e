"""Names, strings and numbers as C. Nothing of a user's text can end a comment or a literal."""

import math
import re
from textwrap import indent
from typing import Any

import numpy as np

from microtwin.schema import Array

_BYTES_PER_LINE = 16
_PLAIN = re.compile(r"[^A-Za-z0-9 _.,:;=+\-()\[\]]")
_UNFIT_FOR_COMMENT = re.compile(r"[^ -~]|[*?\\]")
_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}


def identifier(text: str) -> str:
    """Return a name for C. It is only ever used with a suffix, so it may be a keyword."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def comment(text: str) -> str:
    return _UNFIT_FOR_COMMENT.sub("_", text)


def string(text: str) -> str:
    escaped = _PLAIN.sub(lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode()), text)
    return f'"{escaped}"'


def byte_list(data: bytes) -> str:
    """Return the inside of an array's braces. C has no empty arrays, so no data gives one zero."""
    data = data or b"\0"
    rows = (data[start : start + _BYTES_PER_LINE] for start in range(0, len(data), _BYTES_PER_LINE))
    return indent("\n".join(f"0x{row.hex(' ').replace(' ', ', 0x')}," for row in rows), "    ")


def c_type(dtype: np.dtype[Any]) -> str:
    return _TYPES.get(dtype.name, f"{dtype.name}_t")


def literal(value: float, suffix: str = "f") -> str:
    """Return a number exactly. A float is a float32, or a double if the suffix is empty."""
    if not isinstance(value, float | np.floating):
        return {-(2**31): "INT32_MIN", -(2**63): "INT64_MIN"}.get(int(value), str(int(value)))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
    return f"{np.float32(value)!s}f" if suffix else repr(float(value))


def number_list(values: Array) -> str:
    """Return the inside of an array's braces."""
    flat = values.ravel() if values.size else np.zeros(1, values.dtype)
    if flat.dtype.kind == "f":
        words, count = [literal(value, "f" * (flat.itemsize == 4)) for value in flat], 6
    elif flat.itemsize < 4:
        words, count = list(map(str, flat.astype(np.int32).tolist())), 32 // (1 + flat.itemsize)
    else:
        words, count = list(map(literal, flat.tolist())), 7
    lines = (", ".join(words[start : start + count]) for start in range(0, len(words), count))
    return "".join(f"    {line},\n" for line in lines)


def narrowed(values: Array) -> Array:
    """Return integers in the smallest type that holds them, which is never uint32 or uint64."""
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    types = np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64
    return values.astype(
        next(t for t in types if np.iinfo(t).min <= low <= high <= np.iinfo(t).max)
    )


def plus(text: str, number: int) -> str:
    """Return C for a sum, as a person would write it."""
    return f"{text} {'-' if number < 0 else '+'} {abs(number)}" if number else text
