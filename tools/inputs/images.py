"""An image as the pixels of one sample."""

import numpy as np
from PIL import Image, ImageColor

from microtwin.schema import Array, InputError, Location, Tensor, UsageError, squeezed
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import (
    ImageLayout,
    ImageRegion,
    Samples,
    expectation,
    image_layout,
)
from microtwin.tools.io.images import covered_part, read_image, resize_image, to_eight_bits
from microtwin.tools.io.sources import InputFile

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def image_sample(file: InputFile, tensor: Tensor, options: InputOptions) -> Samples:
    where, notes = Location(str(file)), list[str]()
    image = to_eight_bits(read_image(file), options.values == "pixels", where)
    if options.values == "quantized" and tensor.type == "int8":  # As in TFLM's person.bmp.
        image = Image.fromarray(np.asarray(image.convert(Image.getmodebase(image.mode))) ^ 0x80)
    layout, area = image_layout(tensor.shape), image.width * image.height
    if len(squeezed(tensor.shape)) <= 1 and tensor.size in (area, 3 * area):
        layout = ImageLayout(image.height, image.width, tensor.size // area)
    size = layout and (layout.width, layout.height)
    if not layout or (image.size != size and options.resize == "none"):
        message = f"is {image.width} x {image.height} pixels, but {expectation(tensor)}"
        raise InputError(
            message, where, "Pass --resize stretch, crop or letterbox" if layout else None
        )
    image = _with_channels(image, layout.channels, options, where, notes)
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
    start, span = covered_part(image.size[::-1], layout[:2], options.resize)
    region = ImageRegion(image.size[::-1], tuple(start.tolist()), tuple(span.tolist()))
    values = pixels.reshape(1, *tensor.shape)
    return Samples(str(file), values, "pixels", tuple(notes), channels, region=region)


def _with_channels(
    image: Image.Image, channels: int, options: InputOptions, where: Location, notes: list[str]
) -> Image.Image:
    if channels == 1 and options.color in ("rgb", "bgr"):
        raise InputError(f"cannot be {options.color}: the model takes one channel", where)
    if channels != 4 and image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            image = Image.alpha_composite(_background(image, options.background, where), image)
    if channels == 1 or options.color == "gray":
        is_rgb = Image.getmodebase(image.mode) != "L"
        if is_rgb and np.ptp(np.asarray(image.convert("RGB")), axis=2).any():
            notes.append("colour converted to grey (0.299 R + 0.587 G + 0.114 B)")
        image = image.convert("LA" if channels == 4 else "L")
    elif Image.getmodebase(image.mode) == "L":
        notes.append("grey repeated as red, green and blue")
    return image.convert(_MODES[channels])


def _background(image: Image.Image, color: str | None, where: Location) -> Image.Image:
    fix = "Say what lies behind them, such as --background white or --background '#808080'"
    if color is None:
        raise InputError("has transparent pixels", where, fix)
    try:
        return Image.new("RGBA", image.size, ImageColor.getrgb(color)[:3])
    except ValueError:
        raise UsageError(f"invalid colour {color!r} for transparent pixels", fix=fix) from None
