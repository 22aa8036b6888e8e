"""A dataset as a stream of shards. Their size never depends on the number of workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from microtwin.schema import InputError, Tensor
from microtwin.schema.tensor import Array
from microtwin.tools.inputs.samples import Samples

_SHARD_ELEMENTS = 1 << 17
_MOST_SAMPLES = 256


@dataclass(frozen=True, slots=True)
class SampleFile:
    """Not yet decoded. It travels as bytes, so that workers need no shared disk."""

    path: str
    content: bytes | InputError


@dataclass(frozen=True, slots=True)
class Shard:
    truth: Array | None
    arrays: Sequence[Samples] = ()
    """One for each input of the model; or else `files`, one for each sample."""
    files: Sequence[SampleFile] = ()


@dataclass(frozen=True, slots=True)
class Dataset:
    count: int
    shards: Iterator[Shard]
    notes: Sequence[str]
    class_names: Sequence[str] | None


def shard_length(tensors: Sequence[Tensor]) -> int:
    return min(max(_SHARD_ELEMENTS // (sum(t.size for t in tensors) or 1), 1), _MOST_SAMPLES)
