"""What the declaration of a C array says about the array that a compiler makes of it."""

import re
from dataclasses import dataclass

_LOOK_BACK_BYTES = 400
_DIRECTIVE = re.compile(r"#(?!\s*+pragma\b[^\n]*?(?i:align))[^\n]*+")
_ATTRIBUTES = re.compile(r"\[\[[^\[\]]*+\]\]|\([^()]*+\)|#[^\n]*+")
_SUBSCRIPTED = re.compile(r"\b([A-Za-z_]\w*+)\s*+\[[^\]]*+")
_WORD = re.compile(r"\b[A-Za-z_]\w*+")
_ALIGNMENT = re.compile(r"(?i:align)\w*+\s*+[(=]\s*+(?:[A-Za-z_]\w*+\s*+,\s*+)?([0-9]{1,6})\b")
_SIZED_TYPE = re.compile(r"(u?)(?:int|(?<=u))(8|16|32|64)(?:_t)?", re.IGNORECASE)
# The first that a declaration has counts. The widths are those of a 32-bit microcontroller.
_PLAIN_TYPES = {
    **{"float": "float32", "double": "float64", "byte": "uint8", "char": "int8"},
    **{"short": "int16", "long": "int32", "int": "int32", "unsigned": "int32"},
}
_MACROS_THAT_DO_NOT_ALIGN = {"PROGMEM", "DRAM_ATTR", "ICACHE_RODATA_ATTR"}


@dataclass(frozen=True, slots=True)
class CDeclaration:
    """How the C array that held a model was declared."""

    name: str
    element_type: str | None
    """Such as "uint8". None for a type that is defined elsewhere."""
    is_const: bool
    alignment: int | None
    """The bytes that it is sure to be aligned to. None if a macro or an expression may set them."""
    written_bytes: int = 1
    """How many of the model's bytes each element was written with."""

    @property
    def holds_its_bytes(self) -> bool:
        """Whether the type is as wide as each element was written; if not, it is not a model."""
        return not self.element_type or _width(self.element_type) == self.written_bytes


def declaration_before(code: bytes, brace: int) -> CDeclaration:
    """Parse the declaration before an array's brace, in code without comments or strings."""
    text = code[max(brace - _LOOK_BACK_BYTES, 0) : brace].decode("latin-1")
    whole = bare = re.split("[;}]", _DIRECTIVE.sub(" ", text))[-1]
    for _ in range(3):  # As deep as __attribute__((aligned(8))) nests.
        bare = _ATTRIBUTES.sub(" ", bare)
    name = _name(bare)
    words = [word for word in _WORD.findall(re.sub(r"\[[^\]]*+\]", " ", bare)) if word != name]
    element_type = _element_type(words)
    macros = {word for word in words if word.isupper()} - _MACROS_THAT_DO_NOT_ALIGN
    alignment = _width(element_type) if element_type else 1
    if stated := _ALIGNMENT.findall(whole):
        alignment = max(alignment, *map(int, stated))
    is_known = stated or not (macros or "align" in whole.replace(name, "").lower())
    is_const = any(word.lower() in ("const", "constexpr") for word in words)
    return CDeclaration(name, element_type, is_const, alignment if is_known else None)


def _name(declaration: str) -> str:
    if names := _SUBSCRIPTED.findall(declaration):
        return str(names[-1])
    # A std::array or std::vector, whose name may be followed by a macro.
    words = _WORD.findall(declaration.rpartition(">")[2]) or ["unnamed"]
    return str(next((word for word in reversed(words) if not word.isupper()), words[0]))


def _element_type(words: list[str]) -> str | None:
    if sized := next(filter(None, map(_SIZED_TYPE.fullmatch, words)), None):
        return f"{sized[1].lower()}int{sized[2]}"
    found = next((kind for word, kind in _PLAIN_TYPES.items() if word in words), None)
    found = "int64" if words.count("long") == 2 else found
    return f"u{found}" if "unsigned" in words and found and found.startswith("int") else found


def _width(element_type: str) -> int:
    return int(element_type.lstrip("uintfloa")) // 8
