"""Naming what people mistake for a model."""

import re
from collections.abc import Sequence
from pathlib import Path

from microtwin.schema.errors import Location, ModelError

_AGAIN = "Download or export it again"
_FROM_TENSORFLOW = "Convert it with tf.lite.TFLiteConverter"
_FROM_PYTORCH = "Convert it to .tflite, or to .circle with TICO"
_UNPACK = "Unpack it first"
_HEAD_BYTES = 4096

# How each kind of file starts, what it is, and what to do.
_KINDS: tuple[tuple[bytes, str, str | None], ...] = (
    (rb"\s*\Z", "empty", _AGAIN),
    (rb"version https://(git-lfs|hawser)", "a Git LFS pointer, not the model", "Run git lfs pull"),
    (
        rb"(?is)\s*(<\?xml[^>]*>\s*)?(<!--|<!doctype\s+html|<(html|head|body)\b)",
        "an HTML page, not a model",
        "Download the raw file, not the page that shows it",
    ),
    (rb"\x89HDF\r\n", "a Keras model in HDF5 (.h5)", _FROM_TENSORFLOW),
    # A protocol buffer whose first field is the IR version.
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", "Convert it to .tflite"),
    (rb"\x08\x01\x12", "a TensorFlow SavedModel", _FROM_TENSORFLOW),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint", _FROM_PYTORCH),
    (rb"(?s).{4}ET[0-9]{2}", "an ExecuTorch program", _FROM_PYTORCH),
    (rb"\x1f\x8b|\xfd7zXZ|BZh[1-9]|7z\xbc\xaf", "a compressed archive", _UNPACK),
    (rb"\x93NUMPY", "a NumPy array, not a model", "Give the model first, then its inputs"),
    (rb"\x89PNG|\xff\xd8\xff", "an image, not a model", "Give the model first, then its inputs"),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text with no array that is a model", None),
    (rb"(?s).{1,7}\Z", "truncated: it has fewer than 8 bytes", _AGAIN),
    (rb"\0+\Z", "zeros at its start, as after an interrupted download", _AGAIN),
)
# What marks each kind of C source that stands for a model without holding one.
_SOURCES = (
    (
        rb"\bINCBIN\s{0,9}\(",
        "holds no model: it includes one from another file, with INCBIN",
        "Give the file that INCBIN names",
    ),
    (
        rb"edge-impulse-sdk/tensorflow/lite/c/|\btflite_learn_\w{1,40}_invoke\b",
        "is an Edge Impulse EON export, which is compiled code and holds no model",
        "Export with the EON Compiler off, or download the .tflite from the project's dashboard",
    ),
)
_DECLARED_ONLY = re.compile(rb"\bextern\b[^;{}\[]{0,200}\[")
_C_CODE = re.compile(rb"#\s{0,9}include|\]\s{0,9}=|\{\s{0,99}0[xX]")


def foreign_file(data: bytes, where: Location) -> ModelError:
    """Return the error for bytes in which no model was found."""
    head = data[:_HEAD_BYTES].removeprefix(b"\xef\xbb\xbf")
    for start, kind, fix in _KINDS:
        if re.match(start, head):
            return ModelError(f"is {kind}", where, fix)
    for mark, message, fix in _SOURCES if b"\0" not in head else ():
        if re.search(mark, data):
            return ModelError(message, where, fix)
    if b"\0" not in head and _DECLARED_ONLY.search(head) and not re.search(rb"=\s{0,9}\{", head):
        fix = "Give the .c or .cc file that defines it"
        return ModelError("declares an array, but does not hold its bytes", where, fix)
    if b"\0" not in head and _C_CODE.search(head):
        message = "has no array that is a model: in none are elements 4 to 7 the bytes TFL3 or CIR0"
        return ModelError(message, where, "Write the array with xxd -i")
    message = f"not a TFLite or Circle model: bytes 4 to 7 are {data[4:8]!r}, not TFL3 or CIR0"
    return ModelError(message, where)


def foreign_archive(members: Sequence[str], where: Location) -> ModelError:
    """Return the error for a zip that is not an nnpackage."""
    if "config.json" in members or "model.weights.h5" in members:
        return ModelError("is a Keras model (.keras)", where, _FROM_TENSORFLOW)
    if any(name.endswith("/data.pkl") for name in members):
        return ModelError("is a PyTorch checkpoint", where, _FROM_PYTORCH)
    message = f"is a zip with no metadata/MANIFEST, so not an nnpackage{_models_in(members)}"
    return ModelError(message, where, _UNPACK)


def foreign_folder(folder: Path) -> ModelError:
    """Return the error for a folder that is not an nnpackage."""
    where, names = Location(str(folder)), sorted(entry.name for entry in folder.iterdir())
    if "saved_model.pb" in names:
        return ModelError("is a TensorFlow SavedModel", where, _FROM_TENSORFLOW)
    message = f"is a folder with no metadata/MANIFEST, so not an nnpackage{_models_in(names)}"
    return ModelError(message, where, "Give a model file")


def _models_in(names: Sequence[str]) -> str:
    models = [name for name in names if name.endswith((".tflite", ".circle"))]
    return f"; it holds {', '.join(models[:5])}" if models else ""
