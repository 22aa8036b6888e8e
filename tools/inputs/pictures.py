"""A picture as the pixels of one sample."""

import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageColor, ImageOps, UnidentifiedImageError

from microtwin.schema import InputError, Location, Tensor, UsageError
from microtwin.schema.tensor import Array, squeezed
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import Samples, expectation

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# What Pillow's decoders raise for a damaged or huge file.
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, TypeError, EOFError, struct.error),
    Image.DecompressionBombError,
)


@dataclass(frozen=True, slots=True)
class _Frame:
    """The picture that a tensor holds."""

    height: int
    width: int
    channels: int
    channels_first: bool = False


def read_picture(file: BinaryIO, source: str, tensor: Tensor, options: InputOptions) -> Samples:
    where, notes = Location(source), list[str]()
    picture = _decode(file, where)
    frame = _frame(picture, tensor, where)
    picture = _with_channels(picture, frame.channels, options, where, notes)
    size = (frame.width, frame.height)
    if picture.size != size:
        if options.resize == "none":
            raise InputError(
                f"is {picture.width} x {picture.height} pixels, but {expectation(tensor)}, "
                f"which is {frame.width} x {frame.height}",
                where,
                "Pass --resize stretch or --resize crop",
            )
        fit = ImageOps.fit if options.resize == "crop" else Image.Image.resize
        picture = fit(picture, size, Image.Resampling.BILINEAR)
        notes.append(f"resized to {frame.width} x {frame.height} ({options.resize}, bilinear)")
    pixels: Array = np.atleast_3d(np.array(picture, np.float32))
    if options.color == "bgr" and frame.channels > 1:
        pixels[..., :3] = pixels[..., 2::-1]
        notes.append("channels ordered as blue, green, red")
    if frame.channels_first:
        pixels = pixels.transpose(2, 0, 1)
    values = pixels.reshape(1, *tensor.shape)
    return Samples(source, values, "pixels", tuple(notes), -3 if frame.channels_first else -1)


def _decode(file: BinaryIO, where: Location) -> Image.Image:
    try:
        picture = ImageOps.exif_transpose(Image.open(file, formats=_FORMATS))
    except UnidentifiedImageError:
        raise InputError(f"is no picture in one of: {', '.join(_FORMATS)}", where) from None
    except _DAMAGE as error:
        raise InputError(f"is a damaged picture: {error}", where) from None
    if picture.mode.startswith("I") and np.asarray(picture).astype(np.uint32).max() < 1 << 16:
        # Pillow's own conversion clips 16-bit shades instead of scaling them.
        return Image.fromarray(np.rint(np.asarray(picture) / 257).astype(np.uint8))
    if picture.mode in ("I", "F", "LAB"):
        message = f"has pixels of the mode {picture.mode}, with no fixed black and white"
        raise InputError(message, where, "Save the values as .npy")
    return picture


def _frame(picture: Image.Image, tensor: Tensor, where: Location) -> _Frame:
    shape = tensor.shape[1:] if len(tensor.shape) > 2 and tensor.shape[0] == 1 else tensor.shape
    pixels = picture.width * picture.height
    if len(squeezed(shape)) <= 1:
        if tensor.size in (pixels, 3 * pixels):
            return _Frame(picture.height, picture.width, tensor.size // pixels)
    elif len(shape) == 3 and shape[2] in _MODES:
        return _Frame(shape[0], shape[1], shape[2])
    elif len(shape) == 3 and shape[0] in _MODES:
        return _Frame(shape[1], shape[2], shape[0], channels_first=True)
    elif len(shape) == 2:
        return _Frame(shape[0], shape[1], 1)
    message = f"is a picture of {picture.width} x {picture.height}, but {expectation(tensor)}"
    raise InputError(message, where)


def _with_channels(
    picture: Image.Image, channels: int, options: InputOptions, where: Location, notes: list[str]
) -> Image.Image:
    if channels == 1 and options.color in ("rgb", "bgr"):
        raise InputError(f"cannot be {options.color}: the model takes one channel", where)
    if channels != 4 and picture.has_transparency_data:
        picture = picture.convert("RGBA")
        if np.asarray(picture.getchannel("A")).min() < 255:
            picture = Image.alpha_composite(_background(picture, options, where), picture)
            notes.append(f"transparent pixels laid over {options.background}")
    if channels == 1 or options.color == "gray":
        coloured = Image.getmodebase(picture.mode) != "L"
        if coloured and np.ptp(np.asarray(picture.convert("RGB")), axis=2).any():
            notes.append("colour converted to grey (0.299 R + 0.587 G + 0.114 B)")
        picture = picture.convert("LA" if channels == 4 else "L")
    elif Image.getmodebase(picture.mode) == "L":
        notes.append("grey repeated as red, green and blue")
    return picture.convert(_MODES[channels])


def _background(picture: Image.Image, options: InputOptions, where: Location) -> Image.Image:
    if options.background is None:
        fix = "Say what lies behind them, such as --background white or --background black"
        raise InputError("has transparent pixels", where, fix)
    try:
        return Image.new("RGBA", picture.size, ImageColor.getrgb(options.background)[:3])
    except ValueError:
        message = f"the background {options.background!r} is no colour, such as white or #808080"
        raise UsageError(message) from None
