"""Samples that are kept as C arrays, as firmware's tests keep them."""

import re

import numpy as np

from microtwin.schema import (
    Array,
    InputError,
    Location,
    Tensor,
    array_code,
    declaration_before,
    parse_integer,
)
from microtwin.tools.inputs.arrays import HeldArray, array_stack, raw_stack
from microtwin.tools.inputs.delimited import parse_numbers
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import Stack, expectation
from microtwin.tools.inputs.sources import HeldFile, InputFile, open_file

# Numbers in braces, or rows of them in further braces.
_INITIALIZER = re.compile(rb"\{[{\s]*+[-+.0-9(][^{};]*+(?:\}[},\s]*+\{[{\s]*+[^{};]*+)*+\}")
_ROW = re.compile(rb"\{([^{}]*+)\}")


def c_array_stack(
    file: InputFile, name: str | None, tensor: Tensor, options: InputOptions
) -> Stack:
    """The named array, or the only one whose length suits. Bytes count as a raw file."""
    with open_file(file) as stream:
        code = array_code(stream.read())
    found = [(declaration_before(code, m.start()), m[0]) for m in _INITIALIZER.finditer(code)]
    suiting = [
        (array, _elements(text, Location(f"{file}:{array.name}")))
        for array, text in found
        if name == array.name or (name is None and text.count(b",") + 1 >= tensor.size)
    ]
    if len(suiting) != 1:
        names = [array.name for array, _ in found[:10]]
        message = f"has the arrays of numbers {names}, and {expectation(tensor)}"
        fix = f"Choose one of {tensor.size:,} values as {file}:NAME"
        raise InputError(message, Location(str(file)), fix)
    ((array, texts),) = suiting
    source = f"{file}:{array.name}"
    values = _values(texts, array.element_type, Location(source))
    if values.dtype == np.uint8:
        return raw_stack(HeldFile(source, values.tobytes()), tensor, options)
    if len(values) > tensor.size > 0 and not len(values) % tensor.size:
        values = values.reshape(-1, tensor.size)
    return array_stack(HeldArray(source, values), tensor, options)


def _elements(initializer: bytes, where: Location) -> list[bytes]:
    rows = [row.rstrip().removesuffix(b",").split(b",") for row in _ROW.findall(initializer)]
    if len(set(map(len, rows))) > 1:
        raise InputError("has rows of different lengths", where, "Write out every value")
    return [text.strip() for row in rows for text in row]


def _values(texts: list[bytes], element_type: str | None, where: Location) -> Array:
    whole = list(map(parse_integer, texts))
    plain = (
        t.rstrip(b"fF").decode("latin-1") if n is None else str(n)
        for t, n in zip(texts, whole, strict=True)
    )
    numbers = parse_numbers(list(plain))
    if element_type is None:  # Only the spelling tells.
        is_hex = all(re.fullmatch(rb"0[xX]..", text) for text in texts)
        element_type = "float64" if None in whole else "uint8" if is_hex else "int64"
    dtype, misfits = np.dtype(element_type), np.isnan(numbers)
    if dtype.kind != "f":  # A compiler takes -1 and 0xff alike for either kind of byte.
        span = 2.0 ** min(8 * dtype.itemsize, 53)
        misfits |= (numbers % 1 != 0) | (numbers < -span / 2) | (numbers >= span)
    if misfits.any():
        shown = texts[index := int(misfits.argmax())][:40].decode(errors="replace")
        raise InputError(f"element {index:,} is {shown!r}, which is no {element_type}", where)
    return numbers if dtype.kind == "f" else numbers.astype(np.int64).astype(dtype)
