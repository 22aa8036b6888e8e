"""From paths to the inputs of a model's runs."""

import warnings
from collections.abc import Callable, Iterator, Sequence

from microtwin.schema import Array, InputError, Location, Model, Tensor, split_choice
from microtwin.tools.inputs.conversion import convert, describe_clipping, describe_coarseness
from microtwin.tools.inputs.kinds import kind_of
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, InputOptions
from microtwin.tools.inputs.quantization import first_quantized
from microtwin.tools.inputs.samples import Stack
from microtwin.tools.inputs.sources import InputFile, open_file, rereadable
from microtwin.tools.io.files import PathLike

Notify = Callable[[str], object]

_PIECE_ELEMENTS = 1 << 17
_MOST_SAMPLES = 4096


def read_inputs(
    paths: Sequence[PathLike],
    tensors: Sequence[Tensor],
    options: InputOptions = DEFAULT_OPTIONS,
    *,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
    model: Model | None = None,
) -> list[list[Array]]:
    """The inputs of each run. Files fill the tensors in turn, and a .npz may fill them all.

    `note` hears how files were interpreted, and `warn` of values that the input cannot tell apart
    or hold. With the `model`, that includes a float input which it goes on to quantise.
    """
    pieces = read_pieces(paths, tensors, options, note=note, warn=warn, model=model)
    return [
        [stack[run, ...] for stack in piece] for piece in pieces for run in range(len(piece[0]))
    ]


def read_pieces(
    paths: Sequence[PathLike],
    tensors: Sequence[Tensor],
    options: InputOptions = DEFAULT_OPTIONS,
    *,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
    model: Model | None = None,
) -> Iterator[list[Array]]:
    """As `read_inputs`, in bounded memory: a stack for each tensor, some runs at a time."""
    noted: set[str] = set()

    def stored(stack: Stack, tensor: Tensor) -> Iterator[Array]:
        clipped, is_coarse, quantized = 0, True, first_quantized(tensor, model)
        for samples in stack.pieces(piece_length(tensors, _MOST_SAMPLES)):
            converted = convert(samples, tensor, options, quantized)
            for text in converted.notes:
                if note and text not in noted:
                    note(f"{samples.source}: {text}")
                    noted.add(text)
            clipped, is_coarse = clipped + converted.clipped, is_coarse and converted.is_coarse
            yield converted.stored
        if is_coarse:
            warn(f"{samples.source}: {describe_coarseness(quantized)}")
        if clipped:
            clipping = describe_clipping(clipped, stack.count * tensor.size, quantized)
            warn(f"{samples.source}: {clipping}")

    stacks: list[Stack] = []
    for path in paths:
        if not tensors:
            raise InputError("is not needed: the model takes no input", Location(str(path)))
        stacks += open_stacks(path, tensors[len(stacks) :], options)
        if len(stacks) == len(tensors):
            common_count([stack.count for stack in stacks], str(path))
            yield from map(list, zip(*map(stored, stacks, tensors), strict=True))
            stacks = []
    if stacks:
        wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in tensors)
        raise InputError(
            f"no file is left for input {len(stacks)}: the model takes {wanted}",
            fix="Give a file for each, in that order, or one .npz with them all",
        )


def piece_length(tensors: Sequence[Tensor], most: int) -> int:
    return min(max(_PIECE_ELEMENTS // (sum(tensor.size for tensor in tensors) or 1), 1), most)


def common_count(counts: Sequence[int], source: str) -> int:
    if len(set(counts)) > 1:
        message = f"each input needs the same number of samples, but they have {list(counts)}"
        raise InputError(message, Location(source))
    return counts[0]


def open_stacks(source: PathLike, tensors: Sequence[Tensor], options: InputOptions) -> list[Stack]:
    """A file's samples for the first of the tensors, or a .npz's for each of them."""
    path, member = split_choice(source)
    return file_stacks(rereadable(path), member, tensors, options)


def file_stacks(
    file: InputFile, member: str | None, tensors: Sequence[Tensor], options: InputOptions
) -> list[Stack]:
    from microtwin.tools.inputs.array_names import input_names
    from microtwin.tools.inputs.arrays import array_names, array_stack, open_array, raw_stack

    kind, tensor, source = kind_of(file), tensors[0], str(file)
    if member is not None and kind not in ("npz", "c"):
        raise InputError(f"is no .npz or C file, so it has no array {member!r}", Location(source))
    if kind == "npz":
        names = [member] if member else input_names(array_names(file), tensors, source)
        pairs = zip(names, tensors, strict=False)
        return [array_stack(open_array(file, name), wanted, options) for name, wanted in pairs]
    if kind == "npy":
        return [array_stack(open_array(file), tensor, options)]
    if kind == "raw":
        return [raw_stack(file, tensor, options)]
    if kind == "c":
        from microtwin.tools.inputs.c_source import c_array_stack

        return [c_array_stack(file, member, tensor, options)]
    if kind == "table":
        from microtwin.tools.inputs.tables import table_stack
        from microtwin.tools.inputs.text_table import open_table

        return [table_stack(open_table(file, options.header), tensor, options)]
    # Their libraries are slow to load.
    if kind == "picture":
        from microtwin.tools.inputs.pictures import read_picture as read
    else:
        from microtwin.tools.inputs.audio import read_clip as read
    with open_file(file) as stream:
        samples = read(stream, source, tensor, options)
    return [Stack(1, lambda step: iter([samples]))]
