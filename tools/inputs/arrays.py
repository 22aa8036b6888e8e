"""Samples from NumPy's files, raw bytes and C arrays, and which named array is which."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from microtwin import schema
from microtwin.schema import Array, InputError, Location, Tensor
from microtwin.tools.inputs.conversion import pixel_range
from microtwin.tools.inputs.options import InputOptions
from microtwin.tools.inputs.samples import (
    SampleFile,
    Samples,
    count_samples,
    expectation,
    image_layout,
)
from microtwin.tools.io.arrays import LazyArray, array_names, held_array, open_array
from microtwin.tools.io.sources import InputFile
from microtwin.tools.io.tables import parse_numbers

_INPUT_WORDS = {"x", "input", "inputs", "images", "features", "data", "samples"}
_TRUTH_WORDS = {"y", "label", "labels", "target", "targets", "truth", "masks"}
# Numbers in braces, or rows of them in further braces.
_INITIALIZER = re.compile(rb"\{[{\s]*+[-+.0-9(][^{};]*+(?:\}[},\s]*+\{[{\s]*+[^{};]*+)*+\}")


def array_samples(array: LazyArray, tensor: Tensor) -> SampleFile:
    count = count_samples(array.shape, tensor.shape)
    if not count or not tensor.size or array.dtype.kind not in "biufc":
        message = f"holds {array.dtype.name}{list(array.shape)}, but {expectation(tensor)}"
        raise InputError(message, Location(array.source))
    sample = schema.squeezed(array.shape[count > 1 :])
    is_flattened = len(sample) > max(len(schema.squeezed(tensor.shape)), 1)
    notes = (f"each {list(sample)} flattened row by row",) * is_flattened
    channels = (sample[-1], 1) if is_flattened else None

    def batches(step: int) -> Iterator[Samples]:
        for index, batch in enumerate(array.batches(count, step)):
            values = batch.reshape(len(batch), *tensor.shape)
            first = index * step if count > 1 else None
            yield Samples(array.source, values, "numbers", notes, channels, first)

    return SampleFile(count, batches)


def raw_samples(file: InputFile, tensor: Tensor, options: InputOptions) -> SampleFile:
    """Return raw bytes as values of the tensor's type, unless --values says otherwise."""
    length = file.size()
    dtype = np.dtype(np.uint8) if options.values == "pixels" else tensor.dtype
    if options.values == "real" and schema.is_quantized(tensor):
        dtype = np.dtype(np.float32)
    needed, layout = tensor.size * dtype.itemsize, image_layout(tensor.shape)
    if not length or not needed or length % needed:
        message = f"has {length:,} bytes, but {expectation(tensor)}: {needed:,} bytes of {dtype}"
        fix = "If each byte is a pixel, pass --values pixels" if length == tensor.size else None
        raise file.error(message, fix)
    if options.values == "auto" and schema.is_quantized(tensor):
        may_be_image = options.scales or (layout and (layout.channels > 1 or pixel_range(tensor)))
        if may_be_image and dtype == np.int8:
            message = "has bytes that may be int8, or a camera's pixels of 0 to 255"
            raise file.error(message, "Pass --values quantized or --values pixels")
        if length == 4 * tensor.size > needed:
            message = f"has the size of one sample in float32, and of several in {tensor.type}"
            raise file.error(message, "Pass --values real or --values quantized")
    shape = length // needed, *tensor.shape
    return array_samples(LazyArray(str(file), shape, dtype, file), tensor)


def c_samples(file: InputFile, tensor: Tensor, options: InputOptions) -> SampleFile:
    """Return the named C array, or the only one that is long enough. Bytes count as a raw file."""
    code = schema.array_code("".join(file.lines()).encode())
    matches = _INITIALIZER.finditer(code)
    found = [(schema.declaration_before(code, match.start()), match[0]) for match in matches]
    suiting = [
        (array, text)
        for array, text in found
        if file.member == array.name
        or (file.member is None and text.count(b",") + 1 >= tensor.size)
    ]
    if len(suiting) != 1:
        message = f"has the arrays {[a.name for a, _ in found[:10]]}, and {expectation(tensor)}"
        fix = f"Choose one of {tensor.size:,} values as {file.path}:NAME"
        raise InputError(message, Location(file.path), fix)
    array, text = suiting[0]
    file = InputFile(f"{file.path}:{array.name}")
    values = _c_values(text, array.element_type, file)
    if values.dtype == np.uint8:
        return raw_samples(replace(file, content=values.tobytes()), tensor, options)
    if len(values) > tensor.size > 0 and not len(values) % tensor.size:
        values = values.reshape(-1, tensor.size)
    return array_samples(held_array(str(file), values), tensor)


def _c_values(initializer: bytes, element_type: str | None, file: InputFile) -> Array:
    bodies = re.findall(rb"\{([^{}]*+)\}", initializer)
    rows = [body.rstrip().removesuffix(b",").split(b",") for body in bodies]
    if len(set(map(len, rows))) > 1:
        raise file.error("has rows of different lengths", "Write out every value")
    texts = [text.strip() for row in rows for text in row]
    whole = list(map(schema.parse_integer, texts))
    pairs = zip(texts, whole, strict=True)
    numbers = parse_numbers([t.rstrip(b"fF").decode() if n is None else str(n) for t, n in pairs])
    if element_type is None:  # Only the spelling tells.
        is_hex = all(re.fullmatch(rb"0[xX]..", text) for text in texts)
        element_type = "float64" if None in whole else "uint8" if is_hex else "int64"
    dtype, misfits = np.dtype(element_type), np.isnan(numbers)
    if dtype.kind != "f":  # A compiler takes -1 and 0xff alike for either kind of byte.
        span = 2.0 ** min(8 * dtype.itemsize, 53)
        misfits |= (numbers % 1 != 0) | (numbers < -span / 2) | (numbers >= span)
    if misfits.any():
        shown = texts[index := int(misfits.argmax())].decode()[:40]
        raise file.error(f"element {index:,} is {shown!r}, not a valid {element_type}")
    return numbers if dtype.kind == "f" else numbers.astype(np.int64).astype(dtype)


def input_arrays(file: InputFile, tensors: Sequence[Tensor]) -> list[LazyArray]:
    """Return a .npy's or the chosen array, or else the array of a .npz for each of the tensors."""
    if file.member or file.kind() == "npy":
        return [open_array(file)]
    return [open_array(file, name) for name in input_names(array_names(file), tensors, file.path)]


def input_names(names: Sequence[str], tensors: Sequence[Tensor], source: str) -> list[str]:
    """Return each input's array, by name or position. A single one may be called x or x_test."""
    positions = range(len(tensors))
    schemes = [
        [tensor.signature_name or tensor.name for tensor in tensors],
        [tensor.name for tensor in tensors],
        [f"input_{position}" for position in positions],
    ]
    if len(tensors) == 1:
        splits = {name: _split(name, _INPUT_WORDS) for name in names}
        usual = [name for name, split in splits.items() if split in ((), ("test",))]
        others = [name for name, split in splits.items() if split is not None]
        schemes += (found for found in (usual, others, list(names)) if len(found) == 1)
    schemes.append([f"arr_{position}" for position in positions])
    if found := next((scheme for scheme in schemes if set(scheme) <= set(names)), None):
        return found
    wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in tensors)
    message = f"holds the arrays {list(names)}, but the model takes {wanted}"
    fix = f"Name them input_0, input_1 and so on, or choose one as {source}:NAME"
    raise InputError(message, Location(source), fix)


def truth_name(names: Sequence[str], input_name: str | None, source: str) -> str | None:
    """Return the array of ground truth that pairs with an input's, as y_val does with x_val."""
    truths = {name: split for name in names if (split := _split(name, _TRUTH_WORDS)) is not None}
    wanted = _split(input_name or "", _INPUT_WORDS) or ()
    found = [name for name, split in truths.items() if split == wanted]
    if not found and len(truths) == 1:  # It serves only if no other array can own it.
        (split,) = truths.values()
        owners = [name for name in names if _split(name, _INPUT_WORDS) == split]
        found = [] if set(owners) - {input_name} or (split and wanted) else list(truths)
    if truths and len(found) != 1:
        message = f"has {list(truths)}, but which is the truth of {input_name or 'the samples'}?"
        raise InputError(message, Location(source), f"Choose it as --truth {source}:NAME")
    return found[0] if found else None


def _split(name: str, words: set[str]) -> tuple[str, ...] | None:
    """Return what a name says beside one of the words, such as ("val",). None without any."""
    parts = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return tuple(part for part in parts if part not in words) if words & set(parts) else None
