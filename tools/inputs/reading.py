"""From paths to the inputs of a model's runs."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from microtwin.schema import InputError, Location, Tensor
from microtwin.schema.choice import split_choice
from microtwin.schema.tensor import Array
from microtwin.tools.files import PathLike
from microtwin.tools.inputs.arrays import array_stack, input_arrays, open_array, open_raw
from microtwin.tools.inputs.conversion import convert, describe_clipping
from microtwin.tools.inputs.delimited import scan_table
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, InputOptions
from microtwin.tools.inputs.samples import Samples, Stack, open_file
from microtwin.tools.inputs.tables import table_stack

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
CLIPS = (".wav", ".flac")
TABLES = (".csv", ".tsv", ".txt")
RAW = (".bin", ".raw", ".dat", ".pcm")
SUFFIXES = (".npy", ".npz", *RAW, *TABLES, *PICTURES, *CLIPS)

Notify = Callable[[str], object]


def read_inputs(
    paths: Sequence[PathLike],
    tensors: Sequence[Tensor],
    options: InputOptions = DEFAULT_OPTIONS,
    *,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
) -> list[list[Array]]:
    """The inputs of each run. Files fill the tensors in turn, and a .npz may fill them all.

    `note` hears how files were interpreted, and `warn` of clipped values.
    """
    runs: list[list[Array]] = []
    filled: list[Array] = []
    noted: set[str] = set()
    for path in paths:
        if not tensors:
            raise InputError("is not needed: the model takes no input", Location(str(path)))
        for stack in open_stacks(path, tensors[len(filled) :], options):
            tensor, samples = tensors[len(filled)], next(stack.pieces(stack.count))
            converted = convert(samples, tensor, options)
            for text in converted.notes:
                if note and text not in noted:
                    note(f"{samples.source}: {text}")
                    noted.add(text)
            if converted.clipped:
                clipping = describe_clipping(converted.clipped, converted.stored.size, tensor)
                warn(f"{samples.source}: {clipping}")
            filled.append(converted.stored)
        if len(filled) == len(tensors):
            count = common_count([len(stored) for stored in filled], str(path))
            runs += ([stored[run, ...] for stored in filled] for run in range(count))
            filled = []
    if filled:
        wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in tensors)
        raise InputError(
            f"no file is left for input {len(filled)}: the model takes {wanted}",
            fix="Give a file for each, in that order, or one .npz with them all",
        )
    return runs


def common_count(counts: Sequence[int], source: str) -> int:
    if len(set(counts)) > 1:
        message = f"each input needs the same number of samples, but they have {list(counts)}"
        raise InputError(message, Location(source))
    return counts[0]


def open_stacks(source: PathLike, tensors: Sequence[Tensor], options: InputOptions) -> list[Stack]:
    """A file's samples for the first of the tensors, or a .npz's for each of them."""
    (path, member), tensor = split_choice(source), tensors[0]
    suffix = path.suffix.lower()
    if member is not None and suffix != ".npz":
        raise InputError(f"is no .npz, so it has no array {member!r}", Location(str(path)))
    if suffix == ".npz" and member is None:
        return list(map(array_stack, input_arrays(path, tensors), tensors))
    if suffix in (".npy", ".npz"):
        return [array_stack(open_array(path, member), tensor)]
    if suffix in RAW:
        return [array_stack(open_raw(path, tensor, options), tensor)]
    if suffix in TABLES:
        return [table_stack(scan_table(path), tensor)]
    with open_file(path) as file:
        samples = read_media(file, path, tensor, options)
    return [Stack(1, lambda step: iter([samples]))]


def read_media(file: BinaryIO, path: Path, tensor: Tensor, options: InputOptions) -> Samples:
    if path.suffix.lower() in PICTURES:
        from microtwin.tools.inputs.pictures import read_picture

        return read_picture(file, str(path), tensor, options)
    if path.suffix.lower() in CLIPS:
        from microtwin.tools.inputs.audio import read_clip

        return read_clip(file, str(path), tensor, options)
    fix = f"Its name must end in one of: {' '.join(SUFFIXES)}"
    raise InputError("is of no known kind", Location(str(path)), fix)
