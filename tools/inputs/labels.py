"""The names of a model's classes, from a file or a list, and which class a text means."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from microtwin.schema import Array, InputError, Location
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.sources import InputFile, input_file
from microtwin.tools.io.tables import NO_SEPARATOR, is_number, parse_numbers, split_rows

Labels = PathLike | InputFile | Sequence[str]
"""A file of class names, or the names."""

BOOLEANS = {"false": 0.0, "true": 1.0}
_HEADER = re.compile(
    r"#.*|(class[ _]|display[ _])?names?|labels?|class(es)?|category|target|truth", re.IGNORECASE
)


class Classes:
    """A model's classes, to be found by name or by number."""

    def __init__(self, count: int, names: Sequence[str] | None = None) -> None:
        self.count, self.names = count, names
        self._places: dict[object, list[int]] = {}
        for index, name in enumerate(names or ()):
            for key in ((name,), _key(name)):
                self._places.setdefault(key, []).append(index)

    def find(self, text: str) -> int | None:
        return next(iter(self._named(text)), self._numbered(text))

    def indices(self, texts: Sequence[str], numbers_as: str, where: Location) -> Array:
        """Return each text's class. Numbers are all "numbers", all "names", or with "auto"
        whichever of the two fits."""
        named = {text: self._named(text) for text in dict.fromkeys(texts)}
        numbers = {text: self._numbered(text) for text in named if is_number(text)}
        as_names = numbers_as != "numbers" and all(named[text] for text in numbers)
        as_numbers = numbers_as != "names" and None not in numbers.values()
        if as_names and as_numbers and (odd := [t for t in numbers if named[t] != [numbers[t]]]):
            message = f"has the class {odd[0]!r}, which is one class's number and another's name"
            raise InputError(message, where, "Pass --truth-as numbers or --truth-as names")
        found = {}
        for text, places in named.items():
            is_name = as_names or numbers_as == "names" if text in numbers else bool(places)
            found[text] = next(iter(places), None) if is_name else self._numbered(text)
            if is_name and len(places) > 1:
                raise InputError(f"has the class {text!r}, which names the classes {places}", where)
            if found[text] is None:
                message = f"has the class {text!r}, but the model's are {self.describe()}"
                raise InputError(message, where, self._advice(_key(text)))
        return np.array([found[text] for text in texts], np.int32)

    def describe(self) -> str:
        return f"0 to {self.count - 1}" + (" or a name of --labels" if self.names else "")

    def _advice(self, key: str | float) -> str | None:
        if key == self.count > 2:
            return f"If they count from 1, name them 1 to {self.count} in a file for --labels"
        if isinstance(key, float) and (key % 1 or self.count == 2):
            return "If they are values to predict, pass --metric mae or --metric rmse"
        return None if self.names else "Give their order: --labels FILE, or --labels alphabetical"

    def _named(self, text: str) -> list[int]:
        return self._places.get((text,)) or self._places.get(_key(text), [])

    def _numbered(self, text: str) -> int | None:
        key = _key(text)
        number = key if isinstance(key, float) else BOOLEANS.get(key, -1)
        return int(number) if 0 <= number < self.count and number % 1 == 0 else None


@lru_cache(maxsize=1 << 12)
def _key(text: str) -> str | float:
    """Return a key that is equal for 3 and 3.0, and whatever the case or the form of accents."""
    if is_number(text):
        return float(parse_numbers([text])[0])
    return unicodedata.normalize("NFKC", text).casefold()


def read_labels(path: PathLike, classes: int) -> list[str]:
    """Return a model's class names: one a line, numbered or not, in a table, or in JSON or YAML."""
    return _in_file(input_file(path), classes)


def rereadable(labels: Labels) -> InputFile | Sequence[str]:
    """Return labels that can be tried against several outputs, even if they come from a pipe."""
    return input_file(labels) if isinstance(labels, str | os.PathLike) else labels


def class_names(labels: Labels, count: int) -> list[str]:
    if isinstance(labels := rereadable(labels), InputFile):
        return _in_file(labels, count)
    if len(labels) != count:
        raise InputError(f"labels names {len(labels):,} classes, but the model has {count:,}")
    return [str(label) for label in labels]


def foreground_names(labels: Labels, count: int) -> list[str]:
    """Return the names of the classes beside the background, which a list may name first."""
    labels = rereadable(labels)
    with suppress(InputError):
        background, *names = class_names(labels, count + 1)
        if background.strip("_? ").lower() in ("", "background", "unlabeled"):
            return names
        with suppress(InputError):
            return class_names(labels, count)
        if count == 1:
            return names
    return class_names(labels, count)


def _in_file(file: InputFile, classes: int) -> list[str]:
    lines = [unicodedata.normalize("NFC", line.rstrip()) for line in file.lines()]
    lines = [line for line in lines if line.strip(",;\t ") and not line.startswith("```")]
    names = _in_document(lines, file) or _in_table(lines, classes, file)
    if not names and len(lines) == 1 and classes > 1:
        splits = [next(split_rows(file, m, [lines[0].strip("[]")])).cells for m in ",;\t "]
        names = max(splits, key=lambda cells: len(cells) == classes)
    elif not names:
        rows = split_rows(file, NO_SEPARATOR, [line.rstrip(",;") for line in lines])
        names = [row.cells[0] for row in rows]
        # A header counts as one only if there are more lines than classes.
        if len(names) > classes and _HEADER.fullmatch(names[-classes - 1]):
            names = names[-classes:]
    if len(names) != classes:
        message = f"names {len(names):,} classes, but the model has {classes:,}"
        fix = "Give one name a line, in the order of the model's scores, and no title"
        raise file.error(message, fix)
    return names


def _in_document(lines: list[str], file: InputFile) -> list[str] | None:
    """Read a list, or a mapping between numbers and names, alone or under YOLO's key `names`."""
    text, is_yaml = "\n".join(lines), file.suffix in (".yaml", ".yml")
    if not is_yaml and not re.search(r"^\s*(\{|\[\s*[\"'\n])", text, re.MULTILINE):
        return None
    import yaml

    with suppress(ValueError, TypeError, KeyError, RecursionError, yaml.YAMLError):
        is_json = not is_yaml and re.match(r'\s*[\[{]\s*"', text)
        found = json.loads(text) if is_json else yaml.load(text, yaml.BaseLoader)
        found = found["names"] if isinstance(found, dict) and "names" in found else found
        if isinstance(found, dict):
            if not all(key.isdecimal() for key in found):
                found = {str(number): name for name, number in found.items()}
            found = [found[str(index + ("0" not in found))] for index in range(len(found))]
        if isinstance(found, list) and all(isinstance(name, str | int | float) for name in found):
            return [unicodedata.normalize("NFC", str(name).strip()) for name in found]
    raise file.error("is not a valid JSON or YAML list of names")


def _in_table(lines: list[str], classes: int, file: InputFile) -> list[str] | None:
    """Read the column headed as the name, or what stands beside the classes' numbers."""
    for mark in ";\t,: ":
        rows = [row.cells for row in split_rows(file, mark, lines)]
        body, above = rows[-classes:], rows[:-classes][-1:]
        if len(body) < classes or (width := min(map(len, body))) < 2:
            continue
        columns = [[cells[column] for cells in body] for column in range(width)]
        numbers = [parse_numbers(column) for column in columns[: 1 if mark == " " else width]]
        counts = [*range(classes)], [*range(1, classes + 1)]
        key = next((c for c, found in enumerate(numbers) if sorted(found) in counts), None)
        headers = above[0][:width] if above else []
        named = [c for c, h in enumerate(headers) if _HEADER.fullmatch(h) and c != key]
        named = [c for c in named if all(columns[c]) and not all(map(is_number, columns[c]))]
        if key is None:
            if named and np.isnan(numbers).all() and mark != " ":
                return columns[named[0]]
            continue
        joint = {",": ", ", " ": " "}.get(mark, f"{mark} ")
        rest = [joint.join(cells[:key] + cells[key + 1 :]) for cells in body]
        names = columns[named[0]] if named and len(above[0]) > 2 and mark != " " else rest
        # In "1 euro" and "2 euro" the number is what tells the names apart.
        are_amounts = mark == " " and len({*names}) < 0.8 * classes
        if not are_amounts and not (headers[key : key + 1] and is_number(headers[key])):
            return [names[row] for row in np.argsort(numbers[key])]
    return None
