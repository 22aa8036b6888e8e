"""The constants and functions of a C file. Each is defined once, and only if something uses it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from textwrap import indent
from typing import Any

import jinja2

from microtwin.codegen.text import c_type, literal, number_list
from microtwin.schema import Array

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_REPEAT = re.compile(r"\.rept (\d+)(.*?)\.endr", re.DOTALL)
_WORD = re.compile(r"[A-Za-z_]\w*")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("microtwin.codegen"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(literal=literal, c_type=c_type)
    return environment


def render(template: str, /, **values: Any) -> str:
    """Render `templates/TEMPLATE.jinja`. Users' text must have been made safe for C."""
    return _environment().get_template(f"{template}.jinja").render(values)


def words(code: str) -> set[str]:
    """Return the identifiers in C code, without those in its comments."""
    return set(_WORD.findall(_COMMENT.sub("", code)))


def count_tokens(*code: str) -> int:
    """Return the names and numbers in C code, as a measure of its size."""
    text = _REPEAT.sub(lambda match: match[2] * int(match[1]), _COMMENT.sub("", "\n".join(code)))
    return len(re.findall(r"\w+", text))


@dataclass(frozen=True, eq=False)
class Definition:
    """A constant array if it has `values`, and otherwise a function."""

    name: str
    code: str
    values: Array | None = None
    alignment: int = 0

    def text(self) -> str:
        if self.values is None:
            return self.code
        aligned = f"ALIGNED({self.alignment}) " if self.alignment else ""
        array = f"{c_type(self.values.dtype)} {self.name}[{max(self.values.size, 1)}]"
        return f"{aligned}static const {array} = {{\n{number_list(self.values)}}};\n"


class Source:
    def __init__(self) -> None:
        self._definitions: dict[str, Definition] = {}
        self._names: dict[Hashable, str] = {}
        self._stems: Counter[str] = Counter()
        self.errors: dict[str, int] = {}
        """The message of each way in which a run can fail, with its status."""

    def _name(self, key: Hashable, stem: str) -> str:
        if key not in self._names:
            self._stems[stem] += 1
            count = self._stems[stem]
            self._names[key] = f"{stem}_{count}" if count > 1 else stem
        return self._names[key]

    def constant(self, stem: str, values: Array, alignment: int = 0) -> str:
        """Return the name of an array in flash. An alignment beyond the type's needs GNU C."""
        name = self._name((values.dtype, values.tobytes(), alignment), stem)
        self._definitions.setdefault(name, Definition(name, "", values, alignment))
        return name

    def function(self, stem: str, head: str, parameters: Sequence[str], body: str) -> str:
        """Return the name of a function. A comment at the top of its body goes above it."""
        name = self._name((head, *parameters, body), stem)
        if name not in self._definitions:
            note = _COMMENT.match(body)
            statements = body[note.end() if note else 0 :].strip("\n")
            opening = f"{head} {name}("
            separator = (
                ", " if len(opening + ", ".join(parameters)) < 96 else f",\n{'':{len(opening)}}"
            )
            code = f"{opening}{separator.join(parameters) or 'void'}) {{\n"
            code += f"{indent(statements, '  ')}\n}}\n"
            self._definitions[name] = Definition(name, f"{note[0]}\n{code}" if note else code)
        return name

    def helper(self, name: str) -> str:
        """Define the function of `templates/helpers/NAME.c.jinja`, and return its name."""
        if name not in self._definitions:
            self._definitions[name] = Definition(name, render(f"helpers/{name}.c", source=self))
        return name

    def used_by(self, code: Iterable[str]) -> list[Definition]:
        """Return what the code refers to, directly or not, each after what it refers to."""
        used = words("\n".join(code))
        for definition in reversed(self._definitions.values()):
            if definition.name in used:
                used |= words(definition.code)
        return [definition for name, definition in self._definitions.items() if name in used]
