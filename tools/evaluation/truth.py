"""Each sample's true class: from an array, a text file or the names of folders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from microtwin.schema import InputError, Location
from microtwin.schema.choice import split_choice
from microtwin.schema.tensor import Array
from microtwin.tools.files import PathLike
from microtwin.tools.inputs.arrays import ArrayFile, array_names, open_array
from microtwin.tools.inputs.delimited import is_number, parse_numbers, split_cells
from microtwin.tools.inputs.labels import filled_lines, numbered_names, unquoted
from microtwin.tools.inputs.tables import LABEL_HEADINGS

_USUAL_NAMES = ("y", "y_test", "test_y", "labels", "label", "targets", "target", "truth")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True)
class Classes:
    count: int
    names: Sequence[str] | None = None

    def find(self, text: str) -> int | None:
        """A class given by name or by number."""
        for fold in (str, str.casefold):
            if found := [i for i, name in enumerate(self.names or ()) if fold(name) == fold(text)]:
                return found[0]
        number = parse_numbers([text])[0] if is_number(text) else -1
        return int(number) if 0 <= number < self.count and number % 1 == 0 else None

    def index(self, text: str, where: Location) -> int:
        if (found := self.find(text)) is None:
            known = f"0 to {self.count - 1}" + (" or a name of --labels" if self.names else "")
            fix = None if self.names else "If classes go by name, list them in a file for --labels"
            raise InputError(f"has the class {text!r}, but the model's are {known}", where, fix)
        return found

    def indices(self, texts: Iterator[str], where: Location) -> Array:
        known: dict[str, int] = {}
        found = (
            known[t] if t in known else known.setdefault(t, self.index(t, where)) for t in texts
        )
        return np.fromiter(found, np.int32)


def stored_truth(path: Path) -> ArrayFile | None:
    """The member of a .npz that holds the classes, if one has a usual name."""
    names = [name for name in array_names(path) if name.lower() in _USUAL_NAMES]
    return open_array(path, names[0]) if names else None


def read_truth(source: PathLike, count: int, classes: Classes) -> Array:
    """One class for each sample, in order."""
    (path, member), where = split_choice(source), Location(str(source))
    if path.suffix.lower() in (".npy", ".npz"):
        array = stored_truth(path) if path.suffix.lower() == ".npz" and not member else None
        return array_truth(array or open_array(path, member), count, classes)
    lines = filled_lines(path)
    if len(lines) == 1 and count > 1:
        lines = max((split_cells(lines[0], mark) for mark in ",;\t "), key=len)
    cells = (
        _headed_column(lines, count) or numbered_names(lines, count) or list(map(unquoted, lines))
    )
    headings = cells[: max(len(cells) - count, 0)]
    if len(cells) < count or any(classes.find(cell) is not None for cell in headings):
        raise InputError(f"has {len(cells):,} lines for {count:,} samples", where)
    return classes.indices(iter(cells[len(headings) :]), where)


def _headed_column(lines: Sequence[str], count: int) -> list[str] | None:
    """Of a table with several columns, the one that its heading calls the label."""
    for mark in ";\t," if len(lines) > count else ():
        headings = [cell.lower() for cell in split_cells(lines[-count - 1], mark)]
        if found := [i for i, heading in enumerate(headings) if heading in LABEL_HEADINGS]:
            rows = (split_cells(line, mark)[found[0] :] for line in lines[-count:])
            return [cells[0] if cells else "" for cells in rows]
    return None


def array_truth(array: ArrayFile, count: int, classes: Classes) -> Array:
    """Numbers, names or one-hot rows."""
    where, width = Location(array.source), int(np.prod(array.shape)) / count
    if width not in (1, classes.count) or (width > 1 and array.shape[-1] != width):
        message = (
            f"is {list(array.shape)}, but {count:,} samples need a class or a one-hot row each"
        )
        raise InputError(message, where)

    def texts() -> Iterator[str]:
        for rows in array.pieces(count, _ROWS_AT_ONCE):
            values = rows.argmax(axis=1) if width > 1 else rows[:, 0]
            yield from (values.astype(int) if values.dtype == bool else values).astype(str).tolist()

    return classes.indices(texts(), where)


def truth_by_file(source: PathLike, files: Sequence[str], classes: Classes) -> Array:
    """From rows of a file's name and its class, in either order, below any headings."""
    where, places = Location(str(source)), _spellings(files)
    truth = np.full(len(files), -1, np.int32)
    started = False
    for line in filled_lines(Path(source)):
        cells = next((c for mark in ";\t, " if len(c := split_cells(line, mark)) > 1), [line])
        named = [places.get(cell.replace("\\", "/").removeprefix("./")) for cell in cells[:2]]
        side = 0 if named[0] is not None else -1
        place = named[side] if len(cells) > 1 else None
        if place is not None and (started or classes.find(cells[side + 1]) is not None):
            truth[place], started = classes.index(cells[side + 1], where), True
        elif started:
            raise InputError(f"has the line {line!r}, which names no one file of the folder", where)
    if not started:
        fix = "Write rows such as cat1.png,3. For classes by name, list the names for --labels"
        raise InputError("has no row with a file of the folder and a class", where, fix)
    if truth.min() < 0:
        first, others = files[int(truth.argmin())], int((truth < 0).sum()) - 1
        raise InputError(f"has no class for {first} and {others:,} more", where)
    return truth


def _spellings(files: Sequence[str]) -> dict[str, int | None]:
    """A file may go by its path, or by a name or stem that no other has."""
    places: dict[str, int | None] = {}
    for index, file in enumerate(files):
        name = file.rpartition("/")[2]
        for spelling in {name, name.rpartition(".")[0]}:
            places[spelling] = None if spelling in places else index
    return places | {file: index for index, file in enumerate(files)}
