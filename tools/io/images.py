"""Decoding images, and resizing them as the library did that resized the training set."""

import struct

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from microtwin.schema import Array, InputError, Location
from microtwin.tools.io.sources import InputFile, open_file

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_LETTERBOX_GREY = 114
"""Ultralytics pads with this."""
# What Pillow's decoders raise for a damaged or huge file.
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, TypeError, EOFError, IndexError, struct.error),
    *(Image.DecompressionBombError, MemoryError),
)


def read_image(file: InputFile) -> Image.Image:
    """Return the image, turned upright as its EXIF data say."""
    try:
        with open_file(file) as stream:
            image = Image.open(stream, formats=_FORMATS)
            # A camera's JPEG often holds a preview too.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise InputError("has several frames", Location(str(file)), "Save one to a file")
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except UnidentifiedImageError:
        message = f"is not an image in one of: {', '.join(_FORMATS)}"
    except _DAMAGE as error:
        message = f"is a damaged image: {str(error) or 'it claims too much memory'}"
    raise InputError(message, Location(str(file)))


def to_eight_bits(image: Image.Image, may_be_dark: bool, where: Location) -> Image.Image:
    """Scale 12-bit or 16-bit grey to 8 bits. Pillow's own conversion would clip it."""
    if image.mode not in ("F", "LAB") and not image.mode.startswith("I"):
        return image
    tags = getattr(image, "tag_v2", {})
    bits, is_unsigned = tags.get(BITSPERSAMPLE, (16,))[0], tags.get(SAMPLEFORMAT, (1,))[0] == 1
    if bits not in (12, 16) or not is_unsigned or not image.mode.startswith("I"):
        message = f"has pixels of the mode {image.mode}, with no fixed black and white"
        raise InputError(message, where, "Save it with 8 or 16 unsigned bits, or as .npy")
    pixels = np.asarray(image)
    if bits == 16 and 0 < pixels.max() < 1 << 12 and not may_be_dark:
        message = f"has 16 bits, but no pixel above {pixels.max():,}: it may use fewer, or be dark"
        raise InputError(message, where, "Scale it to 8 bits, or pass --values pixels if dark")
    return Image.fromarray(np.rint(pixels * (255 / (2**bits - 1))).astype(np.uint8))


def covered_part(size: tuple[int, int], wanted: tuple[int, int], fit: str) -> tuple[Array, Array]:
    """Return the start and the span of a resized image, as fractions of the original's two axes."""
    ratios = np.divide(wanted, size)
    if fit == "letterbox":
        inner = np.maximum(np.rint(ratios.min() * np.array(size)), 1)
        return -((wanted - inner) // 2) / inner, wanted / inner
    span = ratios / ratios.max() if fit == "crop" else np.ones(2)
    return (1 - span) / 2, span


def resize_image(image: Image.Image, width: int, height: int, fit: str, filter: str) -> Array:
    """Return float pixels, channels last. A crop keeps the middle, and a letterbox pads it."""
    start, span = covered_part(image.size, (width, height), fit)
    if fit == "letterbox":
        inner = np.rint((width, height) / span).astype(int).tolist()
        left, top = np.rint(-start * inner).astype(int)
        margins = (top, height - inner[1] - top), (left, width - inner[0] - left), (0, 0)
        pixels = resize_image(image, inner[0], inner[1], "stretch", filter)
        return np.pad(pixels, margins, constant_values=_LETTERBOX_GREY)
    (left, top), kept = start * image.size, span * image.size
    if filter == "bilinear":
        rows = _interpolate(np.atleast_3d(np.asarray(image)), top, kept[1], height)
        return _interpolate(rows.swapaxes(0, 1), left, kept[0], width).swapaxes(0, 1)
    method = Image.Resampling["BILINEAR" if filter == "antialias" else filter.upper()]
    box = left, top, image.width - left, image.height - top
    return np.atleast_3d(np.array(image.resize((width, height), method, box), np.float32))


def _interpolate(rows: Array, start: float, span: float, count: int) -> Array:
    """Each new row mixes the two old ones nearest to its centre, however many it covers."""
    places = np.clip(start + (np.arange(count) + 0.5) * span / count - 0.5, 0, len(rows) - 1)
    above, below = (rows[end(places).astype(int)].astype(np.float32) for end in (np.floor, np.ceil))
    return np.asarray(above + (below - above) * (places % 1)[:, None, None], np.float32)
