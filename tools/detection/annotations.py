"""The true boxes of a folder's images, from YOLO's label files, COCO's JSON or Edge Impulse's."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from microtwin.schema import Array, Location
from microtwin.tools.inputs.labels import Classes
from microtwin.tools.io.records import read_record
from microtwin.tools.io.sources import InputFile, find_by_name, index_by_name, list_files
from microtwin.tools.io.tables import parse_numbers, split_rows


class TrueBoxes(NamedTuple):
    rows: Array
    """For each object: top, left, bottom, right, whether it is a crowd, and its class."""
    in_pixels: bool = False
    """Whether the sides are in pixels, and not fractions of the image."""


def read_annotations(
    file: InputFile, images: Sequence[str], classes: Classes, are_backgrounds: bool
) -> list[TrueBoxes]:
    """Return each image's true boxes. An image with no entry is an error, or else a background."""
    entries: Sequence[tuple[str, InputFile | TrueBoxes]]
    if (path := Path(file.path)).is_dir():
        names = (name for name in list_files(path) if name.lower().endswith(".txt"))
        entries = [(name[:-4], InputFile(str(path / name))) for name in names]
    else:
        entries = (_edge_impulse if file.suffix == ".labels" else _coco)(file, classes)
    index, found = index_by_name(list(map(Path, images))), dict[int, TrueBoxes]()
    for name, entry in entries:
        if (number := find_by_name(name, index)) is None:
            continue
        if number in found:
            raise file.error(f"has two entries for {images[number]}")
        found[number] = _yolo(entry, classes.count) if isinstance(entry, InputFile) else entry
    missing = [image for number, image in enumerate(images) if number not in found]
    if missing and not (found and are_backgrounds):
        message = f"has no labels for {missing[0]} and {len(missing) - 1:,} more"
        fix = "If they show no object, pass --unlabeled background" if found else None
        raise file.error(message, fix)
    return [found.get(number, TrueBoxes(np.zeros((0, 6)))) for number in range(len(images))]


def _yolo(file: InputFile, classes: int) -> TrueBoxes:
    boxes = []
    for row in split_rows(file, " "):
        number, *box = parse_numbers(row.cells).tolist()
        if len(box) != 4 or number not in range(classes) or not all(0 <= x <= 1.01 for x in box):
            fix = f"Write a class of 0 to {classes - 1}, then x, y, width and height from 0 to 1"
            raise file.error(f"line {row.line} is {' '.join(row.cells[:6])!r}", fix)
        x, y, width, height = box
        boxes.append([y - height / 2, x - width / 2, y + height / 2, x + width / 2, 0, number])
    return TrueBoxes(np.reshape(boxes, (-1, 6)))


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: float = Field(gt=0)
    height: float = Field(gt=0)


class _CocoAnnotation(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _CocoCategory(BaseModel):
    id: int
    name: str


class _Coco(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def _coco(file: InputFile, classes: Classes) -> list[tuple[str, TrueBoxes]]:
    """Read COCO's JSON. Without class names, its categories are the classes in the ids' order."""
    coco, where = read_record(file, _Coco, "a COCO JSON of boxes"), Location(str(file))
    names = {category.id: category.name for category in coco.categories}
    if classes.names is None and len(names) == classes.count:
        names = {key: str(number) for number, key in enumerate(sorted(names))}
    rows: dict[int | str, list[list[float]]] = {image.id: [] for image in coco.images}
    if odd := [a for a in coco.annotations if a.image_id not in rows or a.category_id not in names]:
        raise file.error(f"lacks the image or the category of the annotation {odd[0]}")
    numbers = classes.indices([names[a.category_id] for a in coco.annotations], "auto", where)
    for found, number in zip(coco.annotations, numbers.tolist(), strict=True):
        x, y, width, height = found.bbox
        rows[found.image_id].append([y, x, y + height, x + width, found.iscrowd, number])
    return [
        (i.file_name, TrueBoxes(np.reshape(rows[i.id], (-1, 6)) / [*(i.height, i.width) * 2, 1, 1]))
        for i in coco.images
    ]


class _BoundingBox(BaseModel):
    label: str
    x: FiniteFloat
    y: FiniteFloat
    width: FiniteFloat
    height: FiniteFloat


class _BoxedFile(BaseModel):
    path: str
    boxes: list[_BoundingBox] = Field(alias="boundingBoxes")


class _BoxedFiles(BaseModel):
    files: list[_BoxedFile]


def _edge_impulse(file: InputFile, classes: Classes) -> list[tuple[str, TrueBoxes]]:
    entries = []
    for entry in read_record(file, _BoxedFiles, "Edge Impulse's info.labels of boxes").files:
        numbers = classes.indices([box.label for box in entry.boxes], "auto", Location(str(file)))
        sides = [(b.y, b.x, b.y + b.height, b.x + b.width, 0) for b in entry.boxes]
        rows = np.column_stack([np.reshape(sides, (-1, 5)), numbers])
        entries.append((entry.path, TrueBoxes(rows, in_pixels=True)))
    return entries
