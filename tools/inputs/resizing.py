"""Resizing a picture as the library did that resized the training set."""

import numpy as np
from PIL import Image

from microtwin.schema import Array
from microtwin.tools.inputs.options import InputOptions

FILTER_USERS = {
    "antialias": "torchvision and Pillow's BILINEAR",
    "bilinear": "tf.image.resize and OpenCV",
    "nearest": "Keras's load_img",
    "bicubic": "Pillow's default",
}
_PILLOW_FILTERS = {
    "antialias": Image.Resampling.BILINEAR,
    "nearest": Image.Resampling.NEAREST,
    "bicubic": Image.Resampling.BICUBIC,
}


def resized(picture: Image.Image, width: int, height: int, options: InputOptions) -> Array:
    """Float pixels, with the channels last. A crop keeps the middle."""
    kept: tuple[float, float] = picture.size
    if options.resize == "crop":
        kept = min(kept[0], kept[1] * width / height), min(kept[1], kept[0] * height / width)
    left, top = (picture.width - kept[0]) / 2, (picture.height - kept[1]) / 2
    if options.filter == "bilinear":
        rows = _interpolated(np.atleast_3d(np.asarray(picture)), top, kept[1], height)
        return _interpolated(rows.swapaxes(0, 1), left, kept[0], width).swapaxes(0, 1)
    box = left, top, picture.width - left, picture.height - top
    smaller = picture.resize((width, height), _PILLOW_FILTERS[options.filter], box)
    return np.atleast_3d(np.array(smaller, np.float32))


def _interpolated(rows: Array, start: float, span: float, count: int) -> Array:
    """Each new row mixes the two old ones nearest to its centre, however many it covers."""
    places = np.clip(start + (np.arange(count) + 0.5) * span / count - 0.5, 0, len(rows) - 1)
    above, below = (rows[end(places).astype(int)].astype(np.float32) for end in (np.floor, np.ceil))
    return np.asarray(above + (below - above) * (places % 1)[:, None, None], np.float32)
