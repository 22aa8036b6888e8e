"""Finding a model among the arrays of a C or C++ file.

An array is a model if its bytes say so, whatever its type, attributes or declared size. Every
pattern here takes linear time.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from microtwin.schema.c_declaration import CDeclaration, declaration_before
from microtwin.schema.choice import choose_model
from microtwin.schema.errors import Location, ModelError
from microtwin.schema.reader import FORMATS
from microtwin.schema.text import UTF_16_MARKS

# Literals go with the comments, since each may hold what would open the other.
_NOT_CODE = re.compile(
    rb"""//[^\r\n]*+ | /\*.*?(?:\*/|\Z) | "(?:[^"\\\n]|\\.)*+"? | '\\?.' | \\\r?\n""",
    re.DOTALL | re.VERBOSE,
)
_FIRST_EIGHT = re.compile(rb"\{((?:[^{},]*+,){0,7}+[^{},]*+)")
_INTEGER = re.compile(
    rb"\s*+(?:\([\w\s:]*+\)\s*+)?([-+]?)\s*+"
    rb"(?:(0x[0-9a-f]{1,16}|0b[01]{1,32}|[1-9][0-9]{0,19})|(0[0-7]{0,22}))[ul]{0,3}\s*+",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(
    b"|".join(
        rb"\s*+,\s*+".join(rb"\b(?:0x%x|%d)\b" % (byte, byte) for byte in identifier)
        for identifier in FORMATS
    ),
    re.IGNORECASE,
)
_ELEMENT_BYTES = (1, 2, 4, 8)
_CHUNK_BYTES = 1 << 20
_MOST_MODELS = 1000


class _Elements(dict[bytes, bytes]):
    """The little-endian bytes of each spelling, parsed once; empty if it does not fit."""

    def __init__(self, width: int) -> None:
        self._width = width

    def __missing__(self, text: bytes) -> bytes:
        value, span = parse_integer(text), 1 << 8 * self._width
        fits = value is not None and -span // 2 <= value < span
        self[text] = ((value or 0) % span).to_bytes(self._width, "little") if fits else b""
        return self[text]


def parse_integer(text: bytes) -> int | None:
    if not (match := _INTEGER.fullmatch(text)):
        return None
    sign, number, octal = match.groups()
    return int(sign + number, 0) if number else int(sign + octal, 8)


def array_code(text: bytes) -> bytes:
    """Return C source without comments and strings. A bare list, as from `xxd -i`, gets braces."""
    if text.startswith(UTF_16_MARKS):  # In the other encodings, the code itself is ASCII.
        text = text.decode("utf-16", errors="replace").encode()
    code = _NOT_CODE.sub(b" ", text.removeprefix(b"\xef\xbb\xbf"))
    return code if b"{" in code else b"{%s}" % code


def read_c_array(
    text: bytes, choice: str | None, where: Location
) -> tuple[bytes, CDeclaration | None] | None:
    """Return the chosen model's bytes and its declaration, or None if no array is a model."""
    code = array_code(text)
    arrays = list(islice(_model_arrays(code), _MOST_MODELS + 1))
    if len(arrays) > _MOST_MODELS:
        raise ModelError(f"holds more than {_MOST_MODELS:,} models", where)
    if not arrays:
        _refuse_late_start(code, where)
        return None
    brace, declaration = arrays[choose_model([found.name for _, found in arrays], choice, where)]
    is_declared = code[:brace].strip(b"{ \t\r\n")
    return _bytes_of(declaration, code, brace, where), declaration if is_declared else None


def _model_arrays(code: bytes) -> Iterator[tuple[int, CDeclaration]]:
    """Yield the position of the opening brace and the declaration of each array that is a model."""
    spellings = {width: _Elements(width) for width in _ELEMENT_BYTES}
    for match in _FIRST_EIGHT.finditer(code):
        texts = match[1].split(b",")
        for width, elements in spellings.items():
            if b"".join(elements[text] for text in texts[4 // width : 8 // width])[-4:] in FORMATS:
                declaration = declaration_before(code, match.start())
                yield match.start(), replace(declaration, written_bytes=width)
                break


def _refuse_late_start(code: bytes, where: Location) -> None:
    if not (match := _IDENTIFIER.search(code)) or (brace := code.rfind(b"{", 0, match.start())) < 0:
        return
    name, start = declaration_before(code, brace).name, code.count(b",", brace, match.start()) - 4
    if start > 0:
        raise ModelError(
            f"the model starts at element {start:,} of {name}, not at 0",
            where,
            "Something was put before it. Make the array again, from the .tflite file itself",
        )


def _bytes_of(array: CDeclaration, code: bytes, brace: int, where: Location) -> bytes:
    end = code.find(b"}", brace)
    if end < 0:
        message = f"is truncated: the array {array.name} has no closing brace"
        raise ModelError(message, where, "Download or export it again")
    body, width = code[brace + 1 : end].rstrip().removesuffix(b","), array.written_bytes
    data, start = bytearray(), 0
    while start <= len(body):
        comma = body.find(b",", start + _CHUNK_BYTES)
        stop = len(body) if comma < 0 else comma
        elements, texts = _Elements(width), body[start:stop].split(b",")
        values = list(map(elements.__getitem__, texts))
        if b"" in elements.values():
            index = values.index(b"")
            shown = texts[index].strip()[:40].decode(errors="replace")
            wanted = "a byte" if width == 1 else f"a word of {width} bytes"
            element = f"element {len(data) // width + index:,} of {array.name}"
            raise ModelError(f"{element} is {shown!r}, not {wanted}", where)
        data += b"".join(values)
        start = stop + 1
    return bytes(data)
