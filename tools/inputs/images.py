"""An image as the pixels of one sample, resized as the training's library resized it."""

import struct

import numpy as np
from PIL import Image, ImageColor, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from microtwin.schema import Array, Tensor, UsageError, squeezed
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import (
    ImageLayout,
    ImageRegion,
    Samples,
    expectation,
    image_layout,
)
from microtwin.tools.io.sources import InputFile

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_LETTERBOX_GREY = 114
"""Ultralytics pads with this."""
# What Pillow's decoders raise for a damaged or huge file.
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, TypeError, EOFError, IndexError, struct.error),
    *(Image.DecompressionBombError, MemoryError),
)


def image_sample(file: InputFile, tensor: Tensor, options: InputOptions) -> Samples:
    image, notes = read_eight_bits(file, may_be_dark=options.values == "pixels"), list[str]()
    if options.values == "quantized" and tensor.type == "int8":  # As in TFLM's person.bmp.
        image = Image.fromarray(np.asarray(image.convert(Image.getmodebase(image.mode))) ^ 0x80)
    layout, area = image_layout(tensor.shape), image.width * image.height
    if len(squeezed(tensor.shape)) <= 1 and tensor.size in (area, 3 * area):
        layout = ImageLayout(image.height, image.width, tensor.size // area)
    size = layout and (layout.width, layout.height)
    if not layout or (image.size != size and options.resize == "none"):
        message = f"is {image.width} x {image.height} pixels, but {expectation(tensor)}"
        raise file.error(message, "Pass --resize stretch, crop or letterbox" if layout else None)
    image = _with_channels(image, layout.channels, options, file, notes)
    if image.size == size:
        pixels: Array = np.atleast_3d(np.array(image, np.float32))
    else:
        pixels = resize_image(image, layout.width, layout.height, options.resize, options.filter)
        how = f"--resize {options.resize} --filter {options.filter}"
        notes.append(f"resized to {layout.width} x {layout.height}, with {how}")
    if options.color == "bgr":
        pixels[..., :3] = pixels[..., 2::-1]
    channels = layout.channels, layout.width * layout.height if layout.channels_first else 1
    pixels = pixels.transpose(2, 0, 1) if layout.channels_first else pixels
    start, span = _covered_part(image.size[::-1], layout[:2], options.resize)
    region = ImageRegion(image.size[::-1], tuple(start.tolist()), tuple(span.tolist()))
    values = pixels.reshape(1, *tensor.shape)
    return Samples(str(file), values, "pixels", tuple(notes), channels, region=region)


def _with_channels(
    image: Image.Image, channels: int, options: InputOptions, file: InputFile, notes: list[str]
) -> Image.Image:
    if channels == 1 and options.color in ("rgb", "bgr"):
        raise file.error(f"cannot be {options.color}: the model takes one channel")
    if channels != 4 and image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            image = Image.alpha_composite(_background(image, options.background, file), image)
    if channels == 1 or options.color == "gray":
        is_rgb = Image.getmodebase(image.mode) != "L"
        if is_rgb and np.ptp(np.asarray(image.convert("RGB")), axis=2).any():
            notes.append("colour converted to grey (0.299 R + 0.587 G + 0.114 B)")
        image = image.convert("LA" if channels == 4 else "L")
    elif Image.getmodebase(image.mode) == "L":
        notes.append("grey repeated as red, green and blue")
    return image.convert(_MODES[channels])


def _background(image: Image.Image, color: str | None, file: InputFile) -> Image.Image:
    fix = "Say what lies behind them, such as --background white or --background '#808080'"
    if color is None:
        raise file.error("has transparent pixels", fix)
    try:
        return Image.new("RGBA", image.size, ImageColor.getrgb(color)[:3])
    except ValueError:
        raise UsageError(f"invalid colour {color!r} for transparent pixels", fix=fix) from None


def read_image(file: InputFile) -> Image.Image:
    """Return the image, turned upright as its EXIF data say."""
    try:
        with file.open() as stream:
            image = Image.open(stream, formats=_FORMATS)
            # A camera's JPEG often holds a preview too.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise file.error("has several frames", "Save one to a file")
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except UnidentifiedImageError:
        message = f"is not an image in one of: {', '.join(_FORMATS)}"
    except _DAMAGE as error:
        message = f"is a damaged image: {str(error) or 'it claims too much memory'}"
    raise file.error(message)


def read_eight_bits(file: InputFile, *, may_be_dark: bool) -> Image.Image:
    """Return the image with 12-bit or 16-bit grey scaled to 8 bits, which Pillow would clip."""
    image = read_image(file)
    if image.mode not in ("F", "LAB") and not image.mode.startswith("I"):
        return image
    tags = getattr(image, "tag_v2", {})
    bits, is_unsigned = tags.get(BITSPERSAMPLE, (16,))[0], tags.get(SAMPLEFORMAT, (1,))[0] == 1
    if bits not in (12, 16) or not is_unsigned or not image.mode.startswith("I"):
        message = f"has pixels of the mode {image.mode}, with no fixed black and white"
        raise file.error(message, "Save it with 8 or 16 unsigned bits, or as .npy")
    pixels = np.asarray(image)
    if bits == 16 and 0 < pixels.max() < 1 << 12 and not may_be_dark:
        message = f"has 16 bits, but no pixel above {pixels.max():,}: it may use fewer, or be dark"
        raise file.error(message, "Scale it to 8 bits, or pass --values pixels if dark")
    return Image.fromarray(np.rint(pixels * (255 / (2**bits - 1))).astype(np.uint8))


def _covered_part(size: tuple[int, int], wanted: tuple[int, int], fit: str) -> tuple[Array, Array]:
    """Return the start and the span of a resized image, as fractions of the original's two axes."""
    ratios = np.divide(wanted, size)
    if fit == "letterbox":
        inner = np.maximum(np.rint(ratios.min() * np.array(size)), 1)
        return -((wanted - inner) // 2) / inner, wanted / inner
    span = ratios / ratios.max() if fit == "crop" else np.ones(2)
    return (1 - span) / 2, span


def resize_image(image: Image.Image, width: int, height: int, fit: str, filter: str) -> Array:
    """Return float pixels, channels last. A crop keeps the middle, and a letterbox pads it."""
    start, span = _covered_part(image.size, (width, height), fit)
    if fit == "letterbox":
        inner = np.rint((width, height) / span).astype(int).tolist()
        left, top = np.rint(-start * inner).astype(int)
        padding = (top, height - inner[1] - top), (left, width - inner[0] - left), (0, 0)
        pixels = resize_image(image, inner[0], inner[1], "stretch", filter)
        return np.pad(pixels, padding, constant_values=_LETTERBOX_GREY)
    (left, top), kept = start * image.size, span * image.size
    if filter == "bilinear":
        rows = _interpolate(np.atleast_3d(np.asarray(image)), top, kept[1], height)
        return _interpolate(rows.swapaxes(0, 1), left, kept[0], width).swapaxes(0, 1)
    method = Image.Resampling["BILINEAR" if filter == "antialias" else filter.upper()]
    box = left, top, image.width - left, image.height - top
    return np.atleast_3d(np.array(image.resize((width, height), method, box), np.float32))


def _interpolate(rows: Array, start: float, span: float, count: int) -> Array:
    """Return `count` rows, each a mix of the two old ones nearest to its centre."""
    places = np.clip(start + (np.arange(count) + 0.5) * span / count - 0.5, 0, len(rows) - 1)
    above, below = (rows[end(places).astype(int)].astype(np.float32) for end in (np.floor, np.ceil))
    return np.asarray(above + (below - above) * (places % 1)[:, None, None], np.float32)
