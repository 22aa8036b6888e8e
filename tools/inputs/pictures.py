"""A picture as the pixels of one sample."""

import struct
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageColor, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from microtwin.schema import Array, InputError, Location, Tensor, UsageError, squeezed
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.resizing import FILTER_USERS, resized
from microtwin.tools.inputs.samples import PictureFrame, Samples, expectation, picture_frame

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# What Pillow's decoders raise for a damaged or huge file.
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, TypeError, EOFError, IndexError, struct.error),
    *(Image.DecompressionBombError, MemoryError),
)


def read_picture(file: BinaryIO, source: str, tensor: Tensor, options: InputOptions) -> Samples:
    where, notes = Location(source), list[str]()
    picture = _eight_bit(decode_picture(file, where, notes), options, where)
    if how := _int8_frame(picture, tensor, options):
        picture = Image.fromarray(
            np.asarray(picture.convert(Image.getmodebase(picture.mode))) ^ 0x80
        )
        notes.append(f"its bytes are taken as int8 shades, {how}")
    elif options.values == "auto" and _wraps(picture):
        notes.append("its shades wrap as an int8 frame's do; --values quantized takes them so")
    frame = _frame(picture, tensor, where)
    picture = _with_channels(picture, frame.channels, options, where, notes)
    if picture.size == (frame.width, frame.height):
        pixels: Array = np.atleast_3d(np.array(picture, np.float32))
    elif options.resize == "none":
        raise InputError(
            f"is {picture.width} x {picture.height} pixels, but {expectation(tensor)}, "
            f"which is {frame.width} x {frame.height}",
            where,
            "Pass --resize stretch or --resize crop",
        )
    else:
        pixels = resized(picture, frame.width, frame.height, options)
        notes.append(
            f"resized to {frame.width} x {frame.height} ({options.resize}) with --filter "
            f"{options.filter}, as by {FILTER_USERS[options.filter]}"
        )
    if options.color == "bgr" and frame.channels > 1:
        pixels[..., :3] = pixels[..., 2::-1]
        notes.append("channels ordered as blue, green, red")
    if frame.channels_first:
        pixels = pixels.transpose(2, 0, 1)
    values = pixels.reshape(1, *tensor.shape)
    return Samples(source, values, "pixels", tuple(notes), -3 if frame.channels_first else -1)


def decode_picture(file: BinaryIO, where: Location, notes: list[str]) -> Image.Image:
    """Upright, as its EXIF data say."""
    try:
        picture = Image.open(file, formats=_FORMATS)
        if getattr(picture, "is_animated", False):
            notes.append("only its first frame is used")
        ImageOps.exif_transpose(picture, in_place=True)
    except UnidentifiedImageError:
        raise InputError(f"is no picture in one of: {', '.join(_FORMATS)}", where) from None
    except _DAMAGE as error:
        raise InputError(
            f"is a damaged picture: {str(error) or 'it claims too much memory'}", where
        ) from None
    return picture


def _eight_bit(picture: Image.Image, options: InputOptions, where: Location) -> Image.Image:
    """Pillow's own conversion clips deeper shades instead of scaling them."""
    if picture.mode not in ("F", "LAB") and not picture.mode.startswith("I"):
        return picture
    tags = getattr(picture, "tag_v2", {})
    bits, is_unsigned = tags.get(BITSPERSAMPLE, (16,))[0], tags.get(SAMPLEFORMAT, (1,))[0] == 1
    if bits not in (12, 16) or not is_unsigned or not picture.mode.startswith("I"):
        message = f"has pixels of the mode {picture.mode}, with no fixed black and white"
        raise InputError(message, where, "Save it with 8 or 16 unsigned bits, or as .npy")
    shades = np.asarray(picture)
    if bits == 16 and 0 < shades.max() < 1 << 12 and options.values != "pixels":
        message = f"has 16 bits, but no shade above {shades.max():,}: it may use fewer, or be dark"
        raise InputError(
            message, where, "Scale it to 8 or 16 bits, or pass --values pixels if dark"
        )
    return Image.fromarray(np.rint(shades * (255 / (2**bits - 1))).astype(np.uint8))


def _int8_frame(picture: Image.Image, tensor: Tensor, options: InputOptions) -> str | None:
    """Why its bytes count as -128 to 127, if they do. TFLM keeps a camera's frames in BMP files."""
    if options.values == "quantized" and tensor.type == "int8":
        return "as --values quantized says"
    if options.values == "auto" and picture.format == "BMP" and _wraps(picture):
        return "since it is a grey BMP whose shades wrap; --values pixels takes them as 0 to 255"
    return None


def _wraps(picture: Image.Image) -> bool:
    """Whether a grey photograph jumps between 0 and 255, and never does when read as int8.

    Line art and text jump too, but have few shades, or most of them near black and white.
    """
    if picture.mode != "L":
        return False
    unsigned = np.asarray(picture)
    shades = np.bincount(unsigned.reshape(-1), minlength=256)
    if np.count_nonzero(shades) < 192 or shades[32:224].sum() < unsigned.size / 2:
        return False

    def jumps(plane: Array) -> int:
        steps = (np.abs(np.diff(plane.astype(np.int16), axis=axis)) for axis in (0, 1))
        return sum(int(np.count_nonzero(step >= 224)) for step in steps)

    return jumps(unsigned) > unsigned.size // 100 and not jumps(unsigned.view(np.int8))


def _frame(picture: Image.Image, tensor: Tensor, where: Location) -> PictureFrame:
    pixels = picture.width * picture.height
    if len(squeezed(tensor.shape)) <= 1 and tensor.size in (pixels, 3 * pixels):
        return PictureFrame(picture.height, picture.width, tensor.size // pixels)
    if frame := picture_frame(tensor.shape):
        return frame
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
