"""A shard's samples as the model's inputs, less those that cannot be read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from microtwin.schema import InputError, Location, Model, Tensor
from microtwin.tools.evaluation.shards import Shard
from microtwin.tools.inputs import InputOptions
from microtwin.tools.inputs.conversion import Converted, convert
from microtwin.tools.inputs.quantization import first_quantized
from microtwin.tools.inputs.reading import file_stacks
from microtwin.tools.inputs.samples import Samples
from microtwin.tools.inputs.sources import HeldFile


@dataclass(frozen=True, slots=True)
class Readable:
    groups: list[list[Converted]]
    """Of samples, each with a part for every input."""
    places: list[int]
    """In the shard."""
    faults: list[str]


def convert_shard(
    shard: Shard,
    model: Model,
    tensors: Sequence[Tensor],
    options: InputOptions,
    *,
    skips: bool,
    has_windows: bool,
) -> Readable:
    """With `has_windows`, a file may hold several runs' inputs."""
    quantized = [first_quantized(tensor, model) for tensor in tensors]

    def converted(arrays: Sequence[Samples]) -> list[Converted]:
        parts = list(map(convert, arrays, tensors, [options] * len(tensors), quantized))
        for samples, part in zip(arrays, parts, strict=True):
            if (odd := ~np.isfinite(part.stored).reshape(len(part.stored), -1).all(axis=1)).any():
                where = Location(samples.locate(int(odd.argmax())))
                raise InputError("holds a value that is not finite", where)
        return parts

    def decoded(file: HeldFile | InputError) -> Samples:
        if isinstance(file, InputError):
            raise file
        (stack,) = file_stacks(file, None, tensors, options)
        if stack.count > 1 and not has_windows:
            raise InputError(f"holds {stack.count:,} samples, not one", Location(str(file)))
        return next(stack.pieces(stack.count))

    count = len(shard.files or shard.arrays[0].values)
    if shard.arrays:
        try:
            return Readable([converted(shard.arrays)], list(range(count)), [])
        except InputError:
            if not skips:
                raise
    found = Readable([], [], [])
    for place in range(count):
        try:
            one = [samples.one(place) for samples in shard.arrays] or [decoded(shard.files[place])]
            found.groups.append(converted(one))
            found.places.append(place)
        except InputError as error:
            if not skips:
                raise
            found.faults.append(str(error))
    return found
