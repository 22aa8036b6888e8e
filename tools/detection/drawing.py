"""Drawing detections on their images."""

import colorsys
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from microtwin.schema import Location, UsageError
from microtwin.tools.inputs.images import read_eight_bits
from microtwin.tools.io.files import PathLike, atomic_file, refuse_overwrite
from microtwin.tools.io.sources import IMAGES, InputFile
from microtwin.tools.io.text import one_line

_LEAST_SIDE = 320
"""A smaller image is enlarged by a whole factor, so that its labels can be read."""


def draw_all(
    images: Sequence[str],
    detections: Iterable[Sequence[dict[str, Any]]],
    as_centers: bool,
    out: PathLike,
    inputs: Sequence[PathLike | None],
) -> None:
    """Draw each image's detections into the file `out`, or under its name into that folder."""
    targets, place = _paths(out, images), Path(out).resolve()
    if any(Path(path).resolve() in (place, *place.parents) for path in inputs if path):
        where = Location(str(out))
        raise UsageError("is an input, or in a folder of them", where, "Draw elsewhere")
    refuse_overwrite(targets, images)
    for source, rows, target in zip(images, detections, targets, strict=True):
        _draw(source, rows, as_centers, target)


def _paths(out: PathLike, images: Sequence[str]) -> list[Path]:
    if Path(out).suffix.lower() in IMAGES:
        if len(images) > 1:
            message = f"can hold one image, not {len(images):,}"
            raise UsageError(message, Location(str(out)), "Give --draw a folder")
        return [Path(out)]
    paths = [Path(os.path.normpath(Path(image).absolute())) for image in images]
    root = os.path.commonpath([path.parent for path in paths])
    names = (path.relative_to(root) for path in paths)
    return [Path(out, n if n.suffix.lower() in IMAGES else f"{n}.png") for n in names]


def _draw(source: str, rows: Sequence[dict[str, Any]], as_centers: bool, out: Path) -> None:
    image = read_eight_bits(InputFile(source), may_be_dark=True).convert("RGB")
    zoom = -(-_LEAST_SIDE // max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
    pen, line = ImageDraw.Draw(image), max(2, round(max(image.size) / 320))
    font = ImageFont.load_default(7 * line)
    for row in sorted(rows, key=lambda row: row["score"]):  # The best one lies on top.
        hue = (0.14 + 0.618 * row["class"]) % 1
        color = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.55, 1))
        top, left, bottom, right = (zoom * side for side in row["box_pixels"])
        if as_centers:
            x, y, radius = (left + right) / 2, (top + bottom) / 2, 4 * line
            top, left, bottom, right = y - radius, x - radius, y + radius, x + radius
        corners = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
        (pen.ellipse if as_centers else pen.rectangle)(corners, None, color, line)
        label = row["label"] or f"class {row['class']}:"
        text = f"{one_line(label)} {row['score']:.2f}"
        *_, width, height = pen.textbbox((line, line), text, font)
        x, y = max(min(left, image.width - width), 0), max(top - height, 0)
        pen.rectangle((x, y, x + width, y + height), color)
        pen.text((x + line / 2, y), text, "black", font)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot be written: {error.strerror}", Location(str(out))) from None
    with atomic_file(out) as file:
        image.save(file, Image.registered_extensions()[out.suffix.lower()], quality=90)
