"""A dataset as a stream of shards. Their size never depends on the number of workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from microtwin.schema import Array, InputError
from microtwin.tools.inputs.samples import Samples
from microtwin.tools.inputs.sources import HeldFile

MOST_SAMPLES = 256


@dataclass(frozen=True, slots=True)
class Shard:
    truth: Array | None
    """A flat row for each sample."""
    arrays: Sequence[Samples] = ()
    """One for each input of the model; or else `files`, one for each sample, not yet decoded."""
    files: Sequence[HeldFile | InputError] = ()


@dataclass(frozen=True, slots=True)
class Dataset:
    count: int
    shards: Iterator[Shard]
    has_truth: bool
