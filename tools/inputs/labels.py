"""Files of class names."""

import re
from pathlib import Path

from microtwin.schema import InputError, Location
from microtwin.tools.files import PathLike
from microtwin.tools.inputs.delimited import split_cells, text_lines
from microtwin.tools.inputs.tables import LABEL_HEADINGS

_HEADINGS = LABEL_HEADINGS - {"y"} | {"name", "names", "classes", "class name", "display name"}
_NUMBER_FIRST = re.compile(r'"?([0-9]{1,9})"?(?:\s*[,;:\t]\s*|\.?\s+)(\S.*)')
_NUMBER_LAST = re.compile(r'(.*?[^,;:\s])\s*[,;:\t]\s*"?([0-9]{1,9})"?')
_LONGEST_LINE = 1000


def read_labels(path: PathLike, classes: int) -> list[str]:
    """The names of a model's classes: one a line, numbered or not, or all on one line."""
    lines = filled_lines(Path(path))
    if len(lines) == 1 and classes > 1:
        names = max(
            (split_cells(lines[0], mark) for mark in ",;\t "), key=lambda n: len(n) == classes
        )
    else:
        names = numbered_names(lines, classes) or [
            unquoted(line) for line in _below_heading(lines, classes)
        ]
    if len(names) != classes:
        raise InputError(
            f"names {len(names):,} classes, but the model has {classes:,}",
            Location(str(path)),
            "Give one name a line, in the order of the model's scores, and no title",
        )
    return names


def filled_lines(path: Path) -> list[str]:
    """Without blank lines, padding and trailing separators."""
    lines = (line.strip() for line in text_lines(path))
    return [kept for line in lines if (kept := line.rstrip(",;\t "))]


def unquoted(cell: str) -> str:
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if quoted else cell


def _is_heading(cell: str) -> bool:
    return unquoted(cell.strip()).lower().replace("_", " ") in _HEADINGS


def _below_heading(lines: list[str], classes: int) -> list[str]:
    """A heading counts as one only if there are more lines than classes."""
    extra = len(lines) - classes
    if extra > 0 and (_is_heading(lines[extra - 1]) or lines[extra - 1].startswith("#")):
        return lines[extra:]
    return lines


def numbered_names(lines: list[str], classes: int) -> list[str] | None:
    """Lines such as "0 cat" or "cat,0", in any order, counted from 0 or 1, below any headings."""
    for pattern, number, name in ((_NUMBER_FIRST, 1, 2), (_NUMBER_LAST, 2, 1)):
        matches = [pattern.fullmatch(line[:_LONGEST_LINE]) for line in lines]
        names = {int(match[number]): unquoted(match[name]) for match in matches[-classes:] if match}
        first = min(names, default=0)
        more_above = any(m and int(m[number]) <= classes for m in matches[:-classes])
        if first <= 1 and sorted(names) == list(range(first, first + classes)) and not more_above:
            return [names[index] for index in sorted(names)]
    return None
