"""From paths to the inputs of a model's runs."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from microtwin.schema import Array, InputError, Location, Model, Tensor
from microtwin.tools.inputs.conversion import FileConverter
from microtwin.tools.inputs.options import DEFAULT_OPTIONS, InputOptions
from microtwin.tools.inputs.samples import ImageRegion, SampleFile, refuse_reordered
from microtwin.tools.io.files import PathLike
from microtwin.tools.io.sources import InputFile, input_file, list_data

Notify = Callable[[str], object]

_BATCH_ELEMENTS = 1 << 17


class Batch(NamedTuple):
    """The inputs of some runs."""

    runs: int
    stacks: list[Array]
    """A stack for each input."""
    source: str | None = None
    region: ImageRegion | None = None
    """`source` and `region` describe the first input's file."""

    def each_run(self) -> Iterator[list[Array]]:
        return ([stack[run, ...] for stack in self.stacks] for run in range(self.runs))


def read_inputs(
    paths: Sequence[PathLike],
    tensors: Sequence[Tensor],
    options: InputOptions = DEFAULT_OPTIONS,
    *,
    note: Notify | None = None,
    warn: Notify = warnings.warn,
    model: Model | None = None,
) -> list[list[Array]]:
    """Return the inputs of each run. Files fill the tensors in turn, and a .npz may fill them all.

    `note` is told how files were read, and `warn` of values that the input cannot tell apart or
    hold. The `model` supplies its metadata, and the scale to which it quantises a float input.
    """
    batches = read_batches(paths, tensors, options, note, warn, model)
    return [run for batch in batches for run in batch.each_run()]


def read_batches(
    paths: Sequence[PathLike],
    tensors: Sequence[Tensor],
    options: InputOptions,
    note: Notify | None,
    warn: Notify,
    model: Model | None,
) -> Iterator[Batch]:
    """Yield what `read_inputs` returns in bounded memory."""
    noted, orders = set[str](), dict[tuple[str, ...], str]()

    def stored(file: SampleFile, tensor: Tensor) -> Iterator[Batch]:
        converter = FileConverter(tensor, options, model)
        for samples in file.batches(batch_length(tensors)):
            orders.setdefault(samples.columns, samples.source)
            refuse_reordered(orders)
            converted = converter.convert(samples)
            for text in converted.notes:
                if note and text not in noted:
                    note(f"{samples.source}: {text}")
                    noted.add(text)
            yield Batch(len(samples.values), [converted.stored], samples.source, samples.region)
        for text in converter.warnings():
            warn(f"{samples.source}: {text}")

    files: list[SampleFile] = []
    for source in (file for path in paths for file in _list_inputs(path, len(tensors))):
        if not tensors:
            raise InputError("is not needed: the model takes no input", Location(str(source)))
        files += open_samples(input_file(source), tensors[len(files) :], options)
        if len(files) == len(tensors):
            common_count([file.count for file in files], str(source))
            for parts in zip(*map(stored, files, tensors), strict=True):
                yield parts[0]._replace(stacks=[part.stacks[0] for part in parts])
            files = []
    if files:
        wanted = ", ".join(f"{tensor.name!r} {tensor.describe()}" for tensor in tensors)
        message = f"no file is left for input {len(files)}: the model takes {wanted}"
        raise InputError(message, fix="Give a file for each, in order, or one .npz with them all")


def _list_inputs(path: PathLike, inputs: int) -> list[PathLike]:
    """Return a folder's input files, or else the path itself."""
    if not Path(path).is_dir():
        return [path]
    files: list[PathLike] = [Path(path, name) for name in list_data(Path(path))]
    if inputs > 1 and not all(str(file).lower().endswith(".npz") for file in files):
        message = f"can fill the model's {inputs} inputs only with .npz files"
        raise InputError(message, Location(str(path)))
    return files


def batch_length(tensors: Sequence[Tensor], most: int = 4096) -> int:
    return min(max(_BATCH_ELEMENTS // (sum(tensor.size for tensor in tensors) or 1), 1), most)


def common_count(counts: Sequence[int], source: str) -> int:
    if len(set(counts)) > 1:
        message = f"each input needs the same number of samples, but they have {list(counts)}"
        raise InputError(message, Location(source))
    return counts[0]


def open_samples(
    file: InputFile, tensors: Sequence[Tensor], options: InputOptions
) -> list[SampleFile]:
    """Return a file's samples for the first of the tensors, or a .npz's for each of them."""
    # Each reader loads when it is needed, so that a short command does not pay for all.
    from microtwin.tools.inputs import arrays, tables

    kind, tensor = file.kind(), tensors[0]
    if kind in ("npy", "npz"):
        return list(map(arrays.array_samples, arrays.input_arrays(file, tensors), tensors))
    if kind in ("raw", "c"):
        return [(arrays.raw_samples if kind == "raw" else arrays.c_samples)(file, tensor, options)]
    if kind == "table":
        return [tables.table_samples(tables.open_table(file, options), tensor, options)]
    if kind == "image":
        from microtwin.tools.inputs.images import image_sample as read
    else:
        from microtwin.tools.inputs.sounds import clip_sample as read
    samples = read(file, tensor, options)
    return [SampleFile(1, lambda step: iter([samples]))]
