"""Finding a model among the arrays of a C or C++ file.

An array is a model if its bytes say so, whatever its type, attributes or declared size. Every
pattern here takes linear time.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from microtwin.schema.choice import choose_model
from microtwin.schema.errors import Location, ModelError
from microtwin.schema.reader import FORMATS

# Literals go with the comments, since each may hold what would open the other.
_NOT_CODE = re.compile(
    rb"""//[^\r\n]*+ | /\*.*?(?:\*/|\Z) | "(?:[^"\\\n]|\\.)*+"? | '\\?.' | \\\r?\n""",
    re.DOTALL | re.VERBOSE,
)
_FIRST_EIGHT = re.compile(rb"\{(?:[^{},]*+,){4}((?:[^{},]*+,){3}[^{},]*+)")
_INTEGER = re.compile(
    rb"\s*+(?:\([\w\s:]*+\)\s*+)?([-+]?)\s*+"
    rb"(?:(0x[0-9a-f]{1,16}|0b[01]{1,16}|[1-9][0-9]{0,18})|(0[0-7]{0,16}))[ul]{0,3}\s*+",
    re.IGNORECASE,
)
_ATTRIBUTES = re.compile(r"\[\[[^\[\]]*+\]\]|\([^()]*+\)|#[^\n]*+")
_SUBSCRIPTED = re.compile(r"\b([A-Za-z_]\w*+)\s*+\[[^\]]*+")
_WORD = re.compile(r"\b[A-Za-z_]\w*+")
_DECLARATION_BYTES = 400
_CHUNK_BYTES = 1 << 20
_MOST_MODELS = 1000


@dataclass(frozen=True, slots=True)
class _ModelArray:
    name: str
    start: int
    """Just after the opening brace."""


class _Elements(dict[bytes, int]):
    """The byte that each spelling stands for, parsed once; -1 if it is none."""

    def __missing__(self, text: bytes) -> int:
        byte = -1
        if match := _INTEGER.fullmatch(text):
            sign, number, octal = match.groups()
            value = int(sign + number, 0) if number else int(sign + octal, 8)
            byte = value & 0xFF if -128 <= value <= 255 else -1
        self[text] = byte
        return byte


def read_c_array(text: bytes, choice: str | None, where: Location) -> bytes | None:
    """The chosen model's bytes; None if no array is a model."""
    code = _NOT_CODE.sub(b" ", text)
    arrays = []
    for array in _model_arrays(code):
        arrays.append(array)
        if len(arrays) > _MOST_MODELS:
            raise ModelError(f"holds more than {_MOST_MODELS:,} models", where)
    if not arrays:
        return None
    chosen = choose_model([array.name for array in arrays], choice, where)
    return _bytes_of(arrays[chosen], code, where)


def _model_arrays(code: bytes) -> Iterator[_ModelArray]:
    elements, identifiers = _Elements(), [list(identifier) for identifier in FORMATS]
    for match in _FIRST_EIGHT.finditer(code):
        if [elements[text] for text in match[1].split(b",")] in identifiers:
            yield _ModelArray(_name_before(code, match.start()), match.start() + 1)


def _name_before(code: bytes, brace: int) -> str:
    text = code[max(brace - _DECLARATION_BYTES, 0) : brace].decode("latin-1")
    declaration = re.split("[;}]", text)[-1]
    for _ in range(3):  # As deep as __attribute__((aligned(8))) nests.
        declaration = _ATTRIBUTES.sub(" ", declaration)
    if names := _SUBSCRIPTED.findall(declaration):
        return str(names[-1])
    # A std::array or std::vector, whose name may be followed by a macro.
    words = _WORD.findall(declaration.rpartition(">")[2]) or ["unnamed"]
    return str(next((word for word in reversed(words) if not word.isupper()), words[0]))


def _bytes_of(array: _ModelArray, code: bytes, where: Location) -> bytes:
    end = code.find(b"}", array.start)
    if end < 0:
        message = f"is truncated: the array {array.name} has no closing brace"
        raise ModelError(message, where, "Download or export it again")
    body = code[array.start : end].rstrip().removesuffix(b",")
    data, start = bytearray(), 0
    while start <= len(body):
        comma = body.find(b",", start + _CHUNK_BYTES)
        stop = len(body) if comma < 0 else comma
        elements, texts = _Elements(), body[start:stop].split(b",")
        values = list(map(elements.__getitem__, texts))
        if -1 in elements.values():
            index = values.index(-1)
            shown = texts[index].strip()[:40].decode(errors="replace")
            message = f"element {len(data) + index:,} of {array.name} is {shown!r}, not a byte"
            raise ModelError(message, where)
        data.extend(values)
        start = stop + 1
    return bytes(data)
