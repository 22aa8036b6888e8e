"""Files of class names."""

import json
import re
import unicodedata
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from microtwin.schema import InputError, Location
from microtwin.tools.inputs.delimited import NO_SEPARATOR, is_number, parse_numbers, split_cells
from microtwin.tools.inputs.sources import text_lines
from microtwin.tools.io.files import PathLike

_HEADING = re.compile(
    r"#.*|(class[ _]|display[ _])?names?|labels?|class(es)?|category|target|truth", re.IGNORECASE
)
_NUMBERINGS = (
    re.compile(r'"?(?P<number>[0-9]{1,9})"?(?:\s*[,;:\t]\s*|\.\s+|(?P<space> +))(?P<name>\S.*)'),
    re.compile(r'(?P<name>.*?[^,;:\s])\s*[,;:\t]\s*"?(?P<number>[0-9]{1,9})"?'),
)
_LONGEST_LINE = 1000
_LEAST_DISTINCT = 0.8


def read_labels(path: PathLike, classes: int) -> list[str]:
    """A model's class names: one a line, numbered or not, all on one line, or in JSON."""
    stripped = [unicodedata.normalize("NFC", line.strip()) for line in text_lines(Path(path))]
    stripped = [line for line in stripped if not line.startswith("```")]
    lines = [kept for line in stripped if (kept := line.rstrip(",;\t "))]
    names = _in_json("".join(stripped)) or _in_columns(lines, classes) or _numbered(lines, classes)
    if not names and any(line.startswith(("{", '["', "['")) or line == "[" for line in lines):
        raise InputError("is no valid JSON list of names", Location(str(path)))
    names = names or _listed(lines, classes)
    if len(names) != classes:
        raise InputError(
            f"names {len(names):,} classes, but the model has {classes:,}",
            Location(str(path)),
            "Give one name a line, in the order of the model's scores, and no title",
        )
    return names


def _in_json(text: str) -> list[str] | None:
    """A list, or an object from numbers to names or back. Python prints them with other quotes."""
    for spelling in (text, text.replace("'", '"')):
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            found = json.loads(spelling)
            if isinstance(found, dict):
                if all(isinstance(value, int) for value in found.values()):
                    found = {str(number): name for name, number in found.items()}
                first = int("0" not in found)
                found = [found[str(first + index)] for index in range(len(found))]
            if isinstance(found, list) and all(isinstance(n, str | int | float) for n in found):
                return list(map(str, found))
    return None


def _in_columns(lines: list[str], classes: int) -> list[str] | None:
    """The column of a table that its heading calls the name, in the order of any numbers."""
    for mark in ";\t," if len(lines) > classes else ():
        headings, *rows = (split_cells(line, mark) for line in lines[-classes - 1 :])
        columns = list(zip_longest(*rows, fillvalue=""))
        if len(headings) < 2 or len(columns) != len(headings):
            continue
        numbers = [parse_numbers(column) for column in columns]
        orders = [
            n for n in numbers if n.min() in (0, 1) and sorted(n - n.min()) == [*range(classes)]
        ]
        named = [
            column
            for heading, column in zip(headings, columns, strict=True)
            if _HEADING.fullmatch(heading) and all(column) and not all(map(is_number, column))
        ]
        if named and (orders or np.isnan(numbers).all()):
            return [named[0][row] for row in (np.argsort(orders[0]) if orders else range(classes))]
    return None


def _numbered(lines: list[str], classes: int) -> list[str] | None:
    """Lines such as "0 cat" or "cat,0", in any order, counted from 0 or 1, below any headings."""
    for pattern in _NUMBERINGS:
        matches = [pattern.fullmatch(line[:_LONGEST_LINE]) for line in lines]
        found = [match.groupdict() for match in matches[-classes:] if match]
        names = {int(line["number"]): _unquoted(line["name"]) for line in found}
        first = min(names, default=0)
        if first > 1 or sorted(names) != list(range(first, first + classes)):
            continue
        more_above = any(match and int(match["number"]) <= classes for match in matches[:-classes])
        # In "1 euro" and "2 euro" the number is what tells the names apart.
        are_amounts = found[0].get("space") and len({*names.values()}) < _LEAST_DISTINCT * classes
        if not more_above and not are_amounts:
            return [names[number] for number in sorted(names)]
    return None


def _listed(lines: list[str], classes: int) -> list[str]:
    """A heading counts as one only if there are more lines than classes."""
    if len(lines) == 1 and classes > 1:
        splits = [split_cells(lines[0].strip("[]"), mark) for mark in ",;\t "]
        return max(splits, key=lambda names: len(names) == classes)
    names, extra = list(map(_unquoted, lines)), len(lines) - classes
    return names[extra:] if extra > 0 and _HEADING.fullmatch(names[extra - 1]) else names


def _unquoted(cell: str) -> str:
    return "".join(split_cells(cell, NO_SEPARATOR)) if cell.endswith('"') else cell
